"""Replaying one request's prefill, repair or probe. Layers with a hook are left to the request's step."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from chunkreuse.engine.forward.fixed import FixedPrefill, LayerShape, Shape
from chunkreuse.engine.forward.gathering import GatheringStep
from chunkreuse.engine.graphs import Graphs, bucket
from chunkreuse.engine.kv.gather import source_rows
from chunkreuse.engine.kv.request_kv import PrivateKV
from chunkreuse.engine.runtime import Runtime

MOST_ROWS = 16_384  # a graph's memory is held for good, and a longer pass hides its launches anyway
# So does a layer with this much work, which takes an H100 over a millisecond. Padding it would be pure loss.
MOST_LAYER_FLOPS = 10**12


def replay_gathering(runtime: Runtime, graphs: Graphs, step: GatheringStep) -> Tensor | None:
    """Give the logits that the step asks for, or None if it must run eagerly."""
    if not _is_replayable(runtime, step):
        return None
    counts = _row_counts(step)
    if counts[len(counts) // 2] * runtime.architecture.layers[0].row_flops > MOST_LAYER_FLOPS:
        return None
    shape = _shape(step, counts)
    program = graphs.program(shape, partial(FixedPrefill, runtime, graphs, shape))
    program.inputs.copy_(torch.from_numpy(_inputs(step, shape, counts)))
    if any(layer.hooked for layer in shape.layers):
        step.upload()
    layers = _follow(step, program)
    logits = graphs.run(program, partial(next, layers))
    if logits is None:
        return None
    next(layers, None)  # the last pause's work is done, and this notes the layers after it
    if not step.task.probing:
        _take_fresh_kv(step, program)
    step.kv.meter.backends |= program.backends
    return logits.clone() if step.logits else logits.new_empty(0, 0, dtype=torch.float32)


def _is_replayable(runtime: Runtime, step: GatheringStep) -> bool:
    """A graph needs every layer's number of rows in advance, and reads stored KV from the pool alone."""
    if step.answering or step.repair.min_score is not None or step.count > MOST_ROWS:
        return False
    pool = runtime.store.pools[0].kv
    return not runtime.architecture.latent and all(hit.handle.pages.kv[0] is pool for hit in step.kv.hits)


def _row_counts(step: GatheringStep) -> list[int]:
    """Count the rows before each layer, and after the last."""
    counts = [step.count]
    for index in range(len(step.kv.private)):
        kept = step.kept(index, counts[-1])
        counts.append(counts[-1] if kept is None else kept)
    return counts


def _shape(step: GatheringStep, counts: list[int]) -> Shape:
    length = step.kv.length
    last = len(counts) - 2
    layers = []
    for index, rows in enumerate(counts[:-1]):
        kept = step.kept(index, rows)
        layers.append(
            LayerShape(
                rows=bucket(rows),
                kept=None if kept is None else bucket(kept),
                stops_early=step.stops_early(index, rows),
                trims=step.trims(index, rows),
                hooked=step.hooked(index),
                # Such a layer's padding is no copy of the last row, so the last layer must trim it.
                complete=rows == length and step.trims(last, rows),
            )
        )
    return Shape(tuple(layers), bucket(length), step.logits, bool(step.kv.hits), step.kv.placement.shifted)


def _inputs(step: GatheringStep, shape: Shape, counts: list[int]) -> np.ndarray:
    """Lay out the request as `FixedPrefill.inputs` has it."""
    placement = step.kv.placement
    pool_rows = source_rows(step.kv.hits, placement.length) if shape.stored else placement.positions
    by_row = np.vstack([step.inputs, step.rows.host])
    by_token = np.stack([pool_rows, placement.rotated_from, placement.positions])
    padded = [_pad(by_row, shape.layers[0].rows), _pad(by_token, shape.tokens), np.array(counts) - 1]
    return np.concatenate([part.ravel() for part in padded])


def _pad(table: np.ndarray, columns: int) -> np.ndarray:
    return np.pad(table, ((0, 0), (0, columns - table.shape[1])), mode="edge")


def _follow(step: GatheringStep, program: FixedPrefill) -> Iterator[None]:
    """Take the step through the layers, as `Batch` would. It yields when the graph may go on."""
    for index, layer in enumerate(program.shape.layers):
        if not layer.hooked:
            step.skip(index)
            continue
        if layer.stops_early:
            step.update(index, *_staged(step, program))
            _pass_on_choice(step, program, index)
            yield
        if step.count:
            out = step.attend(index, *_staged(step, program), None)
            program.staged[: step.count, : out.shape[1]] = out
            step.leave(index)
            _pass_on_choice(step, program, index)
            yield
        else:
            step.leave(index)


def _staged(step: GatheringStep, program: FixedPrefill) -> tuple[Tensor, Tensor, Tensor]:
    """Copy the queries, keys and values out of the buffer, since a hook may keep them."""
    query, key, value = program.staged[: step.count].clone().split(program.heads, 1)
    return query, key, value


def _pass_on_choice(step: GatheringStep, program: FixedPrefill, index: int) -> None:
    if step.keep is not None:
        program.keep[: len(step.keep)] = step.keep
        step.narrow(index)


def _take_fresh_kv(step: GatheringStep, program: FixedPrefill) -> None:
    """Make private rows of what the graph computed, in one copy for each run of layers with the same rows."""
    kv = step.kv
    unhooked = [
        None if layer.hooked else rows
        for layer, rows in zip(program.shape.layers, step.computed, strict=True)
    ]
    for slots, group in groupby(range(len(unhooked)), unhooked.__getitem__):
        if slots is None:
            continue
        indices = list(group)
        block = kv.runtime.layouts[0].empty(len(indices), 2, len(slots) + kv.room)
        block[:, :, : len(slots)] = program.fresh(indices[0], len(indices))[:, :, : len(slots)]
        for index, layer in zip(indices, block, strict=True):
            kv.private[index] = PrivateKV(layer, slots)
