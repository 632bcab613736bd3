"""The times on a GPU: each method at three lengths of prompt, and the kernels."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import recorded
from tables import method_name, table

from chunkreuse.benchmark.gpu_speed import TARGETS, UNTRAINED
from chunkreuse.benchmark.rounds import Row
from chunkreuse.report.formats import Table, shown

NAMES = {"nothing_stored": "Prefix, with nothing stored", UNTRAINED: "Distilled"}
KERNELS = {
    "gather": "Gathering and rotating 8,192 tokens",
    "attention": "Attention for 15% of those tokens",
    "paged": "Decoding 16 requests on their own pages",
}


def _report(name: str) -> dict[str, Any]:
    return json.loads((recorded.RECORDS / "gpu" / f"{name}.json").read_text())


def _prefills() -> dict[int, dict[str, Row]]:
    """Give the rows by the prompt's length, the shortest first, and then by case."""
    found: dict[int, dict[str, Row]] = {}
    for row in [*_report("check")["prefill"], *_report("prefill")["prefill"]]:
        found.setdefault(row["tokens"], {})[row["case"]] = row
    return dict(sorted(found.items()))


def _cell(row: Row | None) -> str:
    return "" if row is None else f"{shown(row['ms']['median'])} ({shown(row['speedup']['median'])}x)"


def gpu_tables() -> Iterator[Table]:
    check = _report("check")
    assert check["passed"]
    lengths = _prefills()
    rows = [
        [name, *(shown(cases["cacheblend"][field]["median"]) for cases in lengths.values()), ""]
        for name, field in (("Stock transformers", "stock_ms"), ("Our full prefill", "reference_ms"))
    ]
    for case in (row["case"] for row in check["prefill"]):
        cells = (_cell(cases.get(case)) for cases in lengths.values())
        rows.append([NAMES.get(case) or method_name(case), *cells, _goal(case)])
    yield table("gpu", ", ".join(["method", *(f"{tokens:,} tokens" for tokens in lengths), "goal"]), rows)
    rows = [
        [KERNELS[row["case"]], row["against"], shown(row["speedup"]["median"]) + "x", _goal(row["case"])]
        for row in check["kernels"]
    ]
    yield table("gpu_kernels", "kernel, against, speed, goal", rows)


def _goal(case: str) -> str:
    return f"{TARGETS[case]:g}x" if case in TARGETS else ""


def gpu_numbers() -> dict[str, str]:
    check = _report("check")
    (decode,), (rate,), (batch,) = check["decode"], check["rate"], _report("batch")["batch"]
    found = {
        "checks": len(check["checks"]),
        "decode ms": decode["ms"]["median"],
        "decode": decode["speedup"]["median"],
        "batch": batch["over_alone"]["median"],
        "batch decoding": batch["decode_over_alone"]["median"],
    }
    found |= {f"rate/{name}": value for name, value in rate["rates"].items()}
    found |= {row["case"]: row["speedup"]["median"] for row in check["prefill"]}
    return {f"gpu/{name}": shown(value) for name, value in found.items()}
