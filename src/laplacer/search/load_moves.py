"""The compiled inner loop of annealing under the max-load model.

A move carries up to three blobs, each a connected set of groups, from device to device. Only the
nets that touch them are charged again.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.compiled import kernel, routine, step
from laplacer.cost.max_load import LoadTables, MaxLoad, charge
from laplacer.cost.tables import Index, index
from laplacer.cost.timing import later
from laplacer.problem.arrays import Bools, Floats, by_row

_LARGEST_BLOB, _MOST_BLOBS = 64, 3
_TRIES = 24  # random draws spent on finding a group at a boundary
_WORK_PER_CALL = 2_000_000  # pins and devices visited: some tens of milliseconds


class Terrain(NamedTuple):
    loads: LoadTables
    net_start: Index
    nets: Index  # by group
    bond: Floats  # (nets,) a typical transfer's seconds per reader
    state: Floats  # (groups,)
    allowed: Bools  # (groups, devices)
    capacity: Floats  # (devices,)
    mean_capacity: float


class Walker(NamedTuple):
    assignment: Index
    load: Floats  # (devices,)
    held: Floats  # (devices,) bytes
    best: Index
    best_rank: Floats  # overflow and largest load
    random: NDArray[np.uint64]  # (1,)
    # Scratch for one move.
    trial_load: Floats
    trial_held: Floats
    moved: Index  # groups
    swapped: Index  # for each of `moved`, its device in the state that is not the present one
    touched: Index  # nets
    is_moved: Bools
    is_touched: Bools
    seen: Bools


def build_terrain(model: MaxLoad) -> Terrain:
    loads, tables = model.load_tables, model.tables
    pins = np.diff(loads.pin_start).astype(np.int64)
    net_start, nets = by_row(loads.pins, np.repeat(np.arange(len(pins)), pins), len(tables.state))
    seconds = loads.tensors * loads.latency.mean() + loads.size * loads.seconds_per_byte.mean()
    memory = tables.state, tables.allowed, tables.capacity, float(tables.capacity.mean())
    return Terrain(loads, index(net_start), index(nets), seconds / (pins - 1), *memory)


def new_walker(model: MaxLoad, assignment: Index, seed: int) -> Walker:
    devices, nets = model.cluster.num_devices, len(model.load_tables.size)
    return Walker(
        assignment=index(assignment),
        load=model.loads(assignment[None])[0],
        held=model.peak_memory(assignment[None])[0],
        best=index(assignment),
        best_rank=np.full(2, np.inf),
        random=np.array([seed], np.uint64),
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
def _uniform(random: NDArray[np.uint64]) -> Any:
    """From [0, 1): the high bits of a 64-bit linear congruential generator."""
    random[0] = random[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(random[0] >> np.uint64(24)) * 2.0**-40


@step
def _between(random: NDArray[np.uint64], first: int, end: int) -> Any:
    return np.uint32(first + np.int64(_uniform(random) * (np.int64(end) - np.int64(first))))


@step
def _pick(terrain: Terrain, walker: Walker, source: int) -> tuple[Any, Any]:
    """A group on `source` (any device if -1) and a device for it: mostly that of a neighbour."""
    loads, random, assignment = terrain.loads, walker.random, walker.assignment
    wants_boundary, group = _uniform(random) < 0.6, _between(random, 0, len(assignment))
    for _ in range(_TRIES):
        other = _between(random, 0, len(assignment))
        if source < 0 or assignment[other] == source:
            group = other
            if not wants_boundary:
                break
            if terrain.net_start[group] < terrain.net_start[group + 1]:
                net = terrain.nets[_between(random, terrain.net_start[group], terrain.net_start[group + 1])]
                for pin in range(
                    loads.pin_start[net], min(loads.pin_start[net + 1], loads.pin_start[net] + 3)
                ):
                    if assignment[loads.pins[pin]] != assignment[group]:
                        return group, assignment[loads.pins[pin]]
    target = _between(random, 0, len(walker.load) - 1)
    return group, np.uint32(target + (target >= assignment[group]))


@step
def _grow(terrain: Terrain, walker: Walker, seed: int, target: int, count: int) -> int:
    """Add a blob around `seed`. The dearer a neighbour is to cut off, the likelier it joins."""
    loads, random, home = terrain.loads, walker.random, walker.assignment[seed]
    if walker.is_moved[seed] or home == target or not terrain.allowed[seed, target]:
        return count
    limit = count + int(_LARGEST_BLOB ** (_uniform(random) ** 2) + 0.5)
    looseness = 0.0
    if len(terrain.bond):
        looseness = terrain.bond[_between(random, 0, len(terrain.bond))] * _uniform(random) ** 2
    walker.moved[count], walker.swapped[count], walker.is_moved[seed] = seed, target, True
    head, count = count, count + 1
    while head < count < limit:
        group, head = walker.moved[head], head + 1
        for slot in range(terrain.net_start[group], terrain.net_start[group + 1]):
            net = terrain.nets[slot]
            for pin in range(loads.pin_start[net], loads.pin_start[net + 1]):
                other = loads.pins[pin]
                if (
                    count < limit
                    and walker.assignment[other] == home
                    and not walker.is_moved[other]
                    and terrain.allowed[other, target]
                    and _uniform(random) * (terrain.bond[net] + looseness) <= terrain.bond[net]
                ):
                    walker.moved[count], walker.swapped[count], walker.is_moved[other] = other, target, True
                    count += 1
    return count


@step
def _propose(terrain: Terrain, walker: Walker) -> int:
    """List a move's groups. A further blob leaves the device that the last one joined."""
    count, source, origin = 0, -1, 0
    for blob in range(_MOST_BLOBS):
        seed, target = _pick(terrain, walker, source)
        if blob == 0:
            origin = walker.assignment[seed]
        elif _uniform(walker.random) < 0.5:
            target = np.uint32(origin)
        count, source = _grow(terrain, walker, seed, target, count), int(target)
        if target == origin or _uniform(walker.random) < 0.5:
            break
    return count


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
        load[home] -= loads.seconds[group, loads.column_of[home]]
        load[target] += loads.seconds[group, loads.column_of[target]]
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
        count = _propose(terrain, walker)
        tried, work = tried + 1, work + _make_move(terrain, walker, count) + len(walker.load) + _TRIES
        overflow, largest = _rank(terrain, walker.trial_load, walker.trial_held)
        if (overflow, largest) < (walker.best_rank[0], walker.best_rank[1] * (1 - 1e-12)):
            walker.best_rank[0], walker.best_rank[1] = overflow, largest
            work += len(walker.best) // 16
            for group in range(len(walker.best)):
                walker.best[group] = walker.assignment[group]
        ceiling = energy - temperature * math.log(1 - _uniform(walker.random))
        trial = _energy(walker.trial_load, overflow, largest, softness) if largest <= ceiling else math.inf
        if trial <= ceiling:
            energy = trial
            for device in range(len(walker.load)):
                walker.load[device], walker.held[device] = (
                    walker.trial_load[device],
                    walker.trial_held[device],
                )
        else:
            _swap(walker, count)
    return tried
