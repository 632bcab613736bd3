from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from chunkreuse.engine.cache.cache import Cache, Encoding
from chunkreuse.engine.hooks.repair import Repair
from chunkreuse.engine.hooks.request import Request
from chunkreuse.engine.plan import Hit, Plan
from chunkreuse.errors import require_choice
from chunkreuse.methods import edits
from chunkreuse.methods.chunks import ChunkMethod
from chunkreuse.methods.driftblend import prior
from chunkreuse.methods.driftblend.drift import FADE, Drift
from chunkreuse.methods.driftblend.fallback import Attempt, require_options, with_fallback
from chunkreuse.methods.driftblend.layout import Stretches
from chunkreuse.methods.driftblend.salience import asked, salience
from chunkreuse.prompt import Prompt

MIN_MATCH = 4
# KV that was computed in the last prompt is closer than a chunk's, so it is worth a few more new tokens.
EDITS_SHARE = 0.95
# Edit matching skips up to this many of a question's last tokens, which match the old question only in form.
FRESH_TAIL = 32
# Selection favours a stretch's start more than `FADE` would, as the correction learns from earlier tokens.
PULL = 0.35


@dataclass(frozen=True)
class DriftBlend(ChunkMethod):
    """Recompute the tokens that the answer will read, and that have probably drifted.

    With `correct`, the other tokens are corrected by the drift that the recomputed tokens show. AgentKVShift
    (arXiv 2607.21604) is prior work on such a correction, with a mean for each chunk.
    """

    ratio: float = 0.15
    encode_after: str = "passages"
    _: KW_ONLY
    match: str = "auto"  # "chunks" or "edits"; "auto" takes edits unless chunks reuse clearly more
    exact_first: bool = True  # also store each chunk right after the leading text, for when it comes first
    probe: bool = True  # select by the question's attention. Without it, by the prompt's text alone
    correct: bool = False
    risk_threshold: float | None = None  # a request with a higher risk is served again at `fallback_ratio`
    fallback_ratio: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_options(self)
        require_choice("match", self.match, "auto", "chunks", "edits")
        for name in "exact_first", "probe", "correct":
            require_choice(name, getattr(self, name), True, False)

    @property
    def has_writer(self) -> bool:
        return False

    @property
    def probes(self) -> bool:
        return self.probe

    def warm(self, prompt: Prompt, cache: Cache) -> None:
        if self.match != "chunks":
            edits.warm(prompt, cache)
        self._store_chunks(prompt, cache)

    def keep(self, request: Request, cache: Cache) -> None:
        if self.match != "chunks":
            edits.keep(self, request, cache)
        if request.plan.written:
            self._store_chunks(request.prompt, cache)

    def keep_answer(self, request: Request, cache: Cache) -> None:
        if self.match != "chunks":
            edits.keep_answer(self, request, cache)
        if self.match != "edits":
            super().keep_answer(request, cache)

    def plan(self, prompt: Prompt, cache: Cache) -> Plan:
        if self.match == "chunks":
            return self._by_chunks(prompt, cache)
        by_edits = self._by_edits(prompt, cache)
        if self.match == "edits":
            return by_edits
        by_chunks = self._by_chunks(prompt, cache)
        edited, chunked = (sum(hit.length for hit in plan.hits) for plan in (by_edits, by_chunks))
        return by_edits if edited >= EDITS_SHARE * chunked else by_chunks

    def repair(self, request: Request) -> Repair:
        plan = request.plan
        slots = request.candidates
        assert isinstance(plan, edits.EditPlan)
        request.notes |= {"risk": 0.0, "raised": 0.0}
        if request.budget(self.ratio) == len(slots):
            return Repair(slots=slots)
        every = torch.arange(len(request.tokens), device=request.device)
        stretch = torch.searchsorted(every.new_tensor(plan.resumed), every, right=True)
        distance = 1 + plan.since_edit(every).clamp(max=len(every)) / 4
        size = distance**-FADE
        if self.probe:
            read, unrepaired = salience(request, whole_pass=self.correct)
            scores = read * distance**-PULL
        else:
            layout = Stretches.of(request, plan.resumed)
            guessed = prior.log_scores(prior.signs(layout, asked(request), request.tokenizer)).softmax(0)
            scores = read = torch.zeros_like(size).index_copy_(0, slots, guessed)
            unrepaired = None

        def at(ratio: float) -> Attempt:
            chosen = request.top(scores, request.budget(ratio))
            drift = Drift(request, stretch, size) if self.correct and 0 < len(chosen) < len(slots) else None

            def risk(logits: Tensor) -> float:
                left = (read * size).index_fill_(0, chosen, 0)[slots].sum()
                return _risk(left, drift, logits, unrepaired if len(chosen) else None)

            return Repair(slots=chosen, correct=drift.correct if drift else None), risk

        return with_fallback(self, request, at)

    def _store_chunks(self, prompt: Prompt, cache: Cache) -> None:
        if self.match != "edits":
            super().warm(prompt, cache)
            if self.exact_first:
                for _, tokens in prompt.chunks():
                    cache.store(Encoding(tokens, prompt.leading))

    def _by_chunks(self, prompt: Prompt, cache: Cache) -> edits.EditPlan:
        plan = super().plan(prompt, cache)
        hits = list(plan.hits)
        chunks = prompt.chunks()
        if self.exact_first and chunks:
            slot, tokens = chunks[0]
            if entry := cache.find(Encoding(tokens, prompt.leading)):
                others = [hit for hit in hits if not slot - hit.length < hit.slot < slot + len(tokens)]
                hits = sorted([*others, Hit(entry, slot, len(tokens), exact=True)], key=lambda hit: hit.slot)
        resumed = [hit.slot for hit in hits if not hit.exact]
        return edits.EditPlan(hits, resumed=resumed, written=plan.written, cause=plan.cause)

    def _by_edits(self, prompt: Prompt, cache: Cache) -> edits.EditPlan:
        previous = edits.previous(self, cache)
        length = len(prompt.ids)
        question = max((slot + len(tokens) for slot, tokens in prompt.chunks()), default=length)
        matches = edits.matches(previous, prompt, cache, MIN_MATCH, max(question, length - FRESH_TAIL))
        return edits.EditPlan.of(prompt, matches, previous.hits(matches, cache), cache)


def _risk(left: Tensor, drift: Drift | None, logits: Tensor, unrepaired: Tensor | None) -> float:
    """Return a score that ranks requests, under one setting, by how far their output may be off.

    Its scale means nothing until it is calibrated. It is the product of four factors: how much the answer
    reads of the tokens that were not recomputed, how far the correction missed on tokens that it had not yet
    seen, how far the repair moved the logits, and how uncertain the next token is.
    """
    missed = torch.stack(drift.unexplained).mean().sqrt() if drift and drift.unexplained else 1.0
    moved = 1.0 if unrepaired is None else (logits - unrepaired).std()
    doubt = (1 - logits.softmax(0).square().sum()).clamp(min=1e-6) ** 0.25
    return float(left * missed * moved * doubt)
