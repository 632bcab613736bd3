"""Prefills on fixed buffers: that they equal the eager pass, and how few launches they leave."""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from derive import ANSWER, LEAD, QUESTION, A, B, C, stock_model
from families import FAMILIES, family
from recording import Recording
from serving import HISTORY, REQUEST, STORE, TOLERANCE, distance, text
from tiny import random_ids

from chunkreuse import Chunk, Engine, Method, Prompt, StoreConfig, Text
from chunkreuse.baselines import A3, APE, EPIC, Full, InfoFlow, ProphetKV, Reposition
from chunkreuse.conformance import with_random_weights
from chunkreuse.engine.graphs import Graphs
from chunkreuse.engine.inspect import prompt_kv
from chunkreuse.kernels import Kernels
from chunkreuse.methods import PIE, CacheBlend, Distilled, DriftBlend, Prefix, PromptCache, Repair
from chunkreuse.model.reference import stock_prefill

METHODS = [
    Full(),
    Prefix(),
    PIE(),
    InfoFlow(0.3, layers=[0, 2]),
    PromptCache(),
    Reposition(),
    CacheBlend(0),
    CacheBlend(0.3),
    CacheBlend(0.9),
    CacheBlend(1),
    CacheBlend(0.3, check_layers="all", refresh=False),
    CacheBlend(0.3, check_layers=[3]),
    CacheBlend(0.3, mask="bottom_right"),
    DriftBlend(0.3, match="chunks"),
    A3(0.3),
    APE(),
    EPIC(k=5),
    ProphetKV(0.3),
]
PROMPTS = [REQUEST, Prompt([Chunk(B), Chunk(A), Text(QUESTION)]), Prompt([Chunk(C), Text(QUESTION[:1])])]


def with_programs(engine):
    """The programs run on torch's kernels, with no capture. They still count as replayed."""
    engine.runtime.graphs = Graphs(torch.float32, lambda: lambda program: program)
    return engine


@pytest.fixture
def gathering(monkeypatch):
    monkeypatch.setattr("chunkreuse.engine.forward.in_place.MOST_ROWS", 0)


def assert_replay_is_eager(model, method, prompts):
    engine, plain = with_programs(Engine(model, store=STORE)), Engine(model, store=STORE)
    for each in engine, plain:
        each.warm(HISTORY, method)
    served = [[each.prefill(prompt, method) for prompt in prompts] for each in (engine, plain)]
    for ours, theirs in zip(*served, strict=True):  # afterwards, so that a result in a shared buffer shows
        assert ours.replayed and not theirs.replayed
        assert (ours.usage, ours.flops, ours.own_bytes) == (theirs.usage, theirs.flops, theirs.own_bytes)
        assert torch.equal(ours.computed, theirs.computed)
        assert distance(prompt_kv(ours), prompt_kv(theirs)) < TOLERANCE
        assert distance(engine.force(ours, ANSWER), plain.force(theirs, ANSWER)) < TOLERANCE


@pytest.mark.usefixtures("gathering")
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_every_kind_of_repair_gives_what_the_eager_pass_gives(method):
    assert_replay_is_eager(stock_model(num_hidden_layers=4), method, PROMPTS)


@pytest.mark.usefixtures("gathering")
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("deepseek_v3", "gemma4_text")])
def test_every_family_gives_what_the_eager_pass_gives(name):
    assert_replay_is_eager(family(name), CacheBlend(0.3), [*PROMPTS[:2], text(random_ids(64, 1))])


@pytest.mark.usefixtures("gathering")
def test_a_pass_with_no_graph_says_so():
    latent = with_programs(Engine(family("deepseek_v3"), store=STORE))
    assert not latent.prefill(REQUEST, Method()).replayed
    engine = with_programs(Engine(stock_model(), store=STORE))
    engine.warm(HISTORY, Reposition())
    assert not any(result.replayed for result in engine.prefill_batch([REQUEST] * 2, CacheBlend()))

    @dataclass(frozen=True)
    class Unbudgeted(Reposition):
        def repair(self, request):
            return Repair(slots=request.candidates, budgets={1: 9}, score=CacheBlend().score, min_score=1.0)

    assert not engine.prefill(REQUEST, Unbudgeted()).replayed


