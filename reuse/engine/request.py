"""One request, as a method's hooks see it."""

from __future__ import annotations

import math
from collections import abc
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chunkreuse.engine.plan import Plan
from chunkreuse.engine.runtime import Clock, Runtime
from chunkreuse.engine.sequence import Placed, Sequence
from chunkreuse.engine.slots import Slots, as_slots
from chunkreuse.engine.states import States
from chunkreuse.errors import InputError
from chunkreuse.kernels.layout import State
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.prompt import Prompt, Tokens
from chunkreuse.store.index import Entry
from chunkreuse.store.store import Handle


class Request:
    """A token's slot is its row here. Its position, which RoPE sees, is `positions[slot]`.

    `forced` holds the slots that are computed whatever the method says, and `candidates` the other
    ones whose stored KV is approximate. A method may add numbers to `notes`, for the record.
    """

    def __init__(
        self,
        runtime: Runtime,
        prompt: Prompt,
        plan: Plan,
        take: abc.Callable[[Entry], Handle],
        probe: abc.Callable[..., Tensor],
        clock: Clock,
    ) -> None:
        self.runtime, self.prompt, self.plan, self.clock, self._probe = runtime, prompt, plan, clock, probe
        self.tokens = prompt.ids if plan.tokens is None else plan.tokens
        self.layers, self.device = len(runtime.architecture.layers), runtime.device
        self.tokenizer, self.companion = runtime.tokenizer, runtime.companion
        self.notes: dict[str, float] = {}
        self.answer: Tokens = ()  # in `keep_answer`: the generated tokens that have KV, at the next slots
        self.written = 0  # once kept: the tokens that this added to the store
        self.model_state = runtime.name
        self.altered = False  # once served: whether a hook corrected its KV or replaced its attention
        length = len(self.tokens)
        self.placement = np.arange(length) if plan.positions is None else np.array(plan.positions, np.int64)
        if len(self.placement) != length:
            raise InputError(f"the plan gives {len(self.placement)} positions for {length} tokens")
        self.next_position = int(self.placement.max()) + 1
        runtime.check_context(max(self.next_position, length))
        self._place(take)
        self.survivors = self.forced_slots  # once served: the slots computed at every layer
        self._turns: dict[tuple[Rope, Tensor, bool], Rotation] = {}
        self._spent: list[int | Tensor] = []

    def _place(self, take: abc.Callable[[Entry], Handle]) -> None:
        self.stored_at, hits, end = self.placement.copy(), [], 0
        stored, approximate = np.zeros((2, len(self.placement)), bool)
        for hit in self.plan.hits:
            inside = 0 <= hit.offset < hit.offset + hit.length <= len(hit.entry.tokens)
            here, there = slice(hit.slot, hit.slot + hit.length), slice(hit.offset, hit.offset + hit.length)
            if hit.slot < end or not inside or hit.entry.tokens[there] != self.tokens[here]:
                raise InputError(f"the hit at slot {hit.slot} is out of order, or holds other tokens")
            hits.append(Placed(take(hit.entry), hit.offset, hit.length, hit.slot))
            self.stored_at[here] = hit.entry.position_array[there]
            stored[here], approximate[here], end = True, not hit.exact, here.stop
        rotated_from = self.stored_at.copy()
        for hit in self.plan.hits:
            if not hit.rotate:
                here = slice(hit.slot, hit.slot + hit.length)
                rotated_from[here] = self.placement[here]
        hybrid = self.runtime.architecture.hybrid
        held = (
            [(hit, placed.handle) for hit, placed in zip(self.plan.hits, hits, strict=True)] if hybrid else []
        )
        states = States(len(self.placement), held)
        self.sequence = Sequence(self.runtime, hits, rotated_from, self.placement, self.clock, states)
        # Exact leading text is the same for every method, and earns none a budget.
        leading = len(self.prompt.leading)
        self._budgeted = int(approximate[:leading].sum() + stored[leading:].sum())
        forced = ~stored
        forced[-1], approximate[-1] = True, False
        self.forced_slots = Slots(np.flatnonzero(forced), self.device)
        self.candidate_slots = Slots(np.flatnonzero(approximate), self.device)
        self._stored = stored

    @cached_property
    def positions(self) -> Tensor:
        return torch.from_numpy(self.placement).to(self.device)

    @cached_property
    def stored(self) -> Tensor:
        return torch.from_numpy(self._stored).to(self.device)

    @property
    def forced(self) -> Tensor:
        return self.forced_slots.tensor

    @property
    def candidates(self) -> Tensor:
        return self.candidate_slots.tensor

    @property
    def attention_layers(self) -> list[int]:
        """Those at which hooks run: all of them, unless the model is a hybrid."""
        return [index for index, spec in enumerate(self.runtime.architecture.layers) if not spec.recurrent]

    @property
    def latent(self) -> bool:
        """Whether a token's value is a part of its key, so that a correction must change both alike."""
        return self.runtime.architecture.latent

    @property
    def fresh(self) -> Tensor:
        return self.survivors.tensor

    @property
    def exact(self) -> bool:
        """Once served: whether its KV is what full recomputation of the prompt gives."""
        in_order = self.plan.tokens is None and np.array_equal(self.placement, self.sequence.everything.host)
        repaired = np.isin(self.candidate_slots.host, self.survivors.host).all()
        return bool(in_order and repaired and not self.altered)

    @property
    def kv(self) -> Tensor:
        """`[layers, 2, rows, kv_heads, head_dim]`. Asking for it gives the request a copy of all its KV."""
        return self.sequence.whole()

    def stored_kv(self, slots: Tensor) -> Tensor:
        """In `repair`: `[layers, 2, len(slots), kv_heads, head_dim]` in fp32, with keys at position 0."""
        slots, layers = as_slots(slots, len(self.tokens), "stored_kv"), []
        if not self.stored[slots].all():
            raise InputError("stored_kv takes only slots that have stored KV")
        for index, spec in enumerate(self.runtime.architecture.layers):
            layers.append(kv := self.sequence.read(index, len(self.tokens)).to(self.device)[:, slots].float())
            if rotation := self.turn(spec.rope, slots, to_zero=True):
                self.spend(3 * rotation.apply_(kv[0]).numel())
        return torch.stack(layers)

    @cached_property
    def question(self) -> Tensor:
        """The slots after the last chunk and the last stored token; at least the last slot."""
        ends = [slot + len(ids) for slot, ids in self.prompt.chunks()[-1:]] + [self.sequence.stored_end]
        return self.forced[np.searchsorted(self.forced_slots.host, min(max(ends), len(self.tokens) - 1)) :]

    def budget(self, ratio: float) -> int:
        """floor(ratio * stored tokens). The nudge keeps 0.29 of 100 from being 28."""
        return min(math.floor(ratio * self._budgeted + 1e-9), len(self.candidate_slots))

    def top(self, scores: Tensor, count: int) -> Tensor:
        """The `count` candidates with the highest of `scores`, which has a number for every slot."""
        if scores.shape != (len(self.tokens),) or count < 0:
            raise InputError(f"top takes a score for each of {len(self.tokens)} slots, and a count from 0")
        ranked = scores[self.candidates].argsort(descending=True, stable=True)
        return self.candidates[ranked[:count].sort().values]

    def probe(
        self, look: abc.Callable[..., None], slots: Tensor | None = None, logits: bool = False
    ) -> Tensor:
        """An extra pass at the forced tokens and `slots`, which calls `look(layer)` and may give logits."""
        return self._probe(self, look, slots, logits)

    def states_at(self, slot: int) -> list[State]:
        """Once served: each layer's recurrent state before a slot, if the model is a hybrid."""
        if not self.runtime.architecture.hybrid:
            return []
        if (made := self.sequence.states.made.get(slot)) is None:
            raise InputError(f"a hybrid model's entry needs the state at its end, and slot {slot} has none")
        return [made.get(layer, ()) for layer in range(self.layers)]

    def check_model(self) -> None:
        if self.model_state != self.runtime.name:
            raise InputError("this result was made under another adapter: switch back, or prefill again")

    def check_answer(self, length: int) -> None:
        start = max(self.next_position, len(self.tokens))
        self.runtime.check_context(start + length - 1, "the prompt with its answer")

    def spend(self, flops: int | Tensor) -> None:
        """Count work. A tensor is read only at the end, so the layer loop never waits for the device."""
        self._spent.append(flops)

    def take_spent(self) -> list[int | Tensor]:
        spent, self._spent = self._spent, []
        return spent

    def turn(self, rope: Rope | None, slots: Tensor, to_zero: bool) -> Rotation | None:
        """Between the slots' positions and position 0. Layers that pass the same tensor share one."""
        if rope is None:
            return None
        if (key := (rope, slots, to_zero)) not in self._turns:
            ends = self.positions[slots], torch.zeros_like(slots)
            self._turns[key] = rope.between(*(ends if to_zero else ends[::-1]))
        return self._turns[key]
