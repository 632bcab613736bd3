"""An RMS norm in four tensor operations, where the stock module takes eight and three full-size copies."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chunkreuse.model.cpu.products import is_plain
from chunkreuse.model.norms import Norm, swap_norms


def install_norms(tree: Any) -> None:
    swap_norms(tree, is_plain, _form)


def _form(module: Any, epsilon: float, offset: float) -> Norm:
    weight = module.weight.detach()
    width = len(weight)
    return partial(_norm, weight.new_tensor(math.sqrt(width * epsilon)), (weight + offset) * math.sqrt(width))


def _norm(floor: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return (x / lengths.hypot(floor)).mul_(scale)
