"""Attention on stored pages for a packed batch, driven by one table of integers on the device.

The launches depend on the number of rows alone. All else, addresses included, is read from the table, so a
CUDA graph of them serves any batch that fits its buffers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from chunkreuse.kernels.attention_triton import LN_2, accumulate, normalise
from chunkreuse.kernels.codec import Stored
from chunkreuse.kernels.codec_triton import constants, decode
from chunkreuse.kernels.paged import Attend
from chunkreuse.kernels.paged_table import HEADER, ITEM, PAIR, ROW, SOURCE, Packed, block_sizes
from chunkreuse.kernels.runs import PAGE_TOKENS, AttentionSpec, Reader, attending


@triton.jit(do_not_specialize=["layer", "vectors"])
def append_kernel(
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    layer: int,
    vectors: int,
    key_row_stride: int,
    key_head_stride: int,
    value_row_stride: int,
    value_head_stride: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    # A vector is one head of one row.
    vector = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), vectors - 1)[:, None]
    row = vector // KV_HEADS
    head = vector % KV_HEADS
    header = table + layer * HEADER
    record = table + tl.load(header + 2) + row * ROW
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    source = table + tl.load(header + 3) + SOURCE * tl.load(record + 2)
    target = tl.load(record + 3)
    inside = (target >= 0) & (dim < DIM)
    address = (target * KV_HEADS + head) * DIM + dim
    k = tl.load(key + row * key_row_stride + head * key_head_stride + dim, inside)
    tl.store(tl.load(source).to(tl.pointer_type(key.dtype.element_ty)) + address, k, inside)
    v = tl.load(value + row * value_row_stride + head * value_head_stride + dim, inside)
    tl.store(tl.load(source + 1).to(tl.pointer_type(key.dtype.element_ty)) + address, v, inside)


@triton.jit
def _cos_sin(turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the cosine and sine of an angle of up to half a turn, by Taylor series of the half angle.

    The library's functions take far more registers.
    """
    x = turn * 3.141592653589793
    square = x * x
    cos = tl.full(x.shape, 1, tl.float32)
    sin = tl.full(x.shape, 1, tl.float32)
    for n in tl.static_range(12, 0, -2):
        cos = 1 - cos * square * (1 / (n * (n - 1)))
        sin = 1 - sin * square * (1 / (n * (n + 1)))
    sin *= x
    return cos * cos - sin * sin, 2 * sin * cos


@triton.jit
def _decode(
    source: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    ALONG_TOKENS: tl.constexpr,
) -> tl.tensor:
    codes = tl.load(source).to(tl.pointer_type(tl.uint8))
    scales = tl.load(source + 2).to(tl.pointer_type(tl.float16))
    return decode(codes, scales, row, channel, inside, WIDTH, BITS, FLOATING, ALONG_TOKENS)


