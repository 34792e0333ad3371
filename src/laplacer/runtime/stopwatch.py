"""Timing instructions as generated code, on the threads and streams that run a real step."""

import statistics
import time
from collections.abc import Sequence

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.devices import DeviceLike, local_transport, parse_device
from laplacer.runtime.execution import Execution, Part
from laplacer.runtime.generated import Code, Held
from laplacer.sources.tracing.replay import Tensors

Start = Sequence[Sequence[Tensors]]  # what each device holds, by micro-batch


class Stopwatch:
    def __init__(self, devices: Sequence[DeviceLike], repeats: int) -> None:
        self.devices, self.repeats = [parse_device(device) for device in devices], repeats
        if {device.type for device in self.devices} - {"cpu", "cuda"} or not devices:
            raise LaplacerError(f"the devices {list(devices)} cannot be timed. Give 'cpu' or 'cuda:N'.")
        if not (isinstance(repeats, int) and 1 <= repeats <= 10_000):
            raise LaplacerError(f"repeats = {repeats!r}. Give a whole number from 1 to 10,000.")
        self.gpus = [device for device in self.devices if device.type == "cuda"]
        self._transport = local_transport(self.devices)

    def seconds(self, code: Code, start: Start, rounds: int = 1) -> float:
        """The time of one run. The first run's includes generating the code."""
        held: Held = {}
        for device, parts in enumerate(start):
            for part, tensors in enumerate(parts):
                held |= code.holding(device, part, tensors)
        execution = Execution(code, held, [Part()] * len(start[0]), self._transport, rounds=rounds)
        began = self._now()
        self._transport.run(execution)
        return self._now() - began

    def median_seconds(self, code: Code, start: Start, rounds: int = 1) -> float:
        return statistics.median(self.seconds(code, start, rounds) for _ in range(self.repeats))

    def _now(self) -> float:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()
