"""The KL that a job would record, from the serving engine: one scale for every method, whatever its loss."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from chunkreuse import Engine, Method, Prompt
from chunkreuse.metrics.divergence import divergence
from chunkreuse.training.settings import TrainingRun


class Validation:
    def __init__(self, run: TrainingRun, engine: Engine, prompts: Sequence[Prompt]) -> None:
        self._run, self._engine, self._prompts = run, engine, prompts
        self._references: dict[Prompt, tuple[list[int], Tensor]] = {}

    def __call__(self, weights: bytes) -> list[float]:
        """For each prompt, given a weights file's content."""
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "weights.safetensors")).write_bytes(weights)
            method = replace(self._run.method, weights=str(path))
            found = [self._kl(prompt, method) for prompt in self._prompts]
        self._engine.runtime.trained.parameters.clear()
        self._engine.store.clear()
        return found

    def _kl(self, prompt: Prompt, method: Method) -> float:
        engine, task = self._engine, self._run.plan.task
        if prompt not in self._references:
            full = engine.prefill(prompt, Method(), keep=False)
            answer = engine.decode(full, task.max_new_tokens, task.stop).tokens
            self._references[prompt] = answer, engine.force(full, answer).cpu()
        answer, reference = self._references[prompt]
        engine.reset()
        engine.warm(prompt, method)
        return divergence(reference, engine.force(engine.prefill(prompt, method, keep=False), answer).cpu())[
            "kl"
        ]
