"""The quickest matrix product for each of a model's weights, chosen by timing the libraries on this CPU."""

from __future__ import annotations

from functools import cache, partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

from chunkreuse.clock import now_ms
from chunkreuse.kernels.linear import FBGEMM, ONEDNN, PACKED_ONEDNN, TORCH, Backend, Product, multiply
from chunkreuse.model.cpu.memory import has_room

LEAST_WEIGHT = 2**15  # numbers. For a smaller weight, another library's call costs more than it saves
PREFERRED = (FBGEMM, PACKED_ONEDNN, ONEDNN, TORCH)
# A later back end must be this many times as quick to displace an earlier one, so that noise does not choose.
MARGIN = 1.3
TRIAL_SHAPE = (1536, 1024)
TRIAL_ROWS = (4, 32, 256)
TRIAL_REPEATS = 5


class Products:
    """The products for one model's weights. All trees of modules over those weights share them."""

    def __init__(self, model: Any) -> None:
        self._weights = [weight.detach() for weight in model.parameters() if is_plain(weight)]
        self._storages = {weight.untyped_storage().data_ptr() for weight in self._weights}
        size = sum(weight.nbytes for weight in self._weights)
        self._fitting = [each for each in PREFERRED if not each.copy_share or has_room(size, each.copy_share)]
        self._products: dict[tuple[object, ...], Product] = {}
        self._used: set[str] = set()

    @property
    def backend(self) -> str:
        """The names of the back ends in use, for a record."""
        return " + ".join(sorted(self._used)) or TORCH.name

    @property
    def in_use(self) -> bool:
        """Whether any weight has a quicker product than torch's own."""
        return self.backend != TORCH.name

    def serves(self, weight: Tensor) -> bool:
        """Say whether a weight is one of the model's, and large enough to gain.

        Any other, such as a LoRA's in training, may change after it was copied.
        """
        large = weight.shape[-2:].numel() >= LEAST_WEIGHT
        return large and is_plain(weight) and weight.untyped_storage().data_ptr() in self._storages

    def of(self, weight: Tensor, bias: Tensor | None) -> Product:
        """Give the product for an `[outputs, inputs]` matrix of a weight that this serves."""
        key = weight.data_ptr(), weight.shape, None if bias is None else bias.data_ptr()
        if key not in self._products:
            weight = weight.detach()
            backend = self._choose(weight)
            product = backend.prepare(weight, None if bias is None else bias.detach())
            self._products[key] = partial(multiply, weight=weight, product=product)
            self._used.add(backend.name)
        return self._products[key]

    def install(self, tree: Any) -> None:
        """Give the linear layers of a shadow tree their products."""
        for module in tree.modules():
            if type(module) is nn.Linear and "forward" not in vars(module) and self.serves(module.weight):
                vars(module)["forward"] = self.of(module.weight, module.bias)

    def _choose(self, weight: Tensor) -> Backend:
        times = trial_times()
        usable = [each for each in self._fitting if each in times and each.accepts(weight)]
        least = min(times[each] for each in usable)
        return next(each for each in usable if times[each] <= MARGIN * least)


def is_plain(weight: Tensor) -> bool:
    """Say whether a weight is an ordinary fp32 parameter on the CPU: not quantised, and not offloaded."""
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


@cache
def prefers_onednn() -> bool:
    """Say whether oneDNN beats torch's own product on weights that are not packed, such as keys."""
    times = trial_times()
    return ONEDNN in times and times[ONEDNN] * MARGIN < times[TORCH]


@cache
def trial_times() -> dict[Backend, float]:
    """Time each back end that this build of torch has, in milliseconds. They take turns."""
    weight = torch.ones(TRIAL_SHAPE, dtype=torch.float32, device="cpu")
    products = {backend: backend.prepare(weight, None) for backend in PREFERRED if backend.is_available()}
    least = {backend: dict.fromkeys(TRIAL_ROWS, torch.inf) for backend in products}
    for rows in TRIAL_ROWS * TRIAL_REPEATS:
        for backend, product in products.items():
            start = now_ms()
            product(weight[:rows])
            least[backend][rows] = min(least[backend][rows], now_ms() - start)
    return {backend: geometric_mean(times.values()) for backend, times in least.items()}
