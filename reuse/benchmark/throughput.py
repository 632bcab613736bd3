"""Requests that arrive at random over a shared corpus: how long they wait, and how many are served."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from chunkreuse import Chunk, Engine, InputError, Method, Prompt, Text
from chunkreuse.benchmark.cases import Shape, random_spans
from chunkreuse.benchmark.rounds import Row
from chunkreuse.benchmark.speed import stock_generate, unstoppable_answer
from chunkreuse.clock import Devices
from chunkreuse.engine.request import Request
from chunkreuse.measure.arrivals import EngineServer, Progress, Times, serve_arrivals
from chunkreuse.measure.timer import once_captured
from chunkreuse.results.metrics import metric
from chunkreuse.results.sample import Sample

STOCK = "stock generate"
SEARCH_STEPS = 7
QUEUE_METRICS = ("throughput", "latency_p50_ms", "latency_p99_ms")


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
        draws = random.Random(0)
        questions = random_spans(engine, [shape.question_tokens] * count, seed=2)
        requests = [Prompt([*draws.sample(chunks, shape.chunks), Text(ids)]) for ids in questions]
        history = [Prompt(chunks[first : first + shape.chunks]) for first in range(0, corpus, shape.chunks)]
        # A Poisson process, given its count: so the sample has exactly the rate that it is labelled with.
        arrivals = np.sort([0.0, *(draws.uniform(0, count) for _ in range(count - 1))])
        return cls(history, requests, arrivals, new_tokens)


class _Ours(EngineServer):
    """Notes the most KV that is held at once."""

    peak_kv_bytes = 0

    def step(self, new: Sequence[Request]) -> Progress[Request]:
        progress = super().step(new)
        own = sum(request.result.own_bytes for request in [*self.scheduler.running, *progress.finished])
        self.peak_kv_bytes = max(self.peak_kv_bytes, self.engine.store.device_bytes + own)
        return progress


class _Stock:
    """Whenever it is free, stock `generate` takes all that wait, up to as much KV as our pool holds."""

    def __init__(self, engine: Engine, traffic: Traffic) -> None:
        self._engine = engine
        self._traffic = traffic
        self._tokens = len(traffic.requests[0].ids) + traffic.new_tokens - 1
        self.devices: Devices = engine.devices
        self.capacity: float = max(1, engine.store.capacity // self._tokens)
        self.peak_kv_bytes = 0

    def step(self, new: Sequence[int]) -> Progress[int]:
        prompts = [self._traffic.requests[index].ids for index in new]
        first_ms, *_ = stock_generate(self._engine, prompts, self._traffic.new_tokens)
        self.peak_kv_bytes = max(self.peak_kv_bytes, len(new) * self._tokens * self._engine.store.token_bytes)
        return Progress(dict.fromkeys(new, first_ms), new)


class _Trial(NamedTuple):
    times: list[Times]
    reused: int
    peak_kv_bytes: int


def measure(engine: Engine, traffic: Traffic, name: str, method: Method | None, rate: float) -> Row:
    """Serve the traffic at one rate. With no method, the server is stock `generate`."""
    arrivals_ms = (traffic.arrivals * 1e3 / rate).tolist()
    engine.store.clear()
    if on_gpu := engine.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(engine.device)
        held = torch.cuda.memory_allocated(engine.device)
    if method is None:
        trial = _serve_stock(engine, traffic, arrivals_ms)
    else:
        serve = partial(_serve, engine, traffic, arrivals_ms, method)
        trial = once_captured(engine, partial(engine.exclusive, serve))
    sample = Sample([times.as_fields() | {"hardware": None} for times in trial.times])
    queue = {key: found.mean for key in QUEUE_METRICS if (found := metric(key).of(sample))}
    decoding_ms = fmean(times.end_ms - times.first_token_ms for times in trial.times)
    return {
        "server": name,
        "rate": rate,
        **queue,
        "token_ms": decoding_ms / (traffic.new_tokens - 1),
        "reused_share": trial.reused / sum(len(request.ids) for request in traffic.requests),
        "peak_kv_bytes": trial.peak_kv_bytes,
        # Beyond the weights and the pool.
        "peak_bytes": torch.cuda.max_memory_allocated(engine.device) - held if on_gpu else None,
        "latency_ms": sample.columns("latency_ms")[0],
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
    return measure(engine, one, "", method, 1)["throughput"]


def sustained_rate(
    engine: Engine, traffic: Traffic, method: Method, deadline_ms: float, guess: float
) -> float:
    """The highest rate found whose p99 time to first token is within the deadline; 0 if none is."""
    low = 0.0
    high = np.inf
    rate = guess
    for _ in range(SEARCH_STEPS):
        met = measure(engine, traffic, "", method, rate)["latency_p99_ms"] <= deadline_ms
        low, high = (rate, high) if met else (low, rate)
        rate = 2 * low if high == np.inf else (low + high) / 2
    return low


def _serve(engine: Engine, traffic: Traffic, arrivals_ms: list[float], method: Method) -> _Trial:
    engine.store.clear()
    session = engine.session()
    session.reset()
    for prompt in traffic.history:
        session.warm(prompt, method)
    answer = partial(unstoppable_answer, traffic.new_tokens)
    requests = (session.request(prompt, method, answer()) for prompt in traffic.requests)
    server = _Ours(engine)
    times = []
    reused = 0
    for request, each in serve_arrivals(server, zip(arrivals_ms, requests, strict=True)):
        times.append(each)
        reused += request.result.usage.reused
    return _Trial(times, reused, server.peak_kv_bytes)


def _serve_stock(engine: Engine, traffic: Traffic, arrivals_ms: list[float]) -> _Trial:
    server = _Stock(engine, traffic)
    served = serve_arrivals(server, ((arrival, index) for index, arrival in enumerate(arrivals_ms)))
    return _Trial([times for _, times in served], 0, server.peak_kv_bytes)
