"""Figures that a split needs before its step, such as how many labels count, worked out from the inputs."""

from collections.abc import Callable, Iterable, Mapping

import torch

from laplacer.runtime.invoke import Tensors, conform, invoke, view
from laplacer.sources.tracing.batching import linearity
from laplacer.sources.tracing.batching.analysis import ignores_no_label
from laplacer.sources.tracing.program import INPUT, Op, Program, Ref, Value

Fetch = Callable[[Value], torch.Tensor]  # a buffer or constant, from whichever device holds it


class Totals:
    """Runs those of a program's ops that lead to `wanted`. A loss's count of labels needs no scores."""

    def __init__(self, program: Program, wanted: Iterable[Value]) -> None:
        self._inputs, self._wanted = program.inputs, list(wanted)
        needed = dict.fromkeys(self._wanted)
        makers, ops = {value.producer for value in needed}, []
        for op in reversed(program.ops):
            if op in makers:
                ops.append(op)
                reads = [ref.value for ref in _label_refs(op)] if linearity.counts_labels(op) else op.reads()
                needed |= dict.fromkeys(reads)
                makers.update(value.producer for value in reads)
        self._ops, self._needed = ops[::-1], needed

    def __call__(self, inputs: Mapping[str, torch.Tensor], fetch: Fetch, device: torch.device) -> Tensors:
        tensors = {
            value: conform(fetch(value).to(device), value.layout) for value in self._needed if value.is_state
        }
        for name, op in self._inputs.items():
            for value in filter(self._needed.__contains__, op.outputs()):
                tensors[value] = conform(inputs[name].detach().to(device), value.layout)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op in self._ops:
                if linearity.counts_labels(op):
                    counts = [value for value in self._needed if value.producer is op]
                    tensors |= dict.fromkeys(counts, _count_labels(op, tensors, device))
                elif op.kind != INPUT:
                    invoke(op, tensors, device)
        return {value: tensors[value] for value in self._wanted}


def _label_refs(op: Op) -> list[Ref]:
    named = op.arguments()
    return [] if ignores_no_label(op) else [ref for ref in (named["target"], named["weight"]) if ref]


def _count_labels(op: Op, tensors: Tensors, device: torch.device) -> torch.Tensor:
    named = op.arguments()
    dtype = named["self"].layout.dtype
    if ignores_no_label(op):
        return torch.full((), named["target"].layout.numel, dtype=dtype, device=device)
    labels = view(named["target"], tensors)
    counted = labels != named["ignore_index"]
    if named["weight"]:
        counted = view(named["weight"], tensors)[labels.long() * counted] * counted
    return counted.sum().to(dtype)
