"""The edges of all relations, selected and sorted once on the CPU for the fused layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacer.errors import LaplacerError

EdgeType = tuple[str, str, str]
Metadata = tuple[Sequence[str], Sequence[EdgeType]]


@dataclass(frozen=True, eq=False)
class HeteroIndex:
    """One graph's edges, for any number of layers and steps. A layer's `prepare` builds it.

    Nodes are numbered type after type. A *segment* holds the edges of one relation into one node.
    A *slot* is a node as a sender in one relation. Each relation's slots are padded to whole
    chunks, so that one batched product applies every relation's weight whatever their sizes.
    """

    node_types: tuple[str, ...]
    edge_types: tuple[EdgeType, ...]
    self_loops: frozenset[EdgeType]
    node_counts: tuple[int, ...]
    edge_counts: tuple[int, ...]  # as given, before self-loops are replaced
    receiving_types: tuple[str, ...]
    chunk_size: int
    node_type: Tensor  # (nodes, types), one-hot
    receives: Tensor  # (types, relations): 1 where the graph has the relation and it ends at the type
    chunk_relation: Tensor  # (chunks,)
    slot_node: Tensor  # (chunks * chunk_size,)
    segment_start: Tensor  # (segments + 1,)
    segment_node: Tensor  # (segments,)
    segment_relation: Tensor  # (segments,)
    edge_segment: Tensor  # (edges,), ascending
    edge_slot: Tensor  # (edges,)
    edge_row: Tensor  # (edges,): the edge's place as given; added self-loops come after all of those

    @property
    def num_nodes(self) -> int:
        return sum(self.node_counts)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "HeteroIndex":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=non_blocking)
            for name, value in values.items()
            if isinstance(value, Tensor)
        }
        return replace(self, **moved)

    def split(self, x: Tensor) -> dict[str, Tensor]:
        """Each node type's rows of a contiguous feature matrix, as views."""
        return dict(zip(self.node_types, x.split(list(self.node_counts)), strict=True))


def build_index(
    metadata: Metadata,
    num_nodes: Mapping[str, int],
    edge_index_dict: Mapping[EdgeType, Tensor],
    self_loops: Collection[EdgeType] = (),
) -> HeteroIndex:
    """Index a graph. Node types and relations that it lacks are left out, as `HeteroConv` does."""
    node_types, edge_types = tuple(metadata[0]), tuple(metadata[1])
    sizes = np.array([num_nodes.get(name, 0) for name in node_types], np.int64)
    first_node = np.cumsum(sizes) - sizes
    senders = np.array([node_types.index(kind[0]) for kind in edge_types], np.int64)
    receivers = np.array([node_types.index(kind[2]) for kind in edge_types], np.int64)
    present = np.array([kind in edge_index_dict for kind in edge_types])

    counts, (source, target) = _join(edge_types, edge_index_dict)
    relation = np.repeat(np.arange(len(edge_types)), counts)
    _check_range(source, relation, sizes[senders], edge_types, end=0)
    _check_range(target, relation, sizes[receivers], edge_types, end=2)
    row = np.arange(len(relation))
    looped = present & np.array([kind in self_loops for kind in edge_types])
    if looped.any():
        loops = np.where(looped, sizes[receivers], 0)
        loop_relation = np.repeat(np.arange(len(edge_types)), loops)
        loop_node = np.arange(loops.sum()) - (np.cumsum(loops) - loops)[loop_relation]
        kept = ~looped[relation] | (source != target)
        row = np.concatenate([row[kept], len(row) + np.arange(len(loop_node))])
        source, target = (np.concatenate([end[kept], loop_node]) for end in (source, target))
        relation = np.concatenate([relation[kept], loop_relation])

    segment, segment_relation, segment_node = _distinct(relation, target, sizes[receivers])
    # Sorting the pairs (segment, edge) as single numbers is stable, and quicker than a stable argsort.
    bits = len(segment).bit_length()
    pairs = np.sort(segment << bits | np.arange(len(segment)))
    order, edge_segment = pairs & ((1 << bits) - 1), pairs >> bits

    sender, sender_relation, sender_node = _distinct(relation, source, sizes[senders])
    chunk_size, chunk_relation, slot = _pad_to_chunks(sender_relation, len(edge_types))
    slot_node = np.zeros(len(chunk_relation) * chunk_size, np.int64)
    slot_node[slot] = sender_node + first_node[senders][sender_relation]

    receives = (receivers == np.arange(len(node_types))[:, None]) & present
    return HeteroIndex(
        node_types=node_types,
        edge_types=edge_types,
        self_loops=frozenset(self_loops),
        node_counts=tuple(sizes.tolist()),
        edge_counts=tuple(counts),
        receiving_types=tuple(name for name, mask in zip(node_types, receives, strict=True) if mask.any()),
        chunk_size=chunk_size,
        node_type=torch.from_numpy(np.repeat(np.eye(len(sizes), dtype=np.float32), sizes, axis=0)),
        receives=torch.from_numpy(receives.astype(np.float32)),
        chunk_relation=torch.from_numpy(chunk_relation),
        slot_node=torch.from_numpy(slot_node),
        segment_start=torch.from_numpy(np.append(0, np.cumsum(np.bincount(segment)))),
        segment_node=torch.from_numpy(segment_node + first_node[receivers][segment_relation]),
        segment_relation=torch.from_numpy(segment_relation),
        edge_segment=torch.from_numpy(edge_segment),
        edge_slot=torch.from_numpy(slot[sender[order]]),
        edge_row=torch.from_numpy(row[order]),
    )


