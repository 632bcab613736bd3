"""A recorded agent's conversations, replayed whole and with old tool results pruned."""

from __future__ import annotations

from statistics import fmean
from typing import Any

import recorded
from recorded import Records, average, column, estimate
from tables import method_name, table

from chunkreuse.report.formats import Table

METHODS = "prefix_hosted", "pie", "driftblend"
POLICIES = "append", "prune"


def _requests(policy: str, method: str) -> Records:
    (job,) = (
        job
        for job in recorded.jobs("agent_log")
        if job.config["task"]["policy"] == policy and job.label.split()[0] == method
    )
    return job.records


def agent_log_table() -> Table:
    """Every cost is a share of one bill: that for the whole conversations, with no cache."""
    uncached = sum(column(_requests("append", METHODS[0]), "reference_cost"))
    rows: list[list[Any]] = []
    for policy in POLICIES:
        for index, method in enumerate(METHODS):
            records = _requests(policy, method)
            rows.append(
                [
                    "" if index else policy,
                    method_name(method),
                    round(fmean(column(records, "prompt_tokens"))),
                    f"{estimate(records, 'computed_share').mean:.1%}",
                    f"{sum(column(records, 'cost')) / uncached:.1%}",
                    average(records, "kl"),
                    f"{estimate(records, 'changed_answer').mean:.0%}",
                ]
            )
    return table("agent_log", "policy, method, tokens, computed, cost, KL, changed answers", rows)
