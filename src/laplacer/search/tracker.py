"""One run of one placer: its budget, its random numbers and the best plan so far."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.model import CostModel, evaluator_of
from laplacer.cost.plans import beats_bound
from laplacer.cost.tables import Index, index
from laplacer.errors import NoFitError
from laplacer.problem import Plan
from laplacer.problem.arrays import Floats
from laplacer.problem.plan import Progress
from laplacer.problem.plan_data import curve_down_to
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search import clock
from laplacer.search.fitting import none_found

_observer: ContextVar[Callable[["Search"], None] | None] = ContextVar("observer", default=None)
_CURVE_RESOLUTION = 1.02  # points closer than this ratio in time are merged
BRIEF = 0.1  # seconds; a step this short runs on any budget, so that small problems always get a real answer


@contextmanager
def observing(callback: Callable[["Search"], None]) -> Iterator[None]:
    """Call `callback(search)` whenever a search inside scores candidates, e.g. to draw a progress bar."""
    token = _observer.set(callback)
    try:
        yield
    finally:
        _observer.reset(token)


class Candidate(NamedTuple):
    overflow: float
    step_time: float
    assignment: Index
    order: Index

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better: fitting comes first."""
        return self.overflow, self.step_time


class Search:
    """Every candidate goes through `score` or `record`, which count it and keep the best."""

    def __init__(
        self, model: CostModel, seed: int = 0, seconds: float | None = None, evaluations: int | None = None
    ) -> None:
        self.model, self.evaluator = model, evaluator_of(model)
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.max_seconds = math.inf if seconds is None else seconds
        self.max_evaluations = math.inf if evaluations is None else evaluations
        self.began, self.evaluations = clock.now(), 0
        self.best: Candidate | None = None
        self.curve: list[Progress] = []
        self.details: dict[str, Any] = {}  # JSON values for the plan
        self.proved_bound = 0.0  # a placer that proves a bound raises this
        self.pid = os.getpid()  # a copy in another process would count for nobody

    @property
    def seconds(self) -> float:
        return clock.now() - self.began

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return max(self.seconds / self.max_seconds, self.evaluations / self.max_evaluations)

    @property
    def exhausted(self) -> bool:
        """The first candidate is always affordable, so that every budget gives an answer."""
        return self.best is not None and self.progress >= 1

    @property
    def solved(self) -> bool:
        """Whether the best plan meets the lower bound. One that it beats is wrong, and ends nothing."""
        if not self.fits:
            return False
        step_time, bound = self.incumbent.step_time, self.evaluator.lower_bound()
        return step_time <= bound * (1 + 1e-9) and not beats_bound(step_time, bound)

    @property
    def fits(self) -> bool:
        return self.best is not None and self.best.overflow == 0

    @property
    def incumbent(self) -> Candidate:
        """`best`, for use once something has been scored."""
        if self.best is None:
            raise NoFitError("the placer scored no plan. Raise the budget, or try placer=anneal.")
        return self.best

    def affordable(self, wanted: int) -> int:
        """How many of `wanted` more evaluations the budget allows."""
        return int(max(0, min(wanted, self.max_evaluations - self.evaluations)))

    def has_time_for(self, seconds: float) -> bool:
        """Whether to begin a step that cannot be cut short, given a rough estimate of its length."""
        return seconds <= max(BRIEF, self.max_seconds - self.seconds)

    def leave_out(self, step: str) -> None:
        """Note a step that the budget did not allow. The plan's summary names it."""
        self.details[UNTRIED] = list(dict.fromkeys([*self.details.get(UNTRIED, ()), step]))

    def may_begin(self, step: str, seconds: float) -> bool:
        """`has_time_for`, with a note if not."""
        if not (has_time := self.has_time_for(seconds)):
            self.leave_out(step)
        return has_time

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Inside, the budget is cut to this fraction of what is left."""
        whole = self.max_seconds, self.max_evaluations
        self.max_seconds = min(whole[0], self.seconds + fraction * (whole[0] - self.seconds))
        if math.isfinite(whole[1]):
            self.max_evaluations = self.evaluations + math.ceil(fraction * (whole[1] - self.evaluations))
        try:
            yield
        finally:
            self.max_seconds, self.max_evaluations = whole

    def score(self, assignments: ArrayLike, orders: ArrayLike | None = None) -> tuple[Floats, Floats]:
        """Step times and overflows of unchecked rows, in one order, one each, or the default.

        Rows past the budget's evaluations are not scored, and get infinity for both.
        """
        return self.score_by(self.evaluator, assignments, orders)

    def score_by(
        self, evaluator: Evaluator, assignments: ArrayLike, orders: ArrayLike | None = None
    ) -> tuple[Floats, Floats]:
        """`score`, through an evaluator that gives the same answers as the search's own, but sooner."""
        rows = np.atleast_2d(index(assignments))
        sequences = np.atleast_2d(index(self.evaluator.order if orders is None else orders))
        times, overflow = np.full((2, len(rows)), np.inf)
        if count := self.affordable(len(rows)):
            times[:count], overflow[:count] = evaluator.score(rows[:count], sequences[:count])
            top = np.lexsort((times, overflow))[0]
            self.record(
                Candidate(overflow[top], times[top], rows[top], sequences[top % len(sequences)]), count
            )
        return times, overflow

    def record(self, found: Candidate | None, evaluations: int) -> None:
        """Count evaluations made elsewhere, such as inside a kernel, and offer the best of them."""
        self._keep(found, evaluations)
        if observer := _observer.get():
            observer(self)

    def _keep(self, found: Candidate | None, evaluations: int) -> None:
        self.evaluations += evaluations
        if found is not None and (self.best is None or found.rank < self.best.rank):
            self.best = Candidate(
                float(found.overflow), float(found.step_time), index(found.assignment), index(found.order)
            )
            if found.overflow == 0:
                point = Progress(self.seconds, self.evaluations, self.best.step_time)
                if len(self.curve) > 1 and point.seconds < _CURVE_RESOLUTION * self.curve[-2].seconds:
                    self.curve.pop()
                self.curve.append(point)

    def within(self, memory: Floats) -> "Search":
        """A search of its own, on what is left of the budget, for plans that fit in less memory."""
        cluster, tables = copy.copy(self.evaluator.cluster), self.evaluator.tables._replace(capacity=memory)
        cluster.memory = memory
        search = Search(
            self.model, self.seed, max(self.max_seconds - self.seconds, 1e-6), self.affordable(2**62)
        )
        search.evaluator = replace(self.evaluator, cluster=cluster, tables=tables)
        return search

    def settle_for(self, plan: Candidate) -> None:
        """Make a plan that fits the best, though it may be slower."""
        self.record(plan, 0)
        self.best, self.curve = plan, curve_down_to(self.curve, plan.step_time)

    def plan(self, placer: str, interrupted: bool = False) -> Plan:
        seconds, best = self.seconds, self.incumbent
        if best.overflow > 0:
            peaks = self.evaluator.peaks_of(best.assignment, best.order)
            raise none_found(
                self.evaluator, peaks, placer, f"{self.evaluations:,} evaluations and {seconds:.1f} s"
            )
        plan = self.model.plan(best.assignment, best.order)
        if self.evaluator.is_taken_on_trust:
            _check_capabilities(self.evaluator, best)
        return replace(
            plan,
            lower_bound=max(plan.lower_bound, min(self.proved_bound, plan.step_time)),
            placer=placer,
            seed=self.seed,
            search_seconds=self.seconds,
            evaluations=self.evaluations,
            interrupted=interrupted,
            curve=self.curve,
            details=self.details,
        )


