"""The GPU check, in Triton's interpreter and on made-up devices."""

import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from fake_devices import FIRST, SECOND, fake_devices

from chunkreuse import Engine
from chunkreuse.baselines import Reposition
from chunkreuse.benchmark import CASES, gpu_check
from chunkreuse.benchmark.cases import Shape
from chunkreuse.benchmark.engine_checks import FAMILIES, POOL, bf16_rows, family_rows, random_model
from chunkreuse.benchmark.gpu_report import Report
from chunkreuse.benchmark.kernels import RandomLayer
from chunkreuse.benchmark.method_checks import METHODS, method_rows
from chunkreuse.engine.kv.request_kv import RequestKV
from chunkreuse.kernels.attention import attention
from chunkreuse.kernels.codec import CODECS
from chunkreuse.kernels.rotation import Rotation

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
LAYER = RandomLayer(48, 2, 1, 16, torch.float32, FIRST)
BARE = """
import gc, runpy, sys
gc.disable()  # for speed
absent = "hydra omegaconf wandb datasets matplotlib rapidfuzz rouge_score peft accelerate scipy torchao"
sys.modules.update(dict.fromkeys(absent.split()))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
import chunkreuse.benchmark.modes
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("chunkreuse")), sep="\\n")
"""
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")


def test_the_gpu_check_runs_from_a_bare_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for folder in ("reuse", "kernels", "baselines", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    options = ["scripts/gpu_check.py", "--tiny", "--repeats", "1", "--json", "out.json"]
    done = subprocess.run(
        [sys.executable, "-c", BARE, *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    files = [line for line in done.stdout.splitlines() if line.endswith(".py")]
    assert files and all(Path(file).is_relative_to(tmp_path.resolve()) for file in files)
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["passed"] and "NOT CHECKED: two devices, since this machine has no GPU" in done.stdout
    names = {row["check"] for row in report["checks"]}
    assert {f"{kernel}, {codec}" for kernel in ("gather", "paged") for codec in CODECS} < names
    assert {f"{family}, prefix, against stock" for family in FAMILIES} < names
    assert any("latent" in row["setting"] for row in report["checks"])
    assert sum("bfloat16" in row["setting"] for row in report["checks"]) == 4
    assert "NOT CHECKED: Distilled's speed, since peft is not installed" in done.stdout
    timed = [row["case"] for row in report["kernels"] + report["prefill"]]
    assert timed == ["gather", "attention", "paged", *CASES]


@pytest.fixture
def kernels_only(monkeypatch):
    monkeypatch.setattr(gpu_check, "FAMILIES", {})
    monkeypatch.setattr(gpu_check, "METHODS", {})
    for rows in "tier_rows", "bf16_rows", "small_model_replay_rows":
        monkeypatch.setattr(gpu_check, rows, lambda *_: [])
    monkeypatch.setattr("chunkreuse.benchmark.kernels.CODECS", {"int4": CODECS["int4"]})


def failed(report):
    return {row["check"].partition(": ")[0] for row in report["checks"] if not row["ok"]}


def checked_on(gpus):
    report = Report(None, {})
    gpu_check.check(report, LAYER, True, gpus)
    return report.finish()


@pytest.mark.usefixtures("kernels_only")
def test_a_wrong_kernel_fails_and_nothing_is_timed(monkeypatch, capsys):
    from chunkreuse.kernels import attention_triton, paged, paged_triton

    def ignores_sinks(readers, layers, heads):
        return paged.paged(readers, [replace(spec, sinks=None) for spec in layers], heads)

    monkeypatch.setattr(attention_triton, "attention", lambda *args: attention(*args[:-1], None))
    monkeypatch.setattr(paged_triton, "paged", ignores_sinks)
    report = gpu_check.run(tiny=True, repeats=1)
    assert failed(report) == {"attention, window and soft cap", "paged, window and sinks"}
    assert not report["passed"] and "prefill" not in report and "FAILED" in capsys.readouterr().out


@pytest.fixture
def timings_only(kernels_only, monkeypatch):
    for rows in "error_rows", "speed_rows":
        monkeypatch.setattr(gpu_check, rows, lambda *_: [])
    monkeypatch.setattr(gpu_check, "CASES", ["prefix"])


@pytest.mark.usefixtures("timings_only")
def test_distilled_is_timed_and_labelled_untrained():
    report = gpu_check.run(tiny=True, repeats=1)
    _, row = report["prefill"]
    assert report["passed"] and row["case"] == "distilled (untrained)"
    assert row["usage"] == {"reused": 28, "recomputed": 4, "new": 3}


@pytest.mark.usefixtures("timings_only")
def test_a_killed_run_leaves_what_it_had_and_has_not_passed(monkeypatch, tmp_path):
    path = tmp_path / "out.json"
    seen = []
    monkeypatch.setattr(gpu_check, "distilled_rows", lambda *_: seen.append(path.read_text()) or [])
    gpu_check.run(tiny=True, repeats=1, path=path)
    midway = json.loads(seen[0])
    assert midway["passed"] is None and midway["running"] == "timing Distilled"
    assert [row["case"] for row in midway["prefill"] + midway["decode"]] == ["prefix", "decode"]
    assert json.loads(path.read_text())["passed"]


def test_a_fault_that_only_bf16_has_fails(monkeypatch):
    def wrong_in_bf16(rotation, keys, real=Rotation.apply_):
        if keys.dtype == torch.bfloat16 and len(keys) > 12:  # past the self-check's tokens
            return real(rotation.inverse(), keys)
        return real(rotation, keys)

    monkeypatch.setattr(Rotation, "apply_", wrong_in_bf16)
    rows = bf16_rows(torch.device("cpu"), Shape(2, 40, 3))
    assert "engine, reposition, against fp32" in [row["check"] for row in rows if not row["ok"]]


class Capture:
    """Stands in for a CUDA graph, in whose replay Python sees no operation. It can start to refuse."""

    refuses = False

    def __call__(self, program):
        if self.refuses:
            raise RuntimeError("it waits for the device")

        def replay(pause):
            with torch._C.DisableTorchFunction():
                return program(pause)

        return replay


@without_a_gpu
@pytest.mark.filterwarnings("ignore:CUDA graphs are off")
@pytest.mark.usefixtures("timings_only")
@pytest.mark.parametrize("falls_back", ["never", "at once", "while timed"])
def test_graphs_that_fall_back_to_eager_fail(monkeypatch, falls_back):
    capture = Capture()

    def timed(engine, *_):
        capture.refuses = falls_back == "while timed"
        engine.force(engine.prefill(Shape(1, 4, 1).request(engine), Reposition()), [5] * 12)  # a new shape
        return []

    monkeypatch.setattr("chunkreuse.engine.startup._new_capture", lambda device: capture)
    monkeypatch.setattr(gpu_check, "prefill_rows", timed)
    monkeypatch.setattr(gpu_check, "distilled_rows", lambda *_: [])
    capture.refuses = falls_back == "at once"
    engine = Engine(random_model("llama", num_hidden_layers=2), store=POOL, kernels="triton")
    report = Report(None, {})
    gpu_check.time_engine(report, engine, tiny=True, repeats=1, graphs=True)
    expected = {"never": [True] * 8, "at once": [False] * 4, "while timed": [True] * 4 + [False] * 4}
    assert [row["ok"] for row in report.data["checks"]] == expected[falls_back]
    assert report.finish()["passed"] == (falls_back == "never")


@pytest.mark.parametrize("name", METHODS)
def test_the_check_of_each_method_runs(name):
    (row,) = method_rows(name, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert row["ok"]


def test_a_family_that_reads_the_wrong_state_fails(monkeypatch):
    def halved(request, slot, real=RequestKV.states_at):
        states = real(request, slot)
        return states if slot < 16 else [tuple(part / 2 for part in state) for state in states]

    monkeypatch.setattr(RequestKV, "states_at", halved)  # past the self-check's slots
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = list(family_rows("qwen3_next", device, Shape(2, 16, 3)))
    assert [row["check"] for row in rows if not row["ok"]] == ["qwen3_next, prefix, against stock"]


@pytest.fixture
def second_device_only(kernels_only, monkeypatch):
    def on_the_second(layer, real=gpu_check.error_rows):
        return real(layer) if layer.device == SECOND else []

    monkeypatch.setattr(gpu_check, "error_rows", on_the_second)
    with fake_devices():
        yield


@without_a_gpu
@pytest.mark.usefixtures("second_device_only")
def test_with_two_devices_it_spreads_a_model_and_runs_each_kernel_on_the_second():
    report = checked_on([FIRST, SECOND])
    assert report["passed"] and not report["skipped"]
    assert f"engine, on {FIRST} and {SECOND}, through the kernels" in [r["check"] for r in report["checks"]]
    assert {"gather", "paged, int4"} < {r["check"] for r in report["checks"] if str(SECOND) in r["setting"]}


@without_a_gpu
@pytest.mark.usefixtures("second_device_only")
def test_a_launch_on_the_wrong_device_fails_and_a_missing_accelerate_is_named(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_of", nullcontext)
        patch.setattr(gpu_check, "find_spec", lambda name: None)
        report = checked_on([FIRST, SECOND])
    assert failed(report) == {f"kernels on {SECOND}"} and not report["passed"]
    printed = capsys.readouterr().out
    assert f"runs on {FIRST}, with tensors on {SECOND}" in printed
    assert "NOT CHECKED: a model on two devices, since accelerate is not installed" in printed


@without_a_gpu
def test_a_method_that_chooses_other_tokens_on_the_device_fails(monkeypatch):
    def score(self, layer):
        return layer.value_deviation() * (1 if layer.slots.device == SECOND else -1)

    with fake_devices():
        (same,) = method_rows("KVShare", SECOND)
        monkeypatch.setattr(METHODS["KVShare"], "score", score)
        (other,) = method_rows("KVShare", SECOND)
    assert same["ok"] and not other["ok"]


def test_every_method_with_a_config_is_checked():
    files = (ROOT / "conf/method").glob("*.yaml")
    targets = {yaml.safe_load(file.read_text()).get("_target_") for file in files} - {None}
    assert {target.rpartition(".")[2] for target in targets} == set(METHODS)
