"""Checking on a trace that tensor parallelism gives the right result, and finding what it needs.

A share is one tensor rank's part of the features, between a column layer and a row layer.
"""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.engines.settings import Settings, is_within
from laplacer.runtime.engines.twin import Trace
from laplacer.sources.tracing.program import Op, Program, Value

_PRODUCTS = ("mm", "addmm")
_COPIES = ("_to_copy", "clone")
_BY_POSITION = (*_PRODUCTS, *_COPIES, "native_dropout", "native_layer_norm", "_fused_rms_norm")


class Shares(NamedTuple):
    """What tensor parallelism must do for one kind of call."""

    partial: frozenset[str] = frozenset()  # whole weights, of whose gradients each rank has only a term
    by_position: bool = False  # sequence parallelism
    splits_loss: bool = False  # or else the head's results are gathered
    overwrites: bool = False  # the model writes to a split layer's result


def follow_shares(
    trace: Trace, settings: Settings, split: Mapping[str, int], embedding: str, head: str
) -> Shares:
    """Refuse a trace that cannot be split. `split` has every name of the weights that are split."""
    program, partial = trace.program, _partial_weights(trace.program, settings)
    owners = {*settings.layout.column, *settings.layout.row, embedding, head} - {""}
    for op in program.ops:
        for value in op.state():
            if not split.keys().isdisjoint(value.names) and op.module not in owners:
                raise _cannot_split(f"{op.name} reads {value.name}, which is split")
    obstacle = _obstacle_to_positions(trace, settings) if settings.sequence_parallel else ""
    if obstacle:
        warnings.warn(
            f"sequence parallelism is left off, which takes more memory than planned: {obstacle}. "
            "Place with strategy.sequence_parallel=false.",
            stacklevel=1,
        )
    if by_position := settings.sequence_parallel and not obstacle:
        weights = [value.names[0] for value in program.state if value.is_parameter]
        partial |= {name for name in weights if settings.block_of(name) is not None and name not in split}
    written = {value.producer.module for op in program.ops for value in op.rewrites if value.producer}
    splits_loss = bool(head) and _leads_to_cross_entropy(program, head)
    return Shares(frozenset(partial), by_position, splits_loss, not written.isdisjoint(owners))


def _cannot_split(reason: str) -> LaplacerError:
    return LaplacerError(f"tensor parallelism would be wrong here: {reason}. Place with strategy.tensor=1.")


def _partial_weights(program: Program, settings: Settings) -> set[str]:
    columns, rows = set(settings.layout.column), set(settings.layout.row)
    from_inputs, shares = program.made_from_inputs(), set[Value]()
    weights_of = {value: {value.names[0]} for value in program.state if value.is_parameter}
    activations, partial, whole, is_open = set[Value](), set[str](), set[str](), False
    for op in program.ops:
        reads = op.reads()
        weights = set[str]().union(*(weights_of.get(value, ()) for value in reads))
        reads_share, is_product = not shares.isdisjoint(reads), op.kind in _PRODUCTS
        if is_product and (op.module in columns or op.module in rows):
            is_open = op.module in columns
            if reads_share == is_open:
                raise _cannot_split(f"{op.module} is given {'a share' if is_open else 'a whole tensor'}")
            shares.update(op.outputs() if is_open else ())
        elif reads_share:
            if any(value in activations and value not in shares for value in reads):
                raise _cannot_split(f"{op.name} combines a share with a whole tensor")
            shares.update(op.outputs())
            partial |= weights
        elif is_open and op.is_random:
            raise _cannot_split(f"{op.name} would draw other numbers on each rank")
        elif not from_inputs.isdisjoint(reads):
            whole |= weights
        if from_inputs.isdisjoint(reads):
            weights_of |= dict.fromkeys(op.outputs() if weights else (), weights)
        elif weights or not activations.isdisjoint(reads):
            activations.update(op.outputs())
    if left := shares & program.returned():
        raise _cannot_split(
            f"the model returns the result of {next(v.producer.name for v in left if v.producer)}"
        )
    if partial & whole:
        raise _cannot_split(f"{min(partial & whole)} is used on both shares and whole tensors")
    return partial


def gathering_modules(settings: Settings) -> list[str]:
    """The parents of the column layers. They read their input's shape, so they need all positions."""
    return list(dict.fromkeys(name.rpartition(".")[0] for name in settings.layout.column))


def _obstacle_to_positions(trace: Trace, settings: Settings) -> str:
    parents, rows = gathering_modules(settings), set(settings.layout.row)
    if [call.block for call in trace.calls] != list(range(len(settings.blocks))) or not trace.calls:
        return "the blocks are not called once each, in turn"
    if not (first := trace.calls[0].given) or len(first.layout.shape) != 3:
        return "the blocks take no tensor of batch × positions × features"
    if bare := [name for name in parents if name in settings.blocks or settings.block_of(name) is None]:
        return f"the split layers of {bare[0]} are in no module of their own"
    ops, cuts = trace.program.ops, set(trace.cuts.values())
    inside = [place for place, op in enumerate(ops) if op in trace.block_of]
    from_inputs, parent_of = trace.program.made_from_inputs(), {first.value: ""}  # of the split values
    for op in ops[inside[0] : inside[-1] + 1] if inside else ():
        parent = next((name for name in parents if is_within(op.module, name)), "")
        split = [value for value in op.reads() if value in parent_of]
        is_row = op.module in rows and op.kind in _PRODUCTS
        if not is_row and (not split or (parent and parent not in map(parent_of.get, split))):
            continue
        meets_whole = any(value in from_inputs and value not in parent_of for value in op.reads())
        if not (is_row or op in cuts or (op in trace.block_of and _keeps_positions(op) and not meets_whole)):
            return f"{op.name} may need all positions"
        parent_of |= dict.fromkeys(op.outputs(), parent)
    if any(value in parent_of and value is not first.value for value in trace.program.returned()):
        return "the model returns what passes between its blocks"
    return ""


def _keeps_positions(op: Op) -> bool:
    if op.kind == "mean":
        return list(op.arguments().get("dim") or ()) in ([-1], [len(op.args[0].layout.shape) - 1])
    return op.kind in _BY_POSITION or _is_pointwise(op)


def _is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in getattr(op.function, "tags", ())


def _leads_to_cross_entropy(program: Program, head: str) -> bool:
    """Whether the head's scores go into one cross-entropy and nowhere else.

    `loss_parallel` gives any other use of a log-softmax a wrong gradient.
    """
    scores, logs, losses = set[Value](), set[Value](), 0
    for op in program.ops:
        if op.module == head and op.kind in _PRODUCTS:
            scores.update(op.outputs())
        elif not logs.isdisjoint(op.reads()):
            if op.kind != "nll_loss_forward":
                return False
            losses += 1
        elif not scores.isdisjoint(op.reads()):
            if op.kind == "_log_softmax" and len(op.args[0].layout.shape) == 2 and op.args[1] in (1, -1):
                logs.update(op.outputs())
            elif (op.kind in _COPIES or _is_pointwise(op)) and scores.issuperset(op.reads()):
                scores.update(op.outputs())
            else:
                return False
    return losses == len(logs) == 1
