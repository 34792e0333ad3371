"""A graph as the built-in encoders read it. They need nothing of PyG, which takes seconds to import."""

from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch

from laplacer.search import clock

if TYPE_CHECKING:
    from torch_geometric.data import Data


class GraphTensors(SimpleNamespace):
    """Tensors under the names that they would have in a PyG `Data`."""

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def to(self, device: torch.device | str) -> "GraphTensors":
        """In place, as `Data.to` is."""
        vars(self).update({name: value.to(device) for name, value in self._tensors().items()})
        return self

    def to_pyg(self) -> "Data":
        with clock.stopped():
            from laplacer.nn.grouped_data import GroupedData
        return GroupedData(**self._tensors())

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
