"""The timing rule: a task starts when all that it waits for has finished and its resources are free.

`TaskGraph` applies it to any tasks, and so defines every simulated time. Kernels inline `hold`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from laplacer.heaps import Heaps, new_heaps, pop, push
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Floats, Ints

_MOST_RESOURCES = 3  # of one task


@step
def later(first: float, second: float) -> float:
    """`max` without its care for NaN, which makes it one instruction."""
    return first if first > second else second


@step
def finish_time(ready: float, free: float, seconds: float) -> Any:
    return later(ready, free) + seconds


@step
def hold(free: Floats, resource: Any, ready: float, seconds: float) -> Any:
    """Give the resource to a task as soon as both are ready. Returns when the task lets go of it."""
    finish = free[resource] = finish_time(ready, free[resource], seconds)
    return finish


class _Tasks(NamedTuple):
    seconds: Floats
    delay: Floats
    resources: Ints  # (slots, tasks)
    first: Ints  # (waits,) task `then[i]` waits for task `first[i]`
    then: Ints


class _Run(NamedTuple):
    start: Floats  # until a task has started, when it is ready
    finish: Floats
    free: Floats  # (resources,)
    waiting: Ints  # (tasks,) for how many others
    last_wait: Ints  # (tasks,) with `earlier_wait`, a linked list of the waits for it, numbered from 1
    earlier_wait: Ints
    ready: Heaps


class TaskGraph:
    """Tasks and their dependencies, added an array at a time. Arguments broadcast against each other."""

    def __init__(self) -> None:
        self.count = 0
        self._seconds: list[Floats] = []
        self._resources: list[Ints] = []
        self._waits: list[Ints] = [np.zeros((2, 0), np.int32)]

    def add(self, seconds: ArrayLike, *resources: ArrayLike, delay: ArrayLike = 0.0) -> Ints:
        """Tasks that hold their resources for `seconds`, and finish `delay` later. Resource -1 is none."""
        shape, unused = (
            np.broadcast(seconds, delay, *resources).shape,
            [-1] * (_MOST_RESOURCES - len(resources)),
        )
        self._seconds.append(rows_of(shape, np.float64, seconds, delay))
        self._resources.append(rows_of(shape, np.int32, *resources, *unused))
        first, self.count = self.count, self.count + math.prod(shape)
        return np.arange(first, self.count, dtype=np.int32).reshape(shape)

    def chain(self, first: ArrayLike, then: ArrayLike) -> None:
        """Make each of `then` wait for the matching one of `first`."""
        self._waits.append(rows_of(np.broadcast(first, then).shape, np.int32, first, then))

    def run(self) -> tuple[Floats, Floats]:
        """The start and the finish of every task."""
        (seconds, delay), (first, then) = np.hstack(self._seconds), np.hstack(self._waits)
        tasks = _Tasks(seconds, delay, np.hstack(self._resources), first, then)
        run = _Run(
            start=np.zeros(self.count),
            finish=np.zeros(self.count),
            free=np.zeros(tasks.resources.max() + 1),
            waiting=np.zeros(self.count, np.int32),
            last_wait=np.zeros(self.count, np.int32),
            earlier_wait=np.zeros(len(first) + 1, np.int32),
            ready=new_heaps([self.count]),
        )
        _run(tasks, run)
        return run.start, run.finish


def rows_of(shape: tuple[int, ...], dtype: type, *values: ArrayLike) -> Any:
    """One flat row for each value, broadcast to `shape`."""
    rows: Any = np.empty((len(values), *shape), dtype)
    for row, value in enumerate(values):
        rows[row] = value
    return rows.reshape(len(values), -1)


@kernel
def _run(tasks: _Tasks, run: _Run) -> None:
    """First come, first served: tasks book their resources in the order that they become ready.

    A task is ready when all that it waits for have finished, and starts when all of its resources
    are free. Of tasks that are ready together, the one that was added first goes first.
    """
    seconds, delay, resources, first, then = tasks
    start, finish, free, waiting, last_wait, earlier_wait, ready = run
    for wait in range(len(first)):
        waiting[then[wait]] += 1
        earlier_wait[wait + 1], last_wait[first[wait]] = last_wait[first[wait]], wait + 1
    for task in range(len(seconds)):
        if waiting[task] == 0:
            push(ready, 0, 0.0, task)
    while ready.size[0]:
        task = pop(ready, 0)
        time = start[task]
        for slot in range(_MOST_RESOURCES):
            if resources[slot, task] >= 0:
                time = later(time, free[resources[slot, task]])
        for slot in range(_MOST_RESOURCES):
            if resources[slot, task] >= 0:
                free[resources[slot, task]] = time + seconds[task]
        start[task], finish[task] = time, time + seconds[task] + delay[task]
        link = last_wait[task]
        while link:
            follower, link = then[link - 1], earlier_wait[link]
            start[follower] = later(start[follower], finish[task])
            waiting[follower] -= 1
            if waiting[follower] == 0:
                push(ready, 0, start[follower], follower)
