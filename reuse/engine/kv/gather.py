"""Copying a request's stored KV into one dense layer, with its keys rotated to their new positions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chunkreuse.engine.kv.placement import Placement
from chunkreuse.engine.meter import Meter
from chunkreuse.engine.runtime import Runtime
from chunkreuse.kernels.codec import Stored
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.store.store import Handle


class Placed(NamedTuple):
    """`length` tokens of an entry, from its token `first`, sit at `slot`."""

    handle: Handle
    first: int
    length: int
    slot: int


class _Source(NamedTuple):
    """Neighbouring hits that lie in one set of tensors, for the layers of one device."""

    kv: Sequence[Stored]
    rows: Tensor
    slots: slice
    rotations: dict[Rope, Rotation]


def source_rows(hits: Sequence[Placed], length: int) -> np.ndarray:
    """Give the row to read for each of `length` slots. A slot between hits reads the first hit's."""
    rows = np.full(length, hits[0].handle.pages.rows[0])
    for hit in hits:
        rows[hit.slot : hit.slot + hit.length] = hit.handle.pages.rows[hit.first : hit.first + hit.length]
    return rows


class Gatherer:
    """Holds the tables that gathering needs, which all layers share. They are as large as a layer of KV."""

    def __init__(self, runtime: Runtime, placement: Placement, hits: Sequence[Placed], meter: Meter) -> None:
        self._runtime = runtime
        self._placement = placement
        self._hits = hits
        self._meter = meter
        self._pages = [hit.handle.pages for hit in hits]
        self._sources = {device: self._plan(device) for device in runtime.architecture.devices}

    @property
    def outdated(self) -> bool:
        """Whether the store has moved one of the hits out of its pool since."""
        return self._pages != [hit.handle.pages for hit in self._hits]

    def gather(self, layer: int, out: Tensor) -> None:
        """Fill the stored slots of `out`. It may write anything to the slots between them."""
        runtime = self._runtime
        with self._meter.phase("load"):
            runtime.store.wait(layer)
        rope = runtime.architecture.layers[layer].rope if self._placement.shifted else None
        with self._meter.phase("rotate" if rope else "load"):
            for source in self._sources[out.device]:
                rotation = source.rotations[rope] if rope else None
                runtime.kernels.gather(source.kv[layer], source.rows, out[:, source.slots], rotation)
            if rotary := runtime.layouts[layer].rotary:  # the pool holds one vector for key and value
                out[1, ..., :rotary] = 0

    def _plan(self, device: torch.device) -> list[_Source]:
        placement = self._placement
        layers = (layer for layer in self._runtime.architecture.layers if layer.layout.device == device)
        ropes = {layer.rope for layer in layers if layer.rope and placement.shifted}
        sources = []
        for _, group in groupby(self._hits, lambda hit: id(hit.handle.pages.kv)):
            hits = list(group)
            slots = slice(hits[0].slot, hits[-1].slot + hits[-1].length)
            table = np.stack(
                [source_rows(hits, placement.length), placement.rotated_from, placement.positions]
            )
            rows, old, new = torch.from_numpy(table[:, slots].copy()).to(device)
            rotations = {rope: rope.between(old, new) for rope in ropes}
            sources.append(_Source(hits[0].handle.pages.kv, rows, slots, rotations))
        return sources
