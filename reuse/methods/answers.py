"""A session's answers, for methods that match spans: an answer hits where all before it is unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from chunkreuse.engine.cache.cache import Cache
from chunkreuse.engine.hooks.request import Request
from chunkreuse.engine.method import Method
from chunkreuse.engine.plan import Hit
from chunkreuse.prompt import Prompt, Tokens
from chunkreuse.prompt.text import common_length


class Turn(NamedTuple):
    prompt: Tokens
    key: str  # of the answer's entry
    exact: bool


def keep(method: Method, request: Request, cache: Cache) -> None:
    start = len(request.tokens)
    entry = cache.store_rows(request, range(start, start + len(request.answer)))
    turns = [turn for turn in cache.memory.get((Turn, method), []) if cache.entry(turn.key)]
    cache.memory[Turn, method] = [Turn(request.tokens, entry.key, request.exact), *turns]


def added_to(hits: Sequence[Hit], method: Method, prompt: Prompt, cache: Cache) -> list[Hit]:
    """`hits`, and the answers that fill gaps between them."""
    hits = list(hits)
    for turn in cache.memory.get((Turn, method), []):
        start = len(turn.prompt)
        if len(prompt.ids) > start and prompt.ids[:start] == turn.prompt and (entry := cache.entry(turn.key)):
            end = start + common_length(entry.tokens, prompt.ids[start:])
            end = min([end, *(hit.slot for hit in hits if hit.slot + hit.length > start)])
            if end > start:
                hits.append(Hit(entry, start, end - start, exact=turn.exact))
    return sorted(hits, key=lambda hit: hit.slot)
