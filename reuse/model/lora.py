"""LoRA matrices that a trained method learns, on a copy of the model's modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from chunkreuse.errors import InputError
from chunkreuse.model.cpu.products import Products
from chunkreuse.model.runner import ModelRunner


class Lora(nn.Module):
    """peft's LoRA, injected into `tree`. The module's parameters are the LoRA matrices alone, in fp32."""

    def __init__(
        self, tree: Any, rank: int, alpha: Any, targets: Sequence[str] | str, products: Products
    ) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # takes seconds

        super().__init__()
        layers = tree.get_decoder()
        names = targets if isinstance(targets, str) else list(targets)
        try:
            inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=names), layers)
        except ValueError as error:
            raise InputError(f"LoRA cannot be put on {names}: {error}") from None
        for name, weight in layers.named_parameters():
            if "lora_" in name:
                weight.data = weight.data.float()
                self.register_parameter(name.replace(".default.weight", "").replace(".", "_"), weight)
        self.runner = ModelRunner(tree, products)
