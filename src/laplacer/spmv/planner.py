"""Stage one's rule for splitting rows, and stage two's choice of blocks, formats and devices."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.errors import LaplacerError, NoFitError
from laplacer.problem.units import format_bytes
from laplacer.spmv.formats import FORMATS
from laplacer.spmv.layout import Layout
from laplacer.spmv.matrix import Rows
from laplacer.spmv.model import DeviceModel
from laplacer.spmv.structure import MAX_PADDING, TERMS, Structure, cut_by_work, describe

MAX_CHUNKS = 48
MIN_CHUNK_ENTRIES = 20_000
MIN_GAIN = 0.1  # more devices must save this share of the time, since predictions err by about as much
BLOCK_TOLL = 0.005  # and one more block this share of the whole


@dataclass(frozen=True)
class Worker:
    """A device as the planner sees it. Threads share one processor's caches and memory bandwidth.

    `latency` and `per_byte` price moving x there and y back. Workers with one `link` take turns on it.
    """

    name: str
    model: DeviceModel
    is_thread: bool = False
    memory: float = math.inf
    latency: float = 0.0
    per_byte: float = 0.0
    link: Hashable = None


class _Cover(NamedTuple):
    """The quickest blocks for chunks i to j - 1 on one device. Tables are [i, j]."""

    seconds: NDArray
    bytes: NDArray
    last_start: NDArray  # where the last of those blocks starts
    format: NDArray  # of the single block from i to j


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
        found = min(_layouts(structure, team, empty, use_all), key=_predicted, default=None)
        if found and (not best or found.predicted_time < (1 - MIN_GAIN) * best.predicted_time):
            best = found
    if best is None:
        raise _refusal(structure, workers, formats)
    return best


def _predicted(layout: Layout) -> float:
    return layout.predicted_time


def _time_alone(worker: Worker, structure: Structure) -> float:
    stored = structure.bytes[0, -1]
    kernel = worker.model.prices().seconds(structure.counts[0, -1], stored, stored[0])[0]
    moved = (structure.num_columns[0, -1] + structure.cuts[-1]) * structure.itemsize
    return float(kernel + 2 * worker.latency + moved * worker.per_byte)


def _layouts(structure: Structure, team: dict[int, Worker], empty: Layout, use_all: bool) -> Iterator[Layout]:
    """A byte's price depends on the footprint, which depends on the formats: so plan, then plan again."""
    footprint = float(structure.bytes[0, -1, 0])
    for _ in range(2):
        spans = _assign(structure, team, footprint, use_all)
        if not spans:
            return
        layout = _price(structure, team, spans, empty)
        yield layout
        guess, footprint = footprint, sum(block.bytes for block in layout.blocks)
        if abs(footprint - guess) < 0.1 * guess:
            return


def _overheads(structure: Structure, team: dict[int, Worker], index: int) -> NDArray:
    """[i, j]: seconds to hand the work over, move its stretch of x in and its part of y out."""
    worker = team[index]
    sharers = Counter(other.link for other in team.values())[worker.link]
    moved = (structure.num_columns + structure.counts[..., 0, TERMS.index("rows")]) * structure.itemsize
    start = worker.model.prices(_threads(team, worker)).start
    return start + 2 * worker.latency + moved * worker.per_byte * sharers


def _threads(team: dict[int, Worker], worker: Worker) -> int:
    return sum(other.is_thread for other in team.values()) if worker.is_thread else 1


def _cover(seconds: NDArray, structure: Structure) -> _Cover:
    """Shortest paths over chunk boundaries, where an edge is a block in its quickest format."""
    seconds = np.where(structure.allowed, seconds + BLOCK_TOLL * seconds[0, -1, 0], np.inf)
    format = seconds.argmin(-1)
    edge, stored = (np.take_along_axis(a, format[..., None], -1)[..., 0] for a in (seconds, structure.bytes))
    cover = _Cover(np.full(edge.shape, np.inf), np.zeros(edge.shape), np.zeros(edge.shape, int), format)
    np.fill_diagonal(cover.seconds, 0)
    for j in range(1, len(edge)):
        through = cover.seconds[:j, :j] + edge[:j, j]
        last = cover.last_start[:j, j] = through.argmin(1)
        cover.seconds[:j, j] = through[np.arange(j), last]
        cover.bytes[:j, j] = cover.bytes[np.arange(j), last] + stored[last, j]
    return cover


