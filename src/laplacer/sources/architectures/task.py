"""What a seed draws for every family, and the loss that ends a training step."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from laplacer.sources.example import Example

_T = TypeVar("_T")


class Draw(Random):
    """The random choices that make one network, seeded by its name."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.training = self.random() < 0.85
        # Without a backward pass, only the deep networks have enough ops.
        self.scale = self.uniform(0 if self.training else 0.7, 1)

    def pick(self, *options: _T) -> _T:
        return self.choice(options)

    def depth(self, low: int, high: int) -> int:
        """All depths of a network follow one scale, so that op counts spread out rather than average out."""
        return round(low + (high - low) * self.scale)


class Task(NamedTuple):
    network: nn.Module
    inputs: list[Tensor]
    targets: list[Tensor]  # one for each output: classes, or values to regress


def integers(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.long)


def _loss(output: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point():
        return nn.functional.mse_loss(output, target)
    if output.dim() == 3:  # a sequence has its classes last
        output, target = output.flatten(0, 1), target.flatten()
    return nn.functional.cross_entropy(output, target)


class _Step(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network, self.inputs = task.network, len(task.inputs)

    def forward(self, *batch: Tensor) -> Any:
        outputs = self.network(*batch[: self.inputs])
        if not self.training:
            return outputs
        pairs = zip(outputs if isinstance(outputs, list) else [outputs], batch[self.inputs :], strict=True)
        first, *others = (_loss(*pair) for pair in pairs)
        return sum(others, first)


def draw_example(name: str, build: Callable[[Draw], Task]) -> Example:
    draw = Draw(name)
    autocast = draw.pick("bfloat16", "float16") if draw.random() < 0.25 else None
    with torch.device("meta"):
        task = build(draw)
    args = (*task.inputs, *(task.targets if draw.training else ()))
    return Example(name, _Step(task).train(draw.training), args, training=draw.training, autocast=autocast)
