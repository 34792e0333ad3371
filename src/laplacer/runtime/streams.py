"""One thread issues everything in plan order. GPUs overlap because their streams are asynchronous."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from laplacer.runtime.execution import Execution, Transport
from laplacer.runtime.schedule import Copy
from laplacer.sources.tracing.program import Value


def _is_between_gpus(source: torch.device, target: torch.device) -> bool:
    return source != target and source.type == target.type == "cuda"


class StreamTransport(Transport):
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        self._one_call = threading.Lock()
        self._in_flight: dict[int, tuple[torch.Tensor, Any]] = {}
        self._side_streams: dict[tuple[int, int], tuple[Any, Any]] = {}

    def holds(self, device: int) -> bool:
        return True

    def run(self, execution: Execution) -> None:
        with self._one_call:
            self._run(execution)

    def _run(self, execution: Execution) -> None:
        try:
            execution.follow(execution.functions())
        finally:
            self._in_flight.clear()
            # The caller may now overwrite an input or an output that a copy is still reading.
            for leaving, _ in self._side_streams.values():
                torch.cuda.current_stream(leaving.device).wait_stream(leaving)

    def send(self, copy: Copy, tensor: torch.Tensor) -> None:
        source, target = self.devices[copy.source], self.devices[copy.target]
        if not _is_between_gpus(source, target):
            self._in_flight[copy.number] = tensor.to(target), None
            return
        link = copy.source, copy.target
        if link not in self._side_streams:
            streams = {device: torch.cuda.Stream(device) for device in (source, target)}
            self._side_streams[link] = streams[source], streams[target]
        leaving, arriving = self._side_streams[link]
        leaving.wait_stream(torch.cuda.current_stream(source))
        # A copy between GPUs synchronises the current streams of both, so both must be side streams.
        with torch.cuda.stream(leaving), torch.cuda.stream(arriving):
            moved = tensor.to(target, non_blocking=True, copy=True)
        tensor.record_stream(leaving)
        self._in_flight[copy.number] = moved, arriving.record_event()

    def receive(self, copy: Copy) -> torch.Tensor:
        tensor, arrived = self._in_flight.pop(copy.number)
        if arrived is not None:
            stream = torch.cuda.current_stream(tensor.device)
            stream.wait_event(arrived)
            tensor.record_stream(stream)
        return tensor

    def share(self, value: Value, tensor: torch.Tensor | None, device: int) -> torch.Tensor:
        assert tensor is not None
        return tensor
