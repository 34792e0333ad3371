"""The plots of an experiment, made from its rows alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from laplacer.errors import escape_controls
from laplacer.experiments.entries import Section, case_names, group_by
from laplacer.experiments.results import Row
from laplacer.experiments.slugs import distinct_slugs
from laplacer.experiments.statistics import best_so_far, improvements, quality
from laplacer.problem.arrays import Floats

_MOST_PANELS = 24
Styles = dict[str, dict[str, Any]]


def make_plots(rows: Sequence[Row]) -> dict[str, Figure]:
    """The plots by file name. The longest budget's have plain names, and the others add their budget."""
    rows = [row for row in rows if not row.error]
    styles = {
        method: {
            "color": colormaps["tab10"](n % 10),
            "linestyle": ("-", "--", ":")[n // 10 % 3],
            "label": method,
        }
        for n, method in enumerate(group_by(rows, lambda row: row.placer))
    }
    sections = _longest_first(rows)
    plots = _named(
        "convergence",
        {one.name(""): _convergence(one, runs, styles) for one, runs in _comparisons(sections).items()},
    )
    timed = [row for one, runs in sections.items() if not one.has_episodes for row in runs]
    titled = group_by(timed, lambda row: row.budget_title)
    plots |= _named("quality", {title: _quality(runs, styles) for title, runs in titled.items()})
    longest = {title: sections[Section.of(runs[0])] for title, runs in titled.items()}
    scalings = {title: figure for title, runs in longest.items() if (figure := _scaling(runs, styles))}
    return plots | _named("scaling", scalings)


def _longest_first(rows: Sequence[Row]) -> dict[Section, list[Row]]:
    """The sections in which some run fits, from the longest budget down. Budgets in episodes come last."""
    seconds = {
        budget: max(row.search_seconds for row in runs)
        for budget, runs in group_by(rows, lambda row: row.budget).items()
    }
    sections = [item for item in group_by(rows, Section.of).items() if any(row.fits for row in item[1])]
    return dict(sorted(sections, key=lambda item: (item[0].has_episodes, -seconds[item[1][0].budget])))


def _comparisons(sections: dict[Section, list[Row]]) -> dict[Section, list[Row]]:
    """The sections to plot. One is left out if all its curves are the starts of a longer budget's."""
    kept: dict[Section, set[tuple[object, ...]]] = {}
    for section, runs in sections.items():
        curves = {(section.title, section.in_evaluations, row.placer, row.case) for row in runs}
        if not any(curves <= shown for shown in kept.values()):
            kept[section] = set(curves)
    return {section: sections[section] for section in kept}


def _named(kind: str, figures: dict[str, Figure]) -> dict[str, Figure]:
    others = distinct_slugs([f"{kind} {name or 'untitled'}" for name in list(figures)[1:]])
    names = [kind, *(name if name != kind else f"{kind}-other" for name in others)]
    return dict(zip(names, figures.values(), strict=False))


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(6, 4 * columns) + 2, max(4.5, 3.2 * rows)), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, panel + 1) for panel in range(count)]


def _finish(figure: Figure, title: str = "") -> Figure:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    has_bands = any(axes.collections for axes in figure.axes)
    figure.legend(
        lines.values(),
        list(map(_plain, lines)),
        loc="outside right center",
        frameon=False,
        title="bands: from the best\nseed to the worst" if has_bands else None,
        title_fontsize="small",
    )
    if title:
        figure.suptitle(_plain(title))
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.set_title(_plain(axes.get_title()))
    return figure


def _plain(name: str) -> str:
    """Matplotlib reads `$` as the start of a formula, and hides a label that starts with `_`."""
    return " " + escape_controls(name).replace("$", r"\$")


def _moments(rows: Sequence[Row], in_evaluations: bool) -> Floats:
    first = min((improvements(row, in_evaluations)[0][0] for row in rows if row.fits), default=0)
    earliest = 1 if in_evaluations else 1e-4
    last = max(*(_spent(row, in_evaluations) for row in rows), 10 * earliest)
    return np.geomspace(max(first, earliest), last * 1.05, 300)


def _spent(row: Row, in_evaluations: bool) -> float:
    return row.evaluations if in_evaluations else row.search_seconds


def _axis_name(in_evaluations: bool) -> str:
    return "evaluations" if in_evaluations else "search time (s)"


def _band(axes: Axes, x: Any, seeds: Any, style: dict[str, Any], step: Any = None) -> None:
    """Shade from the best seed to the worst, since so few support no finer statistic.

    `seeds` has the shape `(seeds, points)`.
    """
    if len(seeds) > 1:
        low, high = np.min(seeds, axis=0), np.max(seeds, axis=0)
        axes.fill_between(x, low, high, step=step, color=style["color"], alpha=0.15, linewidth=0)


