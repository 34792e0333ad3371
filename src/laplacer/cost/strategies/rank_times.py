"""How long each pipeline rank would take for each layer's passes and collectives."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laplacer.cost.gpu import optimizer_seconds
from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.layer_costs import PARTS, LayerCosts, State
from laplacer.cost.strategies.mesh import Axis, axis_of
from laplacer.cost.strategies.tensor_collectives import tensor_collectives
from laplacer.lowering.strategies.parallelism import Parallelism, Stages
from laplacer.lowering.strategies.schedules import BACKWARD, FORWARD, WEIGHTS
from laplacer.problem.arrays import Floats, floats
from laplacer.problem.hardware import PCIE_BANDWIDTH

# Assumed: the bytes of weights that a host's cores update in a second, for all of its ranks together.
_HOST_UPDATE_RATE = 4e9


class Passes(NamedTuple):
    """Seconds for one micro-batch, as (passes of the schedule, pipeline ranks, layers)."""

    seconds: Floats
    computing: Floats  # the device's share of that, recomputing included
    recomputing: Floats
    summing: Floats  # tensor parallelism's collectives, for which the device waits
    issuing: Floats  # the host's time, beside the device's


class Traffic(NamedTuple):
    """Seconds of data parallelism's collectives, as (pipeline ranks, layers)."""

    gather: Floats  # with the copy from the host, under offload
    scatter: Floats  # with the copy to the host
    all_reduce: Floats


