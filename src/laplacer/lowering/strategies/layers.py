"""A model as a row of layers: what runs before its blocks, each block, and what runs after them."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from laplacer.lowering.strategies.dataflow import Dataflow
from laplacer.problem import Graph
from laplacer.problem.arrays import Bools, Floats, Ints, floats, ints

_ENTRY = re.compile(r"((?:[^.]+\.)*?)(\d+)(?:\.|$)")  # the outermost entry of a list, such as `layers.3`
_SMALL_LIST = 0.25  # a list with less than this share of the longest one's ops holds no blocks


@dataclass(frozen=True, eq=False)
class Layers:
    """The layer of each op and tensor.

    Layer 0 is what precedes the blocks, such as an embedding. The last layer has the head and the loss.
    """

    blocks: list[str]
    of_op: Ints
    # By tensor: the layer that makes it, and the last one that reads it in the forward pass.
    made_in: Ints
    read_until: Ints
    is_carried: Bools  # it goes from layer to layer. Masks and positions do not: each stage makes its own
    is_tied: Bools  # by op: the last layer uses this op's weights too
    shared_weight: str  # which block's weight another layer reads too; empty if there is none
    no_pipeline: str  # why the layers cannot be put on stages; empty if they can

    @property
    def count(self) -> int:
        return len(self.blocks) + 2

    @property
    def is_block(self) -> Bools:
        return np.array([False, *[True] * len(self.blocks), False])

    def totals(self, by_op: ArrayLike) -> Floats:
        return floats(np.bincount(self.of_op, np.asarray(by_op, float), self.count))

    def passed_on(self, by_tensor: ArrayLike) -> Floats:
        """The sum over the tensors that each layer hands to the next."""
        values = np.asarray(by_tensor, float) * self.is_carried
        made, dropped = (np.bincount(ends, values, self.count) for ends in (self.made_in, self.read_until))
        return floats(np.cumsum(made - dropped)).clip(0)


def layers_of(graph: Graph, flow: Dataflow) -> Layers:
    runs = [op for op in graph.order.tolist() if graph.op_types[op] != "resident"]
    entry_of = {module: _entry(module) for module in set(graph.modules)}
    blocks = _blocks([entry_of[graph.modules[op]] for op in runs if not graph.backward[op]])
    number = {block: layer for layer, block in enumerate(blocks, 1)}
    of_op = ints([number.get(entry_of[module], 0) for module in graph.modules])
    last = len(blocks) + 1
    for is_backward, before, after in ((False, 0, last), (True, last, 0)) if blocks else ():
        _fill_between(of_op, [op for op in runs if graph.backward[op] == is_backward], before, after)

    made_in = of_op[graph.tensor_producer]
    read_until, is_forward = made_in.copy(), ~graph.backward[graph.read_op]
    np.maximum.at(read_until, graph.read_tensor[is_forward], of_op[graph.read_op[is_forward]])
    is_carried = (read_until > made_in) & (graph.tensor_bytes > 0)
    is_carried &= (made_in > 0) | flow.is_activation[graph.tensor_producer]
    holds_weights = (graph.weight_bytes > 0) & (of_op == 0)
    is_tied = holds_weights & np.isin(graph.group_of, graph.group_of[(of_op == last) & ~graph.backward])
    shared = _shared_weight(graph, blocks, of_op)
    obstacle = _pipeline_obstacle(blocks, made_in[is_carried], read_until[is_carried]) or shared
    return Layers(blocks, of_op, made_in, read_until, is_carried, is_tied, shared, obstacle)


def _entry(module: str) -> str:
    return found[1] + found[2] if (found := _ENTRY.match(module)) else ""


def _list_of(entry: str) -> str:
    return entry.rstrip("0123456789")


def _blocks(entries: list[str]) -> list[str]:
    """The names of the blocks, from the list entry that each forward op is in.

    There are none unless each is called once, in its turn.
    """
    sizes = Counter(_list_of(entry) for entry in entries if entry)
    lists = {name for name, size in sizes.items() if size >= _SMALL_LIST * max(sizes.values())}
    calls = [entry for entry, _ in groupby(each for each in entries if each and _list_of(each) in lists)]
    blocks: list[str] = []
    for name, own in groupby(calls, _list_of):
        numbers = [int(entry.removeprefix(name)) for entry in own]
        if numbers != sorted(set(numbers)) or numbers[-1] >= len(entries):
            return []
        blocks += [f"{name}{number}" for number in range(numbers[-1] + 1)]  # one may leave no op, as Flatten
    return blocks if len(set(blocks)) == len(blocks) else []


def _fill_between(of_op: Ints, one_pass: list[int], before: int, after: int) -> None:
    """Give each op outside the blocks the layer of the block before it, or else an end of the model."""
    ops = ints(one_pass)
    inside = np.flatnonzero(of_op[ops])
    layers = np.append(before, of_op[ops[inside]])[np.searchsorted(inside, np.arange(len(ops)), "right")]
    if len(inside):
        layers[inside[-1] + 1 :] = after
    of_op[ops] = layers


def _pipeline_obstacle(blocks: list[str], made_in: Ints, read_until: Ints) -> str:
    """Why the layers cannot be put on stages, or "". The arrays are those of the carried tensors."""
    if len(blocks) < 2:
        return "it has no list of blocks that run one after another"
    if len(lists := dict.fromkeys(map(_list_of, blocks))) > 1:
        return f"its blocks are in several lists ({', '.join(name[:-1] for name in lists)})"
    for layer, block in enumerate(blocks[1:], 2):
        if (count := int(((made_in < layer) & (layer <= read_until)).sum())) != 1:
            return f"{count} tensors pass into {block}, where a stage can take one"
    return ""


def _shared_weight(graph: Graph, blocks: list[str], of_op: Ints) -> str:
    users = ~graph.backward & (graph.per_group(graph.weight_bytes) > 0)[graph.group_of]
    groups, layers = np.unique([graph.group_of[users], of_op[users]], axis=1)
    is_shared = (np.bincount(groups)[groups] > 1) & (layers > 0) & (layers <= len(blocks))
    if is_shared.any():
        return f"{blocks[layers[is_shared.argmax()] - 1]} shares a weight with another layer"
    return ""
