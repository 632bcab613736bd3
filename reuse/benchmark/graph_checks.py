"""Whether the engine really replays CUDA graphs. It is seen from outside, by the work that Python does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from chunkreuse import Engine
from chunkreuse.benchmark.cases import Shape, build_cases
from chunkreuse.benchmark.engine_checks import POOL, random_model
from chunkreuse.benchmark.kernels import check_row
from chunkreuse.benchmark.rounds import Row
from chunkreuse.benchmark.speed import decoding_timer

REPLAYED_SHAPE = Shape(2, 160, 5)  # long enough for its chunks to be read in place
REFERENCE_TOKENS = 1024  # a large model runs a much longer prefill eagerly, by design
_PRODUCT = re.compile(r"linear|matmul|^(add|b)?mm$")


class _ProductCounter(TorchFunctionMode):
    """Counts the matrix products that Python launches. A replayed graph launches none."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if _PRODUCT.search(getattr(function, "__name__", "")):
            self.count += 1
        return function(*args, **options or {})


def small_model_replay_rows(device: torch.device, dtype: torch.dtype) -> Iterator[Row]:
    model = random_model("llama", dtype).to(device)
    return replay_rows(Engine(model, store=POOL, kernels="triton"), REPLAYED_SHAPE)


def replay_rows(engine: Engine, shape: Shape) -> Iterator[Row]:
    """A check for each pass that must be replayed. Its error is the number of products that ran eagerly."""
    request = shape.request(engine)
    dtype = str(engine.model.dtype).removeprefix("torch.")
    setting = f"{dtype}, {shape.tokens} tokens"
    eager = _eager_products(decoding_timer(engine, request, new_tokens=2))
    yield check_row("graphs replay decoding", setting, eager, 0)
    short = request.ids[:REFERENCE_TOKENS]
    eager = _eager_products(partial(engine.full_prefill, short))
    yield check_row("graphs replay a short reference", f"{dtype}, {len(short)} tokens", eager, 0)
    for case in build_cases(request, ["reposition", "cacheblend"], [0.15]):
        case.prepare(engine)
        eager = _eager_products(partial(engine.prefill, request, case.method, keep=False))
        yield check_row(f"graphs replay {case.name}", setting, eager, 0)


def _eager_products(work: Callable[[], object]) -> int:
    work()  # a shape is captured at its first use
    with _ProductCounter() as counter:
        work()
    return counter.count
