"""Encoding a chunk after a context that is then dropped."""

from __future__ import annotations

from torch import Tensor

from chunkreuse.engine.forward import passes
from chunkreuse.engine.plan import Hit, Plan
from chunkreuse.engine.runtime import Runtime
from chunkreuse.kernels.layout import State
from chunkreuse.prompt import Tokens
from chunkreuse.prompt.text import common_length
from chunkreuse.store.store import Handle

SHARED_CONTEXT = 32  # a shorter context is quicker to encode again than to copy


class ChunkEncoder:
    """The chunks of one prompt share their context, so each encoding lends the next what it has of it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._last: Handle | None = None

    def encode(self, tokens: Tokens, positions: Tokens, context: int) -> tuple[list[Tensor], list[State]]:
        """Give each layer's KV and last state. The first `context` tokens are the context."""
        self._runtime.check_tokens(tokens)
        last = self._last
        plan = Plan(positions=positions)
        take = None
        if last and (shared := _shared(last, tokens[:context], positions)) >= SHARED_CONTEXT:
            plan = Plan([Hit(last.entry, 0, shared)], positions=positions)
            take = {last.entry: last}.__getitem__
        made = passes.encode(self._runtime, tokens, plan, take, cuts=[context])
        kv = made.layers()
        if not self._runtime.architecture.hybrid:
            self._last = Handle.private(tokens, positions, kv)
        elif context in made.states.made:
            self._last = Handle.private(tokens[:context], positions[:context], kv, made.states_at(context))
        return kv, made.states_at(len(tokens))


def _shared(last: Handle, tokens: Tokens, positions: Tokens) -> int:
    return min(common_length(last.entry.tokens, tokens), common_length(last.entry.positions, positions))
