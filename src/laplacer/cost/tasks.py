"""Timing a step's tasks by the plain rule: the ops, copies and collectives of all replicas together."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from laplacer.collectives.costing import Fabric
from laplacer.collectives.schedules import schedule
from laplacer.cost.host import Host, issue
from laplacer.cost.op_times import OpTimes
from laplacer.cost.tables import Index, index
from laplacer.cost.timeline import Timeline, Transfers
from laplacer.jit import kernel
from laplacer.lowering import Tasks
from laplacer.lowering.collectives import algorithm_of, is_left_to_nccl
from laplacer.problem import Cluster
from laplacer.problem.arrays import Floats, Ints, floats
from laplacer.timing import TaskGraph, hold, later


@dataclass(frozen=True, eq=False)
class TimedTasks:
    """Simulated seconds."""

    tasks: Tasks
    step_time: float
    compute_time: float  # when the last op of any replica ends
    timeline: Timeline  # the first replica's, on the whole cluster's devices
    host_seconds: Floats  # shaped as `tasks.grid`: to issue each device's ops
    collective_spans: Floats  # (collectives, 2): when the first replica enters and leaves each


def time_tasks(tasks: Tasks, cluster: Cluster, times: OpTimes, host: Host) -> TimedTasks:
    """Within a replica, tasks keep the plan's order. Replicas and collectives queue for shared links."""
    events, grid, copies, graph = TaskGraph(), tasks.grid, tasks.copies, tasks.graph
    stretches = _Stretches(tasks)
    computes = ends = events.add(stretches.seconds(times, grid))  # (replicas, stretches)
    issuing = _Issuing(tasks, times, host)
    if host.threads:  # a stretch ends no sooner than if it had waited for the host alone
        ends = events.add(np.zeros(computes.shape))
        events.chain(computes, ends)
        events.chain(events.add([issuing.op_spans(row)[1][stretches.last_ops] for row in grid]), ends)
    _in_turn(events, ends, computes, grid[:, stretches.device])

    pairs, size = (grid[:, copies.source], grid[:, copies.target]), graph.tensor_bytes[copies.tensor]
    carried, links = size > 0, cluster.link_of[pairs]  # zero bytes are only a dependency
    seconds = carried * (cluster.latency[pairs] + size * (1 / cluster.bandwidth[pairs]))
    sends = events.add(seconds, np.where(carried, links, -1))
    events.chain(ends[:, stretches.of_op[graph.tensor_producer[copies.tensor]]], sends)
    events.chain(sends, computes[:, stretches.of_op[copies.reader]])
    _in_turn(events, sends[:, carried], sends[:, carried], links[:, carried])

    enter, leave = _add_collectives(events, tasks, cluster)
    events.chain(ends[:, stretches.of_op[tasks.collectives.op]].T, enter)

    start, finish = events.run()
    device = grid[0, tasks.device]
    spans = stretches.op_spans(times.on(device), start[computes[0]], finish[computes[0]])
    if host.threads:
        spans = np.maximum(spans, issuing.op_spans(grid[0]))
    transfers = Transfers(
        copies.tensor, copies.reader, pairs[0][0], pairs[1][0], links[0], start[sends[0]], finish[sends[0]]
    )
    return TimedTasks(
        tasks,
        step_time=float(finish.max()),
        compute_time=float(finish[ends].max()),
        timeline=Timeline(graph, cluster, tasks.order, device, spans[0], spans[1], transfers),
        host_seconds=floats(np.bincount(tasks.device, issuing.seconds, grid.shape[1]) * host.pace[grid]),
        collective_spans=finish[np.column_stack([enter[:, 0], leave[:, 0]])],
    )


