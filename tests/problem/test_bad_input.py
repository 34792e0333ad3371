"""Odd values are refused in words, wherever they come in."""

import json
import os

import networkx as nx
import numpy as np
import pytest
from instances import chain, uniform_cluster

import laplacer as lp
from laplacer.experiments import read_results
from laplacer.problem.files import read_text, write_atomic


def one_edge(**facts):
    digraph = nx.DiGraph([("a", "b")], **facts)
    nx.set_node_attributes(digraph, 1.0, "seconds")
    return digraph


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("seconds", 1e308, r"op 'a' has seconds = 1e\+308"),
        ("output_bytes", 10**400, "op 'a' has output bytes = 1000"),
        ("kind_seconds", {"V100": "fast"}, "op 'a' has seconds on V100 = 'fast'"),
        ("kind_seconds", 3, "node 'a' has kind_seconds = 3"),
        ("group", [1], r"op 'a' has group = \[1\]"),
        ("module", None, r"modules\[0\] is None"),
        ("half", [], "half = "),
    ],
)
def test_a_bad_node_attribute_is_named(key, value, message):
    digraph = one_edge()
    digraph.nodes["a"][key] = value
    with pytest.raises(lp.LaplacerError, match=message):
        lp.Graph.from_networkx(digraph)


@pytest.mark.parametrize(
    "facts", [{"batch_size": 0}, {"batch_size": "8"}, {"pinned": ["a"]}, {"info": {"state": 1}}], ids=str
)
def test_a_bad_graph_attribute_is_named(facts):
    with pytest.raises(lp.LaplacerError, match=f"{next(iter(facts))} = "):
        lp.Graph.from_networkx(one_edge(**facts))


@pytest.mark.parametrize("device", ["cuda:0", 0.5, True, -1, None, np.zeros((2, 2), int)], ids=repr)
def test_a_pin_or_bar_takes_device_numbers(device):
    for rule in (chain().pin, chain().bar):
        with pytest.raises(lp.LaplacerError, match="op 'l1' has a pin or bar on"):
            rule("l1", device)


def test_rules_become_plain_numbers():
    graph = lp.Graph.from_networkx(one_edge(barred={"b": 1})).pin("a", np.int8(1)).bar("b", np.arange(2, 4))
    assert json.dumps([graph.pinned, graph.barred]) == '[{"a": 1}, {"b": [1, 2, 3]}]'


def test_the_builder_takes_one_consumer_and_suggests_a_column():
    builder = lp.GraphBuilder()
    with pytest.raises(lp.LaplacerError, match="Did you mean 'seconds'"):
        builder.add_op("first", second=1.0)
    builder.add_op("first", seconds=1e-320)
    builder.add_op("last", seconds=1.0)
    builder.add_tensor("first", 8, "last")
    graph = builder.build()
    assert (graph.read_op.tolist(), graph.seconds.tolist()) == ([1], [0, 1])


@pytest.mark.parametrize(
    "setting", [{"memory": 1e308}, {"bandwidth": 1e-320}, {"latency": "1e300 s"}], ids=str
)
def test_a_cluster_whose_numbers_would_overflow_is_refused(setting):
    with pytest.raises(lp.LaplacerError, match=f"{next(iter(setting))} = .* between 1e-30 and 1e"):
        uniform_cluster(**setting)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: !!bool maybe", "does not match its `!!` tag"),
        ("devices: &all [*all]", "past the limit"),
        (f"devices: [{{memory: '{'1' * 100_000},'}}]", "expected a quantity"),
    ],
    ids=["tag", "endless alias", "long number"],
)
def test_odd_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(lp.LaplacerError, match=message):
        lp.load_cluster(tmp_path / "c.yaml")


@pytest.mark.parametrize("load", [lp.load_graph, lp.load_cluster, lp.load_plan, read_results, chain().save])
@pytest.mark.parametrize(
    ("path", "message"),
    [(None, "no name or path"), ("a\0b", "no name or path"), ("a" * 5000, "too long")],
    ids=["none", "null byte", "long"],
)
def test_a_bad_path_is_refused(load, path, message):
    with pytest.raises(lp.LaplacerError, match=message):
        load(path)


def test_a_name_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain(3).save("~draft.json")
    assert lp.load_graph("~draft.json").num_ops == 3


def test_a_packed_file_is_held_to_its_limit_unpacked(tmp_path):
    write_atomic(path := tmp_path / "spaces.json.gz", " " * (2**20 + 1))
    assert len(read_text(path, 2**20 + 1)) == 2**20 + 1
    with pytest.raises(lp.LaplacerError, match="limit of 1 MiB"):
        read_text(path, 2**20)


def test_only_a_plain_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(lp.LaplacerError, match="a folder or a device"):
        chain().save(pipe)
    assert pipe.is_fifo()


def test_a_name_that_is_no_unicode_is_refused():
    with pytest.raises(lp.LaplacerError, match=r"op_names holds 'a\\udc80'"):
        lp.Graph(op_names=("é", "a\udc80"))
