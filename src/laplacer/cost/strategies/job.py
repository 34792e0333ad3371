"""A graph on a cluster, with what all strategies for it have in common."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from laplacer.cost.gpu.estimate import stream_of
from laplacer.cost.gpu.launches import cost_of
from laplacer.cost.host_times import issue_seconds
from laplacer.cost.op_times import distinct_devices
from laplacer.cost.strategies.constants import Constants, fitted_constants
from laplacer.cost.strategies.layer_costs import LayerCosts, layer_costs
from laplacer.lowering.generation import decoding_graph
from laplacer.lowering.replicas import topology_order
from laplacer.lowering.strategies.anatomy import Anatomy, anatomy_of
from laplacer.lowering.strategies.dataflow import sizes_by_op
from laplacer.lowering.strategies.rank_graph import batch_share, tensor_share
from laplacer.problem import Cluster, Device, Graph
from laplacer.problem.arrays import Bools, Floats, Ints, floats, ints
from laplacer.problem.generation_facts import DECODING, generation_facts

_LARGE = 2.0**30  # bytes of a copy that stands for any large one


@dataclass(frozen=True, eq=False)
class Job:
    """A graph on a cluster. It caches the costs that several strategies share.

    `fewer` divides the batch and `shorter` the sequence length, to see whether a smaller job would fit.
    """

    graph: Graph
    cluster: Cluster
    fewer: int = 1
    shorter: int = 1
    constants: Constants = field(default_factory=fitted_constants)
    prefill: "Job | None" = None  # if this is its decoding step
    _shares: dict[tuple[int, bool], Graph] = field(default_factory=dict, init=False)
    _costs: dict[tuple[int, bool, int], LayerCosts] = field(default_factory=dict, init=False)

    @cached_property
    def anatomy(self) -> Anatomy:
        if self.prefill is None:
            return anatomy_of(self.graph)
        own = self.prefill.anatomy
        return replace(own, flow=own.flow._replace(sizes=sizes_by_op(self.graph)))

    @cached_property
    def decoding(self) -> "Job | None":
        if DECODING not in self.graph.info:
            return None
        return replace(self, graph=decoding_graph(self.graph), prefill=self)

    @cached_property
    def decoding_steps(self) -> int:
        """One fewer than the new tokens, since the prefill gives the first."""
        return facts.new_tokens - 1 if (facts := generation_facts(self.graph.info)) else 0

    @property
    def batch(self) -> int:
        return (self.graph.batch_size or 1) // self.fewer

    @cached_property
    def is_training(self) -> bool:
        return bool(self.graph.backward.any())

    @property
    def is_compiled(self) -> bool:
        """If so, a search leaves out `selective` and `zero_bubble`, under which blocks would run eagerly."""
        return bool(self.graph.info.get("compiled"))

    @cached_property
    def cast_share(self) -> float:
        """The size of a weight's copy under autocast, as a share of its own; 0 if there are no copies."""
        return 0.5 * bool(self.anatomy.flow.casts_weight.any() and self.graph.info.get("autocast"))

    @cached_property
    def kind_of(self) -> Ints:
        """A number for each device's kind. Devices of one kind take the same time for every op."""
        return ints(distinct_devices(self.cluster, {"memory", "host", "host_overhead"})[1])

    @cached_property
    def one_of_each_kind(self) -> Ints:
        return ints(np.unique(self.kind_of, return_index=True)[1])

    @cached_property
    def is_hopper(self) -> Bools:
        """Whether each kind of device gets `hopper_slowdown`. Measured op times need no such correction."""
        sheets = (self.cluster.devices[device].datasheet for device in self.one_of_each_kind)
        is_estimated = "profile" not in self.graph.info and not self.graph.kind_seconds
        return np.array(
            [is_estimated and sheet is not None and sheet.architecture == "Hopper" for sheet in sheets]
        )

    @cached_property
    def seconds_per_byte(self) -> Floats:
        """The time that each kind of device takes for a byte, in a kernel that only moves memory."""
        return floats([_seconds_per_byte(self.cluster.devices[device]) for device in self.one_of_each_kind])

    @cached_property
    def seconds_alone(self) -> Floats:
        """The time that each device would take to compute a whole step alone."""
        return floats(self.costs(1, False, self.batch).seconds[self.kind_of, :3].sum(axis=(1, 2)))

    @cached_property
    def device_orders(self) -> list[Ints]:
        """The orders in which a strategy may take devices.

        Unequal devices have three: along the links from the fastest, the same from the largest, and by speed.
        """
        cluster = self.cluster
        if len(set(zip(self.kind_of.tolist(), cluster.memory.tolist(), strict=True))) == 1:
            return [topology_order(cluster, np.zeros(cluster.num_devices))]
        orders = [topology_order(cluster, key) for key in (self.seconds_alone, -cluster.memory)]
        return [*orders, ints(np.argsort(self.seconds_alone, kind="stable"))]

    @cached_property
    def _issue_seconds(self) -> Floats:
        return issue_seconds(self.graph, self.cluster, eager=True)

    def memory_limits(self, devices: Ints) -> Floats:
        """The memory of each pipeline rank's smallest device."""
        return floats(self.cluster.memory[devices].min(axis=(1, 2)))

    def costs(self, tensor: int, by_position: bool, microbatch_size: int) -> LayerCosts:
        if (key := (tensor, by_position, microbatch_size)) not in self._costs:
            parts = (self.graph.batch_size or 1) // microbatch_size * self.shorter
            graph = batch_share(self._tensor_share(tensor, by_position), self.anatomy.flow, parts)
            kinds = self.one_of_each_kind
            costs = layer_costs(graph, self.anatomy, self.cluster, kinds, self._issue_seconds, tensor)
            self._costs[key] = costs._replace(
                state=costs.state._replace(cache=costs.state.cache / self.fewer)
            )
        return self._costs[key]

    def _tensor_share(self, tensor: int, by_position: bool) -> Graph:
        flow, layers, split = self.anatomy.flow, self.anatomy.layers, self.anatomy.split
        if tensor == 1 or split is None:
            return self.graph
        if (key := (tensor, by_position)) not in self._shares:
            self._shares[key] = tensor_share(self.graph, flow, layers, split, tensor, by_position)
        return self._shares[key]


def _seconds_per_byte(device: Device) -> float:
    if (sheet := device.datasheet) is None:
        return 0.0
    return float(cost_of([[stream_of("pointwise", _LARGE)]], sheet).seconds[0]) / _LARGE / device.speed
