"""The caller's forward hooks may watch the engine's passes, but not change them.

What a hook does may depend on state that no key can name, or on rows that a pass leaves out.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from chunkreuse.errors import InputError
from chunkreuse.kernels.torch_private import call_with_hooks, forward_hooks, intercept_call, tensors_in


class HookGuard:
    """Compares tensors before and after each hook of a shadow tree, which shares the caller's hooks."""

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self.active = False  # whether any of the caller's hooks is in place
        self._modules = modules
        self._tables = [table for _, module in modules for table in forward_hooks(module)]
        self._tables += forward_hooks(None)
        self._direct = False  # whether calls go straight to each module's forward
        self._compared: list[tuple[str, Tensor | bool]] = []  # a module's name, and whether all was the same

    def refresh(self) -> None:
        """Watch the modules that have hooks now. If none has, all are called directly, which is quicker."""
        self._compared.clear()
        if self._direct and not any(self._tables):
            return
        everywhere = _has_callers_hook(None)
        hooked = [everywhere or _has_callers_hook(module) for _, module in self._modules]
        self.active = any(hooked)
        for (name, module), has_hook in zip(self._modules, hooked, strict=True):
            if has_hook:
                intercept_call(module, partial(self._guarded, name, module))
            else:
                intercept_call(module, None if self.active else module.forward)
        self._direct = not self.active

    def notice_new(self) -> None:
        """Stop calling modules directly if a hook has appeared, as when a method adds one in a request."""
        if self._direct:
            self.refresh()

    def check(self) -> None:
        """Raise InputError if a hook changed a tensor. It runs after a pass, as it waits for the device."""
        compared = self._compared
        self._compared = []
        for name, same in compared:
            if not same:
                raise InputError(
                    f"a forward hook changes {name or 'the model'}, which stored KV cannot follow: "
                    "remove it, or put the change into the weights and make a new Engine"
                )

    def _guarded(self, name: str, module: Any, /, *args: Any, **options: Any) -> Any:
        forward = module.forward
        given = _copies((args, options))
        made: list[Tensor] = []

        def watched(*args: Any, **options: Any) -> Any:
            self._compare(name, given, (args, options))
            output = forward(*args, **options)
            made.extend(_copies(output))
            return output

        module.forward = watched
        try:
            output = call_with_hooks(module, *args, **options)
        finally:
            module.forward = forward
        self._compare(name, made, output)
        return output

    def _compare(self, name: str, before: list[Tensor], values: Any) -> None:
        after = tensors_in(values)
        if [tensor.shape for tensor in before] != [tensor.shape for tensor in after]:
            self._compared.append((name, False))
            self.check()
        for a, b in zip(before, after, strict=True):
            self._compared.append((name, ((a == b) | (a.isnan() & b.isnan())).all()))


def _has_callers_hook(module: nn.Module | None) -> bool:
    """transformers leaves hooks of its own behind once it has been asked for hidden states."""
    hooks = (hook for table in forward_hooks(module) for hook in table.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


def _copies(values: Any) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors_in(values)]
