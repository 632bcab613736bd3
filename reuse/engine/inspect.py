"""Where a request's KV differs from full recomputation's."""

from __future__ import annotations

import torch
from torch import Tensor

from chunkreuse.engine import batch
from chunkreuse.engine.engine import Engine
from chunkreuse.engine.plan import Plan
from chunkreuse.engine.request import Request
from chunkreuse.engine.result import Result
from chunkreuse.errors import InputError


def kv_deviation(engine: Engine, result: Result) -> tuple[Tensor, Tensor]:
    """Each token's relative KV error, and whether it was computed: both `[layers, tokens]`.

    Keys are first rotated to the reference's positions, so a gap alone does not count as an error.
    A recurrent layer has no KV, and gets NaN.
    """
    request = result._request
    if request.plan.tokens is not None:
        raise InputError("this method shows the model other tokens than the prompt's, so no KV compares")
    return engine.runtime.exclusive(lambda: _errors(request)), result.computed


def _errors(request: Request) -> Tensor:
    exact, length, errors = batch.encode(request.runtime, request.tokens, Plan()), len(request.tokens), []
    for index, layer in enumerate(request.runtime.architecture.layers):
        ours, theirs = (
            each.sequence.read(index, length)[:, :length].to(request.device, torch.float32, copy=True)
            for each in (request, exact)
        )
        if layer.rope:
            layer.rope.between(request.positions, exact.positions).apply_(ours[0])
        distance, size = (torch.linalg.vector_norm(kv, dim=(0, 2, 3)) for kv in (ours - theirs, theirs))
        errors.append(distance.fill_(torch.nan) if layer.recurrent else distance / size.clamp(min=1e-20))
    return torch.stack(errors).cpu()
