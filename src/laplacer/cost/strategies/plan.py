"""From a simulated step to a `Plan`, and back."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from laplacer.cost.gpu.estimate import math_dtypes
from laplacer.cost.gpu.kernels import Target
from laplacer.cost.plans import new_plan
from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.rank_times import RankTimes
from laplacer.cost.strategies.step import StrategyStep
from laplacer.errors import LaplacerError, NoFitError
from laplacer.lowering.lower import check_devices_exist
from laplacer.lowering.strategies.parallelism import Parallelism, Stages
from laplacer.lowering.strategies.rules import check_strategy, refusal
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.problem.strategy import given_fields
from laplacer.problem.strategy_results import Alternative, Generation, MemoryParts, StrategyLayout
from laplacer.problem.units import format_bytes, format_seconds

_PARTS = [part.name for part in fields(MemoryParts)]


def plan_of(step: StrategyStep, others: Sequence[StrategyStep] = (), notes: Sequence[str] = ()) -> Plan:
    """Raises `NoFitError` if it does not fit."""
    job, way, passes = step.times.job, step.way, step.times.passes(step.stages)
    if shortage := shortage_of(job, way, step.memory.parts):
        raise NoFitError(f"the plan does not fit: {shortage}.")

    def by_device(by_rank: Floats) -> list[float]:
        values = np.zeros(job.cluster.num_devices)
        values[way.devices] = by_rank[:, None, None]
        return list(values.tolist())

    hosts, rates = job.cluster.host_of[way.devices], _peak_steps_per_second(job)
    details: dict[str, Any] = {
        "hosts": len(np.unique(hosts)),
        "devices_by_host": _devices_by_host(job.cluster, way.devices),
        "samples": job.batch,
        "share_of_peak": 1 / (rates[way.devices].sum() * (step.step_time + step.optimizer_time) or math.inf),
        "breakdown": {name: seconds for name, seconds in step.breakdown.items() if seconds > 1e-12},
        "host_bytes": float(np.bincount(job.cluster.host_of, by_device(step.memory.on_host)).max()),
        "notes": list(notes),
    }
    device_of = way.devices[step.stages.of_layer % way.pipeline, 0, 0][job.anatomy.layers.of_op]
    return new_plan(
        job.graph,
        job.cluster,
        device_of,
        job.graph.order,
        step_time=step.step_time,
        bound=min(1 / (rates.sum() or math.inf), step.step_time),
        microbatches=way.schedule.microbatches,
        strategy=step.strategy,
        layout=_layout(step),
        alternatives=[_alternative(other, step) for other in others],
        memory_parts=[
            MemoryParts(**dict(zip(_PARTS, own, strict=True))) for own in step.memory.parts.tolist()
        ],
        generation=_generation(step),
        peak_memory=by_device(step.memory.peaks),
        busy_seconds=by_device(step.by_rank(passes.computing)),
        host_seconds=by_device(step.by_rank(passes.issuing)),
        processes="per_device",
        optimizer_time=step.optimizer_time,
        details=details,
    )


def shortage_of(job: Job, way: Parallelism, parts: Floats) -> str:
    """Words for the rank that lacks the most memory, or none if all fit. `parts` are `Memory.parts`."""
    limits = job.memory_limits(way.devices)
    if parts[rank := int((parts.sum(axis=1) - limits).argmax())].sum() <= limits[rank]:
        return ""
    own = way.devices[rank].ravel()
    listed = ", ".join(f"{name} {format_bytes(n)}" for name, n in zip(_PARTS, parts[rank], strict=True) if n)
    return (
        f"device {own[job.cluster.memory[own].argmin()]} needs {format_bytes(parts[rank].sum())} ({listed}) "
        f"and has {format_bytes(limits[rank])}"
    )


def _peak_steps_per_second(job: Job) -> Floats:
    """The steps that each device would take in a second at its peak FLOP/s. Zero if that is not known."""
    graph, rates = job.graph, []
    for device in (job.cluster.devices[each] for each in job.one_of_each_kind):
        if (sheet := device.datasheet) is None or not graph.flops.any():
            return np.zeros(job.cluster.num_devices)
        dtypes, dtype_of = math_dtypes(graph, Target.of(sheet, graph.info.get("tf32")))
        peaks = floats([sheet.peak_flops[dtype] for dtype in dtypes])[dtype_of]
        # Usual figures for the share of peak count all FLOPs against the rate of the large products.
        rates.append(device.speed * peaks[graph.flops > 0].max() / graph.flops.sum())
    return floats(rates)[job.kind_of]


def _devices_by_host(cluster: Cluster, devices: Ints) -> list[list[list[int]]]:
    """For each host in use, its used devices, as the cluster numbers them and as the host does."""
    is_used, found = np.isin(np.arange(cluster.num_devices), devices), []
    for host in dict.fromkeys(cluster.host_of[is_used].tolist()):
        own = np.flatnonzero(cluster.host_of == host)
        found.append([own[is_used[own]].tolist(), np.flatnonzero(is_used[own]).tolist()])
    return found


def _layout(step: StrategyStep) -> StrategyLayout:
    anatomy, way = step.times.job.anatomy, step.way
    split = anatomy.split if way.tensor > 1 else None
    names = {key: getattr(split, key) for key in ("column", "row", "embedding", "head")} if split else {}
    obstacle = refusal(anatomy, way, step.stages.recompute)
    return StrategyLayout(
        devices=way.devices.tolist(), blocks=anatomy.layers.blocks, **names, refusal=obstacle
    )


def _alternative(loser: StrategyStep, winner: StrategyStep) -> Alternative:
    more = {name: seconds - winner.breakdown.get(name, 0.0) for name, seconds in loser.breakdown.items()}
    cause, devices = max(more, key=more.__getitem__), loser.way.devices.size
    if loser.seconds <= winner.seconds * (1 + 1e-9):
        reason = "as fast, but no simpler"
    elif cause == "computing" and devices < winner.way.devices.size:
        reason = f"it uses only {devices} device{'s' * (devices > 1)}"
    else:
        reason = f"{format_seconds(more[cause])} more for {cause}"
    return Alternative(
        strategy=loser.strategy,
        step_time=loser.step_time,
        optimizer_time=loser.optimizer_time,
        peak_memory=float(loser.memory.peaks.max()),
        reason=reason,
    )


def _generation(step: StrategyStep) -> Generation | None:
    job, way, parts = step.times.job, step.way, step.memory.in_step
    if not step.token_time:
        return None
    growing = parts[:, _PARTS.index("activations") :].sum(axis=1)
    room = (job.memory_limits(way.devices) - parts.sum(axis=1) + growing) / growing.clip(1)
    return Generation(
        first_token_time=step.step_time,
        tokens_per_second=job.batch / step.token_time,
        largest_batch=math.floor(room.min() * way.microbatch_size) * job.batch // way.microbatch_size,
    )


def step_of(plan: Plan, graph: Graph, cluster: Cluster) -> StrategyStep:
    """The strategy of a stored plan, on this graph and cluster."""
    assert plan.strategy and plan.layout
    if plan.graph_fingerprint not in ("", graph.fingerprint):
        raise LaplacerError(
            f"the plan is for another graph ({plan.graph_name or 'unnamed'}) than {graph.name}. "
            "Place this graph with the plan's strategy, or give the graph that the plan was made for."
        )
    job, given = Job(graph.whole, cluster), given_fields(plan.strategy)
    devices: Ints = ints(plan.layout.devices)
    check_devices_exist(int(devices.max()), cluster)
    check_strategy(job.graph, job.anatomy, cluster, plan.strategy)
    way = Parallelism.of(plan.strategy, devices, job.batch, job.is_training)
    return StrategyStep(RankTimes(job, way), Stages(given["stage_blocks"], given["recompute"]))
