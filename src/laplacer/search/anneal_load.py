"""Annealing under the max-load model, on a smoothed maximum so that every device's load matters."""

from typing import cast

from laplacer.cost.max_load import MaxLoad
from laplacer.cost.threads import in_threads, num_threads
from laplacer.search.load_moves import LoadChain, LoadProblem, load_problem, new_load_chain
from laplacer.search.load_walk import walk
from laplacer.search.tracker import Candidate, Search

# Temperatures and softness are shares of the largest load.
_ROUNDS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)  # the first temperature of each round
_COLDEST = 2e-5
_FEW_GROUPS = 30  # with fewer, every move is a large one and needs more heat
_SOFTNESS = (0.1, 0.003)
_STEPS = 100  # the fewest temperatures in a round, under a budget of evaluations


def anneal_load(search: Search, start: Candidate) -> None:
    """Cool several times, one chain per thread. Each round sets out from the best plan so far."""
    model = cast(MaxLoad, search.model)
    search.record(start, 0)
    if model.cluster.num_devices == 1:
        return
    problem = load_problem(model)
    coarseness = max(1, _FEW_GROUPS / model.graph.num_groups)
    for done, hottest in enumerate(_ROUNDS):
        with search.share(1 / (len(_ROUNDS) - done)):
            _cool(search, problem, hottest * coarseness)


def _cool(search: Search, problem: LoadProblem, hottest: float) -> None:
    if search.exhausted or search.solved:
        return
    model, began = cast(MaxLoad, search.model), search.progress
    chains = [new_load_chain(model, search.incumbent.assignment, search.rng) for _ in range(num_threads())]
    batch = max(len(chains), search.affordable(10**9) // _STEPS)
    while not (search.exhausted or search.solved):
        cooled, scale = (search.progress - began) / (1 - began), search.incumbent.step_time or 1.0
        temperature = scale * hottest * (_COLDEST / hottest) ** cooled
        softness = scale * _SOFTNESS[0] * (_SOFTNESS[1] / _SOFTNESS[0]) ** cooled
        _advance(search, problem, chains, search.affordable(batch), temperature, softness)


def _advance(
    search: Search,
    problem: LoadProblem,
    chains: list[LoadChain],
    moves: int,
    temperature: float,
    softness: float,
) -> None:
    def run(number: int) -> int:
        return int(walk(problem, chains[number], (moves + number) // len(chains), temperature, softness))

    tried = sum(in_threads(run, range(len(chains))))
    leader, best, found = min(chains, key=lambda chain: tuple(chain.best_rank)), search.incumbent, None
    if tuple(leader.best_rank) < (best.overflow, best.step_time * (1 - 1e-10)):
        times, overflow = search.model._score(leader.best[None], best.order[None])  # free of rounding drift
        found = Candidate(overflow[0], times[0], leader.best, best.order)
    search.record(found, tried)
