"""The compiled loop of annealing under the max-load model. Only the nets that a move touches are charged."""

import math

from laplacer.cost.max_load import charge, group_duration
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.load_moves import TRIES, LoadChain, LoadProblem, propose
from laplacer.search.random_state import exponential
from laplacer.timing import later

_WORK_PER_CALL = 2_000_000  # pins and devices visited: some tens of milliseconds


@step
def _swap(chain: LoadChain, count: int) -> None:
    for slot in range(count):
        group = chain.moved[slot]
        chain.assignment[group], chain.swapped[slot] = chain.swapped[slot], chain.assignment[group]


@step
def _make_move(problem: LoadProblem, chain: LoadChain, count: int) -> int:
    """Change the assignment and fill the trial arrays. Returns the pins visited."""
    loads, load, held, nets, work = problem.loads, chain.trial_load, chain.trial_held, 0, 0
    for device in range(len(load)):
        load[device], held[device] = chain.load[device], chain.held[device]
    for slot in range(count):
        group, target = chain.moved[slot], chain.swapped[slot]
        home, chain.is_moved[group] = chain.assignment[group], False
        load[home] -= group_duration(loads, group, home)
        load[target] += group_duration(loads, group, target)
        held[home] -= problem.state[group]
        held[target] += problem.state[group]
        for entry in range(problem.net_start[group], problem.net_start[group + 1]):
            net = problem.nets[entry]
            if not chain.is_touched[net]:
                chain.touched[nets], chain.is_touched[net] = net, True
                nets, work = nets + 1, work + int(loads.pin_start[net + 1]) - int(loads.pin_start[net])
                charge(loads, chain.assignment, net, -1.0, chain.seen, load)
    _swap(chain, count)
    for slot in range(nets):
        chain.is_touched[chain.touched[slot]] = False
        charge(loads, chain.assignment, chain.touched[slot], 1.0, chain.seen, load)
    return work


@step
def _rank(problem: LoadProblem, load: Floats, held: Floats) -> tuple[float, float]:
    excess = largest = 0.0
    for device in range(len(load)):
        excess += later(held[device] - problem.capacity[device], 0.0)
        largest = later(largest, load[device])
    return excess / problem.mean_capacity, largest


@routine
def _energy(load: Floats, overflow: float, largest: float, softness: float) -> float:
    """The smoothed maximum, softness * log(sum(exp(load / softness))), penalised for overflow."""
    total = 0.0
    for seconds in load:
        total += math.exp(later((seconds - largest) / softness, -40.0))
    return (largest + softness * math.log(total)) * (1 + 0.1 * (overflow > 0) + 4 * overflow)


@kernel
def walk(problem: LoadProblem, chain: LoadChain, moves: int, temperature: float, softness: float) -> int:
    """Try up to `moves` moves by the Metropolis rule, keeping the best plan met. Returns how many."""
    overflow, largest = _rank(problem, chain.load, chain.held)
    energy, work, tried = _energy(chain.load, overflow, largest, softness), 0, 0
    while tried < moves and work < _WORK_PER_CALL:
        count = propose(problem, chain)
        tried, work = tried + 1, work + _make_move(problem, chain, count) + len(chain.load) + TRIES
        overflow, largest = _rank(problem, chain.trial_load, chain.trial_held)
        if (overflow, largest) < (chain.best_rank[0], chain.best_rank[1] * (1 - 1e-12)):
            chain.best_rank[0], chain.best_rank[1] = overflow, largest
            work += len(chain.best) // 16
            for group in range(len(chain.best)):
                chain.best[group] = chain.assignment[group]
        ceiling = energy + temperature * exponential(chain.random)
        trial = _energy(chain.trial_load, overflow, largest, softness) if largest <= ceiling else math.inf
        if trial <= ceiling:
            energy = trial
            for device in range(len(chain.load)):
                chain.load[device] = chain.trial_load[device]
                chain.held[device] = chain.trial_held[device]
        else:
            _swap(chain, count)
    return tried
