"""A graph keeps its op sizes and what it knows of the batch, and version 2 of its file holds them."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from instances import random_graph

import laplacer as lp
from laplacer.problem.microbatches import replica_share
from laplacer.problem.op_sizes import NO_SIZES, UNKNOWN_BATCH
from laplacer.sources.options import with_optimizer

FIXTURES = Path(__file__).parents[1] / "fixtures"
COLUMNS = ("sizes_of", "tensor_batch_dim", "mixes_samples")


def saved_and_loaded(graph):
    graph.save("graph.json.gz")
    return lp.load_graph("graph.json.gz")


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.pin("network.layer1", 0).bar("network.layer2", 1),
        lambda graph: graph.merge_groups(np.arange(graph.num_groups) // 7),
        lambda graph: with_optimizer(graph, "sgd"),
        lambda graph: graph.split_batch(2).pin("network.fc", 0).whole,
        lambda graph: pickle.loads(pickle.dumps(graph)),
        lambda graph: replace(graph, tensor_bytes=graph.tensor_bytes / 2, flops=graph.flops * 2),
        saved_and_loaded,
    ],
)
def test_a_changed_graph_keeps_its_sizes_and_blocks(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changed = change(graph := lp.load_graph("resnet50"))
    assert changed.op_sizes == graph.op_sizes and graph.op_sizes and graph.mixes_samples.any()
    for column in COLUMNS:
        np.testing.assert_array_equal(getattr(changed, column), getattr(graph, column))
    blocks = [[block.ops.tolist() for block in each.repeated_blocks] for each in (graph, changed)]
    assert blocks[0] == blocks[1] != []


def test_each_micro_batch_has_the_rows_of_the_whole():
    split = (graph := lp.load_graph("resnet50")).split_batch(4)
    assert split.op_sizes == graph.op_sizes and split.repeated_blocks is graph.repeated_blocks
    for column in COLUMNS:
        assert getattr(split, column).tolist() == 4 * getattr(graph, column).tolist()


def test_facts_about_tensors_that_were_replaced_are_dropped():
    graph = lp.load_graph("vgg16")
    more = replace(graph, tensor_producer=[*graph.tensor_producer, 0], tensor_bytes=[*graph.tensor_bytes, 8])
    assert (more.tensor_batch_dim == UNKNOWN_BATCH).all() and (more.sizes_of == graph.sizes_of).all()
    with pytest.raises(lp.LaplacerError, match="tensor_batch_dim has 1 entries"):
        replace(graph, tensor_batch_dim=[0])
    with pytest.raises(lp.LaplacerError, match=r"op_sizes = \[3\]"):
        replace(graph, op_sizes=[3])


def test_without_these_facts_every_tensor_shrinks():
    graph = random_graph(1)
    assert graph.split_batch(3).tensor_bytes.tolist() == 3 * (graph.tensor_bytes / 3).tolist()
    assert replica_share(graph, 3).tensor_bytes.tolist() == (graph.tensor_bytes / 3).tolist()


def test_a_version_1_file_becomes_version_2_with_nothing_lost_or_invented(tmp_path):
    graph = lp.load_graph(old := FIXTURES / "v1/graph.json")
    assert not graph.op_sizes and not graph.mixes_samples.any()
    assert (graph.sizes_of == NO_SIZES).all() and (graph.tensor_batch_dim == UNKNOWN_BATCH).all()
    graph.save(new := tmp_path / "graph.json")
    assert json.loads(new.read_text()) == json.loads(old.read_text()) | {"version": 2}


def test_a_version_2_file_opens_whole(tmp_path):
    lp.load_graph(old := FIXTURES / "v2/graph-sizes.json").save(new := tmp_path / "graph.json")
    stored = json.loads(old.read_text())
    assert stored.keys() >= {"op_sizes", *COLUMNS}
    assert json.loads(new.read_text()) == stored


def test_sizes_are_no_part_of_the_fingerprint():
    graph = lp.load_graph("vgg16")
    assert replace(graph, op_sizes=(), **dict.fromkeys(COLUMNS, ())).fingerprint == graph.fingerprint


def row(**operand):
    return {"op_type": "relu", "operands": [{"shape": [2, 3], "dtype": "float32", "bits": 32} | operand]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 1}, "unknown key 'op_sizes'"),
        ({"sizes_of": [0, 1]}, r"sizes_of\[1\] is 1. Use -1 to 0"),
        ({"sizes_of": [0]}, "sizes_of has 1 entries"),
        ({"sizes_of": None}, "sizes_of is missing"),
        ({"op_sizes": []}, r"sizes_of\[0\] is 0"),
        ({"tensor_batch_dim": [-3]}, r"tensor_batch_dim\[0\] = -3"),
        ({"tensor_batch_dim": [64]}, r"tensor_batch_dim\[0\] is 64"),
        ({"mixes_samples": [True]}, "mixes_samples has 1 entries"),
        ({"op_sizes": [row(shape=[2, -3])]}, r"op_sizes\[0\].operands\[0\].shape\[1\] = -3"),
        ({"op_sizes": [row(shape=[2**62] * 60)]}, r"operands\[0\]: .* over 1e\+30 entries"),
        ({"op_sizes": [row(shape=[1] * 65)]}, "past the limit of 64 entries"),
        ({"op_sizes": [row(batch_dim=2)]}, r"batch_dim = 2 .* \[2, 3\] lacks"),
        ({"op_sizes": [row(broadcast=[5])]}, r"broadcast = \[5\]"),
        ({"op_sizes": [row(dim_order=[1, 1])]}, r"dim_order = \[1, 1\]"),
        ({"op_sizes": [row(bits=0)]}, "bits = 0"),
        ({"op_sizes": [row(batchdim=0)]}, "Did you mean 'batch_dim'"),
        ({"op_sizes": [row() | {"flops": -1}]}, "flops = -1"),
        ({"op_sizes": [row() | {"attributes": {"stride": [[1]]}}]}, "attribute 'stride'"),
        ({"op_sizes": [row() | {"attributes": {"groups": float("nan")}}]}, "attribute 'groups'"),
    ],
)
def test_bad_sizes_are_refused_by_name_and_place(tmp_path, change, message):
    content = {"format": "laplacer-graph", "version": 2, "op_names": ["a", "b"], "tensor_producer": [0]}
    content |= {"op_sizes": [row()], "sizes_of": [0, -1]}
    (path := tmp_path / "g.json").write_text(json.dumps(content))
    assert lp.load_graph(path).op_sizes[0].bytes_moved == 24
    path.write_text(json.dumps(content | change))
    with pytest.raises(lp.LaplacerError, match=rf"g\.json.*{message}"):
        lp.load_graph(path)
