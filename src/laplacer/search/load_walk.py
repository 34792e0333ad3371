"""The compiled loop of annealing under the max-load model. Only the nets that a move touches are charged."""

import math

from laplacer.cost.compiled import kernel, routine, step
from laplacer.cost.max_load import charge, group_duration
from laplacer.cost.timing import later
from laplacer.problem.arrays import Floats
from laplacer.search.dice import exponential
from laplacer.search.load_moves import TRIES, Terrain, Walker, propose

_WORK_PER_CALL = 2_000_000  # pins and devices visited: some tens of milliseconds


@step
def _swap(walker: Walker, count: int) -> None:
    for slot in range(count):
        group = walker.moved[slot]
        walker.assignment[group], walker.swapped[slot] = walker.swapped[slot], walker.assignment[group]


@step
def _make_move(terrain: Terrain, walker: Walker, count: int) -> int:
    """Change the assignment and fill the trial arrays. Returns the pins visited."""
    loads, load, held, nets, work = terrain.loads, walker.trial_load, walker.trial_held, 0, 0
    for device in range(len(load)):
        load[device], held[device] = walker.load[device], walker.held[device]
    for slot in range(count):
        group, target = walker.moved[slot], walker.swapped[slot]
        home, walker.is_moved[group] = walker.assignment[group], False
        load[home] -= group_duration(loads, group, home)
        load[target] += group_duration(loads, group, target)
        held[home] -= terrain.state[group]
        held[target] += terrain.state[group]
        for entry in range(terrain.net_start[group], terrain.net_start[group + 1]):
            net = terrain.nets[entry]
            if not walker.is_touched[net]:
                walker.touched[nets], walker.is_touched[net] = net, True
                nets, work = nets + 1, work + int(loads.pin_start[net + 1]) - int(loads.pin_start[net])
                charge(loads, walker.assignment, net, -1.0, walker.seen, load)
    _swap(walker, count)
    for slot in range(nets):
        walker.is_touched[walker.touched[slot]] = False
        charge(loads, walker.assignment, walker.touched[slot], 1.0, walker.seen, load)
    return work


@step
def _rank(terrain: Terrain, load: Floats, held: Floats) -> tuple[float, float]:
    excess = largest = 0.0
    for device in range(len(load)):
        excess += later(held[device] - terrain.capacity[device], 0.0)
        largest = later(largest, load[device])
    return excess / terrain.mean_capacity, largest


@routine
def _energy(load: Floats, overflow: float, largest: float, softness: float) -> float:
    """The smoothed maximum, softness * log(sum(exp(load / softness))), penalised for overflow."""
    total = 0.0
    for seconds in load:
        total += math.exp(later((seconds - largest) / softness, -40.0))
    return (largest + softness * math.log(total)) * (1 + 0.1 * (overflow > 0) + 4 * overflow)


@kernel
def walk(terrain: Terrain, walker: Walker, moves: int, temperature: float, softness: float) -> int:
    """Try up to `moves` moves by the Metropolis rule, keeping the best plan met. Returns how many."""
    overflow, largest = _rank(terrain, walker.load, walker.held)
    energy, work, tried = _energy(walker.load, overflow, largest, softness), 0, 0
    while tried < moves and work < _WORK_PER_CALL:
        count = propose(terrain, walker)
        tried, work = tried + 1, work + _make_move(terrain, walker, count) + len(walker.load) + TRIES
        overflow, largest = _rank(terrain, walker.trial_load, walker.trial_held)
        if (overflow, largest) < (walker.best_rank[0], walker.best_rank[1] * (1 - 1e-12)):
            walker.best_rank[0], walker.best_rank[1] = overflow, largest
            work += len(walker.best) // 16
            for group in range(len(walker.best)):
                walker.best[group] = walker.assignment[group]
        ceiling = energy + temperature * exponential(walker.dice)
        trial = _energy(walker.trial_load, overflow, largest, softness) if largest <= ceiling else math.inf
        if trial <= ceiling:
            energy = trial
            for device in range(len(walker.load)):
                walker.load[device] = walker.trial_load[device]
                walker.held[device] = walker.trial_held[device]
        else:
            _swap(walker, count)
    return tried
