"""The reads that can become transfers, and the plan that a local search edits."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.compiled import routine, step
from laplacer.cost.memory import Ledger, new_ledger
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, index
from laplacer.problem.arrays import Bools, Floats, by_row, floats, row_starts


class Feeds(NamedTuple):
    """Reads between groups, sorted by tensor, less a backward op's of what its forward op has fetched."""

    producer: Index
    reader: Index
    size: Floats
    first_peer: Index  # the feeds of one tensor are `first_peer[feed]` up to `last_peer[feed]`
    last_peer: Index
    linear: Bools  # the only feed out of its producer and the only one into its reader
    in_start: Index
    incoming: Index  # feeds, by reader
    out_start: Index
    outgoing: Index  # feeds, by producer


class Draft(NamedTuple):
    """A plan being edited. `ledger.position` is the inverse of `order`."""

    assignment: Index
    device: Index  # (ops,)
    order: Index
    incoming: Index  # `Feeds.incoming`, each op's in the plan order of their producers
    ledger: Ledger


def build_feeds(model: CostModel) -> Feeds:
    graph = model.graph
    producers, readers = graph.edges
    keys = graph.read_tensor.astype(np.int64) * graph.num_groups + graph.group_of[readers]
    fetched = graph.backward[readers] & np.isin(keys, keys[~graph.backward[readers]])
    kept = (graph.group_of[producers] != graph.group_of[readers]) & ~fetched
    producers, readers, tensors = producers[kept], readers[kept], graph.read_tensor[kept]
    peers, numbers = row_starts(tensors, graph.num_tensors), np.arange(len(tensors))
    in_start, incoming = by_row(readers, numbers, graph.num_ops)
    out_start, outgoing = by_row(producers, numbers, graph.num_ops)
    return Feeds(
        producer=index(producers),
        reader=index(readers),
        size=floats(graph.tensor_bytes[tensors]),
        first_peer=index(peers[tensors]),
        last_peer=index(peers[tensors + 1] - 1),
        linear=(np.diff(out_start)[producers] == 1) & (np.diff(in_start)[readers] == 1),
        in_start=index(in_start),
        incoming=index(incoming),
        out_start=index(out_start),
        outgoing=index(outgoing),
    )


def new_draft(tables: Tables, feeds: Feeds, assignment: Index, order: Index) -> Draft:
    return Draft(
        index(assignment),
        assignment[tables.group_of],
        index(order),
        index(feeds.incoming),
        new_ledger(tables),
    )


@step
def sort_incoming(feeds: Feeds, draft: Draft, op: int) -> None:
    """Insertion sort, since an edit leaves the list almost sorted."""
    position, first = draft.ledger.position, np.int64(feeds.in_start[op])
    for slot in range(first + 1, feeds.in_start[op + 1]):
        feed, hole = draft.incoming[slot], slot
        while (
            hole > first
            and position[feeds.producer[draft.incoming[hole - 1]]] > position[feeds.producer[feed]]
        ):
            draft.incoming[hole] = draft.incoming[hole - 1]
            hole -= 1
        draft.incoming[hole] = feed


@routine
def reindex(tables: Tables, feeds: Feeds, draft: Draft) -> None:
    """Derive the rest of the draft from its assignment and order."""
    for here in range(len(draft.order)):
        op = draft.order[here]
        draft.ledger.position[op], draft.device[op] = here, draft.assignment[tables.group_of[op]]
        sort_incoming(feeds, draft, op)


@step
def already_sent(feeds: Feeds, draft: Draft, feed: int, device: int, here: int) -> bool:
    """Whether an earlier op on the device reads the same tensor. Near peers are the likeliest."""
    for peer in range(np.int64(feed) - 1, np.int64(feeds.first_peer[feed]) - 1, -1):
        if draft.device[feeds.reader[peer]] == device and draft.ledger.position[feeds.reader[peer]] < here:
            return True
    for peer in range(feed + 1, feeds.last_peer[feed] + 1):
        if draft.device[feeds.reader[peer]] == device and draft.ledger.position[feeds.reader[peer]] < here:
            return True
    return False
