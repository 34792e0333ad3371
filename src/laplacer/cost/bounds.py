"""Step times that no plan can beat, in near-linear time. docs/cost-models.md gives the arguments."""

import numpy as np

from laplacer.cost.critical_path import CriticalPath
from laplacer.cost.op_times import OpTimes, by_group
from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import kernel
from laplacer.problem import Graph
from laplacer.problem.arrays import Bools, Floats, by_row, floats
from laplacer.timing import later


@kernel
def longest_paths(tables: Tables, order: Index, op_cost: Floats, tensor_cost: Floats, length: Floats) -> None:
    """The longest path from each op's start to the end. A tensor costs only between groups."""
    for here in range(len(order) - 1, -1, -1):
        op, rest = order[here], 0.0
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                reader = tables.readers[read]
                crosses = tables.group_of[reader] != tables.group_of[op]
                rest = later(rest, length[reader] + crosses * tensor_cost[tensor])
        length[op] = op_cost[op] + rest


def lower_bound(graph: Graph, tables: Tables) -> float:
    """The best of five bounds. Only the last looks at links and memory."""
    critical = CriticalPath.of(graph, tables)
    return max(
        tables.host.least_seconds(),
        work_bound(by_group(graph, critical.seconds), tables),
        _split_bound(critical, tables),
        _fill_bound(critical, tables),
        float(critical.fastest[critical.path].sum()) + _forced_transfers(critical, tables),
    )


def _device_shares(times: OpTimes) -> Floats:
    """A weight for each device, by speed, that sums to 1.

    The busiest device's load is at least the weighted mean of the loads, to which a piece of work
    adds at least its cheapest weighted time.
    """
    totals = times.seconds.sum(axis=0)
    weight = (totals.min() / totals if totals.all() else np.ones(len(totals)))[times.column_of]
    if times.is_scaled:
        weight = weight * times.speed / _by_column(times, times.speed)[0, times.column_of]
    return floats(weight / weight.sum())


def _by_column(times: OpTimes, values: Floats) -> Floats:
    """Two rows: the largest and the least of the values of each column's devices."""
    ends = np.repeat([[-np.inf], [np.inf]], times.seconds.shape[1], axis=1)
    np.maximum.at(ends[0], times.column_of, values)
    np.minimum.at(ends[1], times.column_of, values)
    return ends


def _shares(tables: Tables) -> Floats:
    """`_device_shares` for the columns of `extreme_seconds`."""
    shares = _by_column(tables.times, _device_shares(tables.times))
    return shares.ravel() if tables.times.is_scaled else floats(shares[0])


def work_bound(seconds: Floats, tables: Tables) -> float:
    """The least work of the busiest device, from each group's sum of `extreme_seconds`."""
    fastest, (pinned, homes), devices = seconds.min(axis=1), tables.only_devices(), len(tables.capacity)
    # Of the k * devices + 1 longest groups, some k + 1 share a device.
    running = np.concatenate([[0], np.cumsum(np.sort(fastest)[::-1])])
    ends = np.arange(1, len(running), devices)
    return float(
        max(
            fastest.sum() / devices,
            (seconds * _shares(tables)).min(axis=1).sum(),
            (running[ends] - running[ends - 1 - np.arange(len(ends))]).max(),
            np.bincount(homes, fastest[pinned], devices).max(),
        )
    )


def _split_bound(critical: CriticalPath, tables: Tables) -> float:
    """Between two milestones lies at least the work of the ops that follow one and precede the other."""
    work, milestones = (critical.seconds * _shares(tables)).min(axis=1), len(critical.path) + 2
    after, before = critical.after.copy(), critical.before.copy()
    after[critical.path] -= 1
    before[critical.path] += 1
    starts, ops = by_row(before, np.arange(len(work)), milestones)
    seconds = np.concatenate([[0], critical.fastest[critical.path], [0]])
    tree = np.zeros((2, 2 << milestones.bit_length()))
    return float(_last_finish(seconds, index(starts), index(after[ops]), work[ops], *tree))


@kernel
def _last_finish(
    seconds: Floats, starts: Index, after: Index, work: Floats, best: Floats, added: Floats
) -> float:
    """finish[j] = seconds[j] + the largest finish[i] + work(i, j), over milestones i before j.

    Those sums are the leaves of a tree of maxima. An op due by j adds to leaves 0 to `after`.
    """
    leaves, finish = len(best) // 2, 0.0
    for milestone in range(1, len(seconds)):
        for op in range(starts[milestone], starts[milestone + 1]):
            node = leaves + after[op]
            best[node] += work[op]
            while node > 1:
                if node & 1:
                    best[node - 1] += work[op]
                    added[node - 1] += work[op]
                node >>= 1
                best[node] = added[node] + later(best[2 * node], best[2 * node + 1])
        finish, node = best[1] + seconds[milestone], leaves + milestone
        while node:
            best[node] = finish
            node >>= 1
    return finish


