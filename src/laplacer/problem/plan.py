"""A plan: every op's device, one order, and what the cost model says of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from laplacer.errors import LaplacerError, escape_controls
from laplacer.problem.arrays import Ints, as_given, ints, positions
from laplacer.problem.exports import ModuleLayout, device_map, split_spec, stages
from laplacer.problem.files import PathLike
from laplacer.problem.graph import Graph
from laplacer.problem.replication import Reduction


class Progress(NamedTuple):
    """One point of the search curve: the best fitting step time so far."""

    seconds: float
    evaluations: int
    step_time: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """`op_names`, `devices` and `microbatch` run in parallel, in the plan's order. Times are simulated."""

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
    # Per device, like `peak_memory`; empty if the plan's file did not have them.
    timeline_peak_memory: list[float] = field(default_factory=list)
    busy_seconds: list[float] = field(default_factory=list)
    device_memory: list[float] = field(default_factory=list)
    device_kinds: list[str] = field(default_factory=list)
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

    def resolve(self, graph: Graph) -> tuple[Ints, Ints]:
        """`(assignment, order)` for a cost model of `graph.split_batch(self.microbatches)`."""
        graph = graph.split_batch(self.microbatches)
        whole, remedy = graph.whole, "Place this graph again, or give the graph that the plan was made for."
        if strangers := set(self.op_names) ^ whole.op_index.keys():
            raise LaplacerError(
                f"the plan is for another graph: op {min(strangers)!r} is in only one of the plan "
                f"({self.graph_name or 'unnamed'}) and the graph ({graph.name}). {remedy}"
            )
        if self.graph_fingerprint not in ("", graph.fingerprint):
            raise LaplacerError(f"the plan is for another graph: its tensors or their sizes differ. {remedy}")
        order = ints([whole.op_index[name] for name in self.op_names]) + self.microbatch * whole.num_ops
        check_order(graph, order)
        assignment = np.zeros(graph.num_groups, np.int32)
        assignment[graph.group_of[order]] = self.devices
        if (apart := assignment[graph.group_of[order]] != self.devices).any():
            name = self.op_names[apart.argmax()]
            raise LaplacerError(f"op {name!r} is not with the rest of its group. Put them on one device.")
        return assignment, ints(order)

    def to_device_map(self, devices: Sequence[Any] | None = None) -> dict[str, Any]:
        """The `device_map` for transformers and accelerate. `devices` replaces the numbers 0, 1, ..."""
        return device_map(self, devices)

    def to_split_spec(self) -> dict[str, Any]:
        """The `split_spec` for `torch.distributed.pipelining.pipeline`; see also `stage_devices`."""
        return split_spec(self)

    def stage_devices(self) -> list[int]:
        """The device of each stage that `to_split_spec` makes."""
        return list(stages(self))

    def save(self, path: PathLike) -> None:
        from laplacer.problem.plan_file import write_plan

        write_plan(self, path)

    def __str__(self) -> str:
        from laplacer.problem.plan_summary import summarize

        # The names go first, because afterwards a line break in one would pass for the summary's own.
        keys = ("graph_name", "cluster_name", "placer", "cost_model")
        names: dict[str, Any] = {key: escape_controls(str(getattr(self, key))) for key in keys}
        kinds = [escape_controls(kind) for kind in self.device_kinds]
        lines = summarize(replace(self, device_kinds=kinds, **names)).split("\n")
        return "\n".join(map(escape_controls, lines))

    def __repr__(self) -> str:
        return f"Plan({self.graph_name!r}, {self.num_devices} devices, step_time={self.step_time:.6g})"


def check_order(graph: Graph, order: Any) -> Ints:
    """Refuse anything but a topological order of all the ops."""
    order = np.atleast_1d(as_given(order))
    if order.dtype.kind not in "iu" or not np.array_equal(np.sort(order), np.arange(graph.num_ops)):
        raise LaplacerError(f"the order must list each of the {graph.num_ops} ops exactly once, by index.")
    where, (producers, readers) = positions(order), graph.edges
    if (early := where[readers] < where[producers]).any():
        reader, producer = graph.op_names[readers[early.argmax()]], graph.op_names[producers[early.argmax()]]
        raise LaplacerError(f"op {reader!r} comes before its input from {producer!r}. Move it later.")
    return ints(order)
