"""`granularity="module"`: a graph whose groups are whole modules."""

from collections import Counter, defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.plan_data import ModuleLayout

OWN_CODE = "own_code"  # in the `info` of such a graph: the model's own Python issues its ops
# A search asks again for every other choice.
_lowered = WeakKeyDictionary[Graph, tuple[Graph, ModuleLayout]]()


def by_modules(graph: Graph) -> tuple[Graph, ModuleLayout]:
    """The graph with whole modules for groups, and their layout. The caller fills in the layout's hosts."""
    from laplacer.lowering.blocks import Blocks  # here, because SciPy's graphs are slow to import

    if graph in _lowered:
        return _lowered[graph]
    if not any(graph.modules) and not graph.info.get("state"):
        raise LaplacerError(f"{graph.name} names no modules. Use granularity=op, or trace the model.")
    blocks, ops = Blocks(graph), dict[str, str]()
    for block, op in blocks.members():
        ops.setdefault(block, graph.op_names[op])
    ties, reused = _shared_weights(graph, blocks.forward, blocks.of_op)
    calls = [call for block in blocks.calls() for call in [block] * (1 + (block in reused))]
    merged = replace(blocks.merged(), info={**graph.info, OWN_CODE: True})
    return _lowered.setdefault(graph, (merged, ModuleLayout(ops, calls, ties, hosts=[])))


def _shared_weights(
    graph: Graph, forward: list[int], block_of: list[str]
) -> tuple[list[list[str]], set[str]]:
    """The blocks that use each tied weight, and those that may be called twice in a row.

    Code between blocks counts as part of the block before it, as it does in a pipeline's stage.
    """
    has_state = graph.per_group(graph.state_bytes) > 0
    users, uses, block = defaultdict[int, dict[str, None]](dict), Counter[tuple[str, int, str, str]](), ""
    for op in forward:
        block, group = block_of[op] or block, int(graph.group_of[op])
        if block and has_state[group]:
            users[group][block] = None
            uses[block_of[op], group, graph.modules[op], graph.op_types[op]] += 1
    once = {key[0] for key, count in uses.items() if count == 1}
    return [list(tie) for tie in users.values() if len(tie) > 1], {key[0] for key in uses} - once
