"""The dynamic programme that cuts chunks of rows into blocks, and gives each a format and a device."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.spmv.formats import FORMATS
from laplacer.spmv.structure import Structure
from laplacer.spmv.team import Span, Team, overheads, prices_of

BLOCK_PENALTY = 0.005  # one more block must save this share of the whole
CSR = FORMATS.index("csr")


class Cover(NamedTuple):
    """The cheapest blocks for chunks i to j - 1 on one device. Tables are [i, j]."""

    cost: NDArray
    bytes: NDArray
    last_start: NDArray  # where the last of those blocks starts
    format: NDArray  # of the single block from i to j


def cheapest_cover(costs: NDArray, structure: Structure) -> Cover:
    """Shortest paths over chunk boundaries, where an edge is a block in its cheapest format."""
    costs = np.where(structure.allowed, costs + BLOCK_PENALTY * costs[0, -1, CSR], np.inf)
    format = costs.argmin(-1)
    edge, stored = (np.take_along_axis(a, format[..., None], -1)[..., 0] for a in (costs, structure.bytes))
    cover = Cover(np.full(edge.shape, np.inf), np.zeros(edge.shape), np.zeros(edge.shape, int), format)
    np.fill_diagonal(cover.cost, 0)
    for j in range(1, len(edge)):
        through = cover.cost[:j, :j] + edge[:j, j]
        last = cover.last_start[:j, j] = through.argmin(1)
        cover.cost[:j, j] = through[np.arange(j), last]
        cover.bytes[:j, j] = cover.bytes[np.arange(j), last] + stored[last, j]
    return cover


def assign(structure: Structure, team: Team, footprint: float, use_all: bool) -> list[Span]:
    """The blocks in order, or none if none fit. Devices take consecutive stretches.

    slowest[j] = min over i of max(slowest[i] without this device, this device's time for i to j).
    """
    slowest, steps = np.where(structure.cuts == 0, 0.0, np.inf), []
    solved: dict[str, tuple[NDArray, Cover]] = {}  # equal devices share one
    x_bytes = structure.num_columns * structure.itemsize
    for device, worker in team.items():
        if (key := worker.model.model_dump_json()) not in solved:
            competing = footprint + x_bytes[0, -1] if worker.is_thread else footprint / len(team)
            seconds = prices_of(worker, team).seconds(structure.counts, structure.traffic, competing)
            solved[key] = seconds, cheapest_cover(seconds, structure)
        seconds, cover = solved[key]
        # Where the quickest blocks are too large, one block of CSR may still fit.
        fits = cover.bytes + x_bytes <= worker.memory
        csr_fits = structure.allowed[..., CSR] & (structure.bytes[..., CSR] + x_bytes <= worker.memory)
        times = np.select([fits, csr_fits], [cover.cost, seconds[..., CSR]], np.inf)
        times += overheads(structure, worker, team)
        np.fill_diagonal(times, np.inf if use_all else 0)
        options = np.maximum(slowest[:, None], times)
        slowest = options.min(0)
        steps.append((device, cover, fits, options.argmin(0)))
    if math.isinf(slowest[-1]):
        return []
    spans, j = [], len(slowest) - 1
    for device, cover, fits, starts in reversed(steps):
        first = int(starts[j])
        if not fits[first, j]:
            spans.append(Span(first, j, CSR, device))
            j = first
        while j > first:
            i = int(cover.last_start[first, j])
            spans.append(Span(i, j, int(cover.format[i, j]), device))
            j = i
    return spans[::-1]
