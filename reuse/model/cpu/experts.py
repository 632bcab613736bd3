"""The experts of a mixture, each on the quick products. transformers stacks them in 3-D weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from chunkreuse.kernels.linear import Product
from chunkreuse.model.cpu.products import Products

MATRICES = ("gate_up_proj", "down_proj")


def install_experts(tree: Any, products: Products) -> None:
    """Swap each gated experts module of a shadow tree for which the quick form gives the same output."""
    for module in tree.modules():
        if not getattr(module, "has_gate", False) or "forward" in vars(module):
            continue
        if all(products.serves(getattr(module, name)) for name in MATRICES):
            quick = _Experts(module, products)
            trial = quick.trial()
            expected = module.forward(*trial)
            if (quick(*trial) - expected).norm() <= 1e-5 * expected.norm():
                vars(module)["forward"] = quick


class _Experts:
    def __init__(self, module: Any, products: Products) -> None:
        self._gate = module._apply_gate
        self._width = module.down_proj.shape[2 if module.is_transposed else 1]
        self._up, self._down = (_products(module, name, products) for name in MATRICES)

    def __call__(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Mix the experts' outputs. `chosen` and `shares` are the router's, `[rows, experts for a row]`."""
        out = torch.zeros_like(hidden)
        for expert in chosen.unique().tolist():
            rows, ranks = (chosen == expert).nonzero(as_tuple=True)
            inner = self._gate(self._up[expert](hidden[rows]))
            out.index_add_(0, rows, self._down[expert](inner) * shares[rows, ranks, None])
        return out

    def trial(self) -> tuple[Tensor, Tensor, Tensor]:
        """Make arguments for two rows, which go to the first and the last expert."""
        hidden = torch.randn(2, self._width, generator=torch.Generator().manual_seed(0))
        return hidden, torch.tensor([[0], [len(self._up) - 1]]), torch.tensor([[0.5], [0.25]])


def _products(module: Any, name: str, products: Products) -> list[Product]:
    weights = getattr(module, name).detach()
    if module.is_transposed:
        weights = weights.mT
    biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
    return [products.of(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
