"""The settings of Placeto's loop, apart from the trainer so that reading them does not import torch."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from laplacer.problem.units import Amount, Positive


@dataclass(frozen=True, kw_only=True)
class StepwiseSettings:
    learn: bool = True  # false plays the untrained policy for the whole budget
    episodes: Annotated[int, Field(ge=1)] | None = None  # stop after this many
    batch: Annotated[int, Field(ge=1, le=1024)] = 32  # episodes played in lockstep
    channels: Annotated[int, Field(ge=2, le=1024, multiple_of=2)] = 16  # of a node's embedding
    hidden: Annotated[int, Field(ge=1, le=4096)] = 32
    learning_rate: Positive = 0.01
    discount: Annotated[float, Field(ge=0, le=1)] = 0.9
    entropy: Amount = 0.15  # the bonus for exploring, at first, in mean times of a group
