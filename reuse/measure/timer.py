"""Times a request to its first token, and the full prefill that it is compared with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple, TypeVar

from chunkreuse import Engine, Method, Prompt
from chunkreuse.clock import Devices, now_ms
from chunkreuse.engine.request import Request
from chunkreuse.engine.session import Session
from chunkreuse.measure.arrivals import EngineServer, serve_arrivals
from chunkreuse.prompt import Tokens

T = TypeVar("T")
MOST_TRIALS = 4


def timed(work: Callable[[], T], device: Devices) -> tuple[T, float]:
    start = now_ms(device)
    return work(), now_ms(device) - start


def time_ms(work: Callable[[], object], device: Devices) -> float:
    return timed(work, device)[1]  # the result is freed off the clock


def interleave(timers: Sequence[Callable[[], T]], repeats: int) -> list[list[T]]:
    """Return `repeats` samples from each timer, after a first round that is dropped.

    The timers take turns, so that a change in the machine's speed affects all alike.
    """
    rounds = [[timer() for timer in timers] for _ in range(1 + repeats)]
    return [list(samples) for samples in zip(*rounds[1:], strict=True)]


def once_captured(engine: Engine, trial: Callable[[], T]) -> T:
    """Repeat a trial until it captures no new graph, up to `MOST_TRIALS` times, and return its last result.

    A capture takes as long as many passes. Which batches form depends on the clock, so a trial that was
    slowed by captures meets other shapes than the next one will.
    """
    graphs = engine.runtime.graphs
    for _ in range(MOST_TRIALS):
        before = graphs.captured if graphs else 0
        result = trial()
        if graphs is None or graphs.captured == before:
            break
    return result


def first_token(engine: Engine, session: Session, prompt: Prompt, method: Method) -> tuple[Request, float]:
    """Time a lone request to its first token. It stores nothing, so a repeat does the same work."""
    request = session.request(prompt, method, keep=False)
    ((_, times),) = serve_arrivals(EngineServer(engine), [(0.0, request)])
    return request, times.ttft_ms


class Timing(NamedTuple):
    """One timing of a full prefill."""

    ms: float
    attention: str  # the back ends that ran
    replayed: bool


class ReferenceTimer:
    """Times the quickest full prefill that we have, so that a speed-up shows reuse alone.

    That is the engine's own pass with nothing stored, or stock transformers if that is quicker. Unless
    `always_stock` is set, stock is not timed where the engine has quicker matrix products.
    """

    def __init__(self, engine: Engine, ids: Tokens, always_stock: bool = False) -> None:
        self.ours: list[Timing] = []
        self.stock: list[Timing] = []
        self._engine = engine
        self._ids = ids
        self._with_stock = always_stock or not engine.runtime.runner.products.in_use

    def take_turn(self) -> None:
        self.ours.append(self._time(stock=False))
        if self._with_stock:
            self.stock.append(self._time(stock=True))

    @property
    def quickest(self) -> list[Timing]:
        """The timings of the prefill whose median is lower."""
        return min(filter(None, (self.ours, self.stock)), key=lambda each: median(one.ms for one in each))

    def _time(self, stock: bool) -> Timing:
        done, ms = timed(partial(self._engine.full_prefill, self._ids, stock), self._engine.devices)
        return Timing(ms, done.attention, done.replayed)
