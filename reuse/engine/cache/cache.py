"""The store as a method sees it: in tokens and contexts, rather than keys and pages."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chunkreuse.engine.cache.encoder import ChunkEncoder
from chunkreuse.engine.cache.lookup import Lookup
from chunkreuse.engine.cache.prefix_cache import PrefixCache
from chunkreuse.engine.hooks.request import Request, kv_of
from chunkreuse.engine.kv.request_kv import RequestKV
from chunkreuse.engine.own_work import engine_work
from chunkreuse.engine.plan import Hit
from chunkreuse.engine.runtime import Runtime
from chunkreuse.engine.trained import Trained
from chunkreuse.errors import InputError
from chunkreuse.model.behaviour import fixed_tokens, signature
from chunkreuse.prompt import Prompt, Tokens, encode_text
from chunkreuse.store.entry import Entry
from chunkreuse.store.keys import content_key


@dataclass(frozen=True)
class Encoding:
    """All that some KV depends on, but the model: `tokens`, encoded `after` a context that is dropped."""

    tokens: Tokens
    after: Tokens = ()
    positions: Tokens | None = None  # of the context and then the tokens; from 0 by default
    writer: str = ""  # names whatever made the KV, if the plain model did not


class Cache:
    """What `warm`, `plan`, `keep` and `keep_answer` are given.

    `entry`, `find` and `find_prefix` change nothing. Whatever any call gives stays readable until the
    request ends.
    """

    def __init__(self, runtime: Runtime, prompt: Prompt, lookup: Lookup) -> None:
        self.tokenizer: Any = runtime.tokenizer
        self.bos: Tokens = runtime.bos  # the beginning-of-sequence token, or nothing if the model has none
        self.model_context: int = runtime.architecture.context  # the most positions that the model accepts
        self.trained: Trained = runtime.trained  # the loaded weights, which `Trainable.learned` reads
        self.quantised: bool = runtime.store.codec is not None  # whether the store has a codec
        # A method keeps its notes on a session here, with itself as the key.
        self.memory: dict[Any, Any] = lookup.history.memories.setdefault(runtime.name, {})
        # The same for notes that all sessions of a scope share, such as the keys of KV kept in place.
        self.scope: dict[Any, Any] = lookup.history.scope.memories.setdefault(runtime.name, {})
        self.hybrid: bool = runtime.architecture.hybrid  # whether the model has recurrent layers
        self.offered: Mapping[Tokens, Entry] = {}  # KV that `Served` has found for some chunks
        self._leading: Tokens | None = None
        self._runtime = runtime
        self._lookup = lookup
        self._prefixes = PrefixCache(runtime, prompt, lookup)
        self._encoder = ChunkEncoder(runtime)

    @property
    def evicted(self) -> bool:
        """Whether this request has asked for something that the store once held."""
        return self._lookup.evicted

    @property
    def crowded(self) -> bool:
        """Whether the pool is nearly full."""
        index = self._runtime.store.index
        return index.free < index.capacity // 8

    @property
    def background(self) -> Tokens:
        """Made-up passages on unrelated subjects, to encode chunks after."""
        return self._runtime.background

    @property
    def opening(self) -> Tokens | None:
        """What the chat template puts before a user's first words, if there is a template."""
        return self._runtime.opening

    def context(self, encode_after: str, prompt: Prompt) -> Tokens:
        """Give the tokens that an `encode_after` option stands for."""
        leading = prompt.leading if self._leading is None else self._leading
        if encode_after == "background":
            return (leading or self.bos) + self.background
        if encode_after == "passages":
            return (leading or self.bos) + self._runtime.passages
        named = {"nothing": (), "bos": self.bos, "prefix": leading}
        return named[encode_after] if encode_after in named else encode_text(self.tokenizer, encode_after)

    def offer(self, entries: Mapping[Tokens, Entry], leading: Tokens) -> None:
        """Set `offered`, and the leading text that `context` uses however long the exact prefix is."""
        self.offered = entries
        self._leading = leading

    def companion(self, name: str | None) -> Any:
        """Give an `Engine` for a second model, loaded once. None names the served model."""
        return self._runtime.companion(name)

    def entry(self, key: str) -> Entry | None:
        """Find an entry by the key that it was stored under."""
        found = self._lookup.find(key)
        self._lookup.counts["hits" if found else "misses"] += 1
        return found[0] if found else None

    def find(self, encoding: Encoding) -> Entry | None:
        """Find the entry for an encoding."""
        return self.entry(self._key(encoding))

    def find_prefix(self, tokens: Tokens) -> list[Hit]:
        """Find the longest stored prefix of `tokens`, to the token."""
        return self._prefixes.find(tokens)

    def store(self, encoding: Encoding, write: Callable[[], Sequence[Tensor]] | None = None) -> Entry:
        """Give the entry for an encoding, which is computed unless some tier has it.

        For an encoding with a `writer`, `write` gives each layer's KV, with keys at positions from 0.
        """
        if bool(encoding.writer) != bool(write):
            raise InputError("an Encoding has a writer if, and only if, its KV comes from `write`")
        key = self._key(encoding)
        entry = self._lookup.lease.get(key)
        had = self._lookup.recall(key) if self._lookup.history.isolate else entry
        if entry is None:
            entry = self._put_written(key, encoding, write) if write else self._put_encoded(key, encoding)
        self._lookup.note_stored(entry, 0 if had else len(entry.tokens))
        return entry

    def store_prefix(self, tokens: Tokens, source: Request | None = None) -> list[Hit]:
        """Store exact KV: that of `source`, which must be exact for these tokens, or else computed."""
        return self._prefixes.store(tokens, kv_of(source) if source else None)

    def store_rows(self, request: Request, slots: Sequence[int]) -> Entry:
        """Store KV as it stands in a request. Only its key finds it again, as no content names it."""
        kv = kv_of(request)
        rows = np.array(list(slots), np.int64)
        return self._put_unnamed(kv, rows, _positions(kv)[rows], lambda layer: kv.rows(layer, rows))

    def store_whole(self, request: Request) -> Entry:
        """Store all of a served request as one entry, and unpin the entries that it was made from.

        Rows that it reused are copied as they were first stored, so that no key is rotated twice.
        """
        kv = kv_of(request)
        positions = _positions(kv)
        rows = np.arange(len(positions))
        fresh = np.concatenate([kv.survivors.host, rows[kv.length :]])
        reused = np.setdiff1d(rows, fresh)
        positions[reused] = kv.placement.stored_at[reused]
        self._lookup.lease.unpin()
        return self._put_unnamed(kv, rows, positions, lambda layer: kv.as_stored(layer, fresh, len(rows)))

    def writer(self, name: str, code: Hashable, write: Callable[[Tokens], Tensor], about: str) -> str:
        """Give the `Encoding.writer` for KV that `write` makes. It changes if `write` gives other KV.

        `write` is tried on a short fixed input, once for each `code`. `about` must stay equal too.
        """
        runtime = self._runtime
        key = runtime.name, name, code
        if key not in runtime.trained.writers:
            with engine_work(), torch.random.fork_rng([]):
                found = signature(runtime.model, partial(write, fixed_tokens(runtime.model)), about)
            runtime.trained.writers[key] = name + runtime.store.variants.suffix(runtime.name + name, found)
        return runtime.trained.writers[key]

    def note_eviction(self) -> None:
        """Set `evicted`, for a method that finds other tokens under a key than it once stored there."""
        self._lookup.evicted = True

    def bill(self, tokens: int) -> None:
        """Count at least so many tokens as written, for a method that imitates a cache which writes more."""
        self._lookup.bill.least = tokens

    def _key(self, encoding: Encoding) -> str:
        model = self._runtime.name + self._lookup.history.scope.salt + encoding.writer
        return content_key(model, encoding.after, encoding.tokens, encoding.positions or ())

    def _put_written(self, key: str, encoding: Encoding, write: Callable[[], Sequence[Tensor]]) -> Entry:
        self._runtime.check_tokens(encoding.tokens)
        kv = write()
        layouts = self._runtime.layouts
        entry = Entry(key, encoding.tokens, tuple(range(len(encoding.tokens))))
        return self._lookup.lease.put(entry, lambda layer: kv[layer].to(layouts[layer].dtype))

    def _put_encoded(self, key: str, encoding: Encoding) -> Entry:
        start = len(encoding.after)
        tokens = encoding.after + encoding.tokens
        positions = encoding.positions or tuple(range(len(tokens)))
        kv, states = self._encoder.encode(tokens, positions, start)
        entry = Entry(key, encoding.tokens, positions[start:])
        return self._lookup.lease.put(entry, lambda layer: kv[layer][:, start:], states=states)

    def _put_unnamed(
        self, kv: RequestKV, rows: np.ndarray, positions: np.ndarray, read: Callable[[int], Tensor]
    ) -> Entry:
        if self.quantised and not np.isin(rows[rows < kv.length], kv.survivors.host).all():
            warnings.warn("reused KV is stored again, and so is quantised twice", stacklevel=1)
        tokens = (*kv.placement.tokens, *kv.answer)
        unnamed = Entry(uuid.uuid4().hex, tuple(tokens[slot] for slot in rows), tuple(positions.tolist()))
        states = kv.states_at(int(rows.max(initial=0)) + 1)
        entry = self._lookup.lease.put(unnamed, read, lasting=False, states=states)
        self._lookup.note_stored(entry, len(rows))
        return entry


def _positions(kv: RequestKV) -> np.ndarray:
    """Give the position of each slot of the prompt and of the answer."""
    return np.concatenate([kv.placement.positions, kv.placement.answer_positions(0, len(kv.answer))])
