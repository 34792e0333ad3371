"""Running one cell."""

import os
import platform
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from laplacer.cost import Simulator
from laplacer.cost.model import evaluator_of
from laplacer.errors import NoFitError
from laplacer.experiments.cases import Case
from laplacer.experiments.grid import Cell
from laplacer.experiments.jobs import error_report, on_threads
from laplacer.experiments.origin import source_commit
from laplacer.placers import Budget, SearchPlacer, place
from laplacer.placers.entry import build_cost_model
from laplacer.problem import Cluster, Graph, GraphBuilder, Plan
from laplacer.problem.files import checksum
from laplacer.problem.plan import Progress
from laplacer.search import Search, clock, observing

Outcome = dict[str, Any]  # the measured columns of a `Row`
_WARM_UP_EPISODES = 40  # enough for a gradient step
_warm: set[str] = set()


def measure(cell: Cell, plan_folder: Path | None = None) -> Outcome:
    """Run the cell, and return its measured columns.

    Finding no plan that fits is a result. Any other exception is a failure, and is kept in `error`. With
    `plan_folder`, the plan is saved there, and `plan` is the checksum of its file.
    """
    try:
        return _search(cell, plan_folder) | origin_columns()
    except (Exception, SystemExit) as error:
        return {"fits": False} | error_report(error)


def origin_columns() -> Outcome:
    return {"machine": machine(), "versions": versions(), "commit": source_commit()}


def failure(reason: str) -> Outcome:
    return {"fits": False, "error": reason}


def _search(cell: Cell, plan_folder: Path | None) -> Outcome:
    case, placer = cell.case, deepcopy(cell.placer.value)  # what one run learns must not reach the next
    graph, microbatches = _coarsened(case, cell.groups), case.entry.microbatches
    _warm_up(cell)
    searches: dict[Search, None] = {}
    with on_threads(cell.budget.threads), observing(searches.setdefault):
        began = clock.now()
        try:
            plan = place(
                graph,
                case.cluster,
                placer,
                cell.budget,
                cell.seed,
                cost_model=cell.cost_model.value,
                microbatches=microbatches,
            )
        except NoFitError:
            return {
                "fits": False,
                "groups": graph.num_groups,
                "search_seconds": clock.now() - began,
                "evaluations": sum(search.evaluations for search in searches),
                "episodes": next((search.details.get("episodes") for search in searches), None),
                "converged": next((search.details.get("converged") for search in searches), None),
            }
    if plan.interrupted:
        raise KeyboardInterrupt  # a search that was cut short is no result
    if microbatches > 1:  # one device would not split the batch
        plan = replace(
            plan, single_device_time=evaluator_of(Simulator(graph, case.cluster)).single_device_time()
        )
    outcome = plan_columns(plan, graph)
    if plan_folder:
        plan.save(path := plan_folder / cell.plan_name)
        outcome["plan"] = checksum(path)
    return outcome | {"other_step_times": _rescored(plan, graph, case.cluster, cell.also_score)}


def plan_columns(plan: Plan, graph: Graph) -> Outcome:
    curve = plan.curve or [Progress(plan.search_seconds, plan.evaluations, plan.step_time)]
    return {
        "fits": True,
        "groups": graph.num_groups,
        "step_time": plan.step_time,
        "lower_bound": plan.lower_bound,
        "single_device_time": plan.single_device_time,
        "search_seconds": plan.search_seconds,
        "evaluations": int(plan.evaluations),
        "episodes": plan.details.get("episodes"),
        "converged": plan.details.get("converged"),
        "policy_step_time": plan.details.get("policy_step_time"),
        "curve": [(float(f"{at:.4g}"), int(count), float(f"{time:.8g}")) for at, count, time in curve],
    }


def _rescored(plan: Plan, graph: Graph, cluster: Cluster, names: tuple[str, ...]) -> dict[str, float]:
    assignment, order = plan.resolve(graph)
    models = {name: build_cost_model(name, graph.split_batch(plan.microbatches), cluster) for name in names}
    return {name: float(model.step_times(assignment[None], order)[0]) for name, model in models.items()}


@lru_cache(maxsize=64)
def _coarsened(case: Case, groups: int | None) -> Graph:
    if groups is None:
        return case.graph
    from laplacer.search.coarsen import coarsen

    return coarsen(case.graph, case.cluster, groups=groups)


def _warm_up(cell: Cell) -> None:
    """Run each placer once on a tiny graph, so that no cell is timed while torch imports parts of itself."""
    if not isinstance(cell.placer.value, SearchPlacer) or (recipe := repr(cell.placer.recipe)) in _warm:
        return
    _warm.add(recipe)
    builder = GraphBuilder()
    for op in range(8):
        builder.add_op(f"op{op}", seconds=1e-3 * (1 + op % 3))
        builder.add_tensor(f"op{op}", 1e7, [f"op{reader}" for reader in (op + 2, op + 3) if reader < 8])
    budget = Budget(seconds=5, evaluations=3000, threads=cell.budget.threads)
    with suppress(Exception):  # the cell itself will report it
        placer: Any = deepcopy(cell.placer.value)
        if "episodes" in cell.placer.recipe:
            placer = replace(placer, episodes=_WARM_UP_EPISODES)
        if place(builder.build(), cell.case.cluster, placer, budget).interrupted:
            raise KeyboardInterrupt


@cache
def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, {platform.system()}"


@cache
def versions() -> str:
    libraries = ("laplacer", "numpy", "numba", "torch", "torch-geometric")
    return ", ".join([f"Python {platform.python_version()}", *(f"{one} {version(one)}" for one in libraries)])
