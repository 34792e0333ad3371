"""One process per device, as `torchrun` starts them, over torch.distributed."""

import atexit
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.runtime.execution import Execution, Transport
from laplacer.runtime.schedule import Copy
from laplacer.sources.tracing.program import Value


def world_size() -> int:
    """How many processes were started together; 1 outside `torchrun`."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])


def own_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", own_rank())))
    return torch.device("cpu")


class ProcessTransport(Transport):
    """`ranks[d]` runs the plan's device `d`. All ranks issue their transfers in one common order."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        ranks: Sequence[int],
        timeout: float,
        teams: Sequence[Sequence[int]] = (),
        backend: str = "",
    ) -> None:
        """If the job is divided into `teams`, `ranks` is one of them. All ranks help to make every group."""
        self.backend = backend = backend or ("nccl" if all(d.type == "cuda" for d in devices) else "gloo")
        limit = timedelta(seconds=timeout)
        self.ranks, self.index = ranks, ranks.index(own_rank())
        self.device = devices[self.index]
        self.wire = self.device if backend == "nccl" else torch.device("cpu")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        with self.watching("while the ranks were meeting"):
            if not dist.is_initialized():
                dist.init_process_group(backend, timeout=limit)
                atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
            groups = [dist.new_group(list(team), timeout=limit, backend=backend) for team in teams or [ranks]]
        self.group = groups[teams.index(ranks) if teams else 0]
        self._pending: dict[int, tuple[Any, torch.Tensor]] = {}

    def check_same_plan(self, plan: Plan) -> None:
        content = (
            "\0".join(plan.op_names).encode() + plan.devices.tobytes() + repr(plan.device_memory).encode()
        )
        content += repr((plan.replica_devices, plan.reduction)).encode()
        content += repr((plan.strategy, plan.layout, plan.microbatches)).encode() if plan.strategy else b""
        digest = int.from_bytes(hashlib.sha256(content).digest()[:7])
        extremes = torch.tensor([digest, -digest], device=self.wire)
        with self.watching("while the ranks were meeting"):
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum().item():
            raise LaplacerError(
                "the ranks hold different plans. A search with a budget in seconds differs from run to run: "
                "place once, save the plan, and load that file on every rank."
            )

    def holds(self, device: int) -> bool:
        return device == self.index

    def run(self, execution: Execution) -> None:
        try:
            execution.follow(execution.functions(self.index))
            with self.watching("while its last sends were under way"):
                for work, _ in self._pending.values():
                    work.wait()
        finally:
            self._pending.clear()

    def send(self, copy: Copy, tensor: torch.Tensor) -> None:
        tensor, peer = tensor.to(self.wire), self.ranks[copy.target]
        with self.watching(f"while sending to rank {peer}"):
            self._pending[copy.number] = dist.isend(as_bytes(tensor), peer, self.group, copy.number), tensor

    def expect(self, copy: Copy) -> None:
        tensor, peer = copy.value.layout.empty(self.wire), self.ranks[copy.source]
        with self.watching(f"while waiting for rank {peer}"):
            self._pending[copy.number] = dist.irecv(as_bytes(tensor), peer, self.group, copy.number), tensor

    def receive(self, copy: Copy) -> torch.Tensor:
        work, tensor = self._pending.pop(copy.number)
        with self.watching(f"while waiting for rank {self.ranks[copy.source]}"):
            work.wait()
        return tensor.to(self.device)

    def settle(self, copy: Copy) -> None:
        with self.watching(f"while sending to rank {self.ranks[copy.target]}"):
            self._pending.pop(copy.number)[0].wait()

    def share(self, value: Value, tensor: torch.Tensor | None, device: int) -> torch.Tensor:
        tensor = value.layout.empty(self.wire) if tensor is None else tensor.to(self.wire)
        with self.watching(f"while sharing a result of rank {self.ranks[device]}"):
            dist.broadcast(as_bytes(tensor), self.ranks[device], self.group)
        return tensor.to(self.device)

    def gather(self, own: torch.Tensor, what: str) -> list[torch.Tensor]:
        """Each rank's tensor of one shape, in the order of `ranks`."""
        parts = [own.new_empty(own.numel(), device=self.wire) for _ in self.ranks]
        with self.watching(f"while gathering {what}"):
            dist.all_gather(parts, own.to(self.wire).flatten(), self.group)
        places = (dist.get_group_rank(self.group, rank) for rank in self.ranks)
        return [parts[place].view(own.shape).to(self.device) for place in places]

    def total_norm(self, own: torch.Tensor, order: float) -> torch.Tensor:
        norms = torch.stack(self.gather(own.double(), "the gradients' norm"))
        return torch.linalg.vector_norm(norms, order).float()

    @contextmanager
    def watching(self, when: str) -> Iterator[None]:
        """Turn a failure to communicate into an error that says `when` contact was lost."""
        try:
            yield
        except RuntimeError as error:
            raise LaplacerError(
                f"rank {self.ranks[self.index]} lost contact {when}: another rank has died, or has not "
                f"made the same call. See its log; if it is only slow, raise `timeout`. ({error})"
            ) from error


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory, whatever its strides and dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
