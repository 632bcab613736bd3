"""The tables of one comparison."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence

from chunkreuse.experiment.records import Record, warm
from chunkreuse.experiment.summary import by_kind, reference_attention
from chunkreuse.report.columns import MEANS, average, contest, make_table, metrics_of
from chunkreuse.report.comparison import (
    Comparison,
    Point,
    Row,
    pareto_front,
    slug,
    with_marks,
)
from chunkreuse.report.differences import differences
from chunkreuse.report.formats import Cell, Table

BY_TIME, BY_FLOPS = "Speed-up to first token", "FLOP speed-up"
_FRONT = "The front goes by means, among jobs with no mark. A job that is not a speed result is left out."


def summary_tables(comparison: Comparison) -> Iterator[Table]:
    rows, floor, caption = comparison.rows, comparison.floor, f"{comparison.title}. {MEANS}"
    overall = [
        {"method": row.marked_label, "seeds": row.job.seeds if comparison.pooled else None}
        | metrics_of(row.job.measured, warm(row.job.every_record), floor)
        for row in rows
    ]
    cold = " Cold requests are left out." * any(len(row.job.measured) < len(row.job.records) for row in rows)
    contests = [contest(row, row.marks) for row in rows]
    yield make_table("summary", "Divergence and accuracy", caption + cold, overall, contests)
    kinds = [(kind, row, records) for row in rows for kind, records in by_kind(row.job.records).items()]
    if len({kind for kind, _, _ in kinds}) > 1:
        kinds.sort(key=lambda each: each[0])
        cells = [
            {"kind": kind, "method": row.marked_label}
            | metrics_of(records, by_kind(row.job.every_record)[kind], floor)
            for kind, row, records in kinds
        ]
        contests = [contest(row, row.marks, kind) for kind, row, _ in kinds]
        yield make_table("kinds", "By kind of example", caption, cells, contests)


def cost_tables(comparison: Comparison) -> Iterator[tuple[Table, Sequence[Point], str]]:
    """Divergence against time on each kind of hardware, then against FLOPs. With points and their unit."""
    names: set[str] = set()
    for hardware, points in comparison.by_time.items():
        name = f"speed_{slug(hardware)}"
        while name in names:
            name += "_"
        names.add(name)
        caption = f"{comparison.title}. Time to first token on {hardware}. {MEANS} {_FRONT}"
        if attention := reference_attention(record for point in points for record in point.records):
            caption += f" The reference's attention is {attention}."
        if suspect := [point.row.label for point in points if point.above_limit]:
            caption += f" Above the FLOP limit, so by noise or a slow reference: {'; '.join(suspect)}."
        rows = _points(points, "speedup", "ttft_ms", "reference_ttft_ms")
        table = make_table(
            name, f"Divergence against speed-up on {hardware}", caption, rows, _contests(points)
        )
        yield table, points, BY_TIME
    if points := comparison.by_flops:
        caption = f"{comparison.title}. The reference's FLOPs over the method's. {MEANS} {_FRONT}"
        table = make_table(
            "flops", "Divergence against FLOPs", caption, _points(points, "flop_speedup"), _contests(points)
        )
        yield table, points, BY_FLOPS


def ratio_table(comparison: Comparison) -> Table | None:
    if len({row.ratio for row in comparison.by_ratio}) < 2:
        return None
    rows: list[Mapping[str, Cell]] = [
        {
            "method": with_marks(row.shown(row.series), row.marks),
            "ratio": row.ratio,
            "n": len(row.job.measured),
            "kl": row.kl,
            "score": row.score,
        }
        for row in comparison.by_ratio
    ]
    contests = [contest(row, row.marks, row.ratio) for row in comparison.by_ratio]
    return make_table(
        "ratio", "Divergence and accuracy against ratio", f"{comparison.title}. {MEANS}", rows, contests
    )


def difference_tables(comparison: Comparison, against: str | None) -> Iterator[Table]:
    base = next((row for row in comparison.rows if row.label == against), None)
    for metric, title, direction in ("kl", "KL", -1), ("score", "score", 1):
        found = differences(comparison.rows, metric, base)
        rows: list[Mapping[str, Cell]] = [
            {
                "a": pair.a.marked_label,
                "b": pair.b.marked_label,
                "n": pair.estimate.n,
                "difference": pair.estimate,
                "better": "too few examples"
                if pair.estimate.low is None
                else {1: "A", -1: "B", 0: "undecided"}[pair.sign * direction],
            }
            for pair in found
        ]
        caption = (
            f"{comparison.title}. Mean difference in {title} on the examples that both jobs have. "
            f"Sign-flip intervals at 95%, with Bonferroni's correction for this table's {len(rows)} "
            f"pair{'s' * (len(rows) > 1)}."
        )
        if rows:
            yield make_table(f"differences_{metric}", f"Paired differences in {title}", caption, rows)


def worst_records(row: Row, count: int) -> list[Record]:
    """Those of highest KL, with their texts where the job has them."""
    measured = [record for record in row.job.records if record["kl"] is not None]
    worst = sorted(measured, key=lambda record: -record["kl"])[:count]
    return [row.job.texts.get(record["example_id"], {}) | record for record in worst]


def worst_table(comparison: Comparison, count: int, texts: bool) -> Table | None:
    rows = [
        {
            "method": row.marked_label,
            "example_id": record["example_id"],
            "example_kl": record["kl"],
            "example_score": record.get("score"),
            "reference_score": record.get("reference_score"),
        }
        | {key: record.get(key) for key in ("answer", "reference_answer") if texts}
        for row in comparison.rows
        for record in worst_records(row, count)
    ]
    caption = f"{comparison.title}. The examples of highest KL in each job."
    return make_table("worst", "Worst examples", caption, rows) if rows else None


def _points(points: Sequence[Point], speedup: str, *means: str) -> list[dict[str, Cell]]:
    front = {point.row for point in pareto_front(points)}
    return [
        {
            "method": with_marks(point.row.shown(point.row.label), point.marks),
            "n": len(point.records),
            "kl": point.kl,
            **{name: average(point.records, name) for name in means},
            speedup: point.speedup,
            "pareto": "yes" if point.row in front else "",
        }
        for point in points
    ]


def _contests(points: Sequence[Point]) -> list[Hashable | None]:
    return [contest(point.row, point.marks) for point in points]
