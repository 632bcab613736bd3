"""The benchmark's times on a CPU."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import recorded
from tables import table

from chunkreuse.benchmark.plots import plot_latency
from chunkreuse.benchmark.rounds import Row
from chunkreuse.report.formats import Table, shown


def _report(mode: str) -> dict[str, Any]:
    return json.loads((recorded.RECORDS / "speed" / f"{mode}.json").read_text())


def _llamacpp() -> Row:
    (request,) = _report("prefill")["llamacpp"]["requests"]
    return request


def _case(row: Row) -> str:
    return row["case"] + ("" if row["ratio"] is None else f" {row['ratio']:g}")


def _spread(ratios: Sequence[float]) -> str:
    return f"{shown(float(np.median(ratios)))} ({shown(min(ratios))} to {shown(max(ratios))})"


def speed_tables() -> Iterator[Table]:
    rows = []
    for row in _report("prefill")["prefill"]:
        times = round(row["ms"]["median"]), _spread(row["speedup"]["samples"]), row["over_stock"]["median"]
        phases = " / ".join(f"{ms:.0f}" for ms in row["phases_ms"].values())
        rows.append([_case(row), *times, row["flop_limit"], row["own_copies"], phases])
    titles = "case, ms, speed-up (range), over stock, FLOP limit, own KV"
    yield table("benchmark", f"{titles}, look-up / load / rotate / select / forward (ms)", rows)
    rows = []
    for row in _llamacpp()["rows"]:
        medians = (round(row[name]["median"]) for name in ("ms", "llamacpp_ms"))
        rows.append([f"{row['job']}: {row['case']}", *medians, _spread(row["speedup"]["samples"])])
    yield table("llamacpp", "job, ms, llama.cpp ms, speed-up (range)", rows)


def speed_numbers() -> dict[str, str]:
    (batch,), (decode,), scaling = _report("batch")["batch"], _report("decode")["decode"], _report("scaling")
    medians = {f"batch/{name}": batch[name] for name in ("over_alone", "speedup", "decode_over_alone")}
    medians |= {"decode": decode["speedup"], "look-up": scaling["library"][-1]["look_up_growth"]}
    medians |= {f"prefill/{_case(row)}": row["speedup"] for row in _report("prefill")["prefill"]}
    found = {name: shown(quantiles["median"]) for name, quantiles in medians.items()}
    # Sizes and rates rise, so the rows that stay are those of the largest.
    for row in scaling["length"]:
        found[f"scaling/{row['case']}"] = f"{row['ms']['median']:,.0f}"
    for mode, row in ("scaling", scaling["length"][-1]), ("prefill", _report("prefill")["prefill"][0]):
        for name in "reference", "stock":
            found[f"{mode}/{name}"] = f"{row[f'{name}_ms']['median']:,.0f}"
    found["llamacpp/build"] = str(_llamacpp()["build"])
    for row in _report("throughput")["throughput"]:
        found[f"throughput/{row['server']}"] = shown(row["throughput"])
        found["throughput/rate"] = f"{row['rate']:g}"
    return found


def draw_throughput(path: Path) -> None:
    plot_latency(_report("throughput")["throughput"], "", path)
