"""The reads that can become transfers, and the plan that a local search edits."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.ledger import Ledger, new_ledger
from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import routine, step
from laplacer.problem import Graph
from laplacer.problem.arrays import Bools, Floats, by_row, floats, row_starts


class CrossGroupReads(NamedTuple):
    """The reads that may need a transfer, sorted by tensor.

    A backward op's read is left out if its forward op already fetched that tensor.
    """

    producer: Index
    reader: Index
    size: Floats
    first_peer: Index  # the reads of one tensor are `first_peer[read]` up to `last_peer[read]`
    last_peer: Index
    linear: Bools  # the only read out of its producer and the only one into its reader
    cut_chance: Floats  # that a good plan parts its two ops; empty if nobody has said
    in_start: Index
    incoming: Index  # reads, by reader
    out_start: Index
    outgoing: Index  # reads, by producer


class Draft(NamedTuple):
    """A plan being edited. `ledger.position` is the inverse of `order`."""

    assignment: Index
    device: Index  # (ops,)
    order: Index
    incoming: Index  # `CrossGroupReads.incoming`, each op's in the plan order of their producers
    ledger: Ledger


def transferable_reads(graph: Graph) -> Bools:
    """Which reads `CrossGroupReads` keeps."""
    producers, readers = graph.edges
    keys = graph.read_tensor.astype(np.int64) * graph.num_groups + graph.group_of[readers]
    forward = np.append(np.sort(keys[~graph.backward[readers]]), -1)  # `np.isin` is five times slower
    fetched = graph.backward[readers] & (forward[np.searchsorted(forward[:-1], keys)] == keys)
    kept: Bools = (graph.group_of[producers] != graph.group_of[readers]) & ~fetched
    return kept


def cross_group_reads(evaluator: Evaluator, cut_chances: csr_array | None = None) -> CrossGroupReads:
    """`cut_chances` is `(groups, groups)`."""
    graph, kept = evaluator.graph, transferable_reads(evaluator.graph)
    producers, readers, tensors = (column[kept] for column in (*graph.edges, graph.read_tensor))
    ends = graph.group_of[producers], graph.group_of[readers]
    peers, numbers = row_starts(tensors, graph.num_tensors), np.arange(len(tensors))
    in_start, incoming = by_row(readers, numbers, graph.num_ops)
    out_start, outgoing = by_row(producers, numbers, graph.num_ops)
    return CrossGroupReads(
        producer=index(producers),
        reader=index(readers),
        size=floats(graph.tensor_bytes[tensors]),
        first_peer=index(peers[tensors]),
        last_peer=index(peers[tensors + 1] - 1),
        linear=(np.diff(out_start)[producers] == 1) & (np.diff(in_start)[readers] == 1),
        cut_chance=floats(cut_chances[ends] if cut_chances is not None and len(tensors) else ()),
        in_start=index(in_start),
        incoming=index(incoming),
        out_start=index(out_start),
        outgoing=index(outgoing),
    )


def new_draft(tables: Tables, reads: CrossGroupReads, assignment: Index, order: Index) -> Draft:
    return Draft(
        index(assignment),
        assignment[tables.group_of],
        index(order),
        index(reads.incoming),
        new_ledger(tables),
    )


@step
def sort_incoming(reads: CrossGroupReads, draft: Draft, op: int) -> None:
    """Insertion sort, since an edit leaves the list almost sorted."""
    position, first = draft.ledger.position, np.int64(reads.in_start[op])
    for slot in range(first + 1, reads.in_start[op + 1]):
        read, hole = draft.incoming[slot], slot
        while (
            hole > first
            and position[reads.producer[draft.incoming[hole - 1]]] > position[reads.producer[read]]
        ):
            draft.incoming[hole] = draft.incoming[hole - 1]
            hole -= 1
        draft.incoming[hole] = read


@routine
def reindex(tables: Tables, reads: CrossGroupReads, draft: Draft) -> None:
    """Derive the rest of the draft from its assignment and order."""
    for here in range(len(draft.order)):
        op = draft.order[here]
        draft.ledger.position[op], draft.device[op] = here, draft.assignment[tables.group_of[op]]
        sort_incoming(reads, draft, op)


@step
def already_sent(reads: CrossGroupReads, draft: Draft, read: int, device: int, here: int) -> bool:
    """Whether an earlier op on the device reads the same tensor. Near peers are the likeliest."""
    for peer in range(np.int64(read) - 1, np.int64(reads.first_peer[read]) - 1, -1):
        if draft.device[reads.reader[peer]] == device and draft.ledger.position[reads.reader[peer]] < here:
            return True
    for peer in range(read + 1, reads.last_peer[read] + 1):
        if draft.device[reads.reader[peer]] == device and draft.ledger.position[reads.reader[peer]] < here:
            return True
    return False
