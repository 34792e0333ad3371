"""Running a plan with replicas under `torchrun`: rank `d` is the cluster's device `d`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from laplacer.problem import Plan
from laplacer.problem.arrays import ints
from laplacer.problem.replication import USUAL_REDUCTION
from laplacer.runtime.batch_parts import BatchParts
from laplacer.runtime.buckets import GradientBuckets
from laplacer.runtime.matching import state_devices
from laplacer.runtime.placed import PlacedModel
from laplacer.runtime.processes import ProcessTransport
from laplacer.runtime.scheduled_call import ScheduledCall
from laplacer.runtime.stored_weights import Weights
from laplacer.runtime.weights import place_state
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import TensorLayout, Value


class ReplicatedModel(PlacedModel):
    """Every rank passes the whole batch, and each replica takes its share of it.

    All replicas start from the first one's weights. Its buffers, such as running statistics, are
    copied to the others before they are next used for evaluation or saved by `full_state_dict`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        plan: Plan,
        devices: list[torch.device],
        world: ProcessTransport,
        weights: Weights | None,
        timeout: float,
    ) -> None:
        assert plan.replica_devices
        rows, rank = plan.replica_devices, world.index
        # A device of no replica joins the last without ops, so that it gets the results too.
        idle = sorted(set(world.ranks).difference(*rows))
        teams = [*rows[:-1], rows[-1] + idle]
        device_sets = [*map(list, zip(*rows, strict=True)), *([device] for device in idle)]
        team, device_set = (
            next(ranks for ranks in groups if rank in ranks) for groups in (teams, device_sets)
        )
        inside = ProcessTransport([devices[r] for r in team], team, timeout, teams, world.backend)
        across = ProcessTransport(
            [devices[r] for r in device_set], device_set, timeout, device_sets, world.backend
        )

        own_plan = _one_replica(plan, team)
        homes = state_devices(model, own_plan)
        place_state(model, homes, [devices[r] if r == rank else None for r in team], weights)
        super().__init__(model, plan, devices, inside, homes)
        self._own_plan = own_plan
        self._world, self._across, self._number = world, across, teams.index(team)
        self._team, self._leaders = team, [row[0] for row in rows]
        self._buckets = GradientBuckets(across, plan.reduction or USUAL_REDUCTION)
        self._buffers_differ = False
        self._copy_from_first([*model.parameters(), *model.buffers()])

    @property
    def state_devices(self) -> dict[str, int]:
        """Which device of this rank's replica holds each parameter and buffer, by name."""
        return {name: self._team[home] for name, home in self._homes.items()}

    def _schedule(self, call: Call, training: bool) -> ScheduledCall:
        replicas = len(self._leaders)
        return ScheduledCall(self._model, call, training, self._own_plan, self._homes, self._number, replicas)

    def _run(self, scheduled: ScheduledCall, call: Call) -> dict[int, torch.Tensor]:
        if not self.training:
            self._share_buffers()
        devices = [self.devices[rank] for rank in self._team]
        with self._buckets.step(None if scheduled.split.is_even() else self.parameters()):
            own = scheduled(call, self._transport, devices, self._buckets)
        self._buffers_differ |= any(module.training for module in self._model.modules())
        return {index: self._gather(scheduled.split, index, tensor) for index, tensor in own.items()}

    def _gather(self, split: BatchParts, output: int, own: torch.Tensor) -> torch.Tensor:
        """All replicas' pieces of one output, joined as micro-batches are."""
        world, own = self._world, own.contiguous()
        shares = zip(self._leaders, split.parts_of, strict=True)
        sizes = {leader: sum(split.sizes[part] for part in parts) for leader, parts in shares if parts}
        if own.dim() == 0:  # a loss: one call, however many replicas
            gathered = world.gather(own, "the loss")
            pieces = [gathered[leader] for leader in sizes]
        else:
            pieces = []
            for leader, size in sizes.items():
                layout = TensorLayout.of(own.new_empty(split.shape(output, size), device="meta"))
                pieces.append(world.share(Value(layout), own if world.holds(leader) else None, leader))
        return split.join(output, pieces, list(sizes.values()))

    def _copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in (tensor.detach() for tensor in tensors if not tensor.is_meta):
            values = tensor.contiguous()
            tensor.copy_(
                self._across.share(Value(TensorLayout.of(values)), values if self._number == 0 else None, 0)
            )

    def _share_buffers(self) -> None:
        if self._buffers_differ:
            self._copy_from_first(self._model.buffers())
        self._buffers_differ = False

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        self._share_buffers()
        return super().full_state_dict()


def _one_replica(plan: Plan, team: Sequence[int]) -> Plan:
    """The plan with `team`'s devices numbered from 0, and the reduction's workspace out of their memory."""
    assert plan.replica_devices
    buffers = 2 * plan.reduction.bucket_bytes if plan.reduction else 0
    return replace(
        plan,
        devices=ints((plan.devices[:, None] == plan.replica_devices[0]).argmax(axis=1)),
        peak_memory=[plan.peak_memory[device] for device in team],
        device_memory=[plan.device_memory[device] - buffers for device in team if plan.device_memory],
    )
