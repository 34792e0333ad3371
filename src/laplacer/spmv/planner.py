"""Choosing a layout: which devices to use, and which rows and formats each one gets."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from laplacer.errors import LaplacerError, NoFitError
from laplacer.problem.units import format_bytes
from laplacer.spmv.assignment import CSR, assign, cheapest_cover
from laplacer.spmv.formats import FORMATS
from laplacer.spmv.layout import Layout
from laplacer.spmv.matrix import Rows
from laplacer.spmv.structure import MAX_PADDING, Structure, cut_by_work, describe
from laplacer.spmv.team import Team, Worker, priced

MAX_CHUNKS = 48
MIN_CHUNK_ENTRIES = 20_000
MIN_GAIN = 0.1  # more devices must save this share of the time, since predictions err by about as much


def split_rows(rows: Rows, workers: Sequence[Worker], whole: Structure) -> NDArray:
    """Stage one: each device's share of entries + rows is in proportion to its predicted CSR rate."""
    return cut_by_work(rows, 1 / np.array([_time_alone(worker, whole) for worker in workers]))


def choose_layout(
    rows: Rows,
    num_columns: int,
    workers: Sequence[Worker],
    formats: Sequence[str],
    max_threads: int,
    use_all: bool,
) -> Layout:
    """Stage two: the quickest layout over teams of the 1, 2, 4, ... quickest devices."""
    shape, names = (len(rows.starts) - 1, num_columns), tuple(worker.name for worker in workers)
    empty = Layout(shape, names, (), (0.0,) * len(workers), all(worker.model.fitted for worker in workers))
    if not shape[0]:
        return empty
    chunks = min(max(len(rows.values) // MIN_CHUNK_ENTRIES, 1), MAX_CHUNKS)
    cuts = np.union1d(cut_by_work(rows, np.ones(chunks)), cut_by_work(rows, np.ones(len(workers))))
    structure = describe(rows, cuts)
    ranked = sorted(range(len(workers)), key=lambda index: _time_alone(workers[index], structure))
    if any(worker != workers[0] for worker in workers):
        shares = split_rows(rows, [workers[index] for index in ranked], structure)
        structure = describe(rows, np.union1d(cuts, shares))
    structure = structure._replace(allowed=structure.allowed & np.isin(FORMATS, formats))
    spare = [] if use_all else [index for index in ranked if workers[index].is_thread][max_threads:]
    ranked = [index for index in ranked if index not in spare]
    sizes = {min(2**power, len(ranked)) for power in range(len(ranked).bit_length() + 1)}
    best = None
    for size in [min(len(ranked), len(structure.cuts) - 1)] if use_all else sorted(sizes):
        team = {index: workers[index] for index in ranked[:size]}
        found = min(_layouts(structure, team, empty, use_all), key=attrgetter("predicted_time"), default=None)
        if found and (not best or found.predicted_time < (1 - MIN_GAIN) * best.predicted_time):
            best = found
    if best is None:
        raise _refusal(structure, workers, formats)
    return best


def _time_alone(worker: Worker, structure: Structure) -> float:
    counts, traffic = structure.counts[0, -1], structure.traffic[0, -1]
    kernel = worker.model.alone.prices().seconds(counts, traffic, structure.bytes[0, -1, CSR])[CSR]
    moved = (structure.num_columns[0, -1] + structure.cuts[-1]) * structure.itemsize
    return float(kernel + 2 * worker.latency + moved * worker.per_byte)


def _layouts(structure: Structure, team: Team, empty: Layout, use_all: bool) -> Iterator[Layout]:
    """A byte's price depends on the footprint, which depends on the formats: so plan, then plan again."""
    footprint = float(structure.bytes[0, -1, CSR])
    for _ in range(2):
        spans = assign(structure, team, footprint, use_all)
        if not spans:
            return
        layout = priced(structure, team, spans, empty)
        yield layout
        guess, footprint = footprint, sum(block.bytes for block in layout.blocks)
        if abs(footprint - guess) < 0.1 * guess:
            return


def _refusal(structure: Structure, workers: Sequence[Worker], formats: Sequence[str]) -> LaplacerError:
    cover = cheapest_cover(structure.bytes.astype(float), structure)
    if math.isinf(cover.cost[0, -1]):
        return LaplacerError(
            f"As {' or '.join(formats)}, some rows would need over {MAX_PADDING} slots for each entry, "
            "or too many diagonals. Allow csr or hyb as well."
        )
    memory = sum(worker.memory for worker in workers)
    return NoFitError(
        f"No split was found that fits: the matrix needs {format_bytes(cover.bytes[0, -1])}, and each device "
        f"its stretch of the vector, against {format_bytes(memory)} in all. Add devices or use float32."
    )
