"""Notices that the caller changed the model, which makes all stored KV wrong."""

from __future__ import annotations

from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from chunkreuse.errors import InputError
from chunkreuse.kernels.torch_private import version
from chunkreuse.model.identity import NOT_THE_MODEL
from chunkreuse.model.placement import offloaded
from chunkreuse.model.variants.adapters import is_adapted
from chunkreuse.model.variants.quantised import is_quantised, parts

SAMPLE = 8  # values of each weight that are compared before each request
BLOCK = 2**18  # values that a checksum takes at once
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
PLAIN = (torch.nn.Parameter, Tensor)
Table = tuple[Any, dict[Any, Any], set[str]]  # a module, its weights or buffers, and those to pass over


class WeightGuard:
    """Refuses weights that were trained, replaced, cast or moved, and edited buffers or settings."""

    def __init__(self, model: Any) -> None:
        self._modules = list(model.modules())
        # Dynamic RoPE changes its own state as the caller runs the model. The engine has a copy.
        self._steady = [m for m in self._modules if not _is_dynamic(m)]
        self._away = list(offloaded(model).values())
        homes = [entry.home for entry in self._away]
        self._files = list(dict.fromkeys(home for home in homes if isinstance(home, Path)))
        # accelerate replaces what a module holds of an offloaded tensor at each call.
        skipped = {(entry.owner, entry.field) for entry in self._away}
        self._weights = _tables(self._modules, "_parameters", skipped)
        self._weights.append((None, dict(enumerate(h for h in homes if isinstance(h, Tensor))), set()))
        self._tables = self._weights + _tables(self._steady, "_buffers", skipped)
        self._settings = _settings([m for m in self._steady if not is_adapted(m)])
        # A write through `.data`, as in merging an adapter, shows only in the values.
        self._samples: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for weight in _contents(self._weights)[0]:
            if weight.numel():
                row = weight.detach()[(0,) * (weight.ndim - 1)]
                self._samples.setdefault((row.device, row.dtype), []).append(row.reshape(-1)[:SAMPLE])
        self._marks = self._read()
        self._values = self._sample()
        self._sums = self._checksums()

    def check(self, full: bool = False) -> None:
        """Raise InputError if the model changed.

        Only a `full` check sees a write through `.data` that leaves a weight's first values alone.
        """
        same = self._read() == self._marks and all(map(torch.equal, self._sample(), self._values))
        if not same or (full and self._checksums() != self._sums):
            raise InputError("the model's weights changed after this Engine was made: make a new one")
        for fields, name, value in self._settings:
            if fields.get(name) != value:
                raise InputError(f"the model's {name} changed after this Engine was made: make a new one")

    def _read(self) -> list[object]:
        marks: list[object] = []
        for module in self._modules:
            marks += module._modules.values()
        tensors, settings = _contents(self._tables)
        for tensor in tensors:
            marks += tensor.data_ptr(), version(tensor)
        return [*marks, *settings, *map(_stamp, self._files)]

    def _sample(self) -> list[Tensor]:
        # As bytes, under which NaN equals itself.
        return [torch.cat(alike).view(torch.uint8) for alike in self._samples.values()]

    def _checksums(self) -> list[list[int]]:
        """Sum each block of each weight, with a random factor for each place.

        This runs on the device, so it is far quicker than the fingerprint.
        """
        drawn = torch.randint(2**61, (BLOCK,), generator=torch.Generator().manual_seed(0)) * 2 + 1
        factors = cache(drawn.to)
        sums: dict[torch.device, list[Tensor]] = {}
        for tensor in chain(_contents(self._tables)[0], (entry.read() for entry in self._away)):
            words = tensor.detach().reshape(-1).view(WORDS[tensor.element_size()])
            for block in words.split(BLOCK):
                sums.setdefault(block.device, []).append((factors(block.device)[: len(block)] * block).sum())
        return [torch.stack(each).tolist() for each in sums.values()]


def _tables(modules: list[Any], kind: str, skipped: set[tuple[Any, str]]) -> list[Table]:
    tables = ((module, getattr(module, kind)) for module in modules)
    return [(m, table, {name for name in table if (m, name) in skipped}) for m, table in tables if table]


def _contents(tables: list[Table]) -> tuple[list[Tensor], list[object]]:
    """Plain tensors, and the settings of quantised ones."""
    tensors: list[Tensor] = []
    settings: list[object] = []
    for module, table, skipped in tables:
        for name, tensor in table.items():
            if tensor is None or name in skipped:
                continue
            if type(tensor) in PLAIN or not is_quantised(tensor):
                tensors.append(tensor)
            else:
                inner, said = parts(module, tensor)
                tensors += inner
                settings += said
    return tensors, settings


def _stamp(file: Path) -> tuple[int, int, int] | None:
    """Offloaded weights are read from their files at each pass, so saving over those changes the model."""
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _is_dynamic(module: Any) -> bool:
    return any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope"))


def _settings(modules: list[Any]) -> list[tuple[dict[str, Any], str, Any]]:
    """Numbers such as a scale or a window, in the modules and their configs, and each module's forward."""
    configs = {id(config): config for module in modules if (config := vars(module).get("config"))}
    found = [(vars(module), "forward", vars(module).get("forward")) for module in modules]
    for owner in [*modules, *configs.values()]:
        for name, value in vars(owner).items():
            harmless = name in {*NOT_THE_MODEL, "training", "return_dict", "gradient_checkpointing"}
            harmless |= name.startswith(("_", "output_")) or name.endswith("_token_id")
            if isinstance(value, int | float) and value == value and not harmless:
                found.append((vars(owner), name, value))
    return found
