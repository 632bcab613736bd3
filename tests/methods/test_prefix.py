"""Exact prefix reuse, and its options that imitate hosted caches."""

import functools

import pytest
from derive import Derivation, edited, run, stock_model
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import STORE, TOLERANCE, assert_matches, counts, distance, llama, serve, stock_logits, text
from tiny import random_ids

from chunkreuse import Chunk, Engine, InputError, Prompt, StoreConfig, Text
from chunkreuse.engine.inspect import kv_deviation
from chunkreuse.methods import PIE, Prefix

TOOLS, SYSTEM, FIRST, SECOND, OTHER = (random_ids(n, 40 + n) for n in (10, 14, 20, 9, 11))


def conversation(*turns, system=SYSTEM, **options):
    """Breakpoints at 10, 24 and the end."""
    spans = [Text(TOOLS, tier="tools", breakpoint=True), Text(system, tier="system", breakpoint=True)]
    return Prompt([*spans, *map(Text, turns[:-1]), Text(turns[-1], breakpoint=True)], **options)


def outcome(engine, prompt, method):
    """Tokens read, tokens written, and the cause. The logits are exact whatever the options."""
    cause = engine.plan(prompt, method).cause
    result = engine.prefill(prompt, method)
    assert distance(result.logits, stock_logits(engine.model, prompt.ids)) < TOLERANCE
    return len(prompt.ids) - result.usage.new, result.usage.written, cause


def test_it_matches_to_the_token_whatever_the_spans():
    engine, ids = llama(), random_ids(300, 50)
    request = Prompt([Chunk(ids[:100]), Text(ids[100:271] + OTHER)])
    result = serve(engine, Prefix(), text(ids), request)
    assert_matches(engine, result, Derivation(engine.model, request.ids))
    assert counts(result) == (271, 0, len(OTHER))


def test_old_branches_survive_and_a_repeat_computes_one_token():
    engine = llama()
    prompts = [FIRST + SECOND, FIRST + OTHER, FIRST + SECOND + TOOLS, FIRST + OTHER, FIRST[:5]]
    expected = [(0, 29, ""), (20, 11, ""), (29, 10, ""), (31, 0, ""), (5, 0, "")]
    assert [outcome(engine, text(ids), Prefix()) for ids in prompts] == expected
    result = engine.prefill(text(FIRST + OTHER), Prefix())
    assert counts(result) == (30, 1, 0)
    assert_matches(engine, result, Derivation(engine.model, FIRST + OTHER))


@functools.cache
def small_engine(pages):
    return Engine(stock_model(num_hidden_layers=2), store=StoreConfig(device_gib=pages * 16 * 384 / 2**30))


# Each step keeps the start of the prompt before, adds tokens, and may reset the engine first.
STEPS = st.tuples(st.integers(0, 14), st.lists(st.integers(3, 4), min_size=1, max_size=6), st.integers(0, 5))


@pytest.mark.parametrize("pages", [12, 200])
@settings(max_examples=8)
@given(steps=st.lists(STEPS, min_size=8, max_size=10))
def test_any_tree_of_prompts_is_exact_and_hits_its_longest_prefix_since_the_reset(pages, steps):
    engine, ids, seen = small_engine(pages), [], []
    engine.store.clear()
    engine.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("chunkreuse.engine.cache.prefix_cache.BLOCK_TOKENS", 4)
        for kept, added, reset in steps:
            if reset == 5:
                engine.reset()
                seen.clear()
            ids = ids[:kept] + added
            longest = max(
                (n for other in seen for n in range(len(ids) + 1) if other[:n] == ids[:n]), default=0
            )
            read, _, cause = outcome(engine, text(ids), Prefix())
            assert read == longest or (read < longest and cause == "evicted" and pages == 12)
            seen.append(ids)


def test_after_one_early_token_changes_only_layer_0_of_the_suffix_is_unchanged():
    engine, old = Engine(stock_model(num_hidden_layers=3), store=STORE), random_ids(30, 51)
    new = [*old[:4], old[4] + 1, *old[5:]]
    full = stock_logits(engine.model, new)
    exact, reattached = (serve(engine, method, text(old), text(new)) for method in (Prefix(), PIE()))
    assert distance(exact.logits, full) < TOLERANCE and exact.usage.reused == 4
    assert distance(reattached.logits, full) > 100 * TOLERANCE and reattached.usage.reused == 28
    before, after = run(engine.model, old), run(engine.model, new)
    assert_matches(engine, reattached, edited(engine.model, before.inputs, new, [(0, 0, 4), (5, 5, 25)]))
    for ours, theirs in [(before.keys, after.keys), (before.values, after.values)]:
        assert distance(ours[0, 5:], theirs[0, 5:]) == 0 and distance(ours[1, 5:], theirs[1, 5:]) > 0.01
    error = kv_deviation(engine, reattached)[0][:, 5:-1]
    assert error[0].max() < 1e-6 and error[1:].min() > 1e-3


