"""One step of all replicas together: their ops, their activations and their gradients' reduction."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from laplacer.collectives import Algorithm
from laplacer.collectives.costing import Fabric
from laplacer.collectives.schedules import schedule
from laplacer.cost.op_times import OpTimes
from laplacer.cost.replicas.layouts import DeviceGrid
from laplacer.cost.timeline import Timeline
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.replication import Reduction
from laplacer.timing import TaskGraph


class Bucket(NamedTuple):
    dp_group: int
    nbytes: float
    op: int  # the one that completes it


@dataclass(frozen=True, eq=False)
class ReplicaStep:
    """Simulated seconds. `first` is the first replica's timeline, on the whole cluster's devices."""

    step_time: float
    compute_time: float  # when the last op of any replica ends
    first: Timeline
    buckets: list[Bucket]
    bucket_spans: Floats  # (buckets, 2): when the first replica enters and leaves each all-reduce


def algorithm_of(reduction: Reduction) -> Algorithm:
    return Algorithm(reduction.algorithm, reduction.radix, reduction.segment_bytes)


def fill_buckets(alone: Timeline, bucket_bytes: float) -> list[Bucket]:
    """Each data-parallel group's gradients, in the order of their completion, cut every `bucket_bytes`."""
    gradient_bytes, buckets = alone.graph.gradient_bytes, []
    # With micro-batches in any order, a gradient is final after whichever of them runs last.
    count = alone.graph.whole.num_ops
    last = np.zeros(count, int)
    np.maximum.at(last, alone.order % count, np.arange(len(alone.order)))
    ops = alone.order[np.sort(last[gradient_bytes[-count:] > 0])]
    for dp_group in np.unique(alone.device[ops]).tolist():
        own = ops[alone.device[ops] == dp_group]
        filled = np.cumsum(gradient_bytes[-count:][own % count])
        ends = np.append(np.arange(bucket_bytes, filled[-1], bucket_bytes), filled[-1])
        sizes, closers = np.diff(ends, prepend=0), own[np.searchsorted(filled, ends)]
        buckets += [
            Bucket(dp_group, size, op) for size, op in zip(sizes.tolist(), closers.tolist(), strict=True)
        ]
    return buckets


def simulate_replicas(
    alone: Timeline, times: OpTimes, fabric: Fabric, layout: DeviceGrid, reduction: Reduction
) -> ReplicaStep:
    """`alone` is one replica by itself, by data-parallel group. `times` are on the whole cluster's devices.

    Within a replica, ops and activations keep the stream model's order. A data-parallel group all-reduces its
    buckets one after another. A link serves activations and gradients first come, first served.
    """
    tasks, cluster, moves, buckets = TaskGraph(), fabric.cluster, alone.transfers, []
    if len(layout) > 1:
        buckets = fill_buckets(alone, reduction.bucket_bytes)
    producer, closers = alone.graph.tensor_producer[moves.tensor], ints([bucket.op for bucket in buckets])

    # Ops that follow each other on a device, with nothing arriving or leaving between, are one task.
    queue = alone.order[np.argsort(alone.device[alone.order], kind="stable")]
    is_awaited = np.isin(queue, np.append(producer, closers))
    opens = np.isin(queue, moves.reader) | np.append(
        True, is_awaited[:-1] | (np.diff(alone.device[queue]) > 0)
    )
    run_of, firsts = np.empty(len(queue), int), np.flatnonzero(opens)
    run_of[queue] = np.cumsum(opens) - 1
    run_dp_group = alone.device[queue[firsts]]
    runs = tasks.add(times.of(queue).sums(firsts, layout[:, run_dp_group]))  # (replicas, runs)
    _chain_equals(tasks, runs, np.broadcast_to(layout[:, run_dp_group], runs.shape))

    pairs, size = (layout[:, moves.source], layout[:, moves.target]), alone.graph.tensor_bytes[moves.tensor]
    carried, links = size > 0, cluster.link_of[pairs]
    holds = carried * (cluster.latency[pairs] + size / cluster.bandwidth[pairs])
    copies = tasks.add(holds, np.where(carried, links, -1))
    tasks.chain(runs[:, run_of[producer]], copies)
    tasks.chain(copies, runs[:, run_of[moves.reader]])
    _chain_equals(tasks, copies[:, carried], links[:, carried])

    enter, leave = np.zeros((2, len(buckets), len(layout)), np.int32)
    for (dp_group, nbytes), equals in groupby(range(len(buckets)), key=lambda bucket: buckets[bucket][:2]):
        rows, devices = list(equals), layout[:, dp_group]
        messages = schedule("all_reduce", nbytes, cluster.host_of[devices].tolist(), algorithm_of(reduction))
        enter[rows], leave[rows] = fabric.book(tasks, messages, nbytes, devices, len(rows))
    tasks.chain(runs[:, run_of[closers]].T, enter)
    follows = np.flatnonzero(np.diff([bucket.dp_group for bucket in buckets]) == 0)
    tasks.chain(leave[follows], enter[follows + 1])

    start, finish = tasks.run()
    device = layout[0, alone.device]
    own_seconds, op_start = times.on(device), np.empty(len(device))
    before = np.cumsum(own_seconds[queue]) - own_seconds[queue]
    op_start[queue] = start[runs[0, run_of[queue]]] + before - before[firsts][run_of[queue]]
    transfers = replace(
        moves,
        source=pairs[0][0],
        target=pairs[1][0],
        link=links[0],
        start=start[copies[0]],
        finish=finish[copies[0]],
    )
    first = Timeline(alone.graph, cluster, alone.order, device, op_start, op_start + own_seconds, transfers)
    return ReplicaStep(
        float(finish.max()),
        float(finish[runs].max()),
        first,
        buckets,
        finish[np.column_stack([enter[:, 0], leave[:, 0]])],
    )


def _chain_equals(tasks: TaskGraph, rows: Ints, keys: Ints) -> None:
    """In each row, make every task wait for the previous one with the same key."""
    order = np.argsort(keys, axis=1, kind="stable")
    rows, keys = np.take_along_axis(rows, order, 1), np.take_along_axis(keys, order, 1)
    same = keys[:, 1:] == keys[:, :-1]
    tasks.chain(rows[:, :-1][same], rows[:, 1:][same])
