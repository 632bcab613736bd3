"""Serve a stream's requests one at a time, on a store that is never reset.

Each is served against the real clock. The queue is then followed on the stream's own, so that neither the
reference's work nor a pause between launches makes a request wait.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence

from chunkreuse import Engine
from chunkreuse.clock import now_ms
from chunkreuse.engine import scheduler
from chunkreuse.engine.reference_prefill import ReferencePrefill
from chunkreuse.errors import InputError
from chunkreuse.experiment.measure import compare, query_of, record_of
from chunkreuse.experiment.plan import JobPlan
from chunkreuse.experiment.records import Record
from chunkreuse.experiment.serving import Served
from chunkreuse.experiment.summary import QUEUE_TIMES, TIMES
from chunkreuse.experiment.workload import examples
from chunkreuse.store.config import GIB
from chunkreuse.store.store import COUNTS
from chunkreuse.tasks.base import Example


def stream_records(
    engine: Engine, plan: JobPlan, done: Sequence[Record], shared: Callable[[], bool]
) -> Generator[tuple[Record, Record]]:
    """Each later request's record and texts. Those that are `done` are served again, to fill the store."""
    server, free_ms, finished = _Server(engine, plan), 0.0, {record["index"]: record for record in done}
    if plan.timed:
        server.rehearse()
    with engine.store.emptied():
        server.begin()
        for index, example in enumerate(server.requests()):
            try:
                if (record := finished.get(index)) is not None:
                    server.serve(example, timed=False)
                else:
                    busy, served = shared(), server.serve(example, plan.timed)
                    (measured,) = compare(
                        engine, plan, [example], [served], (busy or shared()) if plan.timed else None
                    )
                    record, texts = record_of(engine, plan, example, index, measured)
                    record |= _queued(example, served, free_ms) | {"store_bytes": server.store_bytes}
                    yield record, texts
            except InputError as error:
                raise InputError(f"example {example.id}: {error}") from error
            free_ms = record["arrival_ms"] + (record["wait_ms"] or 0) + (record["service_ms"] or 0)


def _queued(example: Example, served: Served, free_ms: float) -> Record:
    """First come, first served."""
    arrival, ttft = example.request.time * 1e3, served.times["ttft_ms"]
    if ttft is None:
        return {"arrival_ms": arrival} | dict.fromkeys(QUEUE_TIMES)
    wait = max(free_ms - arrival, 0.0)
    return {"arrival_ms": arrival, "wait_ms": wait, "latency_ms": wait + ttft}


class _Server:
    def __init__(self, engine: Engine, plan: JobPlan) -> None:
        self._engine, self._plan, config = engine, plan, plan.store
        pool = engine.store.capacity * engine.store.token_bytes if config.serve_from == "device" else 0
        self.store_bytes = pool + int(GIB * (config.host_gib + (config.disk_gib if config.path else 0)))

    def requests(self) -> Iterator[Example]:
        return examples(self._plan.task, self._engine.tokenizer, self._engine.context)

    def begin(self) -> None:
        self._session = self._engine.session()

    def rehearse(self) -> None:
        """A miss and a hit. On a GPU every new shape may compile a kernel, so there it is all of them."""
        with self._engine.store.emptied():
            self.begin()
            for example in (
                self.requests() if self._engine.device.type != "cpu" else [next(self.requests())] * 2
            ):
                self.serve(example, timed=True)

    def serve(self, example: Example, timed: bool) -> Served:
        """Serve a request, with what the method stores on the way. A timed one runs to its answer's end."""
        engine = self._engine
        devices = engine.runtime.devices
        before = engine.store.stats()
        query = query_of(engine, self._plan, example)
        started = now_ms(devices)
        request = self._session.prefill_request(example.request, self._plan.method)
        if timed:
            request.answer = query.answer(engine)
        scheduler.serve(engine.runtime, [request])
        service_ms = now_ms(devices) - started
        after = engine.store.stats()
        times: dict[str, float | None] = dict.fromkeys(TIMES)
        reference = None
        if timed:
            reference = ReferencePrefill(engine.runtime).time(example.request.ids)
            times["ttft_ms"] = request.first_ms - started
            times["reference_ttft_ms"] = reference.ms
            times["service_ms"] = service_ms
        counters = {name: after[name] - before[name] for name in COUNTS}
        return Served(request.result, 0, 0, before["stored_bytes"], counters, times, reference)
