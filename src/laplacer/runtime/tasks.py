"""The tasks of a traced call: its ops, where and when the plan puts them, lowered as the plan's own were."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from laplacer.errors import LaplacerError
from laplacer.lowering import Tasks
from laplacer.problem import Graph, Plan
from laplacer.problem.arrays import floats, ints
from laplacer.problem.ordering import topological_order
from laplacer.problem.replication import USUAL_REDUCTION
from laplacer.runtime.matching import PLAN_AGAIN, devices_by_name
from laplacer.sources.tracing.program import Op, Program, Value


class PlacedOp(NamedTuple):
    op: Op
    microbatch: int
    device: int


class CallTasks(NamedTuple):
    """Tasks, with the calls and values that their graph's ops and tensors stand for. Its ops are in order."""

    tasks: Tasks
    ops: list[PlacedOp]
    values: list[tuple[Value, int]]  # each with its micro-batch
    returned: set[Value]
    final_gradients: dict[int, list[Value]]  # by op: the weights whose gradient is final after it


def call_tasks(programs: Sequence[Program], plan: Plan, homes: Mapping[str, int]) -> CallTasks:
    """Lower a call to tasks. It may be smaller than planned, so its own ops and sizes are used."""
    ops = _in_order(programs, plan, homes)
    returned = {value for each in programs for value in each.returned()}
    readers: dict[tuple[Value, int], list[int]] = {}
    for number, (op, part, _) in enumerate(ops):
        for value in (value for value in op.reads() if not value.is_state):
            readers.setdefault((value, part), []).append(number)
    tensors = []
    for number, (op, part, _) in enumerate(ops):
        for value in op.outputs():
            tensors += [((value, part), number, readers[value, part])] if (value, part) in readers else []
            tensors += [((value, part), number, [])] if value in returned else []  # so it lives to the end
    final_gradients: dict[int, list[Value]] = {}
    last_terms = {
        weight.key: (number, weight) for number, each in enumerate(ops) for weight, _ in each.op.gradients
    }
    for number, weight in last_terms.values():
        final_gradients.setdefault(number, []).append(weight)
    graph = Graph(
        op_names=tuple(map(str, range(len(ops)))),
        gradient_bytes=floats(
            [sum(each.layout.nbytes for each in final_gradients.get(n, ())) for n in range(len(ops))]
        ),
        tensor_producer=ints([producer for _, producer, _ in tensors]),
        tensor_bytes=floats([value.layout.nbytes for (value, _), _, _ in tensors]),
        read_tensor=ints([tensor for tensor, (_, _, reads) in enumerate(tensors) for _ in reads]),
        read_op=ints([reader for _, _, reads in tensors for reader in reads]),
    )
    tasks = Tasks(graph, graph.order, ints([each.device for each in ops]))
    if plan.replica_devices:
        tasks = replace(
            tasks, replica_devices=ints(plan.replica_devices), reduction=plan.reduction or USUAL_REDUCTION
        )
    return CallTasks(tasks, ops, [value for value, _, _ in tensors], returned, final_gradients)


def _in_order(programs: Sequence[Program], plan: Plan, homes: Mapping[str, int]) -> list[PlacedOp]:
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
            keyed.append(((position, part, index), PlacedOp(op, part, devices[id(program)][op.group])))
    tasks = [task for _, task in sorted(keyed, key=lambda pair: pair[0])]
    number = {(task.op, task.microbatch): index for index, task in enumerate(tasks)}
    edges = [(number[before], number[after]) for before, after in _dependencies(programs)]
    sources, targets = (ints([edge[end] for edge in edges]) for end in (0, 1))
    return [tasks[index] for index in topological_order([task.op.name for task in tasks], sources, targets)]


def _distinct(programs: Sequence[Program]) -> Iterable[Program]:
    return {id(program): program for program in programs}.values()


def _group_devices(program: Program, plan: Plan, homes: Mapping[str, int]) -> dict[int, int]:
    """Each group's device: that of its weights, else the planned one, else that of its first input."""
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
    """Pairs of an op and one that must run after it, each with its micro-batch."""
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
    """For each buffer or weight that the program changes: the ops that use it, and those that change it."""
    users: dict[Hashable, tuple[list[Op], list[Op]]] = {}
    for op in program.ops:
        for value in op.changes:
            users.setdefault(value.key, ([], []))[1].append(op)
    for op in program.ops:
        for value in (value for value in op.reads() if value.is_state and value.key in users):
            users[value.key][0].append(op)
    return users
