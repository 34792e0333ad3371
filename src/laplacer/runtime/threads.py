"""One thread per device, so that CPU cores work as devices. PyTorch's kernels release the GIL."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any

import torch

from laplacer.runtime.execution import Execution
from laplacer.runtime.generated import Function
from laplacer.runtime.schedule import Copy
from laplacer.runtime.streams import StreamTransport
from laplacer.sources.tracing.torch_internals import current_dispatch_mode

_STOP = object()


class _StoppedError(Exception):
    """Another device failed."""


def _keep_to_own_cores(device: int, count: int) -> None:
    """Left to itself, Linux wakes a receiving thread on its sender's core, and the two take turns."""
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        if share := len(cores) // count:
            os.sched_setaffinity(0, cores[device * share : (device + 1) * share])


class ThreadTransport(StreamTransport):
    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__(devices)
        self._workers = [
            ThreadPoolExecutor(1, "laplacer-device", _keep_to_own_cores, (device, len(devices)))
            for device in range(len(devices))
        ]
        # By source and target. A link delivers in the order of its reads.
        self._queues: dict[tuple[int, int], SimpleQueue[Any]] = {}

    def _run(self, execution: Execution) -> None:
        count = len(self.devices)
        self._queues = {(a, b): SimpleQueue() for a in range(count) for b in range(count)}
        if current_dispatch_mode():  # such as fake tensors: a mode sees only its own thread
            execution.follow(execution.functions())
            return
        threads = torch.get_num_threads()
        code = [execution.functions(device) for device in range(count)]
        futures = [
            worker.submit(self._work, execution, functions, max(threads // count, 1))
            for worker, functions in zip(self._workers, code, strict=True)
        ]
        try:
            wait(futures)
        finally:
            self._stop()
            wait(futures)
            if threads > 1:
                torch.set_num_threads(threads)  # the workers' share also became the default for new threads
        for error in (future.exception() for future in futures):
            if error and not isinstance(error, _StoppedError):
                raise error

    def _work(self, execution: Execution, functions: list[Function], threads: int) -> None:
        try:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            execution.follow(functions)
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        for queue in self._queues.values():
            queue.put(_STOP)

    def _next(self, source: int, target: int) -> Any:
        if (item := self._queues[source, target].get()) is _STOP:
            raise _StoppedError
        return item

    def send(self, copy: Copy, tensor: torch.Tensor) -> None:
        self._queues[copy.source, copy.target].put(tensor.to(self.devices[copy.target]))

    def receive(self, copy: Copy) -> torch.Tensor:
        return self._next(copy.source, copy.target)
