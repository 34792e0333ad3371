"""What a plan's strategy and layout ask of the engines, checked against the model."""

from collections.abc import Iterator
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.strategy import Strategy, given_fields
from laplacer.runtime.matching import PLAN_AGAIN
from laplacer.sources.tracing.autocast import Autocast


class Stage(NamedTuple):
    number: int
    blocks: range  # of `Settings.blocks`
    rank: int  # of the pipeline
    is_last: bool


class Settings:
    def __init__(self, model: torch.nn.Module, plan: Plan) -> None:
        assert plan.strategy
        given = given_fields(plan.strategy)
        if plan.layout is None or len(given) < len(fields(Strategy)):
            raise LaplacerError(f"the plan's strategy is not filled in: {plan.strategy}. {PLAN_AGAIN}")
        if plan.layout.refusal:
            raise LaplacerError(f"this plan is a prediction that cannot be run: {plan.layout.refusal}")
        self.plan, self.layout, self.microbatches = plan, plan.layout, plan.microbatches
        self.pipeline, self.data, self.tensor = (int(given[key]) for key in ("pipeline", "data", "tensor"))
        self.schedule: str = given["schedule"]
        self.offload: bool = given["offload"]
        self.sequence_parallel = bool(given["sequence_parallel"]) and self.tensor > 1
        self.shards: int = given["shard_size"] if given["zero"] else 1
        self.is_sharded = self.shards > 1 or self.offload
        self.zero: int = 1 if self.pipeline > 1 else 3 if self.offload else given["zero"]  # if it is sharded
        self.autocast = Autocast.for_plan(plan.graph_info).dtype if plan.graph_info.get("autocast") else None
        self.is_selective = given["recompute"] == "selective"
        self._check(given["stage_blocks"], given["virtual_stages"])
        self.devices = np.unique(self.layout.devices)  # the plan's device for each rank
        self.ranks = np.searchsorted(self.devices, self.layout.devices)

        called = [list(_called_modules(model, name)) for name in self.layout.blocks]
        self.blocks = [name for names in called for name in names]
        starts = list(accumulate(map(len, called), initial=0))
        spans = list(pairwise(accumulate(given["stage_blocks"], initial=0)))
        recompute = given["recompute"]
        most = recompute if isinstance(recompute, int) else len(called) * (recompute != "none")
        self.recomputed = {index for a, b in spans for index in range(starts[a], starts[min(a + most, b)])}
        spans = spans if self.pipeline > 1 else [(0, len(called))]
        self.stages = [
            Stage(number, range(starts[a], starts[b]), number % self.pipeline, number == len(spans) - 1)
            for number, (a, b) in enumerate(spans)
        ]

    def _check(self, counts: tuple[int, ...], virtual_stages: int) -> None:
        shape, devices = (self.pipeline, self.data, self.tensor), self.layout.devices
        found = [(len(devices), len(replicas), len(row)) for replicas in devices for row in replicas]
        is_looped, is_piped = self.schedule in ("interleaved", "zero_bubble"), self.pipeline > 1
        recomputes = self.plan.strategy is not None and self.plan.strategy.recompute != "none"
        for is_wrong, reason in (
            (
                set(found) != {shape} or np.unique(devices).size != np.prod(shape),
                "its devices are no such grid",
            ),
            (self.data % self.shards, "shard_size does not divide data"),
            (sum(counts) != len(self.layout.blocks), "stage_blocks does not add up to the model's blocks"),
            (is_piped and len(counts) != self.pipeline * virtual_stages, "it has another number of stages"),
            (is_piped and not (any(counts) and all(counts[1:-1])), "an inner stage has no block"),
            (is_piped and virtual_stages > 1 and not is_looped, "its schedule has one stage on each rank"),
            (is_piped and is_looped and self.microbatches % self.pipeline, "micro-batches are left over"),
            (self.schedule == "1f1b" and self.microbatches < self.pipeline, "micro-batches are too few"),
            (is_piped and self.schedule == "zero_bubble" and recomputes, "zero_bubble cannot recompute"),
        ):
            if is_wrong:
                raise LaplacerError(f"cannot run {self.plan.strategy}: {reason}. {PLAN_AGAIN}")

    def block_of(self, name: str) -> int | None:
        """The block that holds a module or a weight."""
        return next((index for index, block in enumerate(self.blocks) if is_within(name, block)), None)


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith(f"{module}.")


def submodule(model: torch.nn.Module, name: str) -> torch.nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise LaplacerError(
            f"the plan names {name!r}, and the model has no such module. {PLAN_AGAIN}"
        ) from None


def _called_modules(model: torch.nn.Module, name: str) -> Iterator[str]:
    """The modules that stand for a block: itself, or its entries if it is only a list of modules."""
    module = submodule(model, name)
    if type(module).forward is not torch.nn.Module.forward:
        yield name
        return
    for child, _ in module.named_children():
        yield from _called_modules(model, f"{name}.{child}")
