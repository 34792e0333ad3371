"""Reading the settings and weights of a PyG `HeteroConv` of `GATConv`s."""

from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.nn.fused.index import EdgeType, Metadata

_SHARED = ("out_channels", "heads", "concat", "negative_slope", "dropout")


def gat_settings(hetero: Any, metadata: Metadata | None) -> dict[str, Any]:
    """The arguments of the `FusedHeteroGAT` that equals `hetero`."""
    if not hasattr(getattr(hetero, "convs", None), "items"):
        raise LaplacerError(f"conv is a {type(hetero).__name__}. Give a HeteroConv of GATConvs.")
    convs = dict(hetero.convs.items())
    widths: dict[str, int] = {}
    for kind, conv in convs.items():
        _check_fusable(kind, conv)
        widths[kind[0]], widths[kind[2]] = (lin.weight.shape[1] for lin in _projections(conv))
    settings = {name: {getattr(conv, name) for conv in convs.values()} for name in _SHARED}
    settings["bias"] = {conv.bias is not None for conv in convs.values()}
    for name, values in settings.items():
        if len(values) != 1:
            raise LaplacerError(f"The relations differ in {name}: {sorted(values)}. Give all the same value.")
    node_types, edge_types = metadata or (list(widths), list(convs))
    if set(edge_types) != set(convs):
        raise LaplacerError(
            f"metadata and the HeteroConv differ in {set(edge_types) ^ set(convs)}. Leave metadata out."
        )
    return {name: values.pop() for name, values in settings.items()} | {
        "metadata": ([name for name in node_types if name in widths], edge_types),
        "in_channels": widths,
        "edge_dim": {kind: conv.lin_edge.weight.shape[1] for kind, conv in convs.items() if conv.edge_dim},
        "add_self_loops": [kind for kind, conv in convs.items() if conv.add_self_loops],
        "bipartite": [kind for kind, conv in convs.items() if conv.lin is None],
        "aggr": hetero.aggr,
    }


@torch.no_grad()
def copy_gat_weights(hetero: Any, layer: Any) -> None:
    for r, kind in enumerate(layer.edge_types):
        conv = hetero.convs[kind]
        matrices = {"weight": _projections(conv)[0], "weight_dst": conv.lin_dst, "weight_edge": conv.lin_edge}
        for name, lin in matrices.items():
            if lin is not None:
                getattr(layer, name)[r, : lin.weight.shape[1]] = lin.weight.T
        for name in ("att_src", "att_dst", "att_edge", "bias"):
            if getattr(conv, name) is not None:
                getattr(layer, name)[r] = getattr(conv, name)


def _projections(conv: Any) -> tuple[Any, Any]:
    return (conv.lin_src, conv.lin_dst) if conv.lin is None else (conv.lin, conv.lin)


def _check_fusable(kind: EdgeType, conv: Any) -> None:
    from torch_geometric.nn import GATConv  # slow to import, and whoever has a conv has paid for it

    if not isinstance(conv, GATConv):
        raise LaplacerError(f"Relation {kind} has a {type(conv).__name__}. Only GATConv can be fused here.")
    if any(torch.nn.parameter.is_lazy(parameter) for parameter in conv.parameters()):
        raise LaplacerError(f"The GATConv of {kind} has no weights yet. Run the HeteroConv once first.")
    supported = {
        "residual": not conv.residual,
        "aggr": conv.aggr in ("add", "sum"),
        "flow": conv.flow == "source_to_target",
        "fill_value": conv.fill_value == "mean" or not (conv.add_self_loops and conv.edge_dim),
    }
    for name, fine in supported.items():
        if not fine:
            raise LaplacerError(
                f"The GATConv of {kind} has {name}={getattr(conv, name)!r}, which is not fused. "
                "Leave it at its default."
            )
