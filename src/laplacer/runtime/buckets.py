"""Averaging one device's gradients over the replicas, a bucket at a time, behind the backward pass."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import torch

from laplacer.collectives import Algorithm
from laplacer.collectives.execution import all_reduce, rank_hosts
from laplacer.problem.replication import Reduction
from laplacer.runtime.processes import ProcessTransport


class GradientBuckets:
    """Cuts the gradients as the plan's simulation does: in the order they are final, every so many bytes.

    Over gloo a thread reduces the buckets. Over NCCL a side stream does, fed by the calling thread,
    so that every rank issues its communication in one order.
    """

    def __init__(self, dp_group: ProcessTransport, reduction: Reduction) -> None:
        self.dp_group, self.bucket_bytes = dp_group, reduction.bucket_bytes
        self.algorithm = Algorithm(reduction.algorithm, reduction.radix, reduction.segment_bytes)
        self._stream = torch.cuda.Stream(dp_group.wire) if dp_group.wire.type == "cuda" else None
        self._worker = ThreadPoolExecutor(1, "laplacer-reduce")
        self._slices: list[torch.Tensor] = []
        self._filled = 0
        self._running: list[Future[None]] = []
        rank_hosts(dp_group.group, dp_group.wire)  # now, so that no step waits for it

    def __deepcopy__(self, memo: Any) -> Self:
        """Empty between steps, so copies of a model can share it."""
        return self

    @contextmanager
    def step(self) -> Iterator[None]:
        """Call `add` inside. On leaving, every gradient is the mean over the replicas."""
        try:
            yield
            self._launch()
            for future in self._running:
                future.result()
            if self._stream:
                torch.cuda.current_stream(self.dp_group.wire).wait_stream(self._stream)
        finally:
            for future in self._running:
                future.cancel()
            self._slices, self._filled, self._running = [], 0, []

    def add(self, weight: torch.Tensor) -> None:
        """Take a weight whose `.grad` is final."""
        assert weight.grad is not None
        rest = _in_memory_order(weight.grad)
        if self._slices and self._slices[0].dtype != rest.dtype:
            self._launch()
        while len(rest):
            room = max((self.bucket_bytes - self._filled) // rest.itemsize, 1)
            self._slices.append(rest[:room])
            self._filled, rest = self._filled + self._slices[-1].nbytes, rest[room:]
            if self._filled + rest.itemsize > self.bucket_bytes:
                self._launch()

    def _launch(self) -> None:
        slices, self._slices, self._filled = self._slices, [], 0
        if slices and self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.dp_group.wire))
            with torch.cuda.stream(self._stream):
                self._average(slices)
        elif slices:
            self._running.append(self._worker.submit(self._average, slices))

    def _average(self, slices: list[torch.Tensor]) -> None:
        # Divided first, so that a sum of 16-bit gradients cannot overflow.
        bucket = torch.cat(slices).div_(len(self.dp_group.ranks)).to(self.dp_group.wire)
        with self.dp_group.watching("while reducing gradients"):
            all_reduce(bucket, group=self.dp_group.group, algorithm=self.algorithm)
        for own, mean in zip(slices, bucket.split([len(part) for part in slices]), strict=True):
            own.copy_(mean)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a dense tensor, whatever the order of its dimensions."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))
