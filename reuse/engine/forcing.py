"""Teacher forcing: the logits along an answer that is given."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from chunkreuse.engine.forward import passes
from chunkreuse.engine.hooks.request import kv_of
from chunkreuse.engine.result import Result, step_after
from chunkreuse.engine.runtime import Runtime


def force(runtime: Runtime, answers: Sequence[tuple[Result, Sequence[int]]]) -> list[Tensor]:
    """Give `[len(tokens), vocab]` for each result and its tokens, where row i predicts `tokens[i]`."""

    def work() -> list[Tensor]:
        steps = []
        for result, tokens in answers:
            kv = kv_of(result.request)
            kv.check_model()
            kv.check_answer(len(tokens))
            if len(tokens) > 1:
                runtime.check_tokens(tuple(tokens))
                steps.append(step_after(result, list(tokens[:-1]), 0))
        later = passes.run_within_budget(steps)
        forced = []
        for result, tokens in answers:
            first = result.logits[None][: len(tokens)]
            forced.append(torch.cat([first, next(later)]) if len(tokens) > 1 else first)
        return forced

    return runtime.exclusive(work)
