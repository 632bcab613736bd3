"""The fastest job under a bound on KL, and the rest of what a reader of a report asks first."""

import csv
from itertools import pairwise

import numpy as np
import pytest
from made_jobs import only_comparison, write_job

from chunkreuse.cli.report import main
from chunkreuse.report import drawing
from chunkreuse.report.presentation import Presentation
from chunkreuse.report.sections import sections


def sweep(root, examples, **changes):
    """The mean KL falls from 0.08 to 0.002 as the time rises. At ratio 0.1 it is just under 0.02."""
    noise = np.random.default_rng(0).exponential(size=examples)
    for ratio, mean in (0.05, 0.08), (0.1, 0.019), (0.2, 0.005), (0.4, 0.002):
        kl = (mean * noise / noise.mean()).tolist()
        write_job(root, "cacheblend", kl, {"ratio": ratio}, ttft_ms=100 * ratio, **changes)
    return root


def answer(root, capsys, bound):
    assert main([str(root), "--out", str(root.parent / "report"), "--worst", "0", "--max-kl", bound]) == 0
    return capsys.readouterr().out


def test_the_whole_interval_must_be_under_the_bound(tmp_path, capsys):
    runs = sweep(tmp_path / "runs", 100)
    write_job(runs, "peeking", [0.001, 0.002] * 50, ttft_ms=1.0, causal=False)
    said = answer(runs, capsys, "0.02")
    assert "with confidence is CacheBlend ratio=0.2, with KL 0.00500" in said and "20.0 ms" in said
    assert "too few examples to tell whether a faster one is too" in said
    assert "By its mean alone, the best is CacheBlend ratio=0.1," in said
    assert "left out: peeking (non-causal)" in said
    assert "No job's mean KL is under 0.0001." in answer(runs, capsys, "0.0001")


def test_a_small_sample_names_no_job_with_confidence(tmp_path, capsys):
    said = answer(sweep(tmp_path / "runs", 8), capsys, "0.02")
    assert "too few examples to tell" in said and "at least 30" in said and "confidence" not in said


@pytest.mark.parametrize("bound", ["0", "-1", "nan"])
def test_a_bound_must_be_positive(tmp_path, bound):
    assert main([str(sweep(tmp_path / "runs", 4)), "--out", str(tmp_path), f"--max-kl={bound}"]) == 2


def test_a_figure_has_milliseconds_the_bound_and_a_whole_curve(tmp_path):
    write_job(sweep(tmp_path, 4), "cacheblend", [0.01] * 4, {"ratio": 0.15}, ttft_ms=15.0, shared_device=True)
    results = next(
        sections(only_comparison(tmp_path), None, 0, presentation=Presentation(x_axis="ms", max_kl=0.02))
    )
    (axes,) = results.figure.axes
    assert list(axes.lines[0].get_xdata()) == [5, 10, 15, 20, 40]
    assert [0.02, 0.02] in [list(line.get_ydata()) for line in axes.lines]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["5", "7", "10", "15", "20", "30"]
    legend = [text.get_text() for text in results.figure.legends[0].get_texts()]
    assert legend == ["CacheBlend", "Full recomputation", "KL = 0.02", "Hollow: shared its device"]
    assert results.table.rows[2][0].startswith("CacheBlend [")
    assert any(note.endswith("Shared its device.") for note in results.table.footnotes)


@pytest.mark.parametrize("limits", [(5, 40), (210, 3400), (0.0013, 0.016), (1e4, 2e5)])
def test_the_labels_of_a_logarithmic_axis_do_not_touch(limits):
    figure, panels = drawing.grid(2, 6.5, 3)
    for axes in panels:
        axes.set(xscale="log", xlim=limits, ylabel="Mean KL")
        drawing.log_ticks(axes.xaxis)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in panels[0].get_xticklabels()]
    assert len(boxes) >= 3
    assert min(right.x0 - left.x1 for left, right in pairwise(boxes)) > 2


def test_tables_have_one_name_a_row_for_full_recomputation_and_lost_answers(tmp_path, capsys):
    answers = {"same_answer": [1, 0, 0, 0], "correct": [1, 0, 1, 0], "reference_correct": [1, 1, 0, 0]}
    answer(sweep(tmp_path / "runs", 4, **answers), capsys, "1")
    (folder,) = (tmp_path / "report").glob("quiz_*")
    assert not [file.name for file in folder.glob("*.md") if "cacheblend" in file.read_text()]
    first, *_, full = csv.DictReader((folder / "summary.csv").open(encoding="utf-8-sig"))
    assert (first["method"], first["changed_answer"], first["lost_answer"]) == (
        "cacheblend ratio=0.05",
        "0.75",
        "0.25",
    )
    assert [full[key] for key in ("method", "kl", "score", "lost_answer")] == ["full", "0.0", "1.0", "0.0"]
    *_, full = csv.DictReader((folder / "results.csv").open(encoding="utf-8-sig"))
    assert (full["method"], full["speedup"]) == ("Full recomputation", "1.0")
