"""A user's assignments and orders, as the arrays that kernels take. Kernels trust every index."""

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.tables import Index, index
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Ints, as_given
from laplacer.problem.plan import check_order


def checked_rows(graph: Graph, cluster: Cluster, assignments: ArrayLike) -> Index:
    return narrowed(cluster, as_rows(graph, assignments), slice(None))


def as_rows(graph: Graph, assignments: ArrayLike) -> np.ndarray:
    """Checks the shape and the type. The device numbers are left to `narrowed`."""
    rows, groups = as_given(assignments), graph.num_groups
    if rows.shape in ((0,), (0, groups)):
        return np.empty((0, groups), np.uint32)
    if rows.ndim != 2 or rows.shape[1] != groups or rows.dtype.kind not in "iu":
        raise LaplacerError(
            f"assignments are {rows.dtype} of shape {rows.shape}. Give ints of shape (batch, {groups}): "
            "one device for each group."
        )
    return rows


def narrowed(cluster: Cluster, rows: np.ndarray, part: slice) -> Index:
    """Some of the rows, if all their devices exist."""
    devices = cluster.num_devices
    if rows[part].min(initial=0) < 0 or rows[part].max(initial=0) >= devices:
        row, group = np.argwhere((rows < 0) | (rows >= devices))[0]
        raise LaplacerError(f"assignments[{row}, {group}] is {rows[row, group]}. Use 0 to {devices - 1}.")
    return index(rows[part])


def order_row(graph: Graph, default: Ints, order: ArrayLike | None) -> Index:
    return index(default if order is None else check_order(graph, order))[None]
