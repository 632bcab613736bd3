"""`Result.to_transformers`, with the stock `generate` as the judge."""

import pytest
import torch
from derive import LEAD, QUESTION, A, B, C
from families import FAMILIES, HYBRIDS, family, hybrid
from serving import HISTORY, NEW, OLD, REQUEST, STORE, TOLERANCE, distance, llama, serve, text

from chunkreuse import Chunk, Engine, InputError, Method, Prompt, Text
from chunkreuse.baselines import APE, NoContext, Random, Reposition
from chunkreuse.methods import PIE, CacheBlend, DriftBlend, Prefix, PromptCache
from chunkreuse.model.reference import cache_keyword


def assert_goes_on(engine, result, prompt):
    """Our greedy tokens, and the logits behind them."""
    flops, tokens = result.flops, engine.decode(result, 4).tokens
    cache, ids = result.to_transformers(), torch.tensor([prompt.ids])
    assert cache.get_seq_length() == len(prompt.ids) - 1
    output = engine.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=4,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **{cache_keyword(engine.model): cache},
    )
    assert output.sequences[0, len(prompt.ids) :].tolist() == tokens
    assert distance(torch.cat(output.logits), engine.force(result, tokens)) < TOLERANCE
    assert result.flops == flops


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_goes_on_from_stitched_chunks(name):
    engine = Engine(family(name), store=STORE)
    assert_goes_on(engine, serve(engine, CacheBlend(0.3)), REQUEST)


@pytest.mark.parametrize("name", [*HYBRIDS, "llama"])
def test_each_kind_of_method(name):
    engine = Engine(hybrid(name), store=STORE) if name in HYBRIDS else llama()
    nested = CacheBlend(0.3, check_layers="all", refresh=False)
    cases = [(method, HISTORY, REQUEST) for method in (Reposition(), nested, Random(0.3), DriftBlend(0.3))]
    cases += [(PIE(), text(OLD), text(NEW)), (Prefix(), text(A), text(A + B)), (Prefix(), text(A), text(A))]
    cases += [(Prefix(), text(B), text([*B, 7])), (Method(), text(A), text([7]))]
    for method, history, prompt in cases:
        engine.reset()
        assert_goes_on(engine, serve(engine, method, history, prompt), prompt)


def test_each_cache_is_a_copy_that_outlives_the_store():
    engine = llama()
    result = serve(engine, Reposition())
    for layer in result.to_transformers().layers:
        layer.keys.zero_()
    engine.store.clear()
    assert_goes_on(engine, result, REQUEST)


GAPPED = Prompt([Text(LEAD), Chunk(A), Chunk(C), Text(QUESTION)])


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (PromptCache(), "gaps"),
        (APE(), "attention of its own"),
        (CacheBlend(0.3, mask="bottom_right"), "attention of its own"),
        (NoContext(), "other tokens"),
    ],
)
def test_what_the_stock_model_cannot_express_is_refused(method, reason):
    with pytest.raises(InputError, match=f"transformers cannot go on .*{reason}"):
        serve(llama(), method, request=GAPPED).to_transformers()


def test_prompt_cache_with_no_gap_is_handed_over():
    engine, prompt = llama(), Prompt([*HISTORY.spans, Text(QUESTION)])
    assert_goes_on(engine, serve(engine, PromptCache(), request=prompt), prompt)


def test_offsets_left_by_an_image_are_refused():
    engine = Engine(family("qwen2_5_vl"), store=STORE)
    engine.model.model.rope_deltas = torch.tensor([[-3]])
    with pytest.raises(InputError, match="rope_deltas"):
        engine.prefill(text(A), Prefix()).to_transformers()


def test_a_cache_of_another_form_is_refused(monkeypatch):
    engine = Engine(family("llama"), store=STORE)

    def swapped(cache, keys, values, index, *_, **__):
        return cache.layers[index].update(values, keys)[::-1]

    monkeypatch.setattr("transformers.DynamicCache.update", swapped)
    with pytest.raises(InputError, match="llama keeps its cache in a form that is not covered"):
        engine.prefill(text(A), Prefix()).to_transformers()
