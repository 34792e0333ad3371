"""How kernels are spread over threads."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

import numba

from laplacer.problem.hardware import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_WORTH_A_THREAD = 100_000  # ops simulated; handing work to a thread costs about as much as a fifth of that


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Inside, `num_threads()` is `count`, unless that is None. Threads past the cores would only queue."""
    token = _thread_limit.set(min(count, usable_cores()) if count else _thread_limit.get())
    try:
        yield
    finally:
        _thread_limit.reset(token)


def num_threads() -> int:
    """The running budget's threads, or else numba's setting (`NUMBA_NUM_THREADS`)."""
    return _thread_limit.get() or _numba_threads()


def _numba_threads() -> int:
    """Asking numba outright would start its OpenMP pool, which resets torch's thread count."""
    try:
        numba.threading_layer()
    except ValueError:  # not started, so nobody has called `numba.set_num_threads`
        return int(numba.config.NUMBA_NUM_THREADS)
    return int(numba.get_num_threads())


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="laplacer")


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work(item)` for all items at once. The calling thread takes the first."""
    if len(items) == 1:
        return [work(items[0])]
    others = [_pool(os.getpid()).submit(_alone, work, item) for item in items[1:]]
    return [_alone(work, items[0]), *(future.result() for future in others)]


def _alone(work: Callable[[Item], Result], item: Item) -> Result:
    """Work that is already in a thread starts no more, which could wait on a full pool for ever."""
    with using_threads(1):
        return work(item)


def over_rows(work: Callable[[slice], object], rows: int, ops_per_row: int) -> None:
    """Call `work` on slices that cover `rows`, in as many threads as the work repays."""
    parts = max(1, min(num_threads(), rows, rows * ops_per_row // _WORTH_A_THREAD))
    in_threads(work, [slice(rows * part // parts, rows * (part + 1) // parts) for part in range(parts)])