def _check_capabilities(evaluator: Evaluator, best: Candidate) -> None:
    """Kernels may have scored the best plan, by the rule that the model says it follows."""
    (step_time,) = evaluator.step_times(best.assignment[None], best.order[None])
    if not math.isclose(step_time, best.step_time, rel_tol=1e-6):
        warnings.warn(
            f"the capabilities of {evaluator.label} name the {evaluator.rule} rule, by which the plan takes "
            f"{best.step_time:g} s, but its step_times gives {step_time:g} s. So the search was misled. "
            "Leave time_rule out.",
            stacklevel=1,
        )


def score_batch(
    search: Search, assignments: Index, orders: Index, best: Candidate | None = None
) -> tuple[Candidate, Floats]:
    """The best row, unless `best` is as good, and every row's cost. Give one order, or one for each."""
    times, overflow = search.score(assignments, orders)
    top, sequences = np.lexsort((times, overflow))[0], np.atleast_2d(orders)
    found = Candidate(
        float(overflow[top]), float(times[top]), assignments[top], sequences[top % len(sequences)]
    )
    return found if best is None or found.rank < best.rank else best, penalized(times, overflow)


def penalized(times: Floats, overflow: Floats) -> Floats:
    """One cost for methods that need one number: overflowing costs 10%, and more the larger it is."""
    return times * (1 + 0.1 * (overflow > 0) + 4 * overflow)
