"""The max-load model as an integer program."""

from itertools import pairwise, permutations
from typing import Any

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.max_load import load_tables
from laplacer.cost.op_times import by_group
from laplacer.cost.tables import Index, index
from laplacer.search.exact.program import Formulation


class LoadFormulation(Formulation):
    def __init__(self, evaluator: Evaluator, horizon: float) -> None:
        super().__init__(evaluator.tables, range(evaluator.graph.num_groups), horizon)
        loads = load_tables(evaluator.graph, evaluator.cluster, evaluator.tables)
        self.order = index(evaluator.order)
        work = by_group(evaluator.graph, evaluator.tables.times.by_device())
        terms = [
            [(self.ticks(work[group, device]), choices[device]) for group, choices in self.on.items()]
            for device in self.devices
        ]
        for net, (first, end) in enumerate(pairwise(loads.pin_start)):
            seconds = loads.tensors[net] * loads.latency + loads.size[net] * loads.seconds_per_byte
            costs = {pair: self.ticks(seconds[pair]) for pair in permutations(self.devices, 2)}
            home, *readers = (self.on[group] for group in loads.pins[first:end].tolist())
            for device in self.devices:
                if loads.pays[device] and costs:
                    terms[device].append(self._charge(device, home, readers, costs))
        for device in self.devices:
            self.sat.add(self.weighted(terms[device]) <= self.span)
            self.sat.add(self.held(evaluator.tables.state, device) <= self.room(device))

    def _charge(
        self, device: int, home: list[Any], readers: list[list[Any]], costs: dict[tuple[int, int], int]
    ) -> tuple[int, Any]:
        """What a device pays for one net, as an amount times a variable."""
        own = {pair: cost for pair, cost in costs.items() if device in pair}
        if len(set(own.values())) == 1:  # a plain cut, whose linear relaxation is much tighter
            is_cut = self.sat.new_bool_var("")
            for reader in readers:
                self.sat.add(is_cut >= home[device] - reader[device])
                self.sat.add(is_cut >= reader[device] - home[device])
            return max(own.values()), is_cut
        paid = self.new_time()
        for (source, target), cost in own.items():
            for reader in readers:
                self.sat.add(paid >= cost).only_enforce_if(home[source], reader[target])
        return 1, paid

    def plan(self, solver: Any) -> tuple[Index, Index]:
        return self.assignment(solver), self.order
