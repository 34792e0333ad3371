"""Saying that no plan fits: because none can, or because none was found."""

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.plans import update_advice
from laplacer.errors import NoFitError
from laplacer.problem.arrays import Floats
from laplacer.problem.units import format_bytes


def _remedy(evaluator: Evaluator) -> str:
    """Only what can apply to this graph."""
    graph = evaluator.graph
    changes = ["Add devices or memory"]
    if graph.batch_size != 1 and graph.state_bytes.sum() < evaluator.cluster.memory.sum():
        changes.append("lower the batch size")
    if graph.info.get("dtype") not in ("float16", "bfloat16"):
        changes.append("use a 16-bit dtype")
    if graph.backward.any() and graph.info.get("optimizer") != "sgd":
        changes.append("use a lighter optimizer")
    return f"{', or '.join(changes)}." + update_advice(graph, evaluator.cluster) * bool(
        evaluator.tables.update.any()
    )


def refuse_if_nothing_fits(evaluator: Evaluator) -> None:
    """Raise at once where counting bytes proves that no plan fits."""
    if not evaluator.capabilities.memory_rule:
        return
    graph, memory = evaluator.graph, evaluator.cluster.memory
    total, per_group = evaluator.least_memory()
    if total > memory.sum():
        raise NoFitError(
            f"no plan can fit: {graph.name} needs at least {format_bytes(total)}, and "
            f"{evaluator.cluster.name} has {format_bytes(memory.sum())} in all. {_remedy(evaluator)}",
            proved=True,
        )
    room = np.where(evaluator.tables.allowed, memory, 0).max(axis=1)[evaluator.tables.rule_of]
    if (per_group > room).any():
        group = int((per_group - room).argmax())
        op = graph.op_names[int(np.argmax(graph.group_of == group))]
        raise NoFitError(
            f"no plan can fit: op {op!r} and its group need {format_bytes(per_group[group])} on one device, "
            f"and the largest that they may use has {format_bytes(room[group])}. {_remedy(evaluator)}",
            proved=True,
        )


def none_found(evaluator: Evaluator, peaks: Floats, placer: str, spent: str) -> NoFitError:
    """`peaks` are those of the plan that came nearest."""
    excess = np.maximum(peaks - evaluator.cluster.memory, 0).sum()
    is_refused = not evaluator.capabilities.memory_rule and not excess
    nearest = (
        "the cost model's `fits` refused all"
        if is_refused
        else f"the nearest was {format_bytes(excess)} over"
    )
    return NoFitError(
        f"{placer} found no plan that fits in {spent}, though one may exist: {nearest}. "
        f"A larger budget for placer=lpca_gat or placer=anneal may find one. Otherwise: {_remedy(evaluator)}"
    )
