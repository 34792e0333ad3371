"""A folder of earlier results, and the one whose graph is nearest to a new one."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeVar

from laplacer.errors import LaplacerError, escape_controls
from laplacer.problem import Graph, Plan, load_plan
from laplacer.problem.arrays import Ints
from laplacer.problem.files import as_path, located
from laplacer.problem.graph import read_graph
from laplacer.search.tracker import Search
from laplacer.search.warm.sketch import Sketch, sketch
from laplacer.similarity import placement_kernel

T = TypeVar("T")
U = TypeVar("U")
PLAN_FILE, GRAPH_FILE = "plan.json", "graph.json.gz"
_READING_SHARE = 0.5  # of a budget's seconds
_REMEDY = f"Give a folder that `laplacer place` wrote to, or one with {PLAN_FILE} beside {GRAPH_FILE}."


class Compared(NamedTuple):
    path: Path  # of its plan
    graph: Graph
    sketch: Sketch
    similarity: float


class Solved(NamedTuple):
    source: Compared
    plan: Plan
    assignment: Ints
    order: Ints  # of all micro-batches


def find_plans(folder: object) -> list[Path]:
    """Every plan file at any depth. Other JSON files get a warning, unless they lie beside a plan."""
    if not isinstance(folder, str | PathLike) or folder == "" or not as_path(folder).is_dir():
        raise LaplacerError(f"warm_start = {folder}: no such folder. {_REMEDY}")
    files = sorted(path for path in as_path(folder).rglob("*.json*") if path.is_file())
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
    evaluator = search.evaluator

    def nearness(one: Compared) -> tuple[bool, float]:
        return one.graph.fingerprint == evaluator.graph.fingerprint, one.similarity

    def setting(solved: Solved) -> tuple[float, ...]:
        plan = solved.plan
        return (
            plan.cluster_fingerprint == evaluator.cluster.fingerprint,
            -abs(plan.num_devices - evaluator.cluster.num_devices),
            plan.microbatches == evaluator.graph.microbatches,
            plan.cost_model == evaluator.label,
            -plan.step_time,
        )

    compared = sorted(_each(search, partial(_compare, ours), plans), key=nearness, reverse=True)
    # A plan is slower to read than its graph, so only the nearest graphs' plans are read.
    for _, equals in groupby(compared, nearness):
        if solved := _each(search, _with_plan, list(equals)):
            return max(solved, key=setting)
    raise LaplacerError(
        f"warm_start found no usable result among {len(plans)}, such as {plans[0]}. {_REMEDY}"
    )


def _each(search: Search, read: Callable[[T], U], results: list[T]) -> list[U]:
    """All that can be read. Once one has been, the budget's seconds may cut the rest short."""
    found: list[U] = []
    for count, result in enumerate(results):
        if found and search.seconds > _READING_SHARE * search.max_seconds:
            _warn(
                f"ran out of time after {count} of {len(results)} results. Raise the budget, or give fewer."
            )
            break
        try:
            found.append(read(result))
        except LaplacerError as error:
            _warn(f"skipped {error}")
    return found


def _compare(ours: Sketch, path: Path) -> Compared:
    if not path.with_name(GRAPH_FILE).is_file():
        raise LaplacerError(f"{path}: there is no {GRAPH_FILE} beside it. Write one with graph.save.")
    graph = read_graph(path.with_name(GRAPH_FILE))
    with located(path):
        theirs = sketch(graph)
        similarity = placement_kernel(n_jobs=1)([ours.nodes], [theirs.nodes])[0, 0]
    return Compared(path, graph, theirs, round(float(similarity), 6))


def _with_plan(source: Compared) -> Solved:
    plan = load_plan(source.path)
    with located(source.path):
        if plan.replica_devices and len(plan.replica_devices) > 1:
            raise LaplacerError("a plan with replicas cannot be carried over.")
        return Solved(source, plan, *plan.resolve(source.graph))


def _warn(message: str) -> None:
    warnings.warn(f"warm_start {escape_controls(message)}", stacklevel=2)
