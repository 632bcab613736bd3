"""The driver of one differentiable pass, which can recompute each layer in the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from chunkreuse.model.frozen_attention import Look, Rows
from chunkreuse.model.runner import ModelRunner

# Called with a layer's index, the prompt's KV and the recomputed slots' KV, all with keys at position 0.
# It returns the prompt's corrected KV, into which the recomputed slots are then written.
Correct = Callable[[int, Tensor, Tensor], Tensor]


class _Driver:
    """What a pass and the recomputation of one of its layers share."""

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        return forward(hidden, **inputs)

    def mix(self, mixer: Any, hidden: Tensor) -> Tensor:
        raise AssertionError("a hybrid model is refused")

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):  # the method's hooks work in fp32
            kv = torch.stack([key.float(), value.float()])
            return self._attend(query.to(value.dtype), kv).to(value.dtype)

    def _attend(self, query: Tensor, kv: Tensor) -> Tensor:
        raise NotImplementedError


class Pass(_Driver):
    """One forward pass over `rows`, after a prompt whose KV is `prompt_kv`.

    With `recompute`, autograd keeps a layer's input in place of its activations. The hooks `correct` and
    `look` still run only once, since they may have state.
    """

    def __init__(
        self,
        runner: ModelRunner,
        rows: Rows,
        prompt_kv: Tensor,
        correct: Correct | None,
        look: Look | None,
        recompute: bool,
    ) -> None:
        self._runner = runner
        self._rows = rows
        self._correct = correct
        self._look = look
        self._recompute = recompute and torch.is_grad_enabled()
        # Both have an item for each layer, with keys at position 0.
        self.prompt_kv = list(prompt_kv.unbind())  # repaired as the pass reaches each layer
        self.row_kv: list[Tensor] = []

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        if not self._recompute:
            return forward(hidden, **inputs)
        layer = _RecomputedLayer(self._runner, self._rows, index, partial(forward, **inputs))
        hidden = checkpoint(layer, hidden, use_reentrant=False)
        layer.remember(self.prompt_kv[index], watched=self._look is not None)
        return hidden

    def _attend(self, query: Tensor, kv: Tensor) -> Tensor:
        index = len(self.row_kv)
        with self._not_recomputed():
            self.row_kv.append(self._rows.unrotate(index, kv))
            if len(self._rows.slots):
                self._repair(index)
        look = self._watch if self._look else None
        return self._rows.attend(index, query, kv, self.prompt_kv[index], look)

    def _repair(self, index: int) -> None:
        """Correct the prompt's KV at a layer, and write the recomputed slots into it."""
        slots = self._rows.slots
        recomputed = self.row_kv[index][:, : len(slots)]
        kv = self.prompt_kv[index]
        if self._correct:
            kv = self._correct(index, kv, recomputed)
        self.prompt_kv[index] = kv.index_copy(1, slots, recomputed)

    def _watch(self, branch: int, weights: Tensor, values: Tensor) -> None:
        assert self._look is not None
        with self._not_recomputed():
            self._look(branch, weights, values)

    def _not_recomputed(self) -> AbstractContextManager[None]:
        """A block whose saved tensors autograd keeps, so that `_RecomputedLayer` can leave it out."""
        if not self._recompute:
            return nullcontext()
        return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _RecomputedLayer(_Driver):
    """One layer as `checkpoint` calls it: first within its `Pass`, and again in the backward pass.

    Autograd's graph holds this object. So it must hold neither the pass nor any tensor that the layer
    made, unless detached: Python cannot collect a cycle through the graph.
    """

    def __init__(
        self, runner: ModelRunner, rows: Rows, index: int, forward: Callable[[Tensor], Tensor]
    ) -> None:
        self._runner = runner
        self._rows = rows
        self._index = index
        self._forward = forward
        self._prompt_kv: Tensor | None = None
        self._look: Look | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        if self._prompt_kv is None:
            return self._forward(hidden)
        with self._runner.driving(self):
            return self._forward(hidden)

    def remember(self, prompt_kv: Tensor, watched: bool) -> None:
        """Note what the first run attended to. Later runs must take the same route through attention."""
        self._prompt_kv = prompt_kv.detach().requires_grad_(prompt_kv.requires_grad)
        if watched:
            self._look = lambda branch, weights, values: None

    def _attend(self, query: Tensor, kv: Tensor) -> Tensor:
        assert self._prompt_kv is not None
        return self._rows.attend(self._index, query, kv, self._prompt_kv, self._look)
