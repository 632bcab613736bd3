"""Scoring stored tokens for recomputation from the prompt's text alone, with no pass of the model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chunkreuse.methods.driftblend.layout import Stretches
from chunkreuse.prompt import Tokens

# The weight of each sign, or feature, in a token's log score.
# The weights were fitted once, on SmolLM2-135M's tuning examples.
WEIGHTS = {
    "depth in its stretch": -0.7,
    "first of its stretch": 0.25,
    "in the first chunk": 0.25,
    "text before its stretch": 0.6,
    "distance from the question": -0.6,
    "word of an earlier chunk": 0.35,
    "pair of an earlier chunk": 0.15,
    "triple of an earlier chunk": 0.2,
    "word of its own chunk": -0.3,
    "pair of the question": 1.55,
    "after words of the question": 0.6,
    "stretch like the question": 0.2,
    "rarity": 0.25,
    "name or number": 0.45,
    "inside a word": -0.15,
    "punctuation": -0.15,
    "line break": 0.7,
}
AFTER_TOKENS = 16
AFTER_DECAY = 0.85
WORD_SHARE = 0.3  # a shared word's weight beside a shared pair's, in a stretch's likeness to the question


def signs(layout: Stretches, question: Tokens, tokenizer: Any) -> Tensor:
    """Return the features that `WEIGHTS` names for the layout's tokens, as `[tokens, len(WEIGHTS)]`."""
    slots, tokens, starts, distance = layout.host
    cue = layout.host_cues
    distinct, kinds, counts = np.unique(tokens, return_inverse=True, return_counts=True)
    rarity = counts[kinds] ** -0.5
    word = np.isin(tokens, question) * rarity
    pair = _in_pair_of(np.array(question), tokens) * rarity
    decay = np.append(0, AFTER_DECAY ** np.arange(AFTER_TOKENS))
    likeness = np.bincount(starts, pair + WORD_SHARE * word)[starts]
    spellings = np.frombuffer(b"".join(map(_spelling(tokenizer), distinct.tolist())), np.uint8)
    columns = [
        np.log1p(distance / 4),
        cue["first"],
        cue["opens"],
        cue["before"],
        np.log1p((slots[-1] - slots) / 8),
        cue["earlier 1"] * rarity,
        cue["earlier 2"],
        cue["earlier 3"],
        cue["own 1"],
        pair,
        np.log1p(np.convolve(word + pair, decay)[: len(tokens)]),
        likeness / max(likeness.max(), 1e-6),
        rarity,
        *spellings.reshape(len(distinct), -1)[kinds].T,
    ]
    return torch.from_numpy(np.stack(columns, 1).astype(np.float32)).to(layout.slots.device)


def log_scores(found: Tensor) -> Tensor:
    """Give each token's log score, from its `signs`."""
    return found @ found.new_tensor(list(WEIGHTS.values()))


def _in_pair_of(question: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Say for each token whether it and a neighbour also occur side by side in the question."""
    shared = np.isin((tokens[:-1] << 32) + tokens[1:], (question[:-1] << 32) + question[1:])
    return np.append(shared, False) | np.append(False, shared)


@lru_cache(4)
def _spelling(tokenizer: Any) -> Callable[[int], bytes]:
    """Return a function that gives a token's last four signs as bytes. They depend only on its spelling."""

    @cache
    def of(token: int) -> bytes:
        text = "" if tokenizer is None else tokenizer.decode([token])
        first = text.strip()[:1]
        is_name = first.isupper() or first.isdigit()
        return bytes([is_name, text[:1].isalnum(), not first.isalnum(), "\n" in text])

    return of
