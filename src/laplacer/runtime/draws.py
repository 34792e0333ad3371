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
    """Draw the seed of one call. It takes one number, so ranks that were seeded alike stay in step."""
    with disable_dispatch_modes() if current_dispatch_mode() else nullcontext():
        return int(torch.randint(2**62, (), device="cpu"))


def stream_numbers(program: Program) -> dict[Op, int]:
    """Number the random ops. A checkpoint's second run of an op gets the number of the first."""
    numbers: dict[Op, int] = {}
    for op in program.ops:
        if op.is_random:
            numbers[op] = numbers.get(op.replays or op, len(numbers))
    return numbers


def op_seeds(numbers: dict[Op, int], seed: int, part: int) -> dict[Op, int]:
    """Each random op's seed in one part. Noise that all samples share is the same in all parts."""
    return {op: hash((seed, number, part if op.has_rows else -1)) for op, number in numbers.items()}


def seeded(
    device: torch.device, seed: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` with the device's generator set to `seed`, and then restore the generator.

    Most random ops take no generator of their own.
    """
    is_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator
    with _one_draw:
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            return function(*args, **kwargs)
        finally:
            generator.set_state(state)
