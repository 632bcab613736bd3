"""llama.cpp as the benchmark's peer. Most tests need `llama-server` on PATH, and none asserts a speed."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest
import torch
from pytest import approx
from tiny import random_ids, save_tiny, tiny_model

from chunkreuse import Engine
from chunkreuse.benchmark import llamacpp
from chunkreuse.benchmark.llamacpp_peer import DECODE, EXACT, FULL, REUSE, Peer, Work, fastest
from chunkreuse.benchmark.llamacpp_server import PROGRAM, Setting, serve
from chunkreuse.cli.benchmark import main

SMALL = (
    "--device cpu --cases prefix --chunks 2 --chunk-tokens 30 --question-tokens 7 --new-tokens 3 --repeats 2"
)
HEADS = {"hidden_size": 128, "head_dim": 32}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def write_gguf(monkeypatch):
    pytest.importorskip("gguf")
    if shutil.which(PROGRAM) is None:
        pytest.skip("llama.cpp is not installed")
    from chunkreuse.benchmark.gguf_file import write_gguf

    monkeypatch.setattr("chunkreuse.benchmark.llamacpp_server.SETTLE_SECONDS", 0.005)
    yield write_gguf
    assert not servers_of(psutil.Process())


@pytest.fixture
def model_file(write_gguf, tmp_path):
    write_gguf(tiny_model(**HEADS), tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@pytest.fixture
def run(tmp_path):
    def run(*options, **model):
        folder = save_tiny(tmp_path / "model", **HEADS | model)
        main([*SMALL.split(), "--model", folder, "--json", str(tmp_path / "out.json"), *map(str, options)])
        return json.loads((tmp_path / "out.json").read_text())

    return run


def servers_of(process):
    return [child for child in process.children() if child.name() == PROGRAM]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_without_llamacpp_one_line_says_so(run, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = run()
    assert report["prefill"] and report["llamacpp"] == {"absent": "llama-server is not on PATH"}
    assert "llama.cpp is not compared: llama-server is not on PATH\n" in capsys.readouterr().out


def test_without_gguf_the_extra_is_named(run, monkeypatch):
    monkeypatch.setattr(llamacpp, "PROGRAM", sys.executable)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "chunkreuse[llamacpp]" in run()["llamacpp"]["absent"]


@pytest.mark.parametrize(
    ("options", "message"), [("--gguf missing", "not a file"), ("decode --gguf x", "only the prefill mode")]
)
def test_bad_options_are_named(options, message):
    with pytest.raises(SystemExit, match=message):
        main(options.split())


def test_each_job_gets_its_own_fastest_setting(monkeypatch):
    def made_up(peer, setting, work):
        slow_kv = 10 if setting.kv_type == "f16" else 0
        flash = setting.flash_attention == "on"
        return {
            FULL: slow_kv + 5 - flash - setting.batch / 4096,
            REUSE: slow_kv + flash,
            DECODE: -slow_kv - flash,
        }

    monkeypatch.setattr(Peer, "_trial", made_up)
    trials = Peer(None, None, None, Work(range(1000), 20, 8)).trials()
    best = [fastest(trials, job) for job in (FULL, REUSE, DECODE)]
    assert best == [Setting("on", "f32", 2048), Setting("off", "f32", 512), Setting("on", "f16", 512)]


@pytest.mark.usefixtures("write_gguf")
def test_three_jobs_are_timed_beside_ours(run, capsys):
    (request,) = run()["llamacpp"]["requests"]
    pairs = [(row["job"], row["case"]) for row in request["rows"]]
    assert pairs == [(FULL, "nothing_stored"), (REUSE, "reposition"), (REUSE, "prefix"), (DECODE, "decode")]
    for row in request["rows"]:
        rounds = zip(row["ms"]["samples"], row["llamacpp_ms"]["samples"], strict=True)
        assert row["speedup"]["samples"] == approx([theirs / ours for ours, theirs in rounds])
        assert len(row["ms"]["samples"]) == 2
        tried = {setting: times[row["job"]] for setting, times in request["trials_ms"].items()}
        assert tried[row["setting"]] == min(tried.values())
    assert request["exact_logit_error"] < 1e-4
    assert f"Against llama.cpp {request['build']} on 67 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "options", "dtype", "limit"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, torch.float32, 1e-4),
        ("llama", {"rope_parameters": LLAMA_3}, torch.float32, 1e-4),
        ("mistral", {}, torch.float32, 1e-4),
        ("qwen2", {}, torch.float32, 1e-4),
        ("qwen3", {}, torch.float32, 1e-4),
        ("llama", {"initializer_range": 0.05}, torch.float16, 5e-3),
        ("llama", {"initializer_range": 0.05}, torch.bfloat16, 3e-2),
    ],
)
def test_a_written_file_is_the_same_model(write_gguf, tmp_path, family, options, dtype, limit):
    model = tiny_model(family, **HEADS | options)
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases start all alike
            weight.data += 0.1 * torch.randn_like(weight)
        weight.data = weight.data.to(dtype)
    write_gguf(model, tmp_path / "model.gguf")
    with ExitStack() as stack:
        peer = Peer(stack, Engine(model), tmp_path / "model.gguf", Work(random_ids(90, 0), 5, 2))
        assert peer.require_same_model() < limit


def test_a_users_file_is_timed_only_if_it_is_our_model(run, model_file):
    assert "requests" in run("--gguf", model_file)["llamacpp"]
    refusals = {
        "does not compute what our model does": run("--gguf", model_file, rms_norm_eps=1e-3),
        "holds F32 weights, and ours are BF16": run("--gguf", model_file, "--dtype", "bfloat16"),
        "vocabulary is not our model's": run("--gguf", model_file, vocab_size=200),
    }
    model_file.write_bytes(b"not a model")
    refusals["not a whole GGUF file"] = run("--gguf", model_file)
    for message, report in refusals.items():
        assert list(report["llamacpp"]) == ["absent"] and message in report["llamacpp"]["absent"]


@pytest.mark.usefixtures("write_gguf")
def test_another_family_asks_for_a_file(run):
    assert "give one with --gguf" in run(model_type="gemma2")["llamacpp"]["absent"]


def test_a_server_listens_on_loopback_is_suspended_when_idle_and_ends_with_an_error(model_file):
    with pytest.raises(KeyboardInterrupt), serve(model_file, EXACT, 1, 64) as server:
        server.prefill_ms(random_ids(20, 0))
        process = psutil.Process(server.process.pid)
        assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
        assert eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        raise KeyboardInterrupt
    assert not process.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_a_killed_benchmark_leaves_no_server(model_file):
    program = (
        "import sys; from chunkreuse.benchmark.llamacpp_server import Setting, serve\n"
        "with serve(sys.argv[1], Setting('off', 'f32', 512), 1, 64) as server:\n"
        "    print(server.process.pid, flush=True); input()"
    )
    command = [sys.executable, "-c", program, model_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as benchmark:
        server = psutil.Process(int(benchmark.stdout.readline()))
        benchmark.kill()
    assert eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
