"""Which modules went where."""

from typing import NamedTuple

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, ints, positions
from laplacer.report.placed_step import PlacedStep

_MOST_ROWS = 120


class ModuleRow(NamedTuple):
    label: str
    seconds: float
    state_bytes: float
    shares: Floats  # per device, of its time, or of its ops if it takes none


def module_rows(step: PlacedStep) -> list[ModuleRow]:
    """A row per block, or per group where the graph names no modules. Many are taken in runs."""
    line = step.timeline
    names, number = _parts(line.graph.whole)
    run = -(-len(names) // _MOST_ROWS)
    row_of = np.tile(number // run, line.graph.microbatches)
    seconds, ops = np.zeros((2, row_of.max() + 1, line.cluster.num_devices))
    np.add.at(seconds, (row_of, line.device), line.finish - line.start)
    np.add.at(ops, (row_of, line.device), 1)
    rows = []
    for row, state in enumerate(np.bincount(row_of, line.graph.state_bytes).tolist()):
        first, *others = names[row * run : (row + 1) * run]
        amounts = seconds[row] if seconds[row].any() else ops[row]
        label = f"{first} … {others[-1]}" if others else first
        rows.append(ModuleRow(label, seconds[row].sum(), state, amounts / amounts.sum()))
    return rows


def _parts(graph: Graph) -> tuple[list[str], Ints]:
    """The blocks or groups in the order that they begin, and each op's place among them."""
    if any(graph.modules):
        from laplacer.lowering.blocks import Blocks  # here, because SciPy's graphs are slow to import

        labels = [block or "(between modules)" for block in Blocks(graph).of_op]
        numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
        names, part = list(numbers), ints([numbers[label] for label in labels])
    else:
        first_ops = np.unique(graph.group_of, return_index=True)[1]
        names, part = [graph.op_names[op] for op in first_ops.tolist()], graph.group_of
    by_start = np.argsort(np.unique(part[graph.order], return_index=True)[1])
    return [names[number] for number in by_start.tolist()], positions(by_start)[part]
