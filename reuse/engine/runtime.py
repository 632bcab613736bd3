"""What every request of one engine shares."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from chunkreuse.clock import now_ms
from chunkreuse.engine.answer import Answer
from chunkreuse.engine.background import BACKGROUND
from chunkreuse.engine.sampling import Sampling
from chunkreuse.errors import InputError
from chunkreuse.kernels import Kernels
from chunkreuse.model import identity
from chunkreuse.model.adapters import Adapters
from chunkreuse.model.architecture import Architecture
from chunkreuse.model.frozen import Frozen
from chunkreuse.model.placement import devices, input_device
from chunkreuse.model.stack import Stack
from chunkreuse.model.stock import Fastest
from chunkreuse.model.unchanged import Unchanged
from chunkreuse.prompt import Tokens, encode_text
from chunkreuse.prompt.chat import frame
from chunkreuse.store.store import Store

if TYPE_CHECKING:
    from chunkreuse.engine.graphs import Graphs

PHASES = ("look-up", "load", "rotate", "select", "forward")
CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET = 1024, 8192
T = TypeVar("T")


class Runtime:
    """No request's state lives here."""

    def __init__(
        self, model: Any, tokenizer: Any, stack: Stack, architecture: Architecture, triton: bool, store: Store
    ) -> None:
        self.tokenizer, self.stack, self.architecture, self.store = tokenizer, stack, architecture, store
        self.triton, self.kernels, self.device = triton, Kernels.load(triton), input_device(model)
        self.devices = devices(model)  # all that a clock must wait for
        self.layouts = [layer.layout for layer in architecture.layers]
        self._kinds = Counter(self.layouts)
        self.row_bytes = sum(layout.empty(2, 1).nbytes for layout in self.layouts)  # of a request's own KV
        self.graphs: Graphs | None = None
        self.engine_for: Callable[[Runtime, str | None], Any]  # set by the engine, which this cannot import
        self.companions: dict[str | None, Any] = {}
        self.learned: dict[object, Any] = {}  # trained methods' parameters
        self.exports = False  # whether `to_transformers` has been checked on this model
        self.token_budget = CPU_TOKEN_BUDGET if self.device.type == "cpu" else GPU_TOKEN_BUDGET
        self.stock = Fastest(model, architecture, triton)
        self.model, self.unchanged, self._adapters = model, Unchanged(model), Adapters(model)
        self._adapted = self._adapters.state()
        config = model.config.get_text_config()
        self.bos = _listed(getattr(config, "bos_token_id", None))
        self.end_tokens = frozenset(
            token
            for source in (config, getattr(model, "generation_config", None), tokenizer)
            for token in _listed(getattr(source, "eos_token_id", None))
        )
        # Memory tiers belong to this engine alone, so only a disk store needs the slow hash.
        self._base = (self._weights if store.disk else "memory") + (store.config.codec or "")

    @property
    def name(self) -> str:
        """Of the model as the current call found it, in store keys."""
        return self._base + self._adapted

    @property
    def fingerprint(self) -> str:
        state = self._adapters.state()
        return hashlib.sha256(f"{self._weights} {state}".encode()).hexdigest() if state else self._weights

    @cached_property
    def _weights(self) -> str:
        self.unchanged.check()
        return identity.fingerprint(self.model)

    @cached_property
    def frozen(self) -> Frozen:
        return Frozen(self.model, self.architecture)

    @cached_property
    def background(self) -> Tokens:
        if self.tokenizer is None:
            return ()
        return encode_text(self.tokenizer, BACKGROUND)[: self.architecture.context // 8]

    @cached_property
    def opening(self) -> Tokens | None:
        """What the chat template puts before a user's first words, with its default system prompt."""
        return frame(self.tokenizer, "")[0] if getattr(self.tokenizer, "chat_template", None) else None

    def exclusive(self, work: Callable[[], T]) -> T:
        """Every call that runs the model or reads the store goes through here."""
        with self.store.lock:
            self.unchanged.check()
            self.stack.hooks.refresh()
            if (state := self._adapters.state()) != self._adapted:
                self._adapted = "changing"  # so that an interrupt here leaves no state half followed
                self.stack.follow_adapters()
                self.stock.follow_adapters()
                if self.graphs:
                    self.graphs.forget()
                self._adapted = state
            return self.store.exclusive(work)

    def companion(self, name: str | None) -> Any:
        """An `Engine` for a second model that a method runs, loaded once. None names the served model."""
        if name not in self.companions:
            with torch.inference_mode(False):  # or a change to its weights could not be seen
                self.companions[name] = engine = self.engine_for(self, name)
            self.store.companions.append(engine.store)
        return self.companions[name]

    def answer(
        self, limit: int, stop: Sequence[str], closing: str | None = None, sampling: Sampling | None = None
    ) -> Answer:
        return Answer(self.tokenizer, self.end_tokens, limit, stop, closing, sampling)

    def allocate(self, rows: int) -> list[Tensor]:
        """Unset KV for every layer, with one allocation for each kind."""
        blocks = {layout: iter(layout.empty(count, 2, rows)) for layout, count in self._kinds.items()}
        return [next(blocks[layout]) for layout in self.layouts]

    def check_tokens(self, tokens: Tokens) -> None:
        vocab = self.architecture.vocab
        if not tokens:
            raise InputError("the prompt has no tokens")
        if min(tokens) < 0 or max(tokens) >= vocab:
            stray = next(token for token in tokens if not 0 <= token < vocab)
            raise InputError(f"token id {stray} is outside the model's vocabulary of {vocab}")

    def check_context(self, needed: int, what: str = "the prompt") -> None:
        if needed > (context := self.architecture.context):
            raise InputError(f"{what} needs {needed} positions, past the model's context of {context}")


class Clock:
    """Milliseconds by phase. An inner phase's time is not counted in the outer one."""

    def __init__(self, runtime: Runtime, on: bool = False) -> None:
        self.ms = dict.fromkeys(PHASES if on else (), 0.0)
        self._runtime, self._on = runtime, on
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._tick()
        # A probe's forward pass is a cost of selection.
        inherited = phase == "forward" and "select" in self._open
        self._open.append("select" if inherited else phase)
        try:
            yield
        finally:
            self._tick()
            self._open.pop()

    def _tick(self) -> None:
        if self._on:
            now = now_ms(self._runtime.devices)
            if self._open:
                self.ms[self._open[-1]] += now - self._since
            self._since = now


def _listed(ids: int | Sequence[int] | None) -> tuple[int, ...]:
    return () if ids is None else (ids,) if isinstance(ids, int) else tuple(ids)