@dataclass(frozen=True, eq=False)
class RankTimes:
    job: Job
    way: Parallelism

    @cached_property
    def costs(self) -> LayerCosts:
        return self.job.costs(self.way.tensor, self.way.sequence_parallel, self.way.microbatch_size)

    def slowest(self, by_kind: Floats) -> Floats:
        """Turn times by kind of device into times by pipeline rank, which waits for its slowest device."""
        if len(by_kind) == 1:
            return np.broadcast_to(by_kind, (self.way.pipeline, *by_kind.shape[1:]))
        return floats([by_kind[np.unique(self.job.kind_of[own])].max(axis=0) for own in self.way.devices])

    @cached_property
    def tensor_axis(self) -> Axis:
        return axis_of(self.job.cluster, self.way.devices)

    @cached_property
    def data_axes(self) -> tuple[Axis, Axis]:
        """The ranks that share one copy of the weights, and those that own the same part of it."""
        way, shards = self.way, self.way.sharding.shards
        grid = way.devices.reshape(way.pipeline, -1, shards, way.tensor)
        within = grid.transpose(0, 1, 3, 2).reshape(way.pipeline, -1, shards)
        across = grid.transpose(0, 2, 3, 1).reshape(way.pipeline, -1, way.data // shards)
        return axis_of(self.job.cluster, within), axis_of(self.job.cluster, across)

    @cached_property
    def _computing(self) -> Floats:
        """A device's seconds as (pipeline ranks, parts, layers), with its work on weights and gradients."""
        costs, sharding, microbatches = self.costs, self.way.sharding, self.way.schedule.microbatches
        seconds, per_byte = (
            self.slowest(costs.seconds).copy(),
            self.slowest(self.job.seconds_per_byte[:, None]),
        )
        # Gathered weights are copied out of one buffer, and gradients into one.
        copying = 2 * self.gathered_bytes * per_byte * sharding.gathers
        preparing = self.slowest(costs.casting) / sharding.shards + copying
        seconds[:, FORWARD] += preparing / (1 if sharding.regathers else microbatches)
        seconds[:, BACKWARD] += preparing * sharding.regathers
        adding = 3 * (1 - 1 / microbatches) / (sharding.shards if sharding.scatters_each else 1)
        packing = 2 * sharding.gathers / (1 if sharding.scatters_each else microbatches)
        seconds[:, WEIGHTS] += (adding + packing) * costs.state.trained * per_byte
        return seconds

    @cached_property
    def _tensor_collective_seconds(self) -> Floats:
        seconds = np.zeros(self._computing.shape)
        for kind, nbytes, counts in tensor_collectives(self.job, self.way):
            seconds += self.tensor_axis.seconds(kind, floats([nbytes]))[..., None] * counts
        return seconds

    def passes(self, stages: Stages | None = None) -> Passes:
        """The time of each layer's passes on each rank. Without `stages`, nothing is recomputed."""
        way, costs, constants = self.way, self.costs, self.job.constants
        rerun, is_recomputed = (
            (PARTS.index(stages.kind), stages.is_recomputed) if stages else (FORWARD, False)
        )

        is_shared_training = self.job.is_training and way.devices.size > 1
        slowdown = np.where(self.job.is_hopper & is_shared_training, constants.hopper_slowdown, 1.0)
        on_device = self._computing * self.slowest(slowdown[:, None, None])

        def by_pass(by_part: Floats, own: float = 1.0) -> Floats:
            forward, backward, weights = (own * by_part[..., part, :] for part in range(3))
            backward = backward + by_part[..., rerun, :] * is_recomputed
            passes = (
                [forward, backward, weights] if way.schedule.passes == 3 else [forward, backward + weights]
            )
            return floats(passes[: way.schedule.passes])

        # Hooks, DTensor and checkpoints take the host longer than the ops themselves.
        is_wrapped = way.tensor > 1 or way.sharding.gathers or is_shared_training
        least = constants.linear_seconds * (is_wrapped or np.any(is_recomputed)) * costs.issuing.any()
        issuing = np.maximum(by_pass(costs.issuing), least * by_pass(costs.linear_layers))[:, None]
        computing, summing = by_pass(on_device), by_pass(self._tensor_collective_seconds)
        seconds = np.maximum(computing + summing, issuing)  # the host runs ahead of the device, if it can
        issuing = np.broadcast_to(issuing, seconds.shape)
        return Passes(seconds, computing, by_pass(on_device, own=0.0), summing, issuing)

    @cached_property
    def state(self) -> State:
        return self.costs.state_in(self.way.pipeline)

    @property
    def gathered_bytes(self) -> Floats:
        return self.state.weights * (self.job.cast_share or 1)

    @cached_property
    def traffic(self) -> Traffic:
        (within, across), sharding, state = self.data_axes, self.way.sharding, self.state
        to_host = 1 / sharding.shards / self._pcie_rate if sharding.offload else 0.0
        return Traffic(
            within.seconds("all_gather", self.gathered_bytes) + to_host * state.weights,
            within.seconds("reduce_scatter", state.trained) + to_host * state.trained,
            across.seconds("all_reduce", state.trained / sharding.shards),
        )

    @property
    def _pcie_rate(self) -> float:
        sheets = (self.job.cluster.devices[device].datasheet for device in self.job.one_of_each_kind)
        return min(PCIE_BANDWIDTH[sheet.pcie_generation if sheet else 3] for sheet in sheets)

    def update_seconds(self, trained: Floats, tensors: Floats) -> float:
        """The time of the optimizer's update, given each pipeline rank's trained bytes and tensors."""
        job, way, owned = self.job, self.way, trained / self.way.sharding.shards
        if way.offload:
            hosts = job.cluster.host_of[way.devices].reshape(way.pipeline, -1)
            return float(np.bincount(hosts.ravel(), owned.repeat(hosts.shape[1])).max() / _HOST_UPDATE_RATE)
        shares = {
            (job.cluster.devices[job.one_of_each_kind[kind]], nbytes, int(count))
            for devices, nbytes, count in zip(way.devices, owned.tolist(), tensors.tolist(), strict=True)
            for kind in np.unique(job.kind_of[devices])
            if nbytes
        }
        optimizer = str(job.graph.info.get("optimizer"))
        return max((optimizer_seconds(device, optimizer, *share) for device, *share in shares), default=0.0)
