"""The lines of Python that carry out one instruction. A linear layer becomes:

v1 = k0(held[1], v0, held[0].as_strided(k1, k2))
if v1.stride() != k3: v1 = conform(v1, k4)
del v0
"""

import keyword
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from laplacer.runtime.bindings import fastest_call
from laplacer.runtime.draws import seeded
from laplacer.runtime.factories import factory
from laplacer.runtime.gradients import add_gradient, hand_over_gradient
from laplacer.runtime.modes import with_autograd
from laplacer.runtime.portable_ops import COPYING_SPLITS, function_on
from laplacer.runtime.schedule import Compute, Instruction, Transfer
from laplacer.runtime.variables import Variables
from laplacer.sources.tracing.aten_calls import flat_results
from laplacer.sources.tracing.attention_kernels import attention
from laplacer.sources.tracing.program import INPUT, Formula, Op, Ref, TensorLayout, Value
from laplacer.sources.tracing.recurrent_kernels import RECURRENT_BACKWARD, recurrent
from laplacer.sources.tracing.replay import conform, number_of
from laplacer.sources.tracing.torch_internals import schema

HEADER = "def run(held, parts, transport, reducer, watcher):"
HELPERS = {each.__name__: each for each in (add_gradient, conform, flat_results, hand_over_gradient, seeded)}


def statements(
    instruction: Instruction, names: Variables, devices: Sequence[torch.device], is_watched: bool
) -> Iterator[str]:
    if isinstance(instruction, Compute):
        yield from _OpWriter(instruction, names, devices[instruction.device]).lines(is_watched)
    elif isinstance(instruction, Transfer):
        yield _transfer(instruction, names)
    else:
        yield f"if reducer: reducer.reduce({instruction.nbytes:d})"


def _transfer(transfer: Transfer, names: Variables) -> str:
    copy, buffer = (
        names.constant(transfer.copy),
        (transfer.device, transfer.copy.microbatch, transfer.copy.value),
    )
    if transfer.action == "receive":
        return f"{names.assign(buffer)} = transport.receive({copy})"
    if transfer.action == "send":
        send = f"transport.send({copy}, {names.read(buffer)})"
        return f"{send}; del {names.drop(buffer)}" if transfer.drops else send
    return f"transport.{transfer.action}({copy})"


