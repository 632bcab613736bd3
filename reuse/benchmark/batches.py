"""Many requests over the same chunks: in one batch, and one at a time."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial

from chunkreuse import Engine, Prompt, Text
from chunkreuse.benchmark.cases import Case, random_spans
from chunkreuse.benchmark.full_prefill import FullPrefills
from chunkreuse.benchmark.speed import decode_together, require_hits
from chunkreuse.metrics.timing import Row, quantiles, speedup, time_ms


def shuffled(engine: Engine, request: Prompt, count: int) -> list[Prompt]:
    """The request's chunks in another order for each, with a question of its own."""
    *chunks, question = request.spans
    order, questions = random.Random(0), random_spans(engine, [len(question.ids)] * count, seed=2)
    return [Prompt([*order.sample(chunks, len(chunks)), Text(ids)]) for ids in questions]


def batch_row(engine: Engine, request: Prompt, case: Case, count: int, new_tokens: int, repeats: int) -> Row:
    """Times are for one request, or one token. One at a time, a single request stands for all."""
    prompts = shuffled(engine, request, count)
    case.prepare(engine)
    results = engine.prefill_batch(prompts, case.method, keep=False)
    for result in results:
        require_hits(case, result)

    def each(work: Callable[[], object], units: int) -> Callable[[], float]:
        return lambda: time_ms(work, engine.device) / units

    timers: list[Callable[[], float]] = [
        each(partial(engine.prefill_batch, prompts, case.method, keep=False), count),
        each(partial(engine.prefill, prompts[0], case.method, keep=False), 1),
        each(partial(decode_together, engine, results, new_tokens), count * (new_tokens - 1)),
        each(partial(decode_together, engine, results[:1], new_tokens), new_tokens - 1),
    ]
    full = FullPrefills(engine, request)
    batched, alone, token, token_alone = full.time_beside(timers, repeats)
    return {
        "case": case.name,
        "ratio": case.ratio,
        "tokens": len(request.ids),
        "requests": count,
        **full.compare_with_limit(batched, results[0]),
        "over_alone": speedup(batched, alone),
        "tokens_per_s": quantiles([1e3 / ms for ms in token]),
        "decode_over_alone": speedup(token, token_alone),
    }
