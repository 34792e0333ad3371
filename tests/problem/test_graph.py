import gzip
import json

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from instances import chain, random_graph, uniform_cluster

import laplacer as lp


def digraph(edges, **attributes):
    graph = nx.DiGraph(edges)
    for node in graph:
        graph.nodes[node].update({"seconds": 1.0, "output_bytes": 8} | attributes)
    return graph


def assert_same(first, second):
    assert (first.op_names, first.modules, first.pinned, first.barred) == (
        second.op_names,
        second.modules,
        second.pinned,
        second.barred,
    )
    for column in ("seconds", "state_bytes", "group_of", "backward", "order"):
        np.testing.assert_array_equal(getattr(first, column), getattr(second, column))
    sims = [lp.Simulator(graph, uniform_cluster(3)) for graph in (first, second)]
    rows = np.random.default_rng(0).integers(3, size=(2, first.num_groups))
    np.testing.assert_allclose(*(sim.step_times(rows) for sim in sims))
    np.testing.assert_allclose(*(sim.peak_memory(rows) for sim in sims))


@given(st.integers(0, 10**6))
def test_networkx_keeps_everything(seed):
    graph = random_graph(seed).pin("n0", 1)
    assert_same(graph, lp.Graph.from_networkx(graph.to_networkx()))


@pytest.mark.parametrize("name", ["graph.json", "graph.json.gz"])
def test_a_file_keeps_everything(tmp_path, name):
    graph = random_graph(3).bar("n1", [0])
    graph.save(tmp_path / name)
    assert_same(graph, loaded := lp.load_graph(tmp_path / name))
    assert loaded.fingerprint == graph.fingerprint


def test_node_order_is_kept_and_groups_are_numbered_by_their_first_op():
    source = digraph([("c", "a"), ("b", "c")])
    nx.set_node_attributes(source, {"c": "z", "a": "y", "b": "z"}, "group")
    graph = lp.Graph.from_networkx(source)
    assert (graph.op_names, graph.group_of.tolist(), graph.order.tolist()) == (
        ("c", "a", "b"),
        [0, 1, 0],
        [2, 0, 1],
    )


def test_a_graph_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        chain().seconds[0] = 5


def test_a_pin_on_a_module_covers_its_ops_alone():
    assert chain(12).pin("m.1", 0).pinned == {"l1": 0}
    assert len(chain(12).pin("m", 0).pinned) == 12
    with pytest.raises(LaplacerError, match=r"no module '11'\. Give its whole path, as in 'm\.11'"):
        chain(12).pin("11", 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: digraph([("in", "a"), ("a", "b"), ("b", "a"), ("b", "out")]),
            "cycle: (a -> b -> a|b -> a -> b)",
        ),
        (lambda: digraph([("a", "a")]), "cycle: a -> a"),
        (lambda: digraph([("a", "b")], seconds=-1), "'a' has seconds = -1"),
        (lambda: digraph([("a", "b")], seconds=float("nan")), "'a' has seconds = nan"),
        (lambda: digraph([("a", "b")], output_bytes="big"), "'a' has output bytes = 'big'"),
        (lambda: digraph([(1, "1")]), "two ops are named '1'"),
        (lambda: nx.DiGraph([("a", "b")]), "'a' has no time"),
        (lambda: nx.path_graph(2), "no directions"),
        (nx.DiGraph, "has 0 ops"),
    ],
)
def test_bad_graphs_are_refused(make, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.Graph.from_networkx(make())


def test_mistyped_names_get_the_nearest():
    source = nx.DiGraph()
    source.add_node("a", seconds=1, output_byte=3)
    with pytest.raises(lp.LaplacerError, match="Did you mean 'output_bytes'"):
        lp.Graph.from_networkx(source)
    with pytest.raises(lp.LaplacerError, match="Did you mean 'l1'"):
        chain(2).pin("L1x", 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3 is newer"),
        ({"read_op": [9]}, r"read_op\[0\] is 9"),
        ({"seconds": [1, -2]}, r"seconds\[1\] = -2"),
        ({"flops": [1]}, "flops has 1 entries"),
        ({"secnods": []}, "Did you mean 'seconds'"),
    ],
)
def test_bad_files_are_refused_by_name_and_place(tmp_path, change, message):
    chain(2).save(path := tmp_path / "g.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(lp.LaplacerError, match=rf"g\.json.*{message}"):
        lp.load_graph(path)


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "g.json").write_text('{"format": "laplacer-graph", "op_na')
    (tmp_path / "g.json.gz").write_bytes(gzip.compress(b"{}" * 100)[:-10])
    for name, message in (("g.json", "cut short"), ("g.json.gz", "truncated")):
        with pytest.raises(lp.LaplacerError, match=message):
            lp.load_graph(tmp_path / name)
