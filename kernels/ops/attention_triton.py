"""Flash-style attention for scattered rows.

When there are few rows, the keys are split between programs, and a second kernel merges the results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chunkreuse.kernels.attention import Visible

# Keys are split until about this many programs run: two for each SM of an H100.
TARGET_PROGRAMS = 256
MIN_SPLIT_KEYS = 256
MAX_SPLITS = 32
FEW_ROWS = 16
AT_ONCE = tl.constexpr(4)  # the splits that one step of a merge reads
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def accumulate(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    seen: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    scale: float,
    softcap: float,
    CAPPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add one block of keys to a running softmax, whose `peak` is a base-2 logarithm.

    If `seen` is None, every row sees every key.
    """
    logits = tl.dot(q, tl.trans(k), input_precision="ieee")
    if CAPPED:
        decay = tl.exp(-2 * scale * tl.abs(logits) / softcap)
        logits = tl.where(logits < 0, -softcap, softcap) * (1 - decay) / (1 + decay) / scale
    if seen is not None:
        logits = tl.where(seen, logits, float("-inf"))
    bits = scale / LN_2
    higher = tl.maximum(peak, tl.max(logits, 1) * bits)
    weights = tl.exp2(logits * bits - higher[:, None])
    fade = tl.exp2(peak - higher)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def normalise(peak: tl.tensor, total: tl.tensor, mixed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a running softmax's output and log-sum-exp. A row that saw nothing gets 0 and -inf."""
    divisor = tl.where(total > 0, total, 1.0)
    return mixed / divisor[:, None], tl.where(total > 0, peak + tl.log(divisor), float("-inf"))


# Specialising on these would compile again in the middle of a timed run.
@triton.jit(do_not_specialize=["starts", "stops", "rows"])
def attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    rows: int,
    row_stride: int,
    head_stride: int,
    scale: float,
    softcap: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    # Late rows see the most keys, so they go first, for all heads. A group's heads count as extra rows.
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    kv_head = tl.program_id(0)
    split = tl.program_id(2)
    folded = block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = folded < rows * GROUP
    row = tl.minimum(folded // GROUP, rows - 1)
    head = kv_head * GROUP + folded % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    q = tl.load(query + (row * row_stride + head * head_stride)[:, None] + dim, dim < DIM, other=0)

    start = tl.load(starts + row).to(tl.int32)
    stop = tl.load(stops + row).to(tl.int32)
    first = tl.min(start, 0)
    last = tl.max(stop, 0)
    share = tl.cdiv(tl.cdiv(last - first, tl.num_programs(2)), BLOCK_KEYS) * BLOCK_KEYS
    first += split * share
    last = tl.minimum(last, first + share)

    # A finite floor keeps a row that has seen nothing yet clear of inf - inf.
    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    # Every row sees the whole of most blocks, and those need no mask.
    low = first + tl.cdiv(tl.maximum(tl.max(start, 0) - first, 0), BLOCK_KEYS) * BLOCK_KEYS
    clear = tl.maximum(tl.minimum(tl.min(stop, 0), last) - low, 0) // BLOCK_KEYS * BLOCK_KEYS
    column = tl.arange(0, BLOCK_KEYS)
    tile = ((column * KV_HEADS + kv_head) * DIM)[:, None] + dim
    for base in range(low, low + clear, BLOCK_KEYS):
        at = tl.cast(base, tl.int64) * (KV_HEADS * DIM)
        k = tl.load(keys + at + tile, dim < DIM, other=0)
        v = tl.load(values + at + tile, dim < DIM, other=0)
        peak, total, mixed = accumulate(q, k, v, None, peak, total, mixed, scale, softcap, CAPPED)
    for edge in range(first, last - clear, BLOCK_KEYS):
        base = edge + tl.where(edge < low, 0, clear)
        at = tl.cast(base, tl.int64) * (KV_HEADS * DIM)
        slot = base + column
        inside = (slot < last)[:, None] & (dim < DIM)
        k = tl.load(keys + at + tile, inside, other=0)
        v = tl.load(values + at + tile, inside, other=0)
        seen = (slot[None, :] >= start[:, None]) & (slot[None, :] < stop[:, None])
        peak, total, mixed = accumulate(q, k, v, seen, peak, total, mixed, scale, softcap, CAPPED)

    result, logs = normalise(peak * LN_2, total, mixed)
    target = (split * rows + row) * (KV_HEADS * GROUP) + head
    tl.store(out + target[:, None] * DIM + dim, result.to(out.dtype.element_ty), live[:, None] & (dim < DIM))
    tl.store(lse + target, logs, live)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: int,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    vector = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS)
    dim = tl.arange(0, BLOCK_DIM)
    logs = tl.load(part_lse + split.to(tl.int64) * tl.num_programs(0) + vector, split < splits, float("-inf"))
    peak = tl.maximum(tl.max(logs, 0), -1e30)
    total = tl.sum(tl.exp(logs - peak), 0)
    divisor = tl.where(total > 0, total, 1.0)
    mixed = tl.zeros([AT_ONCE, BLOCK_DIM], tl.float32)
    for base in range(0, splits, AT_ONCE):
        some = base + tl.arange(0, AT_ONCE)[:, None]
        source = some.to(tl.int64) * tl.num_programs(0) + vector
        weights = tl.exp(tl.load(part_lse + source, some < splits, other=float("-inf")) - peak)
        inside = (some < splits) & (dim < DIM)[None, :]
        mixed += weights * tl.load(parts + source * DIM + dim[None, :], inside, other=0)
    result = tl.sum(mixed, 0) / divisor
    tl.store(out + vector * DIM + dim, result.to(out.dtype.element_ty), dim < DIM)
    tl.store(lse + vector, tl.where(total > 0, peak + tl.log(divisor), float("-inf")))


def blocks(folded_rows: int, dim: int, itemsize: int) -> dict[str, int]:
    """Return block sizes and launch options that fit the shared memory of sm_80 and later.

    Those for heads of 128 in 16 bits were the quickest of those tried on an H100. There are only two sizes of
    row block, since each size is compiled when it is first met.
    """
    block_dim = max(16, triton.next_power_of_2(dim))
    if block_dim > 256:  # latent attention
        return {"BLOCK_ROWS": 16, "BLOCK_KEYS": 16, "BLOCK_DIM": block_dim, "num_warps": 8, "num_stages": 1}
    wide = block_dim * itemsize > 256
    most_rows = 32 if wide else 64
    return {
        "BLOCK_ROWS": FEW_ROWS if folded_rows <= FEW_ROWS else most_rows,
        "BLOCK_KEYS": 32 if wide else 64,
        "BLOCK_DIM": block_dim,
        "num_warps": 4,
        "num_stages": 2 if wide else 3,
    }


def attention(
    query: Tensor, keys: Tensor, values: Tensor, visible: Visible, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    rows, heads, dim = query.shape
    tokens, kv_heads, _ = keys.shape
    group = heads // kv_heads
    query = query if query.stride(2) == 1 else query.contiguous()
    sizes = blocks(rows * group, dim, query.itemsize)
    row_blocks = triton.cdiv(rows * group, sizes["BLOCK_ROWS"])
    programs = max(1, row_blocks * kv_heads)
    splits = max(1, min(TARGET_PROGRAMS // programs, tokens // MIN_SPLIT_KEYS, MAX_SPLITS))

    out = query.new_empty(rows, heads, dim)
    lse = query.new_empty(rows, heads, dtype=torch.float32)
    parts = out
    part_lse = lse
    if splits > 1:
        parts = lse.new_empty(splits, *out.shape)
        part_lse = lse.new_empty(splits, *lse.shape)
    with torch.cuda.device_of(query):  # Triton launches on the current device
        attention_kernel[(kv_heads, row_blocks, splits)](
            query,
            keys.contiguous(),
            values.contiguous(),
            visible.start.contiguous(),
            visible.stop.contiguous(),
            parts,
            part_lse,
            rows,
            query.stride(0),
            query.stride(1),
            float(scale),
            float(softcap or 1),
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            CAPPED=softcap is not None,
            **sizes,
        )
        if splits > 1:
            merge_kernel[(rows * heads,)](
                parts,
                part_lse,
                out,
                lse,
                splits,
                DIM=dim,
                BLOCK_SPLITS=MAX_SPLITS,
                BLOCK_DIM=sizes["BLOCK_DIM"],
                num_warps=1,
            )
    return out, lse