class _Stretches:
    """Ops that follow each other on a device, with nothing arriving or leaving between, timed as one task.

    That keeps a thousand replicas quick. One replica's ops stay apart, so that no sum is rounded otherwise.
    """

    def __init__(self, tasks: Tasks) -> None:
        queue = self.queue = tasks.order[np.argsort(tasks.device[tasks.order], kind="stable")]
        opens = np.ones(len(queue), bool)
        if len(tasks.grid) > 1:
            awaited = np.append(tasks.graph.tensor_producer[tasks.copies.tensor], tasks.collectives.op)
            opens[1:] = np.isin(queue[:-1], awaited) | (np.diff(tasks.device[queue]) > 0)
            opens |= np.isin(queue, tasks.copies.reader)
        self.firsts, self.of_op = np.flatnonzero(opens), np.empty(len(queue), np.int32)
        self.of_op[queue] = np.cumsum(opens) - 1
        self.last_ops = queue[np.roll(self.firsts, -1) - 1]
        self.device = tasks.device[queue[self.firsts]]

    def seconds(self, times: OpTimes, grid: Ints) -> Floats:
        queued, devices = times.of(self.queue), grid[:, self.device]
        return (
            queued.on(devices) if len(self.firsts) == len(self.queue) else queued.sums(self.firsts, devices)
        )

    def op_spans(self, seconds: Floats, start: Floats, finish: Floats) -> Floats:
        """Each op's start and finish, from its stretch's. Inside one, an op ends just as the next starts."""
        before, stretch = np.cumsum(seconds[self.queue]) - seconds[self.queue], self.of_op[self.queue]
        begins = np.minimum(start[stretch] + (before - before[self.firsts][stretch]), finish[stretch])
        ends = np.roll(begins, -1)
        ends[np.roll(self.firsts, -1) - 1] = finish
        spans = np.empty((2, len(begins)))
        spans[:, self.queue] = begins, ends
        return spans


class _Issuing:
    """The host waits for nothing, so each op is issued at the same time whatever the other tasks do."""

    def __init__(self, tasks: Tasks, times: OpTimes, host: Host) -> None:
        graph, copies = tasks.graph, tasks.copies
        self.tasks, self.times, self.host, self._spans = tasks, times, host, dict[bytes, Floats]()
        self.copies = index(
            np.bincount(copies.reader[graph.tensor_bytes[copies.tensor] > 0], minlength=graph.num_ops)
        )
        self.seconds = (host.seconds if host.threads else 0) + self.copies * host.copy_seconds

    def op_spans(self, row: Ints) -> Floats:
        """Each op's start and finish on one replica's devices, if its inputs never kept it waiting."""
        tasks, times, host, device = self.tasks, self.times, self.host, row[self.tasks.device]
        traits = times.column_of, times.speed if times.is_scaled else times.column_of, host.pace
        if (alike := b"".join(trait[row].tobytes() for trait in traits)) not in self._spans:
            spans = self._spans[alike] = np.empty((2, len(device)))
            free = np.zeros(len(host.thread_of) + host.threads)
            _follow_host(host, tasks.order, device, self.copies, times.on(device), free, spans)
        return self._spans[alike]


@kernel
def _follow_host(
    host: Host, order: Ints, device: Ints, copies: Index, seconds: Floats, free: Floats, spans: Floats
) -> None:
    for op in order:
        issued = issue(host, free, op, device[op], copies[op], 0.0)
        spans[0, op] = later(issued, free[device[op]])
        spans[1, op] = hold(free, device[op], issued, seconds[op])


def _add_collectives(events: TaskGraph, tasks: Tasks, cluster: Cluster) -> tuple[Ints, Ints]:
    """Returns the events at which each replica enters and leaves each collective."""
    collectives, grid = tasks.collectives, tasks.grid
    enter, leave = np.zeros((2, len(collectives.op), len(grid)), np.int32)
    if tasks.reduction is None:
        return enter, leave
    fabric = Fabric(cluster)
    kinds = list(zip(collectives.device.tolist(), collectives.nbytes.tolist(), strict=True))
    for (device_set, nbytes), equals in groupby(range(len(kinds)), key=kinds.__getitem__):
        rows, devices = list(equals), grid[:, device_set]
        if is_left_to_nccl(tasks.reduction, fabric):
            enter[rows], leave[rows] = fabric.book_nccl(events, "all_reduce", nbytes, devices, len(rows))
        else:
            hosts, algorithm = cluster.host_of[devices].tolist(), algorithm_of(tasks.reduction)
            messages = schedule("all_reduce", nbytes, hosts, algorithm)
            enter[rows], leave[rows] = fabric.book(events, messages, nbytes, devices, len(rows))
    follows = np.flatnonzero(np.diff(collectives.device) == 0)
    events.chain(leave[follows], enter[follows + 1])
    return enter, leave


def _in_turn(events: TaskGraph, ends: Ints, starts: Ints, resources: Ints) -> None:
    """In each row, make every task start after the end of the one before it on the same resource."""
    order = np.argsort(resources, axis=1, kind="stable")
    ends, starts, resources = (np.take_along_axis(each, order, 1) for each in (ends, starts, resources))
    same = resources[:, 1:] == resources[:, :-1]
    events.chain(ends[:, :-1][same], starts[:, 1:][same])
