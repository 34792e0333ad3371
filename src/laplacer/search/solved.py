"""A folder of earlier results, and the one whose graph is nearest to a new one."""

import warnings
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Graph, Plan, load_plan
from laplacer.problem.arrays import Ints
from laplacer.problem.files import located
from laplacer.problem.graph_file import read_graph
from laplacer.search.sketch import Sketch, sketch
from laplacer.search.tracker import Search
from laplacer.similarity import placement_kernel

PLAN_FILE, GRAPH_FILE = "plan.json", "graph.json.gz"
_READING_SHARE = 0.5  # of a budget's seconds
_REMEDY = f"Give a folder that `laplacer place` wrote to, or one with {PLAN_FILE} beside {GRAPH_FILE}."


class Solved(NamedTuple):
    path: Path
    graph: Graph
    plan: Plan
    assignment: Ints
    order: Ints  # of all micro-batches
    sketch: Sketch
    similarity: float


def find_plans(folder: object) -> list[Path]:
    """Every plan file at any depth. Other JSON files get a warning, unless they lie beside a plan."""
    if not isinstance(folder, str | PathLike) or folder == "" or not Path(folder).expanduser().is_dir():
        raise LaplacerError(f"warm_start = {folder}: no such folder. {_REMEDY}")
    files = sorted(path for path in Path(folder).expanduser().rglob("*.json*") if path.is_file())
    plans = [path for path in files if path.name == PLAN_FILE]
    if not plans:
        raise LaplacerError(f"warm_start = {folder}: there is no {PLAN_FILE} in or below it. {_REMEDY}")
    homes = {path.parent for path in plans}
    if strays := [str(path) for path in files if path.parent not in homes]:
        more = f" and {len(strays) - 5} more" * (len(strays) > 5)
        _warn(f"skipped {', '.join(strays[:5])}{more}: a result is a {PLAN_FILE} beside a {GRAPH_FILE}.")
    return plans


def nearest_solved(search: Search, ours: Sketch, plans: list[Path]) -> Solved:
    """The very same graph, or else the most similar. Ties go to the closest setting, then the best plan."""
    graph, cluster = search.model.graph, search.model.cluster

    def closeness(solved: Solved) -> tuple[float, ...]:
        plan = solved.plan
        return (
            solved.graph.fingerprint == graph.fingerprint,
            solved.similarity,
            plan.cluster_fingerprint == cluster.fingerprint,
            -abs(plan.num_devices - cluster.num_devices),
            plan.microbatches == graph.microbatches,
            plan.cost_model == search.model.name,
            -plan.step_time,
        )

    nearest = max(_usable(search, ours, plans), key=closeness, default=None)
    if nearest is None:
        raise LaplacerError(
            f"warm_start found no usable result among {len(plans)}, such as {plans[0]}. {_REMEDY}"
        )
    return nearest


def _usable(search: Search, ours: Sketch, plans: list[Path]) -> Iterator[Solved]:
    found = False
    for count, path in enumerate(plans):
        if found and search.seconds > _READING_SHARE * search.max_seconds:
            _warn(f"ran out of time after {count} of {len(plans)} results. Raise the budget, or give fewer.")
            return
        try:
            yield _read(path, ours)
            found = True
        except LaplacerError as error:
            _warn(f"skipped {error}")


def _read(path: Path, ours: Sketch) -> Solved:
    plan = load_plan(path)
    with located(path):
        if plan.replica_devices and len(plan.replica_devices) > 1:
            raise LaplacerError("a plan with replicas cannot be carried over.")
        if not path.with_name(GRAPH_FILE).is_file():
            raise LaplacerError(f"there is no {GRAPH_FILE} beside it. Write one with graph.save.")
        graph = read_graph(path.with_name(GRAPH_FILE))
        assignment, order = plan.resolve(graph)
        theirs = sketch(graph)
        similarity = placement_kernel(n_jobs=1)([ours.nodes], [theirs.nodes])[0, 0]
    return Solved(path, graph, plan, assignment, order, theirs, round(float(similarity), 6))


def _warn(message: str) -> None:
    warnings.warn(f"warm_start {message}", stacklevel=2)
