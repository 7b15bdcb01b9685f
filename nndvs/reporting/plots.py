"""SVG plots, drawn with Matplotlib. Importing this module needs the `report` extra."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from nndvs.errors import require_extra
from nndvs.reporting.page import Plot
from nndvs.terminal import sanitize_text

with require_extra("report"):
    import matplotlib
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

WIDTH_INCHES = 11
_MARKERS = "osD^vP*X"
_LINE_STYLES = ("-", "--", ":")
_THRESHOLD_LINE_STYLES = ("--", "-.", ":")
_COLOR_COUNT = 10  # in Matplotlib's default cycle


@contextmanager
def _create_figure(height_inches: float) -> Iterator[Figure]:
    with matplotlib.rc_context(
        {
            "text.parse_math": False,  # a file name may contain dollar signs
            "svg.fonttype": "none",  # the browser has fonts for every script
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "grid.color": "#e6e9ee",
            "font.size": 9,
        }
    ):
        yield Figure((WIDTH_INCHES, height_inches), layout="constrained")


def _render_figure(figure: Figure, title: str, legend: Mapping[str, Artist], notes: Sequence[str]) -> Plot:
    figure.legend(legend.values(), map(sanitize_text, legend), loc="outside right upper", frameon=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(title, svg.getvalue(), notes)


def _set_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    # The default tick labels use mathtext, which is disabled.
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter())


def _draw_thresholds(axes: Axes, thresholds: Mapping[str, float]) -> dict[str, Artist]:
    return {
        name: axes.axhline(y, color="black", linestyle=style, linewidth=1)
        for (name, y), style in zip(thresholds.items(), cycle(_THRESHOLD_LINE_STYLES))
    }


def _fit_height_to_legend(min_inches: float, legend_line_count: int) -> float:
    return max(min_inches, 0.4 + 0.2 * legend_line_count)


def plot_lines(
    title: str,
    x_label: str,
    panels: Mapping[str, Mapping[str, ArrayLike]],
    *,
    log: bool = False,
    thresholds: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
) -> Plot:
    """Plot series against their index, in stacked panels with one x axis.

    `panels` maps each y label to its series by name, and all panels have the same names. `log` selects a logarithmic
    y axis. `thresholds` maps the name of each horizontal line to its y value.
    """
    thresholds = thresholds or {}
    legend: dict[str, Artist] = {}
    legend_line_count = max(map(len, panels.values())) + len(thresholds)
    with _create_figure(_fit_height_to_legend(1.4 + 1.6 * len(panels), legend_line_count)) as figure:
        all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (y_label, series) in zip(all_axes, panels.items(), strict=True):
            for index, (name, values) in enumerate(series.items()):
                style = _LINE_STYLES[index // _COLOR_COUNT % len(_LINE_STYLES)]
                legend[name] = axes.plot(np.asarray(values), style, linewidth=1.2)[0]
            legend |= _draw_thresholds(axes, thresholds)
            axes.set_ylabel(y_label)
            if log:
                _set_log_scale(axes)
        all_axes[-1].set_xlabel(x_label)
        return _render_figure(figure, title, legend, notes)


def plot_stacked_bars(
    title: str, x_label: str, bars: Mapping[str, Mapping[str, float]], notes: Sequence[str] = ()
) -> Plot:
    """Plot horizontal stacked bars. `bars` maps each bar's name to the lengths of its segments by name."""
    legend: dict[str, Artist] = {}
    with _create_figure(1.2 + 0.3 * len(bars)) as figure:
        axes = figure.subplots()
        positions = np.arange(len(bars))
        offsets = np.zeros(len(bars))
        for name in dict.fromkeys(name for segments in bars.values() for name in segments):
            lengths = [segments.get(name, 0.0) for segments in bars.values()]
            legend[name] = axes.barh(positions, lengths, 0.6, offsets)[0]
            offsets = offsets + lengths
        axes.set_yticks(positions, [sanitize_text(label, keep_newlines=True) for label in bars])
        axes.set(xlabel=x_label, ylim=(len(bars) - 0.4, -0.6))
        return _render_figure(figure, title, legend, notes)


def plot_scatter(
    title: str,
    x_label: str,
    y_label: str,
    points: Mapping[str, tuple[float, float]],
    *,
    log: bool = False,
    thresholds: Mapping[str, float] | None = None,
    notes: Sequence[str] = (),
) -> Plot:
    """Plot named (x, y) `points`, with x starting at zero. `log` and `thresholds` are as in `plot_lines`."""
    thresholds = thresholds or {}
    legend: dict[str, Artist] = {}
    with _create_figure(_fit_height_to_legend(3.2, len(points) + len(thresholds))) as figure:
        axes = figure.subplots()
        for (name, (x, y)), marker in zip(points.items(), cycle(_MARKERS)):
            legend[name] = axes.plot(x, y, marker, markersize=7, alpha=0.85)[0]
        legend |= _draw_thresholds(axes, thresholds)
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1.1 * max(x for x, _ in points.values())))
        if log:
            _set_log_scale(axes)
        return _render_figure(figure, title, legend, notes)


def plot_curves(title: str, x_label: str, panels: Mapping[str, Mapping[str, Sequence[tuple[float, float]]]]) -> Plot:
    """Plot curves in adjacent panels, with y starting at zero. `panels` maps each y label to (x, y) lists by name."""
    legend: dict[str, Artist] = {}
    with _create_figure(4) as figure:
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (y_label, curves) in zip(all_axes, panels.items(), strict=True):
            for (name, points), marker in zip(curves.items(), cycle(_MARKERS)):
                legend[name] = axes.plot(*np.transpose(points), marker=marker)[0]
            axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
            axes.locator_params("x", nbins=5)
        return _render_figure(figure, title, legend, ())
