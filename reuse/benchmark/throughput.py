"""Requests that arrive at random over a shared corpus: how long they wait, and how many are served.

The clock is the real one, but it jumps over the time in which a server has nothing to do.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from chunkreuse import Chunk, Engine, InputError, Method, Prompt, Text
from chunkreuse.benchmark.cases import Shape, random_spans
from chunkreuse.benchmark.speed import stock_generate, unstoppable_answer
from chunkreuse.clock import now_ms
from chunkreuse.engine.request import Request
from chunkreuse.engine.scheduler import Scheduler
from chunkreuse.metrics.timing import Row

STOCK = "stock generate"
SEARCH_STEPS = 7


@dataclass(frozen=True)
class Traffic:
    """Every server gets the same requests, and at every rate the same gaps between them, scaled."""

    history: list[Prompt]  # the corpus, as it is warmed
    requests: list[Prompt]
    arrivals: np.ndarray  # in seconds, at one request a second
    new_tokens: int

    @classmethod
    def draw(cls, engine: Engine, shape: Shape, corpus: int, count: int, new_tokens: int) -> Traffic:
        if corpus < shape.chunks:
            raise InputError(f"a corpus of {corpus} chunks cannot fill a request of {shape.chunks}")
        engine.runtime.check_context(shape.tokens + new_tokens - 1, "a request with its answer")
        chunks = [Chunk(ids) for ids in random_spans(engine, [shape.chunk_tokens] * corpus)]
        draws, questions = random.Random(0), random_spans(engine, [shape.question_tokens] * count, seed=2)
        requests = [Prompt([*draws.sample(chunks, shape.chunks), Text(ids)]) for ids in questions]
        history = [Prompt(chunks[first : first + shape.chunks]) for first in range(0, corpus, shape.chunks)]
        # A Poisson process, given its count: so the sample has exactly the rate that it is labelled with.
        arrivals = np.sort([0.0, *(draws.uniform(0, count) for _ in range(count - 1))])
        return cls(history, requests, arrivals, new_tokens)


@dataclass
class _Trial:
    """One server at one rate. Times are in ms from the first arrival."""

    pending: deque[tuple[float, Prompt]]
    device: torch.device
    origin: float = field(init=False)
    times: list[tuple[float, float, float]] = field(default_factory=list)  # arrival, first token, last token
    reused: int = 0
    peak_kv_bytes: int = 0

    def start(self) -> None:
        self.origin = now_ms(self.device)

    def arrived(self, idle: bool) -> Iterator[tuple[float, Prompt]]:
        now = now_ms(self.device) - self.origin
        if idle and self.pending and self.pending[0][0] > now:
            self.origin, now = self.origin - (self.pending[0][0] - now), self.pending[0][0]
        while self.pending and self.pending[0][0] <= now:
            yield self.pending.popleft()

    def served(self, arrival: float, first_ms: float, last_ms: float) -> None:
        self.times.append((arrival, first_ms - self.origin, last_ms - self.origin))


def measure(engine: Engine, traffic: Traffic, name: str, method: Method | None, rate: float) -> Row:
    """With no method, the server is stock `generate`."""
    trial = _Trial(deque(zip(traffic.arrivals * 1e3 / rate, traffic.requests, strict=True)), engine.device)
    engine.store.clear()
    if on_gpu := engine.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(engine.device)
        held = torch.cuda.memory_allocated(engine.device)
    if method is None:
        _serve_stock(engine, traffic, trial)
    else:
        engine.runtime.exclusive(partial(_serve, engine, traffic, method, trial))
    arrival, first, last = np.array(trial.times).T
    p50, p99 = np.percentile(first - arrival, [50, 99]).tolist()
    return {
        "server": name,
        "rate": rate,
        "requests_per_s": len(last) / last.max() * 1e3,
        "ttft_p50_ms": p50,
        "ttft_p99_ms": p99,
        "token_ms": float(np.mean(last - first)) / (traffic.new_tokens - 1),
        "reused_share": trial.reused / sum(len(request.ids) for request in traffic.requests),
        "peak_kv_bytes": trial.peak_kv_bytes,
        # Beyond the weights and the pool.
        "peak_bytes": torch.cuda.max_memory_allocated(engine.device) - held if on_gpu else None,
        "ttft_ms": (first - arrival).tolist(),
    }


def rehearse(engine: Engine, traffic: Traffic, method: Method | None) -> None:
    """Compilation and capture stay off the clock. On a GPU each size of batch may need its own."""
    count = len(traffic.requests) if engine.device.type == "cuda" else 1
    few = Traffic(
        traffic.history[:count], traffic.requests[:count], traffic.arrivals[:count], traffic.new_tokens
    )
    for rate in (1e-3, 1e3)[:count]:
        measure(engine, few, "", method, rate)


def lone_rate(engine: Engine, traffic: Traffic, method: Method) -> float:
    """Requests a second, served one at a time."""
    one = Traffic([], traffic.requests[:1], traffic.arrivals[:1], traffic.new_tokens)
    return measure(engine, one, "", method, 1)["requests_per_s"]


def sustained_rate(
    engine: Engine, traffic: Traffic, method: Method, deadline_ms: float, guess: float
) -> float:
    """The highest rate found whose p99 time to first token is within the deadline; 0 if none is."""
    low, high, rate = 0.0, np.inf, guess
    for _ in range(SEARCH_STEPS):
        met = measure(engine, traffic, "", method, rate)["ttft_p99_ms"] <= deadline_ms
        low, high = (rate, high) if met else (low, rate)
        rate = 2 * low if high == np.inf else (low + high) / 2
    return low


def _serve(engine: Engine, traffic: Traffic, method: Method, trial: _Trial) -> None:
    session, scheduler, store = engine.session(), Scheduler(engine.runtime), engine.store
    session.reset()
    for prompt in traffic.history:
        session.warm(prompt, method)
    arrivals: dict[Request, float] = {}
    trial.start()
    while trial.pending or arrivals:
        for arrival, prompt in trial.arrived(idle=not arrivals):
            answer = unstoppable_answer(traffic.new_tokens)
            request = session.answer_request(prompt, method, answer, keep_result=True)
            arrivals[request] = arrival
            scheduler.submit(request)
        finished = scheduler.step()
        now = now_ms(engine.device)
        own = sum(request.result.own_bytes for request in [*scheduler.running, *finished])
        trial.peak_kv_bytes = max(trial.peak_kv_bytes, store.device_bytes + own)
        for request in finished:
            trial.served(arrivals.pop(request), request.first_ms, now)
            trial.reused += request.result.usage.reused


def _serve_stock(engine: Engine, traffic: Traffic, trial: _Trial) -> None:
    """Whenever it is free, it takes all that wait, up to as much KV as the engine's pool holds."""
    tokens = len(traffic.requests[0].ids) + traffic.new_tokens - 1
    most, waiting = max(1, engine.store.capacity // tokens), list[tuple[float, Prompt]]()
    trial.start()
    while trial.pending or waiting:
        waiting += trial.arrived(idle=not waiting)
        batch, waiting = waiting[:most], waiting[most:]
        times = stock_generate(engine, [prompt.ids for _, prompt in batch], traffic.new_tokens)
        trial.peak_kv_bytes = max(trial.peak_kv_bytes, len(batch) * tokens * engine.store.token_bytes)
        for arrival, _ in batch:
            trial.served(arrival, times[0], times[-1])
