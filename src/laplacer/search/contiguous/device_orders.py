"""Orders in which devices may take the stages."""

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.problem.arrays import Floats, Ints, ints, positions

_SLOTS = 8  # places in the line that are tried for the slowest device


def device_orders(evaluator: Evaluator, sequence: Ints) -> list[Ints]:
    """As listed; along fast links; by speed, memory and pins; each reversed; the slowest in between."""
    tables, devices = evaluator.tables, np.arange(evaluator.cluster.num_devices)
    orders: list[np.ndarray] = [devices, _along_fast_links(tables.seconds_per_byte)]
    orders += [np.argsort(key, kind="stable") for key in (evaluator.total_seconds, -tables.capacity)]
    if not tables.allowed.all():
        (pinned, homes), where = tables.only_devices(), np.full(len(devices), np.inf)
        np.minimum.at(where, homes, positions(sequence)[pinned])
        orders.append(np.argsort(np.nan_to_num(where, posinf=len(sequence) / 2), kind="stable"))
    orders += [order[::-1] for order in orders]
    if (slowest := evaluator.total_seconds.argmax()) != evaluator.total_seconds.argmin():
        slots = np.unique(np.linspace(0, len(devices) - 1, _SLOTS).round().astype(int))
        orders += [np.insert(np.delete(devices, slowest), slot, slowest) for slot in slots]
    by_device = tables.times.column_of, evaluator.total_seconds, tables.capacity, tables.allowed
    distinct: dict[bytes, Ints] = {}
    for order in orders:
        links = tables.seconds_per_byte[order[:-1], order[1:]]
        traits = (links, *(trait[..., order] for trait in by_device))
        distinct.setdefault(b"".join(trait.tobytes() for trait in traits), ints(order))
    return list(distinct.values())


def _along_fast_links(seconds_per_byte: Floats) -> Ints:
    path, cost = [0], seconds_per_byte + seconds_per_byte.T
    for _ in range(len(cost) - 1):
        cost[:, path[-1]] = np.inf
        path.append(int(cost[path[-1]].argmin()))
    return ints(path)
