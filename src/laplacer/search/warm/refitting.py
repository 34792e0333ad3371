"""Evening out a carried plan, by moves too large for the annealer.

Added layers overload the devices of the layers that they copy. The annealer keeps its order while it
moves a group, so moving a whole layer or a pipeline's cut nearly always looks worse to it. Here each
candidate is dispatched afresh, by the old plan's priorities.
"""

import numpy as np

from laplacer.cost.tables import Index
from laplacer.problem.arrays import Bools, Floats, Ints, ints, positions
from laplacer.search.scheduling.dispatch import dispatch_order
from laplacer.search.tracker import Search
from laplacer.search.warm.alignment import Lineup

_PATIENCE = 200  # moves without a gain
_LONGEST_SLIDE = 16  # groups


def refit(search: Search, lineup: Lineup, priority: Floats) -> None:
    """Climb from the best plan so far, with each kind of move as likely as it has been useful."""
    evaluator, rng, place = search.evaluator, search.rng, positions(lineup.groups)
    allowed, rule = evaluator.tables.allowed, evaluator.tables.rule_of[lineup.groups]
    blocks, work = _blocks(lineup), lineup.work.cumsum()

    def rank(line: Index) -> tuple[float, float]:
        order = dispatch_order(evaluator, line[place], priority, evaluator.graph.microbatches)
        times, overflow = search.score(line[place], order)
        return overflow[0], times[0]

    if search.exhausted or search.solved or allowed.shape[1] == 1:
        return
    line, gains, misses = search.incumbent.assignment[lineup.groups], np.ones(2), 0
    lowest = rank(line)
    while misses < _PATIENCE and not (search.exhausted or search.solved):
        if kind := int(rng.random() * gains.sum() > gains[0]):
            moved = _slide(line, rng)
        else:
            busy = np.searchsorted(work, rng.random() * work[-1])
            moved = _hand_over(line, blocks == blocks[busy], line[busy], allowed.shape[1], rng)
        moved = np.where(allowed[rule, moved], moved, line)
        misses += 1
        if (found := rank(moved)) < lowest:
            gains[kind], misses = gains[kind] + 1, 0
        if found <= lowest:
            line, lowest = moved, found


def _blocks(lineup: Lineup) -> Ints:
    """Each group's layer; or else its module; or else its node of the sketch."""
    nodes, numbers = lineup.sketch.node_of[lineup.first_ops].tolist(), dict[str | int, int]()
    keys = zip(lineup.layers, lineup.modules, nodes, strict=True)
    return ints([numbers.setdefault(layer or module or node, len(numbers)) for layer, module, node in keys])


def _hand_over(line: Index, inside: Bools, source: int, devices: int, rng: np.random.Generator) -> Index:
    """One device's part of a block goes to another device, which half of the time gives its own back."""
    moved, target = line.copy(), (source + rng.integers(1, devices)) % devices
    moved[inside & (line == source)] = target
    if rng.random() < 0.5:
        moved[inside & (line == target)] = source
    return moved


def _slide(line: Index, rng: np.random.Generator) -> Index:
    """Shift one cut between devices along the line, or two neighbouring ones together."""
    moved, cuts = line.copy(), np.flatnonzero(np.diff(line)) + 1
    first = rng.integers(len(cuts) or 1)
    length = int(_LONGEST_SLIDE ** rng.random())
    onwards = rng.integers(2)
    for cut in cuts[first : first + rng.integers(1, 3)].tolist():
        if onwards:
            moved[cut : cut + length] = line[cut - 1]
        else:
            moved[max(cut - length, 0) : cut] = line[cut]
    return moved
