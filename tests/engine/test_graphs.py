"""Capture and replay, with Triton's kernels in its interpreter."""

import pytest
import torch
from derive import ANSWER, LEAD, QUESTION, A, B, C, stitched
from recording import Capture, Recording
from serving import HISTORY, REQUEST, TOLERANCE, distance, sized
from tiny import save_tiny

from chunkreuse import Chunk, Engine, InputError, Prompt, Text
from chunkreuse.baselines import EPIC, ProphetKV, Reposition
from chunkreuse.engine import graphs, startup
from chunkreuse.measure.timer import once_captured
from chunkreuse.methods import CacheBlend, DriftBlend, Prefix

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="scripts/gpu_check.py checks real graphs")


def captured(monkeypatch, capture, **options):
    monkeypatch.setattr(startup, "_new_capture", lambda device: capture)
    return sized(40, kernels="triton", num_hidden_layers=2, eos_token_id=None, **options)


def warm(engine, method):
    """Not in place, where the interpreter takes seconds over so many rows."""
    with pytest.MonkeyPatch.context() as patch, engine.runtime.eagerly():
        patch.setattr("chunkreuse.engine.forward.in_place.MOST_ROWS", 0)
        engine.warm(HISTORY, method)


def test_a_few_recorded_shapes_serve_other_requests(monkeypatch):
    capture = Capture()
    engine, plain = captured(monkeypatch, capture), sized(40, num_hidden_layers=2, eos_token_id=None)
    prompts = [REQUEST, Prompt([Chunk(B), Chunk(C), Text(QUESTION[:5])]), Prompt([Text(LEAD), Chunk(A)])]
    methods, answers = [CacheBlend(0.3), Reposition(), Reposition()], []
    for each in engine, plain:
        warm(each, Reposition())
        answers.append(each.generate_batch(prompts, methods, 3))
    assert answers[0] == answers[1]
    for prompt in prompts[:2]:
        ours, theirs = (each.prefill(prompt, Reposition()) for each in (engine, plain))
        assert distance(ours.logits, theirs.logits) < TOLERANCE and ours.flops == theirs.flops
        assert ours.replayed and not theirs.replayed and ours.attention == "paged triton"
    derived = stitched(engine.model, [(B, True), (C, True), (QUESTION[:5], False)])
    assert distance(engine.force(ours, ANSWER), derived.logits(ANSWER)) < TOLERANCE
    assert len(capture.recordings) == 3  # of 1, 4 and 8 rows


@pytest.mark.parametrize("method", [CacheBlend(0.3), EPIC(k=6), ProphetKV(0.3)], ids=repr)
def test_a_repair_that_was_captured_on_one_request_serves_another(monkeypatch, method):
    capture = Capture()
    engine, plain = captured(monkeypatch, capture), sized(40, num_hidden_layers=2, eos_token_id=None)
    monkeypatch.setattr("chunkreuse.engine.forward.in_place.MOST_ROWS", 0)
    for each in engine, plain:
        warm(each, method)
    engine.prefill(REQUEST, method, keep=False)
    captures = len(capture.recordings)
    other = Prompt([Text(LEAD), Chunk(B), Chunk(C), Chunk(A), Text(QUESTION[:0:-1])])
    ours, theirs = (each.prefill(other, method, keep=False) for each in (engine, plain))
    assert ours.replayed and len(capture.recordings) == captures
    assert (ours.usage, ours.flops) == (theirs.usage, theirs.flops)
    assert distance(engine.force(ours, ANSWER[:2]), plain.force(theirs, ANSWER[:2])) < TOLERANCE


def test_the_reference_is_replayed_too(monkeypatch):
    engine = captured(monkeypatch, Capture())
    monkeypatch.setattr("chunkreuse.engine.forward.in_place.MOST_ROWS", 0)
    timing = engine.full_prefill(REQUEST.ids)
    assert timing.replayed and timing.attention.startswith("sdpa")
    with engine.runtime.eagerly():
        assert not engine.full_prefill(REQUEST.ids).replayed


def test_a_trial_is_repeated_until_it_captures_nothing(monkeypatch):
    capture = Capture()
    engine = captured(monkeypatch, capture)
    sizes = [1, 2, 2, 8]  # of the prompt in each trial

    def trial():
        engine.full_prefill(tuple(A[: sizes.pop(0)]))
        return len(sizes)

    engine.runtime.graphs.forget()
    assert once_captured(engine, trial) == 1
    assert once_captured(sized(40), sizes.pop) == 8  # with no graphs, it runs once


