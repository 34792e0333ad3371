"""What a trace found out about splitting its batch. Graphs and plans keep it as `info["batch"]`."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any
from weakref import WeakSet

from pydantic import PositiveInt, TypeAdapter, ValidationError

from laplacer.errors import LaplacerError, printable
from laplacer.problem.plan_data import PlanData

_warned_of: WeakSet[PlanData] = WeakSet()


class Split(StrEnum):
    EXACT = "exact"  # the parts give the whole batch's result
    ACCUMULATES = "accumulates"  # each part gives the result of a smaller batch
    REFUSED = "refused"


@dataclass(frozen=True)
class BatchFacts:
    input: str
    dim: int  # the dimension of that input that holds the batch
    split: Split
    reason: str = ""  # why the split is not exact
    batch_norm: bool = False
    fewest_samples: PositiveInt = 1  # that a micro-batch of one replica must have
    # A sample may have several rows in that dimension. The whole batch may be repeated `copies` times, and
    # each sample may have `run` consecutive rows.
    copies: PositiveInt = 1
    run: PositiveInt = 1

    def as_info(self) -> dict[str, Any]:
        return asdict(self) | {"split": self.split.value}

    def refuse_if_meaningless(self, model: str) -> None:
        if self.split is Split.REFUSED:
            raise LaplacerError(
                f"the batch of {model} cannot be split, since {self.reason}. "
                "Place it with microbatches=1 and replicas=1."
            )

    def warn_if_inexact(self, plan: PlanData) -> None:
        """Warn that the split can change the result. This happens once for each plan, made or run."""
        if self.split is Split.ACCUMULATES and plan not in _warned_of:
            _warned_of.add(plan)
            warnings.warn(
                f"{printable(plan.graph_name)}: splitting the batch can change the result, since "
                f"{printable(self.reason)}. Each micro-batch or replica sees only its own samples, as in "
                "gradient accumulation. To avoid that, place with microbatches=1 and replicas=1.",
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


def splits_exactly(info: Mapping[str, Any]) -> bool:
    """Whether a search may split the batch unasked. A graph that does not say is taken to allow it."""
    return (facts := batch_facts(info)) is None or facts.split is Split.EXACT


def is_split(plan: PlanData) -> bool:
    replicas = len(plan.layout.devices[0] if plan.layout else plan.replica_devices or [0])
    return plan.microbatches * replicas > 1


def batch_notes(plan: PlanData) -> list[str]:
    """For the summary: why the batch is whole, or what its split does to the result."""
    facts = batch_facts(plan.graph_info)
    reason = printable(facts.reason) if facts and facts.split is not Split.EXACT else ""
    if not is_split(plan):
        return [f"The batch stays whole, since a split could change the result: {reason}."] if reason else []
    notes = [f"The split can change the result, as gradient accumulation would: {reason}."] if reason else []
    if facts.batch_norm if facts else any("batch_norm_backward" in name for name in plan.op_names):
        notes.append("Batch norm takes its statistics from each part of the batch alone, not from the whole.")
    return notes
