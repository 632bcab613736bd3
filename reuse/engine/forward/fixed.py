"""A prefill on fixed buffers, which a graph can capture and another request of the same shape can replay.

Rows are padded to a bucket by repeating the last one. The copies compute what it computes and write it to
the same slot, so they need no mask, and the last row of the bucket is always the one that gives the logits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from chunkreuse.engine.forward.batch import Batch
from chunkreuse.engine.graphs import Graphs, Pause
from chunkreuse.engine.meter import Meter
from chunkreuse.engine.runtime import Runtime
from chunkreuse.kernels.attention import Visible
from chunkreuse.kernels.rotation import Rope, Rotation
from chunkreuse.model.attention import causal_attention
from chunkreuse.model.variants.latent import Latent


@dataclass(frozen=True)
class LayerShape:
    """What a graph does at one layer. Numbers of rows are buckets."""

    rows: int
    kept: int | None  # the rows that go on, if some stop here
    stops_early: bool
    trims: bool
    hooked: bool  # the graph pauses, and the request's own step does this layer's attention
    complete: bool  # there is a row for every token, so nothing stored is read


@dataclass(frozen=True)
class Shape:
    """All that a graph depends on. The rest of a request is in the program's buffers."""

    layers: tuple[LayerShape, ...]
    tokens: int
    logits: int
    stored: bool
    shifted: bool


class FixedPrefill:
    """The program for one `Shape`. Its large buffers are shared with the engine's other programs."""

    def __init__(self, runtime: Runtime, graphs: Graphs, shape: Shape) -> None:
        architecture = runtime.architecture
        rows = shape.layers[0].rows
        self.runtime = runtime
        self.shape = shape
        self.backends: set[str] = set()

        # The inputs are one tensor, so that they cross to the device in one copy.
        sizes = [rows] * 3 + [shape.tokens] * 3 + [len(shape.layers) + 1]
        self.inputs = torch.zeros(sum(sizes), dtype=torch.long, device=runtime.device)
        parts = self.inputs.split(sizes)
        self.tokens, self.positions, self.slots = parts[:3]  # of each row
        self.pool_rows, self.old_positions, self.new_positions = parts[3:6]  # of each token's stored KV
        self.last_rows = parts[6]  # the last row that is no padding, before each layer and after the last

        # At a pause, `staged` has the queries, keys and values. The step's output replaces the queries.
        self.heads = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        staged_rows = max((layer.rows for layer in shape.layers if layer.hooked), default=0)
        self.staged = self._buffer(graphs, "staged", staged_rows, sum(self.heads), architecture.head_dim)
        self.keep = torch.zeros(rows, dtype=torch.long, device=runtime.device)  # the step's choice of rows

        # Each layer with no hook leaves its fresh KV here, in the order of the layers.
        self._fresh_rows = [0 if layer.hooked else layer.rows for layer in shape.layers]
        vector = architecture.kv_heads, architecture.head_dim
        self._fresh = self._buffer(graphs, "fresh", 2 * sum(self._fresh_rows), *vector)

    def __call__(self, pause: Pause) -> Tensor:
        """Run the pass. With no logits it gives the last keys, so that a replay can still be checked."""
        rows = _FixedRows(self, pause)
        batch = Batch(self.runtime, Meter(self.runtime.devices), [rows])
        logits = self.runtime.runner.run(batch, self.tokens, self.positions, self.shape.logits)
        return logits if self.shape.logits else rows.last_keys

    def fresh(self, first: int, count: int = 1) -> Tensor:
        """Give `[count, 2, rows, kv_heads, head_dim]`, for neighbouring layers with the same rows."""
        start = 2 * sum(self._fresh_rows[:first])
        rows = self._fresh_rows[first]
        return self._fresh[start : start + count * 2 * rows].unflatten(0, (count, 2, rows))

    def _buffer(self, graphs: Graphs, name: str, *shape: int) -> Tensor:
        size = math.prod(shape)
        room = 1 << size.bit_length()
        make = partial(torch.zeros, room, dtype=self.runtime.layouts[0].dtype, device=self.runtime.device)
        return graphs.shared((name, room), make)[:size].view(shape)


