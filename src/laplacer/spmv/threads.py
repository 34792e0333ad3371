"""Running one task per device at the same time."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread

Task = Callable[[], bool]

_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
_current_core = ctypes.PyDLL(None).sched_getcpu if _HAS_AFFINITY else None


def run_together(tasks: Sequence[Task]) -> bool:
    """Run the first task here and the others on helpers. True if any of them returned True.

    A task that its helper has not begun by then is run here too, so a busy core delays nothing.
    """
    if len(tasks) <= 1:
        return any(task() for task in tasks)
    slots = [[task] for task in tasks]  # the first thread to pop a task runs it
    replies: SimpleQueue[bool | Exception] = SimpleQueue()
    with _helpers_lock:
        _helpers.extend(_Helper() for _ in range(len(tasks) - 1 - len(_helpers)))
    for helper, slot in zip(_helpers, slots[1:], strict=False):
        helper.leave_this_core()
        helper.inbox.put((slot, replies))
    for slot in slots:
        _claim_and_run(slot, replies)
    outcomes = [replies.get() for _ in tasks]
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return any(outcomes)


def _claim_and_run(slot: list[Task], replies: SimpleQueue) -> None:
    try:
        task = slot.pop()
    except IndexError:  # the other thread came first
        return
    try:
        replies.put(task())
    except Exception as error:
        replies.put(error)


class _Helper(Thread):
    """A thread that all operators share, and that sleeps between products.

    The futures of a ThreadPoolExecutor would cost a tenth of a product with two million entries.
    """

    def __init__(self) -> None:
        super().__init__(name="laplacer-spmv", daemon=True)
        self.inbox: SimpleQueue[tuple[list[Task], SimpleQueue]] = SimpleQueue()
        self._avoided = -1
        self.start()

    def run(self) -> None:
        while True:
            _claim_and_run(*self.inbox.get())

    def leave_this_core(self) -> None:
        """Linux likes to wake a thread on its waker's core, where short tasks then run one after another."""
        if _current_core and self.native_id and (core := _current_core()) != self._avoided:
            self._avoided = core
            with suppress(OSError):  # there is no other core, or a sandbox forbids it
                os.sched_setaffinity(self.native_id, os.sched_getaffinity(0) - {core})


_helpers: list[_Helper] = []
_helpers_lock = Lock()


def _forget_helpers() -> None:
    """A forked child has none of its parent's threads."""
    global _helpers_lock
    _helpers_lock = Lock()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
