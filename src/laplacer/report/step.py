"""A plan's step as rows of spans: what the page, the trace and the plots all draw."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laplacer.cost import Timeline
from laplacer.cost.step_model import StepModel
from laplacer.cost.tables import Tables
from laplacer.cost.tasks import TimedTasks
from laplacer.errors import LaplacerError, escape_controls
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Bools, Floats, Ints, ints
from laplacer.problem.plan_cluster import check_made_for
from laplacer.problem.units import format_seconds

MAX_OPS = 500_000
FORWARD, BACKWARD, TRANSFER, ALL_REDUCE = range(4)
KINDS = ("forward", "backward", "transfer", "all-reduce")
KIND_COLORS, CRITICAL_COLOR = ("#4477aa", "#66ccee", "#ccaa33", "#aa3377"), "#dd3322"
DEVICE_COLORS = ("#4477aa", "#ee7733", "#228833", "#aa3377", "#66ccee", "#ccbb44", "#ee6677", "#888888")


class Track(NamedTuple):
    """What one device, link or all-reduce does, in time order. The arrays run in parallel."""

    label: str
    start: Floats
    finish: Floats
    kind: Ints
    op: Ints  # the op itself, or the one that made what is sent
    nbytes: Floats  # that the op puts out, or that are sent
    critical: Bools

    @property
    def busy(self) -> float:
        return float((self.finish - self.start).sum())


@dataclass(frozen=True, eq=False)
class Step:
    plan: Plan
    timeline: Timeline  # of the first replica
    tables: Tables
    seconds: float
    reductions: list[Track]

    @cached_property
    def critical(self) -> tuple[Ints, Ints]:
        return self.timeline.critical_path()

    @cached_property
    def devices(self) -> dict[int, Track]:
        """With replicas, only the first one's."""
        line, graph, tracks = self.timeline, self.timeline.graph, {}
        outputs = np.bincount(graph.tensor_producer, graph.tensor_bytes, graph.num_ops).astype(float)
        critical, queued = np.isin(np.arange(graph.num_ops), self.critical[0]), line.device[line.order]
        for device in (self.plan.replica_devices or [list(range(line.cluster.num_devices))])[0]:
            ops, kind = line.order[queued == device], line.cluster.devices[device].kind
            label = f"device {device}" + f" ({escape_controls(kind)})" * (kind != "generic")
            spans = line.start[ops], line.finish[ops], ints(graph.backward[ops]), ops, outputs[ops]
            tracks[device] = Track(label, *spans, critical[ops])
        return tracks

    @cached_property
    def links(self) -> list[Track]:
        """One for each physical link that carries something."""
        moves, graph, tracks = self.timeline.transfers, self.timeline.graph, []
        sizes = graph.tensor_bytes[moves.tensor]
        critical = np.isin(np.arange(len(moves.link)), self.critical[1])
        carried = np.flatnonzero(sizes > 0)
        carried = carried[np.lexsort((moves.start[carried], moves.link[carried]))]
        for own in filter(len, np.split(carried, np.flatnonzero(np.diff(moves.link[carried])) + 1)):
            label = f"link {_few(moves.source[own])} → {_few(moves.target[own])}"
            spans = moves.start[own], moves.finish[own], np.full(len(own), TRANSFER, np.int32)
            tracks.append(
                Track(label, *spans, graph.tensor_producer[moves.tensor[own]], sizes[own], critical[own])
            )
        return tracks

    def tracks(self, most_links: int | None = None) -> list[Track]:
        """Devices, the busiest links, then all-reduces."""
        busiest = np.argsort([-link.busy for link in self.links], kind="stable")[:most_links]
        return [*self.devices.values(), *(self.links[row] for row in sorted(busiest)), *self.reductions]

    def fullest(self, count: int) -> list[int]:
        """The devices that come nearest to their memory, in their own order."""
        shares = np.array(self.plan.peak_memory) / self.timeline.cluster.memory
        return sorted(sorted(self.devices, key=lambda device: -shares[device])[:count])

    @property
    def caveats(self) -> list[str]:
        plan, notes = self.plan, []
        if plan.cost_model != "stream":
            notes.append(
                f"The plan's step time is the {plan.cost_model} model's. Shown here is the same plan under "
                f"the stream model, where a step takes {format_seconds(self.seconds)}."
            )
        if plan.replica_devices:
            notes.append(f"Shown here is the first of {len(plan.replica_devices)} replicas.")
        return notes


def _few(devices: Ints) -> str:
    distinct = np.unique(devices).tolist()
    return ",".join(map(str, distinct[:3])) + ",…" * (len(distinct) > 3)


def replay_step(plan: Plan, graph: Graph, cluster: Cluster) -> Step:
    if not (isinstance(plan, Plan) and isinstance(graph, Graph) and isinstance(cluster, Cluster)):
        given = ", ".join(type(value).__name__ for value in (plan, graph, cluster))
        raise LaplacerError(f"a report takes a Plan, a Graph and a Cluster, in that order, not {given}.")
    if len(plan.op_names) > MAX_OPS:
        raise LaplacerError(
            f"the plan's {len(plan.op_names):,} ops are past a report's limit of {MAX_OPS:,}."
        )
    if not check_made_for(plan, cluster):
        raise LaplacerError(
            f"the plan is for another cluster ({plan.cluster_name or 'unnamed'}) than this "
            f"{cluster.name}. Give that one, or score the plan on this one first with `laplacer evaluate`."
        )
    step, assignment, order = StepModel.of_plan(plan, graph, cluster)
    timed = step.time(assignment, order, plan.reduction)
    return Step(plan, timed.timeline, step.evaluator.tables, timed.step_time, list(_collective_tracks(timed)))


def _collective_tracks(timed: TimedTasks) -> Iterator[Track]:
    collectives = timed.tasks.collectives
    for device_set in np.unique(collectives.device).tolist():
        rows = np.flatnonzero(collectives.device == device_set)
        (start, finish), kinds = timed.collective_spans[rows].T, np.full(len(rows), ALL_REDUCE, np.int32)
        label, is_late = f"all-reduce of {timed.tasks.grid[0, device_set]}", finish > timed.compute_time
        yield Track(label, start, finish, kinds, collectives.op[rows], collectives.nbytes[rows], is_late)
