"""Running a plan with replicas under `torchrun`: rank `d` is the cluster's device `d`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.arrays import ints
from laplacer.problem.replication import Reduction
from laplacer.runtime.buckets import GradientBuckets
from laplacer.runtime.compiled import join, split
from laplacer.runtime.matching import checked_trace, state_devices
from laplacer.runtime.placed import PlacedModel
from laplacer.runtime.processes import ProcessTransport
from laplacer.runtime.traces import Traces
from laplacer.runtime.weights import Weights, place_state
from laplacer.sources.tracing.calls import Call
from laplacer.sources.tracing.program import Layout, Program, Ref, Value
from laplacer.sources.tracing.trees import flatten

_USUAL_REDUCTION = Reduction(25 * 2**20, "ring")  # for a plan file that names none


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
        # A device of no replica joins the last as a seat without ops, so that it gets the results too.
        idle = sorted(set(world.ranks).difference(*rows))
        teams = [*rows[:-1], rows[-1] + idle]
        seats = [*map(list, zip(*rows, strict=True)), *([device] for device in idle)]
        team, seat = (next(ranks for ranks in groups if rank in ranks) for groups in (teams, seats))
        inside = ProcessTransport([devices[r] for r in team], team, timeout, teams, world.backend)
        across = ProcessTransport([devices[r] for r in seat], seat, timeout, seats, world.backend)

        own_plan = _one_replica(plan, team)
        homes = state_devices(model, own_plan)
        place_state(model, homes, [devices[r] if r == rank else None for r in team], weights)
        super().__init__(model, plan, devices, inside, homes)
        self._replica: PlacedModel
        vars(self)["_replica"] = PlacedModel(model, own_plan, [devices[r] for r in team], inside, homes)
        self._world, self._across, self._number = world, across, teams.index(team)
        self._team, self._leaders = team, [row[0] for row in rows]
        self._buckets = GradientBuckets(across, plan.reduction or _USUAL_REDUCTION)
        self._replica._on_gradient = self._buckets.add
        self._wholes = Traces[Program]()
        self._buffers_differ = False
        self._copy_from_first([*model.parameters(), *model.buffers()])

    @property
    def state_devices(self) -> dict[str, int]:
        """In this rank's replica."""
        return {name: self._team[seat] for name, seat in self._homes.items()}

    def _call(self, args: Any, kwargs: Any, training: bool) -> Any:
        call, count = Call.of(self._model, args, kwargs), len(self._leaders)
        if (call.batch_size or 1) % (count * self.plan.microbatches):
            each = f" of {self.plan.microbatches} micro-batches" * (self.plan.microbatches > 1)
            raise LaplacerError(
                f"the plan's {count} replicas{each} do not divide a batch of {call.batch_size}. "
                "Give every rank the whole batch, and drop or pad one that does not divide."
            )
        check = partial(checked_trace, self._model, call, training, self.plan)
        wholes = self._wholes.get(self._model, call, training, check).outputs
        if not self.training:
            self._share_buffers()
        with self._buckets.step():
            outputs = self._replica._call(*split(call, count)[self._number].arguments(), training=training)
        self._buffers_differ |= any(module.training for module in self._model.modules())
        leaves, structure = flatten(outputs)
        joined = [
            self._gather(leaf, whole) if isinstance(whole, Ref) else whole
            for (_, leaf), whole in zip(leaves, wholes, strict=True)
        ]
        return structure.fill(joined)

    def _gather(self, own: torch.Tensor, whole: Ref) -> torch.Tensor:
        """All replicas' parts of one output, joined as micro-batches are."""
        world, own = self._world, own.contiguous()
        if own.dim() == 0:  # a loss: one call, however many replicas
            parts = [own.new_empty(1, device=world.wire) for _ in world.ranks]
            with world.watching("while gathering the loss"):
                dist.all_gather(parts, own.to(world.wire)[None], world.group)
            return join([parts[leader][0].to(world.device) for leader in self._leaders], whole)
        value = Value(Layout.of(own))
        return join([world.share(value, own if world.holds(d) else None, d) for d in self._leaders], whole)

    def _copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in (tensor.detach() for tensor in tensors if not tensor.is_meta):
            values = tensor.contiguous()
            tensor.copy_(
                self._across.share(Value(Layout.of(values)), values if self._number == 0 else None, 0)
            )

    def _share_buffers(self) -> None:
        if self._buffers_differ:
            self._copy_from_first(self._model.buffers())
        self._buffers_differ = False

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        self._share_buffers()
        return super().full_state_dict()


def _one_replica(plan: Plan, team: Sequence[int]) -> Plan:
    """The plan of the replica on `team`, by seat, with the reduction's buffers out of its memory."""
    assert plan.replica_devices
    buffers = 2 * plan.reduction.bucket_bytes if plan.reduction else 0
    return replace(
        plan,
        devices=ints((plan.devices[:, None] == plan.replica_devices[0]).argmax(axis=1)),
        peak_memory=[plan.peak_memory[device] for device in team],
        device_memory=[plan.device_memory[device] - buffers for device in team if plan.device_memory],
        replica_devices=None,
    )
