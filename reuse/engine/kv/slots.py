"""A set of slots, which the host and the device both need."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chunkreuse.errors import InputError
from chunkreuse.kernels.attention import Visible


def as_slots(given: Tensor, tokens: int, name: str) -> Tensor:
    """Read what a method gave as slots: a list of them, or a mask with a flag for each token."""
    if given.dtype == torch.bool:
        if given.shape != (tokens,):
            raise InputError(f"{name}: a mask needs a flag for each of {tokens} tokens, not {[*given.shape]}")
        return given.nonzero()[:, 0]
    if given.ndim > 1 or (given.is_floating_point() and not torch.equal(given, given.round())):
        raise InputError(f"{name} takes a list of whole numbers, or a mask")
    return given.long()


class Slots:
    """Slots in rising order. They cross between host and device only when asked for on the other side."""

    def __init__(self, slots: np.ndarray | Tensor, device: torch.device) -> None:
        self._slots = slots
        self._device = device
        self._elsewhere: dict[torch.device, Slots] = {}
        self._visible: dict[int | None, Visible] = {}

    def __len__(self) -> int:
        return len(self._slots)

    @cached_property
    def tensor(self) -> Tensor:
        # A blocking copy to a GPU would wait for every layer that is queued there.
        return torch.as_tensor(self._slots).to(self._device, non_blocking=self._device.type == "cuda")

    @cached_property
    def host(self) -> np.ndarray:
        return self._slots if isinstance(self._slots, np.ndarray) else self._slots.cpu().numpy()

    def on(self, device: torch.device) -> Slots:
        if device == self._device:
            return self
        if device not in self._elsewhere:
            self._elsewhere[device] = Slots(self._slots, device)
        return self._elsewhere[device]

    def visible(self, window: int | None) -> Visible:
        """Give the keys that each of them sees."""
        if window not in self._visible:
            self._visible[window] = Visible.causal(self.tensor, window)
        return self._visible[window]

    def pairs(self, window: int | None) -> int | Tensor:
        """Count the keys that they see in all."""
        seen = (self._slots + 1).clip(None, window) if window else self._slots + 1
        return seen.sum() if isinstance(seen, Tensor) else int(seen.sum())
