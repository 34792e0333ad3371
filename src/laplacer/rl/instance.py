"""One placement problem, prepared for the policy: the encoder's graph and the decoder's tables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index
from laplacer.cost.threads import in_threads, num_threads
from laplacer.nn.spectral import Reading, laplacian_pca
from laplacer.problem.arrays import Floats, ints, number_by_first, positions
from laplacer.rl.decoder import Decoder, Guide, Samples, Singles, decode, new_samples
from laplacer.rl.features import new_outlook
from laplacer.rl.graph_tensors import GraphTensors
from laplacer.rl.hints import Hints, build_hints
from laplacer.rl.node_features import node_features, typed_edges
from laplacer.rl.order_features import new_agenda
from laplacer.rl.sequencer import Sequencer, Sequences, new_queues, sequence
from laplacer.search.coarsen import coarse_labels
from laplacer.search.random_state import RandomState, new_random_state
from laplacer.search.scheduling.partial_schedule import new_partial_schedule
from laplacer.search.scheduling.ranked import Ranking, order_by_start, ranking_by
from laplacer.search.scheduling.ranks import thrifty_ranks, upward_ranks

if TYPE_CHECKING:
    from torch_geometric.data import Data

MAX_ENCODED_GROUPS = 3000  # beyond this, neighbouring groups share a node, and with it their weights


@dataclass(frozen=True, eq=False)
class Instance:
    """A node of `tensors` is the forward ops of a group, or its backward ops."""

    evaluator: Evaluator
    tensors: GraphTensors
    node_of_group: torch.Tensor
    node_of_op: torch.Tensor
    ranks: Floats
    ranking: Ranking
    hints: Hints
    insertion: bool

    @cached_property
    def data(self) -> "Data":
        """`tensors`, as an encoder from outside gets them."""
        return self.tensors.to_pyg()

    def decode(
        self, guide: Guide, count: int, rng: np.random.Generator | None, scores: bool = False
    ) -> tuple[Samples, Index]:
        """`count` schedules and their plan orders. Without `rng`, every choice is the likeliest."""
        tables, greedy = self.evaluator.tables, rng is None
        samples, orders = new_samples(tables, count, scores), np.empty((count, len(self.ranks)), np.uint32)

        def run(rows: slice, random: RandomState) -> None:
            schedule = new_partial_schedule(tables, insertion=self.insertion)
            outlook = new_outlook(tables, self.hints)
            part = Samples._make(array[rows] for array in samples)
            decode(tables, schedule, Decoder(self.ranking, self.hints, guide, outlook, random, greedy), part)
            orders[rows] = order_by_start(self.ranking, part.starts)

        _over_samples(run, count, rng)
        return samples, orders

    def sequence(
        self, weights: Singles, assignments: Index, orders: Index, rng: np.random.Generator | None
    ) -> Sequences:
        """A new order for each decoded plan. Without `rng`, the likeliest one, and no scores."""
        tables, count, greedy = self.evaluator.tables, len(orders), rng is None
        scores = np.zeros((count, len(weights) * (not greedy), weights.shape[1]), np.float32)
        out = Sequences(np.empty_like(orders), scores)

        def run(rows: slice, random: RandomState) -> None:
            sequencer = Sequencer(
                weights, self.hints.unit, new_agenda(tables), new_queues(tables), random, greedy
            )
            part = Sequences._make(array[rows] for array in out)
            sequence(tables, new_partial_schedule(tables), sequencer, assignments[rows], orders[rows], part)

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
    evaluator: Evaluator,
    components: int = 8,
    reading: Reading = "smooth",
    insertion: bool = True,
    position_features: bool = True,
) -> Instance:
    graph, ranks = evaluator.graph, upward_ranks(evaluator)
    ranking = ranking_by(evaluator, thrifty_ranks(evaluator, ranks))
    first_op = ints(ranking.ops[np.unique(graph.group_of[ranking.ops], return_index=True)[1]])
    labels = ints(np.arange(graph.num_groups))
    if graph.num_groups > MAX_ENCODED_GROUPS:
        labels = coarse_labels(evaluator, MAX_ENCODED_GROUPS)
    node_of_op = number_by_first(2 * labels[graph.group_of].astype(np.int64) + graph.backward)
    hints = build_hints(evaluator, first_op, positions(ranking.ops))
    edge_index, edge_type, edge_attr = typed_edges(evaluator, node_of_op, labels, hints.unit)
    x = node_features(evaluator, node_of_op, ranks, hints.chain_seconds, hints.unit)
    scores = standardised(laplacian_pca(edge_index, len(x), components, reading))
    if position_features and edge_index.size:
        stride = np.median(np.abs(scores[edge_index[0]] - scores[edge_index[1]]).sum(axis=1)) + 1e-6
        hints = hints._replace(
            positions=np.array(scores[node_of_op[first_op]] / stride, np.float32, order="C")
        )
    label_of_node = np.empty(len(x), np.int64)
    label_of_node[node_of_op] = labels[graph.group_of]
    tensors = GraphTensors(
        x=torch.tensor(x, dtype=torch.float32),
        edge_index=torch.tensor(edge_index, dtype=torch.long),
        edge_type=torch.tensor(edge_type, dtype=torch.long),
        edge_attr=torch.tensor(edge_attr, dtype=torch.float32),
        lpca=torch.tensor(scores, dtype=torch.float32),
        group=torch.from_numpy(label_of_node),
    )
    nodes = torch.tensor(node_of_op, dtype=torch.long)
    return Instance(
        evaluator,
        tensors,
        nodes[first_op.tolist()],
        nodes,
        upward_ranks(evaluator, 0),
        ranking,
        hints,
        insertion,
    )


def standardised(scores: Floats) -> Floats:
    """Unit variance, clipped because the literal reading puts a whole component on a few hubs."""
    return np.clip(scores / np.maximum(scores.std(axis=0), 1e-30), -4, 4)
