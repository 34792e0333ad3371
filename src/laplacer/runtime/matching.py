"""Holding a traced call against a plan: is it the planned one, and where and when does each op run?"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Plan
from laplacer.problem.arrays import ints
from laplacer.problem.ordering import topological_order
from laplacer.sources.tracing.calls import Call, mode_fingerprint, model_fingerprint, state_names
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.program import RESIDENT, Op, Program, Value

_PLAN_AGAIN = "Trace this model and place it again."


class Task(NamedTuple):
    op: Op
    microbatch: int
    device: int


def state_devices(model: torch.nn.Module, plan: Plan) -> dict[str, int]:
    """The planned device of each parameter and buffer, by name. Refuses a plan for another model."""
    names, info = state_names(model), plan.graph_info
    if "model_fingerprint" not in info:
        raise LaplacerError(
            f"the plan's graph ({plan.graph_name}) was not traced from a model. {_PLAN_AGAIN}"
        )
    if info["model_fingerprint"] != model_fingerprint(model):
        strangers = {name for aliases in names.values() for name in aliases} ^ info["state"].keys()
        reason = (
            f"{min(strangers)!r} is in only one of them"
            if strangers
            else f"their layers, ties, or weights' shapes or dtypes differ (planned dtype: {info['dtype']})"
        )
        raise LaplacerError(
            f"the plan is for another model ({plan.graph_name}) than this {type(model).__name__}: "
            f"{reason}. {_PLAN_AGAIN}"
        )
    _check_can_run(model, info.get("assumes", ()))
    device_of = _devices_by_name(plan)
    if missing := set(info["state"].values()) - device_of.keys():
        raise LaplacerError(f"the plan lacks op {min(missing)!r}. {_PLAN_AGAIN}")
    return {name: device_of[op] for name, op in info["state"].items()}


def checked_trace(model: torch.nn.Module, call: Call, training: bool, plan: Plan) -> Program:
    """Trace the whole call, and refuse it unless the plan can run it."""
    info = plan.graph_info
    _check_inputs(call, plan, may_omit=training != info["training"])
    program = capture(model, call, training, info.get("loss_index", 0))
    _check_can_run(model, program.assumptions())
    if training and program.loss_index is None:
        raise LaplacerError(
            f"{type(model).__name__} returns no scalar loss, so there is nothing to train on. Wrap it in "
            "a module whose forward takes the targets and returns the loss, and trace that."
        )
    conditions = training, call.describe(), mode_fingerprint(model)
    if conditions == (info["training"], info["inputs"], info["mode_fingerprint"]):
        _check_same_ops(program, plan)
    return program


def _check_can_run(model: torch.nn.Module, assumptions: Sequence[str]) -> None:
    if assumptions:
        raise LaplacerError(
            f"the work of {type(model).__name__} depends on its data: its graph counts "
            f"{' and '.join(assumptions)}, so it cannot run op by op. Use torch.where and masks of fixed "
            'size, or place with granularity="module" and run the plan\'s to_device_map() with accelerate.'
        )


def _check_inputs(call: Call, plan: Plan, may_omit: bool) -> None:
    """Tensors may be smaller than planned, since those need less memory, but differ in nothing else."""
    planned, given = plan.graph_info["inputs"], call.describe()
    if not may_omit and (missing := planned.keys() - given.keys()):
        raise LaplacerError(f"the plan needs the tensor {min(missing)!r}. Pass it, or trace without it.")
    for name, tensor in given.items():
        if name not in planned:
            raise LaplacerError(f"the plan has no input {name!r}. {suggest(name, planned)} Or trace with it.")
        shape, dtype = planned[name]["shape"], planned[name]["dtype"]
        fits = len(shape) == len(tensor["shape"]) and all(map(int.__le__, tensor["shape"], shape))
        if not fits or dtype != tensor["dtype"]:
            raise LaplacerError(
                f"input {name!r} is {tensor['dtype']} of shape {tuple(tensor['shape'])}, but the plan takes "
                f"{dtype} of shape {tuple(shape)} or smaller. Trace with this input and place again."
            )
    if plan.microbatches > 1 and (call.batch_size or 1) % plan.microbatches:
        raise LaplacerError(
            f"the plan's {plan.microbatches} micro-batches do not divide a batch of {call.batch_size}. "
            "Drop or pad this batch."
        )


def _check_same_ops(program: Program, plan: Plan) -> None:
    """For a trace under the planned conditions, which must then be the planned graph."""
    device_of = _devices_by_name(plan)
    planned = {name for name in device_of if name.rpartition("/")[2] != RESIDENT}
    if strangers := planned ^ {op.name for op in program.ops}:
        raise LaplacerError(
            f"the plan is for another model, other arguments or another torch (it was traced with "
            f"{plan.graph_info['torch']}): op {min(strangers)!r} is in only one of them. {_PLAN_AGAIN}"
        )
    groups: dict[int, int] = {}
    for op in program.ops:
        if groups.setdefault(op.group, device_of[op.name]) != device_of[op.name]:
            raise LaplacerError(f"op {op.name!r} is not with the rest of its group. Put them on one device.")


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


def _devices_by_name(plan: Plan) -> dict[str, int]:
    return dict(zip(plan.op_names, plan.devices.tolist(), strict=True))


def _group_devices(program: Program, plan: Plan, homes: Mapping[str, int]) -> dict[int, int]:
    """With its weights if a group has any, else where the plan names it, else with its first input."""
    devices: dict[int, int] = {}
    for op in program.ops:
        for name in (value.names[0] for value in op.state() if value.names):
            if devices.setdefault(op.group, homes[name]) != homes[name]:
                raise LaplacerError(
                    f"op {op.name!r} needs {name} on another device than planned. {_PLAN_AGAIN}"
                )
    named = _devices_by_name(plan)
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
