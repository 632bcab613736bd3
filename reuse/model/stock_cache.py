"""KV and states in the form that transformers' own cache has them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from chunkreuse.errors import InputError
from chunkreuse.kernels.layout import Layout, State
from chunkreuse.model.architecture import relative_error
from chunkreuse.model.reference import cache_of, stock_prefill
from chunkreuse.model.shadow import shadow
from chunkreuse.model.variants.recurrent import restore

FORM_ERROR = 0.25  # rounding stays far below it, and another form is wrong by its whole size


def build(layouts: Sequence[Layout], contents: Sequence[Tensor | State], tokens: int) -> DynamicCache:
    """A copy. A sliding-window layer keeps all its keys, so that the cache can be cropped."""
    cache = DynamicCache()
    with torch.inference_mode(False), torch.no_grad():  # `generate` writes to it
        for layout, held in zip(layouts, contents, strict=True):
            layer: Any = LinearAttentionLayer() if layout.state else DynamicLayer()
            cache.layers.append(layer)
            if not tokens:
                continue
            if isinstance(held, tuple):
                restore(layer, held)
                if hasattr(layer, "cumulative_length_linear"):
                    layer.cumulative_length_linear.fill_(tokens)
                continue
            keys, values = held.to(layout.device).transpose(1, 2)[:, None]
            if layout.rotary is not None:  # transformers keeps the latent as the key
                keys, values = values[..., layout.rotary :], keys[..., : layout.rotary]
            layer.update(keys, values)
    return cache


def require_same(model: Any, tokens: Sequence[int], ours: DynamicCache) -> None:
    theirs = cache_of(stock_prefill(shadow(model, model.config._attn_implementation), tokens))
    mine, stocks = (
        [tensor for layer in cache.layers for tensor in _tensors(layer)] for cache in (ours, theirs)
    )
    alike = [tensor.shape for tensor in mine] == [tensor.shape for tensor in stocks]
    # The first layer's keys and values tell. Deeper, rounding can send a token to another expert.
    if not alike or not max(map(relative_error, mine[:2], stocks[:2])) <= FORM_ERROR:
        raise InputError(f"{model.config.model_type} keeps its cache in a form that is not covered")


def _tensors(layer: Any) -> list[Tensor]:
    """A recurrent layer has none to compare: its state is what the stock code made."""
    return [tensor for name in ("keys", "values") if (tensor := getattr(layer, name, None)) is not None]
