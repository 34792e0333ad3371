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
    """It is part of the state that a recomputation restores, so seeds made from it repeat there."""
    return torch.default_generator.initial_seed()


@contextmanager
def own_stream(device: torch.device, *keys: int) -> Iterator[None]:
    """The caller's generators are left as they were, and so stay in step on ranks that were seeded alike."""
    states = {generator: generator.get_state() for generator in _generators(device)}
    reseed(device, *keys)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
