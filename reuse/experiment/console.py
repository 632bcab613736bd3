"""What the command shows: a progress bar, and the comparison table when a sweep ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from chunkreuse.experiment.pooling import Pooled, pools
from chunkreuse.experiment.records import (
    ADDED_KEYS,
    Job,
    Record,
    codec_label,
    comparable,
    group,
    store_label,
    stores_matter,
)
from chunkreuse.experiment.summary import (
    Metrics,
    above_flop_limit,
    by_kind,
    flatten,
    floor_of,
    gap_recovered,
    reference_attention,
    summarize,
)

# A column's heading, metric, statistic and format. One that no row has is left out.
_COLUMNS = (
    ("KL", "kl", "mean", "{:.3g}"),
    ("median", "kl", "median", "{:.3g}"),
    ("p95", "kl", "p95", "{:.3g}"),
    ("top-1", "top1_agreement", "mean", "{:.1%}"),
    ("score", "score", "mean", "{:.3f}"),
    ("score (v1)", "score_v1", "mean", "{:.3f}"),
    ("vs full [95%]", "score_difference", "interval", "{:+.2f}"),
    ("PGR", "pgr", "mean", "{:.2f}"),
    ("stale", "stale", "mean", "{:.0%}"),
    ("leak", "leak", "mean", "{:+.2f}"),
    ("leak (v1)", "leak_v1", "mean", "{:+.2f}"),
    ("computed", "token_layer_share", "mean", "{:.0%}"),
    ("cost", "cost_share", "mean", "{:.0%}"),
    ("fewer FLOPs", "flop_speedup", "mean", "{:.1f}x"),
    ("TTFT ms", "ttft_ms", "mean", "{:.1f}"),
    ("speed-up", "speedup", "mean", "{:.1f}x"),
    ("hit rate", "hit_rate", "mean", "{:.1%}"),
    ("requests/s", "throughput", "mean", "{:.3g}"),
    ("p50 ms", "latency_ms", "median", "{:.0f}"),
    ("p99 ms", "latency_ms", "p99", "{:.0f}"),
)
PERCENTILES = ("median", "p95", "p99")  # of every seed's records, not of their means
_SHOWN_ELSEWHERE = (
    "method.",
    "task.",
    "model.",
    "sampling.",
    "shard.",
    "wandb.",
    "output_dir",
    "reference_cache",
    "batch_size",
    "resume",
)


@contextmanager
def progress(title: str, total: int, done: int = 0, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Drawn only when it moves, so that no thread runs beside a timing."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    remaining = TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(
        *columns,
        remaining,
        console=Console(stderr=True),
        auto_refresh=False,
        disable=not shown,
        speed_estimate_period=3600,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda: bar.update(task, advance=1, refresh=True)


def print_comparison(jobs: Sequence[Job]) -> None:
    """One table for each model, workload and sampling, since only those rows can be compared."""
    pooled = pools([job for job in jobs if job.records])
    within = {folder for pool in pooled for job in pool for folder in job.folders}
    apart = (job for job in jobs if job.records and job.folders[0] not in within)
    alike = group(apart, lambda job: (job.summary["model"]["fingerprint"], job.workload, job.sampled))
    tables: list[Sequence[Job]] = [*pooled, *map(comparable, alike.values())]
    for together in tables:
        _print_table(together)


def _print_table(jobs: Sequence[Job]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=10_000)  # never cuts a number short
    first, floor = jobs[0].summary, floor_of(jobs)
    how = jobs[0].sampled + ", seeds pooled" * isinstance(jobs[0], Pooled)
    console.print(f"\n{first['task']['label']} | {first['model']['name']}, {first['model']['dtype']}{how}")
    labelled, overall = list(zip(_labels(jobs), jobs, strict=True)), []
    for label, job in labelled:
        pgr = floor and gap_recovered(job.measured, floor.measured)
        overall.append(([label], _metrics(job, None, job.records) | ({"pgr": asdict(pgr)} if pgr else {})))
    console.print(_table(overall, ["method"]))
    if len(kinds := by_kind(max((job.records for job in jobs), key=len))) > 1:
        rows = [
            ([kind, label], _metrics(job, kind, records))
            for kind in kinds
            for label, job in labelled
            if (records := by_kind(job.records).get(kind))
        ]
        console.print(_table(rows, ["kind", "method"]))
    for note in _notes(jobs):
        console.print(note)


def _metrics(job: Job, kind: str | None, records: list[Record]) -> Metrics:
    if job.seeds > 1:
        each = summarize(job.every_record if kind is None else by_kind(job.every_record)[kind])
        spread = {name: {k: v for k, v in parts.items() if k in PERCENTILES} for name, parts in each.items()}
        return {name: parts | spread.get(name, {}) for name, parts in summarize(records).items()}
    older = any(record.get("definitions") != dict(job.versions) for record in records)
    if older or len(job.summaries) > 1 or job.summary["examples"] != len(job.records):
        return summarize(records)
    return job.summary["metrics"] if kind is None else job.summary["kinds"][kind]


def _labels(jobs: Sequence[Job]) -> list[str]:
    """The method's label, and whatever else tells the jobs apart."""
    configs = [
        flatten(job.config) | {"store": store_label(job.summary), **_added(job.config["model"])}
        for job in jobs
    ]
    keys = [key for key in configs[0] if not key.startswith((*_SHOWN_ELSEWHERE, "store."))]
    varied = [key for key in keys if any(config.get(key) != configs[0][key] for config in configs)]
    varied += ["store"] * (stores_matter(jobs) and "store" not in varied)
    labels = []
    for job, config in zip(jobs, configs, strict=True):
        marks = {
            **{f"({mark})": True for mark in job.marks},
            "(shared device)": any(record["shared_device"] for record in job.records),
            "(above its FLOP limit)": above_flop_limit(job.records),
            "(unfinished)": not job.finished,
        }
        # Classes of one name, from two modules.
        namesakes = {other.config["method"].get("_target_") for other in jobs if other.label == job.label}
        shown = ["method._target_"] * (len(namesakes) > 1) + varied
        words = [job.label, *(f"{key}={config.get(key)}" for key in shown)]
        labels.append(" ".join(words + [mark for mark, applies in marks.items() if applies]))
    return labels


