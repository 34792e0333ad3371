"""The encoder of Han et al. (The Computer Journal 68(2), doi:10.1093/comjnl/bxae102)."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from laplacer.errors import LaplacerError
from laplacer.nn.checks import check_counts, check_features, edges_of, graphs_of
from laplacer.nn.gat import GAT
from laplacer.nn.spectral import Reading, lpca


class LPCAGAT(nn.Module):
    """A GAT over node features and LPCA positions, for any PyG `Data` or `Batch`.

        embeddings = GAT([x, p]) + W p,    p = the LPCA scores, each column scaled to unit variance

    Positions come from `data.lpca` where that is set. Otherwise they are computed for each graph of
    the batch, and kept for as long as the same edges come back.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int = 8,
        reading: Reading = "smooth",
        num_layers: int = 2,
        heads: int = 4,
        edge_dim: int | None = None,
    ) -> None:
        super().__init__()
        check_counts(0, in_channels=in_channels, k=k)
        self.in_channels, self.k, self.reading = in_channels, k, reading
        self.gat = GAT(in_channels + k, out_channels, num_layers, heads, edge_dim)
        self.skip = nn.Linear(k, out_channels, bias=False)
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, data: Data) -> Tensor:
        positions = self._positions(data).to(self.skip.weight)  # (nodes, k)
        x = (
            torch.cat([check_features(data.x, self.in_channels), positions], 1)
            if self.in_channels
            else positions
        )
        embeddings: Tensor = self.gat(data, x) + self.skip(positions)
        return embeddings

    @torch.inference_mode(False)  # what validation leaves in the cache must serve training too
    def _positions(self, data: Data) -> Tensor:
        if "lpca" in data:
            given: Tensor = data.lpca
            if given.shape[1:] != (self.k,):
                raise LaplacerError(f"data.lpca has shape {tuple(given.shape)}. Give k = {self.k} columns.")
            return given
        edges = edges_of(data).cpu()
        bounds = data.ptr.cpu() if "ptr" in data else torch.tensor([0, data.num_nodes])
        if not (self._latest and self._latest[0].equal(edges) and self._latest[1].equal(bounds)):
            graphs = graphs_of(data, data.num_nodes)
            parts = [lpca(own, count, self.k, self.reading) for _, count, own in graphs]
            scaled = [nn.functional.normalize(part, dim=0) * len(part) ** 0.5 for part in parts]
            self._latest = edges.clone(), bounds, torch.cat(scaled)
        return self._latest[2]
