"""Each twin against a naive float64 derivation, and each Triton kernel against its twin.

Without a GPU the kernels run in Triton's interpreter, whose bf16 arithmetic is wrong.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from rope import rope
from torch.testing import assert_close

from chunkreuse.kernels import Kernels, attention
from chunkreuse.kernels.attention import Visible
from chunkreuse.kernels.rotation import Rotation

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
TWINS = Kernels.load(triton=False)
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton has no build here")
dtypes = pytest.mark.parametrize("dtype", list(TOLERANCE)[: 3 if DEVICE == "cuda" else 2], ids=str)


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan(monkeypatch):
    """So that an element which no program writes cannot pass by luck."""
    torch.manual_seed(0)
    for owner, name in ((torch, "empty"), (torch.Tensor, "new_empty")):
        plain = getattr(owner, name)

        def poisoned(*args, make=plain, **options):
            made = make(*args, **options)
            return made.fill_(torch.nan) if made.is_floating_point() else made

        monkeypatch.setattr(owner, name, poisoned)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape).to(DEVICE, dtype)


def close(actual, expected, dtype=torch.float32):
    assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], check_dtype=False)


# rows, tokens, heads, kv_heads, head_dim, window, soft cap
ATTENTION = {
    "odd": (37, 101, 9, 3, 24, None, None),
    "every row": (131, 131, 2, 2, 12, None, None),
    "one token": (1, 1, 4, 1, 8, None, None),
    "no rows": (0, 5, 4, 2, 16, None, None),
    "window": (70, 199, 4, 2, 16, 23, None),
    "soft cap": (19, 77, 6, 2, 20, None, 2.5),
    "wide heads": (21, 67, 2, 1, 160, 40, 50.0),
    "latent": (3, 530, 7, 1, 576, None, None),
    "split keys": (3, 801, 6, 2, 40, None, None),
    "split keys, window and cap": (5, 777, 3, 1, 16, 90, 3.0),
    "whole blocks between two masked edges": (90, 420, 2, 1, 16, 330, None),
    "decoding in a window": (1, 1030, 7, 1, 16, 100, None),
}


def attention_case(name, dtype=torch.float32):
    rows, tokens, heads, kv_heads, dim, window, softcap = ATTENTION[name]
    slots = torch.cat([torch.randperm(tokens - 1), torch.tensor([tokens - 1])])[tokens - rows :]
    stop = slots.sort().values.to(DEVICE) + 1
    start = (stop - window).clamp(min=0) if window else stop.new_zeros(1).expand(rows)
    # As in a model: the query is a transposed view, and the buffer runs on past the last token.
    query = randn(heads, rows, dim, dtype=dtype).transpose(0, 1)
    kv = randn(2, tokens + 9, kv_heads, dim, dtype=dtype)
    kv[:, tokens:] = torch.nan
    return query, kv[0], kv[1], Visible(start, stop), 1.3 * dim**-0.5, softcap


def naive_attention(query, keys, values, visible, scale, softcap):
    out, lse = torch.zeros_like(query).double(), torch.zeros_like(query[..., 0]).double()
    for row, (start, stop) in enumerate(zip(visible.start, visible.stop, strict=True)):
        for head in range(query.shape[1]):
            kv_head = head * keys.shape[1] // query.shape[1]
            logits = keys[start:stop, kv_head].double() @ query[row, head].double() * scale
            if softcap:
                logits = softcap * (logits / softcap).tanh()
            out[row, head] = logits.softmax(0) @ values[start:stop, kv_head].double()
            lse[row, head] = logits.exp().sum().log()
    return out, lse


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_twin_matches_a_loop_over_rows(name):
    case = attention_case(name)
    close(TWINS.attention(*case), naive_attention(*case))


@pytest.mark.parametrize("seed", range(40))
def test_the_twin_is_right_however_its_rectangles_fall(seed, monkeypatch):
    monkeypatch.setattr(attention, "TILE_ROWS", 1 + seed % 3)
    monkeypatch.setattr(attention, "SHARED_KEYS", 2 + seed % 5)
    torch.manual_seed(seed)
    stop = torch.randint(60, (17,), device=DEVICE).sort().values  # with ties, and rows that see nothing
    start = (stop - [60, 35, 9, 0][seed % 4]).clamp(min=0)
    case = randn(17, 4, 8), *randn(2, 60, 2, 8), Visible(start, stop), 0.4, 2.0 if seed % 7 == 0 else None
    close(TWINS.attention(*case), naive_attention(*case))


@needs_triton
@dtypes
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_kernel_matches_its_twin(name, dtype):
    case = attention_case(name, dtype)
    out, lse = Kernels.load(triton=True).attention(*case)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    close((out, lse), TWINS.attention(*case), dtype)


both = pytest.mark.parametrize("triton", [False, pytest.param(True, marks=needs_triton)])


@both
@pytest.mark.parametrize("tokens", [40, 600])
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("bounds", [([0, 0, 7, 30], [0, 5, 7, 40]), ([3, 3, 3, 3], [3, 3, 3, 3])])
def test_a_row_that_sees_nothing_gets_zero_and_minus_infinity(triton, tokens, softcap, bounds):
    visible = Visible(*torch.tensor(bounds, device=DEVICE))
    case = randn(4, 2, 16), randn(tokens, 1, 16), randn(tokens, 1, 16), visible, 0.25, softcap
    close(Kernels.load(triton).attention(*case), naive_attention(*case))


@both
def test_a_row_does_not_see_a_later_token(triton):
    stop = torch.tensor([1, 4, 5], device=DEVICE) + 1
    query, kv, visible = randn(3, 4, 16), randn(2, 6, 2, 16), Visible(torch.zeros_like(stop), stop)
    before, _ = Kernels.load(triton).attention(query, *kv, visible, 0.25, None)
    kv[:, 3] += 1
    after, _ = Kernels.load(triton).attention(query, *kv, visible, 0.25, None)
    assert (before != after).flatten(1).any(1).tolist() == [False, True, True]


# tokens, kv_heads, head_dim, rotated pairs, interleaved
GATHER = {
    "whole head": (37, 3, 24, 12, False),
    "interleaved": (37, 3, 24, 12, True),
    "partial": (19, 2, 20, 3, False),
    "partial and interleaved": (50, 1, 20, 7, True),
    "no rotation": (33, 5, 12, 0, False),
    "one token": (1, 1, 128, 64, False),
    "no tokens": (0, 2, 16, 8, False),
}


def gather_case(name, dtype=torch.float32):
    """A pool that is NaN outside the rows asked for, and what encoding at the new positions gives."""
    tokens, heads, dim, pairs, interleaved = GATHER[name]
    frequencies = 100.0 ** -torch.linspace(0, 1, pairs, device=DEVICE)
    old, new = torch.randint(60, (2, tokens), device=DEVICE)
    keys, values = randn(2, tokens, heads, dim)
    rows = torch.randperm(71, device=DEVICE)[:tokens]
    pool = torch.empty(2, 71, heads, dim, dtype=dtype, device=DEVICE)
    pool[:, rows] = torch.stack([rope(keys, old, frequencies, interleaved), values]).to(dtype)
    rotation = Rotation.between(frequencies, old, new, interleaved) if pairs else None
    return pool, rows, rotation, torch.stack([rope(keys, new, frequencies, interleaved), values])


def gathered(kernels, pool, rows, rotation):
    before, out = pool.clone(), pool.new_empty(2, len(rows) + 3, *pool.shape[2:])
    kernels.gather(pool, rows, out, rotation)
    assert_close(pool, before, atol=0, rtol=0, equal_nan=True)
    assert out[:, len(rows) :].isnan().all()
    return out[:, : len(rows)]


@pytest.mark.parametrize("name", GATHER)
def test_gather_twin_equals_encoding_at_the_new_positions(name):
    *case, expected = gather_case(name)
    close(gathered(TWINS, *case), expected)


def scatter_case(name, dtype=torch.float32):
    """KV, a change at position 0, and what adding it at each slot's position gives."""
    tokens, heads, dim, pairs, interleaved = GATHER[name]
    frequencies = 100.0 ** -torch.linspace(0, 1, pairs, device=DEVICE)
    kv, change = randn(2, 71, heads, dim).to(dtype), randn(tokens, 2, heads, dim)
    slots = torch.randperm(71, device=DEVICE)[:tokens]
    expected = kv.float().clone()
    expected[:, slots] += torch.stack([rope(change[:, 0], slots, frequencies, interleaved), change[:, 1]])
    rotation = Rotation.between(frequencies, 0 * slots, slots, interleaved) if pairs else None
    return (kv, slots, change, rotation), expected.to(dtype)


