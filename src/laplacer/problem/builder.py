"""Making a graph op by op, with names in place of indices."""

from typing import Any

from laplacer.problem.graph import Graph
from laplacer.problem.graph_rows import GraphRows, build_graph


class GraphBuilder(GraphRows):
    """Collects ops and tensors in any order; names are resolved by `build`."""

    def build(self, **fields: Any) -> Graph:
        """`fields` are the graph's own: `name`, `batch_size`, `info`, `pinned`, `barred`."""
        return build_graph(self, Graph, fields)
