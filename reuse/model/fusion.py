"""Giving a shadow tree the fused Triton kernels for its norms, gates and RoPE.

Families differ in small ways. So a module is swapped only if a trial in fp32 gives the stock output.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from chunkreuse.kernels.fused_triton import apply_rope, rms_norm, silu_gate
from chunkreuse.model.norms import Norm, agree, swap_norms

GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
ROPE = "apply_rotary_pos_emb"  # the function that a family's attention calls, in the family's own file
TRIAL_WIDTH = 16


def fuse(tree: Any, device: torch.device, hooked: Callable[[], bool]) -> None:
    """Swap the modules of a tree on one device. `hooked` says whether the caller has forward hooks now."""
    swap_norms(tree, lambda weight: type(weight) is nn.Parameter and weight.is_contiguous(), _norm_form)
    for module in tree.modules():
        if "forward" in vars(module):
            continue
        if _is_gated(module, device):
            vars(module)["forward"] = partial(_gated, module, hooked)
        elif _rotates_halves(module, device):
            vars(module)["forward"] = MethodType(_with_fused_rope(type(module).forward), module)


def _norm_form(module: Any, epsilon: float, offset: float) -> Norm:
    return partial(rms_norm, module.weight, epsilon, offset)


def _gated(module: Any, hooked: Callable[[], bool], x: Tensor) -> Tensor:
    if hooked():  # a hook may be waiting for the activation
        return type(module).forward(module, x)
    return module.down_proj(silu_gate(module.gate_proj(x), module.up_proj(x)))


def _is_gated(module: Any, device: torch.device) -> bool:
    """Try the module's own forward, with a cheap function in place of each of its matrices."""
    if module._modules.keys() != GATED_PARTS or len(inspect.signature(module.forward).parameters) != 1:
        return False
    stub = copy.copy(module)
    vars(stub).update(gate_proj=torch.clone, up_proj=torch.cos, down_proj=torch.asinh)
    vars(stub)["act_fn"] = module.act_fn.forward
    trial = _noise(device, 1, 3, TRIAL_WIDTH) * torch.tensor([[0.1], [3.0], [3000.0]], device=device)
    return agree(_gated(stub, lambda: False, trial), stub.forward(trial))


def _rotates_halves(module: Any, device: torch.device) -> bool:
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or ROPE not in forward.__code__.co_names:
        return False
    query, key, angles = _noise(device, 3, 1, 2, 3, TRIAL_WIDTH)
    trial = query, key, angles[:, 0], angles[:, 1]
    try:
        expected = forward.__globals__[ROPE](*trial)
    except (KeyError, RuntimeError, TypeError):  # it takes other arguments, or other shapes
        return False
    return len(expected) == 2 and all(map(agree, apply_rope(*trial), expected))


def _with_fused_rope(stock: Any) -> Any:
    """Copy a forward with its decorators, so that the copy alone calls our RoPE."""
    if not isinstance(stock, FunctionType):
        return stock
    names = stock.__globals__
    cells = stock.__closure__ or ()
    if inner := getattr(stock, "__wrapped__", None):
        cells = tuple(
            CellType(_with_fused_rope(inner)) if cell == CellType(inner) else cell for cell in cells
        )
    else:
        names = names | {ROPE: partial(_rope, names[ROPE])}
    copied = FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, cells)
    copied.__kwdefaults__ = stock.__kwdefaults__
    return copied


def _rope(stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Use the kernel for a call like the trial's. Any other, as for partial RoPE, goes to the stock code."""
    if len(args) == 4 and not options:
        query, _, cos, _ = args
        if query.ndim == 4 and cos.shape == query[:, 0].shape and len(query) == 1:
            return apply_rope(*args)
    return stock(*args, **options)


def _noise(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
