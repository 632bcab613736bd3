"""The two full prefills that a benchmark times beside each case: the engine's, and stock transformers'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from chunkreuse import Engine, Prompt
from chunkreuse.engine.reference_prefill import ReferencePrefill, Timing
from chunkreuse.engine.result import Result
from chunkreuse.metrics.timing import Row, compare, interleave, quantiles, speedup


class FullPrefills:
    """The quicker of the two is the reference, so that a speed-up shows reuse alone."""

    def __init__(self, engine: Engine, request: Prompt) -> None:
        self._engine = engine
        self._ids = request.ids
        self._stock: list[Timing] = []
        self._reference: list[Timing] = []

    def time_beside(self, timers: Sequence[Callable[[], float]], repeats: int) -> list[list[float]]:
        """Run the timers and both prefills in turn, and give each timer's samples."""
        full = ReferencePrefill(self._engine.runtime)
        # These go last, so that a case which is refused is refused before the slowest runs.
        prefills = [lambda: full.time_engine(self._ids), lambda: full.time_stock(self._ids)]
        everything: list[Callable[[], Any]] = [*timers, *prefills]
        *samples, ours, self._stock = interleave(everything, repeats)
        self._reference = min(ours, self._stock, key=lambda timings: median(_ms(timings)))
        return samples

    def compare(self, samples: Sequence[float]) -> Row:
        """Hold one timer's samples against the reference, and against stock transformers."""
        return compare(samples, _ms(self._reference)) | {
            "reference_attention": self._reference[-1].attention,
            "reference_replayed": self._reference[-1].replayed,
            "stock_ms": quantiles(_ms(self._stock)),
            "over_stock": speedup(samples, _ms(self._stock)),
        }

    def compare_with_limit(self, samples: Sequence[float], result: Result) -> Row:
        """Add how much of the speed-up that the result's FLOPs allow was reached."""
        row = self.compare(samples)
        limit = self._engine.reference_flops(len(self._ids)) / result.flops
        share = row["speedup"]["median"] / limit
        return row | {
            "flop_limit": limit,
            "share_of_limit": share,
            "above_limit": share > 1,
            "attention": result.attention,
            "replayed": result.replayed,
        }


def _ms(timings: Sequence[Timing]) -> list[float]:
    return [timing.ms for timing in timings]
