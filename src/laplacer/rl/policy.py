"""The placement policy: an encoder, and heads that turn embeddings into weights for devices and order."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from laplacer.rl.features import FEATURES
from laplacer.rl.instance import Instance
from laplacer.rl.node_features import NODE_FEATURES
from laplacer.rl.order_features import ORDER_FEATURES
from laplacer.rl.outside_encoder import EncoderFactory, OutsideEncoder

WIDTH = 32
_GAIN = 4.0  # useful weights are several units large; Adam's steps are not


class Weights(NamedTuple):
    devices: Tensor  # (groups, features) for the decoder
    order: Tensor  # (ops, features) for the sequencer


class _Head(nn.Sequential):
    """Untrained, it gives every node the `prior` weights."""

    prior: Tensor

    def __init__(self, width: int, prior: Mapping[str, float]) -> None:
        output = nn.Linear(2 * WIDTH, len(prior))
        super().__init__(nn.LayerNorm(width), nn.Linear(width, 2 * WIDTH), nn.ReLU(), output)
        self.register_buffer("prior", torch.tensor(list(prior.values())))
        self.forget()

    def forget(self) -> None:
        for parameter in self[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, embeddings: Tensor) -> Tensor:
        weights: Tensor = self.prior + _GAIN * super().forward(embeddings)
        return weights


class Policy(nn.Module):
    """Knows nothing of the number of devices. It is in eval mode, but while it is being trained."""

    seconds_per_node = 0.0  # that an outside encoder was found to take

    def __init__(self, encoder: EncoderFactory | nn.Module, example: Instance | None = None) -> None:
        """An encoder from outside needs an `example`, to be tried on."""
        super().__init__()
        self.encoder: nn.Module
        if example is None:
            self.encoder, width = encoder(in_channels=NODE_FEATURES, out_channels=WIDTH), WIDTH
        else:
            self.encoder = OutsideEncoder(encoder, example.data, WIDTH)
            width = self.encoder.width
        self.device_head, self.order_head = _Head(width, FEATURES), _Head(width, ORDER_FEATURES)
        self.eval()

    def forward(self, instance: Instance) -> Weights:
        is_outside = isinstance(self.encoder, OutsideEncoder)
        embeddings = self.encoder(instance.data if is_outside else instance.tensors)
        of_group, of_op = (
            nodes.to(embeddings.device) for nodes in (instance.node_of_group, instance.node_of_op)
        )
        return Weights(
            self.device_head(embeddings.index_select(0, of_group)),
            self.order_head(embeddings).index_select(0, of_op),
        )


@contextmanager
def in_training(network: nn.Module) -> Iterator[None]:
    """Inside, an encoder's dropout is on and its running statistics move."""
    network.train()
    try:
        yield
    finally:
        network.eval()


@contextmanager
def isolated_torch(seed: int) -> Iterator[None]:
    """Seeded, with gradients on, and leaving the caller's generator and thread count as they were."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)  # the network is small, and the decoder has the other cores
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(before)
