"""Controls that only the paper runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from chunkreuse.baselines import AgentKVShift
from chunkreuse.methods import Distilled, Repair, Request, Sample
from chunkreuse.methods.distilled.loss import QUESTION, STORED_KV, distance, loss
from chunkreuse.methods.distilled.method import TRAINED_AT


@dataclass(frozen=True, kw_only=True)
class Apart(Distilled):
    """The writer learns as if nothing were repaired, and the repair learns from what it writes."""

    def loss(self, learned: Any, sample: Sample) -> Tensor:
        written = self.write(learned, sample.model, sample.chunks, sample.after)
        drift = distance(learned, torch.cat(written, 2), torch.cat(sample.true_kv, 2))
        writing = sample.kl(sample.read(written), QUESTION) + STORED_KV * drift.mean()
        return writing + loss(learned, sample, [kv.detach() for kv in written], TRAINED_AT)


@dataclass(frozen=True)
class Unshifted(AgentKVShift):
    """The same probes are recomputed, and no other token moves."""

    def repair(self, request: Request) -> Repair:
        return replace(super().repair(request), correct=None)
