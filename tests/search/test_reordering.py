import pytest
from instances import random_cluster, random_graph

import laplacer as lp
from laplacer.placers import RandomSearch


@pytest.mark.parametrize("seed", range(3))
def test_reordering_shortens_the_step_and_moves_no_group(seed):
    graph, cluster = random_graph(seed, 60), random_cluster(seed)
    plain = lp.place(graph, cluster, RandomSearch(), lp.Budget(evaluations=1700), seed)
    reordered = lp.place(graph, cluster, RandomSearch(reorder=True), lp.Budget(evaluations=2000), seed)
    assert reordered.resolve(graph)[0].tolist() == plain.resolve(graph)[0].tolist()
    assert reordered.step_time < plain.step_time and reordered.evaluations <= 2000
