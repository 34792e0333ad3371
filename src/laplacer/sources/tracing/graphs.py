"""From a traced program to a graph."""

from collections import Counter
from typing import Any

from networkx.utils import UnionFind

from laplacer.problem import Graph, GraphBuilder
from laplacer.sources.tracing import op_costs
from laplacer.sources.tracing.program import INPUT, RESIDENT, Op, Program, Value


def graph_of(
    program: Program, copies: int, *, name: str, batch_size: int | None, info: dict[str, Any]
) -> Graph:
    """`copies` of each trained weight stay resident: itself, its gradient and the optimizer's slots."""
    holders, builder = _holders(program), GraphBuilder()
    uncosted = _add_ops(builder, program, holders, copies)
    _add_tensors(builder, program)
    state = {name: op.name for value, op in holders.items() for name in value.names}
    info = info | {"ops_without_formula": uncosted, "state": state}
    return builder.build(name=name, batch_size=batch_size, info=info)


def _holders(program: Program) -> dict[Value, Op]:
    """The op that each piece of state is counted on: its first user, or else another op of its module.

    Where a whole module is never run, that is a new op of no time.
    """
    holders: dict[Value, Op] = {}
    for op in program.ops:
        for value in op.state():
            holders.setdefault(value, op)
    of_module = {value.names[0].rpartition(".")[0]: op for value, op in holders.items() if value.names}
    for value in program.state:
        if value.names and value not in holders:
            module = value.names[0].rpartition(".")[0]
            name = f"{module}/{RESIDENT}".lstrip("/")
            holders[value] = of_module.setdefault(module, Op(RESIDENT, module=module, name=name))
    return holders


def _add_ops(
    builder: GraphBuilder, program: Program, holders: dict[Value, Op], copies: int
) -> dict[str, int]:
    """Returns how often each kind of op without a FLOP formula occurs."""
    completed_by = {weight: op for op in program.ops for weight, _ in op.gradients}
    weights, state, gradients = Counter[Op](), Counter[Op](), Counter[Op]()
    for value, op in holders.items():
        weights[op] += value.layout.nbytes
        state[op] += value.layout.nbytes * (copies if value in completed_by else 1)
    for weight, op in completed_by.items():
        gradients[op] += weight.layout.nbytes
    uncosted, groups = Counter[str](), UnionFind()
    for value in holders:  # tensors that share their memory share a device
        groups.union(*(_group_of(holders[each]) for each in (value, *value.aliases) if each in holders))
    for op in dict.fromkeys([*(op for op in holders.values() if op.kind == RESIDENT), *program.ops]):
        free = op.kind in (INPUT, RESIDENT)
        flops = 0 if free else op_costs.flops(op)
        uncosted[op.kind] += flops is None
        builder.add_op(
            op.name,
            seconds=0.0 if free else None,
            flops=flops or 0,
            bytes_moved=0 if free else op_costs.bytes_moved(op),
            half=op_costs.is_half(op),
            state_bytes=state[op],
            weight_bytes=weights[op],
            gradient_bytes=gradients[op],
            group=groups[_group_of(op)],
            backward=op.backward,
            op_type=op.kind,
            module=op.module,
        )
    return dict(+uncosted)


def _group_of(op: Op) -> int | str:
    return op.name if op.kind == RESIDENT else op.group


def _add_tensors(builder: GraphBuilder, program: Program) -> None:
    readers: dict[object, list[str]] = {}
    for op in program.ops:
        for source in (*op.reads(), *op.after):
            readers.setdefault(source, []).append(op.name)
    returned = program.returned()
    for op in program.ops:
        for value in op.outputs():
            if value in readers:
                builder.add_tensor(op.name, value.layout.nbytes, readers[value])
            if value in returned:  # a tensor that nothing reads lives to the end, as an output must
                builder.add_tensor(op.name, value.layout.nbytes)
        if op in readers:
            builder.add_tensor(op.name, 0, readers[op])
