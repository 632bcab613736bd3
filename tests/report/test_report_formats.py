import csv
import io
import shutil
import subprocess
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report.formats import Column, Table, as_csv, as_markdown, shown
from chunkreuse.report.latex import as_latex

AWKWARD = [
    r"50% & $3 #1 a_b {x} ~ ^ \input{x}",
    "[1] <b> | \"q\" 'r' `s`",
    "* a--b ,, << !` ?`",
    "naïve Łódź",
]


def table_of(texts, kind="name"):
    columns = [Column("text", "Text", kind), Column("kl", "KL", "estimate")]
    return Table(
        "t", "Title", "A caption\nwith 5% \\ of", columns, [[t, Estimate(2, -0.5, -1.0, 2e-7)] for t in texts]
    )


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.0, "0"),
        (0.5, "0.500"),
        (0.012345, "0.0123"),
        (-3.2e-7, "-3.2e-07"),
        (99.96, "100"),
        (12345.6, "12346"),
    ],
)
def test_numbers_keep_three_figures(value, text):
    assert shown(value) == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_csv_gives_text_back_and_never_as_a_formula(text):
    header, [cell, *numbers] = csv.reader(io.StringIO(as_csv(table_of([text])), newline=""))
    assert (header, numbers) == (["text", "kl", "kl_low", "kl_high"], ["-0.5", "-1.0", "2e-07"])
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))


@pytest.mark.parametrize(("text", "cell"), [("=1+1", "'=1+1"), (" @A1", "' @A1"), ("a=b", "a=b")])
def test_csv_quotes_only_what_a_spreadsheet_would_run(text, cell):
    assert as_csv(table_of([text])).splitlines()[1].split(",")[0] == cell


@given(st.text("ab *_`[]()<>|\\&;#!~-:\n").map("x{}x".format))
def test_markdown_renders_text_as_it_was(text):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(table_of([text])))
    cell = page.split("<td>")[1].split("</td>")[0].replace("<br>", "\n")
    assert "<" not in cell
    assert unescape(cell) == text
    assert ">-0.500 [-1.00, 2.0e-07]</td>" in page


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler"
)
def test_latex_compiles_and_prints_text_as_it_was(tmp_path):
    every = [" ".join(map(chr, range(start, start + 256))) for start in (0, 0x100, 0x2000)]
    (tmp_path / "main.tex").write_text(
        r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs}\begin{document}"
        + "\n"
        + as_latex(table_of([*AWKWARD, "中文\n\n😀"]))
        + "\\newpage\n"
        + as_latex(table_of(every, "prose"))
        + r"\end{document}",
        encoding="utf-8",
    )
    run = {"cwd": tmp_path, "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    built = subprocess.run(["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "main.tex"], **run)
    assert built.returncode == 0, built.stdout[-2000:]
    printed = "".join(subprocess.run(["pdftotext", "-layout", "main.pdf", "-"], **run).stdout.split())
    for text in *AWKWARD, "[U+4E2D][U+6587] [U+1F600]", "\u22120.500 [\u22121.00, 2.0\u00d710\u22127]":
        assert "".join(text.split()) in printed
