"""A whole step under one set of choices: the cost model that a placer sees, and the plan of its answer."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.host import Host
from laplacer.cost.model import CostModel, evaluator_of
from laplacer.cost.op_times import OpTimes, op_times
from laplacer.cost.plans import (
    check_rules,
    expected_error,
    new_plan,
    optimizer_time,
    overflow_error,
    sound_bound,
)
from laplacer.cost.stream import Simulator
from laplacer.cost.tasks import TimedTasks, time_tasks
from laplacer.errors import LaplacerError, NoFitError
from laplacer.lowering import Choices, lower
from laplacer.lowering.collectives import Gradients
from laplacer.lowering.lower import check_devices_exist
from laplacer.lowering.modules import OWN_CODE
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.replication import Reduction
from laplacer.problem.units import format_bytes

Build = Callable[[Graph, Cluster], CostModel]
_MOST_MESSAGES = 2**23
_FIGURES = ("op_names", "devices", "step_time", "peak_memory", "timeline_peak_memory")


class StepModel:
    """`model` scores one replica. If there are several, `time` and `plan` take the tasks of them all."""

    def __init__(
        self,
        graph: Graph,
        cluster: Cluster,
        choices: Choices,
        build: Build = Simulator,
        whole: Evaluator | None = None,
    ) -> None:
        """Replicas need the evaluator of the `whole` graph on the whole cluster. Give it if there is one."""
        self.graph, self.cluster, self.choices = graph.whole, cluster, choices
        self.is_replicated = choices.replica_devices is not None
        self._whole = (whole or evaluator_of(Simulator(self.graph, cluster))) if self.is_replicated else None
        self.lowered = lower(self.graph, cluster, choices, self._whole.total_seconds if self._whole else None)
        self.model = (Simulator if self.is_replicated else build)(self.lowered.graph, self.lowered.cluster)
        self.evaluator = evaluator_of(self.model)

    @classmethod
    def of_plan(
        cls, plan: Plan, graph: Graph, cluster: Cluster, build: Build = Simulator
    ) -> tuple["StepModel", Ints, Ints]:
        """The model of a plan's choices, with its assignment and order as `time` and `plan` take them."""
        check_devices_exist(int(plan.devices.max()), cluster)
        (assignment, order), whole = plan.resolve(graph), None
        if plan.modules:  # `Choices.of` leaves the granularity out, but the host's times depend on it
            graph = replace(graph.whole, info={**graph.info, OWN_CODE: True})
        if plan.replica_devices:
            check_replicable(whole := evaluator_of(build(graph.whole, cluster)))
            assignment = ints((assignment[:, None] == plan.replica_devices[0]).argmax(axis=1))
        return cls(graph, cluster, Choices.of(plan, cluster), build, whole), assignment, order

    def time(self, assignment: Ints, order: Ints, reduction: Reduction | None = None) -> TimedTasks:
        """Time the tasks of all replicas, by the stream model's rule."""
        tasks = self.lowered.tasks(assignment, order, reduction)
        if tasks.reduction and self.gradients(assignment).messages(tasks.reduction) > _MOST_MESSAGES:
            raise LaplacerError(
                f"buckets of {format_bytes(tasks.reduction.bucket_bytes)} make over {_MOST_MESSAGES:,} "
                "messages in a step, which is past the limit. "
                "Use larger buckets or segments, or fewer replicas."
            )
        return time_tasks(tasks, self.cluster, self._times, self._host)

    def gradients(self, assignment: Ints) -> Gradients:
        graph, grid = self.lowered.graph, self.lowered.replica_devices
        assert grid is not None
        return Gradients.of(graph, assignment[graph.group_of], self.cluster, grid)

    def plan(self, assignment: Ints, order: Ints, reduction: Reduction | None = None) -> Plan:
        """Raises `NoFitError` if it does not fit."""
        if self.is_replicated:
            return self._plan_of_replicas(self.time(assignment, order, reduction))
        return self.completed(self.model.plan(assignment, order))

    def completed(self, own: Plan, timed: TimedTasks | None = None) -> Plan:
        """The step's plan from one of `model`'s. Replicas need their `timed` tasks too."""
        if timed:
            plan = self._plan_of_replicas(timed)
            return replace(plan, placer=own.placer, details={**own.details, **plan.details})
        if self.lowered.keeps_order:
            own = self._in_program_order(own)
        return replace(own, modules=self.lowered.modules) if self.lowered.modules else own

    def _in_program_order(self, own: Plan) -> Plan:
        assignment, order = own.resolve(self.lowered.graph)
        if (order == self.model.order).all():
            return own
        if not self.model.fits(assignment[None])[0]:
            raise NoFitError(
                f"{own.placer}'s plan fits only with the model's ops reordered. Try placer=contiguous."
            )
        scored = self.model.plan(assignment)
        bound = sound_bound(own.lower_bound, scored.step_time)
        return replace(own, lower_bound=bound, **{name: getattr(scored, name) for name in _FIGURES})

    def _plan_of_replicas(self, timed: TimedTasks) -> Plan:
        tasks, cluster, line = timed.tasks, self.cluster, timed.timeline
        graph, grid, has_host = tasks.graph, tasks.grid, self._host.threads > 0
        assert tasks.reduction and self._whole
        assignment = tasks.device[np.unique(graph.group_of, return_index=True)[1]]
        check_rules(graph, self.evaluator.tables.obeyed(assignment)[graph.group_of], line.device)
        workspace = self.gradients(assignment).workspace(tasks.reduction)
        peaks = self._by_device(grid, self.evaluator.peaks_of(assignment, tasks.order) + workspace)
        if (peaks > cluster.memory).any():
            raise overflow_error(graph, cluster, peaks)
        by_set, busy = np.argsort(tasks.device, kind="stable"), np.zeros(grid.shape)
        sets, starts = np.unique(tasks.device[by_set], return_index=True)
        busy[:, sets] = self._times.of(by_set).sums(starts, grid[:, sets])
        unlike_rows = {tuple(cluster.devices[device].kind for device in row): row for row in grid}
        plan = new_plan(
            graph,
            cluster,
            line.device,
            tasks.order,
            step_time=timed.step_time,
            bound=self._bound_of_replicas(),
            replica_devices=grid.tolist(),
            reduction=tasks.reduction if len(tasks.collectives.op) else None,
            modules=self.lowered.modules,
            peak_memory=peaks.tolist(),
            timeline_peak_memory=self._by_device(grid, line.peak_memory[grid[0]] + workspace).tolist(),
            busy_seconds=self._by_device(grid, busy).tolist(),
            host_seconds=self._by_device(grid, timed.host_seconds).tolist() if has_host else [],
            processes="per_device" if has_host else None,
            optimizer_time=max(
                optimizer_time(graph, cluster, row[tasks.device]) for row in unlike_rows.values()
            ),
            typical_error=expected_error(graph, cluster),
            single_device_time=self._whole.single_device_time(),
            details={"reduction_tail_seconds": timed.step_time - timed.compute_time},
        )
        return replace(plan, graph_fingerprint=self.graph.fingerprint)

    @cached_property
    def _times(self) -> OpTimes:
        """The op times on all devices of the cluster, and not only on those of one replica."""
        return (
            op_times(self.lowered.graph, self.cluster) if self.is_replicated else self.evaluator.tables.times
        )

    @cached_property
    def _host(self) -> Host:
        if not self.is_replicated:
            return self.evaluator.tables.host
        return Host.of(self.lowered.graph, self.cluster.with_processes("per_device"))

    def _bound_of_replicas(self) -> float:
        """No plan with this many replicas and micro-batches is faster, on whichever devices."""
        share = replace(self.lowered.graph.whole, pinned={}, barred={})
        alone = Simulator(
            share, self.cluster.with_processes("per_device"), self.choices.microbatches
        ).lower_bound()
        work = self.choices.replicas * self._times.seconds.min(axis=1).sum() / self.cluster.num_devices
        return max(alone, float(work))

    def _by_device(self, grid: Ints, values: ArrayLike) -> Floats:
        spread = np.zeros(self.cluster.num_devices)
        spread[grid] = values
        return spread


def check_replicable(evaluator: Evaluator) -> None:
    """The tasks of all replicas are timed by the stream model's rule, which would ignore any other."""
    changed = set(evaluator.replaced)
    if evaluator.rule == "stream":  # it says that these change no figure
        changed -= {"step_times", "fits", "peak_memory"}
    if changed or evaluator.rule != "stream":
        fault = f"overrides its {' and '.join(sorted(changed))}"
        what = f"{type(evaluator.model).__name__} {fault}" if changed else f"this one is {evaluator.label!r}"
        raise LaplacerError(
            f"replicas are simulated under the stream model only, and {what}. "
            "Use cost_model=stream, or a plan without replicas."
        )
