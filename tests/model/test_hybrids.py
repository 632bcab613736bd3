"""Models with recurrent layers, against the stock forward and LinearKV's rule."""

import functools

import pytest
import torch
from derive import ANSWER, LEAD, QUESTION, A, B, C, top
from families import HYBRIDS, hybrid
from serving import HISTORY, REQUEST, STORE, STORED, TOLERANCE, counts, distance, serve, stock_logits, text
from tiny import BOS, random_ids
from transformers import DynamicCache

from chunkreuse import Chunk, Engine, InputError, Prompt, StoreConfig, Text
from chunkreuse.baselines import Reposition
from chunkreuse.engine.inspect import kv_deviation
from chunkreuse.methods import PIE, CacheBlend, Prefix
from chunkreuse.model.reference import cache_keyword

LONG = random_ids(300, 40)


@functools.cache
def loaded(name):
    return Engine(hybrid(name), store=STORE)


@pytest.fixture(params=HYBRIDS)
def engine(request):
    engine = loaded(request.param)
    engine.store.clear()
    engine.reset(isolate=False)
    return engine


def mixer_of(layer):
    return getattr(layer, "linear_attn", None) or getattr(layer, "mamba", None)


@torch.no_grad()
def forward(model, ids, stored=None, stale=None, last=None):
    """The stock forward's logits, layer inputs and values. The slots `stale[i]` take `stored[i]` as input.

    A recurrent layer with such slots reads `last`, the last chunk's own encoding, and then the fresh rows.
    """
    inputs, hooks, layers = [], [], model.model.layers

    def pin(layer, args):
        hidden = args[0].clone()
        if stale:
            slots = sorted(stale[len(inputs)])
            hidden[0, slots] = stored[len(inputs), slots]
        inputs.append(hidden[0])
        return (hidden,)

    def replay(mixer, args, kwargs, out):
        index = len(inputs) - 1
        if stale and stale[index]:
            fresh = [slot for slot in range(len(LEAD), len(ids)) if slot not in stale[index]]
            rows = layers[index].input_layernorm(torch.cat([last[index], inputs[index][fresh]]))
            out[0, fresh] = mixer.forward(rows[None])[0, -len(fresh) :]

    for layer in layers:
        hooks.append(layer.register_forward_pre_hook(pin))
        if mixer_of(layer):
            hooks.append(mixer_of(layer).register_forward_hook(replay, with_kwargs=True))
    cache = DynamicCache(config=model.config)
    try:
        logits = model(torch.tensor([ids]), use_cache=True, **{cache_keyword(model): cache}).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
    return logits, torch.stack(inputs), [getattr(layer, "values", None) for layer in cache.layers]


@functools.cache
def linear_kv(model, ratio, selects=True):
    """The logits that predict ANSWER, with CacheBlend's choice at the first attention from layer 1 on."""
    ids, layers = [*REQUEST.ids, *ANSWER], model.model.layers
    encoded = [forward(model, [BOS, *chunk])[1] for chunk in (C, A, B)]
    stored = torch.cat([forward(model, LEAD)[1], *(inputs[:, 1:] for inputs in encoded)], 1)
    chunks = set(range(len(LEAD), len(LEAD) + STORED))
    stale = [chunks] * len(layers)
    if selects:
        check = next(index for index in range(1, len(layers)) if not mixer_of(layers[index]))
        old, new = (forward(model, ids, stored, each, encoded[-1])[2][check] for each in (stale, None))
        chosen = top((new - old).square().sum((0, 1, 3)), chunks, int(ratio * STORED))
        stale = [set()] * (check + 1) + [chunks - chosen] * (len(layers) - check - 1)
    return forward(model, ids, stored, stale, encoded[-1])[0][len(REQUEST.ids) - 1 : -1]


def assert_gives(engine, result, expected):
    assert distance(result.logits, expected[0]) < TOLERANCE
    assert distance(engine.force(result, ANSWER), expected) < TOLERANCE


def assert_exact(engine, result, ids):
    assert_gives(engine, result, forward(engine.model, [*ids, *ANSWER])[0][len(ids) - 1 : -1])


@pytest.mark.usefixtures("either_path")
def test_a_prefix_resumes_from_its_saved_state(engine):
    result = serve(engine, Prefix(), text(A + B), text(A + B + C))
    assert counts(result) == (len(A + B), 0, len(C))
    assert_exact(engine, result, A + B + C)
    tokens = engine.decode(result, 4).tokens
    assert tokens == [int(stock_logits(engine.model, A + B + C + tokens[:n]).argmax()) for n in range(4)]


def test_a_prefix_is_reused_only_as_far_as_a_state_was_saved(engine):
    """At the ends of blocks, and where two stored prompts part."""
    engine.prefill(text(LONG), Prefix())
    for ids, reused in [
        (LONG[:280] + A, 256),
        (LONG[:280] + B, 280),
        (LONG[:40] + C, 0),
        (LONG[:40] + A, 40),
    ]:
        if not reused:
            assert engine.plan(text(ids), Prefix()).cause == "no saved state"
        result = engine.prefill(text(ids), Prefix())
        assert counts(result) == (reused, 0, len(ids) - reused)
        assert distance(result.logits, stock_logits(engine.model, ids)) < TOLERANCE


@pytest.mark.parametrize("first", ["warm", "prefill"])
def test_states_are_saved_around_chunks_and_at_breakpoints(engine, first):
    getattr(engine, first)(Prompt([Text(C, breakpoint=True), *HISTORY.spans]), Prefix())
    for shared in (C, C + LEAD, C + LEAD + A):
        result = engine.prefill(text(shared + QUESTION), Prefix(), keep=False)
        assert result.usage.reused == len(shared)
        assert_exact(engine, result, shared + QUESTION)


