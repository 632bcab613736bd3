"""The pieces of a prompt, which differ in how they may be reused."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from chunkreuse.errors import InputError
from chunkreuse.prompt.text import Tokens


@dataclass(frozen=True)
class Span:
    """A piece of a prompt, as a string or token ids. Control tokens, BOS too, can only be given as ids."""

    content: str | Sequence[int]
    _: KW_ONLY
    label: str = ""  # names the span in an explanation, as in "message 3 (user)"
    tier: str = "messages"  # a hosted cache's tier: tools, system or messages
    breakpoint: bool = False  # a hosted cache may resume after this span

    def __post_init__(self) -> None:
        if isinstance(self.content, str):
            return
        try:
            object.__setattr__(self, "content", tuple(map(operator.index, self.content)))
        except TypeError as error:
            raise InputError(f"a span holds a string or a list of token ids: {error}") from None

    @property
    def ids(self) -> Tokens:
        if not isinstance(self.content, tuple):
            raise InputError("this span is not tokenised yet: call Prompt.tokenize first")
        return self.content


class Text(Span):
    """A piece of a prompt that is not a chunk, such as a system prompt or a question.

    Give it a string or a list of token ids. A chunk method reuses the text before the first chunk as an
    exact prefix, and computes any other text.
    """


class Chunk(Span):
    """A piece of a prompt whose stored KV may be reused at any place. Give it a string or token ids."""