def _convergence(section: Section, rows: Sequence[Row], styles: Styles) -> Figure:
    """The median over seeds, in which a run with no fit yet counts as infinitely slow."""
    cases = list(group_by(rows, lambda row: row.case).items())[:_MOST_PANELS]
    figure, panels = _panels(len(cases))
    for axes, (case, runs) in zip(panels, cases, strict=True):
        moments = _moments(runs, section.in_evaluations)
        finals = [1e3 * quality(row) for row in runs if row.fits and row.step_time]
        for method, own in group_by(runs, lambda row: row.placer).items():
            seeds = 1e3 * np.array([best_so_far(row, moments, section.in_evaluations) for row in own])
            axes.plot(moments, np.median(seeds, axis=0), drawstyle="steps-post", **styles[method])
            # The band starts once every seed has a fit. One that never does takes it past the top.
            seeds[[not row.fits for row in own]] = 2 * max(finals, default=math.inf)
            _band(axes, moments, seeds, styles[method], "post")
        axes.set(title=case_names(rows)[case], xscale="log", xlim=(moments[0], moments[-1]))
        if finals:
            axes.set_ylim(0.97 * min(finals), 1.1 * max(finals))
    figure.supxlabel(_axis_name(section.in_evaluations))
    figure.supylabel("best simulated step time (ms), median over seeds")
    return _finish(figure, section.heading("Convergence"))


def _by_seed(rows: Sequence[Row], value: Callable[[Row], Any]) -> tuple[Any, dict[int, Any]]:
    """The mean over problems: of all runs, and of each seed that ran on every problem."""
    cases = group_by(rows, lambda row: row.case).values()
    mean = np.mean([np.mean([value(row) for row in runs], axis=0) for runs in cases], axis=0)
    seeds = group_by(rows, lambda row: row.seed).items()
    return mean, {
        seed: np.mean([value(row) for row in own], axis=0) for seed, own in seeds if len(own) == len(cases)
    }


def _points(
    axes: Axes,
    points: Sequence[tuple[Any, Sequence[Row]]],
    value: Callable[[Row], float],
    style: dict[str, Any],
) -> None:
    """A marker for the runs at each x."""
    x = [at for at, _ in points]
    means, seeds = zip(*(_by_seed(runs, value) for _, runs in points), strict=True)
    axes.plot(x, means, marker="o", **style)
    if any(len(own) > 1 for own in seeds):
        ends = [[end(own.values(), default=np.nan) for own in seeds] for end in (min, max)]
        _band(axes, x, ends, style)


def _on_shared_problems(rows: Sequence[Row]) -> list[Row]:
    """The rows of one set of problems, and of the methods that ran on all of them.

    Means compare only over equal problems. Of the sets that the methods ran on, this takes the one that keeps
    the most pairs of a method and a problem.
    """
    ran_on = {
        method: {row.case for row in own} for method, own in group_by(rows, lambda row: row.placer).items()
    }
    sets = list(ran_on.values())
    cases = max(sets, key=lambda one: len(one) * sum(one <= other for other in sets), default=set())
    return [row for row in rows if row.case in cases and cases <= ran_on[row.placer]]


def _quality(rows: Sequence[Row], styles: Styles) -> Figure:
    """Step time against search effort, averaged over problems, where every run has a plan that fits.

    With several budgets each is a point. With one, its curves are drawn.
    """
    title, in_evaluations = rows[0].budget_title, all(Section.of(row).in_evaluations for row in rows)
    best = {case: min(map(quality, runs)) for case, runs in group_by(rows, lambda row: row.case).items()}
    rows = _on_shared_problems([row for row in rows if 0 < best[row.case] < math.inf])
    figure, (axes,) = _panels(1)
    several, cases = len({row.budget for row in rows}) > 1, {row.case for row in rows}
    moments = _moments(rows, in_evaluations) if rows else np.zeros(0)
    for method, own in group_by(rows, lambda row: row.placer).items():
        missing = sum(not row.fits for row in own)
        style: dict[str, Any] = styles[method] | {
            "label": method + f" (no fit in {missing} runs)" * bool(missing)
        }
        if several:
            points = [
                (np.mean([_spent(row, in_evaluations) for row in runs]), runs)
                for runs in group_by(own, lambda row: row.budget).values()
            ]
            points.sort(key=lambda point: point[0])
            _points(axes, points, lambda row: quality(row) / best[row.case], style)
        else:
            mean, seeds = _by_seed(
                own, lambda row: best_so_far(row, moments, in_evaluations) / best[row.case]
            )
            axes.plot(moments, mean, drawstyle="steps-post", **style)
            _band(axes, moments, list(seeds.values()), style, "post")
    averaged = f"mean over {len(cases)} problems" if len(cases) > 1 else "on one problem"
    axes.set(xlabel=_axis_name(in_evaluations), ylabel=f"simulated step time / best found,\n{averaged}")
    drawn = [np.asarray(line.get_xydata()) for line in axes.lines]
    if any((np.isfinite(xy[:, 1]) & (xy[:, 0] > 0)).any() for xy in drawn):
        axes.set_xscale("log")
    return _finish(figure, title)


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
            _points(axes, points, lambda row: (row.single_device_time or 0) / quality(row), styles[method])
        axes.set(xlabel=name, xscale="log", title=runs[0].cluster if name == "ops" else runs[0].graph)
    figure.supylabel("simulated speed-up over one device (0 if no fit)")
    return _finish(figure, rows[0].budget_title)
