"""Laplacian PCA, graph encoders and fused heterogeneous layers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laplacer.nn.fused.gat import FusedHeteroGAT as FusedHeteroGAT
    from laplacer.nn.fused.prefetch import prefetch as prefetch
    from laplacer.nn.fused.rgcn import FusedRGCN as FusedRGCN
    from laplacer.nn.gat import GAT as GAT
    from laplacer.nn.graphsage import GraphSAGE as GraphSAGE
    from laplacer.nn.lpca_gat import LPCAGAT as LPCAGAT
    from laplacer.nn.pgnn import PGNN as PGNN
    from laplacer.nn.spectral import lpca as lpca

# Names load on first use: PyG takes seconds to import, and most of these do not need it.
_HOMES = {
    "FusedHeteroGAT": "fused.gat",
    "FusedRGCN": "fused.rgcn",
    "GAT": "gat",
    "GraphSAGE": "graphsage",
    "LPCAGAT": "lpca_gat",
    "PGNN": "pgnn",
    "lpca": "spectral",
    "prefetch": "fused.prefetch",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'laplacer.nn' has no attribute {name!r}")
    return getattr(import_module(f"laplacer.nn.{_HOMES[name]}"), name)
