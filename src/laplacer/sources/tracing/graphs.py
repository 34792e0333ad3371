"""From a traced program to a graph."""

from collections import Counter
from typing import Any

from networkx.utils import UnionFind

from laplacer.problem import Graph, GraphBuilder
from laplacer.problem.op_sizes import NO_BATCH, OpSizes, size_columns
from laplacer.sources.tracing import op_costs
from laplacer.sources.tracing.batching.batch import Batch
from laplacer.sources.tracing.batching.dims import BatchDims
from laplacer.sources.tracing.program import INPUT, RESIDENT, Op, Program, Value
from laplacer.sources.tracing.sizes import sizes_of


def graph_of(
    program: Program,
    batch: Batch | None,
    copies: int,
    *,
    name: str,
    batch_size: int | None,
    info: dict[str, Any],
) -> Graph:
    """`copies` of each trained weight stay resident: itself, its gradient and the optimizer's slots."""
    holders, builder, dims = _holders(program), GraphBuilder(), BatchDims(batch)
    flops = {op: op_costs.flops(op) for op in program.ops if op.kind != INPUT}
    sizes = {op: sizes_of(op, count or 0, dims) for op, count in flops.items()}
    ops = _add_ops(builder, program, holders, copies, sizes)
    tensor_batch_dim = _add_tensors(builder, program, dims)
    uncosted = dict(Counter(op.kind for op, count in flops.items() if count is None))
    state = {name: op.name for value, op in holders.items() for name in value.names}
    info = info | {"ops_without_formula": uncosted, "state": state}
    return builder.build(
        name=name,
        batch_size=batch_size,
        info=info,
        **size_columns(map(sizes.get, ops)),
        tensor_batch_dim=tensor_batch_dim,
        mixes_samples=[op in dims.mixing_ops for op in ops],
    )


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
    builder: GraphBuilder, program: Program, holders: dict[Value, Op], copies: int, sizes: dict[Op, OpSizes]
) -> list[Op]:
    """Add the ops, and return them in the graph's order. Those without `sizes` take no time."""
    completed_by = {weight: op for op in program.ops for weight, _ in op.gradients}
    weights, state, gradients = Counter[Op](), Counter[Op](), Counter[Op]()
    for value, op in holders.items():
        weights[op] += value.layout.nbytes
        state[op] += value.layout.nbytes * (copies if value in completed_by else 1)
    for weight, op in completed_by.items():
        gradients[op] += weight.layout.nbytes
    groups = UnionFind()
    for value in holders:  # tensors that share their memory share a device
        groups.union(*(_group_of(holders[each]) for each in (value, *value.aliases) if each in holders))
    for op in program.ops:  # apart from its weight's cast, an op would fetch that weight at each step
        groups.union(op.group, *(cast.group for cast in op.weight_casts()))
    ops = list(dict.fromkeys([*(op for op in holders.values() if op.kind == RESIDENT), *program.ops]))
    for op in ops:
        work = sizes.get(op)
        builder.add_op(
            op.name,
            seconds=None if work else 0.0,
            flops=work.flops if work else 0,
            bytes_moved=work.bytes_moved if work else 0,
            half=op_costs.is_half(op),
            state_bytes=state[op],
            weight_bytes=weights[op],
            gradient_bytes=gradients[op],
            group=groups[_group_of(op)],
            backward=op.backward,
            op_type=op.kind,
            module=op.module,
        )
    return ops


def _group_of(op: Op) -> int | str:
    return op.name if op.kind == RESIDENT else op.group


def _add_tensors(builder: GraphBuilder, program: Program, dims: BatchDims) -> list[int]:
    """Add the tensors, and return each one's batch dimension."""
    readers: dict[object, list[str]] = {}
    for op in program.ops:
        for source in (*op.reads(), *op.awaits, *op.after):
            readers.setdefault(source, []).append(op.name)
    returned, batch_dims = program.returned(), []
    for op in program.ops:
        for value in op.outputs():
            if value in readers:
                builder.add_tensor(op.name, value.layout.nbytes, readers[value])
                batch_dims.append(dims.of_value(value))
            if value in returned:  # a tensor that nothing reads lives to the end, as an output must
                builder.add_tensor(op.name, value.layout.nbytes)
                batch_dims.append(dims.of_value(value))
        if op in readers:
            builder.add_tensor(op.name, 0, readers[op])
            batch_dims.append(NO_BATCH)
    return batch_dims
