"""One request, as a method's hooks see it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chunkreuse.engine.kv.request_kv import RequestKV
from chunkreuse.engine.kv.slots import as_slots
from chunkreuse.engine.own_work import engine_work
from chunkreuse.engine.plan import Plan
from chunkreuse.engine.trained import Trained
from chunkreuse.errors import InputError
from chunkreuse.prompt import Prompt, Tokens
from chunkreuse.prompt.text import common_length

Probe = Callable[["Request", Callable[..., None], Tensor | None, bool, Collection[int] | None], Tensor]


class Request:
    """What `repair`, `keep` and `keep_answer` are given. It is a view, and the engine owns the state.

    A token's slot is its row in the request. Its position, which RoPE sees, is `positions[slot]`.
    """

    def __init__(self, prompt: Prompt, plan: Plan, kv: RequestKV, probe: Probe) -> None:
        runtime = kv.runtime
        self.prompt: Prompt = prompt
        self.plan: Plan = plan
        self.tokens: Tokens = kv.placement.tokens  # the prompt's, unless the plan shows the model others
        self.notes: dict[str, float] = {}  # a method may add numbers here, for the record
        self.state: dict[Any, Any] = {}  # a method's own, from one of its hooks to a later one
        self.device: torch.device = runtime.device
        self.tokenizer: Any = runtime.tokenizer
        self.trained: Trained = runtime.trained  # the loaded weights, which `Trainable.learned` reads
        self.layers: int = len(runtime.architecture.layers)  # how many the model has
        self.heads: int = runtime.architecture.heads
        self.kv_heads: int = runtime.architecture.kv_heads
        self._kv = kv
        self._placement = kv.placement
        self._probe = probe

    @property
    def positions(self) -> Tensor:
        """Each slot's position."""
        return self._placement.position_tensor

    @cached_property
    def stored(self) -> Tensor:
        """Whether each slot has stored KV."""
        return torch.from_numpy(self._placement.stored).to(self.device)

    @property
    def forced(self) -> Tensor:
        """The slots that are computed whatever the method says: those with no stored KV, and the last."""
        return self._placement.forced.tensor

    @property
    def candidates(self) -> Tensor:
        """The slots whose stored KV is approximate, and which a method may choose to compute again."""
        return self._placement.candidates.tensor

    @cached_property
    def question(self) -> Tensor:
        """The slots after the last chunk and the last stored token. It holds at least the last slot."""
        ends = [slot + len(ids) for slot, ids in self.prompt.chunks()[-1:]]
        first = min(max([*ends, self._placement.stored_end]), len(self.tokens) - 1)
        return self.forced[np.searchsorted(self._placement.forced.host, first) :]

    @property
    def attention_layers(self) -> list[int]:
        """The layers at which hooks run: all of them, unless the model is a hybrid."""
        layers = self._kv.runtime.architecture.layers
        return [index for index, spec in enumerate(layers) if not spec.recurrent]

    @property
    def latent(self) -> bool:
        """True for latent attention, where key and value share one vector and must be corrected alike."""
        return self._kv.runtime.architecture.latent

    def budget(self, ratio: float, count_leading: bool = False) -> int:
        """Give the number of tokens that a ratio allows: floor(ratio * stored tokens)."""
        # Exact leading text is the same for every method, and earns none a budget.
        leading = len(self.prompt.leading)
        stored = self._placement.approximate[:leading].sum() + self._placement.stored[leading:].sum()
        if count_leading:
            stored = self._placement.stored[:-1].sum()
        allowed = math.floor(ratio * int(stored) + 1e-9)  # the nudge keeps 0.29 of 100 from being 28
        return min(allowed, len(self._placement.candidates))

    def top(self, scores: Tensor, count: int) -> Tensor:
        """Give the `count` candidates with the highest of `scores`, which has a number for every slot."""
        if scores.shape != (len(self.tokens),) or count < 0:
            raise InputError(f"top takes a score for each of {len(self.tokens)} slots, and a count from 0")
        ranked = scores[self.candidates].argsort(descending=True, stable=True)
        return self.candidates[ranked[:count].sort().values]

    def probe(
        self,
        look: Callable[..., None],
        slots: Tensor | None = None,
        logits: bool = False,
        layers: Collection[int] | None = None,
    ) -> Tensor:
        """Run an extra pass over the forced tokens and `slots`, with `look(layer)` at `layers`, or at all.

        It gives the last token's logits if they are asked for, and otherwise stops at the last of `layers`.
        Nothing that it computes is kept.
        """
        return self._probe(self, look, slots, logits, layers)

    @engine_work()
    def stored_kv(self, slots: Tensor) -> Tensor:
        """In `repair`, give `[layers, 2, len(slots), kv_heads, head_dim]` in fp32, keys at position 0."""
        slots = as_slots(slots, len(self.tokens), "stored_kv")
        if not self.stored[slots].all():
            raise InputError("stored_kv takes only slots that have stored KV")
        if not self._kv.runtime.architecture.uniform:
            raise InputError("stored_kv needs KV of one shape at every layer, and this model's differs")
        specs = self._kv.runtime.architecture.layers
        ends = self.positions[slots], torch.zeros_like(slots)
        rotations = {rope: rope.between(*ends) for rope in {spec.rope for spec in specs} if rope}
        layers = []
        for index, spec in enumerate(specs):
            kv = self._kv.read(index, len(self.tokens)).to(self.device)[:, slots].float()
            if spec.rope:
                self._kv.meter.spend(3 * rotations[spec.rope].apply_(kv[0]).numel())
            layers.append(kv)
        return torch.stack(layers)

    def spend(self, flops: int | Tensor) -> None:
        """Declare the method's own work. The larger of all that is declared and all that is seen counts."""
        self._kv.meter.own.declared.append(flops)

    def companion(self, name: str | None) -> Any:
        """Give an `Engine` for a second model, loaded once. None names the served model."""
        return self._kv.runtime.companion(name)

    @property
    def survivors(self) -> np.ndarray:
        """Once the prompt is served, the slots that were computed at every layer."""
        return self._kv.survivors.host

    @property
    def exact(self) -> bool:
        """Once the prompt is served, whether its KV is what full recomputation gives."""
        if self.plan.tokens is not None or self._changed:
            return False
        repaired = np.isin(self._placement.candidates.host, self.survivors).all()
        return bool(repaired and self._placement.consecutive)

    @property
    def exact_length(self) -> int:
        """Once the prompt is served, how many of its first tokens surely have exact KV."""
        if self._changed:
            return 0
        placement = self._placement
        moved = placement.positions != placement.everything.host
        doubtful = np.flatnonzero(placement.approximate | moved)[:1].tolist()
        return min([common_length(self.tokens, self.prompt.ids), *doubtful])

    @property
    def _changed(self) -> bool:
        return self._kv.corrected or self._kv.own_attention or self.plan.repaired_prefix

    @property
    def answer(self) -> Tokens:
        """In `keep_answer`, the generated tokens that have KV. They follow the prompt's slots."""
        return tuple(self._kv.answer)


def kv_of(request: Request) -> RequestKV:
    """Give the KV behind a view. This is for the engine, and not for methods."""
    return request._kv
