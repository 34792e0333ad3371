"""The computation graph: how it is changed, saved and converted."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.errors import LaplacerError
from laplacer.problem.cluster import Cluster
from laplacer.problem.columns import as_tuple, check_length
from laplacer.problem.conversions import from_networkx, to_networkx
from laplacer.problem.files import PathLike, located, read_json
from laplacer.problem.graph_data import MAX_OPS as MAX_OPS
from laplacer.problem.graph_data import GraphData
from laplacer.problem.graph_file import graph_fields, write_graph
from laplacer.problem.microbatches import split_batch
from laplacer.problem.repeated_blocks import RepeatedBlock, find_repeated_blocks

if TYPE_CHECKING:
    import networkx as nx
    from torch_geometric.data import Data


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph(GraphData):
    """Ops, tensors and who reads what. `GraphBuilder` and `from_networkx` make one from names.

    `GraphData` lists the fields.
    """

    def merge_groups(self, labels: ArrayLike) -> "Graph":
        """The same ops and tensors, with groups of equal label joined into one."""
        check_length("labels", np.size(labels), self.num_groups)
        return self._changed(group_of=np.ravel(labels)[self.whole.group_of])

    def pin(self, name: str, device: int) -> "Graph":
        """A copy in which this op's group, or every group in this module, must be on `device`."""
        return self._changed(pinned={**self.pinned, **dict.fromkeys(self._ops_called(name), device)})

    def bar(self, name: str, devices: int | Iterable[int]) -> "Graph":
        """A copy in which this op's group, or every group in this module, stays off `devices`."""
        added = as_tuple(devices)
        bars = {op: (*self.barred.get(op, ()), *added) for op in self._ops_called(name)}
        return self._changed(barred={**self.barred, **bars})

    def _changed(self, **columns: Any) -> "Graph":
        return replace(self.whole, **columns).split_batch(self.microbatches)

    def _ops_called(self, name: str) -> list[str]:
        inside = zip(self.op_names, self.modules, strict=True)
        ops = [op for op, module in inside if f"{module}.".startswith(f"{name}.")]
        if not ops and name not in self.op_index:
            outer = [
                module.partition(f".{name}")[0] for module in self.modules if f".{name}." in f"{module}."
            ]
            if outer:
                whole = f"{min(outer, key=len)}.{name}"
                raise LaplacerError(
                    f"{self.name} has no module {name!r}. Give its whole path, as in {whole!r}."
                )
        return ops if ops and name not in self.op_index else [self.op_names[self.index_of(name)]]

    def split_batch(self, microbatches: int) -> "Graph":
        """Every op and tensor once per micro-batch; op `i` of micro-batch `m` is `m * num_ops + i`."""
        return split_batch(self.whole, microbatches)

    @cached_property
    def repeated_blocks(self) -> tuple[RepeatedBlock, ...]:
        """The blocks that occur several times, such as a transformer's layers, as ops of `whole`."""
        return self.split_from.repeated_blocks if self.split_from else find_repeated_blocks(self)

    def save(self, path: PathLike) -> None:
        """Write a graph file: JSON, packed if the name ends in `.gz`."""
        write_graph(self.whole, path)

    @staticmethod
    def from_networkx(digraph: "nx.DiGraph") -> "Graph":
        """One op per node, in node order, from the attributes `seconds`, `output_bytes` and others."""
        return from_networkx(digraph, Graph)

    def to_networkx(self) -> "nx.DiGraph":
        return to_networkx(self.whole)

    def to_pyg(self, cluster: Cluster | None = None) -> "Data":
        """With a cluster, the `Data` that a policy's encoder gets. Without, a node for each op."""
        from laplacer.rl import pyg

        return pyg.by_op(self) if cluster is None else pyg.as_encoders_get_it(self, cluster)

    def __repr__(self) -> str:
        return (
            f"Graph({self.name!r}, {self.num_ops} ops, {self.num_groups} groups, {self.num_tensors} tensors)"
        )


def graph_from_dict(data: Any) -> Graph:
    """The graph in a graph file's parsed content."""
    return Graph(**graph_fields(data))


def read_graph(path: PathLike) -> Graph:
    data = read_json(path)
    with located(path):
        return graph_from_dict(data)
