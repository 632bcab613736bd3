"""The trained methods' trials, and the cost of training Distilled."""

from __future__ import annotations

import json
from typing import Any

import recorded
from tables import printed, table

from chunkreuse.report.formats import Table, shown


def tuning_table() -> Table:
    rows = []
    for file in (recorded.RECORDS / "tuning").glob("*.json"):
        run = json.loads(file.read_text("utf-8"))
        (_, before), (_, after) = run["training"]["validation_kl"]
        setting = run["method"]["options"]["encode_after"], f"{run['training']['lr']:g}"
        rows.append([printed(file.stem.rsplit("_", 2)[0]), *setting, before, after])
    return table("tuning", "method, stored after, rate, KL untrained, after 100 steps", sorted(rows))


def training_numbers() -> dict[str, str]:
    """Give the steps, minutes and validation KL of both stages of Distilled's training."""
    found: dict[str, str] = {}
    for model in "135m", "360m":
        second = json.loads((recorded.RECORDS / "training" / model / "distilled.json").read_text("utf-8"))
        for stage, run in ("first", second["continues"]), ("second", second):
            training: dict[str, Any] = run["training"]
            figures = {
                "steps": training["steps"],
                "minutes": round(training["seconds"] / 60),
                "before": training["validation_kl"][0][1],
                "after": training["validation_kl"][-1][1],
            }
            found |= {f"training/{model}/{stage}/{name}": shown(value) for name, value in figures.items()}
    return found
