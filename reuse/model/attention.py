"""Causal attention over dense keys, by the quickest back end for the layer, the device and the rows."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from chunkreuse.kernels import Kernels, attention_onednn
from chunkreuse.kernels.attention import Visible, with_sinks
from chunkreuse.kernels.runs import AttentionSpec
from chunkreuse.kernels.torch_private import sdpa_backend

DENSE_SHARE = 0.85  # past this share of the rows, computing all on the unmasked causal path is quicker
# On an H100, SDPA spends 40 ms on a plan for each new length. Under this many tokens, that is not won back.
PLANNED_TOKENS = 16_384


def is_plain(spec: AttentionSpec, tokens: int) -> bool:
    """Say whether SDPA gets this layer right with no mask."""
    return spec.softcap is None and spec.sinks is None and (spec.window is None or spec.window >= tokens)


def repeats_heads(like: Tensor) -> bool:
    """CUDA's only fused fp32 kernel takes no grouped heads, and the fallback builds all the scores."""
    return like.is_cuda and like.dtype == torch.float32


def causal_attention(
    kernels: Kernels,
    spec: AttentionSpec,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Visible,
    recurring: bool = False,
) -> tuple[Tensor, str]:
    """Give the output, and the name of its back end. Tensors are `[rows or tokens, heads, width]`.

    A `recurring` number of tokens is one of a few that come again and again, as in a graph.
    """
    queries = len(query) * query.shape[1] // keys.shape[1]
    by_onednn = attention_onednn.suits(keys.device, keys.dtype, queries, len(keys))
    if by_onednn and not kernels.triton and query.dtype == keys.dtype:
        out = attention_onednn.attention(query, keys, values, visible, spec.scale, spec.softcap, spec.sinks)
        return out, "onednn"
    if keys.shape[2] != values.shape[2]:  # expanded from a latent. The other kernels take one width
        width = max(keys.shape[2], values.shape[2])
        query, keys, wide = (pad(x, (0, width - x.shape[2])) for x in (query, keys, values))
        out, backend = causal_attention(kernels, spec, query, keys, wide, visible, recurring)
        return out[..., : values.shape[2]], backend
    avoids_plan = kernels.triton and not recurring and _plan_is_a_loss(keys)
    if avoids_plan or not is_plain(spec, len(keys)) or len(query) < DENSE_SHARE * len(keys):
        out, lse = kernels.attention(query, keys, values, visible, spec.scale, spec.softcap)
        return with_sinks(out, lse, spec.sinks)[0], kernels.attention_name
    if len(query) == len(keys) and not visible.repeats:
        return full_attention(query, keys, values, spec.scale)
    slots = visible.stop - 1
    spread = query.new_zeros(len(keys), *query.shape[1:]).index_copy_(0, slots, query)
    out, backend = full_attention(spread, keys, values, spec.scale)
    return out[slots], backend


def _plan_is_a_loss(keys: Tensor) -> bool:
    """For these keys, our Triton kernel is within a tenth of SDPA's speed, and needs no plan."""
    return keys.is_cuda and keys.itemsize == 2 and keys.shape[2] <= 128 and len(keys) < PLANNED_TOKENS


def full_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, str]:
    """Run causal SDPA, with a row of `query` for every key."""
    query, keys, values = (tensor.transpose(0, 1)[None] for tensor in (query, keys, values))
    if repeats_heads(query):
        group = query.shape[1] // keys.shape[1]
        keys = keys.repeat_interleave(group, 1)
        values = values.repeat_interleave(group, 1)
    grouped = query.shape[1] != keys.shape[1]
    out = scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale, enable_gqa=grouped)
    backend = sdpa_backend(query, keys, values, is_causal=True, enable_gqa=grouped)
    return out[0].transpose(0, 1), f"sdpa {backend}"
