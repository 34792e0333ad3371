"""An earlier plan, fitted to a new graph and cluster and scored as a search's first candidates."""

from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, index
from laplacer.problem import Graph
from laplacer.problem.arrays import Ints, floats, ints, positions
from laplacer.problem.ordering import topological_order
from laplacer.search.annealing import anneal
from laplacer.search.pipeline import score_partition
from laplacer.search.scheduling.dispatch import dispatch_order
from laplacer.search.scheduling.ranks import mean_op_seconds
from laplacer.search.tracker import Search
from laplacer.search.warm.alignment import Lineup, at_equal_work, counterparts, same_wiring
from laplacer.search.warm.refitting import refit
from laplacer.search.warm.sketch import sketch
from laplacer.search.warm.solved import Solved, nearest_solved

_REFIT_SHARE, _REPAIR_SHARE = 0.15, 0.12  # of what is left of the budget


def score_warm_start(search: Search, plans: list[Path]) -> None:
    """The old devices in the old order come first, so that one evaluation restores an unchanged problem."""
    evaluator, graph = search.evaluator, search.evaluator.graph.whole
    new = Lineup(graph, sketch(graph))
    solved = nearest_solved(search, new.sketch, plans)
    source, old_count = solved.source, solved.plan.num_devices
    old = Lineup(source.graph, source.sketch)
    twin, is_edited = counterparts(new, old), not same_wiring(graph, old.graph)
    devices = np.empty(graph.num_groups, np.int32)
    devices[graph.group_of] = solved.assignment[old.graph.group_of[twin]]
    priority = _old_positions(evaluator.graph, solved, twin) if evaluator.uses_order else None
    _score(search, _kept(devices, old_count, evaluator), priority)
    if is_edited:
        _score(search, _kept(solved.assignment[at_equal_work(new, old)], old_count, evaluator), priority)
    if is_edited and priority is not None:
        with search.share(_REFIT_SHARE):
            refit(search, new, floats(priority))
    # The placer's annealing pays off only as the budget ends, and any plan that fits displaces a misfit.
    if is_edited or not search.fits:
        with search.share(_REPAIR_SHARE):
            anneal(search)
    _score(search, _cut_again(devices, evaluator), priority)
    search.details["warm_start"] = {
        "source": str(source.path),
        "graph": source.graph.name,
        "similarity": source.similarity,
        "step_time": search.incumbent.step_time if search.fits else None,
        "seconds": search.seconds,
    }


def _score(search: Search, devices: Ints, priority: Ints | None) -> None:
    """In the old order, in that order with its idle time filled, and in fresh ones."""
    evaluator, assignment = search.evaluator, _within_rules(devices, search.evaluator)
    if priority is not None and not (search.exhausted or search.solved):
        search.score(assignment, _closest_order(evaluator.graph, priority))
    if priority is not None and not (search.exhausted or search.solved):
        search.score(
            assignment, dispatch_order(evaluator, assignment, floats(priority), evaluator.graph.microbatches)
        )
    if not (search.exhausted or search.solved):
        score_partition(search, assignment)


def _old_positions(graph: Graph, solved: Solved, twin: Ints) -> Ints | None:
    """Where each op's counterpart ran. None if the old plan lacks some of the micro-batches."""
    if graph.microbatches > solved.plan.microbatches:
        return None
    by_microbatch = positions(solved.order).reshape(solved.plan.microbatches, -1)
    return ints(by_microbatch[: graph.microbatches, twin].ravel())


def _closest_order(graph: Graph, priority: Ints) -> Index:
    """Always the ready op of lowest priority."""
    wanted = ints(np.argsort(priority, kind="stable"))
    rank, (producers, readers) = positions(wanted), graph.edges
    return index(wanted[topological_order(graph.op_names, rank[producers], rank[readers])])


def _kept(devices: Ints, old_count: int, evaluator: Evaluator) -> Ints:
    """The same devices. If there are too few now, those that start one after the other are joined."""
    count = evaluator.cluster.num_devices
    if old_count <= count:
        return devices
    stage = _stages(devices)
    return ints(stage * count // max(stage.max() + 1, count))


def _cut_again(devices: Ints, evaluator: Evaluator) -> Ints:
    """The old devices' groups laid end to end, and cut into a share for each device by its speed."""
    lined_up = np.argsort(_stages(devices), kind="stable")
    work = evaluator.graph.per_group(mean_op_seconds(evaluator))[lined_up] + 1e-12
    speed = 1 / (evaluator.total_seconds + 1e-12)
    borders = speed.cumsum()[:-1] / speed.sum() * work.sum()
    return ints(np.searchsorted(borders, work.cumsum() - work / 2)[positions(ints(lined_up))])


def _stages(devices: Ints) -> Ints:
    """The devices in use, numbered by the mean position of their groups."""
    used = np.unique(devices, return_inverse=True)[1]
    centres = np.bincount(used, np.arange(len(used))) / np.bincount(used)
    return ints(positions(ints(np.argsort(centres, kind="stable")))[used])


def _within_rules(devices: Ints, evaluator: Evaluator) -> Index:
    """Swap whole devices to break the fewest pins and bars, then move what still breaks one."""
    tables, count = evaluator.tables, evaluator.cluster.num_devices
    if tables.obeyed(devices).all():
        return index(devices)
    pairs, pair_of, groups = np.unique(
        tables.rule_of.astype(np.int64) * count + devices, return_inverse=True, return_counts=True
    )
    allowed, home = tables.allowed[pairs // count], pairs % count
    broken = 1 / (count + 1) * (1 - np.eye(count))  # among equals, stay
    np.add.at(broken, home, ~allowed * groups[:, None])
    home = linear_sum_assignment(broken)[1][home]
    return index(np.where(allowed, abs(np.arange(count) - home[:, None]), count).argmin(axis=1)[pair_of])
