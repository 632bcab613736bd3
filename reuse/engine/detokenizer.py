"""An answer's text in pieces, each given out once no later token can change it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from chunkreuse.engine.generation import Answer
from chunkreuse.errors import InputError

# transformers' clean-up may yet drop this space, as it does before a full stop or `n't`.
_OPEN_SPACE = re.compile(r" (n'?|'?[vr]?)\Z")


class Detokenizer:
    """Turns generated tokens into text, a piece at a time. The pieces add up to the whole answer."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._tokenizer = answer.tokenizer
        self._given: list[str] = []
        # The last piece's tokens are decoded again, since a text's first token may lose its space.
        self._context = self._start = 0
        stray = self._tokenizer.convert_tokens_to_ids("<0xFF>")
        self._stray_byte = None if stray == self._tokenizer.unk_token_id else stray

    def take(self) -> str:
        """Give the text that has become certain since the last piece. At the end that is all the rest."""
        if self._answer.stopped:
            piece = _after("".join(self._given), self._answer.text)
        else:
            tokens = self._answer.tokens[self._context :]
            if self._may_change(tokens, text := self._decode(tokens)):
                return ""
            piece = _after(self._decode(tokens[: self._start - self._context]), text)
        if piece:
            self._given.append(piece)
            self._context = self._start
            self._start = len(self._answer.tokens)
        return piece

    def _may_change(self, tokens: list[int], text: str) -> bool:
        if text.endswith("\ufffd"):
            return True
        # With byte fallback, one invalid byte turns its whole run of byte tokens into U+FFFD.
        if self._stray_byte is not None and not self._decode([*tokens, self._stray_byte]).startswith(text):
            return True
        if not getattr(self._tokenizer, "clean_up_tokenization_spaces", False):
            return False
        return bool(_OPEN_SPACE.search(self._decode(tokens, clean_up_tokenization_spaces=False)))

    def _decode(self, tokens: Sequence[int], **options: bool) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, **options)


def _after(given: str, text: str) -> str:
    if not text.startswith(given):
        raise InputError("this tokenizer's decoding changed text that was already streamed: use generate")
    return text[len(given) :]
