"""Edits to an agent's context, and to code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from recorded import Records, against_reference, average, mean, ratio, run
from tables import method_name, table

from chunkreuse.report.formats import Table, shown

BY_EDITS = "driftblend match=edits"
ON_AGENTS = "pie", "cacheblend", BY_EDITS
REPLACED = {
    "inside": ["instruction_edited", "record_edited", "source_replaced"],
    "front": ["tool_removed_front"],
}
CHANGES = {
    "value replaced": [kind for kinds in REPLACED.values() for kind in kinds],
    "later text depends on it": ["instruction_referenced", "record_referenced", "source_answer_kept"],
    "history shortened": ["result_truncated", "result_pruned", "compacted"],
    "change appended": [
        "instruction_appended",
        "source_corrected",
        "tool_added_inline",
        "tool_removed_inline",
    ],
    "unrelated change": ["timestamp", "key_order", "tool_added_front"],
    "branch or repeat": ["branch", "repeat"],
}


def changed(label: str, kinds: Sequence[str]) -> Records:
    return [record for record in run("agent", label) if record["kind"] in kinds]


def change_tables() -> Iterator[Table]:
    rows: list[list[Any]] = []
    for task, stage in ("agent_edit", "agent"), ("code_edit", "edits"):
        pie, ours = (run(stage, label) for label in ("pie", BY_EDITS))
        rows.append([task, len(pie), mean(pie, "kl"), mean(ours, "kl"), ratio(ours, pie)])
    yield table("edits", "task, examples, PIE, DriftBlend, / PIE", rows)
    rows = []
    for change, kinds in CHANGES.items():
        for label in ON_AGENTS:
            # Rounded, so that an exact method shows 0 and not its rounding error.
            records = [
                record | {name: round(record[name], 4) for name in ("kl", "leak") if record[name]}
                for record in changed(label, kinds)
            ]
            answers = average(records, "same_answer"), average(records, "stale")
            figures = [average(records, "kl"), *answers, mean(records, "leak")]
            rows.append([change if label == "pie" else "", method_name(label), len(records), *figures])
    yield table("changes", "change, method, n, KL, same answer, stale, leak", rows)


def change_numbers() -> dict[str, str]:
    found = {f"replaced/{name}": mean(changed("pie", kinds), "kl") for name, kinds in REPLACED.items()}
    found |= {f"agent/{label.split()[0]}": against_reference(run("agent", label)) for label in ON_AGENTS}
    found["agent/more recomputed"] = mean(run("agent", f"{BY_EDITS} ratio=0.2"), "kl")
    return {name: shown(value) for name, value in found.items()}
