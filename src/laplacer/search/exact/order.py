"""The stream model in full: one order decides each device's and link's sequence, and the memory."""

from itertools import combinations
from typing import Any

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, index
from laplacer.search.exact.stream import WholeFormulation

MAX_ORDERED_OPS, _MAX_COPIES = 30, 160


def can_order(evaluator: Evaluator) -> bool:
    """The program grows with the square of both counts."""
    graph, devices = evaluator.graph, evaluator.cluster.num_devices
    return graph.num_ops <= MAX_ORDERED_OPS and devices <= 8 and graph.num_tensors * devices <= _MAX_COPIES


class OrderedFormulation(WholeFormulation):
    def __init__(self, evaluator: Evaluator, horizon: float) -> None:
        super().__init__(evaluator, horizon)
        self.count = evaluator.graph.num_ops
        self.position = [self._new_position() for _ in self.at]
        self.sat.add_all_different(self.position)
        for producer, reader in zip(*evaluator.graph.edges, strict=True):
            self.sat.add(self.position[producer] < self.position[reader])
        self.first_read = {key: self._first_read(*key) for key in self.copies}
        self.issuing = [self._add_issuing(op) for op in self.at] if self.tables.host.threads else []
        self._order_ops()
        self._order_copies()
        for device in () if evaluator.is_roomy else self.devices:
            self._limit_memory(device)

    def _new_position(self) -> Any:
        return self.sat.new_int_var(0, self.count, "")

    def _first_read(self, tensor: int, device: int) -> Any:
        """Past the end of the order if nothing reads the tensor there."""
        first, beyond = self.sat.new_int_var(0, 2 * self.count + 1, ""), self.count + 1
        reads = [self.position[op] + beyond - beyond * self.at[op][device] for op in self.readers[tensor]]
        self.sat.add_min_equality(first, reads)
        return first

    def _is_less(self, left: Any, right: Any) -> Any:
        less = self.sat.new_bool_var("")
        self.sat.add(left < right).only_enforce_if(less)
        self.sat.add(left >= right).only_enforce_if(~less)
        return less

    def _add_issuing(self, op: int) -> tuple[Any, Any]:
        """When the host begins and ends to issue the op, and the copies that it is the first to read."""
        host, begin, end = self.tables.host, self.new_time(), self.new_time()
        terms = [
            (self.ticks(host.seconds[op] * pace), on) for pace, on in zip(host.pace, self.at[op], strict=True)
        ]
        for (tensor, target), copy in self.copies.items():
            if op in self.readers[tensor]:
                is_first, fetches = (
                    self._is_less(self.position[op], self.first_read[tensor, target] + 1),
                    self.sat.new_bool_var(""),
                )
                for sent in copy.sent_by.values():
                    self.sat.add_bool_or([~self.at[op][target], ~is_first, ~sent, fetches])
                terms.append((self.ticks(host.copy_seconds * host.pace[target]), fetches))
        self.sat.add(end == begin + self.weighted(terms))
        self.sat.add(end <= self.start[op])
        return begin, end

    def _order_ops(self) -> None:
        for op, other in combinations(self.at, 2):
            leads = self._is_less(self.position[op], self.position[other])
            together = [] if self.at[op] is self.at[other] else [~self._apart(op, other)]
            self.sat.add(self.end[op] <= self.start[other]).only_enforce_if([leads, *together])
            self.sat.add(self.end[other] <= self.start[op]).only_enforce_if([~leads, *together])
            if self.issuing:
                one, two = self.issuing[op], self.issuing[other]
                same_thread = together if self.tables.host.threads > 1 else []
                self.sat.add(one[1] <= two[0]).only_enforce_if([leads, *same_thread])
                self.sat.add(two[1] <= one[0]).only_enforce_if([~leads, *same_thread])

    def _order_copies(self) -> None:
        """A link serves copies by their first reader, then by their producer, then by tensor number."""
        link_of = self.tables.link_of
        rank = {
            key: first * (self.count + 1) + self.position[self.producer(key[0])]
            for key, first in self.first_read.items()
        }
        for early, late in combinations(sorted(self.copies), 2):
            one, two = self.copies[early], self.copies[late]
            clashes = [
                (sent, also_sent)
                for source, sent in one.sent_by.items()
                for other_source, also_sent in two.sent_by.items()
                if link_of[source, early[1]] == link_of[other_source, late[1]]
            ]
            if not clashes:
                continue
            overtakes = self._is_less(rank[late], rank[early])
            for both in clashes:
                self.sat.add(two.arrives <= one.start).only_enforce_if(overtakes, *both)
                self.sat.add(one.arrives <= two.start).only_enforce_if(~overtakes, *both)

    def _lifetime(self, tensor: int, device: int) -> tuple[Any, Any]:
        """The first and last position of the tensor's stay on a device, which may be empty."""
        born, dies = self.sat.new_int_var(0, self.count + 1, ""), self._new_position()
        producer, readers = self.producer(tensor), self.readers.get(tensor, [])
        is_home = self.at[producer][device]
        for op in (producer, *readers):
            self.sat.add(born <= self.position[op]).only_enforce_if(self.at[op][device])
            self.sat.add(dies >= self.position[op]).only_enforce_if(self.at[op][device])
        if not readers:
            self.sat.add(dies == self.count).only_enforce_if(is_home)
        for target in self.devices:
            if target != device and (copy := self.copies.get((tensor, target))):
                self.sat.add(dies >= self.first_read[tensor, target]).only_enforce_if(copy.sent_by[device])
        return born, dies

    def _limit_memory(self, device: int) -> None:
        """Along the order, the tensors and workspaces on a device fit in what its state leaves free."""
        stays, sizes = [], []
        for tensor in np.flatnonzero(self.tables.size).tolist():
            born, dies = self._lifetime(tensor, device)
            length = self.sat.new_int_var(0, self.count + 1, "")
            stays.append(self.sat.new_interval_var(born, length, dies + 1, ""))
            sizes.append(int(self.tables.size[tensor]))
        held = [(self.position[op], self.at[op][device], self.tables.workspace[op]) for op in self.at]
        held += [
            (self.count, choices[device], self.tables.update[group]) for group, choices in self.on.items()
        ]
        for place, is_here, nbytes in (each for each in held if each[2]):
            stays.append(self.sat.new_optional_fixed_size_interval_var(place, 1, is_here, ""))
            sizes.append(int(nbytes))
        free = self.sat.new_int_var(0, self.room(device), "")
        self.sat.add(free + self.held(self.tables.state, device) == self.room(device))
        self.sat.add_cumulative(stays, sizes, free)

    def sequence(self) -> list[Any]:
        return self.position

    def plan(self, solver: Any) -> tuple[Index, Index]:
        return self.assignment(solver), index(np.argsort([solver.value(place) for place in self.position]))
