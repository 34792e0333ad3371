"""The step of a plan that places ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from laplacer.cost import Timeline
from laplacer.cost.step_model import StepModel
from laplacer.cost.tables import Tables
from laplacer.cost.tasks import TimedTasks
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Floats, Ints, by_row, ints
from laplacer.problem.units import format_seconds
from laplacer.report.step import ALL_REDUCE, TRANSFER, Step, Track, device_label


@dataclass(frozen=True, eq=False)
class PlacedStep(Step):
    timeline: Timeline  # of the first replica
    tables: Tables

    def memory(self, device: int) -> tuple[Floats, Floats]:
        return self.timeline.memory(device)


def replay_ops(plan: Plan, graph: Graph, cluster: Cluster) -> PlacedStep:
    step, assignment, order = StepModel.of_plan(plan, graph, cluster)
    timed = step.time(assignment, order, plan.reduction)
    line, (critical_ops, critical_transfers) = timed.timeline, timed.timeline.critical_path()
    return PlacedStep(
        plan=plan,
        cluster=line.cluster,
        graph_name=line.graph.name,
        seconds=timed.step_time,
        names=line.graph.whole.op_names,
        modules=line.graph.whole.modules,
        devices=dict(_device_tracks(plan, line, critical_ops)),
        links=list(_link_tracks(line, critical_transfers)),
        reductions=list(_collective_tracks(timed)),
        caveats=list(_caveats(plan, timed.step_time)),
        timeline=line,
        tables=step.evaluator.tables,
    )


def _device_tracks(plan: Plan, line: Timeline, critical_ops: Ints) -> Iterator[tuple[int, Track]]:
    """A track for each device. With replicas, only the first replica's devices get one."""
    graph = line.graph
    outputs = np.bincount(graph.tensor_producer, graph.tensor_bytes, graph.num_ops).astype(float)
    critical = np.isin(np.arange(graph.num_ops), critical_ops)
    starts, queued = by_row(line.device[line.order], line.order, line.cluster.num_devices)
    for device in (plan.replica_devices or [list(range(line.cluster.num_devices))])[0]:
        ops = queued[starts[device] : starts[device + 1]]
        spans = line.start[ops], line.finish[ops], ints(graph.backward[ops]), ops, outputs[ops]
        yield device, Track(device_label(line.cluster, device), *spans, critical[ops])


def _link_tracks(line: Timeline, critical_transfers: Ints) -> Iterator[Track]:
    """A track for each physical link that carries something."""
    moves, graph = line.transfers, line.graph
    sizes = graph.tensor_bytes[moves.tensor]
    critical = np.isin(np.arange(len(moves.link)), critical_transfers)
    carried = np.flatnonzero(sizes > 0)
    carried = carried[np.lexsort((moves.start[carried], moves.link[carried]))]
    ends = moves.source[carried].tolist(), moves.target[carried].tolist()
    spans = moves.start, moves.finish, np.full(len(sizes), TRANSFER, np.int32)
    columns: list[Any] = [
        one[carried] for one in (*spans, graph.tensor_producer[moves.tensor], sizes, critical)
    ]
    for first, end in pairwise(np.flatnonzero(np.diff(moves.link[carried], prepend=-1, append=-1)).tolist()):
        label = f"link {_few(ends[0][first:end])} → {_few(ends[1][first:end])}"
        yield Track(label, *(column[first:end] for column in columns))


def _few(devices: list[int]) -> str:
    distinct = sorted(set(devices))
    return ",".join(map(str, distinct[:3])) + ",…" * (len(distinct) > 3)


def _caveats(plan: Plan, seconds: float) -> Iterator[str]:
    if plan.cost_model != "stream":
        yield (
            f"The plan's step time is the {plan.cost_model} model's. Shown here is the same plan under "
            f"the stream model, where a step takes {format_seconds(seconds)}."
        )
    if plan.replica_devices:
        yield f"Shown here is the first of {len(plan.replica_devices)} replicas."


def _collective_tracks(timed: TimedTasks) -> Iterator[Track]:
    collectives = timed.tasks.collectives
    for device_set in np.unique(collectives.device).tolist():
        rows = np.flatnonzero(collectives.device == device_set)
        (start, finish), kinds = timed.collective_spans[rows].T, np.full(len(rows), ALL_REDUCE, np.int32)
        label, is_late = f"all-reduce of {timed.tasks.grid[0, device_set]}", finish > timed.compute_time
        yield Track(label, start, finish, kinds, collectives.op[rows], collectives.nbytes[rows], is_late)
