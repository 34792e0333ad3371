"""A model traced for one kind of call, and scheduled by the plan."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.units import format_bytes
from laplacer.runtime import draws
from laplacer.runtime.batch_parts import Feed
from laplacer.runtime.execution import Execution, GradientReducer, Part, Transport
from laplacer.runtime.invoke import Tensors, conform, view
from laplacer.runtime.matching import check_same_state, checked_trace
from laplacer.runtime.schedule import schedule
from laplacer.runtime.splitting import split_batch
from laplacer.runtime.tasks import call_tasks
from laplacer.runtime.weights import put
from laplacer.sources.options import OPTIMIZER_COPIES
from laplacer.sources.tracing.calls import Call, state_names
from laplacer.sources.tracing.program import Ref, TensorLayout, Value

# A plan shrinks every tensor with the micro-batches, though a loss, say, stays as large.
_SLIGHT_OVERRUN = 0.01


class CompiledCall:
    """For one of the plan's replicas, which runs its own parts of the batch."""

    def __init__(
        self,
        model: torch.nn.Module,
        call: Call,
        training: bool,
        plan: Plan,
        homes: Mapping[str, int],
        replica: int = 0,
        replicas: int = 1,
    ) -> None:
        check_same_state(model, homes)
        self.model, self.homes = model, homes
        self.split = split_batch(
            model, call, checked_trace(model, call, training, plan), training, plan, replicas
        )
        self.parts = self.split.parts_of[replica]
        # A replica that a short batch leaves empty still has a place in the reduction. It runs at no weight.
        self.programs = [self.split.programs[part] for part in self.parts or [0]]
        self.tasks = call_tasks(self.programs, plan, homes)
        self.device_of = {value: task.device for task in self.tasks.ops for value in task.op.state()}
        self.device_of |= {value: task.device for task in self.tasks.ops for value in task.op.outputs()}
        room = self._room(plan, training)
        self.instructions = schedule(self.tasks, room)
        _warn_of_overruns(self.tasks.tasks.buffers.peaks(len(room)) - room, plan)
        self._streams = [draws.stream_numbers(program) for program in self.programs]
        self._changed = {value for task in self.tasks.ops for value in task.op.changes}
        self._is_random = any(op.is_random for op in self.split.whole.ops)

    def _room(self, plan: Plan, training: bool) -> list[float]:
        """Each device's memory less its resident state. Without a known memory, the planned peak."""
        room = list(plan.device_memory or plan.peak_memory)
        copies = OPTIMIZER_COPIES.get(plan.graph_info["optimizer"], 1)
        reached = {weight.names[0] for op in self.split.whole.ops for weight, _ in op.gradients}
        for tensor, (name, *_) in state_names(self.model).items():
            is_trained = name in reached if training else tensor.requires_grad
            room[self.homes[name]] -= tensor.nbytes * (copies if is_trained else 1)
        return room

    def __call__(
        self,
        call: Call,
        transport: Transport,
        devices: Sequence[torch.device],
        gradients: GradientReducer | None = None,
    ) -> dict[int, torch.Tensor]:
        """The outputs that are tensors, by their place among the leaves, over this replica's samples."""
        named = {names[0]: tensor for tensor, names in state_names(self.model).items()}

        def fetch(value: Value) -> torch.Tensor:
            if value.constant is not None:
                return _constant(value)
            home, tensor = self.homes[value.names[0]], named[value.names[0]].detach().contiguous()
            return transport.share(
                Value(TensorLayout.of(tensor)), tensor if transport.holds(home) else None, home
            )

        own = next(device for index, device in enumerate(devices) if transport.holds(index))
        feed = self.split.feed(call, fetch, own)
        state = self._state(named, transport, devices)
        tensors = [[dict(held) for _ in self.programs] for held in state]
        transport.run(Execution(transport, devices, tensors, self._parts(feed), gradients), self.instructions)
        leaves = enumerate(self.split.whole.outputs)
        return {i: self._output(i, feed, tensors, transport) for i, leaf in leaves if isinstance(leaf, Ref)}

    def _parts(self, feed: Feed) -> list[Part]:
        # The replicas' gradients are averaged, where the parts' must be added.
        scale = len(self.split.parts_of) if self.parts else 0
        seed = draws.call_seed() if self._is_random else 0
        return [
            Part(
                self.split.inputs(feed, part),
                scale * feed.gradient_weights[part],
                draws.op_seeds(streams, seed, part),
            )
            for part, streams in zip(self.parts or [0], self._streams, strict=True)
        ]

    def _output(
        self, index: int, feed: Feed, tensors: list[list[Tensors]], transport: Transport
    ) -> torch.Tensor:
        pieces, numbers = [], self.parts or [0]
        for own, (part, program) in enumerate(zip(numbers, self.programs, strict=True)):
            leaf = program.outputs[index]
            value, device = leaf.value, self.device_of[leaf.value]
            piece = view(leaf, {value: transport.share(value, tensors[device][own].get(value), device)})
            weight = feed.output_weights[index][part] if index in feed.output_weights else 1
            # A part that counts for nothing may well be NaN.
            pieces.append(piece if weight == 1 else piece * weight if weight else torch.zeros_like(piece))
        pieces = [piece.to(pieces[0].device) for piece in pieces]
        return self.split.join(index, pieces, [self.split.sizes[part] for part in numbers])

    def outputs(self, tensors: Mapping[int, torch.Tensor]) -> Any:
        """In the model's own containers, with the leaves that are no tensors."""
        whole = self.split.whole
        return whole.output_structure.fill(
            tensors.get(index, leaf) for index, leaf in enumerate(whole.outputs)
        )

    def _state(
        self, named: Mapping[str, torch.Tensor], transport: Transport, devices: Sequence[torch.device]
    ) -> list[Tensors]:
        """Looked up at every call, since a checkpoint may have replaced a parameter."""
        state: list[Tensors] = [{} for _ in devices]
        for value in {value: None for program in self.programs for value in program.state}:
            device = self.device_of.get(value)
            if value.aliases and not value.names and not all(map(transport.holds, range(len(devices)))):
                raise LaplacerError(
                    "the model uses a plain tensor that shares the memory of a weight or buffer, which "
                    "other ranks cannot follow. Register it as a buffer."
                )
            if device is None or not transport.holds(device):
                continue
            if value.names:
                state[device][value] = self._in_place(named[value.names[0]], value, devices[device])
            else:
                own = _constant(value)
                state[device][value] = conform(
                    own if value.aliases else own.to(devices[device]), value.layout
                )
        return state

    def _in_place(self, tensor: torch.Tensor, value: Value, device: torch.device) -> torch.Tensor:
        """A layer or buffer that was swapped in is moved to the place of the old one."""
        if tensor.is_meta and device.type != "meta":
            raise LaplacerError(f"{value.names[0]} is on the meta device, and has no values. Load it first.")
        if tensor.device != device and not tensor.device.type == device.type == "cpu":
            put(self.model, tensor, list(value.names), tensor.detach().to(device))
        dense = conform(tensor, value.layout)
        if dense is not tensor and value.is_parameter:
            raise LaplacerError(f"{value.names[0]} is not dense in memory. Make it contiguous first.")
        if dense is not tensor and value in self._changed:  # else the writes would go to a copy
            tensor.data = dense
        return dense


def _constant(value: Value) -> torch.Tensor:
    assert value.constant is not None
    if value.constant.is_meta:
        raise LaplacerError(
            "the model uses a meta tensor that is neither a parameter nor a buffer, so no "
            "checkpoint can fill it. Register it as a buffer."
        )
    return value.constant.detach()


def _warn_of_overruns(excess: Iterable[float], plan: Plan) -> None:
    for device, (over, memory) in enumerate(zip(excess, plan.device_memory, strict=False)):
        if over > _SLIGHT_OVERRUN * memory:
            warnings.warn(
                f"this call needs {format_bytes(over)} more than device {device} has. Trace with its inputs "
                "and its `train()` or `eval()` mode. If you did, describe the device with less memory.",
                stacklevel=1,
            )