def _assign(
    structure: Structure, team: dict[int, Worker], footprint: float, use_all: bool
) -> list[tuple[int, int, int, int]]:
    """(i, j, format, device) of each block, or nothing if none fit. Devices take consecutive stretches.

    slowest[j] = min over i of max(slowest[i] without this device, this device's time for i to j).
    """
    edges = np.arange(len(structure.cuts))
    slowest, steps = np.where(edges == 0, 0.0, np.inf), []
    covers: dict[str, _Cover] = {}  # equal devices share one
    x_bytes, csr_bytes = structure.num_columns * structure.itemsize, structure.bytes[..., 0]
    for index, worker in team.items():
        prices = worker.model.prices(_threads(team, worker))
        competing = footprint + x_bytes[0, -1] if worker.is_thread else footprint / len(team)
        if (key := worker.model.model_dump_json()) not in covers:
            covers[key] = _cover(prices.seconds(structure.counts, structure.bytes, competing), structure)
        cover = covers[key]
        fits = cover.bytes + x_bytes <= worker.memory
        times = np.where(fits, cover.seconds, np.inf)
        if not fits.all():  # where the quickest blocks are too large, one block of CSR may still fit
            lean = structure.allowed[..., 0] & ~fits & (csr_bytes + x_bytes <= worker.memory)
            times[lean] = prices.seconds(structure.counts, structure.bytes, competing)[..., 0][lean]
        times += _overheads(structure, team, index)
        np.fill_diagonal(times, np.inf if use_all else 0)
        options = np.maximum(slowest[:, None], times)
        slowest = options.min(0)
        steps.append((index, cover, fits, options.argmin(0)))
    if math.isinf(slowest[-1]):
        return []
    spans, j = [], int(edges[-1])
    for index, cover, fits, starts in reversed(steps):
        first = int(starts[j])
        if not fits[first, j]:
            spans.append((first, j, 0, index))
            j = first
        while j > first:
            i = int(cover.last_start[first, j])
            spans.append((i, j, int(cover.format[i, j]), index))
            j = i
    return spans[::-1]


def _price(
    structure: Structure, team: dict[int, Worker], spans: list[tuple[int, int, int, int]], empty: Layout
) -> Layout:
    """The layout of these blocks, with times for the devices and footprints that it really has."""
    team = {index: team[index] for *_, index in spans}
    blocks, times = [], list(empty.device_times)
    for index, worker in team.items():
        own = [span for span in spans if span[3] == index]
        rivals = [span for span in spans if team[span[3]].is_thread] if worker.is_thread else own
        x_bytes = structure.num_columns[rivals[0][0], rivals[-1][1]] * structure.itemsize
        footprint = x_bytes + sum(structure.bytes[span[:3]] for span in rivals)
        prices = worker.model.prices(_threads(team, worker))
        times[index] = float(_overheads(structure, team, index)[own[0][0], own[-1][1]])
        for i, j, format, _ in own:
            seconds = float(prices.seconds(structure.counts[i, j], structure.bytes[i, j], footprint)[format])
            times[index] += seconds
            blocks.append(structure.block(i, j, format, index, seconds))
    return replace(empty, blocks=tuple(blocks), device_times=tuple(times))


def _refusal(structure: Structure, workers: Sequence[Worker], formats: Sequence[str]) -> LaplacerError:
    cover = _cover(structure.bytes.astype(float), structure)
    if math.isinf(cover.seconds[0, -1]):
        return LaplacerError(
            f"As {' or '.join(formats)}, some rows would need over {MAX_PADDING} slots for each entry, "
            "or too many diagonals. Allow csr or hyb as well."
        )
    memory = sum(worker.memory for worker in workers)
    return NoFitError(
        f"No split was found that fits: the matrix needs {format_bytes(cover.bytes[0, -1])}, and each device "
        f"its stretch of the vector, against {format_bytes(memory)} in all. Add devices or use float32."
    )
