"""Running one task per device at the same time."""

import os
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Lock, Thread

Task = Callable[[], bool]

# Helpers are shared by all operators and sleep between products. A ThreadPoolExecutor would do,
# but its futures cost a tenth of a product with two million entries.
_inboxes: list[SimpleQueue] = []
_hiring = Lock()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_together(tasks: Sequence[Task]) -> bool:
    """Run the first task here and the others on helpers. True if any of them returned True."""
    if len(tasks) <= 1:
        return any(task() for task in tasks)
    with _hiring:
        while len(_inboxes) < len(tasks) - 1:
            _inboxes.append(SimpleQueue())
            Thread(target=_serve, args=(_inboxes[-1],), name="laplacer-spmv", daemon=True).start()
    replies: SimpleQueue[bool | Exception] = SimpleQueue()
    for inbox, task in zip(_inboxes, tasks[1:], strict=False):
        inbox.put((task, replies))
    outcomes = [tasks[0](), *(replies.get() for _ in tasks[1:])]
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return any(outcomes)


def _serve(inbox: SimpleQueue) -> None:
    while True:
        _answer(*inbox.get())


def _answer(task: Task, replies: SimpleQueue) -> None:
    try:
        replies.put(task())
    except Exception as error:
        replies.put(error)


def _forget_helpers() -> None:
    """A forked child has none of its parent's threads."""
    global _hiring
    _hiring = Lock()
    _inboxes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
