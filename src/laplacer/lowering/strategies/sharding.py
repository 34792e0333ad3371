"""What `zero`, `shard_size` and `offload` mean for a step, as `fully_shard` runs them."""

from typing import NamedTuple


class Sharding(NamedTuple):
    """A rank owns 1 / `shards` of its weights, with their gradients and the optimizer's state."""

    shards: int
    offload: bool  # what it owns is on the host
    regathers: bool  # a block's weights are gathered for each pass, and not once in a step
    scatters_each: bool  # each micro-batch's gradients go to their owners at once, and are not kept whole

    @property
    def gathers(self) -> bool:
        return self.shards > 1 or self.offload


def sharding_of(zero: int, shard_size: int, offload: bool, pipeline: int, microbatches: int) -> Sharding:
    """How a step shards. A pipeline's stage keeps its weights and gradients whole, whatever `zero` says."""
    shards = shard_size if zero else 1
    may_free = pipeline == 1 and (shards > 1 or offload)
    scatters_each = may_free and (zero >= 2 or offload or microbatches == 1)
    return Sharding(shards, offload, may_free and (zero == 3 or offload), scatters_each)
