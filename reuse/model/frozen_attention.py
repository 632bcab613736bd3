"""Differentiable attention for the frozen model, in which several branches each continue one prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from chunkreuse.kernels import attention_onednn
from chunkreuse.kernels.attention import Visible
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.model.architecture import LayerSpec
from chunkreuse.model.attention import is_plain

# Called at each layer with a branch's number, its attention weights `[heads, rows, tokens]`, and the values.
Look = Callable[[int, Tensor, Tensor], None]


class Rows:
    """The rows of one pass: the recomputed slots of the prompt first, and then each branch's tokens.

    KV here is one layer's, `[2, tokens, kv_heads, head_dim]` in fp32.
    """

    def __init__(
        self, specs: Sequence[LayerSpec], prompt_length: int, slots: Tensor, branch_lengths: Sequence[int]
    ) -> None:
        self.slots = slots
        self.lengths = [len(slots), *branch_lengths]
        self._specs = specs
        branch_positions = [
            prompt_length + torch.arange(length, device=slots.device) for length in branch_lengths
        ]
        self.positions = torch.cat([slots, *branch_positions])
        self._visible = {
            window: [Visible.causal(positions, window) for positions in self.positions.split(self.lengths)]
            for window in {spec.window for spec in specs}
        }
        prompt_positions = torch.arange(prompt_length, device=slots.device)
        self._prompt_rotations: dict[Rope | None, Rotation] = {}
        self._row_unrotations: dict[Rope | None, Rotation] = {}
        for rope in {spec.rope for spec in specs if spec.rope}:
            self._prompt_rotations[rope] = rope.between(0 * prompt_positions, prompt_positions)
            self._row_unrotations[rope] = rope.between(self.positions, 0 * self.positions)

    def unrotate(self, index: int, kv: Tensor) -> Tensor:
        """The rows' KV at a layer, with the keys moved from their positions to position 0."""
        return rotated(kv, self._row_unrotations.get(self._specs[index].rope))

    def attend(self, index: int, query: Tensor, kv: Tensor, prompt_kv: Tensor, look: Look | None) -> Tensor:
        """Attention at a layer. `kv` is the rows' own, and `prompt_kv` has its keys at position 0."""
        spec = self._specs[index]
        prompt_kv = rotated(prompt_kv, self._prompt_rotations.get(spec.rope))
        slot_queries, *branch_queries = query.split(self.lengths)
        _, *branch_kvs = kv.split(self.lengths, 1)
        slots_see, *branches_see = self._visible[spec.window]
        outputs = []
        if len(self.slots):
            outputs.append(_attend(spec, slot_queries, prompt_kv, slots_see))
        for branch, visible in enumerate(branches_see):
            joined = torch.cat([prompt_kv, branch_kvs[branch]], 1)
            watch = partial(look, branch) if look else None
            outputs.append(_attend(spec, branch_queries[branch], joined, visible, watch))
        return torch.cat(outputs)


def rotated(kv: Tensor, rotation: Rotation | None) -> Tensor:
    """One layer's KV with its keys rotated. The input is not changed."""
    if rotation is None:
        return kv
    return torch.stack([rotation.apply(kv[0]), kv[1]])


def _attend(
    spec: LayerSpec,
    query: Tensor,
    kv: Tensor,
    visible: Visible,
    watch: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Attention of `[rows, heads, head_dim]`, over KV at positions from 0."""
    queries = len(query) * query.shape[1] // kv.shape[2]
    if (
        not watch
        and spec.softcap is None
        and attention_onednn.suits(kv.device, query.dtype, queries, kv.shape[1])
    ):
        return attention_onednn.Differentiable.apply(query, *kv, visible, spec.scale, spec.sinks)
    keys, values = kv.to(query.dtype).transpose(1, 2)  # [kv_heads, tokens, head_dim]
    query = query.transpose(0, 1)  # [heads, rows, head_dim]
    kv_heads, tokens, _ = keys.shape
    if query.shape[1] == tokens and is_plain(spec, tokens) and not watch:
        output = scaled_dot_product_attention(
            query[None], keys[None], values[None], is_causal=True, scale=spec.scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)
    # With a mask, plain products take half the time of SDPA's backward pass on a CPU.
    weights = _weights(spec, query, keys, visible)
    if watch:
        watch(weights.detach(), kv[1].detach())
    output = weights.reshape(kv_heads, -1, tokens) @ values
    return output.view(query.shape).transpose(0, 1)


def _weights(spec: LayerSpec, query: Tensor, keys: Tensor, visible: Visible) -> Tensor:
    """The attention weights, `[heads, rows, tokens]`."""
    heads, rows, _ = query.shape
    kv_heads, tokens, head_dim = keys.shape
    grouped = (query * spec.scale).reshape(kv_heads, -1, head_dim)
    scores = (grouped @ keys.mT).view(heads, rows, tokens)
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    columns = torch.arange(tokens, device=keys.device)
    seen = (columns >= visible.start[:, None]) & (columns < visible.stop[:, None])
    scores += torch.where(seen, 0, -torch.inf).to(scores.dtype)
    if spec.sinks is not None:
        sinks = spec.sinks.to(scores.dtype)[:, None, None].expand(heads, rows, 1)
        scores = torch.cat([scores, sinks], 2)
    return scores.softmax(-1)[..., :tokens]
