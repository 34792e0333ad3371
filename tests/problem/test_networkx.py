"""No attribute of a networkx graph is dropped without a word."""

import io
import json

import networkx as nx
import numpy as np
import pytest
from instances import random_graph

import laplacer as lp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fork(kind=nx.DiGraph, **edge):
    digraph = kind()
    digraph.add_nodes_from("abc", seconds=1.0)
    digraph.add_edges_from(["ab", "ac"], **edge)
    return digraph


def through_graphml(digraph):
    nx.write_graphml(digraph, file := io.BytesIO())
    return nx.read_graphml(io.BytesIO(file.getvalue()))


def test_each_edge_with_a_size_is_a_transfer_of_its_own():
    digraph = fork(bytes=2e9)
    digraph.edges["a", "c"]["bytes"] = 3e9
    graph = lp.Graph.from_networkx(through_graphml(digraph))
    cluster = lp.Cluster([{"count": 2, "memory": "1 TB"}], {"bandwidth": "1 GB/s", "latency": 0})
    times = lp.Simulator(graph, cluster).step_times([[0, 1, 0], [0, 0, 1], [0, 1, 1]])
    np.testing.assert_allclose(times, [1 + 2 + 1, 1 + 3 + 1, 1 + 2 + 3 + 1])
    assert lp.Graph.from_networkx(graph.to_networkx()).fingerprint == graph.fingerprint


def test_parallel_edges_add_up():
    digraph = fork(nx.MultiDiGraph, bytes=5)
    digraph.add_edge("a", "b", bytes=7)
    assert lp.Graph.from_networkx(digraph).to_networkx().edges["a", "b"]["bytes"] == 12


def test_graphml_defaults_apply():
    digraph = fork()
    digraph.nodes["a"]["state_bytes"], digraph.edges["a", "b"]["bytes"] = 1.0, 2.0
    digraph.graph.update(node_default={"state_bytes": 8.0}, edge_default={"bytes": 9.0})
    graph = lp.Graph.from_networkx(through_graphml(digraph))
    assert (graph.state_bytes.tolist(), graph.tensor_bytes[:2].tolist()) == ([1, 8, 8], [2, 9])


@pytest.mark.parametrize("seed", range(5))
def test_graphml_with_json_for_nested_values_keeps_everything(seed):
    digraph = random_graph(seed).pin("n0", 1).bar("n1", [0]).to_networkx()
    expected = lp.Graph.from_networkx(digraph)
    for attributes in (digraph.graph, *digraph.nodes.values(), *digraph.edges.values()):
        attributes |= {k: json.dumps(v) for k, v in attributes.items() if isinstance(v, list | dict | None)}
    graph = lp.Graph.from_networkx(through_graphml(digraph))
    assert nx.utils.graphs_equal(graph.to_networkx(), expected.to_networkx())


@pytest.mark.parametrize(
    ("edge", "node", "message"),
    [
        ({"weight": 40}, {}, "edge 'a' -> 'b' has weight = 40, and no size in bytes"),
        ({"size": "5 MB"}, {}, "has size = '5 MB'"),
        ({"bytes": -1}, {}, "bytes on its edge to 'b' = -1"),
        ({"bytes": 4}, {"output_bytes": 5}, "bytes = 4, but .* carries 5"),
        ({}, {"state_byte": 5}, "Did you mean 'state_bytes'"),
        ({}, {"seconds": None, "FLOPs": 5, "bytes_moved": 8}, "Did you mean 'flops'"),
        ({}, {"backward": "maybe"}, "backward = 'maybe'"),
        ({}, {"seconds": None}, "has no time"),
    ],
)
def test_what_would_be_misread_is_refused(edge, node, message):
    digraph = fork(**edge)
    digraph.nodes["a"].update(node)
    with pytest.raises(lp.LaplacerError, match=message):
        lp.Graph.from_networkx(digraph)


def test_unread_attributes_get_one_warning():
    digraph = fork(weight=1, color="red")
    digraph.add_node("b", memory=64, label="B")
    digraph.graph["batch"] = 8
    with pytest.warns(UserWarning, match="weight = 1 on edge.*memory = 64 on node 'b', batch = 8") as caught:
        lp.Graph.from_networkx(digraph)
    assert len(caught) == 1 and "color" not in str(caught[0].message)


def test_a_size_changed_after_to_networkx_counts_with_a_warning():
    digraph = lp.Graph.from_networkx(fork(bytes=2)).to_networkx()
    digraph.nodes["a"]["output_bytes"] = [2, 6]
    with pytest.warns(UserWarning, match="'a' -> 'c' has bytes = 2"):
        assert lp.Graph.from_networkx(digraph).tensor_bytes.tolist()[:2] == [2, 6]


def test_times_by_kind_from_both_attributes_are_kept():
    digraph = fork()
    digraph.add_node("a", seconds={"T4": 2.0})
    digraph.add_node("b", kind_seconds={"T4": 3.0})
    np.testing.assert_equal(lp.Graph.from_networkx(digraph).kind_seconds["T4"], [2, 3, np.nan])


def test_a_measured_node_may_carry_a_count_of_flops_under_its_own_name():
    digraph = fork()
    digraph.add_node("a", gflops=3.5)
    with pytest.warns(UserWarning, match="ignores gflops = 3.5"):
        assert lp.Graph.from_networkx(digraph).seconds.tolist() == [1, 1, 1]


def test_flags_may_be_text():
    digraph = fork()
    digraph.add_nodes_from([("a", {"half": "True"}), ("b", {"half": "false"})])
    assert lp.Graph.from_networkx(digraph).half.tolist() == [True, False, False]
