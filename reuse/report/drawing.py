"""Drawing code that all figures share, so that they are legible at one column's width and in greyscale."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from chunkreuse.metrics.intervals import Estimate
from chunkreuse.report.comparison import is_note
from chunkreuse.report.formats import with_marks

# Sizes, in points.
FONT = 8
SMALL = 7
MARKER = 4.5
DIGIT = 0.65 * FONT  # the width of one
# Okabe and Ito's palette, without the yellow. Shape and dashes tell methods apart, and colour only helps.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP<>Xp*hd"
DASHES = ("-", "--", "-.", ":")
PLAIN = FuncFormatter(lambda value, _: np.format_float_positional(value, 4, fractional=False, trim="-"))
MOST_TICKS = 7
FOOTNOTE = "Hollow: "
# Distances from a dot to its label, in points.
NEAR = (4.5, 7)
FAR = (11, 16, 22, 30, 40, 52)
DIRECTIONS = [(0.85, 0.85), (-0.85, 0.85), (0.85, -0.85), (-0.85, -0.85), (1, 0), (-1, 0), (0, 1), (0, -1)]

Legend = dict[str, Line2D]


class Dot(NamedTuple):
    """A plotted point, with an optional interval on each axis."""

    x: Estimate
    y: Estimate
    marks: Sequence[str] = ()  # a marked dot is hollow. It is off its curve, unless the mark is only a note


def render(figure: Figure, kind: str) -> bytes:
    """Return the figure as the bytes of a PNG or PDF file. Equal figures give equal bytes.

    A PDF embeds TrueType fonts, since publishers refuse Type 3 fonts.
    """
    out = io.BytesIO()
    dpi = 150 if figure.get_figwidth() > 6 else 250
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(out, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    return out.getvalue()


def grid(
    count: int, width: float, least: float, height: float | None = None, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Make a figure of `count` panels, with as many side by side as can each be `least` inches wide.

    `height` is the height of one panel.
    """
    columns = max(1, min(count, int(width / least)))
    rows = math.ceil(count / columns)
    height = height or min(0.75 * width / columns, 3.2)
    margin = 0.2 if rows > 1 or count > 1 else 0.0
    figure = Figure(figsize=(width, rows * height + margin), layout="constrained")
    panels = list(figure.subplots(rows, math.ceil(count / rows), squeeze=False, **shared).flat)
    for axes in panels[count:]:
        axes.remove()
    for axes in panels[:count]:
        axes.tick_params(which="both", labelsize=SMALL, labelbottom=True, pad=2)
        axes.grid(color="0.92", lw=0.6)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        for axis in axes.xaxis, axes.yaxis:
            axis.label.set_fontsize(FONT)
    return figure, panels[:count]


def curve(axes: Axes, name: str, dots: Sequence[Dot], index: int) -> Legend:
    """Draw the dots and their intervals in the style of the `index`-th method. Return the legend entries."""
    colour = COLOURS[index % len(COLOURS)]
    marker = MARKERS[index % len(MARKERS)]
    joined = [dot for dot in dots if all(map(is_note, dot.marks))]
    legend = {}
    has_line = len(joined) > 1
    line: dict[str, Any] = {"color": colour, "lw": 1, "ls": DASHES[index % len(DASHES)] if has_line else ""}
    if has_line:
        axes.plot([dot.x.mean for dot in joined], [dot.y.mean for dot in joined], **line)
    for x, y, marks in dots:
        bar: dict[str, Any] = {"color": colour, "lw": 0.6, "alpha": 0.45}
        if x.low is not None and x.high is not None:
            axes.plot([x.low, x.high], [y.mean] * 2, **bar)
        if y.low is not None and y.high is not None:
            axes.plot([x.mean] * 2, [y.low, y.high], **bar)
        shape: dict[str, Any] = {"marker": marker, "ms": MARKER, "mfc": "white" if marks else colour}
        axes.plot(x.mean, y.mean, ls="", color=colour, zorder=3, **shape)
        if serious := [mark for mark in marks if not is_note(mark)]:
            legend[with_marks(name, serious)] = Line2D([], [], color=colour, ls="", **shape)
        else:
            filled: dict[str, Any] = line | shape | {"mfc": colour}
            legend[name] = Line2D([], [], **filled)
        for note in filter(is_note, marks):
            legend[FOOTNOTE + note] = Line2D([], [], ls="", color="0.3", marker="o", ms=MARKER, mfc="white")
    return legend


