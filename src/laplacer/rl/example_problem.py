"""A small problem on which an outside encoder is tried and timed, before there is a real one."""

import time
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import nn

from laplacer.cost import Simulator
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.model import evaluator_of
from laplacer.nn.spectral import Reading
from laplacer.rl.instance import MAX_ENCODED_GROUPS, Instance, prepare
from laplacer.sources import load_cluster
from laplacer.sources.generators import generate_graph

if TYPE_CHECKING:
    from torch_geometric.data import Data

PREPARING_SECONDS = 1e-5  # for each op, to make an encoder's `Data`
_LAYERS = 128  # enough for the work on nodes to show beside the overhead of a call


@cache
def example_problem(components: int, reading: Reading) -> Instance:
    model = Simulator(generate_graph("branches", _LAYERS), load_cluster("4xV100-pcie"))
    return prepare(evaluator_of(model), components, reading)


@torch.no_grad()
def seconds_per_node(encoder: nn.Module, example: "Data") -> float:
    """Nothing is known of an outside encoder's speed, so it is measured."""
    began = time.perf_counter()
    encoder(example)
    return (time.perf_counter() - began) / len(example.x)


def most_nodes(evaluator: Evaluator) -> int:
    """The most nodes that an encoder gets. A group has one for its forward ops and one for its backward."""
    return min(evaluator.graph.num_ops, 2 * min(evaluator.graph.num_groups, MAX_ENCODED_GROUPS))