def _fill_bound(critical: CriticalPath, tables: Tables) -> float:
    """A device idles before its first op and after its last: a pipeline's fill and drain."""
    busy, groups, devices = critical.fastest > 0, len(tables.state), len(tables.capacity)
    if not busy.any():
        return 0.0
    idle = np.full((2, groups), np.inf)  # the least head and the least tail in each group
    for row, values in zip(idle, (critical.head, critical.tail), strict=True):
        np.minimum.at(row, tables.group_of[busy], values[busy])
    # An op that is free somewhere is left out, since it may run before the head or after the tail.
    seconds, shares = by_group(critical.graph, np.where(busy[:, None], critical.seconds, 0)), _shares(tables)
    load, (pinned, homes) = seconds.min(axis=1), tables.only_devices()
    pinned_idle = np.full((2, devices), np.inf)
    for row, values in zip(pinned_idle, idle, strict=True):
        np.minimum.at(row, homes, values[pinned])
    pinned_spans = pinned_idle.sum(axis=0) + np.bincount(homes, load[pinned], devices)
    spans = np.concatenate([idle.sum(axis=0) + load, pinned_spans])
    # If k devices work, they begin with k different groups and end with k different groups.
    waits = np.cumsum(np.sort(idle, axis=1)[:, :devices].sum(axis=0))
    capacity = np.cumsum(np.sort(_device_shares(tables.times))[::-1])[: len(waits)]
    together = ((seconds * shares).min(axis=1).sum() + shares.min() * waits) / capacity
    return float(max(spans[np.isfinite(spans)].max(), together.min()))


def _forced_transfers(critical: CriticalPath, tables: Tables) -> float:
    """The least time that the critical path spends in transfers, where it cannot stay on one device."""
    graph, groups, devices = critical.graph, tables.group_of[critical.path], len(tables.capacity)
    roomy = tables.most_bytes() <= tables.capacity.max()
    if devices == 1 or (roomy and tables.allowed.all()):
        return 0.0
    (producers, readers), milestone = graph.edges, np.full(graph.num_ops, -2)
    milestone[critical.path] = np.arange(len(groups))
    along, size = milestone[readers] == milestone[producers] + 1, np.zeros(len(groups))
    np.maximum.at(size, milestone[readers[along]], tables.size[graph.read_tensor[along]])
    apart = ~np.eye(devices, dtype=bool)
    cut = (size > 0) * (tables.latency[apart].min() + size * tables.seconds_per_byte[apart].min())
    cut[1:][groups[1:] == groups[:-1]] = np.inf
    rule, must_cut = tables.rule_of[groups], np.zeros(len(groups), bool)
    changes = np.flatnonzero(rule[1:] != rule[:-1]) + 1
    must_cut[changes] = ~(tables.allowed[rule[changes]] & tables.allowed[rule[changes - 1]]).any(axis=1)
    need, room = tables.state + critical.stash, tables.capacity.max() * (1 + 1e-9)
    scratch = np.zeros(len(need), np.uint32), np.zeros(len(groups), np.uint32)
    seconds = float(_cheapest_cuts(groups, need, room, must_cut, cut, *scratch))
    return seconds if seconds < np.inf else 0.0  # no plan fits, which is for others to report


@kernel
def _cheapest_cuts(
    groups: Index, need: Floats, room: float, must_cut: Bools, cut: Floats, inside: Index, queue: Index
) -> float:
    """Split a path into runs whose groups fit in `room`; a run that begins at i costs `cut[i]`.

    `cut[i]` becomes the least cost up to a run that begins at i. `queue` holds the beginnings
    still in reach, cheapest first.
    """
    first, front, back, held = 0, 0, 0, 0.0
    for here in range(len(groups)):
        if here:
            cut[here] += cut[queue[front]]
        while back > front and cut[queue[back - 1]] >= cut[here]:
            back -= 1
        queue[back], back = here, back + 1
        held += need[groups[here]] * (inside[groups[here]] == 0)
        inside[groups[here]] += 1
        while first < here and (held > room or must_cut[here]):
            inside[groups[first]] -= 1
            held -= need[groups[first]] * (inside[groups[first]] == 0)
            first += 1
        while queue[front] < first:
            front += 1
    least: float = cut[queue[front]]
    return least
