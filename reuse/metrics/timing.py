"""Clocks and a memory gauge that read the same on a CPU and a GPU."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch

from chunkreuse.clock import Devices, listed, now_ms
from chunkreuse.kernels.torch_private import allocations

Row = dict[str, Any]
T = TypeVar("T")


def timed(work: Callable[[], T], device: Devices) -> tuple[T, float]:
    start = now_ms(device)
    return work(), now_ms(device) - start


def time_ms(work: Callable[[], object], device: Devices) -> float:
    return timed(work, device)[1]  # the result is freed off the clock


def interleave(timers: Sequence[Callable[[], T]], repeats: int) -> list[list[T]]:
    """Each timer's samples. They take turns, so drift hits all alike. The first round is dropped."""
    rounds = [[timer() for timer in timers] for _ in range(1 + repeats)]
    return [list(samples) for samples in zip(*rounds[1:], strict=True)]


def quantiles(samples: Sequence[float]) -> Row:
    levels = torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64)
    low, median, high = torch.tensor(samples, dtype=torch.float64).quantile(levels).tolist()
    return {"p10": low, "median": median, "p90": high, "samples": list(samples)}


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> Row:
    """Give the quantiles of their time over ours, taken within each round."""
    return quantiles([other / own for own, other in zip(ours, theirs, strict=True)])


def compare(ours: Sequence[float], theirs: Sequence[float], name: str = "reference") -> Row:
    """Give both times, theirs under `name`, and our speed-up."""
    return {"ms": quantiles(ours), f"{name}_ms": quantiles(theirs), "speedup": speedup(ours, theirs)}


def peak_bytes(work: Callable[[], object], device: Devices) -> int:
    """The most tensor memory that `work` holds at once, beyond what was held before. GPUs' peaks add up."""
    if gpus := [each for each in listed(device) if each.type == "cuda"]:
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        before = sum(map(torch.cuda.memory_allocated, gpus))
        work()
        return sum(map(torch.cuda.max_memory_allocated, gpus)) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    # The process's own high-water mark cannot be reset, and hides whatever malloc reuses.
    collecting = gc.isenabled()
    gc.disable()  # freeing earlier work's garbage would lower the peak
    try:
        changes = allocations(work)
    finally:
        if collecting:
            gc.enable()
    return max(accumulate(changes, initial=0))
