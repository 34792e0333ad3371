"""One placement problem, prepared for the policy: the encoder's graph and the decoder's tables."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Data

from laplacer.cost import CostModel
from laplacer.cost.tables import Index
from laplacer.cost.threads import in_threads, num_threads
from laplacer.nn.spectral import Reading, laplacian_pca
from laplacer.problem.arrays import Floats, ints, number_by_first, positions
from laplacer.rl.decoder import Guide, Samples, Singles, decode, new_samples
from laplacer.rl.features import new_outlook
from laplacer.rl.hints import Hints, build_hints
from laplacer.rl.node_features import node_features, typed_edges
from laplacer.rl.order_features import new_agenda
from laplacer.rl.sequencer import Sequences, new_queues, sequence
from laplacer.search.coarsen import coarse_labels
from laplacer.search.partial_schedule import new_partial_schedule
from laplacer.search.random_state import RandomState, new_random_state
from laplacer.search.ranks import Walk, order_by_start, thrifty_ranks, upward_ranks, walk_by

MAX_ENCODED_GROUPS = 3000  # beyond this, neighbouring groups share a node, and with it their weights


@dataclass(frozen=True, eq=False)
class Instance:
    """A node of `data` is the forward ops of a group, or its backward ops."""

    model: CostModel
    data: Data
    node_of_group: torch.Tensor
    node_of_op: torch.Tensor
    ranks: Floats
    walk: Walk
    hints: Hints

    def decode(
        self, guide: Guide, count: int, rng: np.random.Generator | None, scores: bool = False
    ) -> tuple[Samples, Index]:
        """`count` schedules and their plan orders. Without `rng`, every choice is the likeliest."""
        tables, greedy = self.model.tables, rng is None
        samples, orders = new_samples(tables, count, scores), np.empty((count, len(self.ranks)), np.uint32)

        def run(rows: slice, random: RandomState) -> None:
            schedule, outlook = new_partial_schedule(tables), new_outlook(tables, self.hints)
            part = Samples._make(array[rows] for array in samples)
            decode(tables, self.walk, self.hints, guide, schedule, outlook, random, greedy, part)
            orders[rows] = order_by_start(self.walk, part.starts)

        _over_samples(run, count, rng)
        return samples, orders

    def sequence(
        self, weights: Singles, assignments: Index, orders: Index, rng: np.random.Generator | None
    ) -> Sequences:
        """A new order for each decoded plan. Without `rng`, the likeliest one, and no scores."""
        tables, count, greedy = self.model.tables, len(orders), rng is None
        out = Sequences(np.empty_like(orders), np.zeros((count * (not greedy), *weights.shape), np.float32))

        def run(rows: slice, random: RandomState) -> None:
            agenda, queues = new_agenda(tables), new_queues(tables)
            part = Sequences._make(array[rows] for array in out)
            sequence(
                tables,
                assignments[rows],
                orders[rows],
                weights,
                self.hints.unit,
                agenda,
                queues,
                random,
                greedy,
                part,
            )

        _over_samples(run, count, rng)
        return out


def _over_samples(
    run: Callable[[slice, RandomState], None], count: int, rng: np.random.Generator | None
) -> None:
    """Each thread takes some rows, with random numbers of its own."""
    parts = min(num_threads(), count)
    random = [new_random_state(rng or np.random.default_rng(0)) for _ in range(parts)]
    in_threads(
        lambda part: run(slice(count * part // parts, count * (part + 1) // parts), random[part]),
        range(parts),
    )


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
    nodes = torch.tensor(node_of_op, dtype=torch.long)
    return Instance(model, data, nodes[first_op.tolist()], nodes, upward_ranks(model, 0), walk, hints)


def _standardised(scores: Floats) -> Floats:
    """Unit variance, clipped because the literal reading puts a whole component on a few hubs."""
    return np.clip(scores / np.maximum(scores.std(axis=0), 1e-30), -4, 4)
