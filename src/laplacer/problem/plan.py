"""A plan: how it is matched to a graph, exported, saved and shown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from laplacer.errors import LaplacerError, escape_controls
from laplacer.problem.accelerate_config import accelerate_config
from laplacer.problem.arrays import Ints, as_given, ints, positions
from laplacer.problem.earlier_plans import carried_over
from laplacer.problem.exports import device_map, split_spec, stages
from laplacer.problem.files import PathLike
from laplacer.problem.graph import Graph
from laplacer.problem.plan_data import PlanData
from laplacer.problem.plan_data import Progress as Progress
from laplacer.problem.plan_file import read_plan, write_plan
from laplacer.problem.plan_summary import summarize
from laplacer.problem.strategy_summary import summarize_strategy


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan(PlanData):
    """`op_names`, `devices` and `microbatch` run in parallel, in the plan's order. Times are simulated.

    `PlanData` lists the fields.
    """

    def resolve(self, graph: Graph) -> tuple[Ints, Ints]:
        """`(assignment, order)` for a cost model of `graph.split_batch(self.microbatches)`."""
        if self.strategy:
            raise LaplacerError("a plan with a strategy gives no op one device. Read `plan.layout` instead.")
        graph = graph.split_batch(self.microbatches)
        if (carried := carried_over(self, graph)) is not self:
            return carried.resolve(graph)
        whole, remedy = graph.whole, "Place this graph again, or give the graph that the plan was made for."
        if unmatched := set(self.op_names) ^ whole.op_index.keys():
            raise LaplacerError(
                f"the plan is for another graph: op {min(unmatched)!r} is in only one of the plan "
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

    def to_accelerate_config(self) -> dict[str, Any]:
        """The plan's strategy as a config for `accelerate launch`, to be saved with `yaml.safe_dump`."""
        return accelerate_config(self)

    def to_split_spec(self) -> dict[str, Any]:
        """The `split_spec` for `torch.distributed.pipelining.pipeline`; see also `stage_devices`."""
        return split_spec(self)

    def stage_devices(self) -> list[int]:
        """The device of each stage that `to_split_spec` makes."""
        return list(stages(self))

    def save(self, path: PathLike) -> None:
        write_plan(self, path)

    def __str__(self) -> str:
        # The names go first, because afterwards a line break in one would pass for the summary's own.
        keys = ("graph_name", "cluster_name", "placer", "cost_model")
        names: dict[str, Any] = {key: escape_controls(str(getattr(self, key))) for key in keys}
        kinds = [escape_controls(kind) for kind in self.device_kinds]
        write = summarize_strategy if self.strategy else summarize
        lines = write(replace(self, device_kinds=kinds, **names)).split("\n")
        return "\n".join(map(escape_controls, lines))

    def __repr__(self) -> str:
        return f"Plan({self.graph_name!r}, {self.num_devices} devices, step_time={self.step_time:.6g})"


def load_plan(path: PathLike) -> Plan:
    """Read a plan that `Plan.save` wrote."""
    return Plan(**vars(read_plan(path)))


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
