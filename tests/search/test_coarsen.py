import numpy as np
import pytest
from instances import chain, fork_join, uniform_cluster

import laplacer as lp
from laplacer.search.coarsen import coarsen
from laplacer.sources.generators import FAMILIES, generate_graph


@pytest.mark.parametrize("family", FAMILIES)
def test_groups_merge_and_the_ops_stay(family):
    graph, cluster = generate_graph(family, 200), uniform_cluster(4)
    coarse = coarsen(graph, cluster, 20)
    assert coarse.num_groups == 20
    plan = lp.place(coarse, cluster, "heft")
    assert lp.Simulator(graph, cluster).plan(*plan.resolve(graph)).step_time == plan.step_time


def test_parallel_branches_stay_apart():
    graph = coarsen(fork_join(width=4, depth=8), uniform_cluster(4), 6)
    middles = [graph.group_of[graph.index_of(f"op{branch}.4")] for branch in range(4)]
    assert len(set(middles)) == 4


def test_pins_are_not_merged_into_a_conflict():
    graph = coarsen(chain(6).pin("l2", 0).pin("l3", 1), uniform_cluster(), 1)
    assert graph.group_of.tolist() == [0, 0, 1, 2, 3, 3]


@pytest.mark.parametrize("name", ["nasnet", "inception_v3", "nmt"])
def test_traced_models_reach_the_target_with_no_giant_group(name):
    fine, cluster = lp.load_graph(name), lp.load_cluster("4xV100-pcie")
    coarse, seconds = coarsen(fine, cluster, 100), lp.Simulator(fine, cluster).op_seconds[:, 0]
    assert coarse.num_groups == 100
    assert coarse.per_group(seconds).max() < fine.per_group(seconds).max() + 0.05 * seconds.sum()


def test_loose_ops_merge_too():
    graph = lp.Graph(op_names=tuple(map(str, range(40))), seconds=np.ones(40))
    assert coarsen(graph, uniform_cluster(), 5).num_groups == 5
