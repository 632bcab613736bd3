"""Config files, a user's own, and what is refused before a model loads."""

# ruff: noqa: F811
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest
from hydra.plugins.launcher import Launcher
from hydra.utils import instantiate
from runs import lab, saved_model  # noqa: F401

from chunkreuse import Engine
from chunkreuse.experiment import engines
from chunkreuse.experiment.compose import compose_sweep, session
from chunkreuse.experiment.plan import make_plan

ROOT = Path(str(files("chunkreuse.conf")))
CONFIGS = sorted(path.relative_to(ROOT).with_suffix("") for path in ROOT.glob("*/**/*.yaml"))


@pytest.fixture
def no_model(monkeypatch):
    engines.unload()
    monkeypatch.setattr(Engine, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))


@pytest.mark.parametrize("config", CONFIGS, ids=Path.as_posix)
def test_every_config_file_is_instantiated(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.xml").touch()
    group = config.parent.as_posix()
    overrides = [f"{group}={config.name}"]
    text = (ROOT / f"{config}.yaml").read_text()
    if group == "task":
        overrides += [f"task.{key}=data.xml" for key in ("path", "schema") if f"\n{key}:" in text]
    if "\nweights: null" in text:
        monkeypatch.setattr("chunkreuse.methods.Trainable.weights_file", SimpleNamespace(sha256="any"))
    if group == "experiment":  # its data files are the user's to supply
        monkeypatch.setattr("chunkreuse.experiment.plan._require_data", lambda _: None)
    with session() as app:
        sweep = compose_sweep(app, overrides, multirun=True)
    assert sweep.root.hydra.runtime.choices[group] == config.name
    if group == "hydra/launcher":
        assert isinstance(instantiate(sweep.root.hydra.launcher), Launcher)
    for plan in sweep.plans:
        again = make_plan(dict(plan.config))
        assert (again.method, again.task, again.id) == (plan.method, plan.task, plan.id)
    if group in ("method", "task", "store"):
        assert sweep.plans[0].labels[group]["name"] == config.name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method.ratoi=0.3"], "method.ratoi: did you mean method.ratio?"),
        (["+method.ratoi=0.3"], "method.ratoi: did you mean method.ratio?"),
        (["+timing.repeat=3"], "did you mean timing.repeats?"),
        (["ouput_dir=x"], "did you mean output_dir?"),
        (["-m", "method.ratio=0.1,1.5"], "between 0 and 1"),
        (["method.ratio=half"], "'half'"),
        (["method.ratio=0.1,0.3"], "add -m"),
        (["-m", "method=pie,prefix", "method.ratio=0.3"], "unknown config key method.ratio"),
        (["-m", "method=cacheblend,prefix", "method.ratoi=0.1,0.3"], "did you mean method.ratio?"),
        (["method=prefix", "method.ratio=0.3"], "unknown config key method.ratio"),
        (["task=stream", "shard.count=2"], "cannot be sharded"),
        (["task=stream", "timing.repeats=2"], "0 or 1"),
        (["task=stream", "task.source=hotpot"], "hotpotqa"),
        (["task=stream", "task.source=code_edit", "task.passages=3"], "has no passages"),
        (["task=stream", "task.source=documents"], "needs a path"),
        (["task=ruler", "task.kinds=niah_single_2"], "give task.path=FOLDER"),
        (["method=cachblend"], "choose from"),
        (["task.path=absent.json"], "absent.json does not exist"),
        (["task.limit=0"], "task.limit"),
        (["timing.repeats=-1"], "timing.repeats"),
        (["shard.index=2", "shard.count=2"], "below shard.count"),
        (["model.dtype=fp16"], "float16"),
        (["model.device=cuda:99"], "this machine has only"),
        (["cost.read=-1"], "cost.read"),
        (["wandb.project=a/b"], "wandb.project"),
        (["method._target_=absent.Mine"], "cannot import absent.Mine"),
        (["method._target_=pathlib.Path"], "not a subclass of Method"),
        (["output_dir=toys.py"], "toys.py"),
        (["hydra/launcher=joblib"], "add -m"),
        (["ratio"], "write key=value"),
    ],
)
def test_bad_config_is_refused_in_a_line_before_the_model_loads(lab, no_model, overrides, message):
    assert lab.call(*overrides) != 0
    assert message in lab.err and lab.err.count("\n") == 1


def test_a_users_method_joins_a_sweep_by_yaml_or_by_override(lab):
    Path("method").mkdir()
    Path("method/mine.yaml").write_bytes(b"\xef\xbb\xbf_target_: toys.Mine\r\nstrength: 2\r\n")
    assert lab.run("-m", "method=mine,prefix", "task.limit=1").keys() == {"mine", "prefix"}
    jobs = lab.run("-m", "method._target_=toys.Mine,chunkreuse.methods.CacheBlend", "task.limit=1", into="b")
    assert jobs["Mine"].records[0]["reused"] == 0 < jobs["cacheblend"].records[0]["reused"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("timing:\n  repeats: 3\n".encode("utf-16"), "not UTF-8"),
        (b"timing:\n  repeats: 3\n", "@package _global_"),
        (b"# @package _global_\ntiming:\n\trepeats: 3\n", "line 3"),
        (b"# @package _global_\ntimming:\n  repeats: 3\n", "did you mean timing?"),
    ],
)
def test_a_malformed_file_of_the_users_is_refused(lab, no_model, content, message):
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_bytes(content)
    assert lab.call("experiment=mine") == 2 and message in lab.err


def test_an_experiment_file_defines_a_sweep(lab):
    Path("experiment").mkdir()
    sweep = "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      method.ratio: 0.1,0.2\n"
    Path("experiment/mine.yaml").write_text(f"# @package _global_\n{sweep}")
    assert lab.run("experiment=mine", "task.limit=1").keys() == {
        "cacheblend ratio=0.1",
        "cacheblend ratio=0.2",
    }


def test_a_users_file_with_a_built_in_name_is_refused(lab, no_model):
    Path("conf/method").mkdir(parents=True)
    Path("conf/method/prefix.yaml").write_text("_target_: toys.Mine\n")
    assert lab.call("method=prefix") == 2 and "give it another name" in lab.err


def test_a_job_is_known_by_its_resolved_config(lab, no_model):
    def ids(*overrides):
        with session() as app:
            return [plan.id for plan in compose_sweep(app, lab.arguments(*overrides), True).plans]

    assert len(ids("method.ratio=1,1.0")) == 1
    assert ids() == ids("method.ratio=0.15", "output_dir=elsewhere", "wandb.project=other")
    assert len({*ids(), *ids("method.ratio=0.3"), *ids("task.limit=2"), *ids("timing.repeats=1")}) == 4
    assert lab.call("--check", "method.ratio=0.3") == 0 and "ratio: 0.3" in lab.out
    assert not Path("outputs").exists()


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_an_option_goes_to_the_methods_that_have_it_and_the_others_run_once(lab, launcher):
    swept = "method=prefix,cacheblend,epic", "method.ratio=0.05,0.3", "method.k=2", "task.limit=1"
    jobs = lab.run("-m", f"hydra/launcher={launcher}", *swept)
    assert sorted(jobs) == ["cacheblend ratio=0.05", "cacheblend ratio=0.3", "epic k=2", "prefix"]
    assert "method.ratio does not apply to prefix, epic" in lab.err
    assert lab.one("method=prefix", "task.limit=1", into="alone").id == jobs["prefix"].id
