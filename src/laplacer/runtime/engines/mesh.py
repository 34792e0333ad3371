"""The ranks of a job as a grid of pipeline, data and tensor ranks, and the groups along its axes."""

import atexit
import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from laplacer.errors import LaplacerError
from laplacer.runtime.devices import local_transport
from laplacer.runtime.engines.settings import Settings
from laplacer.runtime.execution import Transport
from laplacer.runtime.processes import ProcessTransport, as_bytes

Group = dist.ProcessGroup | None  # `None` for this rank alone
_OF_THE_NETWORK = re.compile(r"gloo/|Connection (closed|reset)|Timed out waiting")


class Mesh:
    """This rank's place in the grid, and its groups. All ranks must ask for groups in the same order."""

    def __init__(self, settings: Settings, devices: Sequence[torch.device], timeout: float) -> None:
        self.ranks, self._timeout = settings.ranks, timedelta(seconds=timeout)
        self.world = ProcessTransport(devices, range(len(devices)), timeout) if len(devices) > 1 else None
        self.transport: Transport = self.world or local_transport(devices)
        self.rank = self.world.index if self.world else 0
        self.device = devices[self.rank]
        self.pipeline_rank, self.replica, self.tensor_rank = np.argwhere(self.ranks == self.rank)[0].tolist()
        self._backend = "nccl" if self.device.type == "cuda" else "gloo"
        self._groups: dict[bytes, dist.ProcessGroup] = {}
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.world:
            self.world.check_same_plan(settings.plan)
        elif settings.is_sharded:
            self._start_alone()
        self.pipeline, self.data, self.tensor = (self.along(self.ranks, axis) for axis in range(3))
        self.weights = self._of_weights(settings)

    def _start_alone(self) -> None:
        """`fully_shard` needs a process group, even to offload the weights of one device."""
        if not dist.is_initialized():
            dist.init_process_group(self._backend, store=dist.HashStore(), rank=0, world_size=1)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if dist.get_world_size() > 1:
            raise LaplacerError("a plan that offloads one device cannot run in a job of several processes.")

    def along(self, ranks: np.ndarray, axis: int) -> Group:
        """This rank's group along an axis of the grid, or of a part of it."""
        return self._group(ranks, axis) if ranks.shape[axis] > 1 else None

    def _group(self, ranks: np.ndarray, axis: int) -> Any:
        teams = np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis])
        for team in teams:
            if team.tobytes() not in self._groups:
                # A rank's number in its group must be its place along the axis.
                order: dict[str, Any] = {} if (np.diff(team) > 0).all() else {"sort_ranks": False}
                if not order.keys() <= inspect.signature(dist.new_group).parameters.keys():
                    raise LaplacerError(
                        f"torch {torch.__version__} cannot form a group of ranks in the order {team}. "
                        "Upgrade to torch 2.13."
                    )
                with self.watching("while the ranks were meeting"):
                    group = dist.new_group(team.tolist(), self._timeout, self._backend, **order)
                self._groups[team.tobytes()] = group
        return next((self._groups[team.tobytes()] for team in teams if self.rank in team), None)

    def _of_weights(self, settings: Settings) -> DeviceMesh | None:
        """The mesh of all this rank's weights, which optimizers need. `None` if they are plain tensors."""
        ranks = self.ranks.reshape(settings.pipeline, -1, settings.shards, settings.tensor)
        is_hybrid = settings.is_sharded and ranks.shape[1] > 1
        used = {"replicate": is_hybrid, "shard": settings.is_sharded, "tensor": settings.tensor > 1}
        axes = {name: axis for axis, name in enumerate(used, 1) if used[name]}
        if not axes:
            return None
        place = np.argwhere(ranks == self.rank)[0]
        own = ranks[tuple(slice(None) if axis in axes.values() else at for axis, at in enumerate(place))]
        groups = [self._group(ranks, axis) for axis in axes.values()]
        return DeviceMesh.from_group(groups, self.device.type, own.tolist(), mesh_dim_names=tuple(axes))

    def gather(self, numbers: Sequence[float]) -> np.ndarray:
        """Every rank's numbers, indexed by pipeline, data and tensor rank."""
        own = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        pieces = self.world.gather(own, "the sizes of their batches") if self.world else [own]
        return torch.stack(pieces).cpu().numpy()[self.ranks]

    @contextmanager
    def watching(self, when: str) -> Iterator[None]:
        """Tells a lost rank from the model's own errors, which a pipeline wraps in others."""
        try:
            yield
        except RuntimeError as error:
            cause: BaseException | None = error
            while cause is not None:
                if isinstance(cause, LaplacerError):
                    raise cause from None
                if self.world and (isinstance(cause, dist.DistError) or _OF_THE_NETWORK.search(str(cause))):
                    with self.world.watching(when):
                        raise RuntimeError(str(cause)) from error
                cause = cause.__cause__
            raise


def broadcast(tensor: torch.Tensor, group: Group, source: int) -> torch.Tensor:
    """Overwrite a dense tensor with that of the rank that has the number `source` in the group."""
    if group is not None and tensor.numel():
        dist.broadcast(as_bytes(tensor), group=group, group_src=source)
    return tensor


def summed(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Sum the tensor over the group, in place."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor
