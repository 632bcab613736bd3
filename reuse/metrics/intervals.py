"""Seeded bootstrap intervals over examples. Needs neither torch nor Hydra."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import bootstrap

RESAMPLES = 9999
LEAST_GAP = 0.001


@dataclass(frozen=True)
class Estimate:
    """One value has no interval, so `low` and `high` are None. Equal values have one of no width."""

    n: int
    mean: float
    low: float | None
    high: float | None


def mean_interval(values: Sequence[float], confidence: float = 0.95) -> Estimate | None:
    """The mean and its percentile interval, or None with no values."""
    return _estimate([values], np.mean, confidence)


def paired_difference(a: Sequence[float], b: Sequence[float], confidence: float = 0.95) -> Estimate | None:
    """The mean of a[i] - b[i]."""
    return mean_interval([x - y for x, y in zip(a, b, strict=True)], confidence)


def paired_ratio(a: Sequence[float], b: Sequence[float], confidence: float = 0.95) -> Estimate | None:
    """mean(a) / mean(b), with pairs resampled together. None unless every b is above 0."""
    if not all(value > 0 for value in b):
        return None
    return _estimate([a, b], lambda x, y, axis: np.mean(x, axis) / np.mean(y, axis), confidence)


def gap_share(values: Sequence[float], floor: Sequence[float], ceiling: Sequence[float]) -> Estimate | None:
    """Where the mean of `values` lies from the floor's (0) to the ceiling's (1), unclipped.

    None if the gap is at most `LEAST_GAP`. If the gap's own interval reaches that, the share has none.
    """
    gains, gaps = np.subtract(values, floor), np.subtract(ceiling, floor)
    gap = mean_interval(gaps.tolist())
    if gap is None or gap.mean <= LEAST_GAP:
        return None
    if gap.low is None or gap.low <= LEAST_GAP:
        return Estimate(gap.n, float(gains.mean()) / gap.mean, None, None)

    def share(gains: np.ndarray, gaps: np.ndarray, axis: int) -> np.ndarray:
        return np.mean(gains, axis) / np.maximum(np.mean(gaps, axis), LEAST_GAP)

    return _estimate([gains.tolist(), gaps.tolist()], share, 0.95)


def _estimate(
    samples: Sequence[Sequence[float]], statistic: Callable[..., Any], confidence: float
) -> Estimate | None:
    data = np.asarray(samples, dtype=np.float64)
    n = data.shape[1]
    if n == 0:
        return None
    mean = float(statistic(*data, axis=-1))
    if n == 1:
        return Estimate(n, mean, None, None)
    if (data == data[:, :1]).all():
        return Estimate(n, mean, mean, mean)
    # Percentile, since BCa gives NaN on the nearly constant scores that small runs have.
    low, high = bootstrap(
        tuple(data),
        statistic,
        paired=True,
        vectorized=True,
        method="percentile",
        confidence_level=confidence,
        n_resamples=RESAMPLES,
        batch=max(1, 2**22 // n),
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(n, mean, float(low), float(high))