@triton.jit(do_not_specialize=["layer"])
def paged_kernel(
    query: tl.tensor,
    table: tl.tensor,
    turns: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    layer: int,
    row_stride: int,
    head_stride: int,
    scale: float,
    softcap: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CAPPED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    KEYS_ALONG_TOKENS: tl.constexpr,
    VALUES_ALONG_TOKENS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    header = table + layer * HEADER
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    for number in range(tl.program_id(1), tl.load(header + 4).to(tl.int32), tl.num_programs(1)):
        item = table + tl.load(header) + number * ITEM
        source = table + tl.load(header + 3) + SOURCE * tl.load(item)
        keys = tl.load(source).to(tl.pointer_type(query.dtype.element_ty))
        values = tl.load(source + 1).to(tl.pointer_type(query.dtype.element_ty))
        if ALIGNED:
            keys = tl.multiple_of(keys, 16)
            values = tl.multiple_of(values, 16)
        pages = tl.load(item + 1)
        first = tl.load(item + 2).to(tl.int32)
        end = tl.load(item + 4)
        folded = tl.load(item + 3) + tl.arange(0, BLOCK_ROWS)
        live = folded < end
        pair = table + tl.load(header + 1) + tl.minimum(folded, end - 1) // GROUP * PAIR
        head = kv_head * GROUP + folded % GROUP
        origin = query + (tl.load(pair) * row_stride + head * head_stride)[:, None]
        q = tl.load(origin + dim, dim < DIM, other=0)
        if PAIRS > 0:
            rotated = dim < 2 * PAIRS
            sign = tl.where(dim % 2 == 0 if INTERLEAVED else dim < PAIRS, 1, -1)
            partner = tl.load(origin + dim + sign * (1 if INTERLEAVED else PAIRS), rotated, other=0)
            frequency = turns + 2 * (dim // 2 if INTERLEAVED else dim % PAIRS)
            whole = tl.load(frequency, rotated, other=0)
            rest = tl.load(frequency + 1, rotated, other=0)
            # Whole turns overflow and are gone. In fp32, a shift of 100,000 would be 0.004 radians off.
            shift = tl.load(pair + 1).to(tl.int32)[:, None]
            cos, sin = _cos_sin(((shift * whole).to(tl.float32) + shift * (rest * 2.0**-30)) * 2.0**-32)
            q = (q.to(tl.float32) * cos + sign * partner.to(tl.float32) * sin).to(q.dtype)

        start = tl.load(pair + 2).to(tl.int32)
        stop = tl.load(pair + 3).to(tl.int32)
        hides = tl.load(pair + 4)
        last = tl.max(stop, 0)
        peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
        total = tl.zeros([BLOCK_ROWS], tl.float32)
        mixed = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
        for base in range(tl.min(start, 0), last, BLOCK_KEYS):
            column = base + tl.arange(0, BLOCK_KEYS)
            token = first + column
            page = tl.load(table + pages + token // PAGE, column < tl.where(pages >= 0, last, 0), other=0)
            place = tl.where(pages >= 0, page * PAGE + token % PAGE, token)
            address = ((place * KV_HEADS + kv_head) * DIM)[:, None] + dim
            inside = (column < last)[:, None] & (dim < DIM)
            seen = (column[None, :] >= start[:, None]) & (column[None, :] < stop[:, None])
            # The 64 marks from this block's first key on.
            bit, marked = hides + base, (hides >= 0) & (base < stop)
            low = tl.load(table + (bit >> 6), marked, other=0).to(tl.uint64)
            high = tl.load(table + (bit >> 6) + 1, marked, other=0).to(tl.uint64)
            skip = (bit & 63).to(tl.uint64)
            marks = low >> skip | high << 1 << 63 - skip
            hidden = marks[:, None] >> tl.arange(0, BLOCK_KEYS).to(tl.uint64)[None, :] & 1
            # A request's own rows are never quantised.
            if BITS > 0 and tl.load(source + 2) != 0:
                at = place[:, None], kv_head * DIM + dim
                k = _decode(source, *at, inside, KV_HEADS * DIM, BITS, FLOATING, KEYS_ALONG_TOKENS).to(
                    q.dtype
                )
                v = _decode(source + 1, *at, inside, KV_HEADS * DIM, BITS, FLOATING, VALUES_ALONG_TOKENS).to(
                    q.dtype
                )
            else:
                k = tl.load(keys + address, inside, other=0)
                v = tl.load(values + address, inside, other=0)
            peak, total, mixed = accumulate(
                q, k, v, seen & (hidden == 0), peak, total, mixed, scale, softcap, CAPPED
            )

        result, logs = normalise(peak * LN_2, total, mixed)
        target = tl.load(pair + 5) * (KV_HEADS * GROUP) + head
        tl.store(parts + target[:, None] * DIM + dim, result, live[:, None] & (dim < DIM))
        tl.store(part_lse + target, logs, live)


@triton.jit(do_not_specialize=["layer"])
def combine_kernel(
    parts: tl.tensor,
    part_lse: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    layer: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    record = table + tl.load(table + layer * HEADER + 2) + row * ROW
    first = tl.load(record)
    count = tl.load(record + 1).to(tl.int32)
    dim = tl.arange(0, BLOCK_DIM)
    head = tl.minimum(tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), HEADS - 1)
    peak = tl.full([BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head)
        total = total + 1
    mixed = tl.zeros([BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for base in range(0, count, BLOCK_PARTS):
        part = base + tl.arange(0, BLOCK_PARTS)[:, None]
        source = (first + part) * HEADS + head[None, :]
        logs = tl.load(part_lse + source, part < count, other=float("-inf"))
        inside = (part < count)[:, :, None] & (dim < DIM)[None, None, :]
        outputs = tl.load(parts + source[:, :, None] * DIM + dim[None, None, :], inside, other=0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights = tl.exp(logs - higher[None, :])
        fade = tl.exp(peak - higher)
        mixed = mixed * fade[:, None] + tl.sum(outputs * weights[:, :, None], 0)
        total = total * fade + tl.sum(weights, 0)
        peak = higher
    result = normalise(peak, total, mixed)[0].to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head)[:, None] * DIM + dim[None, :], result, dim[None, :] < DIM)


@dataclass(frozen=True)
class Buffers:
    """The device memory that the paged kernels use: a batch's table, and the outputs of its parts."""

    table: Tensor
    parts: Tensor  # [outputs, heads, head_dim], fp32
    part_lse: Tensor

    @classmethod
    def allocate(cls, words: int, outputs: int, heads: int, like: Tensor) -> "Buffers":
        parts = like.new_empty(outputs, heads, like.shape[3], dtype=torch.float32)
        return cls(like.new_empty(words, dtype=torch.int64), parts, parts.new_empty(outputs, heads))

    def fill(self, packed: Packed) -> bool:
        """Copy a batch's table to the device if the batch fits, and return whether it does.

        The table holds bare addresses, so the caller must keep the batch's tensors alive.
        """
        fits = len(packed.words) <= len(self.table) and packed.outputs <= len(self.parts)
        if fits:
            self.table[: len(packed.words)].copy_(packed.words)
        return fits

    def launcher(
        self, layers: Sequence[AttentionSpec], like: Tensor, block_rows: int, programs: int, stored: Stored
    ) -> Attend:
        """Return the attention function for whichever batch the buffers hold, in blocks of `block_rows`.

        The batch's items are dealt out to `programs` programs. Its pages must be in the codec of `stored`, or
        not be quantised.
        """
        _, heads, dim = self.parts.shape
        kv_heads = like.shape[2]
        dtype = like.dtype
        sizes = block_sizes(block_rows, like)
        block_dim = sizes["BLOCK_DIM"]
        codec = constants(stored)
        # Latent attention's one head is too wide for more at once.
        vectors = 32 if block_dim <= 256 else 4
        # On a GPU, a program for each head merges five times as fast. The interpreter pays for each program.
        block_heads = 1 if like.is_cuda or block_dim > 256 else 8

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            spec = layers[layer]
            out = query.new_empty(query.shape)
            q, k, v = (
                x.to(dtype) if x.stride(2) == 1 else x.contiguous().to(dtype) for x in (query, key, value)
            )
            with torch.cuda.device_of(q):  # Triton launches on the current device
                append_kernel[(triton.cdiv(len(q) * kv_heads, vectors),)](
                    k,
                    v,
                    self.table,
                    layer,
                    len(q) * kv_heads,
                    *k.stride()[:2],
                    *v.stride()[:2],
                    KV_HEADS=kv_heads,
                    DIM=dim,
                    BLOCK=vectors,
                    BLOCK_DIM=block_dim,
                )
                paged_kernel[(kv_heads, programs)](
                    q,
                    self.table,
                    spec.rope.turns if spec.rope else None,
                    self.parts,
                    self.part_lse,
                    layer,
                    *q.stride()[:2],
                    float(spec.scale),
                    float(spec.softcap or 1),
                    KV_HEADS=kv_heads,
                    GROUP=heads // kv_heads,
                    DIM=dim,
                    PAIRS=len(spec.rope.frequencies) if spec.rope else 0,
                    INTERLEAVED=bool(spec.rope and spec.rope.interleaved),
                    CAPPED=spec.softcap is not None,
                    ALIGNED=dim * dtype.itemsize % 16 == 0,
                    PAGE=PAGE_TOKENS,
                    **codec,
                    **sizes,
                )
                combine_kernel[(len(q), triton.cdiv(heads, block_heads))](
                    self.parts,
                    self.part_lse,
                    self.table,
                    spec.sinks,
                    out,
                    layer,
                    HEADS=heads,
                    DIM=dim,
                    BLOCK_PARTS=32 if block_dim <= 256 else 8,
                    BLOCK_HEADS=block_heads,
                    BLOCK_DIM=block_dim,
                )
            return out

        return attend


def paged(readers: Sequence[Reader], layers: Sequence[AttentionSpec], heads: int) -> Attend:
    rows = sum(len(reader.slots[0]) for reader in readers)
    likes = attending(readers)
    packed = Packed(readers, layers, heads, rows)
    launches = {}
    coded = next((run.pages for reader in readers for run in reader.runs if run.pages.codec), None)
    for layer, like in likes.items():
        if like.device not in launches:
            buffers = Buffers.allocate(len(packed.words), packed.outputs, heads, like)
            buffers.fill(packed)
            stored = coded.kv[layer] if coded else like
            launches[like.device] = buffers.launcher(layers, like, packed.block_rows, packed.items, stored)
    # The table holds bare addresses, so the tensors must live as long as it does.
    return lambda layer, query, *kv, _alive=readers: launches[query.device](layer, query, *kv)
