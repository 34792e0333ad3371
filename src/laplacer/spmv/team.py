"""What blocks of rows cost the devices that share a product."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from numpy.typing import NDArray

from laplacer.spmv.layout import Layout
from laplacer.spmv.model import DeviceModel, Prices, prices_among
from laplacer.spmv.structure import TERMS, Structure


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


Team = dict[int, Worker]  # the devices that share one product, by their numbers


class Span(NamedTuple):
    """A block of the chunks i to j - 1."""

    i: int
    j: int
    format: int
    device: int


def prices_of(worker: Worker, team: Team) -> Prices:
    threads = sum(other.is_thread for other in team.values()) if worker.is_thread else 1
    return prices_among(worker.model, threads)


def overheads(structure: Structure, worker: Worker, team: Team) -> NDArray:
    """[i, j]: seconds to hand the work over, move its stretch of x in and its part of y out."""
    sharers = sum(other.link == worker.link for other in team.values())
    moved = (structure.num_columns + structure.counts[..., 0, TERMS.index("rows")]) * structure.itemsize
    return prices_of(worker, team).start + 2 * worker.latency + moved * worker.per_byte * sharers


def priced(structure: Structure, workers: Team, spans: Sequence[Span], empty: Layout) -> Layout:
    """The layout of these blocks, with times for the devices and footprints that it really has."""
    team = {span.device: workers[span.device] for span in spans}
    blocks, times = [], list(empty.device_times)
    for device, worker in team.items():
        own = [span for span in spans if span.device == device]
        sharing_cache = [span for span in spans if team[span.device].is_thread] if worker.is_thread else own
        x_bytes = structure.num_columns[sharing_cache[0].i, sharing_cache[-1].j] * structure.itemsize
        footprint = x_bytes + sum(structure.bytes[span.i, span.j, span.format] for span in sharing_cache)
        prices = prices_of(worker, team)
        times[device] = float(overheads(structure, worker, team)[own[0].i, own[-1].j])
        for i, j, format, _ in own:
            seconds = float(
                prices.seconds(structure.counts[i, j], structure.traffic[i, j], footprint)[format]
            )
            times[device] += seconds
            blocks.append(structure.block(i, j, format, device, seconds))
    return replace(empty, blocks=tuple(blocks), device_times=tuple(times))
