"""Replaying decoding and short prefills. One table on the device tells the paged kernel about any batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from chunkreuse.engine.forward.batch import wanted_rows
from chunkreuse.engine.forward.in_place import InPlaceStep
from chunkreuse.engine.graphs import Graphs, Pause, bucket
from chunkreuse.engine.runtime import Runtime
from chunkreuse.model.variants.latent import emitted
from chunkreuse.model.variants.recurrent import Mixer

if TYPE_CHECKING:
    from chunkreuse.kernels.paged_triton import Buffers

# A batch that needs more of any of these runs eagerly.
MOST_ROWS = 256
TABLE_WORDS = 2**20
OUTPUTS = 8192


def replay_in_place(runtime: Runtime, graphs: Graphs, steps: Sequence[InPlaceStep]) -> Tensor | None:
    """Give the logits that the steps ask for, or None if they must run eagerly."""
    # These need Triton, which not every platform has.
    from chunkreuse.kernels.paged_table import Packed
    from chunkreuse.kernels.paged_triton import Buffers

    inputs = np.concatenate([step.inputs for step in steps], 1)
    rows = bucket(inputs.shape[1])
    if rows > MOST_ROWS or not any(step.logits for step in steps):
        return None
    architecture = runtime.architecture
    like = runtime.layouts[0].empty(2, 0)
    buffers = graphs.shared(
        "paged", partial(Buffers.allocate, TABLE_WORDS, OUTPUTS, architecture.heads, like)
    )
    readers = [step.reader(whole_last_layer=True) for step in steps]
    packed = Packed(readers, architecture.layers, architecture.heads, rows)
    if not buffers.fill(packed):
        return None
    shape = rows, packed.block_rows
    program = graphs.program(("paged", *shape), partial(_Program, runtime, buffers, like, *shape))
    program.inputs.copy_(torch.from_numpy(np.pad(inputs, ((0, 0), (0, rows - inputs.shape[1])))))
    logits = graphs.run(program)
    return None if logits is None else wanted_rows(logits[None], steps)[0]


class _Program:
    """A pass of a fixed number of rows, all of which give logits. It is its own `Driver`."""

    def __init__(self, runtime: Runtime, buffers: Buffers, like: Tensor, rows: int, block_rows: int) -> None:
        from chunkreuse.kernels.attention_triton import TARGET_PROGRAMS

        architecture = runtime.architecture
        programs = max(1, 2 * TARGET_PROGRAMS // architecture.kv_heads) if like.is_cuda else 2
        self.inputs = torch.zeros(2, rows, dtype=torch.long, device=like.device)  # tokens, then positions
        stored = runtime.store.pools[0].kv
        self._attend = buffers.launcher(architecture.layers, like, block_rows, programs, stored)
        self._runner = runtime.runner
        self._index = 0

    def __call__(self, pause: Pause) -> Tensor:
        tokens, positions = self.inputs
        return self._runner.run(self, tokens, positions, len(tokens))

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        self._index = index
        return forward(hidden, **inputs)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        return emitted(options, self._attend(self._index, query, key, value))

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        raise AssertionError("a hybrid model has no graphs")
