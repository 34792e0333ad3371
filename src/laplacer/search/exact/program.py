"""What the CP-SAT formulations share: a device for each group, integer time, and the solver's budget."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.threads import num_threads
from laplacer.errors import import_extra
from laplacer.problem.arrays import Floats, number_by_first
from laplacer.search.tracker import Candidate, Search

TICKS = 10**8  # in the horizon
WORK_PER_EVALUATION = 1e-4  # in CP-SAT's deterministic seconds: about a millisecond on one core
_GROUPS_THAT_BREAK_TIES = 12


def cp_model() -> ModuleType:
    return import_extra("ortools.sat.python.cp_model", "exact")


class Outcome(NamedTuple):
    bound: float  # seconds
    is_infeasible: bool = False


class Formulation:
    """Minimise `span` over `on[group][device]`, among plans no slower than `horizon` seconds.

    Every time and size is rounded down. A true plan therefore stays feasible and gets no slower,
    which keeps both the bound and a verdict of "infeasible" valid.
    """

    def __init__(self, tables: Tables, groups: Iterable[int], horizon: float) -> None:
        self.tables, self.devices = tables, range(len(tables.capacity))
        self.sat, self.tick = cp_model().CpModel(), (horizon or 1.0) * (1 + 1e-6) / TICKS
        self.span = self.new_time()
        self.sat.minimize(self.span)
        self.on = {group: [self.sat.new_bool_var("") for _ in self.devices] for group in groups}
        for group, choices in self.on.items():
            self.sat.add_exactly_one(choices)
            self.sat.add_bool_and(
                [~choices[d] for d in self.devices if not tables.allowed[tables.rule_of[group], d]]
            )
        work = np.bincount(tables.group_of, tables.times.seconds.min(axis=1))
        self.longest_first = sorted(self.on, key=lambda group: -work[group])
        self._break_symmetry()

    def new_time(self) -> Any:
        return self.sat.new_int_var(0, TICKS, "")

    def ticks(self, seconds: float) -> int:
        return math.floor(min(seconds / self.tick, TICKS + 1))

    def weighted(self, amounts: Iterable[tuple[int, Any]]) -> Any:
        return cp_model().LinearExpr.sum([amount * variable for amount, variable in amounts if amount])

    def held(self, need: Floats, device: int) -> Any:
        """Bytes on a device, where each group needs so many."""
        return self.weighted((int(need[group]), choices[device]) for group, choices in self.on.items())

    def room(self, device: int) -> int:
        return int(min(self.tables.capacity[device], 2**60))

    def _break_symmetry(self) -> None:
        """Of two devices that nothing tells apart, the first is the first to get a long group."""
        longest = self.longest_first[:_GROUPS_THAT_BREAK_TIES]
        for device in self.devices[1:]:
            if _interchangeable(self.tables, device - 1, device):
                for rank, group in enumerate(longest):
                    earlier = [self.on[other][device - 1] for other in longest[:rank]]
                    self.sat.add_bool_or([~self.on[group][device], *earlier])

    def assignment(self, solver: Any) -> Index:
        return index([[solver.value(x) for x in choices].index(1) for choices in self.on.values()])

    def plan(self, solver: Any) -> tuple[Index, Index] | None:
        """The solution's assignment and order, if this program covers the whole graph."""
        return None

    def steer(self, settings: Any) -> None:
        """Tell the solver how to search."""

    def solve(self, search: Search) -> Outcome:
        """Spend what is left of the budget at most, and score the plan found, even after Ctrl-C."""
        seconds, evaluations = search.max_seconds - search.seconds, search.affordable(2**60) - 1
        if seconds <= 0 or evaluations <= 0:
            return Outcome(0.0)
        api = cp_model()
        solver = api.CpSolver()
        settings = solver.parameters
        settings.random_seed, settings.catch_sigint_signal = int(search.rng.integers(2**31)), False
        settings.max_time_in_seconds = seconds
        settings.max_deterministic_time = evaluations * WORK_PER_EVALUATION
        settings.num_workers = num_threads() if math.isfinite(seconds) else 1  # workers race
        self.steer(settings)
        with ThreadPoolExecutor(1) as pool:  # so that this thread stays free to hear Ctrl-C
            running = pool.submit(solver.solve, self.sat)
            try:
                while wait([running], 0.1).not_done:
                    search.record(None, 0)
            finally:
                while not running.done():
                    solver.stop_search()
                    wait([running], 0.01)
                status, found = running.result(), None
                if status in (api.OPTIMAL, api.FEASIBLE) and (plan := self.plan(solver)):
                    times, overflow = search.evaluator.score(plan[0][None], plan[1][None])
                    found = Candidate(overflow[0], times[0], *plan)
                search.record(
                    found, min(evaluations, int(solver.deterministic_time / WORK_PER_EVALUATION)) + 1
                )
        if status == api.MODEL_INVALID:
            raise RuntimeError(f"CP-SAT rejected the model: {self.sat.validate()}")
        if status == api.INFEASIBLE:
            return Outcome(0.0, is_infeasible=True)
        return Outcome(max(0.0, solver.best_objective_bound) * float(self.tick))


def _interchangeable(tables: Tables, first: int, second: int) -> bool:
    swap = np.arange(len(tables.capacity))
    swap[[first, second]] = second, first
    pairs = np.ix_(swap, swap)
    links, swapped_links = (number_by_first(a.ravel()) for a in (tables.link_of, tables.link_of[pairs]))
    traits = (
        tables.times.column_of,
        tables.times.slowdowns(),
        tables.host.pace,
        tables.capacity,
        tables.allowed,
    )
    return (
        all(np.array_equal(a, a[..., swap]) for a in traits)
        and all(np.array_equal(a, a[pairs]) for a in (tables.latency, tables.seconds_per_byte))
        and np.array_equal(links, swapped_links)
    )
