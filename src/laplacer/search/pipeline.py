"""Orders in which an assignment, contiguous or not, can run its micro-batches."""

from collections.abc import Iterator

import numpy as np

from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import kernel
from laplacer.problem.arrays import Bools, Floats, positions
from laplacer.search.dispatch import assigned_seconds, critical_first_order, dispatch_order, remaining_paths
from laplacer.search.tracker import Search

_USUAL_ORDERS = 12  # about how many `score_schedules` tries
_SECONDS_PER_OP = 3e-7  # roughly, to make and score one of them


def is_pipelined(model: CostModel) -> bool:
    return model._uses_order and model.graph.microbatches > 1


def schedules_share(search: Search) -> float:
    """The share of a budget to keep for one call of `score_schedules`."""
    seconds = _USUAL_ORDERS * (_SECONDS_PER_OP * search.model.graph.num_ops + 5e-4)
    return min(0.25, max(_USUAL_ORDERS / search.max_evaluations, seconds / search.max_seconds, 0.01))


def score_schedules(search: Search, assignment: Index, order: Index | None = None) -> None:
    """Score the assignment in `order` (GPipe's by default) and, with micro-batches, in other schedules."""
    search.score(assignment, order)
    score_other_schedules(search, assignment, order)


def score_partition(search: Search, assignment: Index) -> None:
    """A method that only assigns devices is also given the order that a dynamic scheduler would run."""
    score_schedules(search, assignment)
    if search.model._uses_order and not (is_pipelined(search.model) or search.exhausted or search.solved):
        search.score(assignment, critical_first_order(search.model, assignment))


def score_other_schedules(search: Search, assignment: Index, order: Index | None = None) -> None:
    """1F1B, greedy dispatch and, where memory is short, ever fewer micro-batches in flight."""
    model, assignment = search.model, index(assignment)
    if not is_pipelined(model) or search.exhausted or search.solved:
        return
    count, one_pass = model.graph.microbatches, _one_pass(model, order)
    priorities = _priorities(model, assignment, one_pass)
    depth = _crossings(model, assignment, one_pass, np.ones(model.graph.num_ops, bool))

    def fits(candidate: Index) -> bool:
        return bool(search.score(assignment, candidate)[1][0] == 0)

    def unlimited() -> Iterator[Index]:
        yield one_f_one_b(model, assignment, one_pass)
        yield from (dispatch_order(model, assignment, priority, count) for priority in priorities)
        yield _staggered(model, one_pass, depth)

    all_fit = True
    for candidate in unlimited():
        all_fit &= fits(candidate)
        if search.exhausted:
            return
    if all_fit or not fits(_staggered(model, one_pass, 0 * depth)):
        return
    enough, too_many = 1, count
    while too_many - enough > 1 and not search.exhausted:
        middle = (enough + too_many) // 2
        lag = np.floor(depth * (middle - 1) / max(depth.max(), 1))
        if fits(dispatch_order(model, assignment, priorities[0], middle)) | fits(
            _staggered(model, one_pass, lag)
        ):
            enough = middle
        else:
            too_many = middle


def one_f_one_b(model: CostModel, assignment: Index, order: Index | None = None) -> Index:
    """PipeDream-Flush: of S stages, stage s runs S - s forward passes, then a backward and a forward in turn.

    An op lags one round for each change of device on the forward path that leads to it.
    """
    one_pass = _one_pass(model, order)
    return _staggered(model, one_pass, _crossings(model, index(assignment), one_pass, ~model.graph.backward))


def _one_pass(model: CostModel, order: Index | None) -> Index:
    """The first micro-batch's ops, as `order` has them."""
    ops = index(model.order if order is None else order)
    return ops[ops < model.graph.whole.num_ops]


def _staggered(model: CostModel, one_pass: Index, lag: Floats) -> Index:
    """Round r runs each op for micro-batch r - lag. Topological, as long as no edge lowers the lag."""
    microbatch = np.arange(model.graph.microbatches)[:, None]
    rounds, ops = microbatch + lag[one_pass], one_pass + microbatch * len(one_pass)
    return index(ops.T.ravel()[np.argsort(rounds.T.ravel(), kind="stable")])


def _crossings(model: CostModel, assignment: Index, one_pass: Index, counted: Bools) -> Floats:
    depth = np.zeros(len(one_pass))
    _count_crossings(model.tables, assignment, one_pass, counted.copy(), depth)
    return depth


@kernel
def _count_crossings(tables: Tables, assignment: Index, order: Index, counted: Bools, depth: Floats) -> None:
    """The most changes of device, after `counted` ops, on any path to each op."""
    for op in order:
        for read in range(tables.input_start[op], tables.input_start[op + 1]):
            producer = tables.producer[tables.inputs[read]]
            crosses = assignment[tables.group_of[producer]] != assignment[tables.group_of[op]]
            depth[op] = max(depth[op], depth[producer] + (crosses and counted[producer]))


def _priorities(model: CostModel, assignment: Index, one_pass: Index) -> list[Floats]:
    """Oldest micro-batch first; then longest remaining path first, with later micro-batches set back."""
    graph, ops, seconds = model.graph, len(one_pass), assigned_seconds(model, assignment)
    device, remaining = assignment[graph.group_of[:ops]], remaining_paths(model, seconds)[:ops]
    microbatch, period = np.arange(graph.microbatches)[:, None], np.bincount(device, seconds[:ops]).max()
    oldest_first = (microbatch * float(ops) + positions(one_pass)).ravel()
    return [oldest_first, *((microbatch * period * share - remaining).ravel() for share in (1.0, 0.25))]
