"""An encoder that the user wrote, held to the contract that every loop relies on."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from laplacer.errors import LaplacerError

if TYPE_CHECKING:
    from torch_geometric.data import Data

EncoderFactory = Callable[..., nn.Module]  # called with `in_channels` and `out_channels`


class OutsideEncoder(nn.Module):
    """From a PyG `Data` or `Batch` to float32 embeddings, `(nodes, width)`. The width is the user's choice.

    `source` makes the module, or is a finished one, which is copied. It is tried on `example` at once,
    which also gives lazy layers their weights.
    """

    def __init__(self, source: EncoderFactory | nn.Module, example: "Data", out_channels: int) -> None:
        super().__init__()
        if isinstance(source, nn.Module):
            self.module = copy.deepcopy(source)
        else:
            self.module = _made_by(source, example.x.shape[1], out_channels)
        self.width = _embedding_width(self.module.eval(), example, isinstance(source, nn.Module))
        self.train()

    def forward(self, data: "Data") -> Tensor:
        embeddings: Tensor = self.module(copy.copy(data))  # it may assign to `data.x`, as PyG's models do
        return embeddings.float()


def _made_by(factory: EncoderFactory, in_channels: int, out_channels: int) -> nn.Module:
    try:
        encoder = factory(in_channels=in_channels, out_channels=out_channels)
    except TypeError as error:
        raise LaplacerError(
            f"the encoder could not be made ({error}). Let it take in_channels and out_channels, "
            f"or give a finished module for {in_channels} input features."
        ) from error
    if not isinstance(encoder, nn.Module):
        raise LaplacerError(f"the encoder is a {type(encoder).__name__}. Give a torch.nn.Module.")
    return encoder


def _embedding_width(encoder: nn.Module, example: "Data", is_finished: bool) -> int:
    name, (nodes, in_channels) = type(encoder).__name__, example.x.shape
    try:
        with torch.no_grad():
            embeddings = encoder(copy.copy(example))
    except (TypeError, AttributeError, NotImplementedError) as error:
        if not type(encoder).__module__.startswith(("torch.", "torch_geometric.")):
            raise  # the user's own code, whose traceback they need
        raise LaplacerError(
            f"{name} is no encoder ({error}). Give a module whose forward takes a PyG Data."
        ) from error
    except RuntimeError as error:
        if not is_finished:
            raise
        raise LaplacerError(
            f"{name} failed on {in_channels} input features ({error}). Give its class instead (in a config, "
            "with `_partial_: true`), and laplacer sets in_channels."
        ) from error
    if not isinstance(embeddings, Tensor) or embeddings.dim() != 2 or len(embeddings) != nodes:
        kind = "Data" if isinstance(embeddings, type(example)) else type(embeddings).__name__
        found = tuple(embeddings.shape) if isinstance(embeddings, Tensor) else kind
        raise LaplacerError(f"{name} returned {found}. Return a tensor of shape ({nodes}, width).")
    return embeddings.shape[1]
