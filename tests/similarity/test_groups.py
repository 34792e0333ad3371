import numpy as np
from numpy.testing import assert_allclose

from laplacer.problem import Graph
from laplacer.similarity import group_graph, placement_kernel


def chain(types, batch=1):
    count = len(types)
    return Graph(
        op_names=tuple(f"op{k}" for k in range(count)),
        op_types=tuple(types),
        seconds=batch * np.array([{"conv": 5e-3, "matmul": 3e-3}.get(kind, 1e-3) for kind in types]),
        tensor_producer=np.arange(count),
        tensor_bytes=np.full(count, 1e6 * batch),
        read_tensor=np.arange(count - 1),
        read_op=np.arange(1, count),
    )


def test_a_group_is_one_node_named_after_its_longest_op():
    groups = group_graph(chain(["norm", "conv", "relu", "matmul", "relu"]).merge_groups([0, 0, 0, 1, 1]))
    assert dict(groups.nodes(data="label")) == {0: "conv", 1: "matmul"}
    assert dict(groups.nodes(data="depth")) == {0: 0.25, 1: 0.875}
    assert list(groups.edges(data="x")) == [(0, 1, 1.0)]


def test_the_batch_size_does_not_count_and_more_layers_count_less_than_other_ops():
    block = ["conv", "norm", "relu"]
    others = [chain(block * 4, batch=8), chain(block * 6), chain(["matmul", "softmax"] * 6)]
    rebatched, deeper, foreign = placement_kernel()([chain(block * 4)], others)[0]
    assert_allclose(rebatched, 1, atol=1e-5)
    assert rebatched > deeper > 0.9 > 0.5 > foreign


def test_groups_match_their_like_at_the_same_depth():
    small, large = chain(["conv", "norm", "relu"] * 4), chain(["conv", "norm", "relu"] * 8)
    match = placement_kernel().nodal(large, small).argmax(axis=1)
    assert [small.op_types[group] for group in match] == list(large.op_types)
    assert np.abs(match / 11 - np.arange(24) / 23).max() < 0.2


def test_a_graph_of_one_group_is_compared():
    whole = chain(["conv", "relu"]).merge_groups([0, 0])
    assert placement_kernel().nodal(whole, chain(["conv", "relu"])).argmax() == 0
