import pytest
from instances import uniform_cluster

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.search.scheduling.heft import heft_schedule
from laplacer.search.scheduling.ranks import upward_ranks

# The ten-task example of Topcuoglu, Hariri and Wu (2002): times on three processors, and edge costs.
TIMES = [(14, 16, 9), (13, 19, 18), (11, 13, 19), (13, 8, 17), (12, 13, 10)]
TIMES += [(13, 16, 9), (7, 15, 11), (5, 11, 14), (18, 12, 20), (21, 7, 16)]
EDGES = {(1, 2): 18, (1, 3): 12, (1, 4): 9, (1, 5): 11, (1, 6): 14, (2, 8): 19, (2, 9): 16, (3, 7): 23}
EDGES |= {(4, 8): 27, (4, 9): 23, (5, 9): 13, (6, 8): 15, (7, 10): 17, (8, 10): 11, (9, 10): 13}


def test_the_papers_example_takes_80():
    builder = lp.GraphBuilder()
    for task, times in enumerate(TIMES, 1):
        builder.add_op(f"n{task}", seconds=dict(zip("abc", times, strict=True)))
    for (producer, reader), cost in EDGES.items():
        builder.add_tensor(f"n{producer}", cost, [f"n{reader}"])
    sim = lp.Simulator(
        builder.build(), lp.Cluster([{"kind": k, "memory": 1e3} for k in "abc"], {"bandwidth": 1})
    )
    assert upward_ranks(evaluator_of(sim))[[0, 1, 9]] == pytest.approx([108, 77, 44 / 3])
    assert heft_schedule(evaluator_of(sim)).makespan == 80


def test_an_op_fills_an_earlier_gap():
    builder = lp.GraphBuilder()
    for name, seconds in (("far", 5), ("waits", 4), ("filler", 3)):
        builder.add_op(name, seconds=seconds)
    builder.add_tensor("far", 0, ["waits"])
    graph = builder.build(pinned={"far": 0, "waits": 1, "filler": 1})
    plan = lp.place(graph, uniform_cluster(), "heft")
    assert (plan.step_time, plan.op_names[-1]) == (9, "waits")


def test_more_gaps_than_are_remembered():
    builder = lp.GraphBuilder()
    for step in range(1200):
        builder.add_op(f"n{step}", seconds=1)
        builder.add_tensor(f"n{step}", 0, [f"n{step + 1}"] * (step < 1199))
    graph = builder.build(pinned={f"n{step}": step % 2 for step in range(1200)})
    assert heft_schedule(evaluator_of(lp.Simulator(graph, uniform_cluster()))).makespan == 1200


def test_with_contention_it_does_not_queue_transfers_on_one_link():
    """Each branch alone would gain by leaving, but all would wait for the same link."""
    builder = lp.GraphBuilder()
    builder.add_op("source", seconds=1)
    for branch in range(12):
        builder.add_op(f"branch{branch}", seconds=1)
        builder.add_tensor("source", 3e9, [f"branch{branch}"])
    graph, cluster = builder.build(), lp.Cluster([{"memory": 1e12, "count": 2}], {"bandwidth": 1e9})
    plain, single, aware = (
        lp.place(graph, cluster, name).step_time for name in ("heft", "single", "heft_contention")
    )
    assert aware < single < plain
