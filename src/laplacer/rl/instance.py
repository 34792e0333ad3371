"""One placement problem, prepared for the policy: the encoder's graph and the decoder's tables."""

from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Data

from laplacer.cost import CostModel
from laplacer.cost.compiled import in_threads, num_threads
from laplacer.cost.tables import Index
from laplacer.nn.spectral import Reading, laplacian_pca
from laplacer.problem.arrays import Floats, ints, number_by_first, positions
from laplacer.rl.decoder import Guide, Samples, decode, new_samples
from laplacer.rl.features import new_outlook
from laplacer.rl.hints import Hints, build_hints
from laplacer.rl.node_features import node_features, typed_edges
from laplacer.search.board import (
    Walk,
    new_board,
    order_by_start,
    thrifty_ranks,
    upward_ranks,
    walk_by,
)
from laplacer.search.coarsen import coarse_labels
from laplacer.search.dice import new_dice

MAX_ENCODED_GROUPS = 3000  # beyond this, neighbouring groups share a node, and with it their weights


@dataclass(frozen=True, eq=False)
class Instance:
    """A node of `data` is the forward ops of a group, or its backward ops."""

    model: CostModel
    data: Data
    node_of_group: torch.Tensor
    ranks: Floats
    walk: Walk
    hints: Hints

    def decode(
        self, guide: Guide, count: int, rng: np.random.Generator | None, scores: bool = False
    ) -> tuple[Samples, Index]:
        """`count` schedules and their plan orders. Without `rng`, every choice is the likeliest."""
        tables, parts = self.model.tables, min(num_threads(), count)
        samples, orders = (
            new_samples(tables, count, scores),
            np.empty((count, self.model.graph.num_ops), np.uint32),
        )
        dice = [new_dice(rng or np.random.default_rng(0)) for _ in range(parts)]

        def run(part: int) -> None:
            rows = slice(count * part // parts, count * (part + 1) // parts)
            outlook = new_outlook(tables, self.hints)
            out = Samples._make(array[rows] for array in samples)
            decode(
                tables, self.walk, self.hints, guide, new_board(tables), outlook, dice[part], rng is None, out
            )
            orders[rows] = order_by_start(self.walk, out.starts)

        in_threads(run, range(parts))
        return samples, orders


def prepare(
    model: CostModel,
    components: int = 8,
    reading: Reading = "smooth",
    insertion: bool = True,
    position_features: bool = True,
) -> Instance:
    graph, ranks = model.graph, upward_ranks(model)
    walk = walk_by(model, thrifty_ranks(model, ranks), insertion)
    first_op = ints(walk.ops[np.unique(graph.group_of[walk.ops], return_index=True)[1]])
    labels = ints(np.arange(graph.num_groups))
    if graph.num_groups > MAX_ENCODED_GROUPS:
        labels = coarse_labels(model, MAX_ENCODED_GROUPS)
    node_of_op = number_by_first(2 * labels[graph.group_of].astype(np.int64) + graph.backward)
    hints = build_hints(model, first_op, positions(walk.ops))
    edge_index, edge_type, edge_attr = typed_edges(model, node_of_op, labels, hints.unit)
    x = node_features(model, node_of_op, ranks, hints.chain_seconds, hints.unit)
    scores = _standardised(laplacian_pca(edge_index, len(x), components, reading))
    if position_features and edge_index.size:
        stride = np.median(np.abs(scores[edge_index[0]] - scores[edge_index[1]]).sum(axis=1)) + 1e-6
        hints = hints._replace(
            positions=np.array(scores[node_of_op[first_op]] / stride, np.float32, order="C")
        )
    data = Data(
        x=torch.tensor(x, dtype=torch.float32),
        edge_index=torch.tensor(edge_index, dtype=torch.long),
        edge_type=torch.tensor(edge_type, dtype=torch.long),
        edge_attr=torch.tensor(edge_attr, dtype=torch.float32),
        lpca=torch.tensor(scores, dtype=torch.float32),
    )
    return Instance(
        model, data, torch.tensor(node_of_op[first_op], dtype=torch.long), upward_ranks(model, 0), walk, hints
    )


def _standardised(scores: Floats) -> Floats:
    """Unit variance, clipped because the literal reading puts a whole component on a few hubs."""
    return np.clip(scores / np.maximum(scores.std(axis=0), 1e-30), -4, 4)
