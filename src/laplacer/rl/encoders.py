"""The encoders that the policy can use: ours, its parts alone, and the rivals'."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from laplacer.nn.fused.gat import FusedHeteroGAT
from laplacer.nn.fused.index import HeteroIndex
from laplacer.nn.graphsage import GraphSAGE
from laplacer.nn.pgnn import PGNN
from laplacer.rl.graph_tensors import GraphTensors
from laplacer.rl.node_features import EDGE_FEATURES, RELATIONS
from laplacer.rl.outside_encoder import EncoderFactory

EncoderName = Literal["none", "gat", "lpca", "lpca_gat", "graphsage", "pgnn"]


class PlacementEncoder(nn.Module):
    """LPCA-GAT with typed edges: attention over each relation in both directions, fused into one pass.

    With no `components` it is a plain GAT, with no `layers` LPCA alone, and with neither a linear map.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        components: int,
        layers: int,
        relations: Sequence[str],
        edge_dim: int,
        heads: int,
    ) -> None:
        super().__init__()
        self.components = components
        self.edge_types = [
            ("op", f"{name} {way}", "op") for name in relations for way in ("along", "against")
        ]
        self.embed = nn.Linear(in_channels + components, out_channels)
        self.attention = nn.ModuleList(
            FusedHeteroGAT(
                (["op"], self.edge_types), out_channels, out_channels // heads, heads, edge_dim=edge_dim
            )
            for _ in range(layers)
        )

    def forward(self, data: GraphTensors) -> Tensor:
        hidden: Tensor = self.embed(torch.cat([data.x, data.lpca[:, : self.components]], dim=1))
        for layer in self.attention:
            hidden = hidden + 0.5 * layer(hidden.relu(), *self._indexed(data))
        return hidden

    def _indexed(self, data: GraphTensors) -> tuple[HeteroIndex, Tensor]:
        """Edges are selected once, on the CPU, and kept with the graph."""
        if not hasattr(data, "_fused"):
            chosen = [data.edge_type == number // 2 for number in range(len(self.edge_types))]
            ends = [data.edge_index[:, mask].roll(number % 2, 0).cpu() for number, mask in enumerate(chosen)]
            layer: FusedHeteroGAT = self.attention[0]  # type: ignore[assignment]
            index = layer.prepare({"op": len(data.x)}, dict(zip(self.edge_types, ends, strict=True)))
            data._fused = index.to(data.x.device), torch.cat([data.edge_attr[mask] for mask in chosen])
        fused: tuple[HeteroIndex, Tensor] = data._fused
        return fused


def encoder_named(
    name: str,
    components: int,
    layers: int = 2,
    relations: Sequence[str] = RELATIONS,
    edge_dim: int = EDGE_FEATURES,
    heads: int = 4,
) -> EncoderFactory:
    """The defaults are the decoder's."""
    if name in ("graphsage", "pgnn"):
        return GraphSAGE if name == "graphsage" else PGNN
    return partial(
        PlacementEncoder,
        components=components * ("lpca" in name),
        layers=layers * ("gat" in name),
        relations=relations,
        edge_dim=edge_dim,
        heads=heads,
    )
