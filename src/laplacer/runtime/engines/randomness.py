"""Random numbers. Ranks that do the same work draw the same ones, and all other work draws its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _generators(device: torch.device) -> list[torch.Generator]:
    own = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *own]


def reseed(device: torch.device, *keys: int) -> None:
    for generator in _generators(device):
        generator.manual_seed(hash(keys) % 2**63)


def present_seed() -> int:
    """The generator's seed. A recomputation restores it, so seeds that are made from it repeat there."""
    return torch.default_generator.initial_seed()


@contextmanager
def own_stream(device: torch.device, *keys: int) -> Iterator[None]:
    """Seed the generators from `keys`, and restore them afterwards, so that ranks stay in step."""
    states = {generator: generator.get_state() for generator in _generators(device)}
    reseed(device, *keys)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
