"""From records to means with intervals. Needs neither torch nor Hydra."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from chunkreuse.experiment.definitions import apart, newest
from chunkreuse.experiment.records import Job, Record, is_cold, warm
from chunkreuse.metrics.intervals import Estimate, gap_share, mean_interval, paired_difference, paired_ratio

Metrics = dict[str, dict[str, Any]]

TIMES = ("ttft_ms", "reference_ttft_ms", "warm_ms")
FLOORS = ("no_context", "NoContext")
_NOT_FIGURES = ("index", "seed", "bandwidth_gb_s", "cold", "arrival_ms")
QUEUE_TIMES = ("wait_ms", "latency_ms", "service_ms")


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys joined with dots, as in `method_notes.risk`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def summarize(records: Sequence[Record]) -> Metrics:
    """Each metric that at least one record has, and the paired comparisons with the reference."""
    versions, records = newest(records), warm(records)
    rows = [flatten(apart(r, versions) | {"definitions": None}) for r in times_of_one_device(records)]
    metrics = {}
    for name in dict.fromkeys(name for row in rows for name in row if name not in _NOT_FIGURES):
        values = [float(row[name]) for row in rows if isinstance(row.get(name), int | float)]
        if estimate := mean_interval(values):
            median, p95 = np.percentile(values, [50, 95]).tolist()
            metrics[name] = asdict(estimate) | {"median": median, "p95": p95}
            if name == "latency_ms":
                metrics[name]["p99"] = float(np.percentile(values, 99))

    right = [row for row in rows if row.get("reference_correct")]
    computed = [row | {"computed": row["recomputed"] + row["new"]} for row in rows]
    paired = {
        "score_difference": paired_difference(*_columns(rows, "score", "reference_score")),
        "score_difference_where_reference_correct": paired_difference(
            *_columns(right, "score", "reference_score")
        ),
        "speedup": paired_ratio(*_columns(rows, "reference_ttft_ms", "ttft_ms")),
        "flop_speedup": paired_ratio(*_columns(rows, "reference_flops", "flops")),
        "computed_share": paired_ratio(*_columns(computed, "computed", "prompt_tokens")),
        "token_layer_share": token_layer_share(rows),
        "hit_rate": hit_rate(rows) if "store_bytes" in metrics else None,
        "throughput": throughput(rows),
        "cost_share": paired_ratio(*_columns(rows, "cost", "reference_cost")),
    }
    return metrics | {name: asdict(estimate) for name, estimate in paired.items() if estimate}


def token_layer_share(records: Sequence[Record]) -> Estimate | None:
    """Of all the prompts together. Records of version 1 do not have it."""
    shares, tokens = _columns(records, "token_layer_share", "prompt_tokens")
    return paired_ratio([share * count for share, count in zip(shares, tokens, strict=True)], tokens)


def hit_rate(records: Sequence[Record]) -> Estimate | None:
    """The share of all prompt tokens that had stored KV."""
    hits = [record["prompt_tokens"] - record["new"] - record["dropped"] for record in records]
    return paired_ratio(hits, [record["prompt_tokens"] for record in records])


def throughput(records: Sequence[Record]) -> Estimate | None:
    """Requests for each second in which the server was busy."""
    times = [record["service_ms"] for record in records if record.get("service_ms") is not None]
    return paired_ratio([1e3] * len(times), times)


def gap_recovered(records: Sequence[Record], floor: Sequence[Record]) -> Estimate | None:
    """KVShareArena's PGR, on the examples that `floor`, a job with no context, has scored too."""
    floors = {record["example_id"]: record.get("score") for record in floor}
    rows = [(r.get("score"), floors.get(r["example_id"]), r.get("reference_score")) for r in records]
    scored = [row for row in rows if None not in row]
    return gap_share(*zip(*scored, strict=True)) if scored else None


def floor_of(jobs: Iterable[Job]) -> Job | None:
    """The fullest job that left the chunks out."""
    found = (job for job in jobs if job.summary["method"]["name"] in FLOORS and not job.superseded)
    return max(found, key=lambda job: job.progress[0], default=None)


def above_flop_limit(records: Sequence[Record]) -> bool:
    """Whether the timed examples gained more by the clock than by FLOPs. The reference is then suspect."""
    timed = [record for record in records if record["ttft_ms"] is not None]
    ours, theirs, flops, full = (
        sum(record[key] for record in timed)
        for key in ("ttft_ms", "reference_ttft_ms", "flops", "reference_flops")
    )
    return theirs * flops > full * ours


def reference_attention(records: Iterable[Record]) -> str:
    """The back ends that the timed examples were compared with. Older records do not name theirs."""
    names = {record.get("reference_attention") for record in records if record["ttft_ms"] is not None}
    return " or ".join(sorted(name for name in names if name))


def by_kind(records: Sequence[Record]) -> dict[str, list[Record]]:
    """The records of each kind, in order of first appearance. Empty where no example has a kind."""
    kinds: dict[str, list[Record]] = {}
    for record in records:
        if (kind := "cold start" if is_cold(record) else record["kind"]) is not None:
            kinds.setdefault(kind, []).append(record)
    return kinds


def _columns(rows: Sequence[Record], a: str, b: str) -> tuple[list[float], list[float]]:
    both = [row for row in rows if row.get(a) is not None and row.get(b) is not None]
    return [row[a] for row in both], [row[b] for row in both]


def times_of_one_device(records: Sequence[Record]) -> list[Record]:
    """A job may resume on another machine. Only the hardware that ran most examples keeps its times."""
    counts = Counter(record["hardware"] for record in records)
    main = max(counts, key=counts.__getitem__, default=None)
    untimed = dict.fromkeys(TIMES + QUEUE_TIMES)
    return [record if record["hardware"] == main else record | untimed for record in records]
