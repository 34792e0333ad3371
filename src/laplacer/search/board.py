"""A schedule under construction: what HEFT and the learned decoder both fill, op by op."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.bounds import longest_paths
from laplacer.cost.compiled import routine, step
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, device_bits, index
from laplacer.cost.timing import arrival, clear, duration, first_visit, has_visited, later
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, positions
from laplacer.search.gaps import Gaps, find_gap, new_gaps, occupy, reset_gaps

UNPLACED = 2**32 - 1


class Walk(NamedTuple):
    """The order in which ops are placed, and the rules for placing them."""

    ops: Index
    footprint: Floats  # (groups,) the most tensor bytes that a group needs at one time
    capacity: Floats  # (devices,)
    insertion: bool
    contention: bool  # whether a transfer waits for its link


class Board(NamedTuple):
    gaps: Gaps
    finish: Floats  # (ops,)
    link_from: Floats  # (links,) each link's latest busy stretch
    link_until: Floats
    present: NDArray[np.uint64]  # (tensors, words) the devices that hold each tensor
    unread: Index  # (tensors,) reads still to come
    state: Floats  # (devices,)
    live: Floats  # (devices,) tensor bytes at this point of the walk
    peak: Floats  # (devices,) the most tensor bytes so far, or promised to a placed group


def new_board(tables: Tables) -> Board:
    devices, links = len(tables.capacity), int(tables.link_of.max()) + 1
    return Board(
        gaps=new_gaps(devices),
        finish=np.zeros(len(tables.group_of)),
        link_from=np.zeros(links),
        link_until=np.zeros(links),
        present=device_bits(tables),
        unread=np.zeros(len(tables.size), np.uint32),
        state=np.zeros(devices),
        live=np.zeros(devices),
        peak=np.zeros(devices),
    )


def mean_transfer_seconds(model: CostModel) -> Floats:
    """Each tensor's transfer time, averaged over the pairs of devices."""
    tables, pairs = model.tables, max(1, model.cluster.num_devices * (model.cluster.num_devices - 1))
    seconds: Floats = (tables.latency.sum() + tables.size * tables.seconds_per_byte.sum()) / pairs
    return seconds * (tables.size > 0)


def mean_op_seconds(model: CostModel) -> Floats:
    seconds: Floats = model.tables.seconds @ np.bincount(model.tables.column_of) / model.cluster.num_devices
    return seconds


def upward_ranks(model: CostModel, transfer_share: float = 1.0) -> Floats:
    """The longest path from each op to the end, with times averaged over devices and links."""
    ranks, transfers = np.empty(model.graph.num_ops), transfer_share * mean_transfer_seconds(model)
    longest_paths(model.tables, index(model.order), mean_op_seconds(model), transfers, ranks)
    return ranks


def walk_by(model: CostModel, priority: Floats, insertion: bool = True, contention: bool = True) -> Walk:
    """Highest priority first. No op may have a higher one than its inputs' producers."""
    ops = _highest_first(model, priority)
    return Walk(index(ops), _footprints(model.graph, ops), model.tables.capacity, insertion, contention)


def thrifty_ranks(model: CostModel, ranks: Floats) -> Floats:
    """`ranks`, unless memory is short and the default order needs clearly less of it.

    Upward ranks put off each weight's gradient to the very end, which keeps its inputs alive.
    """
    if model.is_roomy:
        return ranks
    together, by_rank = np.zeros((1, model.graph.num_groups), np.int32), _highest_first(model, ranks)
    ranked, default = (model.peak_memory(together, order)[0, 0] for order in (by_rank, model.order))
    if ranked < max(1.1 * default, 0.5 * model.cluster.memory.sum()):
        return ranks
    producers, readers = model.graph.edges
    backward, in_default_order = model.graph.backward, -positions(model.order).astype(np.float64)
    if (backward[producers] > backward[readers]).any() or not backward.any():
        return in_default_order
    return np.where(backward, in_default_order - 1, ranks)


def _highest_first(model: CostModel, priority: Floats) -> Ints:
    return model.order[np.argsort(-priority[model.order], kind="stable")]


