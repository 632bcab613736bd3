"""The columns that a table may have, and a job's values in them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from chunkreuse.experiment.records import Job, Record, group
from chunkreuse.experiment.summary import FLOORS, gap_recovered, token_layer_share
from chunkreuse.metrics.intervals import paired_difference
from chunkreuse.report.comparison import ROUNDING, Row, mean_of, pairs_of, values_of
from chunkreuse.report.formats import Cell, Column, Table, mean_in, shown

MIB = 2**20
MEANS = "Means over examples, with 95% bootstrap intervals. KL is in nats, from full recomputation."
BOLD = "The best of each column is bold, among methods with no mark."
COLUMNS = {
    column.key: column
    for column in [
        Column("method", "Method", "name"),
        Column("kind", "Kind", "name"),
        Column("ratio", "Ratio"),
        Column("n", "n"),
        Column("seeds", "Seeds"),
        Column("kl", "Mean KL", "estimate", better=-1),
        Column("kl_median", "Median KL", better=-1),
        Column("kl_p95", "p95 KL", better=-1),
        Column("top1_agreement", "Top-1", better=1),
        Column("score", "Score", "estimate", better=1),
        Column("score_difference", "Score minus reference", "estimate", better=1),
        Column("pgr", "PGR", "estimate", better=1),
        Column("stale", "Stale", "estimate", better=-1),
        Column("leak", "Leak", "estimate"),
        Column("score_v1", "Score, version 1", "estimate"),
        Column("unanswered", "Not scored in full"),
        Column("leak_v1", "Leak, version 1", "estimate"),
        Column("token_layer_share", "Token-layers computed", better=-1),
        Column("computed_share", "Computed past the check layer"),
        Column("ttft_ms", "TTFT, ms", better=-1),
        Column("reference_ttft_ms", "Reference, ms"),
        Column("speedup", "Speed-up", "estimate", better=1),
        Column("flop_speedup", "FLOP speed-up", "estimate", better=1),
        Column("stored_mib", "Stored, MiB", better=-1),
        Column("peak_mib", "Peak, MiB", better=-1),
        Column("store_gib", "Store, GiB"),
        Column("hit_rate", "Hit rate", "estimate", better=1),
        Column("throughput", "Requests/s", "estimate", better=1),
        Column("latency_p50_ms", "p50, ms", better=-1),
        Column("latency_p99_ms", "p99, ms", better=-1),
        Column("length", "Length"),
        Column("depth", "Depth", "name"),
        Column("pareto", "Pareto front", "name"),
        Column("a", "A", "name"),
        Column("b", "B", "name"),
        Column("difference", "A minus B", "estimate"),
        Column("better", "Better", "name"),
        Column("example_id", "Example", "name"),
        Column("example_kl", "KL"),
        Column("example_score", "Score"),
        Column("reference_score", "Reference score"),
        Column("answer", "Answer", "prose"),
        Column("reference_answer", "Reference answer", "prose"),
    ]
}


def metrics_of(records: Sequence[Record], each_seed: Sequence[Record], floor: Job | None) -> dict[str, Cell]:
    """`records` has one for each example, and percentiles are of `each_seed`'s."""
    kl = values_of(each_seed, "kl")
    median, p95 = np.percentile(kl, [50, 95]).tolist() if kl else (None, None)
    tokens = sum(record["prompt_tokens"] for record in records)
    computed = sum(record["recomputed"] + record["new"] for record in records)
    share, stored = token_layer_share(records), average(records, "stored_bytes")
    peak = max(values_of(each_seed, "peak_bytes"), default=None)
    return {
        "n": len(records),
        "kl": mean_of(records, "kl"),
        "kl_median": median,
        "kl_p95": p95,
        "top1_agreement": average(records, "top1_agreement"),
        "score": mean_of(records, "score"),
        "score_difference": paired_difference(*pairs_of(records, "score", "reference_score")),
        "pgr": gap_recovered(records, floor.records) if floor else None,
        "score_v1": mean_of(records, "score_v1"),
        "unanswered": int(sum(values_of(each_seed, "unanswered"))) or None,
        "stale": mean_of(records, "stale"),
        "leak": mean_of(records, "leak"),
        "leak_v1": mean_of(records, "leak_v1"),
        "token_layer_share": share and share.mean,
        # All that records of version 1 can tell.
        "computed_share": computed / tokens if tokens and not share else None,
        "stored_mib": None if stored is None else stored / MIB,
        "peak_mib": None if peak is None else peak / MIB,
    }


def average(records: Sequence[Record], name: str) -> float | None:
    values = values_of(records, name)
    return float(np.mean(values)) if values else None


def contest(row: Row, marks: Sequence[str], name: Hashable = "") -> Hashable | None:
    """Rows of one contest vie for the best. The two ends of the scale are in none."""
    return None if marks or row.job.summary["method"]["name"] in (*FLOORS, "full", "Full") else name


def make_table(
    name: str,
    title: str,
    caption: str,
    rows: Sequence[Mapping[str, Cell]],
    contests: Sequence[Hashable | None] = (),
) -> Table:
    """Without the columns that apply to no row. `contests` has one for each row, or none at all."""
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    cells, columns = [[row[key] for key in keys] for row in rows], [COLUMNS[key] for key in keys]
    best = frozenset(_best(columns, cells, contests))
    return Table(name, title, f"{caption} {BOLD}" if best else caption, columns, cells, best)


def _best(
    columns: Sequence[Column], cells: Sequence[Sequence[Cell]], contests: Sequence[Hashable | None]
) -> Iterator[tuple[int, int]]:
    """Values that print alike tie. Where all do, none is the best."""
    rivals = group((at for at, name in enumerate(contests) if name is not None), contests.__getitem__)
    for rows in rivals.values():
        for at, column in enumerate(columns):
            means = {row: mean for row in rows if (mean := mean_in(cells[row][at])) is not None}
            values = {row: 0 if abs(mean) < ROUNDING else float(shown(mean)) for row, mean in means.items()}
            if column.better and len(set(values.values())) > 1:
                top = max(column.better * value for value in values.values())
                yield from ((row, at) for row, value in values.items() if column.better * value == top)
