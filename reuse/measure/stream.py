"""Serve a stream's requests as they arrive, on a store that is never reset."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from chunkreuse import Engine
from chunkreuse.engine.request import Request
from chunkreuse.engine.session import Session
from chunkreuse.measure.arrivals import EngineServer, Times, serve_arrivals
from chunkreuse.measure.examples import compare, naming, query_of, record_of
from chunkreuse.measure.serving import Prefilled
from chunkreuse.measure.setup import Setup
from chunkreuse.measure.timer import ReferenceTimer, once_captured
from chunkreuse.measure.workload import examples
from chunkreuse.prompt import Prompt
from chunkreuse.results.records import Record
from chunkreuse.results.sample import QUEUE_TIMES, TIMES
from chunkreuse.store.config import GIB
from chunkreuse.store.store import COUNTS
from chunkreuse.tasks.base import Example


def stream_records(
    engine: Engine, setup: Setup, concurrency: int, done: Sequence[Record], shared: Callable[[], bool]
) -> Generator[tuple[Record, Record]]:
    """Yield each remaining request's record and texts, in order. Requests in `done` only refill the store.

    With no clock, nothing says which requests overlap, so a stream that is not timed takes one at a time.
    """
    if setup.timed:
        _rehearse(engine, setup, concurrency)
    with engine.store.emptied():
        yield from _Stream(engine, setup, shared).records(done, concurrency if setup.timed else 1)


def _rehearse(engine: Engine, setup: Setup, concurrency: int) -> None:
    """Serve requests before the timing starts, to keep first-call costs off the clock.

    One miss and one hit are enough, except on a GPU. There every new shape may compile a kernel
    or capture a graph, so every request is served: alone, and then in the batches that its arrival gives.
    """
    requests = examples(setup.task, engine.tokenizer, engine.context)
    every_shape = engine.device.type != "cpu"
    with engine.store.emptied():
        session = engine.session()
        for example in requests if every_shape else [next(requests)] * 2:
            with naming(example):
                engine.serve([_answering(engine, setup, session, example)])
                ReferenceTimer(engine, example.request.ids).take_turn()
    if every_shape:
        once_captured(engine, partial(_rehearse_batches, engine, setup, concurrency))


def _rehearse_batches(engine: Engine, setup: Setup, concurrency: int) -> None:
    with engine.store.emptied():
        session = engine.session()
        arrivals = (
            (example.request.time * 1e3, _answering(engine, setup, session, example))
            for example in examples(setup.task, engine.tokenizer, engine.context)
        )
        for _ in serve_arrivals(EngineServer(engine, concurrency, plan_late=True), arrivals):
            pass


def _answering(engine: Engine, setup: Setup, session: Session, example: Example) -> Request:
    return session.request(example.request, setup.method, query_of(engine, setup, example).answer(engine))


@dataclass(frozen=True)
class _Arrived:
    index: int
    example: Example
    stored_bytes: int
    shared_device: bool


class _Stream:
    def __init__(self, engine: Engine, setup: Setup, shared: Callable[[], bool]) -> None:
        self._engine = engine
        self._setup = setup
        self._shared = shared
        self._name = uuid.uuid4().hex  # the engine outlives this job, and so do its named scopes
        self._sessions: dict[str | None, Session] = {None: engine.session()}
        self._arrived: dict[Request, _Arrived] = {}

    def records(self, done: Sequence[Record], concurrency: int) -> Iterator[tuple[Record, Record]]:
        engine = self._engine
        numbered = enumerate(examples(self._setup.task, engine.tokenizer, engine.context))
        free_ms = 0.0  # on the queue's clock, when all the work so far has ended
        for record, (_, example) in zip(done, numbered, strict=False):
            with naming(example):
                self._session(example.request).prefill(example.request, self._setup.method, count_flops=False)
            free_ms = max(free_ms, record["arrival_ms"]) + (record["service_ms"] or 0)
        self._counts = engine.store.stats()
        server = EngineServer(engine, concurrency, plan_late=True)
        early: dict[int, tuple[Record, Record]] = {}
        following = len(done)
        for request, times in serve_arrivals(server, self._arrivals(numbered), free_ms):
            arrived = self._arrived.pop(request)
            with naming(arrived.example):
                early[arrived.index] = self._record(arrived, request, times)
            while following in early:
                yield early.pop(following)
                following += 1

    def _arrivals(self, numbered: Iterator[tuple[int, Example]]) -> Iterator[tuple[float, Request]]:
        """Yield each request with its arrival time in milliseconds.

        A timed request runs to its answer's end, and the FLOPs of the method's hooks are not counted on the
        clock.
        """
        engine = self._engine
        setup = self._setup
        for index, example in numbered:
            prompt = example.request
            with naming(example):
                answer = query_of(engine, setup, example).answer(engine) if setup.timed else None
                request = self._session(prompt).request(
                    prompt, setup.method, answer, count_flops=not setup.timed
                )
            stored_bytes = engine.store.stats()["stored_bytes"]
            self._arrived[request] = _Arrived(index, example, stored_bytes, self._shared())
            yield prompt.time * 1e3, request

    def _session(self, prompt: Prompt) -> Session:
        """Return the prompt's session. A logged request stays in the scope that its `cache_salt` gave it."""
        salt = prompt.settings.get("cache_salt")
        if salt not in self._sessions:
            self._sessions[salt] = self._engine.session(f"{self._name} {salt}")
        return self._sessions[salt]

    def _record(self, arrived: _Arrived, request: Request, times: Times) -> tuple[Record, Record]:
        engine = self._engine
        setup = self._setup
        counts = engine.store.stats()
        counters = {name: counts[name] - self._counts[name] for name in COUNTS}
        self._counts = counts
        fields = dict.fromkeys(TIMES + QUEUE_TIMES) | {"arrival_ms": times.arrival_ms}
        reference = None
        shared_device = None
        if setup.timed:
            fields |= times.as_fields()
            if times.alone:  # or its time to the first token includes the work of others
                timer = ReferenceTimer(engine, request.prompt.ids)
                timer.take_turn()
                (reference,) = timer.quickest
                fields["reference_ttft_ms"] = reference.ms
            shared_device = arrived.shared_device or self._shared()
            if not setup.method.declares_flops:
                engine.exclusive(request.count_again)
        prefilled = Prefilled(
            request.result,
            flops=request.result.flops,
            stored_bytes=arrived.stored_bytes,
            counters=counters,
            times=fields,
            reference=reference,
        )
        (measured,) = compare(engine, setup, [arrived.example], [prefilled], shared_device)
        record, texts = record_of(engine, setup, arrived.example, arrived.index, measured)
        return record | {"store_bytes": _store_bytes(engine)}, texts


def _store_bytes(engine: Engine) -> int:
    """Return the total capacity of the store's tiers that serve hits."""
    config = engine.store.config
    pool = engine.store.capacity * engine.store.token_bytes if config.serve_from == "device" else 0
    return pool + int(GIB * (config.host_gib + (config.disk_gib if config.path else 0)))
