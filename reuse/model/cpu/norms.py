"""An RMS norm in four tensor operations, where the stock module takes eight and three full-size copies."""

from __future__ import annotations

import inspect
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chunkreuse.model.cpu.products import is_plain

TRIAL_SIZES = (1e-4, 1.0, 100.0)  # of the rows that a norm is tried on. The smallest shows its epsilon


def install_norms(tree: Any) -> None:
    """Swap each RMS norm of a shadow tree for which the quick form gives the same output."""
    for module in filter(_looks_like_norm, tree.modules()):
        weight = module.weight.detach()
        width = len(weight)
        floor = weight.new_tensor(math.sqrt(width * _epsilon(module)))
        noise = torch.randn(len(TRIAL_SIZES), width, generator=torch.Generator().manual_seed(0))
        trial = noise * torch.tensor(TRIAL_SIZES)[:, None]
        # Gemma and Qwen3-Next store each scale minus one.
        for scale in weight, weight + 1:
            quick = partial(_norm, floor, scale * math.sqrt(width))
            if torch.allclose(quick(trial), module.forward(trial), rtol=1e-5, atol=1e-7):
                vars(module)["forward"] = quick
                break


def _norm(floor: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (x / lengths.hypot(floor)).mul_(scale)


def _looks_like_norm(module: Any) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or "forward" in vars(module):
        return False
    takes_one = len(inspect.signature(module.forward).parameters) == 1
    weight = getattr(module, "weight", None)
    return takes_one and weight is not None and is_plain(weight) and weight.ndim == 1


def _epsilon(module: Any) -> float:
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None) or 0.0
