"""What a trace found out about splitting its batch. Graphs and plans keep it as `info["batch"]`."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from pydantic import TypeAdapter, ValidationError

from laplacer.errors import LaplacerError

if TYPE_CHECKING:
    from laplacer.problem.plan import Plan

_warned_of: "WeakSet[Plan]" = WeakSet()


class Split(StrEnum):
    EXACT = "exact"  # the parts give the whole batch's result
    ACCUMULATES = "accumulates"  # each part gives the result of a smaller batch
    REFUSED = "refused"


@dataclass(frozen=True)
class BatchFacts:
    input: str
    dim: int  # the batch's, in that input
    split: Split
    reason: str = ""  # why the split is not exact
    batch_norm: bool = False
    fewest_samples: int = 1  # in a part

    def as_info(self) -> dict[str, Any]:
        return asdict(self) | {"split": self.split.value}

    def refuse_if_meaningless(self, model: str) -> None:
        if self.split is Split.REFUSED:
            raise LaplacerError(
                f"the batch of {model} cannot be split, since {self.reason}. "
                "Place it with microbatches=1 and replicas=1."
            )

    def warn_if_inexact(self, plan: "Plan") -> None:
        """Once for each plan, whether it is being made or run."""
        if self.split is Split.ACCUMULATES and plan not in _warned_of:
            _warned_of.add(plan)
            warnings.warn(
                f"{plan.graph_name}: {self.reason}, so splitting the batch can change the result. Each "
                "micro-batch or replica sees only its own samples, as in gradient accumulation. For the "
                "whole batch's result, place with microbatches=1 and replicas=1.",
                stacklevel=1,
            )


_READER = TypeAdapter(BatchFacts)


def batch_facts(info: Mapping[str, Any]) -> BatchFacts | None:
    """`None` for a graph that was not traced, or does not say."""
    try:
        return _READER.validate_python(info["batch"]) if "batch" in info else None
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ("info", "batch", *first["loc"])))
        raise LaplacerError(f"{place}: {first['msg']}. Trace the model again.") from None
