"""Attention in fp32 on a CPU, as two oneDNN products and a softmax for each block of rows.

oneDNN compiles a kernel for each new shape, which takes about a millisecond. So rows and keys are padded
to a few sizes, which the next prompt meets again.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from chunkreuse.kernels import trial
from chunkreuse.kernels.attention import Visible
from chunkreuse.kernels.torch_private import onednn_linear

ROW_STEP = 8
KEY_STEP = 64
BLOCK_QUERIES = 384  # the rows of a block, times the heads of a group
# With fewer scores in a block, the calls cost more than oneDNN's speed saves.
LEAST_SCORES = 60_000


class _Block(NamedTuple):
    queries: slice
    keys: slice
    masks: list[tuple[slice, Tensor]]  # to add to some columns of its scores


_blocks: WeakKeyDictionary[Visible, list[_Block]] = WeakKeyDictionary()  # the layers of a pass share them


def suits(device: torch.device, dtype: torch.dtype, queries: int, keys: int) -> bool:
    """Say whether this is quicker than SDPA's kernel, with so many queries and keys for each KV head."""
    enough = min(queries, BLOCK_QUERIES) * keys >= LEAST_SCORES
    return enough and device.type == "cpu" and dtype == torch.float32 and trial.prefers_onednn()


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Visible,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attend from each row to the keys that it sees, of which there must be at least one.

    The arguments and the output are `[rows or tokens, heads, width]`. Values may have a width of their own.
    """
    rows, heads, _ = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    if visible not in _blocks:
        _blocks[visible] = _plan_blocks(visible, group)
    # The heads of a group become extra rows, so that keys are read once and never repeated.
    queries = _by_head(query.unflatten(1, (kv_heads, group)), ROW_STEP).flatten(1, 2)
    queries.mul_(scale / (softcap or 1))
    keys = _by_head(keys, KEY_STEP)
    values = _by_head(values, KEY_STEP)
    out = query.new_empty(queries.shape[1] // group, kv_heads, group, values.shape[2])
    for head in range(kv_heads):
        for block in _blocks[visible]:
            scores = onednn_linear(queries[head, block.queries], keys[head, block.keys])
            if softcap is not None:
                scores.tanh_().mul_(softcap)
            for columns, mask in block.masks:
                scores.view(len(mask), group, -1)[..., columns].add_(mask)
            weights = _softmax_(scores, None if sinks is None else sinks.view(kv_heads, group)[head])
            mixed = onednn_linear(weights, values[head, block.keys].T).unflatten(0, (-1, group))
            out[block.queries.start // group : block.queries.stop // group, head] = mixed
    return out[:rows].flatten(1, 2)


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Give what `attention.dense` does, for the many queries of a batch that share some keys."""
    out = torch.empty(q.shape)
    lse = torch.empty(q.shape[:3])
    for part, head in product(*map(range, q.shape[:2])):
        keys = (k[part, head] * scale).contiguous()
        values = v[part, head].contiguous()
        for first in range(0, q.shape[2], 2 * BLOCK_QUERIES):
            rows = slice(first, first + 2 * BLOCK_QUERIES)
            scores = onednn_linear(q[part, head, rows], keys)
            if mask is not None:
                scores += mask[part, 0, rows]
            peaks = scores.amax(-1)
            weights = _softmax_(scores, None)
            lse[part, head, rows] = peaks - weights.amax(-1).log_()
            out[part, head, rows] = onednn_linear(weights, values.T)
    return out, lse


def _by_head(rows: Tensor, step: int) -> Tensor:
    """Copy `[rows, kv_heads, ...]` to `[kv_heads, rows, ...]`, padded with zeros to a multiple of `step`."""
    padded = rows.new_empty(rows.shape[1], _round_up(len(rows), step), *rows.shape[2:])
    padded[:, : len(rows)] = rows.transpose(0, 1)
    padded[:, len(rows) :] = 0
    return padded


def _softmax_(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Turn scores into weights in place. `sinks` has a logit for each head of the group."""
    if sinks is None:
        return torch.softmax(scores, -1, out=scores)
    totals = torch.logaddexp(scores.logsumexp(-1).view(-1, len(sinks)), sinks)
    return scores.sub_(totals.view(-1, 1)).exp_()


def _plan_blocks(visible: Visible, group: int) -> list[_Block]:
    """Cut the rows into blocks, each with the keys that any of its rows sees."""
    rows = len(visible.stop)
    padded = torch.arange(_round_up(rows, ROW_STEP)).clamp_(max=rows - 1)
    size = _round_up(max(BLOCK_QUERIES // group, 1), ROW_STEP)
    blocks = []
    for first in range(0, rows, size):
        start = visible.start[padded[first : first + size], None, None]
        stop = visible.stop[padded[first : first + size], None, None]
        low = int(start[0]) // KEY_STEP * KEY_STEP
        high = _round_up(int(stop[-1]), KEY_STEP)
        # Every row sees the keys between the last start and the first stop, so those need no mask.
        masks = []
        for left, right in (low, int(start[-1])), (int(stop[0]), high):
            columns = torch.arange(left, right)
            if len(columns):
                mask = torch.where((columns < start) | (columns >= stop), -torch.inf, 0.0)
                masks.append((slice(left - low, right - low), mask))
        blocks.append(_Block(slice(first * group, (first + len(stop)) * group), slice(low, high), masks))
    return blocks


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