@pytest.mark.usefixtures("gathering")
def test_a_hook_may_keep_its_layer_and_start_a_pass_of_its_own():
    seen = []

    @dataclass(frozen=True)
    class Nested(Reposition):
        def repair(self, request):
            def correct(layer):
                seen.append(layer.key)
                plain_pass()

            return Repair(correct=correct)

    model, logits = stock_model(), []
    for engine in with_programs(Engine(model, store=STORE)), Engine(model, store=STORE):

        def plain_pass(engine=engine):
            engine.prefill(text(A + B), Method())

        engine.warm(HISTORY, Nested())
        logits.append(engine.prefill(REQUEST, Nested()).logits)
    assert distance(*logits) < TOLERANCE and distance(*torch.stack(seen).chunk(2)) < TOLERANCE


class Launches:
    """Counts what a GPU would launch outside graphs, where Triton's kernels run in its interpreter.

    Inside a graph nothing is counted, and torch's kernels run, since the interpreter would take minutes.
    """

    def __init__(self, engine):
        self.eager = self.graphs = 0
        self._runtime, self._recording = engine.runtime, None

    def capture(self, program):
        def replay(pause):
            self.graphs += 1

            def counted_pause():
                self.graphs += 1
                with self._switched(counting):
                    pause()

            counting = self._recording is not None
            with self._switched(False):
                return program(counted_pause)

        return replay

    def of(self, work):
        work()  # so that its graphs exist
        self.eager = self.graphs = 0
        with self._switched(True):
            work()
        return self.eager, self.graphs

    @contextmanager
    def _switched(self, on):
        before = self._recording is not None
        self._set(on)
        yield
        self._set(before)

    def _set(self, on):
        if self._recording:
            self._recording.__exit__(None, None, None)
            self.eager += self._recording.launches
        self._recording = Recording().__enter__() if on else None
        self._runtime.kernels = Kernels.load(triton=on)


@pytest.fixture(scope="module")
def deep():
    """32 layers, and four stored chunks after some leading text."""
    engine = Engine(stock_model(num_hidden_layers=32), store=StoreConfig(device_gib=0.05))
    chunks = [Chunk(random_ids(60, seed)) for seed in range(4)]
    engine.warm(Prompt([Text(LEAD), *chunks]), Reposition())
    launches = Launches(engine)
    engine.runtime.graphs = Graphs(torch.float32, lambda: launches.capture)
    return engine, [Text(LEAD), *chunks[::-1]], launches


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@pytest.mark.parametrize(
    ("method", "question", "graphs"),
    [(CacheBlend(), 20, 3), (EPIC(k=32), 20, 1), (Reposition(), 140, 1), (Method(), 20, 1)],
    ids=["cacheblend", "epic", "long question", "nothing stored"],
)
def test_a_request_makes_under_100_eager_launches_at_32_layers(deep, method, question, graphs):
    engine, stored, launches = deep
    prompt = Prompt([*stored, Text(random_ids(question, 9))])
    eager, replayed = launches.of(lambda: engine.prefill(prompt, method, keep=False))
    print(f"{method}: {eager} eager launches and {replayed} graphs")
    assert eager + replayed < 100 and replayed == graphs


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@pytest.mark.parametrize(
    "method", [DriftBlend(match="chunks"), DriftBlend(match="chunks", probe=False), Distilled()], ids=repr
)
def test_our_own_methods_make_fewer_eager_launches_than_the_stock_model(deep, method, tmp_path):
    engine, stored, launches = deep
    if isinstance(method, Distilled):
        method = with_random_weights(method, engine, tmp_path / "weights")
    prompt = Prompt([*stored, Text(random_ids(140, 9))])
    with engine.runtime.eagerly():
        engine.warm(prompt, method)
    eager, replayed = launches.of(lambda: engine.prefill(prompt, method, keep=False))
    print(f"{method}: {eager} eager launches and {replayed} graphs")
    assert eager + replayed < 700


def test_the_stock_model_makes_over_1000_launches_by_the_same_count(deep):
    engine, _, launches = deep
    eager, _ = launches.of(lambda: stock_prefill(engine.model, A))
    print(f"stock: {eager} eager launches")
    assert eager > 1000


def test_a_pass_with_much_work_in_each_layer_is_not_padded(gathering, monkeypatch):
    engine = with_programs(Engine(stock_model(num_hidden_layers=6), store=STORE))
    half = len(REQUEST.ids) // 2 * engine.runtime.architecture.layers[0].row_flops
    monkeypatch.setattr("chunkreuse.engine.forward.replay_gathering.MOST_LAYER_FLOPS", half)
    engine.warm(HISTORY, CacheBlend(0.1))
    assert engine.prefill(REQUEST, CacheBlend(0.1)).replayed
    assert not engine.full_prefill(REQUEST.ids).replayed