@dtypes
@pytest.mark.parametrize("name", GATHER)
@pytest.mark.parametrize("triton", [False, pytest.param(True, marks=needs_triton)])
def test_scatter_adds_the_turned_change_and_touches_nothing_else(triton, name, dtype):
    case, expected = scatter_case(name, dtype)
    Kernels.load(triton).scatter(*case)
    close(case[0], expected, dtype)


@needs_triton
@dtypes
@pytest.mark.parametrize("name", GATHER)
def test_gather_kernel_matches_its_twin(name, dtype):
    *case, _ = gather_case(name, dtype)
    close(gathered(Kernels.load(triton=True), *case), gathered(TWINS, *case), dtype)


@both
@dtypes
@pytest.mark.parametrize("shape", [(13, 3, 24), (1, 1, 5), (0, 2, 8)])
def test_deviation_is_the_squared_distance_in_fp32(triton, dtype, shape):
    rows, heads, dim = shape
    # Large enough that the squares would overflow fp16.
    fresh = 300 * randn(heads, rows, dim, dtype=dtype).transpose(0, 1)
    stored, slots = randn(29, heads, dim, dtype=dtype), torch.randperm(29, device=DEVICE)[:rows]
    expected = [torch.dist(fresh[i].double(), stored[slots[i]].double()).item() ** 2 for i in range(rows)]
    assert_close(Kernels.load(triton).deviation(fresh, stored, slots).cpu(), torch.tensor(expected))


@needs_triton
def test_kernels_compile_for_a100_and_h100():
    # A process of its own, because the interpreter cannot be turned off once Triton is imported.
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    names = "attention_kernel", "merge_kernel", "gather_kernel", "deviation_kernel", "scatter_kernel"
    names += "append_kernel", "paged_kernel", "combine_kernel", "norm_kernel", "gate_kernel", "rope_kernel"
    assert {(c["name"], c["arch"]) for c in compiled} == {(name, arch) for name in names for arch in (80, 90)}
    for kernel in compiled:
        # The code for sm_80 must also fit sm_86 and sm_89, which allow a block less.
        assert kernel["shared"] <= {80: 99, 90: 227}[kernel["arch"]] * 1024, kernel
        assert not kernel["tf32"], kernel
