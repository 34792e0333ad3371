"""Filling one device after another, in time that does not grow with their number.

On a thousand devices this is what finds a plan that fits: a list scheduler tries every device for every op,
and a contiguous split has a few hundred stages at most.
"""

from typing import NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Bools, Floats, floats, positions
from laplacer.search.balancing import share_in_flight
from laplacer.search.contiguous.scoring import obey_rules
from laplacer.search.contiguous.sequences import program_sequence
from laplacer.search.pipeline import is_pipelined, one_f_one_b
from laplacer.search.scheduling.ranks import mean_op_seconds
from laplacer.search.tracker import Search

_TRIES = 6  # of each way to fill, with corrected estimates
_MOST_READERS = 16  # a tensor with more, such as a mask, makes no two groups neighbours


class _Needs(NamedTuple):
    """The memory needed when a lone device would be fullest. In training, the backward pass begins then."""

    own: Floats  # (groups,) bytes of state, and those that the estimate was found to miss
    size: Floats  # (tensors,) 0 for one that is not alive then
    has_run: Bools  # (ops,) whether each has run by then


class _Packing(NamedTuple):
    assignment: Index
    held: Floats  # (devices,) bytes, by the estimate
    # Each of these three is 0 or a device's number from 1.
    placed_on: Index  # (groups,)
    queued_for: Index  # (groups,)
    copied_to: Index  # (tensors,)
    queue: Index  # (groups,)


def score_packings(search: Search) -> None:
    """Score packings that balance memory, if nothing fits yet, and then one that balances time.

    A device takes a run of the program, or a region that grows along edges and so needs fewer copies.
    """
    evaluator, tables, has_fitted = search.evaluator, search.evaluator.tables, search.fits
    sequence, needs = index(program_sequence(evaluator)), _needs(evaluator)
    for grows in () if has_fitted else (False, True):
        if search.affordable(1) and not (search.fits and search.exhausted):
            _score_until_it_fits(search, sequence, needs, grows)
    if not search.exhausted:
        work = needs._replace(own=evaluator.graph.per_group(mean_op_seconds(evaluator)), size=0 * needs.size)
        speed = 1 / np.maximum(evaluator.total_seconds, 1e-30)
        limit = speed / speed.sum() * work.own.sum() + work.own.max()
        _score(search, _packed(tables, sequence, work, limit, True))


def _score(search: Search, packing: _Packing) -> tuple[Index, Index, float]:
    """Returns the assignment, its order and its overflow."""
    evaluator = search.evaluator
    assignment = obey_rules(evaluator, packing.assignment)
    order = one_f_one_b(evaluator, assignment) if is_pipelined(evaluator) else index(evaluator.order)
    return assignment, order, float(search.score(assignment, order)[1][0])


def _score_until_it_fits(search: Search, sequence: Index, needs: _Needs, grows: bool) -> None:
    evaluator, memory = search.evaluator, search.evaluator.tables.capacity
    for _ in range(_TRIES):
        even = _packed(evaluator.tables, sequence, needs, memory, grows).held.sum() / memory.sum()
        # Half of the spare memory is left on each device, and half is for what does not divide evenly.
        packing = _packed(evaluator.tables, sequence, needs, max(even, (1 + even) / 2) * memory, grows)
        assignment, order, overflow = _score(search, packing)
        if overflow == 0 or search.exhausted:
            return
        peaks = evaluator.peaks_of(assignment, order)
        if peaks.sum() > memory.sum():
            return
        missed = (peaks - packing.held) / np.maximum(np.bincount(assignment, minlength=len(memory)), 1)
        needs = needs._replace(own=needs.own + missed[assignment])


