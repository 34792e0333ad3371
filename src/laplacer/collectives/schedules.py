"""Each algorithm as a schedule of messages: the one description that is both costed and executed."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from laplacer.collectives.trees import hierarchical_tree, knomial_tree, ranks_by_host, whole_number
from laplacer.errors import LaplacerError, suggest
from laplacer.problem.arrays import Bools, Ints, ints
from laplacer.timing import rows_of

COLLECTIVES = ("reduce", "broadcast", "all_reduce")
ALGORITHMS = ("binomial", "knomial", "hierarchical", "ring")
MAX_MESSAGES = 2**22  # twice those of a ring all-reduce over 1,024 ranks


def amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise LaplacerError(f"{name} = {value!r}. Give a finite number, 0 or more.")
    return float(value)


def check_collective(collective: str, choices: Sequence[str]) -> None:
    if collective not in choices:
        raise LaplacerError(f"there is no collective {collective!r}. {suggest(str(collective), choices)}")


@dataclass(frozen=True)
class Algorithm:
    """`radix` shapes the k-nomial and hierarchical trees. No message is larger than `segment_bytes`."""

    name: str
    radix: int = 2
    segment_bytes: float | None = None

    def __post_init__(self) -> None:
        if self.name not in ALGORITHMS:
            raise LaplacerError(f"there is no algorithm {self.name!r}. {suggest(str(self.name), ALGORITHMS)}")
        if whole_number("radix", self.radix, 2) != 2 and self.name in ("binomial", "ring"):
            raise LaplacerError(f"{self.name} takes no radix = {self.radix}. Use knomial or hierarchical.")
        if self.segment_bytes is not None and amount("segment_bytes", self.segment_bytes) < 1:
            raise LaplacerError(f"segment_bytes = {self.segment_bytes}. Give 1 or more, or None for no cuts.")


class Schedule(NamedTuple):
    """The buffer is cut into `pieces` equal parts, and each message carries one. Sorted by step.

    In a step, a rank posts all its sends and receives, and waits for them. It combines a received
    piece with its own if `combines`, and otherwise replaces its own. Ranks share no other barrier.
    """

    ranks: int
    pieces: int
    step: Ints
    source: Ints
    target: Ints
    piece: Ints
    combines: Bools

    @property
    def is_all_reduce(self) -> bool:
        """Only in an all-reduce does every piece both come from and go to all other ranks."""
        return 0 < len(self.step) == 2 * (self.ranks - 1) * self.pieces

    @property
    def starts_on_all_ranks(self) -> bool:
        """True for a ring's all-reduce, and false for a tree's, whose root begins by waiting."""
        return len(np.unique(self.source[self.step == 0])) == self.ranks


def schedule(
    collective: str, nbytes: float, hosts: Iterable[Hashable], algorithm: Algorithm | str, root: int = 0
) -> Schedule:
    """The messages of one collective over ranks whose hosts are `hosts`."""
    check_collective(collective, COLLECTIVES)
    algorithm = algorithm if isinstance(algorithm, Algorithm) else Algorithm(algorithm)
    hosts, nbytes = list(hosts), amount("nbytes", nbytes)
    ring = [rank for members in ranks_by_host(hosts, root) for rank in members]
    chunks = len(ring) if algorithm.name == "ring" else 1
    segments = max(1, math.ceil(nbytes / chunks / (algorithm.segment_bytes or math.inf)))
    if 2 * (len(ring) - 1) * chunks * segments > MAX_MESSAGES:
        raise LaplacerError(
            f"{algorithm} over {len(ring):,} ranks is past the limit of {MAX_MESSAGES:,} messages. "
            "Use a tree, or larger segments."
        )
    if len(ring) == 1 or nbytes == 0:
        return _assemble(len(ring), 1, [(ints([]), 0, 0, 0, False)])
    if algorithm.name == "ring":
        return _along_ring(collective, ints(ring), segments)
    if algorithm.name == "hierarchical":
        return _along_tree(collective, ints(hierarchical_tree(hosts, algorithm.radix, root)), segments)
    return _along_tree(collective, ints(knomial_tree(len(ring), algorithm.radix, root)), segments)


def _along_tree(collective: str, parents: Ints, segments: int) -> Schedule:
    """Segments climb one level a step, one behind the other. Each turns round as it reaches the root."""
    depth, descendants = np.zeros(len(parents), int), np.zeros(len(parents), int)
    above = parents.copy()
    while (inside := above >= 0).any():
        depth += inside
        descendants += np.bincount(above[inside], minlength=len(parents))
        above[inside] = parents[above[inside]]
    # The root has most descendants, so it is left out. A parent serves its largest subtree first.
    child = np.argsort(-descendants, kind="stable")[1:]
    segment, height, parts = np.arange(segments)[:, None], depth.max(), list[Any]()
    if collective != "broadcast":
        early = child[::-1]
        parts.append((height - depth[early] + segment, early, parents[early], segment, True))
    if collective != "reduce":
        parts.append(
            (height * len(parts) + depth[child] - 1 + segment, parents[child], child, segment, False)
        )
    return _assemble(len(parents), segments, parts)


def _along_ring(collective: str, ring: Ints, segments: int) -> Schedule:
    """Two halves. After the first, rank i holds the final chunk i; the second hands the chunks out."""
    size = len(ring)
    turn, position, segment = np.ogrid[: size - 1, :size, :segments]
    here, following, others = ring[position], ring[(position + 1) % size], position[:, 1:]

    def pieces(chunk: Any) -> Any:
        return chunk % size * segments + segment

    scatter = (0, ring[0], ring[others], pieces(others), False)
    reduce_scatter = (turn, here, following, pieces(position - turn - 1), True)
    first, steps = (scatter, 1) if collective == "broadcast" else (reduce_scatter, size - 1)
    gather = (steps, ring[others], ring[0], pieces(others), False)
    all_gather = (steps + turn, here, following, pieces(position - turn), False)
    return _assemble(size, size * segments, [first, gather if collective == "reduce" else all_gather])


def _assemble(ranks: int, pieces: int, parts: list[Any]) -> Schedule:
    """Each part is a step, a source, a target, a piece and a flag, which broadcast against each other."""
    rows = np.hstack([rows_of(np.broadcast(*part).shape, np.int32, *part) for part in parts])
    step, source, target, piece, combines = rows[:, np.argsort(rows[0], kind="stable")]
    return Schedule(ranks, pieces, step, source, target, piece, combines > 0)
