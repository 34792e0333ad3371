"""Copy tasks: a tensor goes once to each other device that reads it."""

from dataclasses import dataclass

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Ints, positions


@dataclass(frozen=True, eq=False)
class Copies:
    """A row for each copy, in the order that they are issued: by first reader, and then by producer."""

    tensor: Ints
    reader: Ints  # the first op to read the copy
    source: Ints
    target: Ints


def copies_of(graph: Graph, order: Ints, device: Ints) -> Copies:
    where, (producers, readers) = positions(order), graph.edges
    reads = np.flatnonzero(device[producers] != device[readers])
    reads = reads[np.lexsort((where[producers[reads]], where[readers[reads]]))]
    destinations = (
        graph.read_tensor[reads].astype(np.int64) * (int(device.max()) + 1) + device[readers[reads]]
    )
    first = reads[np.sort(np.unique(destinations, return_index=True)[1])]
    return Copies(graph.read_tensor[first], readers[first], device[producers[first]], device[readers[first]])
