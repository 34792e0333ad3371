"""The plans that the outer search has found, and which of them it may return."""

import math
from collections.abc import Callable
from typing import NamedTuple

from laplacer.problem import Plan
from laplacer.problem.plan_data import Progress, curve_down_to


class Found(NamedTuple):
    step_time: float
    plan: Callable[[], Plan]  # made only for the winner


class Results:
    """A probe only guides the search, so the plan is the placer's, unless one device alone is faster.

    Probes count too if the placer had no whole run, or if `probes_may_win`.
    """

    def __init__(self, probes_may_win: bool) -> None:
        self.probes_may_win, self.placer_has_finished = probes_may_win, False
        self.margin = 1.0  # the ratio within which the placer takes step times for equal
        self.alone: Found | None = None  # everything on one device
        self._best: dict[tuple[bool, str], Found] = {}  # by whether it is a probe's, and by kind
        self._points: list[tuple[bool, Progress]] = []

    @property
    def fits(self) -> bool:
        """Whether a probe or the placer has found a plan."""
        return bool(self._best)

    @property
    def has_a_plan(self) -> bool:
        return bool(self._best or self.alone)

    def add(self, kind: str, found: Found, curve: list[Progress], is_probe: bool) -> None:
        self._points += [(is_probe, point) for point in curve]
        if (is_probe, kind) not in self._best or found.step_time < self._best[is_probe, kind].step_time:
            self._best[is_probe, kind] = found

    def step_time(self, kind: str | None = None) -> float:
        """The lowest so far, probes included."""
        times = (found.step_time for (_, its), found in self._best.items() if kind in (None, its))
        return min(times, default=math.inf)

    def _counts(self, is_probe: bool) -> bool:
        return not is_probe or self.probes_may_win or not self.placer_has_finished

    def best_by_kind(self) -> dict[str, Found]:
        """A probe must be clearly faster than the placer, which may have traded a little time for room."""
        best = {kind: found for (is_probe, kind), found in self._best.items() if not is_probe}
        placed = min((found.step_time for found in best.values()), default=math.inf)
        for (is_probe, kind), found in self._best.items():
            is_a_tie = found.step_time < placed <= found.step_time * self.margin
            is_faster = kind not in best or found.step_time < best[kind].step_time
            if is_probe and self._counts(is_probe) and is_faster and not is_a_tie:
                best[kind] = found
        if self.alone and all(self.alone.step_time * (1 + 1e-9) < found.step_time for found in best.values()):
            best["placement"] = self.alone
        return best

    def curve(self, last: Progress) -> list[Progress]:
        """The best step time so far. `last` ends it if no search has reached that."""
        curve: list[Progress] = []
        for is_probe, point in self._points:
            if self._counts(is_probe) and (not curve or point.step_time < curve[-1].step_time):
                curve.append(point)
        is_reached = curve[-1].step_time <= last.step_time if curve else self.placer_has_finished
        return curve_down_to(curve, last.step_time) if is_reached else [*curve, last]
