"""Placeto, and the two variants of it that swap its encoder."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from laplacer.errors import LaplacerError
from laplacer.placers.protocol import SearchPlacer
from laplacer.rl.episodes import NodeGraph
from laplacer.rl.stepwise_settings import StepwiseSettings
from laplacer.search import Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.coarsen import coarse_labels, coarsening_seconds
from laplacer.search.pipeline import ending_with_schedules

if TYPE_CHECKING:
    from torch import nn

_MOST_NODES = 2000  # an episode's cost grows with the square
_SLACK = 1.5  # a graph this close to `groups` was coarsened already, or gains little by it


@dataclass(frozen=True, kw_only=True)
class Placeto(StepwiseSettings, SearchPlacer):
    """Placeto (Addanki et al. 2019): re-places one group per step, and learns from the drop in time."""

    name = "placeto"
    groups: Annotated[int, Field(ge=1, le=1000)] = 100  # a larger graph is coarsened to this many

    def encoder(self, in_channels: int, out_channels: int) -> "nn.Module":
        from laplacer.rl.stepwise_policy import TwoWayMessages

        return TwoWayMessages(in_channels, out_channels)

    def load(self) -> None:
        import torch

        torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # the first optimizer imports torch's compiler
        for module in ("rl.stepwise_trainer", "nn.graphsage", "nn.pgnn"):
            import_module(f"laplacer.{module}")

    def run(self, search: Search) -> None:
        from laplacer.rl.stepwise_trainer import train

        evaluator = search.evaluator
        if not search.may_begin("the policy", coarsening_seconds(evaluator)):
            fall_back_if_cut_short(search)
            return
        labels = (
            coarse_labels(evaluator, self.groups)
            if evaluator.graph.num_groups > _SLACK * self.groups
            else None
        )
        nodes = NodeGraph(evaluator, labels)
        if nodes.num_nodes > _MOST_NODES:
            raise LaplacerError(
                f"{self.name} takes at most {_MOST_NODES:,} groups, and memory, pins and bars keep "
                f"{nodes.num_nodes:,} of {evaluator.graph.name}'s apart. "
                "Use placer=lpca_gat or placer=anneal."
            )
        with ending_with_schedules(search):
            train(search, nodes, self.encoder, self)


@dataclass(frozen=True, kw_only=True)
class PlacetoGraphSAGE(Placeto):
    """Placeto's loop with a GraphSAGE encoder (Mitropolitsky et al. 2020)."""

    name = "graphsage"

    def encoder(self, in_channels: int, out_channels: int) -> "nn.Module":
        from laplacer.nn.graphsage import GraphSAGE

        return GraphSAGE(in_channels, out_channels)


@dataclass(frozen=True, kw_only=True)
class PlacetoPGNN(Placeto):
    """Placeto's loop with a position-aware encoder (Mitropolitsky et al. 2020)."""

    name = "pgnn"

    def encoder(self, in_channels: int, out_channels: int) -> "nn.Module":
        from laplacer.nn.pgnn import PGNN

        return PGNN(in_channels, out_channels, anchor_sets=8)
