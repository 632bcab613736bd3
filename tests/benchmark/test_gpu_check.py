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

from chunkreuse.benchmark import CASES, gpu_check
from chunkreuse.benchmark.cases import Shape
from chunkreuse.benchmark.engine_checks import FAMILIES, family_rows
from chunkreuse.benchmark.kernels import RandomLayer
from chunkreuse.benchmark.method_checks import METHODS, method_rows
from chunkreuse.kernels.attention import attention
from chunkreuse.kernels.codec import CODECS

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
    timed = [row["case"] for row in report["kernels"] + report["prefill"]]
    assert timed == ["gather", "attention", "paged", *CASES]


@pytest.fixture
def kernels_only(monkeypatch):
    monkeypatch.setattr(gpu_check, "FAMILIES", {})
    monkeypatch.setattr(gpu_check, "METHODS", {})
    monkeypatch.setattr(gpu_check, "tier_rows", lambda *_: [])
    monkeypatch.setattr("chunkreuse.benchmark.kernels.CODECS", {"int4": CODECS["int4"]})


def failed(report):
    return {row["check"].partition(": ")[0] for row in report["checks"] if not row["ok"]}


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


def test_a_family_that_reads_the_wrong_state_fails(monkeypatch):
    from chunkreuse.engine.hooks.request import Request

    def halved(request, slot, real=Request.states_at):
        states = real(request, slot)
        return states if slot < 16 else [tuple(part / 2 for part in state) for state in states]

    monkeypatch.setattr(Request, "states_at", halved)  # past the self-check's slots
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
    report = gpu_check.check(LAYER, True, [FIRST, SECOND])
    assert report["passed"] and not report["skipped"]
    assert f"engine, on {FIRST} and {SECOND}, through the kernels" in [r["check"] for r in report["checks"]]
    assert {"gather", "paged, int4"} < {r["check"] for r in report["checks"] if str(SECOND) in r["setting"]}


@without_a_gpu
@pytest.mark.usefixtures("second_device_only")
def test_a_launch_on_the_wrong_device_fails_and_a_missing_accelerate_is_named(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_of", nullcontext)
        patch.setattr(gpu_check, "find_spec", lambda name: None)
        report = gpu_check.check(LAYER, True, [FIRST, SECOND])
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
