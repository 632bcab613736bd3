"""A served request as a cache that transformers can go on from."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from chunkreuse.engine.forward import passes
from chunkreuse.engine.forward.steps import prefill_step
from chunkreuse.engine.hooks.layer import Layer
from chunkreuse.engine.hooks.repair import Repair
from chunkreuse.engine.hooks.request import Request, kv_of
from chunkreuse.engine.kv.slots import Slots
from chunkreuse.engine.plan import Plan
from chunkreuse.engine.runtime import Runtime
from chunkreuse.errors import InputError
from chunkreuse.kernels.layout import State
from chunkreuse.model import stock_cache

Contents = list[Tensor | State]  # for each layer, its KV or its recurrent state


def to_transformers(request: Request, repair: Repair, computed: list[Slots]) -> DynamicCache:
    """Copy a served prompt's KV into a stock cache. `computed` has the slots computed at each layer."""
    kv = kv_of(request)
    runtime = kv.runtime
    last = kv.length - 1
    if reason := _inexpressible(request):
        raise InputError(f"transformers cannot go on from this result: {reason}")

    def contents() -> Contents:
        kv.check_model()
        if not runtime.exports:
            _check_form(runtime)
        layers = kv.layers()
        states = _states_before_last(request, repair, computed, layers) if runtime.architecture.hybrid else {}
        return [states.get(index, layer[:, :last]) for index, layer in enumerate(layers)]

    return stock_cache.build(runtime.layouts, runtime.exclusive(contents), last)


def _inexpressible(request: Request) -> str | None:
    """Say why the stock model would compute something else from this KV, if it would."""
    kv = kv_of(request)
    placement = kv.placement
    if kv.own_attention:
        return "the method has an attention of its own, which the stock layers would not use"
    if request.tokens != request.prompt.ids:
        return "the method shows the model other tokens than the prompt's"
    if placement.positions[-1] != kv.length - 1 or placement.next_position != kv.length:
        return (
            f"the method leaves gaps or overlaps, so its {kv.length} tokens span {placement.next_position} "
            "positions, and `generate` takes a position from the cache's length"
        )
    modules: Any = kv.runtime.model.modules()
    if any(isinstance(deltas := vars(m).get("rope_deltas"), Tensor) and deltas.any() for m in modules):
        return "the model still has the rope_deltas of an image, and would add them: set them to None"
    return None


def _check_form(runtime: Runtime) -> None:
    """Refuse a family that caches something else than what its attention sees."""
    tokens = tuple(range(runtime.architecture.vocab // 2, runtime.architecture.vocab // 2 + 2))
    kv = passes.encode(runtime, tokens, Plan())
    states = kv.states.made.get(len(tokens), {})
    ours = [states.get(index, layer) for index, layer in enumerate(kv.layers())]
    stock_cache.require_same(runtime.model, tokens, stock_cache.build(runtime.layouts, ours, len(tokens)))
    runtime.exports = True


def _states_before_last(
    request: Request, repair: Repair, computed: list[Slots], layers: list[Tensor]
) -> dict[int, State]:
    """A state cannot be rolled back, so the prefill runs again, with the choices that the method made."""
    kv = kv_of(request)
    went_on = [*computed[1:], kv.survivors]

    def chosen(layer: Layer) -> Tensor:
        return torch.isin(layer.slots, went_on[layer.index].tensor)

    correct = partial(_as_served, layers) if kv.corrected else None
    again = replace(repair, slots=computed[0].tensor, score=chosen, correct=correct)
    cuts = kv.states.cuts
    with kv.set_aside():
        kv.states.cuts = [kv.length - 1]
        try:
            passes.run([prefill_step(kv, again, request, logits=0)])
        finally:
            kv.states.cuts = cuts
        kv.meter.take_flops()
        return kv.states.made.get(kv.length - 1, {})


def _as_served(kv: list[Tensor], layer: Layer) -> None:
    layer.keys.copy_(kv[layer.index][0])
    layer.values.copy_(kv[layer.index][1])
