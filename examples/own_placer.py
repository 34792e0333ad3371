"""A placer of your own, in Python, on the command line and in an experiment.

python examples/own_placer.py
cd examples
laplacer place graph=inception_v3 cluster=4xV100-pcie placer._target_=own_placer.HillClimb placer.moves=2
laplacer bench experiment=own --config-dir configs out=../out/own
"""

from dataclasses import dataclass

import numpy as np

import laplacer as lp
from laplacer.placers import SearchPlacer


@dataclass(frozen=True, kw_only=True)
class HillClimb(SearchPlacer):
    """Start on one device, move a few runs of neighbouring groups at a time, and keep what helps."""

    name = "hill_climb"
    moves: int = 1
    longest_run: int = 8
    batch: int = 64

    def run(self, search):
        groups, devices = search.model.graph.num_groups, search.model.cluster.num_devices
        search.score(np.zeros(groups, int))
        while not search.exhausted:
            rows = np.tile(search.best.assignment, (self.batch, 1))
            for row in rows:
                for first in search.rng.integers(groups, size=self.moves):
                    length = 1 + search.rng.integers(self.longest_run)
                    row[first : first + length] = search.rng.integers(devices)
            search.score(rows)  # counts the evaluations, and keeps the best plan in search.best


if __name__ == "__main__":
    graph, cluster = lp.load_graph("inception_v3"), lp.load_cluster("4xV100-pcie")
    print(lp.place(graph, cluster, HillClimb(), lp.Budget(evaluations=5000), seed=0))
