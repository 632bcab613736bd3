"""Bring the engine to the first token: of a batch of examples, or of one against the clock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from chunkreuse import Engine, Method
from chunkreuse.engine import session
from chunkreuse.engine.plan import Plan
from chunkreuse.engine.result import Result
from chunkreuse.engine.scheduler import Scheduler, Ticket
from chunkreuse.experiment.summary import TIMES
from chunkreuse.metrics.timing import peak_bytes, time_ms, timed
from chunkreuse.store.store import COUNTS
from chunkreuse.tasks.base import Example


@dataclass(frozen=True)
class Served:
    result: Result
    warmed: int  # tokens that would hit if the store had lost none of the history, in the chain too
    lost: int  # those of them that did not
    stored_bytes: int | None
    counters: dict[str, int] = field(default_factory=dict)
    times: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(TIMES))
    stock: Any = None  # the reference's prefill, where the model as it was loaded ran for the clock
    peak_bytes: int | None = None


class _Replay:
    """An example in a session of its own, with each request's hits held against those that were warmed."""

    def __init__(self, engine: Engine, method: Method, example: Example) -> None:
        self._method, self._example = method, example
        self._session, self._warmed, self._lost = engine.session(), 0, 0
        self._session.reset()

    def warm(self) -> None:
        for companion in self._session.runtime.companions.values():
            companion._session.reset(isolate=False)  # so that its history is this example's
        for prompt in self._example.history:
            self._session.warm(prompt, self._method)

    def follow_chain(self) -> None:
        for prompt in self._example.chain:
            expected = self._session.lossless_plan(prompt, self._method)
            self._count(expected, self._session.prefill(prompt, self._method))

    def stored_bytes(self) -> int | None:
        """Of its own history, in a store that others share. Their branches would add recurrent states."""
        store, seen = self._session.runtime.store, self._session._history.seen
        total = sum(store.entry_bytes(len(entry.tokens)) for key, entry in seen.items() if store.holds(key))
        for companion in self._session.runtime.companions.values():
            held = filter(None, map(companion.store.index.entries.get, companion._session._history.seen))
            total += sum(companion.store.entry_bytes(len(entry.tokens)) for entry in held)
        return None if store.state_bytes else total

    def ticket(self) -> Ticket:
        """It keeps nothing, or a second repeat would be a prefix hit."""
        return self._session.ticket(self._example.request, self._method, keep=False)

    def finish(self, ticket: Ticket, **timing: Any) -> Served:
        self._count(self._session.lossless_plan(ticket.prompt, self._method), ticket.result)
        self._session.keep(ticket)  # for the count of what is written
        return Served(ticket.result, self._warmed, self._lost, **timing)

    def _count(self, expected: Plan, result: Result) -> None:
        wanted, found = (
            {(hit.slot + i, hit.entry.key) for hit in plan.hits for i in range(hit.length)}
            for plan in (expected, result._request.plan)
        )
        self._warmed, self._lost = self._warmed + len(wanted), self._lost + len(wanted - found)


def serve(engine: Engine, method: Method, examples: Sequence[Example]) -> list[Served]:
    """Each request's prefill, after its example's history and no other's."""
    if engine.store.codec is not None:
        # How a prefix is rounded depends on the prompts that were stored before it.
        if len(examples) > 1:
            return [serve(engine, method, [each])[0] for each in examples]
        engine.store.clear()

    def work() -> list[Served]:
        scheduler, replays = Scheduler(engine.runtime), [_Replay(engine, method, each) for each in examples]
        sizes = []
        for replay in replays:
            replay.warm()
            replay.follow_chain()
            sizes.append(replay.stored_bytes())
            # Planned at once, or the next example's history could evict this one's first.
            scheduler.submit([replay.ticket()])
        tickets = list(scheduler.waiting)
        scheduler.drain()
        served = zip(replays, tickets, sizes, strict=True)
        return [replay.finish(ticket, stored_bytes=size) for replay, ticket, size in served]

    return engine.runtime.exclusive(work)


def serve_timed(engine: Engine, method: Method, example: Example, repeats: int, rehearse: bool) -> Served:
    """Method and reference take turns. A rehearsal keeps compilation and first-call costs off the clock."""
    fastest, ids, replay = engine.runtime.stock, example.request.ids, _Replay(engine, method, example)
    if rehearse:
        engine.store.clear()
        serve(engine, method, [example])
        fastest.prefill(ids)
    engine.store.clear()
    warm_ms = time_ms(replay.warm, engine.runtime.devices)
    replay.follow_chain()
    stored_bytes = engine.store.stats()["stored_bytes"]

    def first_token() -> Ticket:
        return session.serve(engine.runtime, [replay.ticket()])[0]

    ours, theirs = [], []
    for repeat in range(repeats):
        ticket = stock = None  # free their KV first
        ticket, ms = timed(first_token, engine.runtime.devices)
        ours.append(ms)
        stock, ms = timed_reference(engine, example)
        theirs.append(ms)
        if repeat == 0:
            counters = {name: engine.store.counts[name] for name in COUNTS}

    # With a disk tier the warm-up may only have found what an earlier run wrote.
    cold_ms = warm_ms if engine.store.config.path is None else None
    times = {"ttft_ms": median(ours), "reference_ttft_ms": median(theirs), "warm_ms": cold_ms}
    assert ticket is not None
    # A run of its own, since following allocations slows a CPU.
    peak = peak_bytes(first_token, engine.runtime.devices)
    return replay.finish(
        ticket, stored_bytes=stored_bytes, counters=counters, times=times, stock=stock, peak_bytes=peak
    )


def timed_reference(engine: Engine, example: Example) -> tuple[Any, float]:
    """The stock prefill, if the reference's answer may go on from it, and its time."""
    fastest, ids = engine.runtime.stock, example.request.ids
    stock, ms = timed(lambda: fastest.prefill(ids), engine.runtime.devices)
    # Any other attention is ours, and the answer that we are judged by must not depend on it.
    return stock if fastest.is_as_loaded(len(ids)) else None, ms
