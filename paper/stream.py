"""The stream of requests, against the size of its store."""

from __future__ import annotations

from typing import Any

import numpy as np
import runs
from runs import Records, against_reference, column, speedup
from tables import method_name, table

from chunkreuse.experiment.records import warm
from chunkreuse.experiment.summary import hit_rate, throughput
from chunkreuse.report.formats import Table

METHODS = "prefix", "cacheblend", "distilled"


def _steady() -> dict[str, dict[str, Records]]:
    """The requests after the cold start, by store and then by method."""
    found: dict[str, dict[str, Records]] = {}
    for job in sorted(
        runs.jobs("stream"),
        key=lambda job: (not job.config["task"]["reorder"], job.config["store"]["device_gib"]),
    ):
        assert not any(column(job.records, "shared_device"))
        order = "" if job.config["task"]["reorder"] else " in order"
        store = f"{job.config['store']['device_gib']:g}{order}"
        found.setdefault(store, {})[job.label.split()[0]] = warm(job.records)
    return found


def stream_table() -> Table:
    rows: list[list[Any]] = []
    for store, found in _steady().items():
        for index, method in enumerate(METHODS):
            records = found[method]
            hits, served = hit_rate(records), throughput(records)
            assert hits and served
            quality = runs.average(records, "kl"), against_reference(records)
            latencies = (np.percentile(column(records, "latency_ms"), [50, 99]) / 1e3).tolist()
            times = speedup(records, "ttft_ms").mean, served.mean, *latencies
            rows.append(["" if index else store, method_name(method), hits.mean, *quality, *times])
    return table(
        "stream", "GiB, method, hit rate, KL, F1 - full, speed-up, requests/s, p50 (s), p99 (s)", rows
    )
