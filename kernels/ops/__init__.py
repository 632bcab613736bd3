"""Tensor operations. `NAME.py` is the plain-torch specification, `NAME_triton.py` its kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib import import_module

from torch import Tensor


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation."""

    triton: bool
    gather: Callable[..., None]
    attention: Callable[..., tuple[Tensor, Tensor]]
    deviation: Callable[..., Tensor]
    scatter: Callable[..., None]
    paged: Callable[..., Callable[..., Tensor]]

    @property
    def attention_name(self) -> str:
        """The name of `attention` in a record."""
        return "triton" if self.triton else "tiled"

    @classmethod
    def load(cls, triton: bool) -> Kernels:
        # Imported by name and late: Triton has no build on some platforms.
        suffix = "_triton" if triton else ""
        names = [field.name for field in fields(cls) if field.name != "triton"]
        return cls(triton, *(getattr(import_module(f"{__name__}.{name}{suffix}"), name) for name in names))
