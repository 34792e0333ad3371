"""The stream model as a scheduling problem, less the one order that ties devices, links and memory."""

from collections import defaultdict
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.critical_path import CriticalPath
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, index
from laplacer.problem.arrays import positions
from laplacer.search.exact.program import TICKS, Formulation, cp_model

_MOST_LINK_INTERVALS = 3000  # past this, links are taken to be free whenever they are wanted


class Copy(NamedTuple):
    """A tensor's transfer to one device."""

    start: Any
    arrives: Any
    sent_by: dict[int, Any]  # by source: whether it is made, and from there


class StreamProgram(Formulation):
    """Each device runs one op at a time, in any order. Links are always free, and memory is unlimited.

    `ops` may be a part of the graph. The op `done` then takes no time: the clock starts as it ends.
    """

    def __init__(self, evaluator: Evaluator, horizon: float, ops: list[int], done: int | None = None) -> None:
        graph, tables = evaluator.graph, evaluator.tables
        super().__init__(tables, np.unique(graph.group_of[ops]).tolist(), horizon)
        self.evaluator, self.at = evaluator, {op: self.on[int(graph.group_of[op])] for op in ops}
        self.start, self.end = {op: self.new_time() for op in ops}, {op: self.new_time() for op in ops}
        self.readers: dict[int, list[int]] = defaultdict(list)  # by tensor
        self._is_apart: dict[tuple[int, int], Any] = {}
        for op in ops:
            for tensor in tables.inputs[tables.input_start[op] : tables.input_start[op + 1]].tolist():
                if graph.tensor_producer[tensor] in self.at:
                    self.readers[tensor].append(op)
        self._add_ops(done)
        self._add_dependencies()

    def _add_ops(self, done: int | None) -> None:
        intervals, work, on_each = defaultdict(list), defaultdict(list), self.tables.times.by_device()
        for op, choices in self.at.items():
            lengths = [self.ticks(seconds) * (op != done) for seconds in on_each[op]]
            for device, (length, chosen) in enumerate(zip(lengths, choices, strict=True)):
                interval = self.sat.new_optional_fixed_size_interval_var(self.start[op], length, chosen, "")
                intervals[device].append(interval)
                work[device].append((length, chosen))
            least = min(lengths)
            extra = self.weighted((length - least, x) for length, x in zip(lengths, choices, strict=True))
            self.sat.add(self.end[op] == self.start[op] + least + extra)
            self.sat.add(self.end[op] <= self.span)
        for device in self.devices:
            self.sat.add_no_overlap(intervals[device])
            self.sat.add(self.weighted(work[device]) <= self.span)

    def _transfer_ticks(self, tensor: int) -> dict[tuple[int, int], int]:
        tables, size = self.tables, self.tables.size[tensor]
        seconds = (size > 0) * (tables.latency + size * tables.seconds_per_byte)
        return {pair: self.ticks(seconds[pair]) for pair in permutations(self.devices, 2)}

    def _apart(self, op: int, other: int) -> Any:
        groups = int(self.tables.group_of[op]), int(self.tables.group_of[other])
        pair = min(groups), max(groups)
        if pair not in self._is_apart:
            apart = self._is_apart[pair] = self.sat.new_bool_var("")
            for one, two in zip(self.at[op], self.at[other], strict=True):
                for clause in ([apart, ~one, two], [apart, one, ~two], [~apart, ~one, ~two]):
                    self.sat.add_bool_or(clause)
        return self._is_apart[pair]

    def _add_dependencies(self) -> None:
        """A reader waits for its producer, and on another device for the quickest transfer too."""
        for tensor, readers in self.readers.items():
            producer, quickest = self.producer(tensor), min(self._transfer_ticks(tensor).values(), default=0)
            for reader in readers:
                self.sat.add(self.start[reader] >= self.end[producer])
                if quickest and self.at[reader] is not self.at[producer]:
                    wait = quickest * self._apart(producer, reader)
                    self.sat.add(self.start[reader] >= self.end[producer] + wait)

    def steer(self, settings: Any) -> None:
        settings.linearization_level, settings.num_workers = 0, 1

    def producer(self, tensor: int) -> int:
        return int(self.tables.producer[tensor])


class WholeFormulation(StreamProgram):
    """All ops, with one transfer at a time on each link, and the memory that every order needs."""

    def __init__(self, evaluator: Evaluator, horizon: float) -> None:
        super().__init__(evaluator, horizon, list(range(evaluator.graph.num_ops)))
        self.sat.add(self.span >= min(self.ticks(evaluator.lower_bound()), TICKS))
        self.copies: dict[tuple[int, int], Copy] = {}  # by tensor and target
        if len(self.readers) * len(self.devices) ** 2 <= _MOST_LINK_INTERVALS:
            self._add_links()
        if not evaluator.is_roomy:
            self._add_least_memory(evaluator)

    def _add_links(self) -> None:
        intervals = defaultdict(list)
        for tensor, readers in self.readers.items():
            producer, lengths = self.producer(tensor), self._transfer_ticks(tensor)
            remote = [reader for reader in readers if self.at[reader] is not self.at[producer]]
            for target in self.devices if remote and self.tables.size[tensor] else ():
                copy = self.copies[tensor, target] = Copy(self.new_time(), self.new_time(), {})
                is_wanted = self.sat.new_bool_var("")
                self.sat.add_max_equality(is_wanted, [self.at[reader][target] for reader in remote])
                self.sat.add(copy.start >= self.end[producer])
                for source in (device for device in self.devices if device != target):
                    sent = copy.sent_by[source] = self.sat.new_bool_var("")
                    self.sat.add_min_equality(sent, [is_wanted, self.at[producer][source]])
                    intervals[self.tables.link_of[source, target]].append(
                        self.sat.new_optional_interval_var(
                            copy.start, lengths[source, target], copy.arrives, sent, ""
                        )
                    )
                for reader in remote:
                    needs_it = self.at[reader][target], ~self.at[producer][target]
                    self.sat.add(self.start[reader] >= copy.arrives).only_enforce_if(*needs_it)
        for on_one_link in intervals.values():
            self.sat.add_no_overlap(on_one_link)

    def _add_least_memory(self, evaluator: Evaluator) -> None:
        state, stash = evaluator.tables.state, CriticalPath.of(evaluator.graph, evaluator.tables).stash
        working = evaluator.least_memory()[1] - state
        for device in self.devices:
            self.sat.add(self.held(state + stash, device) <= self.room(device))
            resident = self.sat.new_int_var(0, self.room(device), "")
            self.sat.add(resident == self.held(state, device))
            for group, choices in self.on.items():
                self.sat.add(resident + int(working[group]) * choices[device] <= self.room(device))

    def steer(self, settings: Any) -> None:
        """Branch on devices, then on sequence. Left alone, the solver raises `span` one tick at a time."""
        api, choices = cp_model(), [choice for group in self.longest_first for choice in self.on[group]]
        self.sat.add_decision_strategy(choices, api.CHOOSE_FIRST, api.SELECT_MAX_VALUE)
        self.sat.add_decision_strategy(self.sequence(), api.CHOOSE_LOWEST_MIN, api.SELECT_MIN_VALUE)
        settings.search_branching, settings.linearization_level, settings.num_workers = api.FIXED_SEARCH, 0, 1

    def sequence(self) -> list[Any]:
        """The variables that say which op comes first."""
        return list(self.start.values())

    def plan(self, solver: Any) -> tuple[Index, Index]:
        starts, ends = ([solver.value(time) for time in times.values()] for times in (self.start, self.end))
        return self.assignment(solver), index(np.lexsort((positions(self.evaluator.order), ends, starts)))