class _OpWriter:
    def __init__(self, task: Compute, names: Variables, device: torch.device) -> None:
        self.task, self.op, self.names, self.device = task, task.op, names, device
        self.bound, self.part = names.constant, f"parts[{task.microbatch}]"

    def lines(self, is_watched: bool) -> Iterator[str]:
        task, op = self.task, self.op
        if is_watched:
            yield f"watcher.before({self.bound(task)})"
        if op.kind == INPUT:
            for value in op.outputs():
                given = f"{self.part}.inputs[{self.bound(value)}].detach().to({self.bound(self.device)})"
                yield f"{self._assign(value)} = conform({given}, {self.bound(value.layout)})"
        elif op.function is not None:
            for old, new in op.rewrites.items():
                yield f"{self._assign(new)} = {self._read(old)}{'' if old in task.reuses else '.clone()'}"
            yield from self._results(self._call())
        yield from (self._gradient(weight, term) for weight, term in op.gradients)
        if is_watched:
            touched = (*op.reads(), *op.state(), *op.outputs())
            tensors = ", ".join(f"{self.bound(value)}: {self._read(value)}" for value in touched)
            yield f"watcher.after({self.bound(task)}, {{{tensors}}})"
        if task.drops:
            yield f"del {', '.join(self.names.drop((task.device, task.microbatch, v)) for v in task.drops)}"
        yield from (f"if reducer: reducer.add({self._read(weight)})" for weight in task.completes)

    def _read(self, value: Value) -> str:
        return self.names.read((self.task.device, self.task.microbatch, value))

    def _assign(self, value: Value) -> str:
        return self.names.assign((self.task.device, self.task.microbatch, value))

    def _call(self) -> str:
        op, named = self.op, dict(self.op.kwargs)
        if op.args and type(op.args[0]) is TensorLayout:
            (function, args), named = factory(op, self.device), {}
        else:
            function, args = fastest_call(function_on(self.device, op), op), list(op.args)
        if _may_use_autograd(op):
            function = partial(with_autograd, function)
        if "device" in named:
            named["device"] = self.device
        arguments = list(map(self._argument, args))
        for name, item in named.items():  # the author of a custom op chooses these names
            is_plain = (
                name.isascii() and name.isidentifier() and name[0] != "_" and not keyword.iskeyword(name)
            )
            text = self._argument(item)
            arguments.append(f"{name}={text}" if is_plain else f"**{{{self.bound(name)}: {text}}}")
        if not op.is_random:
            return f"{self.bound(function)}({', '.join(arguments)})"
        seed = f"{self.part}.seeds.get({self.bound(op)}, 0)"
        return f"seeded({', '.join([self.bound(self.device), seed, self.bound(function), *arguments])})"

    def _argument(self, item: Any) -> str:
        kind = type(item)
        if kind is Ref:
            return self._view(item, self.op.rewrites.get(item.value, item.value))
        if kind is Formula:
            return (
                f"{self.bound(partial(number_of, item))}({', '.join(map(self._read, item.items.values()))})"
            )
        if kind is not list and kind is not tuple:
            return self.bound(item)
        if all(isinstance(part, int) for part in item):
            return self.bound(tuple(item))
        return f"[{', '.join(map(self._argument, item))}]"

    def _view(self, ref: Ref, value: Value) -> str:
        base = self._read(value)
        if ref.is_whole:
            return base
        offset = f", {base}.storage_offset() + {ref.offset:d}" if ref.offset else ""
        return f"{base}.as_strided({self.bound(ref.layout.shape)}, {self.bound(ref.layout.stride)}{offset})"

    def _results(self, call: str) -> Iterator[str]:
        lists = _list_results(self.op.function) if schema(self.op.function) else None
        # The size that an op such as `nonzero` finds comes last among its results, and is not returned.
        results = self.op.results if lists is None or any(lists) else self.op.results[: len(lists)]
        if not any(results):
            yield call
        elif lists == (False,) and results[0]:
            yield from self._keep(results[0], call)
        else:
            is_flat = len(results) > 1 if lists is None else len(lists) == 1 or not any(lists)
            yield f"results = {call}" if is_flat else f"results = flat_results({call})"
            for index, value in enumerate(results):
                yield from self._keep(value, f"results[{index}]") if value else ()
            yield "del results"

    def _keep(self, value: Value, result: str) -> Iterator[str]:
        name, layout = self._assign(value), value.layout
        if self.op.returns_views and self.op.kind not in COPYING_SPLITS:
            yield f"{name} = {self.bound(layout)}.empty({self.bound(self.device)}).copy_({result})"
            return
        yield f"{name} = {result}"
        if layout.numel > 1:
            check = f"{name}.stride() != {self.bound(layout.stride)}"
            yield f"if {check}: {name} = conform({name}, {self.bound(layout)})"

    def _gradient(self, weight: Value, term: Ref) -> str:
        function = "add_gradient"
        if self._is_spare(term) and _lies_alike(term.layout, weight.layout):
            function, term = "hand_over_gradient", Ref(term.value, weight.layout)
        return f"{function}({self._read(weight)}, {self._view(term, term.value)}, {self.part}.gradient_scale)"

    def _is_spare(self, term: Ref) -> bool:
        """Whether the term is all of a new tensor that has no other use. A custom op may keep its result."""
        op, value = self.op, term.value
        is_new = getattr(op.function, "namespace", "") == "aten" or op.kind in RECURRENT_BACKWARD
        is_only_use = value in self.task.drops and sum(ref.value is value for _, ref in op.gradients) == 1
        return is_new and value in op.results and is_only_use and term.layout.numel == value.layout.numel


def _may_use_autograd(op: Op) -> bool:
    """Whether the op's function may use autograd.

    Attention and recurrent layers do if they are trained, and any op from outside ATen might.
    """
    if op.function is attention or op.function is recurrent:
        return bool(op.kwargs.get("gradients") or ("layer" in op.kwargs and any(op.kwargs["layer"].trained)))
    return getattr(op.function, "namespace", "") != "aten"


def _lies_alike(first: TensorLayout, second: TensorLayout) -> bool:
    steps = zip(first.shape, first.stride, second.stride, strict=False)
    return first[::2] == second[::2] and all(size == 1 or a == b for size, a, b in steps)


@cache
def _list_results(function: Any) -> tuple[bool, ...]:
    """For each result in the op's schema, whether it is a list."""
    return tuple(isinstance(result.type, torch.ListType) for result in schema(function).returns)
