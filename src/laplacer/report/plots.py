"""Matplotlib views of a step, for notebooks and papers."""

from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from laplacer.problem import Plan
from laplacer.report.step import CRITICAL_COLOR, DEVICE_COLORS, KIND_COLORS, KINDS, Step

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINKS = 12
_LEGEND: dict[str, Any] = {
    "loc": "lower left",
    "bbox_to_anchor": (0, 1),
    "ncols": 5,
    "frameon": False,
    "fontsize": "small",
}


def _axes(ax: "Axes | None", height: float) -> "Axes":
    from matplotlib import pyplot

    return ax or pyplot.subplots(figsize=(9, height), layout="constrained")[1]


def _plain(text: str) -> str:
    """Dollar signs would start a formula."""
    return text.replace("$", r"\$")


def timeline(step: Step, ax: "Axes | None") -> "Axes":
    from matplotlib.collections import PolyCollection

    tracks = step.tracks(_MOST_LINKS)
    ax = _axes(ax, min(1.2 + 0.28 * len(tracks), 30))
    layers = [
        (name, KIND_COLORS[kind], -0.4, 0.25, [t.kind == kind for t in tracks])
        for kind, name in enumerate(KINDS)
    ]
    layers.append(("critical path", CRITICAL_COLOR, 0.28, 0.42, [track.critical for track in tracks]))
    ends = np.concatenate([np.column_stack([t.start, t.start, t.finish, t.finish]) for t in tracks]) * 1e3
    rows = np.repeat(np.arange(len(tracks)), [len(track.start) for track in tracks])
    for name, color, top, bottom, chosen in layers:
        if (own := np.concatenate(chosen)).any():
            corners: Any = np.stack([ends[own], rows[own, None] + [top, bottom, bottom, top]], axis=2)
            style: dict[str, Any] = {"facecolors": color, "linewidths": 0, "antialiased": False}
            ax.add_collection(PolyCollection(corners, label=name, **style))
    ax.set_yticks(range(len(tracks)), [_plain(track.label) for track in tracks])
    ax.set(xlim=(0, step.seconds * 1e3 or 1), ylim=(len(tracks) - 0.4, -0.6), xlabel="simulated time (ms)")
    ax.legend(**_LEGEND)
    return ax


def memory(step: Step, ax: "Axes | None") -> "Axes":
    ax = _axes(ax, 3)
    for device, color in zip(step.fullest(len(DEVICE_COLORS)), cycle(DEVICE_COLORS)):
        times, levels = step.memory(device)
        times, levels = np.append(times, step.seconds) * 1e3, np.append(levels, levels[-1]) / 2**30
        ax.step(
            times, levels, where="post", color=color, linewidth=1, label=_plain(step.devices[device].label)
        )
        ax.axhline(step.cluster.memory[device] / 2**30, color=color, linewidth=1, linestyle="--")
    ax.set(xlim=(0, step.seconds * 1e3 or 1), xlabel="simulated time (ms)", ylabel="GiB (dashed: limit)")
    ax.set_ylim(bottom=0)
    ax.legend(**_LEGEND)
    return ax


def search(plan: Plan, ax: "Axes | None") -> "Axes":
    ax, points = _axes(ax, 3), search_curve(plan)
    ax.step(
        points[:, 0], points[:, 1] * 1e3, ".-", where="post", color=KIND_COLORS[0], label="best plan so far"
    )
    ax.axhline(plan.lower_bound * 1e3, color="gray", linewidth=1, linestyle="--", label="lower bound")
    ax.set(xlabel="search time (s)", ylabel="simulated step time (ms)")
    ax.legend(**_LEGEND)
    return ax


def search_curve(plan: Plan) -> np.ndarray:
    """Rows of search seconds and best step time, carried on to the end of the search."""
    points = [(point.seconds, point.step_time) for point in plan.curve]
    return np.array([*points, (max([plan.search_seconds, *(at for at, _ in points)]), plan.step_time)])
