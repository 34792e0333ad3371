"""A model traced for one kind of call, and scheduled by the plan."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.units import format_bytes
from laplacer.runtime.execution import Execution, Transport
from laplacer.runtime.invoke import Tensors, conform, view
from laplacer.runtime.matching import checked_trace
from laplacer.runtime.schedule import peak_bytes, schedule
from laplacer.runtime.tasks import tasks_in_order
from laplacer.sources.options import OPTIMIZER_COPIES
from laplacer.sources.tracing.calls import Call, state_names
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.program import Program, Ref

# A plan shrinks every tensor with the micro-batches, though a loss, say, stays as large.
_SLIGHT_OVERRUN = 0.01


class CompiledCall:
    def __init__(
        self, model: torch.nn.Module, call: Call, training: bool, plan: Plan, homes: Mapping[str, int]
    ) -> None:
        self.model, self.count = model, plan.microbatches
        self.program = whole = checked_trace(model, call, training, plan)
        if self.count > 1:
            self.program = _capture_part(model, call, self.count, training, whole.loss_index)
        self.whole_outputs = whole.outputs
        tasks = tasks_in_order(self.program, plan, homes)
        self.device_of = {value: task.device for task in tasks for value in task.op.state()}
        self.device_of |= {value: task.device for task in tasks for value in task.op.outputs()}
        room = self._room(plan, homes, training)
        self.instructions = schedule(self.program, tasks, room)
        _warn_of_overruns(peak_bytes(self.program, tasks, len(room)) - room, plan)
        self._constants: Tensors = {}

    def _room(self, plan: Plan, homes: Mapping[str, int], training: bool) -> list[float]:
        """Each device's memory less its resident state. Without a known memory, the planned peak."""
        room = list(plan.device_memory or plan.peak_memory)
        copies = OPTIMIZER_COPIES.get(plan.graph_info["optimizer"], 1)
        reached = {weight.names[0] for op in self.program.ops for weight, _ in op.gradients}
        for tensor, (name, *_) in state_names(self.model).items():
            is_trained = name in reached if training else tensor.requires_grad
            room[homes[name]] -= tensor.nbytes * (copies if is_trained else 1)
        return room

    def __call__(
        self,
        call: Call,
        transport: Transport,
        devices: Sequence[torch.device],
        on_gradient: Callable[[torch.Tensor], None] | None = None,
    ) -> Any:
        parts = [part.tensors for part in split(call, self.count)]
        inputs = [{op: part[name] for name, op in self.program.inputs.items()} for part in parts]
        tensors = [[dict(state) for _ in parts] for state in self._state(transport, devices)]
        transport.run(Execution(transport, devices, tensors, inputs, on_gradient), self.instructions)
        leaves = []
        for leaf, whole in zip(self.program.outputs, self.whole_outputs, strict=True):
            if isinstance(leaf, Ref):
                value, device = leaf.value, self.device_of[leaf.value]
                shared = [transport.share(value, part.get(value), device) for part in tensors[device]]
                leaves.append(join([view(leaf, {value: tensor}) for tensor in shared], whole))
            else:
                leaves.append(whole)
        return self.program.output_structure.fill(leaves)

    def _state(self, transport: Transport, devices: Sequence[torch.device]) -> list[Tensors]:
        """Looked up at every call, since a checkpoint may have replaced a parameter."""
        named = {names[0]: tensor for tensor, names in state_names(self.model).items()}
        state: list[Tensors] = [{} for _ in devices]
        for value in self.program.state:
            device = self.device_of.get(value)
            if device is None or not transport.holds(device):
                continue
            if value.constant is not None and value not in self._constants:
                if value.constant.is_meta:
                    raise LaplacerError(
                        "the model uses a meta tensor that is neither a parameter nor a buffer, so no "
                        "checkpoint can fill it. Register it as a buffer."
                    )
                self._constants[value] = value.constant.detach().to(devices[device])
            tensor = named[value.names[0]] if value.names else self._constants[value]
            state[device][value] = conform(tensor, value.layout)
            if value.is_parameter and state[device][value] is not tensor:
                raise LaplacerError(f"{value.names[0]} is not dense in memory. Make it contiguous first.")
        return state


def _warn_of_overruns(excess: Iterable[float], plan: Plan) -> None:
    for device, (over, memory) in enumerate(zip(excess, plan.device_memory, strict=False)):
        if over > _SLIGHT_OVERRUN * memory:
            warnings.warn(
                f"this call needs {format_bytes(over)} more than device {device} has. Trace with its inputs "
                "and its `train()` or `eval()` mode. If you did, describe the device with less memory.",
                stacklevel=1,
            )


def _capture_part(
    model: torch.nn.Module, call: Call, count: int, training: bool, loss_index: int | None
) -> Program:
    try:
        return capture(model, split(call, count)[0], training, loss_index)
    except LaplacerError as error:
        raise LaplacerError(
            f"the model takes the whole batch, but not a micro-batch, for which the first dimension of "
            f"{', '.join(call.batched)} is cut in {count}. If one of these has no batch, make it a buffer "
            f"or change the batch size. Or place with microbatches=1.\n{error}"
        ) from error


def split(call: Call, count: int) -> list[Call]:
    """Cut each tensor whose first dimension is the batch; the others go to every micro-batch whole."""
    if count == 1:
        return [call]
    batched = {name: tensor.chunk(count) for name, tensor in call.batched.items()}
    return [call.with_tensors({name: cut[part] for name, cut in batched.items()}) for part in range(count)]


def join(parts: list[torch.Tensor], whole: Ref) -> torch.Tensor:
    """Concatenate along the dimension that the split shortened. With none, as for a loss, take the mean."""
    if len(parts) == 1:
        return parts[0]
    shape, first = whole.layout.shape, parts[0]
    if first.shape == shape and first.is_floating_point():
        return torch.stack(parts).mean(0)
    if first.dim() + 1 == len(shape):  # a micro-batch of one, squeezed
        parts = [part.unsqueeze(0) for part in parts]
    for dim in range(len(shape)):
        if (*parts[0].shape[:dim], parts[0].shape[dim] * len(parts), *parts[0].shape[dim + 1 :]) == shape:
            return torch.cat(parts, dim)
    raise LaplacerError(
        f"an output of {first.dtype} and shape {shape} cannot be put together from micro-batches. "
        "Return it per sample, or place with microbatches=1."
    )
