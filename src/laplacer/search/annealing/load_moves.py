"""Moves for annealing under the max-load model.

A move carries up to three blobs, each a connected set of groups, from device to device.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.max_load import LoadTables, load_tables, loads_of_each
from laplacer.cost.tables import Index, index
from laplacer.jit import step
from laplacer.problem.arrays import Bools, Floats, by_row, floats
from laplacer.search.random_state import RandomState, below, new_random_state, uniform

_LARGEST_BLOB, _MOST_BLOBS = 64, 3
TRIES = 24  # random draws spent on finding a group at a boundary


class LoadProblem(NamedTuple):
    loads: LoadTables
    net_start: Index
    nets: Index  # by group
    bond: Floats  # (nets,) a typical transfer's seconds per reader
    state: Floats  # (groups,)
    rule_of: Index  # (groups,)
    allowed: Bools  # (rules, devices)
    capacity: Floats  # (devices,)
    mean_capacity: float


class LoadState(NamedTuple):
    assignment: Index
    load: Floats  # (devices,)
    held: Floats  # (devices,) bytes
    best: Index
    best_rank: Floats  # overflow and largest load
    random: RandomState
    energy: Floats  # before the move, and after it
    tally: NDArray[np.int64]  # the groups in the move, and the work done so far
    # Scratch for one move.
    trial_load: Floats
    trial_held: Floats
    moved: Index  # groups
    swapped: Index  # for each of `moved`, its device in the state that is not the present one
    touched: Index  # nets
    is_moved: Bools
    is_touched: Bools
    seen: Bools


def load_problem(evaluator: Evaluator) -> LoadProblem:
    loads, tables = load_tables(evaluator.graph, evaluator.cluster, evaluator.tables), evaluator.tables
    pins = np.diff(loads.pin_start).astype(np.int64)
    net_start, nets = by_row(loads.pins, np.repeat(np.arange(len(pins)), pins), len(tables.state))
    seconds = loads.tensors * loads.latency.mean() + loads.size * loads.seconds_per_byte.mean()
    memory = tables.state, tables.rule_of, tables.allowed, tables.capacity, float(tables.capacity.mean())
    return LoadProblem(loads, index(net_start), index(nets), seconds / (pins - 1), *memory)


def new_load_state(problem: LoadProblem, assignment: Index, rng: np.random.Generator) -> LoadState:
    devices, nets = len(problem.capacity), len(problem.bond)
    return LoadState(
        assignment=index(assignment),
        load=loads_of_each(problem.loads, index(assignment)[None])[0],
        held=floats(np.bincount(assignment, problem.state, devices)),
        best=index(assignment),
        best_rank=np.full(2, np.inf),
        random=new_random_state(rng),
        energy=np.zeros(16),  # padded, as `random` is
        tally=np.zeros(16, np.int64),
        trial_load=np.zeros(devices),
        trial_held=np.zeros(devices),
        moved=np.zeros(_LARGEST_BLOB * _MOST_BLOBS, np.uint32),
        swapped=np.zeros(_LARGEST_BLOB * _MOST_BLOBS, np.uint32),
        touched=np.zeros(nets, np.uint32),
        is_moved=np.zeros(len(assignment), bool),
        is_touched=np.zeros(nets, bool),
        seen=np.zeros(devices, bool),
    )


@step
def _between(random: RandomState, first: int, end: int) -> Any:
    return np.uint32(first + below(random, np.int64(end) - np.int64(first)))


@step
def _pick(problem: LoadProblem, chain: LoadState, source: int) -> tuple[Any, Any]:
    """A group on `source` (any device if -1) and a device for it: mostly that of a neighbour."""
    loads, random, assignment = problem.loads, chain.random, chain.assignment
    wants_boundary, group = uniform(random) < 0.6, _between(random, 0, len(assignment))
    for _ in range(TRIES):
        other = _between(random, 0, len(assignment))
        if source < 0 or assignment[other] == source:
            group = other
            if not wants_boundary:
                break
            if problem.net_start[group] < problem.net_start[group + 1]:
                net = problem.nets[_between(random, problem.net_start[group], problem.net_start[group + 1])]
                first = loads.pin_start[net]
                for pin in range(first, min(loads.pin_start[net + 1], first + 3)):
                    if assignment[loads.pins[pin]] != assignment[group]:
                        return group, assignment[loads.pins[pin]]
    target = _between(random, 0, len(chain.load) - 1)
    return group, np.uint32(target + (target >= assignment[group]))


@step
def _grow(problem: LoadProblem, chain: LoadState, seed: int, target: int, count: int) -> int:
    """Add a blob around `seed`. The dearer a neighbour is to cut off, the likelier it joins."""
    loads, random, home = problem.loads, chain.random, chain.assignment[seed]
    if chain.is_moved[seed] or home == target or not problem.allowed[problem.rule_of[seed], target]:
        return count
    limit = count + int(_LARGEST_BLOB ** (uniform(random) ** 2) + 0.5)
    looseness = 0.0
    if len(problem.bond):
        looseness = problem.bond[_between(random, 0, len(problem.bond))] * uniform(random) ** 2
    chain.moved[count], chain.swapped[count], chain.is_moved[seed] = seed, target, True
    head, count = count, count + 1
    while head < count < limit:
        group, head = chain.moved[head], head + 1
        for slot in range(problem.net_start[group], problem.net_start[group + 1]):
            net = problem.nets[slot]
            for pin in range(loads.pin_start[net], loads.pin_start[net + 1]):
                other = loads.pins[pin]
                if (
                    count < limit
                    and chain.assignment[other] == home
                    and not chain.is_moved[other]
                    and problem.allowed[problem.rule_of[other], target]
                    and uniform(random) * (problem.bond[net] + looseness) <= problem.bond[net]
                ):
                    chain.moved[count], chain.swapped[count], chain.is_moved[other] = other, target, True
                    count += 1
    return count


@step
def draw_move(problem: LoadProblem, chain: LoadState) -> int:
    """List a move's groups. A further blob leaves the device that the last one joined."""
    count, source, origin = 0, -1, 0
    for blob in range(_MOST_BLOBS):
        seed, target = _pick(problem, chain, source)
        if blob == 0:
            origin = chain.assignment[seed]
        elif uniform(chain.random) < 0.5:
            target = np.uint32(origin)
        count, source = _grow(problem, chain, seed, target, count), int(target)
        if target == origin or uniform(chain.random) < 0.5:
            break
    return count
