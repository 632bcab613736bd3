"""One sample's loss: read as it is stored, and again after the repair that serving would make."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from chunkreuse.methods.distilled.correction import Correction
from chunkreuse.methods.distilled.layout import Stretches
from chunkreuse.methods.distilled.parts import Parts
from chunkreuse.methods.distilled.risk import signs
from chunkreuse.methods.distilled.selection import readings
from chunkreuse.methods.driftblend.salience import QUESTION_TOKENS
from chunkreuse.methods.sample import Sample
from chunkreuse.model.frozen import Output

# Weights, beside 1 for the answers' KL with no repair. KL alone is too noisy for a few hundred samples.
QUESTION, REPAIRED, STORED_KV, CORRECTED_KV = 0.5, 2.0, 0.1, 0.2
ANSWER = 4  # how much more the answer's reading of a token counts than the question's


class Rehearsal:
    """The first query stands for a request: the others are not real questions."""

    def __init__(self, parts: Parts, sample: Sample, written: Sequence[Tensor]) -> None:
        self._parts, self._sample, prompt, device = parts, sample, sample.prompt, sample.model.device
        stretches = [(slot, slot + len(tokens)) for slot, tokens in prompt.chunks()]
        self.layout = Stretches(prompt.ids, len(prompt.leading), stretches, device)
        self._kv, self._between, embeddings = sample.stitched(written)
        self._asked = len(question := sample.queries[0].question)
        self._channels: list[Tensor] = []
        self.reading = torch.zeros(len(prompt.ids), device=device)
        self.plain = sample.run(self._kv, (self._between, embeddings), look=self._look)
        channels = torch.stack(self._channels).sum(0)
        self._read = channels.sum(0)[self.layout.slots]
        self.scores = parts.selector(
            channels,
            self.layout,
            torch.tensor(question[-QUESTION_TOKENS:], device=device),
            self.plain.logits[self._asked - 1].detach(),
        )

    def _look(self, branch: int, attention: Tensor, values: Tensor) -> None:
        if not branch:
            length = len(self.reading)
            read = readings(attention[..., :length].to(torch.float32, copy=True), values[:length])
            question = read[:, max(self._asked - QUESTION_TOKENS, 0) : self._asked]
            self._channels.append(self._parts.selector.channels(len(self._channels), question))
            self.reading += question.mean((0, 1)) + ANSWER * read[:, self._asked - 1 :].mean((0, 1))

    def repaired(self, ratio: float) -> tuple[Output, Tensor]:
        """The first query's pass, and the signs of its risk."""
        layout, sample, parts = self.layout, self._sample, self._parts
        ranked = self.scores.argsort(descending=True, stable=True)
        count = max(math.floor(ratio * len(ranked) + 1e-9), 1)
        among = ranked[:count].sort().values
        slots = torch.cat([self._between, layout.slots[among]]).sort().values
        rows = torch.searchsorted(slots, layout.slots[among])
        correction = Correction(parts.corrector, parts.scale, layout, among)

        def correct(index: int, kv: Tensor, fresh: Tensor) -> Tensor:
            if not index:
                return kv
            stored = kv[:, layout.slots]
            drift = (fresh[:, rows] - stored[:, among]).transpose(0, 1)
            change = correction(index, lambda: stored[0], stored[1], drift)
            return kv.index_add(1, layout.slots, change.transpose(0, 1))

        embeddings = sample.model.embed([sample.prompt.ids[slot] for slot in slots.tolist()])
        output = sample.run(self._kv, (slots, embeddings), correct=correct, queries=1)
        before, after = (each.logits[self._asked - 1] for each in (self.plain, output))
        return output, signs(self.scores, self._read, ranked[count:], correction.missed, before, after)


def distance(parts: Parts, kv: Tensor, true: Tensor) -> Tensor:
    """For each token. Not squared, since a few tokens drift far, and no writer can foresee it."""
    squares = (kv - true).square().mean((3, 4)) / parts.scale.spread[..., 0, 0].square()
    return (squares.mean(1) + 1e-4).sqrt().mean(0)


def loss(parts: Parts, sample: Sample, written: Sequence[Tensor], ratio: float) -> Tensor:
    rehearsal, true = Rehearsal(parts, sample, written), torch.cat(sample.true_kv, 2)
    repaired, found = rehearsal.repaired(ratio)
    slots = rehearsal.layout.slots
    drift = distance(parts, torch.cat(list(written), 2), true)
    wanted = normalize(rehearsal.reading[slots].sqrt() * drift.detach(), p=1, dim=0)
    parts.risk.observe(found, sample.kl(repaired).detach())
    return (
        sample.kl(rehearsal.plain, QUESTION)
        + REPAIRED * sample.kl(repaired, QUESTION)
        + STORED_KV * drift.mean()
        + CORRECTED_KV * distance(parts, repaired.kv[:, :, slots], true).mean()
        + (torch.xlogy(wanted, wanted) - wanted * rehearsal.scores).sum()
    )
