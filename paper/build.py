"""Rebuilds every table, figure and quoted number from paper/records, then the PDF.

The tables of the docs are rewritten too, between their `<!-- table NAME -->` marks.
"""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

import agent_log
import changes
import fidelity
import frontier
import gpu
import honesty
import quantised
import served
import speed
import stream
import trained

from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report.drawing import render
from chunkreuse.report.formats import Table, as_markdown, shown
from chunkreuse.report.latex import as_latex

HERE = Path(__file__).resolve().parent
OUT, DOCS = HERE / "generated", HERE.parent / "docs"
IN_LATEX = str.maketrans({"-": "$-$", "%": r"\%"})


def numbers(made: list[Table]) -> dict[str, str]:
    """Each cell as TABLE/ROW/COLUMN, counting columns from 0, and the numbers that no table holds."""
    found = {}
    for table in made:
        first = ""
        for row in table.rows:
            first = str(row[0] or first)
            name = f"{first}, {row[1]}" if table.columns[1].kind == "name" else first
            for index, cell in enumerate(row):
                found[f"{table.name}/{name}/{index}"] = shown(cell)
                if isinstance(cell, Estimate):
                    found[f"{table.name}/{name}/{index}/mean"] = shown(cell.mean)
    found |= fidelity.fidelity_numbers() | changes.change_numbers() | trained.training_numbers()
    found |= frontier.frontier_numbers()
    return found | speed.speed_numbers() | gpu.gpu_numbers() | served.serving_numbers()


def every_table() -> list[Table]:
    return [
        *frontier.frontier_tables(),
        *fidelity.fidelity_tables(),
        *changes.change_tables(),
        *speed.speed_tables(),
        *gpu.gpu_tables(),
        *served.serving_tables(),
        stream.stream_table(),
        agent_log.agent_log_table(),
        quantised.codec_table(),
        trained.tuning_table(),
        honesty.coverage_table(),
    ]


def filled_pages(made: list[Table], quoted: dict[str, str]) -> dict[Path, str]:
    """Return the text of each page of the manual, with its marked tables and numbers filled in."""
    marked = {table.name: f"\n\n{as_markdown(table).strip()}\n\n" for table in made}
    pages = {}
    for page in [HERE.parent / "README.md", *DOCS.glob("*.md")]:
        text = page.read_text("utf-8")
        text = re.sub(r"(?s)(<!-- table (\w+) -->).*?(?=<!-- end -->)", lambda m: m[1] + marked[m[2]], text)
        pages[page] = re.sub(r"(<!-- n (.+?) -->).*?(?=<!-- end -->)", lambda m: m[1] + quoted[m[2]], text)
    return pages


def main() -> None:
    OUT.mkdir(exist_ok=True)
    made = every_table()
    for table in made:
        (OUT / f"{table.name}.tex").write_text(as_latex(table), "utf-8")
    quoted = numbers(made)
    paper = (HERE / "paper.tex").read_text("utf-8")
    lines = (
        rf"\expandafter\def\csname n:{key}\endcsname{{{quoted[key].translate(IN_LATEX)}}}"
        for key in sorted(set(re.findall(r"\\n\{([^}]+)\}", paper)))
    )
    (OUT / "numbers.tex").write_text("\n".join(lines) + "\n", "utf-8")
    figures = {
        "headline": frontier.against_time(["135m"]),
        "larger": frontier.against_time(["360m", "olmo", "granite"]),
        "answers": fidelity.against_answers(),
    }
    for name, figure in figures.items():
        (DOCS / f"{name}.png").write_bytes(render(figure, "png"))
        (OUT / f"{name}.pdf").write_bytes(render(figure, "pdf"))
    speed.draw_throughput(DOCS / "throughput.png")

    for page, text in filled_pages(made, quoted).items():
        page.write_text(text, "utf-8")
    subprocess.run(
        ["latexmk", "-pdf", "-halt-on-error", "-quiet", "-auxdir=generated", "paper"], cwd=HERE, check=True
    )


if __name__ == "__main__":
    main()
