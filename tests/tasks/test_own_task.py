"""The manual's task runs as it is printed."""

# ruff: noqa: F811

import re
from pathlib import Path

from runs import lab, saved_model  # noqa: F401

GUIDE = (Path(__file__).parents[2] / "docs/tasks.md").read_text("utf-8")


def test_the_manuals_task_runs_and_its_chunks_hit(lab):
    Path("facts.py").write_text(re.search(r"(?s)## Your own task.*?```python\n(.*?)```", GUIDE)[1])
    Path("task/facts.yaml").write_text("_target_: facts.Facts\n")
    records = lab.one("task=facts", "method=reposition").records
    assert [(record["example_id"], record["reused"], record["score"]) for record in records] == [
        ("north", 62, 0),
        ("south", 62, 0),
    ]
