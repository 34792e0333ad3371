"""A model traced for one kind of call, and scheduled by the plan."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from laplacer.problem import Plan
from laplacer.problem.units import format_bytes
from laplacer.runtime import draws
from laplacer.runtime.batch_parts import Feed
from laplacer.runtime.execution import Execution, GradientReducer, Part, Transport
from laplacer.runtime.generated import Code, Held
from laplacer.runtime.matching import check_same_state, checked_trace, plans_whole_layers
from laplacer.runtime.schedule import schedule
from laplacer.runtime.splitting import split_batch
from laplacer.runtime.state import BoundState
from laplacer.runtime.tasks import call_tasks
from laplacer.runtime.totals import MaskTest
from laplacer.sources.options import OPTIMIZER_COPIES
from laplacer.sources.tracing.calls import Call, state_names
from laplacer.sources.tracing.program import Ref
from laplacer.sources.tracing.recurrent import recurrent_layers
from laplacer.sources.tracing.replay import view

# A plan shrinks every tensor with the micro-batches, though a loss, say, stays as large.
_SLIGHT_OVERRUN = 0.01


class ScheduledCall:
    """One kind of call, ready to run: its trace, the parts of its batch, and each device's instructions.

    With replicas, it holds only the parts that `replica` runs.
    """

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
        with recurrent_layers(fused=plans_whole_layers(model, call, training, plan)):
            whole = checked_trace(model, call, training, plan)
            self.split = split_batch(model, call, whole, training, plan, replicas)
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
        self.mask_tests = [MaskTest(check) for check in self.split.whole.mask_checks]
        self._state: BoundState | None = None
        self._code: Code | None = None
        self._tensor_outputs = [i for i, leaf in enumerate(self.split.whole.outputs) if isinstance(leaf, Ref)]
        self._is_random = any(op.is_random for op in self.split.whole.ops)

    def _room(self, plan: Plan, training: bool) -> list[float]:
        """Each device's memory less its resident state. The planned peak stands in for an unknown memory."""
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
        """Run this replica's parts. Returns the output tensors by their place among the output's leaves."""
        if self._code is None or self._code.devices != devices:
            self._code, self._state = Code(self.instructions, devices), None
        if self._state is None:
            self._state = BoundState(
                self.model, self.programs, self.homes, self.device_of, self._code, transport
            )
        feed = self.split.feed(call, self._state.fetch, self._state.own_device)
        execution = Execution(self._code, self._state.held(), self._parts(feed), transport, gradients)
        transport.run(execution)
        return {index: self._output(index, feed, execution.held, transport) for index in self._tensor_outputs}

    def forget_state(self) -> None:
        """Look the weights and buffers up again at the next call, since one may have been replaced."""
        self._state = None

    def _parts(self, feed: Feed) -> list[Part]:
        # The replicas' gradients are averaged, where the parts' must be added.
        scale = len(self.split.parts_of) if self.parts else 0
        seed = draws.call_seed() if self._is_random else 0
        if len(self.split.rows) == 1 == scale and not self._is_random:
            return [Part(self.split.inputs(feed, 0))]
        return [
            Part(
                self.split.inputs(feed, part),
                scale * feed.gradient_weights[part],
                draws.op_seeds(streams, seed, part),
            )
            for part, streams in zip(self.parts or [0], self._streams, strict=True)
        ]

    def _output(self, index: int, feed: Feed, held: Held, transport: Transport) -> torch.Tensor:
        assert self._code
        pieces, numbers = [], self.parts or [0]
        for own, (part, program) in enumerate(zip(numbers, self.programs, strict=True)):
            leaf = program.outputs[index]
            value, device = leaf.value, self.device_of[leaf.value]
            tensor = held.get(self._code.slots[device, own, value])
            piece = view(leaf, {value: transport.share(value, tensor, device)})
            if len(self.split.rows) == 1:
                return piece
            weight = feed.output_weights[index][part] if index in feed.output_weights else 1
            # A part that counts for nothing may well be NaN.
            pieces.append(piece if weight == 1 else piece * weight if weight else torch.zeros_like(piece))
        pieces[1:] = [piece.to(pieces[0].device) for piece in pieces[1:]]
        return self.split.join(index, pieces, [self.split.sizes[part] for part in numbers])

    def outputs(self, tensors: Mapping[int, torch.Tensor]) -> Any:
        """Put the tensors back into the containers that the model returns, beside its other values."""
        whole = self.split.whole
        return whole.output_structure.fill(
            tensors.get(index, leaf) for index, leaf in enumerate(whole.outputs)
        )


def _warn_of_overruns(excess: Iterable[float], plan: Plan) -> None:
    for device, (over, memory) in enumerate(zip(excess, plan.device_memory, strict=False)):
        if over > _SLIGHT_OVERRUN * memory:
            warnings.warn(
                f"this call needs {format_bytes(over)} more than device {device} has. Trace with its inputs "
                "and its `train()` or `eval()` mode. If you did, describe the device with less memory.",
                stacklevel=1,
            )
