"""DriftBlend against a slow derivation: the stock model on one token at a time, a solve for each token."""

import inspect
import math
from dataclasses import replace

import pytest
import torch
from derive import ANSWER, LEAD, QUESTION, A, B, C, edited, run, stitched, stock_model, top
from tiny import random_ids, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import DynamicCache

from chunkreuse import Chunk, Engine, InputError, Prompt, Text
from chunkreuse.baselines import Reposition
from chunkreuse.conformance import check_method
from chunkreuse.engine.background import PASSAGES
from chunkreuse.methods import PIE, DriftBlend
from chunkreuse.methods.driftblend import prior, regression
from chunkreuse.methods.driftblend.salience import reading_layers

HISTORY = Prompt([Text(LEAD), Chunk(A), Chunk(B), Chunk(C)])
REQUEST = Prompt([Text(LEAD), Chunk(B), Chunk(A), Chunk(C), Text(QUESTION)])


@pytest.fixture(scope="module")
def model():
    return stock_model()


def turn(model, keys, position):
    cos, sin = model.model.rotary_emb(keys, torch.tensor([[position]]))
    x, y = keys.chunk(2, -1)
    return keys * cos[0] + torch.cat([-y, x], -1) * sin[0]


def salience(stale, stored, question, layers=slice(None)):
    """The rule of the methods page, from the stock model's attention weights."""
    group = stale.weights[0].shape[1] // stale.values.shape[2]

    def read(rows):
        lengths = stale.values.norm(dim=3).repeat_interleave(group, 2).mT
        weights = torch.stack(stale.weights)[:, 0, :, rows]
        return (weights * lengths[:, :, None])[layers].square().mean((0, 1, 2)).sqrt()

    whole, last = read(question), read(question[-1:])
    scores = {}
    for slot in stored:
        ahead = sum(0.75 ** (k - 1) * last[slot - k] for k in range(1, 17) if slot - k in stored)
        scores[slot] = whole[slot] + last[slot] + 0.3 * ahead
    return scores


@torch.no_grad()
def derive(model, derived, starts, count, samples_of=lambda slot, chosen: chosen):
    """Left to right, which is possible only if no token depends on a later one."""
    ids, stale = derived.ids, derived.run()
    stored = sorted(slot for slot in derived.stale[0] if slot >= starts[0])
    read = salience(stale, stored, list(range(len(ids) - len(QUESTION), len(ids))))
    start = {slot: max(s for s in starts if s <= slot) for slot in stored}
    chosen = sorted(top({s: read[s] * (1 + (s - start[s]) / 4) ** -0.35 for s in stored}, stored, count))
    size = {slot: (1 + (slot - start[slot]) / 4) ** -0.3 for slot in stored}
    plain = {slot: turn(model, stale.keys[:, slot], -slot) for slot in stored}

    def kernel(layer, a, b):
        like = torch.cosine_similarity(plain[a][layer].flatten(), plain[b][layer].flatten(), 0) ** 2
        together = start[a] == start[b]
        return (
            0.02
            + 0.4 * (ids[a] == ids[b])
            + like
            + together * (0.15 + 0.6 * math.exp(-abs(a - b) / 12) + like)
        )

    def predicted(layer, slot):
        known = [s for s in samples_of(stored.index(slot), chosen) if s < slot]
        if not known or not layer:
            return torch.zeros(2, *stale.keys.shape[2:])
        energy = {s: d[layer].square().sum() for s, d in drifts.items()}
        usual = {s: torch.stack([e for t, e in energy.items() if t <= s]).mean() for s in known}
        noise = torch.tensor([0.12 + 0.72 * energy[s] / usual[s] for s in known])
        gram = torch.tensor([[kernel(layer, a, b) for b in known] for a in known]) + noise.diag()
        weights = torch.linalg.solve(gram, torch.tensor([kernel(layer, slot, s) for s in known]))
        return sum(w * drifts[s][layer] for w, s in zip(weights, known, strict=True))

    cache, drifts, logits = DynamicCache(), {}, []
    for slot, token in enumerate([*ids, *ANSWER[:-1]]):
        if slot not in start or slot in chosen:
            name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
            logits.append(model(torch.tensor([[token]]), **{name: cache}).logits[0, 0])
            if slot in chosen:
                keys = turn(model, torch.stack([x.keys[0, :, -1] for x in cache.layers]), -slot) - plain[slot]
                values = torch.stack([x.values[0, :, -1] for x in cache.layers]) - stale.values[:, slot]
                drifts[slot] = torch.stack([keys, values], 1) / size[slot]
            continue
        for layer in range(derived.layers):
            change = size[slot] * predicted(layer, slot)
            keys = stale.keys[layer, slot] + turn(model, change[0], slot)
            cache.update(keys[None, :, None], (stale.values[layer, slot] + change[1])[None, :, None], layer)
    first, left = logits[-len(ANSWER)], sum(read[s] * size[s] for s in stored if s not in chosen)
    errors = [
        (drifts[s][i] - predicted(i, s)).square().sum(0) for i in range(1, derived.layers) for s in chosen
    ]
    moved, doubt = (first - stale.logits[-1]).std(), (1 - first.softmax(0).square().sum()) ** 0.25
    left *= derived.layers**0.5  # the risk sums over layers, where the ranking may as well average
    derived.risk = float(left * torch.stack(errors).mean().sqrt() * moved * doubt)
    return torch.stack(logits[-len(ANSWER) :]), chosen


