"""One step in progress: the generated code, its tensors, and what it calls to copy and reduce them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import torch

from laplacer.runtime.generated import Code, Function, Held
from laplacer.runtime.modes import on_plain_kernels
from laplacer.runtime.schedule import Compute, Copy
from laplacer.sources.tracing.program import Op, Value
from laplacer.sources.tracing.replay import Tensors


class Transport(Protocol):
    """How devices are driven and tensors move between them: by one thread, by many, or by processes."""

    def __deepcopy__(self, memo: Any) -> Self:
        """Copies of a placed model share its threads, streams and process groups."""
        return self

    def holds(self, device: int) -> bool:
        """Whether this process runs that device of the plan."""

    def run(self, execution: "Execution") -> None: ...

    def send(self, copy: Copy, tensor: torch.Tensor) -> None: ...

    def receive(self, copy: Copy) -> torch.Tensor: ...

    def expect(self, copy: Copy) -> None:
        """Tell the target that it now has room to receive the copy."""
        return

    def settle(self, copy: Copy) -> None:
        """Wait until the copy has left its source, which needs the tensor's memory back."""
        return

    def total_norm(self, own: torch.Tensor, order: float) -> torch.Tensor:
        """The norm over all devices, from that over the devices that this process runs."""
        return own

    def share(self, value: Value, tensor: torch.Tensor | None, device: int) -> torch.Tensor:
        """Hand an output, which is on `device`, to the caller."""


class GradientReducer(Protocol):
    def add(self, weight: torch.Tensor) -> None:
        """Take a weight whose `.grad` is final."""

    def reduce(self, nbytes: int) -> None:
        """Start to average the next bytes of those gradients over the replicas."""


class Part(NamedTuple):
    """The inputs and settings of one micro-batch."""

    inputs: Mapping[Value, torch.Tensor] = {}
    gradient_scale: float = 1.0
    seeds: Mapping[Op, int] = {}  # for its random ops


class Watcher(Protocol):
    """An object that is told of each op, on the thread that issues it."""

    def before(self, task: Compute) -> None:
        return

    def after(self, task: Compute, tensors: Tensors) -> None:
        """`tensors` has all that the op read or made. None of them has been freed yet."""
        return


_watcher = ContextVar[Watcher | None]("watcher", default=None)


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` of each op that runs inside, for measurements and tests.

    Watched calls run separately generated code, so other calls are not slowed.
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@dataclass
class Execution:
    """One run of generated code. A transport calls `follow` with the functions of each of its threads."""

    code: Code
    held: Held  # at first the state, and at the end the outputs too
    parts: Sequence[Part]
    transport: Transport | None = None
    reducer: GradientReducer | None = None
    rounds: int = 1  # to time code that is too short
    watcher: Watcher | None = field(default_factory=_watcher.get)

    def functions(self, device: int | None = None) -> list[Function]:
        return self.code.functions(device, self.watcher is not None)

    def follow(self, functions: list[Function]) -> None:
        on_plain_kernels(self._call, functions * self.rounds)

    def _call(self, functions: list[Function]) -> None:
        for function in functions:
            try:
                function.run(self.held, self.parts, self.transport, self.reducer, self.watcher)
            except Exception as error:
                self.code.name_the_op(error, function)
                raise
