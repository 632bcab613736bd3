"""An answer while it is generated, and the `Generation` that the caller gets back."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from chunkreuse.engine.sampling import Sampling, choose
from chunkreuse.errors import InputError, require_integer
from chunkreuse.prompt.turns import final_answer


@dataclass(frozen=True)
class Usage:
    """How a prompt's tokens were served. `reused + recomputed + new` is the prompt's length."""

    reused: int
    recomputed: int  # stored tokens computed again: a rounded mean over the layers past the check layer
    new: int  # tokens with no usable stored KV
    dropped: int = 0  # of the reused: never shown to the model
    written: int = 0  # added to the store, each copy counted


@dataclass(frozen=True)
class Generation:
    """A finished answer. It holds no KV."""

    tokens: list[int]  # with the end token, if one came
    text: str  # empty without a tokenizer
    stopped: str  # "end", "limit" or "stop"
    usage: Usage


def answer_text(tokenizer: Any, end_tokens: Collection[int], tokens: Sequence[int]) -> str:
    if tokenizer is None:
        return ""
    return tokenizer.decode([token for token in tokens if token not in end_tokens], skip_special_tokens=True)


def final_text(
    tokenizer: Any, end_tokens: Collection[int], tokens: Sequence[int], closing: str
) -> str | None:
    """Give the text that follows the model's reasoning, or None if the reasoning never ended."""
    # The marks may be special tokens, which `answer_text` leaves out.
    marked = tokenizer.decode([token for token in tokens if token not in end_tokens])
    if (final := final_answer(marked, closing)) == marked:
        return answer_text(tokenizer, end_tokens, tokens)
    for special in tokenizer.all_special_tokens:
        final = final and final.replace(special, "")
    return final


class Answer:
    """The tokens generated so far. It ends at an end token, at the limit, or once its text holds a `stop`.

    Given `closing`, from `open_reasoning`, a stop string inside the model's reasoning does not count.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: Collection[int],
        limit: int,
        stop: Sequence[str],
        closing: str | None = None,
        sampling: Sampling | None = None,
    ) -> None:
        require_integer("max_new_tokens", limit, 0)
        self._stop = [stop] if isinstance(stop, str) else stop
        if stop and tokenizer is None:
            raise InputError("stop strings need a tokenizer")
        self.tokenizer = tokenizer
        self.limit = limit
        self.sampling = sampling and sampling.seeded()
        self._end_tokens = end_tokens
        self._closing = closing
        self.tokens: list[int] = []
        self.stopped = "" if limit else "limit"  # empty until it ends

    @property
    def text(self) -> str:
        return answer_text(self.tokenizer, self._end_tokens, self.tokens)

    def _stopped(self) -> bool:
        if self._closing is None:
            text = self.text
        else:
            text = final_text(self.tokenizer, self._end_tokens, self.tokens, self._closing) or ""
        return any(stop in text for stop in self._stop)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._end_tokens:
            self.stopped = "end"
        elif self._stop and self._stopped():
            self.stopped = "stop"
        elif len(self.tokens) == self.limit:
            self.stopped = "limit"


def extend(answers: Sequence[Answer], logits: Tensor) -> None:
    """Give each answer its next token, from its row of `logits`."""
    tokens = choose(logits, [(answer.sampling, len(answer.tokens)) for answer in answers])
    for answer, token in zip(answers, tokens, strict=True):
        answer.add(token)
