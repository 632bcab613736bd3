"""Run a sweep's jobs here, or hand them to one of Hydra's launchers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from chunkreuse.experiment.compose import Sweep
from chunkreuse.experiment.devices import candidates
from chunkreuse.experiment.job import one_line, run_job
from chunkreuse.experiment.plan import Config, digest, make_plan
from chunkreuse.experiment.records import read_summary
from chunkreuse.experiment.resume import Resumption


@dataclass(frozen=True)
class Worker:
    """What a launcher sends to another process. Plain data: a user's class cannot be imported there yet."""

    jobs: list[tuple[Config, dict[str, Any], dict[str, str], Resumption]]  # config, labels, files and run
    sweep: str

    def __call__(self, _: DictConfig) -> str | None:
        config, labels, files, resumption = self.jobs[HydraConfig.get().job.num]
        plan = replace(make_plan(config), labels=labels)
        vars(plan).update(files=files, resumption=resumption)  # as the launch found them
        return run_job(plan, self.sweep)


def launch(app: Hydra, sweep: Sweep) -> list[str | None]:
    """For each job, why it failed, or None."""
    plans, launcher = sweep.plans, sweep.root.hydra.launcher
    name = f"sweep-{digest(sorted({plan.id for plan in plans}), 8)}"
    if launcher._target_.endswith(".BasicLauncher"):
        # Jobs on one model, and then on one task, go together: they share the engine and its stored KV.
        engines = [(plan.model, plan.store) for plan in plans]
        tasks = [plan.config["task"] for plan in plans]
        order = sorted(range(len(plans)), key=lambda i: (engines.index(engines[i]), tasks.index(tasks[i])))
        failures = {i: run_job(plans[i], name) for i in order}
        return [failures[i] for i in range(len(plans))]

    if launcher.get("n_jobs") == -1:  # joblib's default is a job for each core, which spoils timings
        spread = any(plan.model.device_map is not None for plan in plans)  # such a job may take every GPU
        devices = {device for plan in plans for device in candidates(plan.model.device)}
        launcher.n_jobs = 1 if spread else len(devices)
    worker = Worker([(plan.config, plan.labels, plan.files, plan.resumption) for plan in plans], name)
    context = HydraContext(config_loader=app.config_loader, callbacks=Callbacks(sweep.root))
    plugin = Plugins.instance().instantiate_launcher(context, worker, sweep.root)
    try:
        return [result.return_value for result in plugin.launch(sweep.overrides, initial_job_idx=0)]
    except Exception as error:  # a worker was killed, or none could start: the folders know what finished
        cause = f"unfinished when the launcher stopped: {one_line(error)}"
        summaries = [read_summary(plan.folder) for plan in plans]
        return [None if summary and summary["finished"] else cause for summary in summaries]
