"""peft's adapters, which the caller may switch, disable or rescale between requests."""

from __future__ import annotations

import hashlib
from typing import Any

from chunkreuse.errors import InputError

STATE = ("_active_adapter", "_disable_adapters", "scaling", "merged_adapters")


def is_adapted(module: Any) -> bool:
    return hasattr(type(module), "_disable_adapters") or "_disable_adapters" in vars(module)


class Adapters:
    def __init__(self, model: Any) -> None:
        self._layers = [module for module in model.modules() if is_adapted(module)]
        # The fingerprint has the weights in order, and the state names them.
        self._names = hashlib.sha256(" ".join(name for name, _ in model.named_parameters()).encode())

    def state(self) -> str:
        """A hash of what the adapters now do to the model. Empty where it has none."""
        if not self._layers:
            return ""
        digest = self._names.copy()
        for layer in self._layers:
            active, scales = layer.active_adapters, getattr(layer, "scaling", None)
            scales = [scales.get(name) for name in active] if isinstance(scales, dict) else scales
            acting = None if layer.disable_adapters else (active, scales)
            digest.update(repr((acting, getattr(layer, "merged_adapters", None))).encode())
        return digest.hexdigest()


def refuse_adapters(configs: Any) -> None:
    """Those that act by a token's place in the whole prompt, which a pass over some rows cannot show them."""
    for name, config in (configs or {}).items():
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise InputError(f"its adapter {name} adds virtual tokens to each pass")
        if getattr(config, "alora_invocation_tokens", None):
            raise InputError(f"its adapter {name} starts at certain tokens (activated LoRA)")


def follow(tree: Any) -> None:
    """Give the adapters of a shadow tree the state that the caller's have now."""
    for module in tree.modules():
        if is_adapted(source := module._chunkreuse_source()):
            vars(module).update({name: value for name, value in vars(source).items() if name in STATE})
