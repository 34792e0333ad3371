"""The step of a plan with a strategy. Its spans are layers, or in a pipeline stages."""

from dataclasses import dataclass

import numpy as np

from laplacer.cost.strategies import tasks
from laplacer.cost.strategies.memory import kept_by_layer, stage_activations
from laplacer.cost.strategies.plan import step_of
from laplacer.cost.strategies.step import StrategyStep
from laplacer.lowering.strategies import schedules
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Bools, Floats, floats, ints
from laplacer.report.step import (
    ALL_REDUCE,
    BACKWARD,
    FORWARD,
    MOST_DRAWN,
    SHARDING,
    TRANSFER,
    Step,
    Track,
    device_label,
)

_DRAWN_AS = ints([FORWARD, BACKWARD, BACKWARD, TRANSFER, SHARDING, SHARDING, ALL_REDUCE])  # by kind of task


@dataclass(frozen=True, eq=False)
class LayeredStep(Step):
    levels: dict[int, tuple[Floats, Floats]]

    def memory(self, device: int) -> tuple[Floats, Floats]:
        return self.levels[device]


def replay_strategy(plan: Plan, graph: Graph, cluster: Cluster) -> LayeredStep:
    step = step_of(plan, graph, cluster)
    (labels, start, finish), names, firsts = (
        step.timeline(),
        _unit_names(step),
        step.way.devices[:, 0, 0].tolist(),
    )
    is_drawn = (finish > start) & (start <= np.sort(start)[:MOST_DRAWN][-1])

    def in_order(chosen: Bools) -> np.ndarray:
        rows = np.flatnonzero(chosen)
        return rows[np.argsort(start[rows], kind="stable")]

    def track(label: str, chosen: Bools) -> Track:
        rows = in_order(chosen & is_drawn)
        spans = start[rows], finish[rows], _DRAWN_AS[labels.kind[rows]]
        op = labels.microbatch[rows] * len(names) + labels.unit[rows]
        return Track(label, *spans, op, labels.nbytes[rows], np.zeros(len(rows), bool))

    devices, levels, links, reductions = {}, {}, [], []
    for rank, device in enumerate(firsts):
        kind = np.where(labels.rank == rank, labels.kind, -1)
        devices[device] = track(device_label(cluster, device), is_pass := (kind >= 0) & (kind < tasks.SEND))
        rows = in_order(is_pass)
        levels[device] = start[rows], _levels(step, rank, labels.kind[rows], labels.unit[rows])
        links.append(track(f"sends of {device}", kind == tasks.SEND))
        reductions.append(track(f"shards of {device}", np.isin(kind, (tasks.GATHER, tasks.SCATTER))))
        reductions.append(track(f"all-reduce of {device}", kind == tasks.ALL_REDUCE))
    caveats = ["One device of each pipeline rank stands for all. Its passes include tensor parallelism."]
    if len(start) > MOST_DRAWN:
        caveats.append(f"The first {MOST_DRAWN:,} of {len(start):,} tasks are drawn.")
    return LayeredStep(
        plan=plan,
        cluster=cluster,
        graph_name=graph.name,
        seconds=step.step_time,
        names=names,
        modules=[""] * len(names),
        devices=devices,
        links=[each for each in links if len(each.op)],
        reductions=[each for each in reductions if len(each.op)],
        caveats=caveats,
        levels=levels,
    )


def _unit_names(step: StrategyStep) -> list[str]:
    if step.way.pipeline > 1:
        return [f"stage {stage}" for stage in range(step.way.schedule.stages)]
    return ["before the blocks", *step.times.job.anatomy.layers.blocks, "after the blocks"]


def _levels(step: StrategyStep, rank: int, kind: np.ndarray, unit: np.ndarray) -> Floats:
    """The most that a rank holds during each of its passes."""
    costs, schedule = step.times.costs, step.way.schedule
    kept, peaks = kept_by_layer(costs, step.stages), costs.activations.peak
    if step.way.pipeline > 1:
        kept, peaks = stage_activations(costs, step.stages, schedule.is_training)
    frees = (kind == kind.max()) & schedule.is_training
    held = np.cumsum(kept[unit] * ((kind == schedules.FORWARD).astype(int) - frees))
    activations = held - kept[unit] * ~frees + peaks[unit]
    return floats(step.memory.in_step[rank].sum() - activations.max() + activations)
