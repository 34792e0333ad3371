"""What a plan says about its replicas: how gradients are reduced, and the kinds of plan compared."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, with_config

# The kinds of plan that `replicas="auto"` compares, as `details["best_by_kind"]` names them.
KINDS = {
    "data_parallel": "plain data parallelism",
    "mixed": "replicas of a placement",
    "placement": "placement without replicas",
}


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Reduction:
    """Each device's gradients are all-reduced in buckets of this size, as `collectives.Algorithm` says."""

    bucket_bytes: Annotated[int, Field(ge=1, le=2**62)]
    algorithm: Literal["binomial", "knomial", "hierarchical", "ring"]
    radix: Annotated[int, Field(ge=2)] = 2
    segment_bytes: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None


USUAL_REDUCTION = Reduction(25 * 2**20, "ring")  # for a plan file that names none
