"""The figures of a saved plan on a given graph, cluster and cost model, for `laplacer evaluate`."""

import warnings
from dataclasses import replace
from functools import partial

from laplacer.cost.generation import with_generation
from laplacer.cost.step_model import StepModel
from laplacer.cost.strategies.plan import plan_of, step_of
from laplacer.errors import LaplacerError, NoFitError
from laplacer.lowering.workspace import is_modelled
from laplacer.placers.entry import CostModelFactory, build_cost_model, is_stream_model
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.strategy_summary import details_of
from laplacer.problem.units import format_seconds


def rescore(saved: Plan, graph: Graph, cluster: Cluster, cost_model: str | CostModelFactory) -> Plan:
    if saved.strategy:
        if not is_stream_model(cost_model):
            raise LaplacerError("cost_model has no use with a strategy. Leave it out.")
        plan = plan_of(step_of(saved, graph, cluster), notes=details_of(saved).notes)
        return _with_history(plan, saved, cluster)
    step, assignment, order = StepModel.of_plan(saved, graph, cluster, partial(build_cost_model, cost_model))
    try:
        plan = step.plan(assignment, order, saved.reduction)
    except NoFitError as error:
        if step.is_replicated:
            raise
        seconds = format_seconds(step.model.step_times(assignment[None], order)[0])
        raise NoFitError(f"{error} Memory aside, a step would take {seconds} (simulated).") from None
    return _with_history(with_generation(plan, graph, cluster), saved, cluster)


def fitted_by_earlier_count(saved: Plan, graph: Graph, cluster: Cluster) -> bool:
    """Plans without reserves are of version 0.1, which counted neither those nor workspaces."""
    is_same_job = saved.graph_info.get("optimizer") == graph.info.get("optimizer")
    if saved.device_reserve or saved.num_devices != cluster.num_devices or not is_same_job:
        return False
    return is_modelled(graph, cluster) and bool((saved.peak_memory <= cluster.memory + cluster.reserve).all())


def despite_memory(
    saved: Plan, graph: Graph, cluster: Cluster, cost_model: str | CostModelFactory, error: NoFitError
) -> Plan:
    """The figures of a plan that no longer fits, to be shown but not saved."""
    plan = rescore(saved, graph, cluster.with_memory("1000 TB"), cost_model)
    warnings.warn(f"laplacer now counts more memory than when this plan was made, and {error}", stacklevel=2)
    return replace(
        plan,
        device_memory=cluster.memory.tolist(),
        device_reserve=cluster.reserve.tolist(),
        timeline_peak_memory=[],
    )


def _with_history(plan: Plan, saved: Plan, cluster: Cluster) -> Plan:
    kept = ("placer", "seed", "search_seconds", "evaluations", "interrupted", "versions")
    modules = saved.modules and replace(saved.modules, hosts=cluster.host_of.tolist())
    return replace(plan, modules=modules, **{name: getattr(saved, name) for name in kept})