def served(engine, method, history=HISTORY, request=REQUEST):
    engine.warm(history, method)
    return engine.prefill(request, method)


def chunked(model, after):
    parts = [(LEAD, False), (B, False), (A, True), (C, True), (QUESTION, False)]
    return stitched(model, parts, after), [len(LEAD + B), len(LEAD + B + A)]


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_chunks_match_the_derivation(model, kernels, monkeypatch):
    if kernels == "triton":
        pytest.importorskip("triton")
    tokenizer = tiny_tokenizer()
    engine, background = Engine(model, tokenizer, kernels=kernels), tokenizer.encode(PASSAGES)
    if kernels == "triton":  # in the interpreter, the whole background or a chunk in place takes seconds
        engine.runtime.passages = tuple(background := background[:20])
        monkeypatch.setattr("chunkreuse.engine.forward.in_place.MOST_ROWS", len(QUESTION))
    result = served(engine, DriftBlend(0.3, match="chunks", correct=True))
    count = math.floor(0.3 * len(A + B + C))
    expected, chosen = derive(model, *chunked(model, LEAD + background), count)
    assert result.computed[0].nonzero()[:count, 0].tolist() == chosen
    assert (result.usage.recomputed, result.usage.new) == (count, len(QUESTION))
    assert_close(engine.force(result, ANSWER), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ratio", [0.1, 0.3])
def test_the_risk_is_the_product_of_its_four_factors(model, ratio):
    derived, starts = chunked(model, LEAD)
    derive(model, derived, starts, math.floor(ratio * len(A + B + C)))
    result = served(Engine(model), DriftBlend(ratio, match="chunks", correct=True))
    assert result.notes["risk"] == pytest.approx(derived.risk, rel=1e-3)


def test_blocks_learn_from_their_last_samples(model, monkeypatch):
    monkeypatch.setattr(regression, "BLOCK", 10)
    monkeypatch.setattr(regression, "SAMPLES", 6)
    derived, starts = chunked(model, LEAD)

    def samples_of(index, chosen):
        end = starts[0] + (index // 10 + 1) * 10
        return [slot for slot in chosen if slot < end][-6:]

    engine = Engine(model)
    result = served(engine, DriftBlend(0.3, match="chunks", correct=True))
    assert_close(
        engine.force(result, ANSWER), derive(model, derived, starts, 20, samples_of)[0], atol=1e-4, rtol=0
    )


def test_two_edits_match_the_derivation(model):
    old, inserted = LEAD + A + B + C, random_ids(5, 90)
    new = LEAD + inserted + A + B[:10] + B[16:] + C
    runs = [(9, 14, len(A) + 10), (9 + len(A) + 16, 14 + len(A) + 10, len(B) - 16 + len(C))]
    derived = edited(model, run(model, old).inputs, new + QUESTION, runs)
    count = math.floor(0.25 * sum(length for _, _, length in runs))
    engine = Engine(model)
    result = served(
        engine, DriftBlend(0.25, correct=True), Prompt([Text(old)]), Prompt([Text(new + QUESTION)])
    )
    expected, _ = derive(model, derived, [slot for _, slot, _ in runs], count)
    assert_close(engine.force(result, ANSWER), expected, atol=1e-4, rtol=0)


def test_by_default_it_only_selects_and_its_probe_stops_early(model):
    derived, starts = chunked(model, LEAD)
    stored = sorted(derived.hits)
    read = salience(derived.run(), stored, list(range(stored[-1] + 1, len(derived.ids))), layers=[2])
    depth = {slot: slot - max(s for s in starts if s <= slot) for slot in stored}
    chosen = top({slot: read[slot] * (1 + depth[slot] / 4) ** -0.35 for slot in stored}, stored, 20)
    engine = Engine(model)
    result = served(engine, DriftBlend(0.3, match="chunks"))
    assert_close(engine.force(result, ANSWER), derived.recompute(chosen).logits(ANSWER), atol=1e-4, rtol=0)
    one_pass = served(engine, DriftBlend(0.3, match="chunks", probe=False))
    assert 0.5 < (result.flops - one_pass.flops) / served(engine, Reposition()).flops < 0.75
    assert result.own_bytes == one_pass.own_bytes
    assert [reading_layers(list(range(n))) for n in (1, 16, 30)] == [
        [0],
        [9, 10, 11, 12],
        list(range(17, 25)),
    ]


def test_with_no_probe_it_selects_by_the_signs_in_the_text(model):
    tokenizer = tiny_tokenizer()
    texts = ["Ada ran a mill.\n", "The mill is 90 years old, said Ada.\n", "Bo sold it to Ada.\n"]
    prompt = Prompt([Text("Notes: "), *map(Chunk, texts), Text("Who ran it?")]).tokenize(tokenizer)
    text, body, asked = tokenizer.decode(prompt.ids), "".join(texts), "Who ran it?"
    rare = [body.count(letter) ** -0.5 for letter in body]
    word = [r * (letter in asked) for r, letter in zip(rare, body, strict=True)]
    pairs = [[body[max(at - 1, 0) : at + 1], body[at : at + 2]] for at in range(len(body))]
    pair = [
        r * any(len(two) == 2 and two in asked for two in both) for r, both in zip(rare, pairs, strict=True)
    ]
    spans = [range(slot - 7, slot - 7 + len(ids)) for slot, ids in prompt.chunks()]
    like = [sum(pair[at] + 0.3 * word[at] for at in span) for span in spans]
    scores = {}
    for span, likeness in zip(spans, like, strict=True):
        for at in span:
            grams = [text[7 + at + 1 - n : 7 + at + 1] for n in (1, 2, 3)]
            ends = [[e for e in range(at) if text[7 + e + 1 - len(g) : 7 + e + 1] == g] for g in grams]
            own = [any(e >= span.start for e in each) for each in ends]
            earlier = [bool(each) and not mine for each, mine in zip(ends, own, strict=True)]
            after = sum(0.85 ** (k - 1) * (word[at - k] + pair[at - k]) for k in range(1, min(at, 16) + 1))
            letter = body[at]
            found = [math.log1p((at - span.start) / 4), at == span.start, not span.start]
            found += span.start / (span.start + 200), math.log1p((len(body) - 1 - at) / 8)
            found += earlier[0] * rare[at], *earlier[1:], own[0], pair[at], math.log1p(after)
            found += likeness / max(like), rare[at], letter.isupper() or letter.isdigit(), letter.isalnum()
            found += not letter.isalnum(), letter == "\n"
            scores[7 + at] = sum(a * b for a, b in zip(found, prior.WEIGHTS.values(), strict=True))
    method = DriftBlend(0.3, match="chunks", exact_first=False, probe=False)
    result = served(Engine(model, tokenizer), method, prompt, prompt)
    assert set(result.request.survivors[: -len(asked)]) == top(scores, scores, int(0.3 * len(body)))


@pytest.mark.parametrize("match", ["auto", "chunks", "edits"])
@pytest.mark.parametrize("options", [{}, {"probe": False}, {"correct": True}])
def test_it_conforms(match, options):
    check_method(DriftBlend(match=match, **options))


def test_auto_takes_the_match_that_reuses_more(model):
    engine, method = Engine(model), DriftBlend()
    engine.warm(HISTORY, method)
    assert engine.prefill(REQUEST, method, keep=False).usage.new == len(QUESTION)
    touched = Prompt([Text(LEAD), Chunk([5, *A[1:]]), Chunk(B), Chunk(C), Text(QUESTION)])
    assert engine.prefill(touched, method, keep=False).usage.new == 1 + len(QUESTION)
    assert engine.prefill(touched, replace(method, match="chunks")).usage.new == len(A + QUESTION)


def test_auto_keeps_the_edited_history_when_chunks_would_reuse_only_a_placeholder_more(model):
    placeholder = Chunk(random_ids(2, 90))
    history = Prompt([Text(LEAD), placeholder, Chunk(A), Chunk(B), Chunk(C)])
    pruned = Prompt([Text(LEAD), placeholder, Chunk(A), placeholder, Chunk(C), Text(QUESTION)])
    results = {}
    for match in "auto", "edits", "chunks":
        engine, method = Engine(model), DriftBlend(match=match)
        engine.warm(history, method)
        results[match] = engine.prefill(pruned, method)
    assert results["chunks"].usage.new < results["edits"].usage.new == results["auto"].usage.new
    assert_close(results["auto"].logits, results["edits"].logits)


def test_the_end_of_a_new_question_is_never_taken_from_the_last_one(model):
    asked = [Prompt([*HISTORY.spans, Text(random_ids(5, seed) + QUESTION)]) for seed in (70, 71)]
    for method in PIE(), DriftBlend():
        result = served(Engine(model), method, *asked)
        assert_close(result.logits, run(model, asked[1].ids).logits[-1], atol=1e-4, rtol=0)


def test_stored_entries_stay_as_they_were(model):
    engine, method = Engine(model), DriftBlend(0.3)
    engine.warm(HISTORY, method)
    handles = [engine.store.handle(entry) for entry in engine.store.index.entries.values()]

    def stored():
        return torch.cat([h.pages.read(i, 0, len(h.entry.tokens)) for h in handles for i in range(4)], 1)

    before = stored()
    engine.prefill(REQUEST, method)
    assert torch.equal(stored(), before)


def test_a_risk_past_the_threshold_raises_the_ratio(model):
    plain = served(Engine(model), DriftBlend())
    risk = plain.notes["risk"]
    assert risk > 0
    calm = served(Engine(model), DriftBlend(risk_threshold=risk * 1.01))
    assert torch.equal(calm.logits, plain.logits) and calm.notes["raised"] == 0
    full = served(Engine(model), DriftBlend(risk_threshold=risk * 0.99))
    assert_close(full.logits, run(model, REQUEST.ids).logits[-1], atol=1e-4, rtol=0)
    assert full.notes == {"risk": risk, "raised": 1} and full.usage.recomputed == len(A + C)
    partly = served(Engine(model), DriftBlend(risk_threshold=0, fallback_ratio=0.4))
    direct = served(Engine(model), DriftBlend(0.4))
    assert_close(partly.logits, direct.logits, atol=1e-5, rtol=0)
    assert partly.flops > direct.flops  # the first pass is paid for too


@pytest.mark.parametrize("ratio", [0, 0.02, 0.5])
@pytest.mark.parametrize("chunks", [[], [[]], [[7]], [[7], [8, 9], [7]], [A, A, B]])
@pytest.mark.parametrize("probe", [False, True])
def test_odd_prompts_work(model, ratio, chunks, probe):
    engine, method = Engine(model), DriftBlend(ratio, probe=probe, correct=probe)
    prompt = Prompt([Text(LEAD), *map(Chunk, chunks)])
    engine.warm(Prompt([Text(LEAD), *map(Chunk, chunks[::-1])]), method)
    for _ in range(2):
        result = engine.prefill(prompt, method)
        assert (
            result.usage.new == 0 and result.logits.isfinite().all() and math.isfinite(result.notes["risk"])
        )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("cohere", {}),
        ("smollm3", {}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("gemma2", {"sliding_window": 16}),
    ],
)
def test_true_stored_kv_shows_no_drift_under_any_rope_layout(family, options):
    """The second chunk was stored behind all that precedes it, so a wrong turn alone would move it."""
    model, tokenizer = stock_model(family, **options), tiny_tokenizer()
    engine = Engine(model, tokenizer)
    prompt = Prompt([Text("Some context"), Chunk(A), Text(QUESTION)])
    method = DriftBlend(0.3, "Some context", match="chunks", exact_first=False, correct=True)
    result = served(engine, method, prompt, prompt)
    assert result.usage.recomputed == 6
    assert_close(result.logits, run(model, prompt.tokenize(tokenizer).ids).logits[-1], atol=1e-4, rtol=0)


def test_bfloat16_stays_near_float32():
    wide, narrow = (
        served(Engine(tiny_model().to(t)), DriftBlend(0.5)) for t in (torch.float32, torch.bfloat16)
    )
    assert (wide.logits - narrow.logits).norm() < 0.3 * wide.logits.norm()


@pytest.mark.parametrize(
    "option", [{"ratio": 1.5}, {"match": "diff"}, {"risk_threshold": -1}, {"correct": "no"}]
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        DriftBlend(**option)
