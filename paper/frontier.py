"""KL against measured time, on the held-out sets: the headline figure, and its tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import recorded
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from recorded import Records, against_reference, column, estimate, ratio
from tables import answers, kl, table

from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report import drawing
from chunkreuse.report.formats import Table, shown

MODELS = {"135m": "SmolLM2-135M", "360m": "SmolLM2-360M", "olmo": "OLMo-2-1B", "granite": "Granite-3.3-2B"}
YARDSTICK = "cacheblend"
TOLERANCE = 1.05  # a job may take this much more than a time that it is held to
# A series is a method with all its options but the one that buys fidelity with time.
OURS = {
    "distilled": "Distilled",
    "driftblend_quick": "DriftBlend, one pass",
    "driftblend exact_first=false match=chunks": "DriftBlend",
}
TWO_COPIES = "driftblend match=chunks"
RIVALS = {
    "cacheblend": "CacheBlend",
    "cacheblend encode_after=passages": "CacheBlend + context",
    "epic encode_after=passages": "EPIC + context",
    "infoflow encode_after=passages": "InfoFlow + context",
    "prophetkv encode_after=passages": "ProphetKV + context",
    "sempic encode_after=background": "SemPIC + context",
    "reposition": "Reposition",
    "reposition encode_after=passages": "Reposition + context",
    "prompt_cache": "Prompt Cache",
    "prompt_cache_authors": "Prompt Cache, one pass",
    "pie": "PIE",
}
NAMES = OURS | RIVALS | {TWO_COPIES: "DriftBlend, two copies", "prefix": "Prefix"}


@cache
def measured(model: str) -> dict[str, Records]:
    """Return each job's records on all three sets, by its label, with the quickest job first."""
    found = recorded.held_out(f"frontier/{model}")
    for records in found.values():
        assert not any(column(records, "shared_device") + column(records, "lost"))
        assert not any(record.get("trained_on") for record in records)
        assert len(set(column(records, "hardware"))) == 1
    return dict(sorted(found.items(), key=lambda pair: _ms(pair[1])))


def series_of(label: str) -> str:
    return re.sub(r" (ratio|k)=\S+", "", label)


def setting_of(label: str, model: str) -> str:
    """Return the job's ratio or k, if its method has one."""
    job = next(job for job in recorded.jobs(f"frontier/{model}") if recorded.label_of(job) == label)
    options = job.config["method"]
    if "k" in options:
        return f"k = {options['k']}"
    return f"{options['ratio']:g}" if "ratio" in options else ""


def _ms(records: Records) -> float:
    return estimate(records, "ttft_ms").mean


def _kl(records: Records) -> float:
    return estimate(records, "kl").mean


def within(model: str, share: float, series: Iterable[str]) -> list[str]:
    """List the jobs of these series that take at most a share of CacheBlend's time, the quickest first."""
    jobs = measured(model)
    limit = TOLERANCE * share * _ms(jobs[YARDSTICK])
    return [label for label, records in jobs.items() if series_of(label) in series and _ms(records) <= limit]


def _best_rival(model: str, share: float) -> str:
    """Return the rival with the lowest mean KL in a share of CacheBlend's time."""
    return min(within(model, share, RIVALS), key=lambda label: _kl(measured(model)[label]))


def _matched() -> Table:
    """Ours are chosen by time alone. Of the rivals, the one with the lowest KL is chosen."""
    rows: list[list[Any]] = []
    for model, name in MODELS.items():
        jobs = measured(model)
        for share, budget in (1, "same"), (0.5, "half"):
            chosen = [found[-1] for series in OURS if (found := within(model, share, [series]))]
            if not chosen:  # none of ours ran at this time, so there is nothing to compare
                continue
            for index, label in enumerate([*chosen, _best_rival(model, share)]):
                title = "" if index else f"{name}, {budget}"
                shares = [ratio(jobs[label], jobs[YARDSTICK], field) for field in ("ttft_ms", "kl")]
                rows.append([title, NAMES[series_of(label)], setting_of(label, model), *shares])
    return table("matched", "model and time, method, setting, time / CacheBlend's, KL / CacheBlend's", rows)


def _every_job(model: str) -> Table:
    rows: list[list[Any]] = []
    jobs = measured(model)
    for series, name in NAMES.items():
        for label in (label for label in jobs if series_of(label) == series):
            records = jobs[label]
            figures = [round(_ms(records)), kl(records), *answers(records), against_reference(records)]
            rows.append([name, setting_of(label, model), *figures])
    titles = "method, setting, ms, KL, changed answers, lost answers, F1 - full"
    return table(f"frontier_{model}", titles, rows)


def frontier_tables() -> Iterator[Table]:
    yield _matched()
    yield from map(_every_job, MODELS)


def frontier_numbers() -> dict[str, str]:
    found = {}
    for model in MODELS:
        jobs = measured(model)
        found[f"{model}/full ms"] = shown(estimate(jobs[YARDSTICK], "reference_ttft_ms").mean)
        found[f"{model}/full F1"] = shown(estimate(jobs[YARDSTICK], "reference_score").mean)
        rival = jobs[_best_rival(model, 1)]
        for label, records in jobs.items():
            figures: dict[str, Any] = {
                "ms": round(_ms(records)),
                "time share": ratio(records, jobs[YARDSTICK], "ttft_ms").mean,
                "F1": against_reference(records),
                "KL share interval": ratio(records, jobs[YARDSTICK]),
                "over best rival": ratio(records, rival),
            }
            found |= {f"{model}/{label}/{name}": shown(value) for name, value in figures.items()}
    return found


def against_time(models: list[str]) -> Figure:
    figure, panels = drawing.grid(len(models), 6.5, 2, 3.4)
    legend: drawing.Legend = {}
    for axes, model in zip(panels, models, strict=True):
        legend |= _draw(axes, model)
    return drawing.finish(figure, legend)


def _draw(axes: Axes, model: str) -> drawing.Legend:
    """Draw a curve for each series."""
    jobs = measured(model)
    legend: drawing.Legend = {}
    for index, (series, name) in enumerate((OURS | RIVALS).items()):
        dots = [
            drawing.Dot(Estimate(len(records), _ms(records)), Estimate(len(records), _kl(records)))
            for label, records in jobs.items()
            if series_of(label) == series
        ]
        if dots:
            legend |= drawing.curve(axes, name, dots, index)
    full = estimate(jobs[YARDSTICK], "reference_ttft_ms").mean
    axes.axvline(full, color="0.4", lw=0.8, ls=":")
    exact = "Full recomputation and prefix caching: KL 0" if "prefix" in jobs else "Full recomputation"
    place: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "right", "va": "center"}
    axes.text(0.98 * full, 0.5, exact, rotation=90, fontsize=drawing.SMALL, **place)
    axes.set(xscale="log", yscale="log", xlabel="Time to first token, ms", ylabel="Mean KL, nats")
    axes.set_title(MODELS[model], fontsize=drawing.FONT)
    for axis in axes.xaxis, axes.yaxis:
        drawing.log_ticks(axis)
    return legend
