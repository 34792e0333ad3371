"""Placeto's loop, with any encoder."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from laplacer.errors import LaplacerError
from laplacer.placers.protocol import SearchPlacer
from laplacer.rl.episodes import NodeGraph
from laplacer.rl.stepwise_settings import StepwiseSettings
from laplacer.search import Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.coarsen import coarse_labels, coarsening_seconds
from laplacer.search.reordering import ending_with_orders

if TYPE_CHECKING:
    from torch import nn

    from laplacer.rl.stepwise_encoders import StateEncoder

_MOST_NODES = 2000  # an episode's cost grows with the square
_SLACK = 1.5  # a graph this close to `groups` was coarsened already, or gains little by it


EncoderName = Literal["placeto", "graphsage", "pgnn", "none", "gat", "lpca", "lpca_gat"]
Encoder = EncoderName | Callable[..., Any]


class _NamedEncoder(str):
    """A name that also makes its module, since `Placeto.encoder(in_channels, out_channels)` is promised."""

    def __call__(self, in_channels: int, out_channels: int) -> "nn.Module":
        from laplacer.rl.stepwise_encoders import make_encoder

        return make_encoder(self, in_channels, out_channels)


@dataclass(frozen=True, kw_only=True)
class Placeto(StepwiseSettings, SearchPlacer):
    """Placeto (Addanki et al. 2019): re-places one group per step, and learns from the drop in time.

    `encoder` is a name, an `nn.Module`, or a function of `in_channels` and `out_channels` that makes one.
    """

    name = "placeto"
    groups: Annotated[int, Field(ge=1, le=1000)] = 100  # a larger graph is coarsened to this many
    encoder: Encoder = _NamedEncoder("placeto")
    reorder: bool = False  # anneal the order of the best plan

    def __post_init__(self) -> None:
        settings = vars(self)
        if isinstance(self.encoder, _NamedEncoder):
            settings["encoder"] = str(self.encoder)
        super().__post_init__()
        if isinstance(self.encoder, str):
            settings["encoder"] = _NamedEncoder(self.encoder)
        if self._has_encoder_method():
            del settings["encoder"]  # it would hide the method

    def _has_encoder_method(self) -> bool:
        """A subclass may define `encoder` as a method. Its module then gets x as Placeto's own does."""
        return inspect.isfunction(type(self).encoder)

    def _state_encoder(self, nodes: NodeGraph) -> "StateEncoder":
        from laplacer.rl.stepwise_encoders import STACKED, BatchEncoder, StackedEncoder

        encoder: Any = self.encoder
        is_stacked = encoder in STACKED if isinstance(encoder, str) else self._has_encoder_method()
        return (StackedEncoder if is_stacked else BatchEncoder)(encoder, nodes, self.channels)

    def load(self) -> None:
        import torch

        torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # the first optimizer imports torch's compiler
        import_module("laplacer.rl.stepwise_trainer")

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
        with ending_with_orders(search, self.reorder):
            train(search, nodes, partial(self._state_encoder, nodes), self)


@dataclass(frozen=True, kw_only=True)
class PlacetoGraphSAGE(Placeto):
    """Placeto's loop with a GraphSAGE encoder (Mitropolitsky et al. 2020)."""

    name = "graphsage"
    encoder: Encoder = _NamedEncoder("graphsage")


@dataclass(frozen=True, kw_only=True)
class PlacetoPGNN(Placeto):
    """Placeto's loop with a position-aware encoder (Mitropolitsky et al. 2020)."""

    name = "pgnn"
    encoder: Encoder = _NamedEncoder("pgnn")
