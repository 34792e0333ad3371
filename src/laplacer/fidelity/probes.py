"""Timing a few kernels and the host on this machine, for a device's entry in a cluster file."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from laplacer.cost.host_times import issue_seconds
from laplacer.fidelity.calibration import calibrate, probe_ops
from laplacer.problem import Cluster
from laplacer.problem.hardware import usual_reserve
from laplacer.problem.op_sizes import OpSizes
from laplacer.runtime.profiling import device_name, kernels_as_traced
from laplacer.sources.tracing import trace

_SIDES = {"cuda": 4096, "cpu": 256}
_CALLS = 50  # in one timing: enough to warm a GPU up, and few enough for its queue
_TRIAL_OVERHEAD = 1e-5


def fitted_device(device: torch.device, kind: str | None, repeats: int) -> tuple[dict[str, Any], float]:
    """The device's entry, and the mean error that is left on the timed kernels."""
    ops, kind = probe_ops(_SIDES[device.type]), kind or device_name(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), kernels_as_traced(tf32=False):
        time_calls = (
            partial(_gpu_seconds, device, _call_of(ops[0], device)) if device.type == "cuda" else None
        )
        seconds = [_median(time_calls or _cpu_seconds, _call_of(op, device), repeats) for op in ops]
        keys, error = calibrate(kind, ops, seconds)
        if device.type == "cpu":  # it issues its own ops, so it has no host overhead
            memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            return {"kind": kind, "memory": memory, **keys}, error
        memory = torch.cuda.get_device_properties(device).total_memory
        keys["host_overhead"] = float(f"{host_overhead(device, repeats):.3g}")
    return {"kind": kind, "memory": memory, "reserve": int(usual_reserve(memory)), **keys}, error


class _TinyTransformer(torch.nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(d_model=16, nhead=2, dim_feedforward=16, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(tokens).sum()


def host_overhead(device: torch.device, repeats: int) -> float:
    """The host's overhead per op, from training steps whose kernels are too small to add any time."""
    model, tokens = _TinyTransformer(), torch.ones(2, 8, 16)
    host = Cluster([{"memory": 2**40, "host_overhead": _TRIAL_OVERHEAD}])
    predicted = issue_seconds(trace(model, (tokens,), training=True), host).sum()
    model, tokens = model.to(device), tokens.to(device)

    def step() -> None:
        model.zero_grad()
        model(tokens).backward()

    return float(_TRIAL_OVERHEAD * _median(_cpu_seconds, step, repeats) / predicted)


def _call_of(op: OpSizes, device: torch.device) -> Callable[[], Any]:
    """Random operands, since a GPU draws less power on zeros and then runs faster."""
    operands = [
        torch.randn(each.shape, dtype=getattr(torch, each.dtype), device=device) for each in op.operands
    ]
    function = getattr(torch, op.op_type)
    return partial(function, *operands, out=function(*operands))


def _median(time_calls: Callable[[Any], float], call: Callable[[], Any], repeats: int) -> float:
    call()
    return statistics.median(time_calls(call) for _ in range(repeats)) / _CALLS


def _cpu_seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return time.perf_counter() - began


def _gpu_seconds(device: torch.device, long_call: Callable[[], Any], call: Callable[[], Any]) -> float:
    """The calls queue up behind long ones, so the GPU never waits for the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream(device)
    for _ in range(4):
        long_call()
    start.record(stream)
    for _ in range(_CALLS):
        call()
    end.record(stream)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
