"""Match and place: which stored KV a request uses, and where each of its tokens sits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from chunkreuse.prompt import Tokens
from chunkreuse.store.index import Entry


@dataclass(frozen=True)
class Hit:
    """`length` tokens of an entry, from `offset`, fill the request from `slot`."""

    entry: Entry
    slot: int
    length: int
    _: KW_ONLY
    offset: int = 0
    rotate: bool = True  # the keys, from their stored positions to the request's
    exact: bool = False  # full recomputation gives this KV too, so it needs no repair


@dataclass(frozen=True)
class Plan:
    hits: Sequence[Hit] = ()  # in slot order
    _: KW_ONLY
    positions: Sequence[int] | None = None  # one for each slot; consecutive by default
    # A method that shows the model other tokens than the prompt's gives them, each with its slot
    # in the prompt, or -1.
    tokens: Tokens | None = None
    origin: Sequence[int] | None = None
    written: int = 0  # tokens that `keep` will add to the store; at 0, `ChunkMethod` keeps nothing
    cause: str = ""  # why reuse stops short, where the prompts alone do not show it
