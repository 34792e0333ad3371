"""Where and when each op of a traced call runs, according to the plan."""

from collections.abc import Mapping
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Plan
from laplacer.problem.arrays import ints
from laplacer.problem.ordering import topological_order
from laplacer.runtime.matching import PLAN_AGAIN, devices_by_name
from laplacer.sources.tracing.program import Op, Program, Value


class Task(NamedTuple):
    op: Op
    microbatch: int
    device: int


def tasks_in_order(program: Program, plan: Plan, homes: Mapping[str, int]) -> list[Task]:
    """The plan's order. An op that it lacks, as `eval()` or a batch of one may bring, follows its neighbour.

    Each op takes its micro-batches in rising order, so buffers see them as gradient accumulation would.
    """
    count, devices = plan.microbatches, _group_devices(program, plan, homes)
    places: dict[str, list[int]] = {}
    for position, name in enumerate(plan.op_names):
        places.setdefault(name, []).append(position)
    keyed, positions = [], [-1] * count
    for index, op in enumerate(program.ops):
        positions = places.get(op.name, positions)
        keyed += [(positions[part], part, index) for part in range(count)]
    tasks = [Task(program.ops[i], part, devices[program.ops[i].group]) for _, part, i in sorted(keyed)]
    number = {(task.op, task.microbatch): index for index, task in enumerate(tasks)}
    edges = [
        (number[before, part], number[after, part + later])
        for before, after, later in _dependencies(program)
        for part in range(count - later)
    ]
    sources, targets = (ints([edge[end] for edge in edges]) for end in (0, 1))
    return [tasks[index] for index in topological_order([task.op.name for task in tasks], sources, targets)]


def _group_devices(program: Program, plan: Plan, homes: Mapping[str, int]) -> dict[int, int]:
    """With its weights if a group has any, else where the plan names it, else with its first input."""
    devices: dict[int, int] = {}
    for op in program.ops:
        for name in (value.names[0] for value in op.state() if value.names):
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


def _dependencies(program: Program) -> list[tuple[Op, Op, int]]:
    """(earlier op, later op, how many micro-batches later)."""
    edges = []
    changers: dict[Value, list[Op]] = {}
    for op in program.ops:
        edges += [(before, op, 0) for before in (*(v.producer for v in op.reads() if v.producer), *op.after)]
        for value in op.changes:
            changers.setdefault(value, []).append(op)
    for op in program.ops:
        for ops in (changers[value] for value in op.reads() if value in changers):
            edges += [(op, ops[0], 1), (ops[-1], op, 1)]
    return edges
