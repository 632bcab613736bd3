"""How far each method is from full recomputation, on the held-out sets, with no regard to time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import recorded
from matplotlib.figure import Figure
from recorded import Records, against_reference, estimate, held_out, median, ratio
from scipy.stats import spearmanr
from tables import BACKGROUND, PASSAGES, answers, closest_first, kl, printed, table

from chunkreuse.experiment.calibration import outcome, threshold
from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report import drawing
from chunkreuse.report.formats import Table, shown
from chunkreuse.results.records import group

DRIFTBLEND = "driftblend match=chunks"
OURS = DRIFTBLEND, "distilled", "distilled ratio=0"
BOUND, RATE = 0.02, 0.1  # of the risk score's calibration
HARMLESS = {"bf16": "Full recomputation in bf16", "order": "Full recomputation, passages reordered"}
SELECTIONS = {
    "None": "reposition",
    "CacheBlend's": "cacheblend",
    "By the text": "driftblend_quick",
    "By a probe": "driftblend_quick probe=true",
}


def _methods(with_context: bool) -> dict[str, Records]:
    """Return ours, with either the rivals at their defaults or those that were given a stored context."""
    jobs = held_out("methods").items()
    return closest_first(
        {label: job for label, job in jobs if label in OURS or (BACKGROUND in label) == with_context}
    )


def _every_method(name: str, with_context: bool) -> Table:
    rows = []
    for label, records in _methods(with_context).items():
        flops = estimate(records, "flop_speedup").mean
        rows.append([printed(label), kl(records), *answers(records), against_reference(records), flops])
    return table(name, "method, KL, changed answers, lost answers, F1 - full, FLOP speed-up", rows)


def _harmless() -> Mapping[str, Records]:
    return group(
        json.loads((recorded.RECORDS / "scale.json").read_text("utf-8")), lambda record: record["change"]
    )


def _scale() -> Table:
    rows = [
        [HARMLESS[change], kl(records), *answers(records), against_reference(records)]
        for change, records in _harmless().items()
    ]
    return table("scale", "change, KL, changed answers, lost answers, F1 - full", rows)


def _factorial_job(selection: str, context: bool, correct: bool) -> Records:
    method, *options = SELECTIONS[selection].split()
    if method == "driftblend_quick":
        options += ["correct=true"] * correct + ["encode_after=bos"] * (not context)
    elif context:
        options.append(PASSAGES.strip())
    return held_out("factorial")[" ".join([method, *sorted(options)])]


def _factorial() -> Table:
    rows: list[list[Any]] = []
    for selection, correct in product(SELECTIONS, (False, True)):
        if correct and not SELECTIONS[selection].startswith("driftblend"):
            continue
        alone, after = (_factorial_job(selection, context, correct) for context in (False, True))
        rows.append([selection, "yes" if correct else "no", kl(alone), kl(after), ratio(after, alone)])
    return table("factorial", "selection, correction, KL with no context, KL with context, their ratio", rows)


def _with_context(label: str) -> str:
    return printed(label) + " + context" * (PASSAGES in label)


def _summaries() -> Table:
    rows = []
    jobs = {recorded.label_of(job): job.records for job in recorded.jobs("summaries")}
    for label, records in closest_first(jobs).items():
        name = _with_context(label)
        changed, _ = answers(records)
        rows.append(
            [name, kl(records), changed, against_reference(records), estimate(records, "flop_speedup").mean]
        )
    return table("summaries", "method, KL, changed answers, ROUGE-L - full, FLOP speed-up", rows)


def _ruler() -> Table:
    rows: list[list[Any]] = []
    lengths = group(recorded.jobs("ruler"), lambda job: job.config["task"]["max_tokens"])
    for length, jobs in sorted(lengths.items()):
        found = closest_first({recorded.label_of(job): job.records for job in jobs})
        for index, (label, records) in enumerate(found.items()):
            figures = kl(records), median(records, "kl"), against_reference(records)
            rows.append(["" if index else str(length), _with_context(label), *figures])
    return table("ruler", "length, method, KL, median, score - full", rows)


def fidelity_tables() -> Iterator[Table]:
    yield _every_method("methods", with_context=False)
    yield _every_method("levelled", with_context=True)
    yield from (_scale(), _factorial(), _summaries(), _ruler())


def _with_passages() -> list[Records]:
    """Return every job but the control that leaves the passages out, which is far from all the others."""
    return [records for label, records in held_out("methods").items() if label != "no_context"]


def _harm(records: Records, name: str) -> float:
    """Return a metric's mean, with its sign such that more is worse."""
    mean = estimate(records, name).mean
    return -mean if name == "score_difference" else mean


def fidelity_numbers() -> dict[str, str]:
    methods = held_out("methods")
    found: dict[str, Any] = {}
    rivals = [label for label in _methods(with_context=True) if label not in OURS]
    found |= {f"over best rival/{label}": ratio(methods[label], methods[rivals[0]]) for label in OURS}
    found["over SemPIC"] = ratio(methods["distilled ratio=0"], methods["sempic" + BACKGROUND])
    for selection in "By the text", "By a probe":
        corrected, plain = (_factorial_job(selection, True, correct) for correct in (True, False))
        found[f"correction/{selection}"] = ratio(corrected, plain)
        found[f"selection/{selection}"] = ratio(plain, _factorial_job("CacheBlend's", True, False))

    jobs = _with_passages()
    divergences = [estimate(records, "kl").mean for records in jobs]
    found["follows/jobs"] = len(jobs)
    for name in "changed_answer", "lost_answer", "score_difference":
        harms = [_harm(records, name) for records in jobs]
        found[f"follows/{name}"] = f"{spearmanr(divergences, harms).statistic:.2f}"
    found["reference/F1"] = estimate(methods["cacheblend"], "reference_score").mean
    found["summaries/tokens"] = round(
        float(recorded.average(recorded.run("summaries", "cacheblend"), "reference_answer_tokens") or 0)
    )

    risky = methods[DRIFTBLEND]
    found["risk"] = recorded.risk_correlation(risky)
    tested = outcome(risky[1::2], BOUND, threshold(risky[::2], BOUND, RATE))
    found |= {f"calibration/{name}": value for name, value in vars(tested).items()}
    return {name: shown(value) for name, value in found.items()}


def against_answers() -> Figure:
    """Plot three measures of harm against KL, with a point for each job."""
    titles = {
        "changed_answer": "Changed answers",
        "lost_answer": "Lost right answers",
        "score_difference": "F1 lost",
    }
    figure, panels = drawing.grid(len(titles), 6.5, 2, 2.1, sharex=True)
    harmless = _harmless()
    series = {"A method": _with_passages()} | {name: [harmless[change]] for change, name in HARMLESS.items()}
    legend: drawing.Legend = {}
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for index, (label, jobs) in enumerate(series.items()):
            for records in jobs:
                across = Estimate(len(records), estimate(records, "kl").mean)
                dot = drawing.Dot(across, Estimate(len(records), _harm(records, name)))
                legend |= drawing.curve(axes, label, [dot], index)
        axes.set(xscale="log", xlabel="Mean KL, nats")
        axes.set_title(title, fontsize=drawing.FONT)
    panels[0].set_xticks([0.001, 0.01, 0.1], ["0.001", "0.01", "0.1"])
    return drawing.finish(figure, legend)
