"""Random numbers: each random op of each part of a batch has a stream of its own, from one seed a call."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from laplacer.sources.tracing.program import Op, Program
from laplacer.sources.tracing.torch_internals import current_dispatch_mode, disable_dispatch_modes

_one_draw = threading.Lock()  # CPU devices share a generator


def call_seed() -> int:
    """One number from the default generator, which so stays in step on ranks that were seeded alike."""
    with disable_dispatch_modes() if current_dispatch_mode() else nullcontext():
        return int(torch.randint(2**62, (), device="cpu"))


def stream_numbers(program: Program) -> dict[Op, int]:
    """A checkpoint's second run of an op draws what the first did."""
    numbers: dict[Op, int] = {}
    for op in program.ops:
        if op.is_random:
            numbers[op] = numbers.get(op.replays or op, len(numbers))
    return numbers


def op_seeds(numbers: dict[Op, int], seed: int, part: int) -> dict[Op, int]:
    """Noise that all samples share, such as noise on a weight, is the same in all parts."""
    return {op: hash((seed, number, part if op.has_rows else -1)) for op, number in numbers.items()}


def seeded(
    device: torch.device, seed: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Most random ops take no generator, so the device's own is lent to them, and then put back."""
    is_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
    with _one_draw:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            return function(*args, **kwargs)
        finally:
            generator.set_state(state)