class _FixedRows:
    """Does for a `Batch` what a `GatheringStep` does, and reads nothing but the program's buffers."""

    def __init__(self, program: FixedPrefill, pause: Pause) -> None:
        self.logits = program.shape.logits
        self.keep: Tensor | None = None
        self._program = program
        self._pause = pause
        self._runtime = program.runtime
        self._layers = program.shape.layers
        self._slots = program.slots
        self._numbers = torch.arange(len(program.slots), device=program.slots.device)
        self._rotations: dict[Rope, Rotation] = {}
        self._visible: dict[tuple[int | None, bool], Visible] = {}

    @property
    def count(self) -> int:
        return len(self._slots)

    def stops_early(self, index: int) -> bool:
        return self._layers[index].stops_early

    def update(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> None:
        layer = self._layers[index]
        if layer.hooked:
            self._hand_over(index, query, key, value)
        else:
            self._dense = self._write(index, key, value)
        if layer.trims:
            self.keep = self._program.last_rows[index : index + self.logits]
        elif layer.kept is not None:
            self.keep = self._program.keep[self._padding(index + 1, layer.kept)]

    def narrow(self, index: int) -> None:
        self._slots = self._slots[self.keep]
        self._visible = {}
        self.keep = None

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, latent: Latent | None) -> Tensor:
        layer = self._layers[index]
        if not layer.stops_early:
            self.update(index, query, key, value)
        elif layer.hooked:
            self._hand_over(index, query, key, value)
        if layer.hooked:
            rows = self._padding(index + layer.stops_early, self.count)
            return self._program.staged[rows, : query.shape[1]].to(query.dtype)
        spec = self._runtime.architecture.layers[index]
        visible = self._visible_keys(spec.window, layer.complete and not layer.stops_early)
        keys, values = self._dense
        kernels = self._runtime.kernels
        out, backend = causal_attention(kernels, spec, query, keys, values, visible, recurring=True)
        self._program.backends.add(backend)
        return out

    def leave(self, index: int) -> None:
        pass

    def _hand_over(self, index: int, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Stage a layer's rows for the request's step, and pause."""
        staged = self._program.staged[: self.count].split(self._program.heads, 1)
        for buffer, fresh in zip(staged, (query, key, value), strict=True):
            buffer.copy_(fresh)
        self.last_keys = staged[1]
        if self._layers[index].kept is not None:
            self._program.keep.copy_(self._numbers)  # while it is captured and checked, no step chooses
        self._pause()

    def _write(self, index: int, key: Tensor, value: Tensor) -> Tensor:
        """Save a layer's fresh KV, and give the dense layer that attention sees."""
        (fresh,) = self._program.fresh(index)
        fresh[0].copy_(key)
        fresh[1].copy_(value)
        self.last_keys = fresh[0]
        if self._layers[index].complete:
            return fresh
        return self._gather(index).index_copy_(1, self._slots, fresh)

    def _gather(self, index: int) -> Tensor:
        program = self._program
        dense = self._runtime.layouts[index].empty(2, program.shape.tokens)
        if not program.shape.stored:
            return dense.zero_()
        rope = self._runtime.architecture.layers[index].rope if program.shape.shifted else None
        if rope and rope not in self._rotations:
            self._rotations[rope] = rope.between(program.old_positions, program.new_positions)
        rotation = self._rotations[rope] if rope else None
        self._runtime.kernels.gather(self._runtime.store.pools[index].kv, program.pool_rows, dense, rotation)
        return dense

    def _visible_keys(self, window: int | None, complete: bool) -> Visible:
        """Where every token has a row, the padding counts as later tokens, and SDPA needs no mask."""
        if (window, complete) not in self._visible:
            slots = self._numbers[: self.count] if complete else self._slots
            self._visible[window, complete] = Visible.causal(slots, window, repeats=not complete)
        return self._visible[window, complete]

    def _padding(self, index: int, rows: int) -> Tensor:
        """Give the row that each of `rows` is a copy of, before a layer."""
        return torch.minimum(self._numbers[:rows], self._program.last_rows[index])
