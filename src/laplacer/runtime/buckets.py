"""Averaging one device's gradients over the replicas, a bucket at a time, behind the backward pass."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

import torch

from laplacer.collectives.execution import all_reduce, rank_hosts
from laplacer.lowering.collectives import algorithm_of
from laplacer.problem.replication import Reduction
from laplacer.runtime.processes import ProcessTransport


class GradientBuckets:
    """Runs a step's collective tasks.

    Over gloo a thread reduces the buckets. Over NCCL a side stream does, fed by the calling thread,
    so that every rank issues its communication in one order.
    """

    def __init__(self, device_set: ProcessTransport, reduction: Reduction) -> None:
        self.device_set, self.bucket_bytes = device_set, reduction.bucket_bytes
        self.algorithm = algorithm_of(reduction)
        self._stream = torch.cuda.Stream(device_set.wire) if device_set.wire.type == "cuda" else None
        self._worker = ThreadPoolExecutor(1, "laplacer-reduce")
        self._waiting = deque[torch.Tensor]()  # final gradients, flat, that no all-reduce has taken yet
        self._held_back: set[torch.Tensor] | None = None
        self._running: list[Future[None]] = []
        rank_hosts(device_set.group, device_set.wire)  # now, so that no step waits for it

    def __deepcopy__(self, memo: Any) -> Self:
        """It holds nothing between steps, so copies of a model can share it."""
        return self

    @contextmanager
    def step(self, fixed_order: Iterable[torch.Tensor] | None = None) -> Iterator[None]:
        """Call `add` and `reduce` inside. On leaving, every gradient is the mean over the replicas.

        Replicas that run different programs may finish their gradients in different orders. Give them the
        weights in a `fixed_order`, in which all are then reduced at the end.
        """
        self._held_back = None if fixed_order is None else set()
        try:
            yield
            final, self._held_back = self._held_back or set(), None
            for weight in filter(final.__contains__, fixed_order or ()):
                self.add(weight)
            while self._waiting:
                self.reduce(self.bucket_bytes)
            for future in self._running:
                future.result()
            if self._stream:
                torch.cuda.current_stream(self.device_set.wire).wait_stream(self._stream)
        finally:
            for future in self._running:
                future.cancel()
            self._waiting, self._running, self._held_back = deque(), [], None

    def add(self, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        if self._held_back is not None:
            self._held_back.add(weight)
        elif weight.numel():
            self._waiting.append(_in_memory_order(weight.grad))

    def reduce(self, nbytes: int) -> None:
        """Start to average the next `nbytes` of final gradients. Each run of one dtype is an all-reduce."""
        slices: list[torch.Tensor] = []
        while self._waiting and (nbytes >= self._waiting[0].itemsize or not slices):
            gradient = self._waiting.popleft()
            count = max(nbytes // gradient.itemsize, 1)
            slices.append(gradient[:count])
            nbytes -= slices[-1].nbytes
            if count < len(gradient):
                self._waiting.appendleft(gradient[count:])
        for _, alike in groupby(slices, key=attrgetter("dtype")):
            self._launch(list(alike))

    def _launch(self, slices: list[torch.Tensor]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.device_set.wire))
            with torch.cuda.stream(self._stream):
                self._average(slices)
        else:
            self._running.append(self._worker.submit(self._average, slices))

    def _average(self, slices: list[torch.Tensor]) -> None:
        # Divided first, so that a sum of 16-bit gradients cannot overflow.
        bucket = torch.cat(slices).div_(len(self.device_set.ranks)).to(self.device_set.wire)
        with self.device_set.watching("while reducing gradients"):
            all_reduce(bucket, group=self.device_set.group, algorithm=self.algorithm)
        for own, mean in zip(slices, bucket.split([len(part) for part in slices]), strict=True):
            own.copy_(mean)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a dense tensor, whatever the order of its dimensions."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))
