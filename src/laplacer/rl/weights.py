"""Taking a network's weights out and putting them back, whatever an outside encoder holds."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from laplacer.errors import LaplacerError


def weights_of(network: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Parameters and buffers. A lazy layer that is never called has none."""
    state = network.state_dict(prefix=prefix)
    for name, value in state.items():
        if not isinstance(value, Tensor) or not (is_lazy(value) or value.layout == torch.strided):
            raise LaplacerError(
                f"the encoder's {name.partition('.module.')[2]} is no dense tensor, and a policy file holds "
                "only those. Make it one, or keep it out of the encoder's state_dict."
            )
    return {name: value for name, value in state.items() if not is_lazy(value)}


def buffers_of(network: nn.Module) -> list[Tensor]:
    return [buffer for buffer in network.buffers() if not is_lazy(buffer)]


def difference(network: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    """The first reason why a file's `weights` are not this network's."""
    own = weights_of(network)
    for name in sorted({**own, **weights}, key=lambda name: ".module." not in name):  # the encoder first
        label = name.partition(".module.")[2] or name
        if name not in own or name not in weights:
            return f"{label} is only in the {'encoder' if name in own else 'file'}"
        if own[name].shape != weights[name].shape:
            return f"{label} has shape {tuple(own[name].shape)}, and {tuple(weights[name].shape)} in the file"
    return None


def restore(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    lazy = {name: value for name, value in network.state_dict().items() if is_lazy(value)}
    network.load_state_dict({**lazy, **weights})


def part(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
