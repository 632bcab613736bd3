"""The recurrent layers of a hybrid model, run by their stock code from a state that we choose."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from chunkreuse.errors import InputError
from chunkreuse.kernels.layout import State

KIND = "linear_attention"  # in a config's `layer_types`, for Mamba too
KEYWORDS = {"cache", "cache_params"}


def recurrent_layers(config: Any) -> list[int]:
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    return [index for index, kind in enumerate(kinds) if kind == KIND]


def restore(layer: Any, state: State) -> None:
    """Copy a state into a new layer of a transformers cache."""
    layer.update_conv_state(state[0])
    layer.update_recurrent_state(state[1])


class Mixer:
    """The part of a recurrent layer in which tokens meet."""

    def __init__(self, layer: Any, index: int) -> None:
        found = [(child, name) for child in layer.children() for name in _keywords(child)]
        if len(found) != 1:
            raise InputError(f"its recurrent layer {index} has no single module that takes a cache")
        ((self.module, self._keyword),) = found
        self._forward: Callable[..., Tensor] = self.module.forward
        self._index = index

    def __call__(self, hidden: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The output for `[sequences, rows, hidden]`, and the state after it. None is the first state."""
        layer: Any = LinearAttentionLayer()
        if state is not None:
            restore(layer, state)
        out = self._forward(hidden, **{self._keyword: Cache([layer] * (self._index + 1))})
        if layer.conv_states[0] is None or layer.recurrent_states[0] is None:
            raise InputError(f"its recurrent layer {self._index} keeps a kind of state that is not covered")
        return out, (layer.conv_states[0], layer.recurrent_states[0])


def _keywords(module: Any) -> set[str]:
    return KEYWORDS & inspect.signature(type(module).forward).parameters.keys()
