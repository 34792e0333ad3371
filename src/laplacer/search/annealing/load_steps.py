"""Metropolis steps under the max-load model. Only the nets that a move touches are charged."""

import math
from typing import NamedTuple

from laplacer.cost.max_load import charge, group_duration
from laplacer.cost.walk import copy_into
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.annealing.load_moves import TRIES, LoadProblem, LoadState, draw_move
from laplacer.search.annealing.metropolis import metropolis
from laplacer.timing import later

_WORK_PER_CALL = 2_000_000  # pins and devices visited: some tens of milliseconds
_GROUPS, _WORK = range(2)  # the entries of `LoadState.tally`


class LoadSettings(NamedTuple):
    temperature: float  # seconds
    softness: float  # of the smoothed maximum, in seconds


@step
def _swap(chain: LoadState, count: int) -> None:
    for slot in range(count):
        group = chain.moved[slot]
        chain.assignment[group], chain.swapped[slot] = chain.swapped[slot], chain.assignment[group]


@step
def _make_move(problem: LoadProblem, chain: LoadState, count: int) -> int:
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


@step
def _propose(problem: LoadProblem, chain: LoadState, settings: LoadSettings) -> bool:
    chain.tally[_GROUPS] = draw_move(problem, chain)
    chain.tally[_WORK] += len(chain.load) + TRIES
    return bool(chain.tally[_GROUPS])


@step
def _evaluate(problem: LoadProblem, chain: LoadState, settings: LoadSettings, allowance: float) -> float:
    """Also keeps the best plan met, which the smoothed maximum may turn down."""
    chain.tally[_WORK] += _make_move(problem, chain, chain.tally[_GROUPS])
    overflow, largest = _rank(problem, chain.trial_load, chain.trial_held)
    if (overflow, largest) < (chain.best_rank[0], chain.best_rank[1] * (1 - 1e-12)):
        chain.best_rank[0], chain.best_rank[1] = overflow, largest
        chain.tally[_WORK] += len(chain.best) // 16
        copy_into(chain.best, chain.assignment)
    if largest - chain.energy[0] > allowance:
        return math.inf
    chain.energy[1] = _energy(chain.trial_load, overflow, largest, settings.softness)
    return float(chain.energy[1] - chain.energy[0])


@step
def _keep(problem: LoadProblem, chain: LoadState, settings: LoadSettings) -> None:
    chain.energy[0] = chain.energy[1]
    copy_into(chain.load, chain.trial_load)
    copy_into(chain.held, chain.trial_held)


@step
def _undo(problem: LoadProblem, chain: LoadState, settings: LoadSettings) -> None:
    _swap(chain, chain.tally[_GROUPS])


_steps = step(metropolis(propose=_propose, evaluate=_evaluate, keep=_keep, undo=_undo))


@kernel
def anneal_loads(problem: LoadProblem, chain: LoadState, settings: LoadSettings, moves: int) -> int:
    """Try up to `moves` moves. Returns how many."""
    overflow, largest = _rank(problem, chain.load, chain.held)
    chain.energy[0] = _energy(chain.load, overflow, largest, settings.softness)
    chain.tally[_WORK] = tried = 0
    while tried < moves and chain.tally[_WORK] < _WORK_PER_CALL:
        _steps(problem, chain, settings, 1)
        tried += 1
    return tried
