"""Paired differences between jobs, with intervals that hold for all pairs at once.

An interval is the set of shifts that a paired sign-flip test does not reject, at Bonferroni's level.
Its ends are order statistics of the mean difference over subsets of the examples. A bootstrap at such
a level would call any three differences of one sign significant; this interval is unbounded instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from chunkreuse.experiment.records import group
from chunkreuse.metrics.intervals import RESAMPLES, Estimate
from chunkreuse.report.comparison import Row

ERROR_RATE = 0.05
_IN_EACH_TAIL = 10


@dataclass(frozen=True)
class PairedDifference:
    a: Row
    b: Row
    estimate: Estimate  # of a - b, with no interval where the examples are too few to bound it

    @property
    def sign(self) -> int:
        """0 unless the whole interval is on one side of zero."""
        low, high = self.estimate.low, self.estimate.high
        return 0 if low is None or high is None else (low > 0) - (high < 0)


def differences(rows: Sequence[Row], metric: str, against: Row | None = None) -> list[PairedDifference]:
    """Every pair, or every job against one, on the examples that both have."""
    values = {
        row: {
            record["example_id"]: record[metric]
            for record in row.job.measured
            if record.get(metric) is not None
        }
        for row in rows
    }
    wanted = (
        combinations(rows, 2) if against is None else ((row, against) for row in rows if row is not against)
    )
    shared = {(a, b): tuple(sorted(values[a].keys() & values[b].keys())) for a, b in wanted}
    pairs = [pair for pair, ids in shared.items() if ids]
    found = {}
    for ids, alike in group(pairs, shared.__getitem__).items():
        tail = ERROR_RATE / len(pairs) / 2
        columns = {row: np.array([values[row][id] for id in ids], float) for pair in alike for row in pair}
        # A mean is linear, so the subsets are averaged once for each job and not for each pair.
        means = dict(zip(columns, _subset_means(np.array(list(columns.values())), tail), strict=True))
        for a, b in alike:
            mean = float(np.mean(columns[a] - columns[b]))
            found[a, b] = PairedDifference(a, b, Estimate(len(ids), mean, *_ends(means[a], means[b], tail)))
    return [found[pair] for pair in pairs]


def _subset_means(values: np.ndarray, tail: float) -> np.ndarray:
    """[jobs, examples] -> [jobs, subsets]: every subset, or a seeded sample. The empty one gives NaN."""
    n = values.shape[1]
    count = max(RESAMPLES, math.ceil(_IN_EACH_TAIL / tail))
    if 2**n <= count:
        batches = iter([np.arange(1, 2**n)[:, None] >> np.arange(n) & 1])
    else:
        rng, step = np.random.default_rng(0), max(1, 2**22 // n)
        batches = (rng.integers(2, size=(min(step, count - at), n)) for at in range(0, count, step))
    with np.errstate(invalid="ignore"):
        return np.hstack([values @ chosen.T.astype(float) / chosen.sum(axis=1) for chosen in batches])


def _ends(a: np.ndarray, b: np.ndarray, tail: float) -> tuple[float | None, float | None]:
    # Rounding must not push a tie to one side of zero.
    means = np.where(np.isclose(a, b, rtol=1e-12, atol=0), 0.0, a - b)
    empty = np.isnan(means)
    # Flipping no sign gives the observed statistic, so it counts in both tails.
    rank = math.floor(tail * (len(means) + 1) + 1e-9) - int(empty.sum())
    if rank < 1:
        return None, None
    ordered = np.partition(means[~empty], [rank - 1, -rank])
    return float(ordered[rank - 1]), float(ordered[-rank])