def test_the_same_prompt_again_is_exact_and_ends_by_computing_one_token(engine):
    results = [engine.prefill(text(A + B), Prefix()) for _ in range(3)]
    assert counts(results[-1]) == (len(A + B) - 1, 0, 1)
    for result in results:
        assert_exact(engine, result, A + B)


def test_ratio_1_is_the_stock_forward(engine):
    assert_exact(engine, serve(engine, CacheBlend(1)), REQUEST.ids)


@pytest.mark.usefixtures("either_path")
def test_chunks_follow_the_last_chunks_state(engine):
    expected = linear_kv(engine.model, 0, selects=False)
    assert_gives(engine, serve(engine, Reposition()), expected)
    assert distance(expected[0], stock_logits(engine.model, REQUEST.ids)) > 100 * TOLERANCE


def test_three_tenths_alone_and_in_a_batch(engine):
    expected = linear_kv(engine.model, 0.3)
    assert distance(expected, linear_kv(engine.model, 0.2)) > 20 * TOLERANCE
    engine.warm(HISTORY, CacheBlend())
    engine.warm(text(A), Prefix())
    assert_gives(engine, engine.prefill(REQUEST, CacheBlend(0.3), keep=False), expected)
    methods = [CacheBlend(0.3), Prefix(), CacheBlend(1), CacheBlend(0.3), Reposition()]
    prompts = [REQUEST, text(A + B), REQUEST, REQUEST, REQUEST]
    results = engine.prefill_batch(prompts, methods, keep=False)
    assert_gives(engine, results[0], expected)
    assert_gives(engine, results[3], expected)
    assert_exact(engine, results[1], A + B)
    assert_exact(engine, results[2], REQUEST.ids)
    assert_gives(engine, results[4], linear_kv(engine.model, 0, selects=False))
    answers = engine.generate_batch(prompts, methods, 4)
    assert [answer.tokens for answer in answers] == [engine.decode(result, 4).tokens for result in results]


def test_leading_text_counts_the_same_whether_it_is_stored_or_not(engine):
    engine.warm(Prompt([Text(QUESTION), Chunk(A), Chunk(B), Chunk(C)]), Reposition())
    result = engine.prefill(REQUEST, Reposition())
    assert result.usage.new == len(LEAD + QUESTION)
    assert_gives(engine, result, linear_kv(engine.model, 0, selects=False))
    assert_exact(engine, engine.prefill(text(LEAD + A), Prefix()), LEAD + A)


def test_a_conversation_resumes_after_its_answer(engine):
    chat, ids = engine.session(), list(A)
    for turn in (B, C):
        ids += chat.generate(text(ids), Prefix(), 5).tokens + turn
        result = chat.prefill(text(ids), Prefix(), keep=False)
        assert result.usage.new == len(turn) + 1
        assert_exact(engine, result, ids)


def test_an_edit_replays_its_new_tokens_from_the_old_prompts_last_state(engine):
    old, new = LEAD + A + B, LEAD + C + B + QUESTION
    result, inputs = serve(engine, PIE(), text(old), text(new)), forward(engine.model, old)[1]
    assert result.usage.new == len(C + QUESTION) and not result.request.exact
    kept = [*range(len(LEAD)), *range(len(LEAD + C), len(LEAD + C + B))]
    stored = torch.zeros(len(inputs), len(new), inputs.shape[2])
    stored[:, kept] = torch.cat([inputs[:, : len(LEAD)], inputs[:, -len(B) :]], 1)
    expected = forward(engine.model, new + ANSWER, stored, [set(kept)] * len(inputs), inputs)[0]
    assert_gives(engine, result, expected[len(new) - 1 : -1])


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_states_come_back_from_lower_tiers(engine, tier, tmp_path):
    store = StoreConfig(device_gib=0.01, host_gib=0.01 * (tier == "host"), path=tmp_path, serve_from=tier)
    engine, expected = Engine(engine.model, store=store), linear_kv(engine.model, 0, selects=False)
    assert_gives(engine, serve(engine, Reposition()), expected)
    result = serve(engine, Prefix(), text(A + B), text(A + B + C))
    assert result.usage.reused == len(A + B)
    assert_exact(engine, result, A + B + C)


def test_states_count_against_the_budget_and_a_result_outlives_its_own():
    engine = loaded("bamba")
    engine = Engine(engine.model, store=StoreConfig(device_gib=8 * engine.store.state_bytes / 2**30))
    result = serve(engine, Prefix(), text(C), text(C + QUESTION))
    for seed in range(6):
        engine.prefill(text(random_ids(5, 50 + seed)), Prefix())
    assert len(engine.store.index.entries) == 4
    assert engine.store.stats()["device_bytes"] > 4 * engine.store.state_bytes
    assert_exact(engine, result, C + QUESTION)


def test_a_recurrent_layer_has_no_kv_error(engine):
    errors, _ = kv_deviation(engine, serve(engine, CacheBlend(0.3)))
    assert errors.isnan().all(1).tolist() == [bool(mixer_of(layer)) for layer in engine.model.model.layers]


def test_a_check_layer_past_the_last_attention_is_refused():
    with pytest.raises(InputError, match="no attention from check layer 4"):
        serve(loaded("qwen3_next"), CacheBlend(0.3, check_layers=[4]))
