"""Plans made from an earlier version of the trace, in which the same model had other ops."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from laplacer.problem.arrays import Ints, ints, positions
from laplacer.problem.graph import Graph
from laplacer.problem.ordering import topological_order
from laplacer.problem.plan_data import PlanData

# Raise it whenever a model's ops or their sizes change. Version 1 stated none: it unfused attention with
# dropout, always built transformers' masks, and followed the CPU's autocast.
TRACE_VERSION = 2

# The kinds of op that are a whole recurrent layer. An earlier trace has an op for each gate and step.
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RECURRENT_NAME = re.compile(rf"(?:^|/)(?:{'|'.join(RECURRENT)})(?:\.\d+)?$")

SomePlan = TypeVar("SomePlan", bound=PlanData)


def is_from_earlier_trace(info: Mapping[str, Any]) -> bool:
    """`info` is a graph's, or a plan's copy of that."""
    version = info.get("trace_version", 1)
    return "model_fingerprint" in info and isinstance(version, int) and version < TRACE_VERSION


def has_recurrent_ops(op_names: Iterable[str]) -> bool:
    return any(map(_RECURRENT_NAME.search, op_names))


def carried_over(plan: SomePlan, graph: Graph) -> SomePlan:
    """The plan with the ops of `graph`, if that is a newer trace of the planned call. Else the plan itself.

    A group goes where its first weight was, else where an op of the same name was, else with its first input.
    The plan's figures are left as they were.
    """
    then, now = plan.graph_info, graph.info
    is_newer = is_from_earlier_trace(then) and not is_from_earlier_trace(now)
    if "model_fingerprint" in then and not is_newer and plan.graph_fingerprint != graph.fingerprint:
        is_newer = has_recurrent_ops(graph.op_names) and not has_recurrent_ops(plan.op_names)
    if not is_newer or _call(then) != _call(now):
        return plan
    graph, whole = graph.split_batch(plan.microbatches), graph.whole
    device_of = dict(zip(plan.op_names, plan.devices.tolist(), strict=True))
    devices = _group_devices(device_of, then, whole)[whole.group_of]
    is_unmoved = device_of == dict(zip(whole.op_names, devices.tolist(), strict=True))
    if is_unmoved and plan.graph_fingerprint == graph.fingerprint:
        return plan
    order = _order(plan, graph, devices)
    ops = order % whole.num_ops
    modules = plan.modules
    if modules:  # each module names one op on its device
        some_op = dict(zip(devices.tolist(), whole.op_names, strict=True))
        named = {module: some_op.get(device_of.get(op), op) for module, op in modules.ops.items()}
        modules = replace(modules, ops=named)
    return replace(
        plan,
        op_names=tuple(whole.op_names[op] for op in ops),
        devices=ints(devices[ops]),
        microbatch=ints(order // whole.num_ops),
        modules=modules,
        graph_fingerprint=graph.fingerprint,
        graph_info=now,
    )


def _call(info: Mapping[str, Any]) -> list[Any]:
    """The model and how it was called. The CPU's autocast is part of the mode's fingerprint."""
    autocast = None if info.get("autocast_rules") == "cpu" else info.get("autocast")
    return [autocast, *map(info.get, ("model_fingerprint", "mode_fingerprint", "training", "inputs"))]


def _group_devices(device_of: dict[str, int], planned: Mapping[str, Any], graph: Graph) -> Ints:
    holders = [graph.info.get("state"), planned.get("state")]
    now, then = (each if isinstance(each, dict) else {} for each in holders)
    same_ops = [(op, then.get(name)) for name, op in now.items()] + [(op, op) for op in graph.op_names]
    devices: dict[int, int] = {}
    for new, old in same_ops:
        if str(new) in graph.op_index and str(old) in device_of:
            devices.setdefault(int(graph.group_of[graph.op_index[str(new)]]), device_of[str(old)])
    first_input: dict[int, int] = {}
    for producer, reader in zip(*(ends.tolist() for ends in graph.edges), strict=True):
        first_input.setdefault(reader, producer)
    # An op without inputs goes with the op before it, and so stays on the devices of its replica.
    device = next(iter(device_of.values()))
    for op in graph.order.tolist():
        device = devices[int(graph.group_of[first_input[op]])] if op in first_input else device
        device = devices.setdefault(int(graph.group_of[op]), device)
    return ints([devices[group] for group in range(graph.num_groups)])


def _order(plan: PlanData, graph: Graph, devices: Ints) -> Ints:
    """As near to the plan's as the graph allows.

    A new op stays beside a planned op of its own device: the one traced just before it, or else the next.
    """
    whole, keys = graph.whole, zip(plan.op_names, plan.microbatch.tolist(), strict=True)
    place_of = {key: place for place, key in enumerate(keys)}
    places = np.zeros(graph.num_ops, np.int64)
    stretches = [list(ops) for _, ops in groupby(whole.order.tolist(), devices.__getitem__)]
    for part in range(plan.microbatches):
        place = -1
        for ops in stretches:
            planned = [place_of.get((whole.op_names[op], part)) for op in ops]
            place = next((each for each in planned if each is not None), place)
            for op, own in zip(ops, planned, strict=True):
                places[part * whole.num_ops + op] = place = place if own is None else own
    wanted = ints(np.argsort(places, kind="stable"))
    producers, readers = (positions(wanted)[ends] for ends in graph.edges)
    return wanted[topological_order(graph.op_names, producers, readers)]