def _join(
    edge_types: Sequence[EdgeType], edge_index_dict: Mapping[EdgeType, Tensor]
) -> tuple[list[int], np.ndarray]:
    """The number of edges of each relation, and all of them in one (2, edges) array."""
    for kind, edges in edge_index_dict.items():
        if edges.dim() != 2 or edges.shape[0] != 2 or edges.is_floating_point():
            raise LaplacerError(
                f"edge_index of {kind} is {edges.dtype} of shape {tuple(edges.shape)}. "
                "Give integers of shape (2, edges)."
            )
    counts = [edge_index_dict[kind].shape[1] if kind in edge_index_dict else 0 for kind in edge_types]
    parts = [edge_index_dict[kind] for kind in edge_types if kind in edge_index_dict]
    return counts, torch.cat(parts, dim=1).cpu().long().numpy() if parts else np.zeros((2, 0), np.int64)


def _check_range(
    node: np.ndarray, relation: np.ndarray, sizes: np.ndarray, edge_types: Sequence[EdgeType], end: int
) -> None:
    outside = (node < 0) | (node >= sizes[relation])
    if outside.any():
        edge = outside.argmax()
        kind = edge_types[relation[edge]]
        raise LaplacerError(
            f"edge_index of {kind} names node {node[edge]}, but type {kind[end]!r} has "
            f"{sizes[relation[edge]]} nodes. Number each type's nodes from 0."
        )


def _distinct(relation: np.ndarray, node: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Number the distinct (relation, node) pairs: each edge's number, each pair's relation and node."""
    first = np.cumsum(sizes) - sizes
    key = first[relation] + node
    seen = np.zeros(sizes.sum(), bool)
    seen[key] = True
    keys = np.flatnonzero(seen)
    number = np.empty(len(seen), np.int64)
    number[keys] = np.arange(len(keys))
    owner = np.repeat(np.arange(len(sizes)), np.diff(np.searchsorted(keys, first), append=len(keys)))
    return number[key], owner, keys - first[owner]


def _pad_to_chunks(relation: np.ndarray, num_relations: int) -> tuple[int, np.ndarray, np.ndarray]:
    """The chunk size, each chunk's relation, and each sender's slot.

    Large chunks waste padding, and small ones copies of the weight: a relation gets two to eight or so.
    """
    mean = len(relation) // num_relations
    chunk_size = int(np.clip(max(mean // 8, min(mean // 2, 128)) // 16 * 16, 16, 1024))
    counts = np.bincount(relation, minlength=num_relations)
    chunks = -(-counts // chunk_size)
    padding = chunks * chunk_size - counts
    slot = np.arange(len(relation)) + (np.cumsum(padding) - padding)[relation]
    return chunk_size, np.repeat(np.arange(num_relations), chunks), slot