def test_dropped_graphs_take_their_memory_pool_with_them():
    captures = []
    cache = graphs.Graphs(torch.float32, lambda: captures.append(Capture()) or captures[-1])
    for _ in range(2):
        assert cache.run(cache.program("one", lambda: lambda pause: torch.ones(2))).tolist() == [1, 1]
        cache.forget()
    assert [len(capture.recordings) for capture in captures] == [1, 1, 0]


def test_only_the_most_recently_used_programs_are_kept(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_PROGRAMS", 2)
    capture = Capture()
    cache = graphs.Graphs(torch.float32, lambda: capture)
    captured_so_far = []
    for key in "abacab":
        cache.run(cache.program(key, lambda: lambda pause: torch.ones(2)))
        captured_so_far.append(len(capture.recordings))
    assert captured_so_far == [1, 2, 2, 3, 3, 4]


def test_a_bucket_is_one_of_a_few_sizes_and_wastes_little():
    assert [graphs.bucket(n) for n in (0, 1, 3, 17, 33, 140, 1025, 8212)] == [
        0,
        1,
        4,
        32,
        64,
        160,
        1088,
        8704,
    ]
    assert all(n <= graphs.bucket(n) <= 1.0625 * n for n in range(512, 20_000))


def frozen(program):
    logits = program(lambda: None).clone()
    return lambda pause: logits


def test_a_graph_that_differs_from_the_eager_pass_is_not_used(monkeypatch):
    with pytest.warns(UserWarning, match="CUDA graphs are off.*from the eager pass"):
        engine = captured(monkeypatch, frozen)
    plain, prompt = sized(40, num_hidden_layers=2, eos_token_id=None), Prompt([Text(LEAD)])
    assert engine.generate(prompt, Prefix(), 3) == plain.generate(prompt, Prefix(), 3)
    assert not engine.prefill(prompt, Prefix()).replayed


def test_a_model_that_waits_for_the_device_runs_eagerly(monkeypatch):
    with pytest.warns(UserWarning, match="CUDA graphs are off.*cannot be captured"):
        engine = captured(monkeypatch, Capture(), rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert not engine.runtime.graphs.working


@pytest.fixture(scope="module")
def eager():
    engine = sized(60, kernels="triton")
    engine.runtime.graphs = None
    return engine


@pytest.mark.parametrize("method", [Reposition(), CacheBlend(0.3), DriftBlend(0.3, match="chunks")], ids=repr)
def test_an_eager_pass_never_waits_between_layers(eager, method):
    warm(eager, method)
    layers, borders = eager.model.model.layers, []
    with (
        Recording() as recording,
        layers[0].register_forward_pre_hook(lambda *_: borders.append(len(recording.calls))),
        layers[-1].register_forward_hook(lambda *_: borders.append(len(recording.calls))),
    ):
        eager.generate_batch([REQUEST] * 2, [method, Reposition()], 2)
    passes = list(zip(borders[::2], borders[1::2], strict=True))
    assert len(passes) >= 2 and recording.waits
    assert not [wait for wait in recording.waits for start, end in passes if start < wait < end]


def test_the_calls_of_a_decoding_pass_do_not_grow_with_the_batch(eager):
    warm(eager, Reposition())
    counts, layer = [], eager.model.model.layers[1]
    with (
        Recording() as recording,
        layer.register_forward_pre_hook(lambda *_: counts.append(-len(recording.calls))),
        layer.register_forward_hook(lambda *_: counts.append(counts.pop() + len(recording.calls))),
    ):
        for size in 2, 3:
            eager.generate_batch([Prompt([Chunk(C), Chunk(A)])] * size, Reposition(), 2)
    assert len(counts) == 4 and len(set(counts)) == 1


def test_kernels_are_chosen_at_load(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, num_hidden_layers=1)
    assert Engine.from_pretrained(folder, kernels="triton").runtime.kernels.triton
    assert not Engine.from_pretrained(folder).runtime.kernels.triton
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(InputError, match="needs a CUDA device"):
        Engine.from_pretrained(folder, kernels="triton")