def _footprints(graph: Graph, ops: Any) -> Floats:
    """The peak that each group would reach on a device of its own."""
    where, count = positions(ops).astype(np.int64), graph.num_ops
    tensors = np.concatenate([np.arange(graph.num_tensors), graph.read_tensor])
    users = np.concatenate([graph.tensor_producer, graph.read_op])
    moments = graph.group_of[users].astype(np.int64) * (count + 1) + where[users]
    by_use = np.lexsort((moments, tensors))
    tensors, moments = tensors[by_use], moments[by_use]
    first = np.diff(tensors * graph.num_groups + moments // (count + 1), prepend=-1) != 0
    last = np.roll(first, -1)
    times = np.concatenate([moments[last] + 1, moments[first]])
    changes = np.concatenate([-graph.tensor_bytes[tensors[last]], graph.tensor_bytes[tensors[first]]])
    by_time, footprint = np.argsort(times, kind="stable"), np.zeros(graph.num_groups)
    np.maximum.at(footprint, times[by_time] // (count + 1), np.cumsum(changes[by_time]))
    return footprint


def order_by_start(walk: Walk, keys: Floats) -> Index:
    """Plan orders from what `put` returned along the walk, one row per schedule."""
    return walk.ops[np.argsort(keys, axis=-1, kind="stable")]


@routine
def reset_board(tables: Tables, board: Board, assignment: Index) -> None:
    reset_gaps(board.gaps)
    for levels in (board.link_from, board.link_until, board.state, board.live, board.peak):
        clear(levels)
    clear(board.present)
    for tensor in range(len(board.unread)):
        board.unread[tensor] = tables.reader_start[tensor + 1] - tables.reader_start[tensor]
    for group in range(len(assignment)):
        assignment[group] = UNPLACED


@step
def inputs_ready(
    tables: Tables, walk: Walk, board: Board, assignment: Index, op: int, device: int, book: bool
) -> tuple[float, float, float]:
    """When the op's inputs would be on the device, the seconds of new transfers, and the bytes already there.

    Ops are not placed in time order, so a transfer that ends before its link's latest busy stretch
    does not wait for it.
    """
    ready = moving = local = 0.0
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        producer, size = tables.producer[tensor], tables.size[tensor]
        source, arrives = assignment[tables.group_of[producer]], board.finish[producer]
        is_here = has_visited(board.present, tensor, device)
        local += is_here * size
        if source != device and size > 0:
            produced, link = arrives, tables.link_of[source, device]
            latency, per_byte = tables.latency[source, device], tables.seconds_per_byte[source, device]
            arrives = arrival(produced, 0.0, latency, size, per_byte)
            moving += (not is_here) * (arrives - produced)
            if walk.contention and not is_here and arrives > board.link_from[link]:
                arrives = arrival(produced, board.link_until[link], latency, size, per_byte)
                if book:
                    if produced > board.link_until[link]:
                        board.link_from[link] = produced
                    board.link_until[link] = arrives
        ready = later(ready, arrives)
    return ready, moving, local


@step
def tensor_peak(walk: Walk, board: Board, group: int, device: int, local: float) -> Any:
    """The device's peak of tensor bytes if it took the group, `local` bytes of whose inputs it holds."""
    return later(board.peak[device], board.live[device] + walk.footprint[group] - local)


@step
def fill(tables: Tables, walk: Walk, board: Board, group: int, device: int, local: float) -> Any:
    """The share of the device's memory that would be needed with the group on it."""
    needed = board.state[device] + tables.state[group] + tensor_peak(walk, board, group, device, local)
    return needed / walk.capacity[device]


@step
def _hold_tensors(tables: Tables, board: Board, assignment: Index, op: int, device: int) -> None:
    """Outputs and copies appear; after its last read, a tensor leaves every device."""
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        first_visit(board.present, tables.outputs[output], device)
        board.live[device] += tables.size[tables.outputs[output]]
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        board.live[device] += (
            first_visit(board.present, tables.inputs[read], device) * tables.size[tables.inputs[read]]
        )
    board.peak[device] = later(board.peak[device], board.live[device])
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        board.unread[tensor] -= 1
        if not board.unread[tensor]:
            for holder in range(len(board.live)):
                board.live[holder] -= has_visited(board.present, tensor, holder) * tables.size[tensor]


@routine
def put(tables: Tables, walk: Walk, board: Board, assignment: Index, op: int, device: int) -> float:
    """Place the op as early as it can run. Returns its start, nudged so that ops of no time sort first."""
    group, seconds = tables.group_of[op], duration(tables, op, device)
    start, _, local = inputs_ready(tables, walk, board, assignment, op, device, True)
    if assignment[group] == UNPLACED:
        assignment[group] = device
        board.state[device] += tables.state[group]
        board.peak[device] = tensor_peak(walk, board, group, device, local)
    if seconds > 0:
        gap = find_gap(board.gaps, device, start, seconds, walk.insertion)
        start = later(start, board.gaps.begin[device, gap])
        occupy(board.gaps, device, gap, start, start + seconds)
    board.finish[op] = start + seconds
    _hold_tensors(tables, board, assignment, op, device)
    return float(start + 1e-6 * seconds)