def log_ticks(axis: Axis) -> None:
    """Put as many round numbers on a logarithmic axis as can be read, and write them out."""
    low, high = axis.get_view_interval()
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,):
        candidates = [step * 10.0**power for power in powers for step in steps]
        ticks = [tick for tick in candidates if low <= tick <= high]
        if len(ticks) <= MOST_TICKS and not (axis is axis.axes.xaxis and _crowded(axis.axes, ticks)):
            break
    few = len(ticks) < 3 and high < 5 * low
    axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]) if few else FixedLocator(ticks, MOST_TICKS))
    axis.set_major_formatter(PLAIN)
    axis.set_minor_locator(NullLocator())


def _crowded(axes: Axes, ticks: Sequence[float]) -> bool:
    """Say whether two neighbouring labels would touch on a logarithmic x axis."""
    low, high = axes.get_xlim()
    points = 72 * axes.bbox.width / axes.figure.dpi
    return any(
        points * math.log(right / left, high / low) < DIGIT * (max(len(PLAIN(left)), len(PLAIN(right))) + 0.5)
        for left, right in pairwise(ticks)
    )


def wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, max(int(14 * inches), 10))


def finish(figure: Figure, legend: Mapping[str, Line2D], above: bool = False) -> Figure:
    """Add the legend, and freeze the layout so that nothing moves afterwards.

    The legend takes as many columns as fit, and the figure grows to hold it.
    """
    width, height = figure.get_size_inches()
    legend = dict(sorted(legend.items(), key=lambda item: item[0].startswith(FOOTNOTE)))
    labels = [wrapped(label, width - 0.4) for label in legend]
    place: Any = "outside upper center" if above else "outside lower center"
    for columns in range(min(len(labels), 6), 0, -1):
        spacing: dict[str, Any] = {
            "columnspacing": 1,
            "handletextpad": 0.4,
            "labelspacing": 0.3,
            "borderpad": 0,
        }
        box = figure.legend(
            legend.values(), labels, loc=place, ncols=columns, fontsize=SMALL, frameon=False, **spacing
        )
        for text in box.get_texts():
            text.set_parse_math(False)
        extent = box.get_window_extent()
        if extent.width < 0.98 * width * figure.dpi or columns == 1:
            figure.set_size_inches(width, height + extent.height / figure.dpi + 0.1)
            break
        box.remove()
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    return figure


def annotate(axes: Axes, labels: Sequence[tuple[float, float, str]]) -> None:
    """Put each label at the nearest place that covers no other label and no dot. Call this after `finish`.

    Close to its dot, a label avoids lines too if it can. A label gets a line to its dot if the dot is far
    away, or if another dot is nearer.
    """
    point = axes.figure.dpi / 72
    to_pixels = axes.transData.transform
    dots = [to_pixels(np.ravel(line.get_xydata())) for line in axes.lines if line.get_marker() != "None"]
    lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    taken = [Bbox([at, at]).padded(0.7 * MARKER * point) for at in dots]
    places = [*product(NEAR, DIRECTIONS, [lines]), *product(NEAR + FAR, DIRECTIONS, [[]])]
    for x, y, label in labels:
        text = axes.annotate(label, (x, y), (0, 0), textcoords="offset points", fontsize=SMALL - 1, zorder=4)
        text.set_bbox({"fc": "white", "ec": "none", "pad": 0.3, "alpha": 0.8})
        for reach, (across, up), avoided in places:
            _place(text, reach * across, reach * up)
            box = text.get_window_extent().padded(0.5 * point)
            inside = all(axes.bbox.contains(*corner) for corner in box.get_points())
            crossed = any(line.intersects_bbox(box, filled=False) for line in avoided)
            if inside and not crossed and not box.count_overlaps(taken):
                break
        else:  # there is no room for this label, and the table holds its value anyway
            text.remove()
            continue
        taken.append(box)
        own = to_pixels((x, y))
        centre = box.get_points().mean(0)
        if reach in FAR or any(math.dist(centre, dot) < math.dist(centre, own) - 0.1 for dot in dots):
            leader = {"arrowstyle": "-", "lw": 0.4, "color": "0.3", "shrinkA": 0, "shrinkB": 2}
            axes.annotate("", (x, y), text.get_position(), textcoords="offset points", arrowprops=leader)


def _place(text: Text, across: float, up: float) -> None:
    text.set_position((across, up))
    if across > 0:
        text.set_horizontalalignment("left")
    elif across < 0:
        text.set_horizontalalignment("right")
    else:
        text.set_horizontalalignment("center")
    if up > 0:
        text.set_verticalalignment("bottom")
    elif up < 0:
        text.set_verticalalignment("top")
    else:
        text.set_verticalalignment("center")
