"""The comparison of `distilled` with its rivals: its tables and figures."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import runs
from matplotlib.figure import Figure
from runs import Records, against_reference, column, mean, ratio, speedup
from tables import BY_CHUNKS, UNREPAIRED, judged, table

from chunkreuse.experiment.records import group
from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report import drawing
from chunkreuse.report.formats import Table
from chunkreuse.report.names import PLAIN, renamed

HEADLINE = ("reposition", "cacheblend", "epic", "prophetkv", "infoflow", BY_CHUNKS, UNREPAIRED, "distilled")


def _name(label: str) -> str:
    return renamed(re.sub(r" weights=\S+", "", label.replace(BY_CHUNKS, "driftblend")), PLAIN).replace(
        "encode_after=", "after "
    )


def _judged(labels: Sequence[str] = ()) -> dict[str, Records]:
    """By label, closest first. By default, all that ran on the small model."""
    small = {job.label for job in runs.jobs("judge") if "135M" in job.config["model"]["name"]}
    found = {label: judged(label) for label in labels or sorted(small)}
    return dict(sorted(found.items(), key=lambda pair: sum(column(pair[1], "kl"))))


def rival_tables() -> Iterator[Table]:
    minutes = {run["name"]: _core_minutes(run["training"]) for run in runs.trainings("training")}
    rows: list[list[Any]] = []
    for label, records in _judged().items():
        share = None if label == "distilled" else ratio(judged("distilled"), records)
        stored = runs.stored_kib(records) if column(records, "stored_bytes") and label != "llamacpp" else None
        costs = speedup(records, "flops").mean, stored, minutes.get(label.split()[0])
        rows.append([_name(label), mean(records, "kl"), share, *costs])
    yield table(
        "rivals", "method, KL, distilled / it, FLOP speed-up, KiB a token, core-minutes of training", rows
    )
    rows = [
        [_name(label), mean(records, "kl"), against_reference(records), speedup(records, "flops").mean]
        for label, records in _judged(HEADLINE).items()
    ]
    yield table("headline", "method, KL, F1 - full, FLOP speed-up", rows)
    rows = []
    for run in runs.trainings("tuning"):
        (_, before), (_, after) = run["training"]["validation_kl"]
        setting = run["method"]["options"]["encode_after"], f"{run['training']['lr']:g}"
        rows.append([run["method"]["class"], *setting, before, after])
    yield table("tuning", "method, stored after, rate, KL untrained, after 100 steps", sorted(rows))


def _core_minutes(training: dict[str, Any]) -> int:
    (threads,) = re.findall(r"(\d+) thread", training["hardware"])
    return round(training["seconds"] * int(threads) / 60)


def against_flops(labels: Sequence[str] = ()) -> Figure:
    figure, (axes,) = drawing.grid(1, 6.5, 6.5, 3.8)
    legend: drawing.Legend = {}
    for index, (name, alike) in enumerate(
        group(_judged(labels).items(), lambda pair: _series(pair[0])).items()
    ):
        dots = [
            drawing.Dot(speedup(records, "flops"), kl) for _, records in alike if (kl := mean(records, "kl"))
        ]
        legend |= drawing.curve(axes, name, dots, index)
    axes.set(xscale="log", yscale="log", xlabel="FLOP speed-up", ylabel="Mean KL, nats")
    for axis in axes.xaxis, axes.yaxis:
        drawing.log_ticks(axis)
    return drawing.finish(figure, legend)


def _series(label: str) -> str:
    return re.sub(r" ratio=\S+", "", _name(label))


def validation() -> Figure:
    figure, (axes,) = drawing.grid(1, 4.5, 4.5, 2.6)
    legend: drawing.Legend = {}
    for index, run in enumerate(runs.trainings("training")):
        points = run["training"]["validation_kl"]
        dots = [drawing.Dot(Estimate(1, x, None, None), Estimate(1, y, None, None)) for x, y in points]
        legend |= drawing.curve(
            axes, _name(run["name"]) + " at ratio 0.15" * (run["name"] == "distilled"), dots, index
        )
    axes.set(yscale="log", xlabel="Examples trained on", ylabel="Validation KL, nats")
    drawing.log_ticks(axes.yaxis)
    return drawing.finish(figure, legend)
