"""The encoders that the policy can use: ours, its parts alone, and the rivals'."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from laplacer.nn.fused.gat import FusedHeteroGAT
from laplacer.nn.fused.index import HeteroIndex
from laplacer.nn.graphsage import GraphSAGE
from laplacer.nn.pgnn import PGNN
from laplacer.rl.node_features import EDGE_FEATURES, RELATIONS

EncoderName = Literal["none", "gat", "lpca", "lpca_gat", "graphsage", "pgnn"]
EncoderFactory = Callable[..., nn.Module]  # called with `in_channels` and `out_channels`
_EDGE_TYPES = [("op", f"{relation} {way}", "op") for relation in RELATIONS for way in ("along", "against")]
_HEADS = 4


class PlacementEncoder(nn.Module):
    """LPCA-GAT with typed edges: attention over each relation in both directions, fused into one pass.

    With no `components` it is a plain GAT, with no `layers` LPCA alone, and with neither a linear map.
    """

    def __init__(self, in_channels: int, out_channels: int, components: int, layers: int) -> None:
        super().__init__()
        self.components = components
        self.embed = nn.Linear(in_channels + components, out_channels)
        self.attention = nn.ModuleList(
            FusedHeteroGAT(
                (["op"], _EDGE_TYPES), out_channels, out_channels // _HEADS, _HEADS, edge_dim=EDGE_FEATURES
            )
            for _ in range(layers)
        )

    def forward(self, data: Data) -> Tensor:
        hidden: Tensor = self.embed(torch.cat([data.x, data.lpca[:, : self.components]], dim=1))
        for layer in self.attention:
            hidden = hidden + 0.5 * layer(hidden.relu(), *self._indexed(data))
        return hidden

    def _indexed(self, data: Data) -> tuple[HeteroIndex, Tensor]:
        """Edges are selected once, on the CPU, and kept with the graph."""
        if not hasattr(data, "_fused"):
            chosen = [data.edge_type == number // 2 for number in range(len(_EDGE_TYPES))]
            ends = [data.edge_index[:, mask].roll(number % 2, 0).cpu() for number, mask in enumerate(chosen)]
            layer: FusedHeteroGAT = self.attention[0]  # type: ignore[assignment]
            index = layer.prepare({"op": len(data.x)}, dict(zip(_EDGE_TYPES, ends, strict=True)))
            data._fused = index.to(data.x.device), torch.cat([data.edge_attr[mask] for mask in chosen])
        fused: tuple[HeteroIndex, Tensor] = data._fused
        return fused


def encoder_named(name: str, components: int) -> EncoderFactory:
    if name in ("graphsage", "pgnn"):
        return GraphSAGE if name == "graphsage" else PGNN
    return partial(PlacementEncoder, components=components * ("lpca" in name), layers=2 * ("gat" in name))
