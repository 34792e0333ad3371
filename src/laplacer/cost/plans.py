"""From a scored placement to a `Plan`, or to the reason why it is none."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.gpu.coefficients import typical_error
from laplacer.cost.gpu.optimizers import optimizer_seconds
from laplacer.cost.tables import Index
from laplacer.errors import NoFitError
from laplacer.lowering.workspace import is_modelled
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Bools, Floats, ints
from laplacer.problem.hardware import BEFORE_AMPERE
from laplacer.problem.op_sizes import NO_SIZES
from laplacer.problem.plan_cluster import reserve_remedy
from laplacer.problem.units import format_bytes
from laplacer.sources.options import OPTIMIZER_COPIES, UPDATE_COPIES


def scored_plan(
    evaluator: Evaluator,
    assignment: Index,
    order: Index,
    more_fields: Callable[[Index, Index], dict[str, Any]],
) -> Plan:
    """Raises `NoFitError` if it does not fit."""
    graph, tables, device_of = evaluator.graph, evaluator.tables, assignment[evaluator.graph.group_of]
    peaks = evaluator.peaks_of(assignment, order)
    check_rules(graph, tables.obeyed(assignment)[graph.group_of], device_of)
    (step_time,), (overflow,) = evaluator.score(assignment[None], order[None])
    if overflow > 0:
        raise overflow_error(graph, evaluator.cluster, peaks)
    if step_time == np.inf:
        raise NoFitError(f"the plan takes an infinite time, by {evaluator.label}. Choose other devices.")
    alone = evaluator.single_device_time()
    fields: dict[str, Any] = {
        "step_time": float(step_time),
        "bound": evaluator.lower_bound(),
        "peak_memory": peaks.tolist(),
        "busy_seconds": np.bincount(device_of, tables.times.on(device_of), len(peaks)).tolist(),
        "single_device_time": alone if alone < np.inf else None,
        "cost_model": evaluator.label,
        "optimizer_time": optimizer_time(graph, evaluator.cluster, device_of),
        "typical_error": expected_error(graph, evaluator.cluster) if evaluator.label == "stream" else None,
    }
    fields |= more_fields(assignment, order)
    if not evaluator.capabilities.time_rule and max(fields["busy_seconds"]) > step_time * (1 + 1e-9):
        fields["busy_seconds"] = []  # the model does not go by these op times
    return new_plan(graph, evaluator.cluster, device_of, order, **fields)


def new_plan(
    graph: Graph,
    cluster: Cluster,
    device_of: np.ndarray,
    order: np.ndarray,
    *,
    step_time: float,
    bound: float,
    microbatches: int | None = None,
    **figures: Any,
) -> Plan:
    """A plan with the facts of its graph and cluster filled in. `device_of` has each op's device."""
    return Plan(
        op_names=tuple(graph.op_names[op] for op in order.tolist()),
        devices=ints(device_of[order]),
        microbatch=ints(order // graph.whole.num_ops),
        microbatches=microbatches or graph.microbatches,
        step_time=step_time,
        lower_bound=sound_bound(bound, step_time),
        device_memory=cluster.memory.tolist(),
        device_reserve=cluster.reserve.tolist(),
        device_kinds=[device.kind for device in cluster.devices],
        graph_name=graph.name,
        graph_fingerprint=graph.fingerprint,
        graph_info=graph.info,
        cluster_name=cluster.name,
        cluster_fingerprint=cluster.fingerprint,
        **figures,
    )


def optimizer_time(graph: Graph, cluster: Cluster, device_of: np.ndarray) -> float:
    """Devices update their own weights side by side."""
    optimizer = str(graph.info.get("optimizer"))
    if optimizer not in OPTIMIZER_COPIES or not is_modelled(graph.whole, cluster):
        return 0.0
    nbytes, tensors = (
        np.bincount(device_of, each) for each in (graph.gradient_bytes, graph.gradient_bytes > 0)
    )
    shares = {(cluster.devices[d], nbytes[d], int(tensors[d])) for d in np.flatnonzero(tensors).tolist()}
    return max((optimizer_seconds(device, optimizer, *share) for device, *share in shares), default=0.0)


def expected_error(graph: Graph, cluster: Cluster) -> float | None:
    """The measured errors are those of traced graphs whose op times are estimated from their sizes."""
    errors = [typical_error(device) for device in set(cluster.devices)]
    has_work = (graph.flops > 0) | (graph.bytes_moved > 0)
    is_estimated = np.isnan(graph.seconds) & (graph.sizes_of != NO_SIZES)
    if None in errors or graph.kind_seconds or not (has_work.any() and is_estimated[has_work].all()):
        return None
    return max(error or 0.0 for error in errors) if _is_like_measured_steps(graph, cluster) else None


def _is_like_measured_steps(graph: Graph, cluster: Cluster) -> bool:
    """Those ran in PyTorch, none in float64, and none in bfloat16 on a GPU without units for it."""
    dtype = graph.info.get("autocast") or graph.info.get("dtype")
    sheets = (device.datasheet for device in set(cluster.devices))
    if dtype == "bfloat16" and any(sheet and sheet.architecture in BEFORE_AMPERE for sheet in sheets):
        return False
    return graph.info.get("source") != "onnx" and graph.info.get("dtype") != "float64"


def beats_bound(step_time: float, bound: float) -> bool:
    """Whether the time is below the bound by more than rounding, which shows that the bound is wrong."""
    return bound > step_time * (1 + 1e-9)


def sound_bound(bound: float, step_time: float) -> float:
    """The bound that a plan of this step time may carry."""
    if not beats_bound(step_time, bound):
        return min(bound, step_time)
    warnings.warn(
        f"the cost model's lower_bound() is {bound:g} s, but a plan takes {step_time:g} s, so the plan "
        "gets no bound. Return a time that no plan can beat.",
        stacklevel=1,
    )
    return 0.0


def check_rules(graph: Graph, allowed: Bools, device_of: np.ndarray) -> None:
    """Refuse a plan that breaks a pin or a bar. Both arrays have an entry for each op."""
    if not allowed.all():
        op = allowed.argmin()
        raise NoFitError(
            f"op {graph.op_names[op]!r} may not run on device {device_of[op]}. Move it or lift the rule."
        )


def update_advice(graph: Graph, cluster: Cluster) -> str:
    """For a refusal: the memory that only the optimizer's update needs, if any does."""
    optimizer = str(graph.info.get("optimizer"))
    if optimizer not in UPDATE_COPIES or not is_modelled(graph.whole, cluster):
        return ""
    needed = format_bytes(UPDATE_COPIES[optimizer] * graph.gradient_bytes.sum())
    remedy = f", which optimizer=fused_{optimizer} avoids" * (f"fused_{optimizer}" in OPTIMIZER_COPIES)
    return f" The update of {optimizer} copies the trained weights ({needed} in all){remedy}."


def overflow_error(graph: Graph, cluster: Cluster, peaks: Floats) -> NoFitError:
    device = int((peaks - cluster.memory).argmax())
    if peaks[device] <= cluster.memory[device]:
        return NoFitError("the plan does not fit, by its cost model's `fits`. Choose other devices.")
    need, have = format_bytes(peaks[device]), format_bytes(cluster.memory[device])
    remedy = reserve_remedy(cluster, peaks) or "Move ops off it."
    return NoFitError(
        f"the plan does not fit: device {device} needs {need} and has {have}. {remedy}"
        + update_advice(graph, cluster)
    )
