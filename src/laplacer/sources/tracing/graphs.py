"""From a PyTorch model to a graph."""

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from networkx.utils import UnionFind

from laplacer.problem import Graph, GraphBuilder
from laplacer.sources.options import DEFAULT_OPTIMIZER, OPTIMIZER_COPIES, Options
from laplacer.sources.tracing import op_costs
from laplacer.sources.tracing.batching.batch import find_batch
from laplacer.sources.tracing.calls import Call, mode_fingerprint, model_fingerprint, state_names
from laplacer.sources.tracing.capture import capture
from laplacer.sources.tracing.program import INPUT, RESIDENT, Op, Program, Value


def trace(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    training: bool = False,
    optimizer: str | None = None,
    name: str | None = None,
) -> Graph:
    """The graph of `model(*args, **kwargs)`, and with `training` of its backward pass too.

    Only shapes and dtypes are used, so the model and its arguments may be on the meta device.
    The model is traced in its present `train()` or `eval()` mode. The loss is the output called
    `loss`, or else the first scalar. `optimizer` (Adam by default) sets the state kept per weight.
    """
    return trace_program(model, args, kwargs, training=training, optimizer=optimizer, name=name)[0]


def trace_program(
    model: torch.nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    training: bool,
    optimizer: str | None = None,
    name: str | None = None,
) -> tuple[Graph, Program]:
    """`trace`, with the program whose ops the graph describes."""
    optimizer = Options(optimizer=optimizer, training=training).optimizer or DEFAULT_OPTIMIZER
    parameters = [tensor for tensor in state_names(model) if isinstance(tensor, torch.nn.Parameter)]
    call = Call.of(model, args, kwargs)
    program = capture(model, call, training)
    holders = _holders(program)
    builder = GraphBuilder()
    uncosted = _add_ops(builder, program, holders, OPTIMIZER_COPIES[optimizer])
    _add_tensors(builder, program)
    dtypes = Counter(str(tensor.dtype).removeprefix("torch.") for tensor in parameters)
    info = {
        "source": "trace",
        "training": training,
        "optimizer": optimizer if training else None,
        "dtype": max(dtypes, key=dtypes.__getitem__, default=None),
        "inputs": call.describe(),
        "parameters": sum(tensor.numel() for tensor in parameters),
        "ops_without_formula": uncosted,
        "torch": str(torch.__version__),
        "model_fingerprint": model_fingerprint(model),
        "mode_fingerprint": mode_fingerprint(model),
        "state": {name: op.name for value, op in holders.items() for name in value.names},
    }
    if batch := find_batch(program, call):
        info["batch"] = batch.facts(training).as_info()
    if program.loss_index:
        info["loss_index"] = program.loss_index
    if assumptions := program.assumptions():
        info["assumes"] = assumptions
        warnings.warn(
            f"the work of {type(model).__name__} depends on its data, so the graph counts "
            f"{' and '.join(assumptions)}. Its plans can be studied, but `apply` cannot run them.",
            stacklevel=3,
        )
    size = batch.size if batch else call.batch_size
    return builder.build(name=name or type(model).__name__, batch_size=size, info=info), program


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
