"""A layer's RMS norm, gate and RoPE, each in one pass over its input. The stock code takes up to ten.

All arithmetic is in fp32, and is rounded once. The stock modules are the specification.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

GATE_BLOCK = 2048
TILE = 4096  # the numbers that one program takes, where vectors are shorter than this


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: int,
    epsilon: float,
    offset: float,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channel = tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = (row < rows) & (channel < WIDTH)
    x = tl.load(source + row * WIDTH + channel, inside, other=0).to(tl.float32)
    scale = tl.load(weight + channel, channel < WIDTH, other=0).to(tl.float32) + offset
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None] * scale
    tl.store(out + row * WIDTH + channel, normed.to(out.dtype.element_ty), inside)


def rms_norm(weight: Tensor, epsilon: float, offset: float, x: Tensor) -> Tensor:
    """Normalise the last dimension of `x`, and scale it by `weight + offset`."""
    x = x.contiguous()
    out = torch.empty_like(x)
    width = x.shape[-1]
    rows = x.numel() // width
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, TILE // block_width)
    with torch.cuda.device_of(x):  # Triton launches on the current device
        norm_kernel[(triton.cdiv(rows, block_rows),)](
            x,
            weight,
            out,
            rows,
            float(epsilon),
            float(offset),
            WIDTH=width,
            BLOCK_ROWS=block_rows,
            BLOCK_WIDTH=block_width,
            num_warps=8,
        )
    return out


@triton.jit
def gate_kernel(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    inside = channel < WIDTH
    opening = tl.load(gate + at, inside, other=0).to(tl.float32)
    gated = opening * tl.sigmoid(opening) * tl.load(up + at, inside, other=0).to(tl.float32)
    tl.store(out + at, gated.to(out.dtype.element_ty), inside)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, for two tensors of one shape."""
    gate = gate.contiguous()
    out = torch.empty_like(gate)
    width = gate.shape[-1]
    grid = gate.numel() // width, triton.cdiv(width, GATE_BLOCK)
    with torch.cuda.device_of(gate):
        gate_kernel[grid](gate, up.contiguous(), out, WIDTH=width, BLOCK=GATE_BLOCK)
    return out


@triton.jit
def _turn(
    source: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Rotate some heads of this program's row."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    first = tl.arange(0, BLOCK_DIM // 2)[None, :]
    second = first + DIM // 2
    paired = first < DIM // 2
    inside = (head < HEADS) & paired
    vector = (row * HEADS + head) * DIM
    x = tl.load(source + vector + first, inside, other=0).to(tl.float32)
    y = tl.load(source + vector + second, inside, other=0).to(tl.float32)
    cos += row * DIM
    sin += row * DIM
    turned = x * tl.load(cos + first, paired, other=0) - y * tl.load(sin + first, paired, other=0)
    tl.store(out + vector + first, turned.to(out.dtype.element_ty), inside)
    turned = y * tl.load(cos + second, paired, other=0) + x * tl.load(sin + second, paired, other=0)
    tl.store(out + vector + second, turned.to(out.dtype.element_ty), inside)


@triton.jit
def rope_kernel(
    query: tl.tensor,
    key: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    _turn(query, query_out, cos, sin, HEADS, DIM, BLOCK_HEADS, BLOCK_DIM)
    _turn(key, key_out, cos, sin, KV_HEADS, DIM, BLOCK_HEADS, BLOCK_DIM)


def apply_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate each channel with the one that is half a head away.

    `query` and `key` are `[1, heads, rows, head_dim]`, and `cos` and `sin` are `[1, rows, head_dim]`.
    """
    _, heads, rows, dim = query.shape
    kv_heads = key.shape[1]
    inputs = [tensor.transpose(1, 2).contiguous() for tensor in (query, key)]
    outputs = [torch.empty_like(tensor) for tensor in inputs]
    block_dim = triton.next_power_of_2(dim)
    block_heads = max(1, TILE // 2 // block_dim)
    with torch.cuda.device_of(query):
        rope_kernel[(rows, triton.cdiv(max(heads, kv_heads), block_heads))](
            *inputs,
            *outputs,
            cos.contiguous(),
            sin.contiguous(),
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            BLOCK_HEADS=block_heads,
            BLOCK_DIM=block_dim,
        )
    return outputs[0].transpose(1, 2), outputs[1].transpose(1, 2)
