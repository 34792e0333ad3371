import numpy as np
import pytest

import laplacer as lp

CARDS = lp.Cluster([{"kind": "V100", "memory": f"{size} GiB"} for size in (8, 8, 4, 2)], {"bandwidth": 12e9})


def test_llama_fits_four_unequal_cards_with_its_activations_but_not_with_a_huge_batch():
    graph, budget = lp.load_graph("llama7b"), lp.Budget(evaluations=100)
    plan = lp.place(graph, CARDS, "heft", budget)
    assert (np.array(plan.peak_memory) <= CARDS.memory).all()
    assert sum(plan.peak_memory) > graph.state_bytes.sum() + 2**30
    with pytest.raises(lp.NoFitError):
        lp.place(lp.load_graph("llama7b", batch_size=256), CARDS, "heft", budget)
