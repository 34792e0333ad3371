"""The cheapest match of one row of groups to another."""

from typing import NamedTuple

import numpy as np

from laplacer.jit import kernel
from laplacer.problem.arrays import Bools, Floats, Ints

# Costs, where a group of another kind costs 1.
JUMP, DRIFT, CONTEXT = 3.0, 2.0, 0.1


class Row(NamedTuple):
    """A graph's groups, in the order in which they start."""

    kind: Ints
    work: Floats  # log2(1 + time / mean)
    node: Ints  # in the sketch


class _Trellis(NamedTuple):
    jumped: Bools  # (new groups, width)
    first: Ints  # the old group at which each new group's band begins
    cost: Floats  # (2, width) of paths that end at this group and at the one before


def align(new: Row, old: Row, likeness: Floats, width: int) -> Ints:
    """The cheapest match for all groups together, by Viterbi's algorithm.

    A pair pays for differing in kind, work and relative position, and for unlike sketch nodes. A match
    that does not follow the one before it pays `JUMP`. So an added layer copies a whole old one, and
    added layers are spread along the graph, which keeps a pipeline's stages in proportion.
    """
    jumped, first = np.empty((len(new.kind), width), bool), np.zeros(len(new.kind), np.int32)
    match = np.empty_like(first)
    _viterbi(new, old, likeness, _Trellis(jumped, first, np.zeros((2, width))), match)
    return match


@kernel
def _viterbi(new: Row, old: Row, likeness: Floats, trellis: _Trellis, match: Ints) -> None:
    """Forwards, `match` gets each group's cheapest end of a path; backwards, the path itself."""
    (jumped, first, cost), count, old_count = trellis, len(new.kind), len(old.kind)
    width, jump = cost.shape[1], 0.0
    for i in range(count):
        here, least = (i + 0.5) / count, np.inf
        first[i] = min(max(int(here * old_count) - width // 2, 0), old_count - width)
        for slot in range(width):
            j = first[i] + slot
            previous = j - 1 - first[i - 1] if i else -1
            follow = cost[1 - i % 2, previous] if 0 <= previous < width else np.inf
            jumped[i, slot] = jump < follow
            total = cost[i % 2, slot] = (
                min(jump, follow)
                + (new.kind[i] != old.kind[j])
                + min(abs(new.work[i] - old.work[j]), 1.0)
                + DRIFT * abs(here - (j + 0.5) / old_count)
                + CONTEXT * (1 - likeness[new.node[i], old.node[j]])
            )
            if total < least:
                least, match[i] = total, j
        jump = least + JUMP
    for i in range(count - 1, 0, -1):
        if not jumped[i, match[i] - first[i]]:
            match[i - 1] = match[i] - 1
