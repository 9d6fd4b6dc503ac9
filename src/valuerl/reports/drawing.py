"""Panels of curves, intervals or dots, drawn without pyplot so that no global state changes."""

import io
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from valuerl.figures import Estimate
from valuerl.reports.fonts import font_style
from valuerl.reports.text import one_line

# Matplotlib's petroff10 colours, made for colour-vision deficiencies, with purple before grey.
COLOURS = (
    *("#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#94a4a2"),
    *("#a96b59", "#e76300", "#b9ac70", "#717581", "#92dadd"),
)
MARKERS = "os^Dv<P>X*h"
DASHES = ("-", "--", ":", "-.")
DOTS_PER_INCH = 130
MOST_PIXELS = 30_000  # In height. A taller image would be more than browsers show.
_FONT_SIZE = 9
_LINE_INCHES = 0.17
_STYLE: dict[Any, Any] = {
    "font.size": _FONT_SIZE,
    "text.parse_math": False,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.unicode_minus": False,  # That one sign would double the time to embed a PDF's font.
    "xtick.bottom": False,  # The grid marks the same places.
    "ytick.left": False,
    "grid.color": "#e6e6e6",
}
_REFERENCE: dict[str, Any] = {"color": "#333333", "linestyle": (0, (4, 3)), "linewidth": 0.8}


class Curve(NamedTuple):
    variant: str
    band: pd.DataFrame  # The columns value, low and high, indexed by x.


class Interval(NamedTuple):
    label: str
    variant: str  # Gives the colour.
    estimate: Estimate
    seeds: Sequence[float] = ()


class Dot(NamedTuple):
    x: float
    y: float
    hollow: bool
    starred: bool


class Scatter(NamedTuple):
    variant: str
    x_label: str
    dots: Sequence[Dot]
    log: bool
    ticks: Mapping[float, str]  # Empty where x is a number.


@dataclass(frozen=True)
class Panel:
    title: str
    curves: Sequence[Curve] = ()
    intervals: Sequence[Interval] = ()
    scatter: Scatter | None = None
    reference: float | None = None  # Where a dashed line goes.
    margin: float = 0.0  # How far a shade reaches to both sides of 0.
    limits: tuple[float, float] | None = None  # Of the axis that holds the values.


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_label: str
    y_label: str
    panels: Sequence[Panel]  # Empty if this report has no use for the chart.
    staircase: bool = False


class Drawn(NamedTuple):
    chart: Chart
    png: bytes
    pdf: bytes


def draw(chart: Chart, variants: Sequence[str]) -> Drawn:
    """A variant's place in `variants` gives it the same look in every chart."""
    looks = {variant: _look(index) for index, variant in enumerate(variants)}
    png, pdf = io.BytesIO(), io.BytesIO()
    with _house_style([*variants, *(panel.title for panel in chart.panels)]):
        first = chart.panels[0]
        figure = (_curves if first.curves else _scatters if first.scatter else _intervals)(
            chart, looks
        )
        dpi = min(DOTS_PER_INCH, MOST_PIXELS / figure.get_figheight())
        figure.savefig(png, format="png", dpi=dpi, pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Drawn(chart, png.getvalue(), pdf.getvalue())


@contextmanager
def _house_style(names: Sequence[str]) -> Iterator[None]:
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        mpl.rcParams.update(font_style(one_line("".join(names))))
        # A name may hold characters that no installed font has. The tables still show them.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _look(index: int) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index // len(COLOURS) % len(DASHES)],
    }


