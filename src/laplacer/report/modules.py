"""Which modules went where."""

from typing import NamedTuple

import numpy as np

from laplacer.problem.arrays import Floats
from laplacer.report.placed_step import PlacedStep

_MOST_ROWS = 120


class ModuleRow(NamedTuple):
    label: str
    seconds: float
    state_bytes: float
    shares: Floats  # per device, of its time, or of its ops if it takes none


def module_rows(step: PlacedStep) -> list[ModuleRow]:
    """A row per block, or per group where the graph names no modules. Many are taken in runs."""
    from laplacer.lowering.blocks import Blocks  # here, because SciPy's graphs are slow to import

    line, whole = step.timeline, step.timeline.graph.whole
    if any(whole.modules):
        labels = [block or "(between modules)" for block in Blocks(whole).of_op]
    else:
        first_ops = np.unique(whole.group_of, return_index=True)[1]
        labels = [whole.op_names[op] for op in first_ops[whole.group_of].tolist()]
    number = {
        label: row for row, label in enumerate(dict.fromkeys(labels[op] for op in whole.order.tolist()))
    }
    names, run = list(number), -(-len(number) // _MOST_ROWS)
    row_of = np.tile([number[label] // run for label in labels], line.graph.microbatches)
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
