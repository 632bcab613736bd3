"""What a `ModelRunner` asks of whoever drives a pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from chunkreuse.model.variants.recurrent import Mixer


class Driver(Protocol):
    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        """Run one stock decoder layer on `[1, rows, hidden]`. It may give back fewer rows."""

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        """Attend for the current layer. All tensors are `[rows, heads, head_dim]`, with RoPE applied.

        With latent attention they are those of the shared head, and the output must go through `emitted`.
        """

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Run a recurrent layer's mixer on `[1, rows, hidden]`."""


def cut_inputs(inputs: dict, rows: Tensor) -> dict:
    """Give a layer's inputs for some of its rows."""
    return {name: _cut(value, rows, -1 if name == "position_ids" else -2) for name, value in inputs.items()}


def _cut(value: Any, rows: Tensor, axis: int) -> Any:
    """The axis counts from the end, since multimodal RoPE has one more in front."""
    if isinstance(value, tuple):
        return tuple(_cut(part, rows, axis) for part in value)
    if isinstance(value, Tensor) and value.ndim > -axis:
        return value.index_select(axis, rows.to(value.device))
    return value
