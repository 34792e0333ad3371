"""The plots of an experiment, made from its rows alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from laplacer.errors import escape_controls
from laplacer.experiments.entries import case_names, group_by
from laplacer.experiments.results import Row
from laplacer.experiments.statistics import best_so_far, quality
from laplacer.problem.arrays import Floats

_MOST_PANELS = 24
Styles = dict[str, dict[str, Any]]


def make_plots(rows: Sequence[Row]) -> dict[str, Figure]:
    timed = [row for row in rows if not row.error and not row.budget_episodes]
    if not any(row.fits for row in timed):
        return {}
    styles = {
        method: {
            "color": colormaps["tab10"](n % 10),
            "linestyle": ("-", "--", ":")[n // 10 % 3],
            "label": method,
        }
        for n, method in enumerate(group_by(timed, lambda row: row.placer))
    }
    budgets = group_by(timed, lambda row: row.budget).values()
    longest = max(budgets, key=lambda runs: max(row.search_seconds for row in runs))
    plots = {"convergence": _convergence(longest, styles), "quality": _quality(timed, styles)}
    return plots | ({"scaling": scaling} if (scaling := _scaling(longest, styles)) else {})


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(6, 4 * columns) + 2, max(4.5, 3.2 * rows)), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, panel + 1) for panel in range(count)]


def _finish(figure: Figure) -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), list(map(_plain, lines)), loc="outside right upper", frameon=False)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.set_title(_plain(axes.get_title()))
    return figure


def _plain(name: str) -> str:
    """Matplotlib reads `$` as the start of a formula, and hides a label that starts with `_`."""
    return " " + escape_controls(name).replace("$", r"\$")


def _moments(rows: Sequence[Row]) -> Floats:
    first = min((row.progress[0][0] for row in rows if row.fits), default=0)
    last = max(max(row.search_seconds for row in rows), 1e-3)
    return np.geomspace(max(first, 1e-4), last * 1.05, 300)


def _convergence(rows: Sequence[Row], styles: Styles) -> Figure:
    """The median over seeds, in which a run with no fit yet counts as infinitely slow."""
    cases = list(group_by(rows, lambda row: row.case).items())[:_MOST_PANELS]
    figure, panels = _panels(len(cases))
    for axes, (case, runs) in zip(panels, cases, strict=True):
        moments = _moments(runs)
        for method, own in group_by(runs, lambda row: row.placer).items():
            median = np.median([best_so_far(row, moments) for row in own], axis=0)
            axes.plot(moments, 1e3 * median, drawstyle="steps-post", **styles[method])
        axes.set(title=case_names(rows)[case], xscale="log", xlim=(moments[0], moments[-1]))
        if finals := [1e3 * quality(row) for row in runs if row.fits and row.step_time]:
            axes.set_ylim(0.97 * min(finals), 1.1 * max(finals))
    figure.supxlabel("search time (s)")
    figure.supylabel("best simulated step time (ms), median over seeds")
    return _finish(figure)


def _quality(rows: Sequence[Row], styles: Styles) -> Figure:
    """One point per budget, or else the one budget's curves. An average needs every run to have a fit."""
    best = {case: min(map(quality, runs)) for case, runs in group_by(rows, lambda row: row.case).items()}
    rows = [row for row in rows if 0 < best[row.case] < math.inf]
    figure, (axes,) = _panels(1)
    several, cases = len({row.budget for row in rows}) > 1, {row.case for row in rows}
    for method, own in group_by(rows, lambda row: row.placer).items():
        if {row.case for row in own} != cases:
            continue
        missing = sum(not row.fits for row in own)
        style: dict[str, Any] = styles[method] | {
            "label": method + f" (no fit in {missing} runs)" * bool(missing)
        }
        if several:
            points = [
                np.mean([(row.search_seconds, quality(row) / best[row.case]) for row in runs], axis=0)
                for runs in group_by(own, lambda row: row.budget).values()
            ]
            axes.plot(*np.array(sorted(map(tuple, points))).T, marker="o", **style)
        else:
            moments = _moments(rows)
            ratios = np.mean([best_so_far(row, moments) / best[row.case] for row in own], axis=0)
            axes.plot(moments, ratios, drawstyle="steps-post", **style)
    axes.set(xlabel="search time (s)", ylabel="simulated step time / best found, mean over problems")
    if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        axes.set_xscale("log")
    return _finish(figure)


def _scaling(rows: Sequence[Row], styles: Styles) -> Figure | None:
    """A panel for each of devices, bandwidth and graph size that varies while the rest is held."""
    rows = [row for row in rows if row.devices and row.bandwidth and row.ops]
    axes_of: dict[str, tuple[Callable[[Row], Any], Callable[[Row], object]]] = {
        "devices": (lambda row: row.devices, lambda row: (row.graph, row.bandwidth)),
        "bandwidth (GB/s)": (lambda row: (row.bandwidth or 0) / 1e9, lambda row: (row.graph, row.devices)),
        "ops": (lambda row: row.ops, lambda row: row.cluster),
    }
    series = {
        name: runs
        for name, (value, held) in axes_of.items()
        for runs in group_by(rows, held).values()
        if len(set(map(value, runs))) > 2
    }
    if not series.keys() - {"ops"}:
        return None
    figure, panels = _panels(len(series))
    for axes, (name, runs) in zip(panels, series.items(), strict=True):
        for method, own in group_by(runs, lambda row: row.placer).items():
            points = sorted(group_by(own, axes_of[name][0]).items())
            gains = [
                np.mean([(row.single_device_time or 0) / quality(row) for row in at]) for _, at in points
            ]
            axes.plot([x for x, _ in points], gains, marker="o", **styles[method])
        axes.set(xlabel=name, xscale="log", title=runs[0].cluster if name == "ops" else runs[0].graph)
    figure.supylabel("simulated speed-up over one device (0 if no fit)")
    return _finish(figure)
