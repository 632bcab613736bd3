"""All times come from one clock."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_there_is_one_timer():
    files = [file for folder in ("reuse", "kernels", "baselines") for file in (ROOT / folder).rglob("*.py")]
    assert [file.name for file in files if "perf_counter" in file.read_text("utf-8")] == ["clock.py"]
