"""A stream's metrics against the size of its store."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from chunkreuse.experiment.records import Record, group, is_cold, store_label, warm
from chunkreuse.experiment.summary import hit_rate, throughput
from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report import drawing
from chunkreuse.report.columns import COLUMNS, contest, make_table
from chunkreuse.report.comparison import Comparison, Row, mean_of, values_of, with_marks
from chunkreuse.report.formats import Cell, Table

STREAM_COLUMNS = ("hit_rate", "throughput", "latency_p50_ms", "latency_p99_ms")
PANELS = ("hit_rate", "kl", "score", *STREAM_COLUMNS[1:])
PANEL_INCHES = 1.6


def stream_sections(comparison: Comparison, width: float) -> Iterator[tuple[Table, Figure]]:
    rows = [row for row in comparison.rows if row.job.records and "store_bytes" in row.job.records[0]]
    timed = Counter(r["hardware"] for row in rows for r in row.job.records if r["ttft_ms"] is not None)
    hardware = max(timed, key=timed.__getitem__, default="")
    names = dict(zip(rows, _names(rows), strict=True))
    rows.sort(key=_store_gib)
    for name, title, cold in (
        ("stream", "After the cold start", False),
        ("stream_cold", "The cold start", True),
    ):
        cells: dict[Row, dict[str, Cell]] = {
            row: {
                "store_gib": _store_gib(row),
                "method": with_marks(row.shown(names[row]), _marks(row)),
                "n": len(records),
                **{name: mean_of(records, name) for name in ("kl", "score")},
                **stream_metrics(row, hardware, cold),
            }
            for row in rows
            if (records := [record for record in row.job.records if is_cold(record) == cold])
        }
        caption = f"{comparison.title}. {title}, with 95% bootstrap intervals over requests."
        if hardware:
            caption += f" One request is served at a time, on {hardware}."
            caption += " Latency is to the first token, with the wait."
        if cells:
            contests = [contest(row, _marks(row), _store_gib(row)) for row in cells]
            table = make_table(name, f"{title}, against store size", caption, list(cells.values()), contests)
            yield table, _figure({row: cells[row] for row in names if row in cells}, names, width)


def stream_metrics(row: Row, hardware: str, cold: bool | None = None) -> dict[str, Cell]:
    """A queue's times stand only if all of it ran on `hardware`."""

    def phase(records: Sequence[Record]) -> list[Record]:
        chosen = warm(records) if cold is None else [record for record in records if is_cold(record) == cold]
        return [record for record in chosen if "store_bytes" in record]

    records, here = phase(row.job.records), all(r["hardware"] == hardware for r in row.job.every_record)
    latencies = values_of(phase(row.job.every_record), "latency_ms") if here else []
    p50, p99 = np.percentile(latencies, [50, 99]).tolist() if latencies else (None, None)
    values = hit_rate(records), throughput(records) if here else None, p50, p99
    return dict(zip(STREAM_COLUMNS, values, strict=True))


def _store_gib(row: Row) -> float:
    return row.job.records[0]["store_bytes"] / 2**30


def _marks(row: Row) -> list[str]:
    return row.marks + ["shared its device"] * any(record["shared_device"] for record in row.job.records)


def _names(rows: Sequence[Row]) -> list[str]:
    """Labels without the store's size, and without the store if nothing else of it matters."""
    names = [re.sub(r" (device|host|disk)_gib=\S+", "", row.label) for row in rows]
    stores = {re.sub(r" (device|host|disk)_gib=\S+", "", store_label(row.job.summary)) for row in rows}
    if len(stores) == 1 and "codec=" not in (store := stores.pop()):
        return [name.replace(f" store={store}", "") for name in names]
    return names


def _figure(cells: dict[Row, dict[str, Cell]], names: dict[Row, str], width: float) -> Figure:
    keys = [key for key in PANELS if any(values[key] is not None for values in cells.values())]
    figure, panels = drawing.grid(len(keys), width, PANEL_INCHES, sharex=True)
    legend: drawing.Legend = {}
    sizes = sorted(set(map(_store_gib, cells)))
    for index, (name, rows) in enumerate(group(cells, names.__getitem__).items()):
        for key, axes in zip(keys, panels, strict=True):
            found = [(row, cells[row][key]) for row in sorted(rows, key=_store_gib)]
            dots = [
                drawing.Dot(
                    Estimate(1, _store_gib(row), None, None),
                    value if isinstance(value, Estimate) else Estimate(1, value, None, None),
                    _marks(row),
                )
                for row, value in found
                if isinstance(value, Estimate | float)
            ]
            legend |= drawing.curve(axes, rows[0].printed(name), dots, index)
    for key, axes in zip(keys, panels, strict=True):
        axes.set(
            xscale="log", ylabel=COLUMNS[key].title, yscale="log" if key.startswith("latency") else "linear"
        )
        drawing.log_ticks(axes.xaxis)
        if len(sizes) <= 4:
            axes.set_xticks(sizes, [f"{size:.2g}" for size in sizes])
        if key.startswith("latency"):
            drawing.log_ticks(axes.yaxis)
    figure.supxlabel("Store size, GiB", fontsize=drawing.FONT)
    return drawing.finish(figure, legend, above=True)
