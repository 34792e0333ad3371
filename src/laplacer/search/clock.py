"""Wall time that leaves out imports, and compiling kernels or loading them from numba's cache."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event


class _CompilerWatch(event.Listener):
    """Adds up the time during which some thread holds, or waits for, numba's compiler lock."""

    def __init__(self) -> None:
        self.lock, self.depth, self.since, self.total = threading.Lock(), 0, 0.0, 0.0

    def on_start(self, _: Any) -> None:
        with self.lock:
            self.depth += 1
            if self.depth == 1:
                self.since = time.perf_counter()

    def on_end(self, _: Any) -> None:
        with self.lock:
            self.depth -= 1
            if self.depth == 0:
                self.total += time.perf_counter() - self.since


_watch = _CompilerWatch()
event.register("numba:compiler_lock", _watch)


@contextmanager
def stopped() -> Iterator[None]:
    """For imports, which happen once in a process and have nothing to do with the problem."""
    _watch.on_start(None)
    try:
        yield
    finally:
        _watch.on_end(None)


def now() -> float:
    with _watch.lock:
        return (_watch.since if _watch.depth else time.perf_counter()) - _watch.total
