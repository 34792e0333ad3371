"""The PyG `Data` that laplacer hands out."""

from typing import Any

from torch import Tensor
from torch_geometric.data import Data


class GroupedData(Data):
    """`group` numbers each node's group. In a `Batch` the numbers go on from one graph to the next."""

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        return int(value.max()) + 1 if key == "group" else super().__inc__(key, value, *args, **kwargs)

    @property
    def batch(self) -> Tensor:
        """Zeros for one graph, where PyG has None, so that an encoder may always index by it."""
        numbers: Tensor = self["batch"] if "batch" in self else self.edge_index.new_zeros(self.num_nodes)
        return numbers

    @batch.setter
    def batch(self, numbers: Tensor) -> None:
        self["batch"] = numbers
