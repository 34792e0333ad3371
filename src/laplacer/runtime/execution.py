"""One step in progress: the tensors on each device, and the loop that follows the instructions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch

from laplacer.runtime.draws import seeded
from laplacer.runtime.invoke import Tensors, add_gradients, conform, invoke
from laplacer.runtime.schedule import Compute, Copy, Instruction, Transfer
from laplacer.sources.tracing.program import INPUT, Op, Value


class Transport(Protocol):
    """How devices are driven and tensors move between them: by one thread, by many, or by processes."""

    def __deepcopy__(self, memo: Any) -> Self:
        """Copies of a placed model share its threads, streams and process groups."""
        return self

    def holds(self, device: int) -> bool:
        """Whether this process runs that device of the plan."""

    def run(self, execution: "Execution", instructions: Sequence[Instruction]) -> None: ...

    def send(self, copy: Copy, tensor: torch.Tensor) -> None: ...

    def receive(self, copy: Copy) -> torch.Tensor: ...

    def expect(self, copy: Copy) -> None:
        """The target now has room for the copy."""
        return

    def settle(self, copy: Copy) -> None:
        """The source needs the sent tensor's memory back."""
        return

    def total_norm(self, own: torch.Tensor, order: float) -> torch.Tensor:
        """The norm over all devices, from that over the devices that this process runs."""
        return own

    def share(self, value: Value, tensor: torch.Tensor | None, device: int) -> torch.Tensor:
        """Hand an output, which is on `device`, to the caller."""


class GradientReducer(Protocol):
    def add(self, weight: torch.Tensor) -> None:
        """Take a weight whose `.grad` is final."""

    def reduce(self, nbytes: int) -> None:
        """Start to average the next bytes of those gradients over the replicas."""


class Part(NamedTuple):
    """What one micro-batch is given."""

    inputs: Mapping[Value, torch.Tensor] = {}
    gradient_scale: float = 1.0
    seeds: Mapping[Op, int] = {}  # for its random ops


@dataclass
class Execution:
    transport: Transport
    devices: Sequence[torch.device]
    tensors: list[list[Tensors]]  # by device, then by micro-batch; each starts with the device's state
    parts: Sequence[Part]
    gradients: GradientReducer | None = None

    def follow(self, instructions: Iterable[Instruction]) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # the trace already holds any casts
            for instruction in instructions:
                if isinstance(instruction, Compute):
                    self._compute(instruction)
                elif isinstance(instruction, Transfer):
                    self._transfer(instruction)
                elif self.gradients:
                    self.gradients.reduce(instruction.nbytes)

    def _compute(self, task: Compute) -> None:
        op, device, tensors = task.op, self.devices[task.device], self.tensors[task.device][task.microbatch]
        part = self.parts[task.microbatch]
        try:
            if op.kind == INPUT:
                for value in op.outputs():
                    tensors[value] = conform(part.inputs[value].detach().to(device), value.layout)
            if op in part.seeds:
                with seeded(device, part.seeds[op]):
                    invoke(op, tensors, device, task.reuses)
            else:
                invoke(op, tensors, device, task.reuses)
            add_gradients(op, tensors, part.gradient_scale)
        except Exception as error:
            error.add_note(f"in op {op.name!r} on device {task.device} ({device})")
            raise
        for value in task.drops:
            del tensors[value]
        if self.gradients:
            for weight in task.completes:
                self.gradients.add(tensors[weight])

    def _transfer(self, transfer: Transfer) -> None:
        copy = transfer.copy
        tensors = self.tensors[transfer.device][copy.microbatch]
        match transfer.action:
            case "send":
                self.transport.send(copy, tensors.pop(copy.value) if transfer.drops else tensors[copy.value])
            case "expect":
                self.transport.expect(copy)
            case "receive":
                tensors[copy.value] = self.transport.receive(copy)
            case "settle":
                self.transport.settle(copy)
