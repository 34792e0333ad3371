"""Measuring what a traced model's ops, and copies between devices, cost on this machine."""

import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.runtime.devices import DeviceLike, check_present, local_transport, parse_device
from laplacer.runtime.execution import Execution
from laplacer.runtime.invoke import Tensors, add_gradients, invoke
from laplacer.runtime.schedule import Copy, Transfer
from laplacer.sources.tracing import trace_program
from laplacer.sources.tracing.program import INPUT, Layout, Op, Program, Ref, Value

_SMALL_BYTES, _LARGE_BYTES = 4, 2**24
_GPU_CALLS_PER_SAMPLE = 10  # so that waiting for the device is a small part of each sample


def profile(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    training: bool = False,
    optimizer: str | None = None,
    device: DeviceLike = "cpu",
    kind: str | None = None,
    repeats: int = 5,
) -> Graph:
    """`trace`, with each op's time measured on `device`. The model may be on the meta device.

    The times hold for every device of a cluster, or with `kind` only for the devices of that kind.
    """
    graph, program = trace_program(model, args, kwargs, training=training, optimizer=optimizer)
    return with_measured_times(graph, program, device, kind, repeats)


def with_measured_times(
    graph: Graph,
    program: Program,
    device: DeviceLike,
    kind: str | None = None,
    repeats: int = 5,
    track: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Graph:
    """Each distinct op and shape is timed once, alone on random inputs, so the model need not fit."""
    device = _measurable(device, repeats)
    shared = _shared_values(program)
    alike: dict[Hashable, list[Op]] = {}
    for op in program.ops:
        if op.kind != INPUT:
            alike.setdefault(_signature(op, shared), []).append(op)
    seconds, failures = graph.seconds.copy(), {}
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for ops in track(list(alike.values())):
            try:
                seconds[[graph.op_index[op.name] for op in ops]] = _time_op(ops[0], shared, device, repeats)
            except (RuntimeError, IndexError, ArithmeticError) as error:
                failures[ops[0].name] = str(error).partition("\n")[0]
    for name, reason in list(failures.items())[:1]:
        warnings.warn(
            f"{len(failures)} of {len(alike)} distinct ops did not run on {device} and keep their roofline "
            f"times. The first is {name}: {reason}",
            stacklevel=3,
        )
    facts = {"device": device_name(device), "distinct_ops": len(alike), "not_measured": list(failures)}
    facts |= {"threads": torch.get_num_threads()} if device.type == "cpu" else {}
    times: dict[str, Any] = {"kind_seconds": {kind: seconds}} if kind else {"seconds": seconds}
    return replace(graph, **times, info={**graph.info, "profile": facts})


def measure_link(source: DeviceLike, target: DeviceLike, repeats: int = 5) -> dict[str, float]:
    """`latency` and `bandwidth`, for a `Cluster`: a tensor goes there and back as a plan would send it."""
    devices = [_measurable(device, repeats) for device in (source, target)]
    if devices[0] == devices[1]:
        raise LaplacerError(f"nothing is copied from {devices[0]} to itself. Name two, like cpu:0 and cpu:1.")
    transport = local_transport(devices)

    def seconds_per_hop(size: int, hops: int) -> float:
        value = Value(Layout((size,), (1,), torch.uint8))
        tensor = torch.zeros(size, dtype=torch.uint8, device=devices[0])
        copies = [Copy(value, 0, hop % 2, 1 - hop % 2, hop) for hop in range(hops)]
        legs = [(Transfer(c.source, "send", c, True), Transfer(c.target, "receive", c)) for c in copies]
        instructions = [transfer for leg in legs for transfer in leg]

        def bounce() -> None:
            transport.run(Execution(transport, devices, [[{value: tensor}], [{}]], [{}]), instructions)

        return _median_seconds(bounce, devices, repeats) / hops

    latency, large = seconds_per_hop(_SMALL_BYTES, 100), seconds_per_hop(_LARGE_BYTES, 4)
    return {"latency": latency, "bandwidth": _LARGE_BYTES / max(large - latency, large / 2)}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _measurable(device: DeviceLike, repeats: int) -> torch.device:
    parsed = parse_device(device)
    check_present(parsed)
    if parsed.type not in ("cpu", "cuda"):
        raise LaplacerError(f"device {device!r} cannot be timed. Give 'cpu' or 'cuda:N'.")
    if not (isinstance(repeats, int) and 1 <= repeats <= 10_000):
        raise LaplacerError(f"repeats = {repeats!r}. Give a whole number from 1 to 10,000.")
    return parsed


def _shared_values(program: Program) -> set[Value]:
    """An in-place op must copy these first: they are the caller's, or a later op still reads them."""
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


def _time_op(op: Op, shared: set[Value], device: torch.device, repeats: int) -> float:
    inputs: Tensors = {value: _sample(value.layout, device) for value in (*op.reads(), *op.state())}
    reuses = [value for value in op.rewrites if value not in shared]
    calls = _GPU_CALLS_PER_SAMPLE if device.type == "cuda" else 1

    def run() -> None:
        for _ in range(calls):
            tensors = dict(inputs)
            invoke(op, tensors, device, reuses)
            add_gradients(op, tensors, 1.0)

    return _median_seconds(run, [device], repeats) / calls


def _sample(layout: Layout, device: torch.device) -> torch.Tensor:
    """Positive floats suit logarithms and roots, zero is a valid index, and a full mask selects the most."""
    tensor = layout.empty(device)
    return (
        tensor.uniform_(0.5, 1.0) if tensor.is_floating_point() else tensor.fill_(layout.dtype == torch.bool)
    )


def _median_seconds(function: Callable[[], None], devices: list[torch.device], repeats: int) -> float:
    """The first call chooses kernels and fills the allocator's cache, so it is not counted."""
    stamps = []
    for _ in range(repeats + 1):
        function()
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        stamps.append(time.perf_counter())
    return float(statistics.median(np.diff(stamps)))
