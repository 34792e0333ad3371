"""Step times of many assignments that share one order.

One plan's walk is a chain of dependent loads and unpredictable branches. Stepping `LANES` plans
together, without a branch, keeps the processor full. The order is first compiled to a program
that leaves out every read which can never be a transfer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.host import Host, issue_time
from laplacer.cost.op_times import OpTimes
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.threads import over_rows
from laplacer.cost.walk import clear, duration
from laplacer.jit import kernel, step
from laplacer.lowering.copies import copies_of
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, floats, positions, row_starts
from laplacer.timing import hold, later

LANES = 16
_MOST_BYTES = 2**28


class CompiledOrder(NamedTuple):
    times: OpTimes  # by step
    host: Host | None  # by step. None compiles to a kernel of its own, which is a tenth faster
    group: Index  # (steps,)
    read_start: Index
    source_step: Index  # (reads,)
    size: Floats  # (reads,)
    memo: Index  # (reads,) the row of `Lanes.sent` for a tensor that several groups read, or else 0
    # By sender * devices + receiver. A pair on one device has latency -inf: it never delays anything.
    link_of: Index
    latency: Floats
    seconds_per_byte: Floats


class Lanes(NamedTuple):
    """Scratch arrays whose last axis is the lane."""

    device: Index  # (groups, lanes)
    finish: Floats  # (steps, lanes)
    ready: Floats  # (lanes,)
    pair: Index  # (lanes,)
    copies: Index  # (lanes,) for the op at hand
    device_free: Floats
    link_free: Floats
    sent: NDArray[np.uint64]  # (memos, words, lanes)


def has_room(tables: Tables) -> bool:
    """Every lane notes which devices each tensor has reached, which for a thousand would take gigabytes."""
    return len(tables.size) * (len(tables.capacity) // 64) * 8 * LANES <= _MOST_BYTES


def compile_order(graph: Graph, tables: Tables, order: Ints) -> CompiledOrder:
    """Keep the reads that would be copies if every group had a device of its own."""
    where, reads = positions(order), copies_of(graph, order, graph.group_of)
    tensors = reads.tensor
    is_shared = np.bincount(tensors, minlength=graph.num_tensors) > 1
    latency = tables.latency.copy()
    np.fill_diagonal(latency, -np.inf)
    return CompiledOrder(
        times=tables.times.of(order),
        host=tables.host._replace(seconds=tables.host.seconds[order]) if tables.host.threads else None,
        group=tables.group_of[order],
        read_start=index(row_starts(where[reads.reader], graph.num_ops)),
        source_step=index(where[graph.tensor_producer[tensors]]),
        size=floats(graph.tensor_bytes[tensors]),
        memo=index((np.cumsum(is_shared) * is_shared)[tensors]),
        link_of=tables.link_of.ravel(),
        latency=latency.ravel(),
        seconds_per_byte=tables.seconds_per_byte.ravel(),
    )


def step_times(program: CompiledOrder, assignments: Index) -> Floats:
    times, devices = np.empty(len(assignments)), len(program.times.column_of)

    def run(rows: slice) -> None:
        lanes = Lanes(
            device=np.empty((assignments.shape[1], LANES), np.uint32),
            finish=np.empty((len(program.group), LANES)),
            ready=np.empty(LANES),
            pair=np.empty(LANES, np.uint32),
            copies=np.zeros(LANES, np.uint32),
            device_free=np.empty((devices + (program.host.threads if program.host else 0), LANES)),
            link_free=np.empty((int(program.link_of.max()) + 1, LANES)),
            sent=np.empty((int(program.memo.max(initial=0)) + 1, (devices + 63) // 64, LANES), np.uint64),
        )
        _run(program, assignments[rows], lanes, times[rows])

    over_rows(run, len(assignments), len(program.group))
    return times


@step
def _fetch(program: CompiledOrder, lanes: Lanes, read: int, group: int) -> None:
    """Apply one read to every lane. A tensor already sent becomes pair 0, which is on one device."""
    source_step, size, memo = program.source_step[read], program.size[read], program.memo[read]
    source_group, devices = program.group[source_step], len(program.times.column_of)
    if size == 0:
        for lane in range(LANES):
            lanes.ready[lane] = later(lanes.ready[lane], lanes.finish[source_step, lane])
        return
    for lane in range(LANES):
        lanes.pair[lane] = lanes.device[source_group, lane] * devices + lanes.device[group, lane]
    if memo:
        for lane in range(LANES):
            target = lanes.device[group, lane]
            word, bit = np.uint64(target >> 6), np.uint64(target & 63)
            seen = lanes.sent[memo, word, lane]
            lanes.sent[memo, word, lane] = seen | (np.uint64(1) << bit)
            lanes.pair[lane] *= (~seen >> bit) & np.uint64(1)
    for lane in range(LANES):
        pair = lanes.pair[lane]
        seconds = program.latency[pair] + size * program.seconds_per_byte[pair]
        arrives = hold(
            lanes.link_free, (program.link_of[pair], lane), lanes.finish[source_step, lane], seconds
        )
        lanes.ready[lane] = later(lanes.ready[lane], arrives)
    _count_copies(program.host, program, lanes)


@step
def _count_copies(host: Host | None, program: CompiledOrder, lanes: Lanes) -> None:
    if host is not None:
        for lane in range(LANES):
            lanes.copies[lane] += program.latency[lanes.pair[lane]] >= 0


@step
def _issue(host: Host | None, lanes: Lanes, here: int, group: int) -> None:
    if host is not None:
        for lane in range(LANES):
            device = lanes.device[group, lane]
            seconds = issue_time(host, here, device, lanes.copies[lane])
            issued = hold(lanes.device_free, (host.thread_of[device], lane), 0.0, seconds)
            lanes.ready[lane], lanes.copies[lane] = later(lanes.ready[lane], issued), 0


@kernel
def _run(program: CompiledOrder, assignments: Index, lanes: Lanes, times: Floats) -> None:
    """`walk.simulate`, for `LANES` rows at a time. Spare lanes repeat the last row."""
    for first in range(0, len(times), LANES):
        for lane in range(LANES):
            row = assignments[min(first + lane, len(times) - 1)]
            for group in range(len(row)):
                lanes.device[group, lane] = row[group]
        clear(lanes.device_free)
        clear(lanes.link_free)
        clear(lanes.sent)
        for here in range(len(program.group)):
            group = program.group[here]
            for lane in range(LANES):
                lanes.ready[lane] = 0.0
            for read in range(program.read_start[here], program.read_start[here + 1]):
                _fetch(program, lanes, read, group)
            _issue(program.host, lanes, here, group)
            for lane in range(LANES):
                device = lanes.device[group, lane]
                seconds = duration(program.times, here, device)
                lanes.finish[here, lane] = hold(lanes.device_free, (device, lane), lanes.ready[lane], seconds)
        for lane in range(min(LANES, len(times) - first)):
            times[first + lane] = 0.0
            for device in range(len(program.times.column_of)):
                times[first + lane] = later(times[first + lane], lanes.device_free[device, lane])