def _curves(chart: Chart, looks: dict[str, dict[str, Any]]) -> Figure:
    shown = {curve.variant for panel in chart.panels for curve in panel.curves}
    labels = {variant: _shortened(variant) for variant in looks if variant in shown}
    columns = _columns(len(chart.panels), 3)
    size = {1: (6.2, 3.4), 2: (4.0, 2.8), 3: (2.7, 2.1)}[columns]
    entry_width = _widest(list(labels.values())) + 0.7
    legend_columns = min(len(labels), max(1, int(columns * (size[0] + 0.9) / entry_width)))
    legend_height = math.ceil(len(labels) / legend_columns) * 0.2 + 0.15
    figure, all_axes = _grid(chart, columns, size, left=0.8, below=legend_height)
    for axes, panel in zip(all_axes, chart.panels, strict=True):
        for place, (variant, band) in enumerate(panel.curves):
            look, x, spacing = looks[variant], band.index.to_numpy(), max(1, len(band) // 7)
            if band["low"].notna().any():
                opacity = min(0.2, 0.7 / len(panel.curves))
                low, high = band["low"].to_numpy(), band["high"].to_numpy()
                axes.fill_between(x, low, high, color=look["color"], alpha=opacity, linewidth=0)
            axes.plot(
                x,
                band["value"].to_numpy(),
                markevery=(place % spacing, spacing),  # Staggered, so that none hides another.
                markersize=4.5,
                linewidth=1.4,
                drawstyle="steps-post" if chart.staircase else "default",
                **look,
            )
        if panel.limits:
            axes.set_ylim(panel.limits)
        if panel.reference is not None:
            axes.axhline(panel.reference, **_REFERENCE)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if axes.get_xlim()[1] > 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(
        [Line2D([], [], markersize=5, **looks[variant]) for variant in labels],
        [f" {label}" for label in labels.values()],  # A leading underscore would hide the entry.
        loc="lower center",
        ncols=legend_columns,
        handletextpad=0.3,
        frameon=False,
    )
    return figure


def _intervals(chart: Chart, looks: dict[str, dict[str, Any]]) -> Figure:
    labels = [[_shortened(row.label) for row in panel.intervals] for panel in chart.panels]
    left = _widest([label for panel in labels for label in panel]) + 0.45
    columns = _columns(len(chart.panels), 2 if left > 1.5 else 3)
    most_rows = max(map(len, labels))
    size = (4.6 if columns == 1 else 2.9, 0.24 * most_rows + 0.35)
    figure, all_axes = _grid(chart, columns, size, left=left, below=0)
    for axes, panel, names in zip(all_axes, chart.panels, labels, strict=True):
        rows, places = panel.intervals, range(len(panel.intervals))
        _, lows, highs = np.array([row.estimate for row in rows]).T
        axes.hlines(places, lows, highs, [looks[row.variant]["color"] for row in rows], lw=3)
        for place, row in enumerate(rows):
            axes.plot(row.estimate.value, place, mec="black", mew=0.6, **looks[row.variant])
        if seeds := [(x, place + 0.3) for place, row in enumerate(rows) for x in row.seeds]:
            axes.plot(*np.array(seeds).T, "|", color="#333333", markersize=4)
        if panel.reference is not None:
            axes.axvline(panel.reference, **_REFERENCE)
        if panel.margin:
            axes.axvspan(-panel.margin, panel.margin, color="black", alpha=0.08, linewidth=0)
        axes.set_yticks(places, names)
        axes.set(xlim=panel.limits, ylim=(most_rows - 0.3, -0.6))
        axes.grid(False, axis="y")
    return figure


def _scatters(chart: Chart, looks: dict[str, dict[str, Any]]) -> Figure:
    columns = min(len(chart.panels), 4 if len(chart.panels) % 3 else 3)
    figure, all_axes = _grid(chart, columns, (max(1.9, 5 / columns), 2.1), left=0.75, below=0)
    for axes, scatter in zip(
        all_axes, filter(None, (p.scatter for p in chart.panels)), strict=True
    ):
        colour = looks[scatter.variant]["color"]
        x, y, hollow, starred = map(np.array, zip(*scatter.dots, strict=True))
        axes.plot(x[hollow], y[hollow], "o", color="#717581", fillstyle="none", markersize=4)
        axes.plot(x[~hollow], y[~hollow], "o", color=colour, markersize=5)
        axes.plot(x[starred], y[starred], "*", color=colour, mec="black", mew=0.6, markersize=13)
        axes.set_xlabel(_shortened(scatter.x_label, 30))
        axes.margins(0.08)
        if scatter.log:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(
                LogLocator(subs=(1, 2, 5) if x.max() < 30 * x.min() else (1,))
            )
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        elif scatter.ticks:
            most = max(4, 30 // len(scatter.ticks))
            axes.set_xticks([*scatter.ticks], [_shortened(t, most) for t in scatter.ticks.values()])
            axes.set_xlim(x.min() - 0.5, x.max() + 0.5)
        else:
            axes.locator_params(axis="x", nbins=4)
    return figure


def _grid(
    chart: Chart, columns: int, size: tuple[float, float], left: float, below: float
) -> tuple[Figure, list[Axes]]:
    """Placed in inches, since a layout engine would double the time that a report takes."""
    (width, height), right, bottom = size, 0.25, 0.55
    titles = [_wrapped(one_line(panel.title), width) for panel in chart.panels]
    top = 0.2 + _LINE_INCHES * max(map(len, titles))
    rows = math.ceil(len(titles) / columns)
    cell = left + width + right, top + height + bottom
    whole = columns * cell[0], rows * cell[1] + below
    figure, all_axes = Figure(figsize=whole), []
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        x, y = column * cell[0] + left, (rows - 1 - row) * cell[1] + bottom + below
        axes = figure.add_axes((x / whole[0], y / whole[1], width / whole[0], height / whole[1]))
        axes.set(title="\n".join(title), xlabel=chart.x_label, ylabel=chart.y_label)
        axes.xaxis.set_label_coords(0.5, -0.3 / height)
        axes.yaxis.set_label_coords((0.24 - left) / width, 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        all_axes.append(axes)
    return figure, all_axes


def _wrapped(title: str, inches: float) -> list[str]:
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in title)
    per_inch = 12 / (1 + wide / max(1, len(title)))  # A wide character takes the room of two.
    return textwrap.wrap(title, int(inches * per_inch), max_lines=3)


def _columns(panels: int, most: int) -> int:
    return 2 if panels == 4 else min(panels, most)


def _shortened(name: str, most: int = 80) -> str:
    """Keeps both ends, since the variants of a grid differ at the end."""
    name = one_line(name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def _widest(labels: list[str]) -> float:
    """In inches."""
    font = FontProperties(size=_FONT_SIZE)
    widths = (text_to_path.get_text_width_height_descent(s, font, False)[0] for s in set(labels))
    return max(widths) / 72
