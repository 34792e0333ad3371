"""Each device's ready ops, for the rules that play a step forward in time."""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from laplacer.heaps import Heaps, least_key, new_heaps, pop, push
from laplacer.jit import step
from laplacer.problem.arrays import Floats, floats


class ReadyQueues(NamedTuple):
    """Both have a heap for each device."""

    priority: Floats  # (ops,) lowest first
    arriving: Heaps  # by the time at which the op's inputs can be there
    present: Heaps  # by priority: the ops whose inputs come before the device is free


def new_ready_queues(priority: Floats, capacities: ArrayLike) -> ReadyQueues:
    return ReadyQueues(floats(priority), new_heaps(capacities), new_heaps(capacities))


@step
def let_arrive(queues: ReadyQueues, device: int, time: float) -> None:
    while queues.arriving.size[device] and least_key(queues.arriving, device) <= time:
        op = pop(queues.arriving, device)
        push(queues.present, device, queues.priority[op], op)


@step
def next_start(queues: ReadyQueues, device: int, free: float) -> Any:
    """When a device that is free from `free` can start an op; infinity if it has none."""
    let_arrive(queues, device, free)
    return free if queues.present.size[device] else least_key(queues.arriving, device)
