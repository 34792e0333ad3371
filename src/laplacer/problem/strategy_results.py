"""What a plan with a strategy holds beside it: where its parts go, what they need, and what lost to it."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, with_config

from laplacer.problem.strategy import Strategy
from laplacer.problem.units import Amount


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class StrategyLayout:
    """All that running a strategy needs apart from the model. Names are those of `named_modules`.

    Stage `s` has the next `stage_blocks[s]` of the `blocks`, and runs on pipeline rank `s % pipeline`. The
    first stage also has what the model runs before its blocks, and the last what it runs after them.
    """

    devices: list[list[list[int]]]  # by pipeline, data and tensor rank. Process i has the i-th lowest
    blocks: list[str]  # in the order of the forward pass
    # With tensor parallelism, the linear layers whose outputs are split, and those whose inputs are.
    column: list[str] = field(default_factory=list)
    row: list[str] = field(default_factory=list)
    # And the two that are split by vocabulary, with the loss. Both are empty if they stay whole.
    embedding: str = ""
    head: str = ""
    refusal: str = ""  # why the plan is a prediction that `apply` cannot run


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class MemoryParts:
    """The bytes on one device at its peak."""

    weights: Amount = 0.0
    gradients: Amount = 0.0
    optimizer: Amount = 0.0
    activations: Amount = 0.0
    cache: Amount = 0.0  # of keys and values

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations + self.cache


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Alternative:
    """A strategy that fits too, and was simulated in full."""

    strategy: Strategy
    step_time: Amount
    optimizer_time: Amount
    peak_memory: Amount  # of its fullest device
    reason: str  # why it lost


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class Generation:
    """The figures of generation, for a graph with `new_tokens`."""

    first_token_time: Amount
    tokens_per_second: Amount  # of the whole batch, once the first token is out
    largest_batch: int  # that fits with this plan
