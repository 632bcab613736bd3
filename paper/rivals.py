"""The comparison of `distilled` with its rivals: its tables and figures."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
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
OURS, BACKGROUND = (BY_CHUNKS, UNREPAIRED, "distilled"), " encode_after=background"


def _name(label: str) -> str:
    return renamed(label.replace(BY_CHUNKS, "driftblend").replace(BACKGROUND, ""), PLAIN)


def _judged(labels: Iterable[str]) -> dict[str, Records]:
    """By label, closest first."""
    found = {label: judged(label) for label in sorted(labels)}
    return dict(sorted(found.items(), key=lambda pair: sum(column(pair[1], "kl"))))


def _labels(levelled: bool) -> set[str]:
    """Ours, and the rivals at their defaults, or else given our stored context and FLOPs."""
    small = {runs.label_of(job) for job in runs.jobs("judge") if "135M" in job.config["model"]["name"]}
    return {label for label in small if (BACKGROUND in label) == levelled or label in OURS}


def _against(name: str, labels: Iterable[str]) -> Table:
    minutes = {run["name"]: _core_minutes(run["training"]) for run in runs.trainings("training/135m")}
    rows: list[list[Any]] = []
    for label, records in _judged(labels).items():
        chunked = label not in ("llamacpp", "pie")  # which compute moved passages as misses
        at, ours = (
            ("0", UNREPAIRED) if chunked and not any(column(records, "recomputed")) else ("0.15", "distilled")
        )
        share = [None, None] if label == ours else [ratio(judged(ours), records), at]
        stored = runs.stored_kib(records) if chunked else None
        costs = speedup(records, "flops").mean, stored, minutes.get(label.split()[0])
        rows.append([_name(label), mean(records, "kl"), *share, *costs])
    return table(
        name,
        "method, KL, distilled / it, at ratio, FLOP speed-up, KiB a token, core-minutes of training",
        rows,
    )


def rival_tables() -> Iterator[Table]:
    yield _against("rivals", _labels(levelled=False))
    yield _against("levelled", _labels(levelled=True))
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


def headline() -> Figure:
    return _against_flops({"": HEADLINE})


def every_rival() -> Figure:
    return _against_flops(
        {"Rivals at their defaults": _labels(False), "Rivals stored after the background": _labels(True)}
    )


def _against_flops(panels: Mapping[str, Collection[str]]) -> Figure:
    figure, grid = drawing.grid(len(panels), 6.5, 3, 3.8, sharex=True, sharey=True)
    names = list(dict.fromkeys(map(_series, _judged(set().union(*panels.values())))))
    legend: drawing.Legend = {}
    for axes, (title, labels) in zip(grid, panels.items(), strict=True):
        for name, alike in group(_judged(labels).items(), lambda pair: _series(pair[0])).items():
            dots = [
                drawing.Dot(speedup(found, "flops"), kl) for _, found in alike if (kl := mean(found, "kl"))
            ]
            legend |= drawing.curve(axes, name, dots, names.index(name))
        axes.set(xscale="log", yscale="log", xlabel="FLOP speed-up")
        axes.set_title(title, fontsize=drawing.FONT)
    grid[0].set_ylabel("Mean KL, nats")
    for axis in grid[0].xaxis, grid[0].yaxis:
        drawing.log_ticks(axis)
    return drawing.finish(figure, legend)


def _series(label: str) -> str:
    return _name(label.split()[0])


def validation() -> Figure:
    figure, (axes,) = drawing.grid(1, 4.5, 4.5, 2.6)
    legend: drawing.Legend = {}
    for index, run in enumerate(runs.trainings("training/135m")):
        points = run["training"]["validation_kl"]
        dots = [drawing.Dot(Estimate(1, x, None, None), Estimate(1, y, None, None)) for x, y in points]
        legend |= drawing.curve(
            axes, _name(run["name"]) + " at ratio 0.15" * (run["name"] == "distilled"), dots, index
        )
    axes.set(yscale="log", xlabel="Examples trained on", ylabel="Validation KL, nats")
    drawing.log_ticks(axes.yaxis)
    return drawing.finish(figure, legend)