def test_only_whole_blocks_are_written_and_read():
    engine, method = llama(), Prefix(block=8)
    assert outcome(engine, text(FIRST), method) == (0, 16, "")
    assert outcome(engine, text(FIRST + SECOND), method) == (16, 8, "not a whole block")
    assert outcome(engine, text(FIRST[:15] + OTHER), method) == (8, 16, "not a whole block")
    assert outcome(engine, text(FIRST[:8] + SECOND), method) == (8, 8, "")


def test_nothing_under_the_minimum_is_written_or_read():
    engine, method = llama(), Prefix(min_tokens=25)
    assert outcome(engine, text(FIRST), method) == (0, 0, "")
    assert outcome(engine, text(FIRST + SECOND), method) == (0, 29, "under the minimum")
    assert outcome(engine, text(FIRST + SECOND[:4] + OTHER), method) == (0, 35, "under the minimum")
    assert outcome(engine, text(FIRST + SECOND[:5] + OTHER), method) == (25, 11, "")
    assert outcome(engine, text(OTHER + FIRST), method) == (0, 31, "")  # long enough, and merely new


def test_it_resumes_only_where_a_breakpoint_was_written():
    engine, method = llama(), Prefix(breakpoints=True)
    assert outcome(engine, conversation(FIRST), method) == (0, 44, "")
    assert outcome(engine, conversation(FIRST, SECOND), method) == (44, 9, "")
    assert outcome(engine, conversation(FIRST[:-1], OTHER), method) == (24, 30, "no breakpoint")
    assert outcome(engine, conversation(FIRST, system=OTHER), method) == (10, 31, "")
    assert outcome(engine, text(TOOLS + SYSTEM), method) == (0, 0, "no breakpoint")


def test_text_after_the_last_breakpoint_is_plain_input():
    engine, method = llama(), Prefix(breakpoints=True)
    prompt = Prompt([Text(FIRST, breakpoint=True), Text(SECOND)])
    assert [outcome(engine, prompt, method) for _ in "12"] == [(0, 20, ""), (20, 0, "no breakpoint")]


def test_a_prompt_that_was_never_marked_is_named_as_the_cause():
    engine, method = llama(), Prefix(breakpoints=True, min_tokens=5)
    engine.warm(text(TOOLS + SYSTEM + FIRST), method)
    assert outcome(engine, conversation(FIRST), method) == (0, 44, "no breakpoint")


def test_a_breakpoint_under_the_minimum_stores_nothing():
    engine, method = llama(), Prefix(breakpoints=True, min_tokens=21)
    prompt = Prompt([Text(FIRST, breakpoint=True), Text(SECOND)])
    assert [outcome(engine, prompt, method) for _ in "12"] == [(0, 0, ""), (0, 0, "under the minimum")]


def test_a_fifth_breakpoint_is_refused():
    with pytest.raises(InputError, match="5 breakpoints; at most 4"):
        llama().prefill(Prompt([Text(OTHER, breakpoint=True)] * 5), Prefix(breakpoints=True))


@pytest.mark.parametrize("breakpoints", [False, True])
def test_a_read_renews_the_lifetime_and_a_pause_ends_it(breakpoints):
    engine, method = llama(), Prefix(breakpoints=breakpoints, lifetime=300)
    outcomes = [outcome(engine, conversation(FIRST, time=time), method) for time in (0, 300, 599, 900, 901)]
    assert outcomes == [(0, 44, ""), (44, 0, ""), (44, 0, ""), (0, 44, "expired"), (44, 0, "")]


def test_a_branch_expires_while_its_trunk_is_in_use():
    engine, method = llama(), Prefix(lifetime=300)
    engine.warm(text(FIRST + SECOND), method)
    assert outcome(engine, text(FIRST + OTHER, time=200), method) == (20, 11, "")
    assert outcome(engine, text(FIRST + SECOND, time=400), method) == (20, 9, "expired")


def test_a_changed_setting_loses_the_messages_and_keeps_tools_and_system():
    engine, method = llama(), Prefix(breakpoints=True)
    auto, forced = (conversation(FIRST, settings={"tool_choice": choice}) for choice in ("auto", "any"))
    engine.warm(auto, method)
    assert outcome(engine, forced, method) == (24, 20, "changed tool_choice")
    assert outcome(engine, auto, method) == (44, 0, "")
    assert outcome(engine, conversation(FIRST, settings={"tool_choice": "none"}), Prefix()) == (44, 0, "")


@pytest.mark.parametrize(("breakpoints", "read"), [(False, 256), (True, 24)])
def test_after_an_eviction_it_resumes_from_what_is_left(breakpoints, read):
    room = StoreConfig(device_gib=20 * 16 * 768 / 2**30)  # 20 pages of 16 tokens
    engine, method = Engine(stock_model(), store=room), Prefix(breakpoints=breakpoints)
    prompt = conversation(random_ids(276, 52))
    engine.warm(prompt, method)
    engine.warm(text(FIRST + OTHER), Prefix())  # pushes out the second block of 256
    assert outcome(engine, prompt, method) == (read, 300 - read, "evicted")
    assert outcome(engine, prompt, method) == (300, 0, "")
