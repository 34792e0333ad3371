"""Where and when each op of a traced call runs, according to the plan."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.arrays import ints
from laplacer.problem.ordering import topological_order
from laplacer.runtime.matching import PLAN_AGAIN, devices_by_name
from laplacer.sources.tracing.program import Op, Program


class Task(NamedTuple):
    op: Op
    microbatch: int
    device: int


def tasks_in_order(programs: Sequence[Program], plan: Plan, homes: Mapping[str, int]) -> list[Task]:
    """The plan's order. An op that it lacks, as `eval()` or a batch of one may bring, follows its neighbour.

    There is a program for each micro-batch. Each op takes them in rising order, so buffers see them as
    gradient accumulation would.
    """
    places: dict[str, list[int]] = {}
    for position, name in enumerate(plan.op_names):
        places.setdefault(name, []).append(position)
    devices = {id(program): _group_devices(program, plan, homes) for program in _distinct(programs)}
    keyed = []
    for part, program in enumerate(programs):
        position = -1
        for index, op in enumerate(program.ops):
            position = places[op.name][part] if op.name in places else position
            keyed.append(((position, part, index), Task(op, part, devices[id(program)][op.group])))
    tasks = [task for _, task in sorted(keyed, key=lambda pair: pair[0])]
    number = {(task.op, task.microbatch): index for index, task in enumerate(tasks)}
    edges = [(number[before], number[after]) for before, after in _dependencies(programs)]
    sources, targets = (ints([edge[end] for edge in edges]) for end in (0, 1))
    return [tasks[index] for index in topological_order([task.op.name for task in tasks], sources, targets)]


def _distinct(programs: Sequence[Program]) -> Iterable[Program]:
    return {id(program): program for program in programs}.values()


def _group_devices(program: Program, plan: Plan, homes: Mapping[str, int]) -> dict[int, int]:
    """With its weights if a group has any, else where the plan names it, else with its first input."""
    devices: dict[int, int] = {}
    for op in program.ops:
        for name in (each.names[0] for value in op.state() for each in (value, *value.aliases) if each.names):
            if devices.setdefault(op.group, homes[name]) != homes[name]:
                raise LaplacerError(
                    f"op {op.name!r} needs {name} on another device than planned. {PLAN_AGAIN}"
                )
    named = devices_by_name(plan)
    for op in program.ops:
        if op.name in named:
            devices.setdefault(op.group, named[op.name])
    for op in program.ops:
        devices.setdefault(op.group, next((devices[v.producer.group] for v in op.reads() if v.producer), 0))
    return devices


def _dependencies(programs: Sequence[Program]) -> Iterator[tuple[tuple[Op, int], tuple[Op, int]]]:
    """The earlier op and the later one, each with its micro-batch."""
    users = {id(program): _users_of_changing_state(program) for program in _distinct(programs)}
    for part, program in enumerate(programs):
        for op in program.ops:
            for before in (*(value.producer for value in op.reads() if value.producer), *op.after):
                yield (before, part), (op, part)
    for part, (first, second) in enumerate(pairwise(users[id(program)] for program in programs)):
        for key in first.keys() & second.keys():
            (early_users, early_changes), (late_users, late_changes) = first[key], second[key]
            yield from (((op, part), (late_changes[0], part + 1)) for op in early_users)
            yield from (((early_changes[-1], part), (op, part + 1)) for op in late_users)


def _users_of_changing_state(program: Program) -> dict[Hashable, tuple[list[Op], list[Op]]]:
    """All the ops that use each such tensor, and those of them that change it."""
    users: dict[Hashable, tuple[list[Op], list[Op]]] = {}
    for op in program.ops:
        for value in op.changes:
            users.setdefault(value.key, ([], []))[1].append(op)
    for op in program.ops:
        for value in (value for value in op.reads() if value.is_state and value.key in users):
            users[value.key][0].append(op)
    return users
