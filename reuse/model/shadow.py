"""A second tree of modules over the caller's weights."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from types import MethodType
from typing import Any

from transformers import PretrainedConfig


def shadow(model: Any, attention: str) -> Any:
    """Copy a model's modules, but not its weights. The copy has another attention, and dropout off."""
    configs: dict[int, PretrainedConfig] = {}

    def clone(module: Any) -> Any:
        twin = copy.copy(module)  # shares the dict of parameters
        # Dynamic RoPE swaps its frequencies when the caller runs the model on a long text.
        twin._buffers = dict(module._buffers)
        twin._modules = {name: None if m is None else clone(m) for name, m in module._modules.items()}
        twin.training = False
        # accelerate wraps `forward`. Left bound as it is, that would run the caller's modules.
        for name in {"forward", "_old_forward"} & vars(module).keys():
            vars(twin)[name] = _rebound(vars(module)[name], module, twin)
        if any(weight is not None and weight.is_meta for weight in module._parameters.values()):
            twin._parameters = dict(module._parameters)  # offloaded weights come and go in each pass
        vars(twin)["_chunkreuse_source"] = weakref.ref(module)
        if isinstance(config := vars(module).get("config"), PretrainedConfig):
            if id(config) not in configs:
                configs[id(config)] = copy.deepcopy(config)
                configs[id(config)]._attn_implementation = attention
            twin.config = configs[id(config)]
        return twin

    return clone(model)


def _rebound(function: Any, module: Any, twin: Any) -> Any:
    if isinstance(function, MethodType) and function.__self__ is module:
        return MethodType(function.__func__, twin)
    if isinstance(function, partial) and function.args and function.args[0] is module:
        return partial(function.func, twin, *function.args[1:], **function.keywords)
    return function
