"""Figures that a call needs before its step, such as how many labels count, worked out from the inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from laplacer.runtime.execution import Execution, Part
from laplacer.runtime.generated import Code
from laplacer.runtime.schedule import Compute
from laplacer.sources.tracing.mask_checks import evaluate
from laplacer.sources.tracing.program import INPUT, MaskCheck, Op, Program, Value
from laplacer.sources.tracing.replay import Tensors, conform, view
from laplacer.sources.tracing.torch_internals import current_dispatch_mode

Fetch = Callable[[Value], torch.Tensor]  # a buffer or constant, from whichever device holds it
_CPU = torch.device("cpu")


class _FewOps:
    """Generated code for ops that all run on one device, and whose results are all kept."""

    def __init__(self, ops: Sequence[Op], wanted: Sequence[Value]) -> None:
        self._instructions = [Compute(0, op, 0, [], [], []) for op in ops if op.kind != INPUT]
        self._wanted, self._code = wanted, dict[torch.device, Code]()

    def __call__(self, given: Tensors, device: torch.device) -> Tensors:
        if device not in self._code:
            self._code[device] = Code(self._instructions, [device])
        code = self._code[device]
        held = code.holding(0, 0, {v: conform(tensor.to(device), v.layout) for v, tensor in given.items()})
        execution = Execution(code, held, [Part()], watcher=None)
        execution.follow(execution.functions())
        return {value: held[code.slots[0, 0, value]] for value in self._wanted}


class Totals:
    """Runs the ops that lead to `wanted`. The last of them may lie outside the program."""

    def __init__(self, program: Program, wanted: Iterable[Value]) -> None:
        self._inputs, self._wanted = program.inputs, list(wanted)
        self._needed = dict.fromkeys(self._wanted)
        makers = dict.fromkeys(value.producer for value in self._wanted)
        ops = []
        for op in reversed(dict.fromkeys([*program.ops, *makers])):
            if op and op in makers:
                ops.append(replace(op, gradients=[]))
                self._needed |= dict.fromkeys(op.reads())
                makers |= dict.fromkeys(value.producer for value in op.reads())
        self._ops = _FewOps(ops[::-1], self._wanted)

    def __call__(self, inputs: Mapping[str, torch.Tensor], fetch: Fetch, device: torch.device) -> Tensors:
        if not self._wanted:
            return {}
        given = {value: fetch(value) for value in self._needed if value.is_state}
        for name, op in self._inputs.items():
            given |= {value: inputs[name].detach() for value in op.outputs() if value in self._needed}
        return self._ops(given, device)


class MaskTest:
    """Tests whether a call's inputs answer a mask check as the traced ones did, such as "is it padded?"."""

    def __init__(self, check: MaskCheck) -> None:
        self._check, self._ops = check, _FewOps(check.ops, [check.condition.value])

    def __call__(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        check = self._check
        given = {value: inputs[name] for name, value in check.inputs.items()}
        if current_dispatch_mode() or any(type(t) is not torch.Tensor or t.is_meta for t in given.values()):
            return evaluate(check, inputs) == check.answer  # these may have no values
        return bool(view(check.condition, self._ops(given, _CPU))) == check.answer
