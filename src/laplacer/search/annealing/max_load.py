"""Annealing under the max-load model, on a smoothed maximum so that every device's load matters."""

import math

from laplacer.cost.threads import num_threads
from laplacer.search.annealing.load_moves import LoadProblem, load_problem, new_load_state
from laplacer.search.annealing.load_steps import LoadSettings, anneal_loads
from laplacer.search.annealing.loop import Solution
from laplacer.search.tracker import Candidate, Search

# Temperatures and softness are shares of the largest load.
_ROUNDS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)  # the first temperature of each round
_COLDEST = 2e-5
_FEW_GROUPS = 30  # with fewer, every move is a large one and needs more heat
_SOFTNESS = (0.1, 0.003)
_STEPS = 100  # the fewest temperatures in a round, under a budget of evaluations


class LoadChain:
    def __init__(self, search: Search, problem: LoadProblem, start: Candidate) -> None:
        self.search, self.problem, self.cost = search, problem, math.inf
        self.continue_from((start.assignment, start.order))

    def advance(self, settings: LoadSettings, evaluations: int) -> tuple[Candidate | None, int]:
        state, best = self.state, self.search.incumbent
        tried, self.cost = anneal_loads(self.problem, state, settings, evaluations), state.energy[0]
        if tuple(state.best_rank) >= (best.overflow, best.step_time * (1 - 1e-10)):
            return None, tried
        times, overflow = self.search.evaluator.score(state.best[None], best.order[None])  # free of drift
        return Candidate(overflow[0], times[0], state.best, best.order), tried

    def continue_from(self, solution: Solution) -> None:
        self.state = new_load_state(self.problem, solution[0], self.search.rng)


class LoadAnnealer:
    """Cools several times. Each round sets out from the best plan so far."""

    meetings = len(_ROUNDS)

    def __init__(self, search: Search) -> None:
        self.search, self.problem, self.threads = search, load_problem(search.evaluator), num_threads()
        self.stride = 1 + search.max_evaluations / (len(_ROUNDS) * _STEPS * self.threads)
        self.coarseness = max(1, _FEW_GROUPS / search.evaluator.graph.num_groups)

    def new_chain(self, start: Candidate) -> LoadChain:
        return LoadChain(self.search, self.problem, start)

    def settings(self, progress: float, moves: float, leader: LoadChain | None) -> LoadSettings:
        number = min(int(progress * len(_ROUNDS)), len(_ROUNDS) - 1)
        hottest, cooled = _ROUNDS[number] * self.coarseness, progress * len(_ROUNDS) - number
        scale = self.search.incumbent.step_time or 1.0
        return LoadSettings(
            temperature=scale * hottest * (_COLDEST / hottest) ** cooled,
            softness=scale * _SOFTNESS[0] * (_SOFTNESS[1] / _SOFTNESS[0]) ** cooled,
        )

    def meeting_point(self, leader: LoadChain) -> Solution:
        return self.search.incumbent.assignment, self.search.incumbent.order
