"""A graph made small enough to compare, in the same way whatever cluster it is placed on."""

from dataclasses import replace
from typing import NamedTuple

import networkx as nx

from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Ints
from laplacer.search.coarsen import coarsen
from laplacer.similarity.groups import group_graph, nominal_seconds

SKETCH_GROUPS = 48


class Sketch(NamedTuple):
    nodes: nx.Graph  # what `placement_kernel` compares
    node_of: Ints  # for each op


def sketch(graph: Graph, groups: int = SKETCH_GROUPS) -> Sketch:
    """Coarsen with no regard to memory, pins and bars, so that equal graphs get equal sketches."""
    whole = graph.whole
    plain = replace(whole, seconds=nominal_seconds(whole), kind_seconds={}, pinned={}, barred={})
    coarse = coarsen(plain, Cluster([{"memory": 1e18}] * 2, {"bandwidth": 1e10, "latency": 0}), groups)
    return Sketch(group_graph(coarse), coarse.group_of)
