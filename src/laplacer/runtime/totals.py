"""Figures that a split needs before its step, such as how many labels count, worked out from the inputs."""

from collections.abc import Callable, Iterable, Mapping

import torch

from laplacer.runtime.invoke import Tensors, conform, invoke
from laplacer.sources.tracing.program import Program, Value

Fetch = Callable[[Value], torch.Tensor]  # a buffer or constant, from whichever device holds it


class Totals:
    """Runs the ops that lead to `wanted`. The last of them may lie outside the program."""

    def __init__(self, program: Program, wanted: Iterable[Value]) -> None:
        self._inputs, self._wanted = program.inputs, list(wanted)
        self._needed = dict.fromkeys(self._wanted)
        makers = dict.fromkeys(value.producer for value in self._wanted)
        ops = []
        for op in reversed(dict.fromkeys([*program.ops, *makers])):
            if op and op in makers:
                ops.append(op)
                self._needed |= dict.fromkeys(op.reads())
                makers |= dict.fromkeys(value.producer for value in op.reads())
        self._ops = ops[::-1]

    def __call__(self, inputs: Mapping[str, torch.Tensor], fetch: Fetch, device: torch.device) -> Tensors:
        given = {value: fetch(value) for value in self._needed if value.is_state}
        for name, op in self._inputs.items():
            given |= {value: inputs[name].detach() for value in op.outputs() if value in self._needed}
        tensors = {value: conform(tensor.to(device), value.layout) for value, tensor in given.items()}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op in self._ops:
                invoke(op, tensors, device)
        return {value: tensors[value] for value in self._wanted}