def _needs(evaluator: Evaluator) -> _Needs:
    graph, tables, place = evaluator.graph, evaluator.tables, positions(evaluator.order)
    born, is_read = place[graph.tensor_producer], np.diff(tables.reader_start) > 0
    dies = np.where(is_read, born, graph.num_ops - 1)
    np.maximum.at(dies, graph.read_tensor, place[graph.read_op])
    rise, fall = (np.bincount(moments, tables.size, graph.num_ops + 1) for moments in (born, dies + 1))
    fullest = np.cumsum(rise - fall).argmax()
    size = tables.size * ((born <= fullest) & (fullest <= dies)) * evaluator.uses_order
    return _Needs(floats(tables.state), floats(share_in_flight(evaluator) * size), place <= fullest)


def _packed(tables: Tables, sequence: Index, needs: _Needs, limit: Floats, grows: bool) -> _Packing:
    assignment, placed_on, queued_for, queue = np.zeros((4, len(sequence)), np.uint32)
    copied_to = np.zeros(len(tables.size), np.uint32)
    packing = _Packing(assignment, np.zeros(len(limit)), placed_on, queued_for, copied_to, queue)
    _pack(tables, sequence, needs, limit, grows, packing)
    return packing


@routine
def _add_tensors(
    needs: _Needs, packing: _Packing, tensors: Index, first: int, end: int, device: int
) -> float:
    """Note that the device holds `tensors[first:end]`. Returns the bytes of those that are new to it."""
    added = 0.0
    for slot in range(first, end):
        if packing.copied_to[tensors[slot]] != device + 1:
            packing.copied_to[tensors[slot]] = device + 1
            added += needs.size[tensors[slot]]
    return added


@step
def _bytes_added(tables: Tables, needs: _Needs, packing: _Packing, group: int, device: int) -> float:
    added: float = needs.own[group]
    for member in range(tables.member_start[group], tables.member_start[group + 1]):
        op = tables.members[member]
        if needs.has_run[op]:
            inputs, outputs = tables.input_start, tables.output_start
            added += _add_tensors(needs, packing, tables.inputs, inputs[op], inputs[op + 1], device)
            added += _add_tensors(needs, packing, tables.outputs, outputs[op], outputs[op + 1], device)
    return added


@step
def _enqueue(packing: _Packing, group: int, device: int, length: int) -> int:
    """Returns the queue's new length."""
    if packing.placed_on[group] or packing.queued_for[group] == device + 1:
        return length
    packing.queue[length], packing.queued_for[group] = group, device + 1
    return length + 1


@routine
def _enqueue_users(
    tables: Tables, packing: _Packing, tensors: Index, first: int, end: int, device: int, length: int
) -> int:
    for slot in range(first, end):
        tensor = tensors[slot]
        reads = range(tables.reader_start[tensor], tables.reader_start[tensor + 1])
        if len(reads) <= _MOST_READERS:
            length = _enqueue(packing, tables.group_of[tables.producer[tensor]], device, length)
            for read in reads:
                length = _enqueue(packing, tables.group_of[tables.readers[read]], device, length)
    return length


@kernel
def _pack(tables: Tables, sequence: Index, needs: _Needs, limit: Floats, grows: bool, out: _Packing) -> None:
    """A device takes the first group that is left and, if it `grows`, all that it reaches, breadth first.

    It takes no more once a group would bring it over its limit. The last device takes the rest.
    """
    device = 0
    for seed in sequence:
        while not out.placed_on[seed]:
            taken, length = 0, _enqueue(out, seed, device, 0)
            while taken < length:
                group, taken = out.queue[taken], taken + 1
                added = _bytes_added(tables, needs, out, group, device)
                is_full = out.held[device] > 0 and out.held[device] + added > limit[device]
                if is_full and device + 1 < len(limit):
                    device += 1
                    break
                out.assignment[group], out.placed_on[group] = device, device + 1
                out.held[device] += added
                for member in range(tables.member_start[group], tables.member_start[group + 1] * grows):
                    op, inputs, outputs = tables.members[member], tables.input_start, tables.output_start
                    length = _enqueue_users(
                        tables, out, tables.inputs, inputs[op], inputs[op + 1], device, length
                    )
                    length = _enqueue_users(
                        tables, out, tables.outputs, outputs[op], outputs[op + 1], device, length
                    )
