"""Measuring what a traced model's ops cost on this machine."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.runtime.devices import DeviceLike
from laplacer.runtime.generated import Code
from laplacer.runtime.modes import without_autocast
from laplacer.runtime.portable_ops import function_on, saved_mean
from laplacer.runtime.schedule import Compute
from laplacer.runtime.stopwatch import Stopwatch
from laplacer.sources.tracing import trace_program
from laplacer.sources.tracing.attention_kernels import attention
from laplacer.sources.tracing.program import INPUT, Op, Program, Ref, TensorLayout, Value
from laplacer.sources.tracing.recurrent_kernels import RECURRENT_BACKWARD, lasting_reserve
from laplacer.sources.tracing.replay import Tensors, view

_PAST_THE_CACHE_BYTES = 2**27  # more than the last cache of a GPU, or of a group of cores
_SHORTEST_SAMPLE_SECONDS = 1e-3  # so that starting and waiting for the devices is a small part of it


def profile(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    training: bool = False,
    optimizer: str | None = None,
    device: DeviceLike | Sequence[DeviceLike] = "cpu",
    kind: str | None = None,
    repeats: int = 5,
    autocast: str | torch.dtype | None = None,
    tf32: bool | None = None,
) -> Graph:
    """`trace`, with each op's time measured on `device`. The model may be on the meta device.

    Devices that slow each other down, as the cores of one CPU do, are given as a list and all work at once.
    The times hold for every device of a cluster, or with `kind` only for the devices of that kind.
    """
    graph, program = trace_program(
        model, args, kwargs, training=training, optimizer=optimizer, autocast=autocast, tf32=tf32
    )
    return with_measured_times(graph, program, device, kind, repeats)


def with_measured_times(
    graph: Graph,
    program: Program,
    device: DeviceLike | Sequence[DeviceLike],
    kind: str | None = None,
    repeats: int = 5,
    track: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Graph:
    """Each distinct op and shape is timed once, on random inputs, so the model need not fit."""
    watch = Stopwatch([device] if isinstance(device, DeviceLike) else device, repeats)
    if len(names := {device_name(each) for each in watch.devices}) > 1:
        raise LaplacerError(
            f"the devices are of several kinds, {sorted(names)}. Profile each with its `kind`."
        )
    if graph.info.get("compiled"):
        raise LaplacerError(
            "cannot honour compiled = True: ops are timed one by one, so none is fused. Leave that out."
        )
    shared = _shared_values(program)
    alike: dict[Hashable, list[Op]] = {}
    for op in program.ops:
        if op.kind != INPUT:
            alike.setdefault(_signature(op, shared), []).append(op)
    seconds, failures = graph.seconds.copy(), {}
    with torch.random.fork_rng(watch.gpus), kernels_as_traced(graph.info.get("tf32")):
        for ops in track(list(alike.values())):
            try:
                seconds[[graph.op_index[op.name] for op in ops]] = _time_ops(ops, shared, watch)
            except (RuntimeError, IndexError, ArithmeticError) as error:
                failures[ops[0].name] = str(error).partition("\n")[0]
    for name, reason in list(failures.items())[:1]:
        warnings.warn(
            f"{len(failures)} of {len(alike)} distinct ops did not run on {min(names)} and keep their "
            f"estimated times. The first is {name!r}: {reason}",
            stacklevel=3,
        )
    facts = {"device": min(names), "distinct_ops": len(alike), "not_measured": list(failures)}
    facts |= {} if watch.gpus else {"threads": max(torch.get_num_threads() // len(watch.devices), 1)}
    times: dict[str, Any] = {"kind_seconds": {kind: seconds}} if kind else {"seconds": seconds}
    return replace(graph, **times, info={**graph.info, "profile": facts})


@contextmanager
def kernels_as_traced(tf32: bool | None) -> Iterator[None]:
    """Turn autocast off, since a trace holds every cast, and set TF32 unless `tf32` is `None`."""
    cudnn: Any = torch.backends.cudnn
    with without_autocast(), ExitStack() as stack:
        for backend in () if tf32 is None else (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "tf32" if tf32 else "ieee"
        yield


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _shared_values(program: Program) -> set[Value]:
    """The values that an in-place op must copy first, because the caller or a later op needs them."""
    last_reader = {value: op for op in program.ops for value in op.reads()}
    written = [(op, value) for op in program.ops for value in op.rewrites]
    inputs = {value for op in program.inputs.values() for value in op.outputs()}
    return inputs | {value for op, value in written if last_reader[value] is not op}


def _signature(op: Op, shared: set[Value]) -> Hashable:
    def shape_of(item: Any) -> Hashable:
        if isinstance(item, list | tuple):
            return tuple(map(shape_of, item))
        return item.layout if isinstance(item, Ref) else repr(item)

    copied = [value.layout for value in op.rewrites if value in shared]
    return op.function, shape_of([op.args, list(op.kwargs.items()), [ref for _, ref in op.gradients], copied])


def _time_ops(ops: list[Op], shared: set[Value], watch: Stopwatch) -> float:
    """The seconds that each of these like ops takes. As in a step, each has operands and results of its own.

    One op repeated on the same tensors would find them in the cache, and run faster than it ever will.
    """
    op, devices = ops[0], range(len(watch.devices))
    size = sum(value.layout.nbytes for value in {*op.reads(), *op.state(), *op.outputs()})
    count = min(len(ops), math.ceil(_PAST_THE_CACHE_BYTES / max(size, 1)))
    start = [_operands(op, device, count) for device in watch.devices]
    reuses = [value for value in op.rewrites if value not in shared]
    drops = list({term.value for _, term in op.gradients if term.value.producer is op})
    runs = [Compute(device, op, part, reuses, drops, []) for part in range(count) for device in devices]
    code, rounds = Code(runs, watch.devices), 1
    watch.seconds(code, start)  # the first call chooses kernels and fills the allocator's cache
    while watch.seconds(code, start, rounds) < _SHORTEST_SAMPLE_SECONDS:
        rounds *= 4
    return watch.median_seconds(code, start, rounds) / (count * rounds)


def _operands(op: Op, device: torch.device, count: int) -> list[Tensors]:
    lowest = 1.0 if op.rewrites else 0.5  # repeated in place, a smaller factor ends in slow subnormal numbers
    first = {value: _sample(value.layout, device, lowest) for value in (*op.reads(), *op.state())}
    sets = [first, *({value: tensor.clone() for value, tensor in first.items()} for _ in range(count - 1))]
    for tensors in sets if op.kind == "attention_backward" else ():
        # Without what a real forward pass saved, it would run that pass again.
        inputs = [ref and view(ref, tensors) for ref in op.args[1:5]]
        tensors[op.args[-1].value] = cast(torch.Tensor, attention(*inputs, **op.kwargs)[1])
    for tensors in sets if op.kind in RECURRENT_BACKWARD else ():
        inputs = [view(ref, tensors) for ref in op.args[1]]
        tensors[op.args[-1].value] = lasting_reserve(inputs, **op.kwargs)
    for tensors in sets if op.kind == "native_batch_norm_backward" and op.args[5] else ():
        # Only the mean from a real forward pass leads it to cuDNN's kernel.
        inputs = [view(arg, tensors) if isinstance(arg, Ref) else arg for arg in op.args]
        tensors[op.args[5].value] = saved_mean(function_on(device, op), inputs)
    return sets


def _sample(layout: TensorLayout, device: torch.device, lowest: float) -> torch.Tensor:
    """Positive floats suit logarithms and roots, zero is a valid index, and a full mask selects the most."""
    tensor = layout.empty(device)
    if tensor.is_floating_point():
        return tensor.uniform_(lowest, 1.0)
    return tensor.fill_(layout.dtype == torch.bool)
