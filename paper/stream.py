"""The stream of retrieval requests, against the size of its store."""

from __future__ import annotations

from typing import Any

import recorded
from recorded import Records, against_reference, column, estimate
from tables import method_name, table

from chunkreuse.report.formats import Table
from chunkreuse.results.records import warm

METHODS = "prefix", "cacheblend", "distilled"


def _steady() -> dict[float, dict[str, Records]]:
    """Give the requests after the cold start, by the store's GiB and then by method."""
    found: dict[float, dict[str, Records]] = {}
    for job in recorded.jobs("stream"):
        assert not any(column(job.records, "shared_device"))
        found.setdefault(job.config["store"]["device_gib"], {})[job.label.split()[0]] = warm(job.records)
    return dict(sorted(found.items()))


def stream_table() -> Table:
    rows: list[list[Any]] = []
    for gib, found in _steady().items():
        for index, method in enumerate(METHODS):
            records = found[method]
            hits = estimate(records, "hit_rate").mean
            quality = recorded.average(records, "kl"), against_reference(records)
            rates = (estimate(records, name).mean for name in ("speedup", "throughput"))
            seconds = (estimate(records, name).mean / 1e3 for name in ("latency_p50_ms", "latency_p99_ms"))
            rows.append(["" if index else f"{gib:g}", method_name(method), hits, *quality, *rates, *seconds])
    return table(
        "stream", "GiB, method, hit rate, KL, F1 - full, speed-up, requests/s, p50 (s), p99 (s)", rows
    )
