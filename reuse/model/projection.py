"""Running a layer only as far as its queries, keys and values, for rows that go no further."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from chunkreuse.kernels.torch_private import drop_forward_hooks
from chunkreuse.model.driver import Driver
from chunkreuse.model.placement import input_device
from chunkreuse.model.variants.latent import Latent
from chunkreuse.model.variants.recurrent import Mixer


class Projection:
    """A driver that notes what reaches attention, and attends to nothing."""

    def __init__(self, last: int) -> None:
        self.past_attention = False  # true from attention to the end of its layer, and after layer `last`
        self._last = last

    def layer(self, index: int, forward: Callable[..., Tensor], hidden: Tensor, inputs: dict) -> Tensor:
        hidden = forward(hidden, **inputs)
        self.past_attention = index == self._last
        return hidden

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: dict) -> Tensor:
        self.past_attention = True
        self.made = query, key, value
        latent = Latent.of(options)
        width = latent.to_values.shape[1] if latent else value.shape[2]
        return value.new_zeros(*query.shape[:2], width)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return hidden


def skip_late_modules(
    tree: Any, layers: Sequence[nn.Module], run: Callable[[Driver, Tensor, Tensor, int], Tensor]
) -> None:
    """Make each module that runs only after attention, or after the last layer, give zeros at no cost.

    Every family has its own names for them, so they are found by watching one pass of `run` over `tree`.
    """
    projection = Projection(len(layers) - 1)
    early: set[nn.Module] = set()
    late_outputs: dict[nn.Module, Any] = {}

    def watched(module: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        is_late = projection.past_attention and args and isinstance(args[0], Tensor)
        output = forward(*args, **options)
        if is_late:
            late_outputs[module] = output
        else:
            early.add(module)
        return output

    forwards = {module: module.forward for module in tree.modules() if module not in layers}
    for module, forward in forwards.items():
        module.forward = partial(watched, module, forward)
    positions = torch.arange(2, device=input_device(tree))
    run(projection, torch.zeros_like(positions), positions, 0)
    for module, forward in forwards.items():
        module.forward = forward
        if module in late_outputs and module not in early:
            module.forward = partial(_zeros, late_outputs[module])
            drop_forward_hooks(module)


def _zeros(example: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    """Give zeros in the form of a module's usual output, for the rows of `x`."""
    if isinstance(example, tuple):
        return tuple(_zeros(part, x) for part in example)
    if isinstance(example, Tensor):
        return example.new_zeros(*x.shape[:-1], example.shape[-1])
    return example
