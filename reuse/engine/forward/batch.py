"""The rows of several requests, packed into one pass through the stock layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from chunkreuse.engine.kv import recurrent
from chunkreuse.engine.meter import Meter
from chunkreuse.engine.runtime import Runtime
from chunkreuse.kernels.paged import Attend
from chunkreuse.model.driver import cut_inputs
from chunkreuse.model.variants.latent import Latent, emitted
from chunkreuse.model.variants.recurrent import Mixer


class Rows(Protocol):
    """One request's rows in a batch. `Step` says what each member means."""

    logits: int
    keep: Tensor | None

    @property
    def count(self) -> int: ...
    def stops_early(self, index: int) -> bool: ...
    def update(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> None: ...
    def narrow(self, index: int) -> None: ...


class GatheringRows(Rows, Protocol):
    def attend(
        self, index: int, query: Tensor, key: Tensor, value: Tensor, latent: Latent | None
    ) -> Tensor: ...
    def leave(self, index: int) -> None: ...


class Batch:
    """The `Driver` of a pass. It hands each request its share of every layer, and drops rows that stop.

    The requests that attend in place come first, and share one call of `paged`. Each of the others gathers
    a layer of its own.
    """

    def __init__(
        self,
        runtime: Runtime,
        meter: Meter,
        gathering: Sequence[GatheringRows],
        in_place: Sequence[Rows] = (),
        paged: Attend | None = None,
        replays: Sequence[Callable[[int, int], list[recurrent.Replay]]] = (),
    ) -> None:
        """`replays` is for a hybrid model. It has each request's `Step.replays`, in the rows' order."""
        self._runtime = runtime
        self._meter = meter
        self._gathering = gathering
        self._in_place = in_place
        self._steps = [*in_place, *gathering]
        self._paged = paged
        self._replays = replays
        self._index = 0  # of the current layer
        self._live: Tensor | None = None  # the rows that remain, among those that the pass began with
        self._cuts: dict[tuple[int, ...], tuple[dict, dict]] = {}

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        self._index = index
        if self._runtime.store.loading:
            with self._meter.phase("load"):
                self._runtime.store.wait(index)
        if any(step.stops_early(index) for step in self._steps):
            self._project(hidden, self._cut(inputs))
            hidden = self._narrow(hidden)
        if hidden.shape[1]:
            hidden = forward(hidden, **self._cut(inputs))
        for step in self._gathering:
            step.leave(index)
        hidden = self._narrow(hidden)
        layers = self._runtime.architecture.layers
        if index == len(layers) - 1 and (len(self._steps) > 1 or layers[index].recurrent):
            return wanted_rows(hidden, self._steps)
        return hidden

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        outs = []
        shared = sum(step.count for step in self._in_place)
        if shared:
            assert self._paged is not None
            rows = (query[:shared], key[:shared], value[:shared]) if self._gathering else (query, key, value)
            outs.append(emitted(options, self._paged(self._index, *rows)))
        latent = Latent.of(options)
        for step, at in zip(self._gathering, spans(self._gathering, shared), strict=True):
            if step.count:
                outs.append(step.attend(self._index, query[at], key[at], value[at], latent and latent[at]))
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        replays = []
        for replays_of, at in zip(self._replays, spans(self._steps), strict=True):
            replays += replays_of(self._index, at.start)
        return recurrent.mix(mixer, self._index, hidden, replays)

    def _project(self, hidden: Tensor, inputs: dict) -> None:
        """Give the requests that stop early at this layer its queries, keys and values."""
        early = {
            step: at
            for step, at in zip(self._steps, spans(self._steps), strict=True)
            if step.stops_early(self._index)
        }
        if len(early) < len(self._steps):
            rows = torch.cat([torch.arange(at.start, at.stop, device=hidden.device) for at in early.values()])
            hidden = hidden[:, rows]
            inputs = cut_inputs(inputs, rows)
        query, key, value = self._runtime.runner.project(self._index, hidden, inputs)
        for step, at in zip(early, list(spans(list(early))), strict=True):
            step.update(self._index, query[at], key[at], value[at])

    def _narrow(self, hidden: Tensor) -> Tensor:
        """Drop the rows that the requests have chosen not to keep."""
        if all(step.keep is None for step in self._steps):
            return hidden
        kept = []
        for step, at in zip(self._steps, list(spans(self._steps)), strict=True):
            if step.keep is None:
                kept.append(torch.arange(at.start, at.stop, device=self._runtime.device))
            else:
                kept.append(step.keep + at.start)
                step.narrow(self._index)
        rows = torch.cat(kept)
        self._live = rows if self._live is None else self._live[rows]
        self._cuts = {}
        return hidden.index_select(1, rows.to(hidden.device))

    def _cut(self, inputs: dict) -> dict:
        """Give a layer's inputs for the rows that remain. Layers with the same inputs share the result."""
        if self._live is None:
            return inputs
        key = tuple(map(id, inputs.values()))
        if key not in self._cuts:
            self._cuts[key] = inputs, cut_inputs(inputs, self._live)  # holding `inputs` keeps its ids unique
        return self._cuts[key][1]


def spans(steps: Sequence[Rows], start: int = 0) -> Iterator[slice]:
    """Give each request's rows among the packed ones."""
    for step in steps:
        yield slice(start, start + step.count)
        start += step.count


def wanted_rows(packed: Tensor, steps: Sequence[Rows]) -> Tensor:
    """Take from `[1, rows, width]` the rows whose logits are asked for."""
    ends = [at.stop for at in spans(steps)]
    return torch.cat([packed[:, end - step.logits : end] for step, end in zip(steps, ends, strict=True)], 1)
