"""What a plan holds: every op's device, one order, and what the cost model says of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import ConfigDict, with_config

from laplacer.problem.arrays import Ints
from laplacer.problem.replication import Reduction
from laplacer.problem.strategy import Strategy
from laplacer.problem.strategy_results import Alternative, Generation, MemoryParts, StrategyLayout


class Progress(NamedTuple):
    """One point of the search curve: the best fitting step time so far."""

    seconds: float
    evaluations: int
    step_time: float


def curve_down_to(curve: Sequence[Progress], step_time: float) -> list[Progress]:
    """Cut a search's curve where it first reached this step time, for a search that settles for it."""
    above = [point for point in curve if point.step_time > step_time]
    return above + [point._replace(step_time=step_time) for point in curve[len(above) :][:1]]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class ModuleLayout:
    """What `granularity="module"` adds to a plan, so that exporting needs neither graph nor model."""

    ops: dict[str, str]  # for each module, and each weight outside any, the name of an op on its device
    calls: list[str]  # modules, as the forward pass enters them
    ties: list[list[str]]  # modules that use one weight
    hosts: list[int]  # of each device


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PlanData:
    """The fields of a `Plan`. The modules behind its methods take this class, to avoid an import cycle."""

    op_names: tuple[str, ...]
    devices: Ints
    microbatch: Ints
    step_time: float
    lower_bound: float
    peak_memory: list[float]
    microbatches: int = 1
    replica_devices: list[list[int]] | None = None  # `devices` are the first replica's
    reduction: Reduction | None = None
    modules: ModuleLayout | None = None  # with granularity="module"
    # With a strategy, each op is listed once, on the first device of its stage.
    strategy: Strategy | None = None
    layout: StrategyLayout | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    memory_parts: list[MemoryParts] = field(default_factory=list)  # of each rank of the pipeline
    generation: Generation | None = None
    # Per device, like `peak_memory`; empty if the plan's file did not have them.
    timeline_peak_memory: list[float] = field(default_factory=list)
    busy_seconds: list[float] = field(default_factory=list)
    device_memory: list[float] = field(default_factory=list)
    device_reserve: list[float] = field(default_factory=list)  # beyond `device_memory`, and not for plans
    device_kinds: list[str] = field(default_factory=list)
    host_seconds: list[float] = field(default_factory=list)  # to issue its ops; empty if that is not counted
    processes: str | None = None  # "one" or "per_device", where `host_seconds` is counted
    optimizer_time: float = 0.0  # the update, which `step_time` leaves out
    typical_error: float | None = None  # of such steps on such devices; None if none like them were measured
    single_device_time: float | None = None  # on the fastest device alone, memory aside
    # How it was made.
    cost_model: str = "stream"
    placer: str = ""
    seed: int | None = None
    search_seconds: float = 0.0
    evaluations: int = 0
    interrupted: bool = False
    curve: list[Progress] = field(default_factory=list)
    details: Mapping[str, Any] = field(default_factory=dict)  # the placer's own figures
    versions: Mapping[str, str] = field(default_factory=dict)
    # What it was made for.
    graph_name: str = ""
    graph_fingerprint: str = ""
    graph_info: Mapping[str, Any] = field(default_factory=dict)
    cluster_name: str = ""
    cluster_fingerprint: str = ""

    @property
    def num_devices(self) -> int:
        return len(self.peak_memory)

    @property
    def gap(self) -> float:
        """How far above the lower bound the step time is, as a fraction of it; infinite if it is 0."""
        if self.lower_bound > 0:
            return self.step_time / self.lower_bound - 1
        return math.inf if self.step_time else 0.0
