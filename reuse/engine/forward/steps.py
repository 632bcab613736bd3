"""Making a step: for a prompt under a method's `Repair`, or for tokens of its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from chunkreuse.engine.forward.gathering import GatheringStep
from chunkreuse.engine.forward.in_place import InPlaceStep
from chunkreuse.engine.forward.step import Step, Task
from chunkreuse.engine.hooks.repair import Repair
from chunkreuse.engine.hooks.request import Request
from chunkreuse.engine.kv.request_kv import RequestKV
from chunkreuse.engine.kv.slots import Slots, as_slots
from chunkreuse.errors import InputError
from chunkreuse.model.architecture import Architecture


def prefill_step(
    kv: RequestKV, repair: Repair, request: Request | None = None, logits: int = 1, probing: bool = False
) -> Step:
    """Make the step that computes a prompt's forced tokens, and those that `repair` names."""
    architecture = kv.runtime.architecture
    _check_budgets(repair, len(architecture.layers))
    if repair.layers is not None:
        attending = {index for index, spec in enumerate(architecture.layers) if not spec.recurrent}
        if not repair.layers or not attending.issuperset(repair.layers):
            raise InputError(f"layers must name some of request.attention_layers, not {repair.layers!r}")
    slots = kv.placement.forced.host
    if repair.slots is not None:
        slots = np.append(slots, as_slots(repair.slots, kv.length, "Repair.slots").cpu().numpy())
        if slots.min() < 0 or slots.max() >= kv.length:
            raise InputError(f"a repair names a slot outside the request's {kv.length}")
        slots = np.bincount(slots).nonzero()[0]  # sorted, and each once
    if architecture.hybrid:
        slots = slots[slots >= kv.states.exact_end]  # the exact prefix is in the state already
        repair = replace(repair, budgets=_at_attention(architecture, repair.budgets))
    tokens = [kv.placement.tokens[slot] for slot in slots.tolist()]
    return _step(kv, Task(Slots(slots, kv.runtime.device), tokens, logits, repair, request, probing))


def answer_step(
    kv: RequestKV, tokens: Sequence[int], start: int, repair: Repair, request: Request | None = None
) -> Step:
    """Make the step that gives the logits after each of `tokens`, which follow `start` answer tokens."""
    rows = Slots(kv.length + start + np.arange(len(tokens)), kv.runtime.device)
    return _step(kv, Task(rows, tokens, len(tokens), Repair(attend=repair.attend), request))


def _step(kv: RequestKV, task: Task) -> Step:
    return InPlaceStep(kv, task) if InPlaceStep.suits(kv, task) else GatheringStep(kv, task)


def _check_budgets(repair: Repair, layers: int) -> None:
    for layer, budget in repair.budgets.items():
        if layer >= layers:
            raise InputError(f"check layer {max(repair.budgets)} is past the model's {layers} layers")
        if min(layer, budget) < 0 or repair.score is None:
            raise InputError("Repair.budgets needs a score, and layers and counts of at least 0")


def _at_attention(architecture: Architecture, budgets: Mapping[int, int]) -> dict[int, int]:
    """Move a check at a recurrent layer, which has no KV to score, to the next layer that has."""
    layers = architecture.layers
    moved = {}
    for check in sorted(budgets):
        if later := [index for index in range(check, len(layers)) if not layers[index].recurrent]:
            moved[later[0]] = budgets[check]
        elif not moved:
            raise InputError(f"this model has no attention from check layer {check} on")
    return moved
