"""The stock forward, with its own attention and cache. Every method's logits are judged against it."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from chunkreuse.model.architecture import Architecture
from chunkreuse.model.cpu.products import Products
from chunkreuse.model.placement import input_device
from chunkreuse.model.shadow import shadow

ATTENTION = "chunkreuse_reference"


@torch.inference_mode()
def stock_prefill(model: Any, ids: Sequence[int]) -> Any:
    """Reach a first token as quickly as transformers can: with no mask, and only the last token's logits."""
    return model(input_ids=torch.tensor([ids], device=input_device(model)), use_cache=True, logits_to_keep=1)


def cache_keyword(model: Any) -> str:
    """Name the forward's argument for a cache. It changed in transformers 5, and a wrong one is ignored."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def cache_of(output: Any) -> Cache:
    return next(value for value in output.values() if isinstance(value, Cache))


class ReferenceModel:
    """Prefills prompts one by one, and decodes them together.

    It shares only the matrix products with the engine, and the self-check has compared those with torch's.
    Each prompt keeps its own cache and gets the model's own attention, with no mask. Padding them into one
    cache would be slower than decoding them one by one, since a mask makes transformers repeat the KV heads.
    """

    def __init__(self, model: Any, architecture: Architecture, products: Products) -> None:
        AttentionInterface.register(ATTENTION, _attention)
        self._architecture = architecture
        self._implementation = model.config._attn_implementation
        self._alone = shadow(model, self._implementation)
        self._together = shadow(model, ATTENTION)
        for tree in self._alone, self._together:
            products.install(tree)
        for module in self._together.modules():
            vars(module)["_chunkreuse_attend"] = self._attend

    def prefill(self, ids: Sequence[int]) -> Any:
        return stock_prefill(self._alone, ids)

    @torch.inference_mode()
    def step(self, caches: Sequence[Cache], tokens: Sequence[int]) -> Tensor:
        """Add a token to each cache, and give the next logits, `[prompts, vocab]`."""
        lengths = [cache.get_seq_length() for cache in caches]
        ids, positions = torch.tensor([tokens, lengths], device=input_device(self._alone))[..., None]
        if not self._holds_plain_kv(caches[0]):
            return torch.cat([self._step_alone(*each) for each in zip(ids, positions, caches, strict=True)])
        self._caches = caches
        self._layer = 0
        return self._together(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 0]

    def _holds_plain_kv(self, cache: Any) -> bool:
        """A cache may hold something else than attention sees, such as latents or recurrent states."""
        shape = self._architecture.kv_heads, self._architecture.head_dim
        return not self._architecture.hybrid and cache.layers[0].keys.shape[1::2] == shape

    def _step_alone(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        given = {cache_keyword(self._alone): cache}
        output = self._alone(input_ids=ids[None], position_ids=positions[None], use_cache=True, **given)
        return output.logits[:, 0]

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Tensor:
        # Flash attention reads its name from the config, which is ours here.
        if self._implementation == "eager" or "flash" in self._implementation:
            attend = sys.modules[type(module).__module__].eager_attention_forward
        else:
            attend = ALL_ATTENTION_FUNCTIONS[self._implementation]
        options.pop("attention_mask", None)
        seen = slice(-(options.get("sliding_window") or 0), None)
        outputs = []
        for cache, q, k, v in zip(self._caches, query.split(1), key.split(1), value.split(1), strict=True):
            keys, values = cache.update(k, v, self._layer)
            outputs.append(attend(module, q, keys[:, :, seen], values[:, :, seen], None, **options)[0])
        self._layer += 1
        return torch.cat(outputs)


def _attention(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    return module._chunkreuse_attend(module, *args, **options), None