def _added(model: dict[str, Any]) -> dict[str, Any]:
    return {key: model.get(key, usual) for key, usual in ADDED_KEYS["model"].items()}


def _table(rows: Sequence[tuple[list[str], Metrics]], headings: list[str]) -> Table:
    columns = [column for column in _COLUMNS if any(column[1] in metrics for _, metrics in rows)]
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ["n", *(column[0] for column in columns)]:
        table.add_column(Text(heading), justify="right")
    for names, metrics in rows:
        cells = [_cell(metrics.get(figure), statistic, form) for _, figure, statistic, form in columns]
        table.add_row(*map(Text, [*names, str(metrics["kl"]["n"]), *cells]))
    return table


def _cell(parts: dict[str, Any] | None, statistic: str, form: str) -> str:
    if parts is None:
        return "-"
    if statistic != "interval":
        return form.format(parts[statistic])
    mean = form.format(parts["mean"])
    return (
        mean
        if parts["low"] is None
        else f"{mean} [{form.format(parts['low'])}, {form.format(parts['high'])}]"
    )


def _notes(jobs: Sequence[Job]) -> Iterator[str]:
    longest = max(jobs, key=lambda job: len(job.records))
    metrics, task = _metrics(longest, None, longest.records), longest.summary["task"]
    full = [f"{metrics['prompt_tokens']['mean']:.0f} tokens a prompt"]
    for name in ("score", "stale"):
        if f"reference_{name}" in metrics:
            full.append(f"{name} {metrics[f'reference_{name}']['mean']:.3f}")
    yield f"Full recomputation: {', '.join(full)}"
    if cold := len(longest.records) - len(longest.measured):
        yield f"Left out of the first table: {cold} cold request{'s' * (cold > 1)}"
    if timed := {
        record["hardware"] for job in jobs for record in job.records if record["ttft_ms"] is not None
    }:
        yield f"Timed on {'; '.join(sorted(timed))}"
    if attention := reference_attention(record for job in jobs for record in job.records):
        yield f"The reference's attention: {attention}"
    for job in jobs:
        name = job.label + codec_label(job.config["store"])
        ours, theirs = (sum(r.get(f"{who}unanswered", 0) for r in job.records) for who in ("", "reference_"))
        if ours or theirs:
            counts = f"{ours} of {len(job.records)} for {name}, and {theirs} for the reference"
            yield f"Answers that ended too soon to be scored in full: {counts}"
    for reason, count in task["skipped"].items():
        yield f"Skipped: {count} ({reason})"
    if task["shortened"]:
        yield f"Shortened to fit: {task['shortened']} of {task['examples']}"
