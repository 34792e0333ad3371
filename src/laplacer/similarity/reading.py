"""From users' graphs to checked arrays of numbers."""

import math
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats
from laplacer.similarity.base_kernels import BaseKernel, KroneckerDelta, SquareExponential
from laplacer.similarity.groups import group_graph


class Arcs(NamedTuple):
    """A graph with each edge in both directions, and a self-loop once."""

    node_features: np.ndarray  # (nodes, features)
    row: np.ndarray  # (arcs,)
    column: np.ndarray
    weight: np.ndarray
    features: np.ndarray  # (arcs, features)


class Attributes:
    """Turns the attributes of nodes, or of edges, into columns that the solvers compare.

    Labels come first, as whole numbers, with each one's `h` in `mismatch`. The other columns are
    scaled so that their kernel is exp(-(a - b)²). Only the `default` kernel reads a missing attribute as 0.
    """

    def __init__(
        self, what: str, given: Mapping[str, BaseKernel] | None, default: Mapping[str, BaseKernel]
    ) -> None:
        kernels = default if given is None else given
        if not isinstance(kernels, Mapping) or not all(isinstance(k, BaseKernel) for k in kernels.values()):
            raise LaplacerError(
                f"{what}_kernel is {given!r}. Give a dict from attribute names to KroneckerDelta(h) "
                "or SquareExponential(length_scale)."
            )
        self.what, self.required = what, kernels != default
        self.kernels = dict(sorted(kernels.items(), key=lambda item: isinstance(item[1], SquareExponential)))
        self.mismatch = [k.h for k in self.kernels.values() if isinstance(k, KroneckerDelta)]
        self._codes: dict[Hashable, int] = {}

    def read(self, items: list[tuple[Any, Mapping[str, Any]]], graph: str) -> Floats:
        columns = [[self._number(name, *item, graph) for item in items] for name in self.kernels]
        return np.array(columns, float).reshape(len(columns), len(items)).T

    def _number(self, name: str, item: Any, attributes: Mapping[str, Any], graph: str) -> float:
        if self.required and name not in attributes:
            remedy = suggest(str(name), map(str, attributes)) if attributes else "Set it, or leave it out."
            raise LaplacerError(f"{graph}: {self.what} {item!r} has no attribute {name!r}. {remedy}")
        kernel, value = self.kernels[name], attributes.get(name, 0)
        if isinstance(kernel, SquareExponential):
            if isinstance(value, Real) and math.isfinite(value):
                return float(value) / (math.sqrt(2) * kernel.length_scale)
            remedy = "Give a finite number."
        elif isinstance(value, Hashable) and value == value:
            return self._codes.setdefault(value, len(self._codes))
        else:
            remedy = "Give a hashable label that is not NaN."
        raise LaplacerError(f"{graph}: {self.what} {item!r} has {name}={value!r}. {remedy}")


def read_graph(graph: Graph | nx.Graph, name: str, nodes: Attributes, edges: Attributes) -> Arcs:
    """Nodes are numbered in the graph's own order. Directions are ignored."""
    if isinstance(graph, Graph):
        graph = group_graph(graph)
    if not isinstance(graph, nx.Graph):
        raise LaplacerError(f"{name} is of type {type(graph).__name__}. Give a networkx graph or a Graph.")
    if not len(graph):
        raise LaplacerError(f"{name} has no nodes. Leave it out.")
    number = {node: index for index, node in enumerate(graph)}
    links: dict[tuple[int, ...], tuple[Any, Mapping[str, Any]]] = {}
    for u, v, attributes in graph.edges(data=True):
        ends = tuple(sorted((number[u], number[v])))
        if ends in links:
            raise LaplacerError(
                f"{name} has two edges between {u!r} and {v!r}. Merge them, as nx.Graph does."
            )
        weight = attributes.get("weight", 1)
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise LaplacerError(
                f"{name}: edge {(u, v)!r} has weight={weight!r}. Give a finite number, 0 or more."
            )
        if weight:
            links[ends] = ((u, v), attributes)
    low, high = np.array(list(links), np.int64).reshape(-1, 2).T
    weights = np.array([attributes.get("weight", 1) for _, attributes in links.values()], float)
    edge = np.concatenate([np.arange(len(low)), np.flatnonzero(low != high)])
    return Arcs(
        node_features=nodes.read(list(graph.nodes(data=True)), name),
        row=np.concatenate([low, high[low != high]]),
        column=np.concatenate([high, low[low != high]]),
        weight=weights[edge],
        features=edges.read(list(links.values()), name)[edge],
    )
