"""Finding a model's RMS norms, and giving each a quicker form that has the same output."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

TRIAL_SIZES = (1e-4, 1.0, 100.0)  # of the rows that a norm is tried on. The smallest shows its epsilon
OFFSETS = (0.0, 1.0)  # Gemma and Qwen3-Next store each scale minus one

Norm = Callable[[Tensor], Tensor]


def swap_norms(
    tree: Any, serves: Callable[[Tensor], bool], form: Callable[[Any, float, float], Norm]
) -> None:
    """Swap each RMS norm of a shadow tree whose weight is served, if the quick form passes a trial in fp32.

    `form(module, epsilon, offset)` makes the quick form. The offset is added to the module's weight.
    """
    for module in tree.modules():
        if not _looks_like_norm(module) or not serves(module.weight):
            continue
        shape = len(TRIAL_SIZES), len(module.weight)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        trial = (noise * torch.tensor(TRIAL_SIZES)[:, None]).to(module.weight.device)
        expected = module.forward(trial)
        for offset in OFFSETS:
            quick = form(module, _epsilon(module), offset)
            if agree(quick(trial), expected, atol=1e-7):
                vars(module)["forward"] = quick
                break


def agree(quick: Tensor, stock: Tensor, atol: float = 1e-6) -> bool:
    """Say whether two outputs in fp32 differ only by rounding. The default allows for sums that cancel."""
    alike = quick.dtype == stock.dtype and quick.shape == stock.shape
    return alike and torch.allclose(quick, stock, rtol=1e-5, atol=atol)


def _looks_like_norm(module: Any) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or "forward" in vars(module):
        return False
    takes_one = len(inspect.signature(module.forward).parameters) == 1
    weight = getattr(module, "weight", None)
    return takes_one and weight is not None and weight.ndim == 1


def _epsilon(module: Any) -> float:
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None) or 0.0
