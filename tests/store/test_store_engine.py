"""The engine on each tier: where KV was kept never changes the logits."""

import time
from threading import Event

import pytest
import torch
from tiny import random_ids, tiny_model
from torch.testing import assert_close

from chunkreuse import Chunk, Engine, Prompt, StoreConfig, Text
from chunkreuse.baselines import Reposition
from chunkreuse.methods import PIE, CacheBlend, DriftBlend, Prefix, PromptCache
from chunkreuse.store import loading
from chunkreuse.store.config import GIB

MODEL = tiny_model()
TOKEN_GIB = 4 * 2 * 2 * 12 * 4 / GIB
METHODS = [Prefix(), PromptCache(), CacheBlend(0.3), DriftBlend(0.3), PIE()]
TIERS = {
    "host": {"host_gib": 1, "serve_from": "host"},
    "disk": {"path": True, "serve_from": "disk"},
    "evicting to host": {"tokens": 288, "host_gib": 1},
    "evicting to disk": {"tokens": 288, "path": True},
    "evicting to host and on to disk": {"tokens": 288, "host_gib": 64 * TOKEN_GIB, "path": True},
}


def topic(number):
    """What was seen earlier, and a request that shares most of it. Topics share nothing."""
    a, b, c = (Chunk(random_ids(length, 100 * number + length)) for length in (37, 30, 45))
    lead = Text(random_ids(5, number))
    return Prompt([lead, a, b, c]), Prompt([lead, a, c, b, Text(random_ids(6, 1000))])


def engine_with(tokens=4096, model=MODEL, **options):
    return Engine(model, store=StoreConfig(device_gib=tokens * TOKEN_GIB, **options))


def serve_topics(engine, method):
    """Two requests on each topic in turn: the second is an edit of the first, which PIE can reuse."""
    for number in range(4):
        engine.warm(topic(number)[0], method)
    for number in range(4):
        before = engine.store.stats()["evictions"]
        yield from (engine.prefill(prompt, method) for prompt in topic(number))
        assert engine.store.capacity == 4096 or engine.store.stats()["evictions"] > before


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_logits_are_the_same_from_every_tier_and_under_eviction(method, tmp_path):
    expected = list(serve_topics(engine_with(), method))
    assert all(result.usage.reused > 30 for result in expected[1::2])
    for name, options in TIERS.items():
        if "tokens" in options and isinstance(method, DriftBlend):
            options = options | {"tokens": 512}  # it holds the previous request beside the chunks
        engine = engine_with(**options | {"path": tmp_path / name if "path" in options else None})
        for result, roomy in zip(serve_topics(engine, method), expected, strict=True):
            assert torch.equal(result.logits, roomy.logits), name
            assert result.usage == roomy.usage, name
        # PIE wants only the last request, which is the last to be evicted.
        assert engine.store.stats()["loaded_bytes"] or (method == PIE() and "tokens" in options), name


def test_what_is_evicted_with_no_tier_below_is_computed_again():
    prompts = [prompt for number in range(4) for prompt in topic(number)]
    results = list(serve_topics(engine_with(288), Prefix()))
    assert all(result.usage.reused == 0 for result in results[::2])
    for prompt, result in zip(prompts, results, strict=True):
        assert_close(result.logits, MODEL(torch.tensor([prompt.ids])).logits[0, -1], atol=1e-4, rtol=0)


def test_a_later_engine_hits_the_disk_only_with_the_same_weights(tmp_path):
    (history, request), method = topic(0), CacheBlend(0.3)
    first = engine_with(path=tmp_path)
    first.warm(history, method)
    expected = first.prefill(request, method, keep=False)
    later = engine_with(model=tiny_model(), path=tmp_path).prefill(request, method)
    assert later.usage.new == 6 and torch.equal(later.logits, expected.logits)
    other = engine_with(model=tiny_model(seed=1), path=tmp_path).prefill(request, method)
    assert other.usage.new == len(request.ids)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9)])
@pytest.mark.parametrize("method", [Prefix(), CacheBlend(0.3)], ids=["prefix", "cacheblend"])
def test_a_request_over_corrupt_entries_gives_full_recomputation(tmp_path, method, damage):
    """Zeroed bytes are found only at the last layer, when the others have been computed."""
    history, request = topic(0)
    engine = engine_with(path=tmp_path, serve_from="disk")
    engine.warm(history, method)
    files = list(tmp_path.glob("v1/*"))
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match="corrupt and counts as a miss"):
        result = engine.prefill(request, method)
    assert result.usage.new == len(request.ids)
    assert_close(result.logits, MODEL(torch.tensor([request.ids])).logits[0, -1], atol=1e-4, rtol=0)
    assert (engine.store.stats()["corrupt"], engine.store.stats()["hits"]) == (len(files), 0)
    assert engine.prefill(request, method).usage.new <= 6


def test_a_slow_store_delays_the_first_token():
    """Only a lower bound, which a busy machine cannot break."""
    (history, request), seconds = topic(0), 0.2
    rate = 112 * TOKEN_GIB * GIB / seconds / 1e9
    engine = engine_with(host_gib=1, serve_from="host", bandwidth_gb_s=rate)
    engine.warm(history, Reposition())
    started = time.perf_counter()
    engine.prefill(request, Reposition(), keep=False)
    assert time.perf_counter() - started >= seconds


def test_a_layer_computes_while_later_ones_load(monkeypatch):
    """The last layer's load waits for the first layer's output, so loading it all first would fail."""
    history, request = topic(0)
    engine, computed, copy = engine_with(host_gib=1, serve_from="host"), Event(), loading.Loading._load
    engine.warm(history, Reposition())

    def held_back(self, layer):
        assert layer < 3 or computed.wait(20)
        return copy(self, layer)

    monkeypatch.setattr(loading.Loading, "_load", held_back)
    with MODEL.model.layers[0].mlp.register_forward_hook(lambda *_: computed.set()):
        assert engine.prefill(request, Reposition()).usage.new == 6
