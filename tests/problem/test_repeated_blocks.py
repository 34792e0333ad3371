from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from instances import random_graph
from torch import nn

import laplacer as lp


def assert_true_copies(graph):
    """By networkx's subgraphs: the correspondence keeps every op's work and every edge's bytes."""
    digraph, seen = graph.to_networkx(), set()
    for block in graph.repeated_blocks:
        assert len(block.ops) == len(block.modules) > 1 and seen.isdisjoint(block.ops.flat)
        seen.update(block.ops.flat)
        copies = []
        for ops in block.ops:
            place = {graph.op_names[op]: index for index, op in enumerate(ops)}
            copy = nx.relabel_nodes(digraph.subgraph(place), place)
            keys = ("op_type", "backward", "flops", "bytes_moved", "state_bytes", "output_bytes")
            copies.append(([dict(copy.nodes(data=key)) for key in keys], nx.to_dict_of_dicts(copy)))
        assert all(copy == copies[0] for copy in copies)
    assert len(seen) == sum(block.ops.size for block in graph.repeated_blocks)


class Layer(nn.Module):
    def __init__(self, hidden=16, adds_input=True):
        super().__init__()
        self.up, self.down, self.adds_input = nn.Linear(8, hidden), nn.Linear(hidden, 8), adds_input

    def forward(self, x):
        y = x.tanh()
        return self.down(self.up(y).relu()) + (x if self.adds_input else y)


def stack(*layers):
    return nn.Sequential(nn.Linear(8, 8), *layers, nn.Linear(8, 1))


def traced(model, training=True):
    graph = lp.trace(model, (torch.zeros(4, 8),), training=training)
    assert_true_copies(graph)
    return graph


def modules(graph):
    return [block.modules for block in graph.repeated_blocks]


@pytest.mark.parametrize(
    ("name", "stem", "copies"),
    [
        ("llama7b", "model.layers", range(32)),
        ("bert", "bert.encoder.layer", range(12)),
        ("gpt2", "transformer.h", range(12)),
        ("resnet50", "network.layer3", range(1, 6)),
    ],
)
def test_the_layers_of_a_model_are_found_with_or_without_sizes_and_modules(name, stem, copies):
    graph = lp.load_graph(name)
    unsized, unnamed = replace(graph, op_sizes=(), sizes_of=()), replace(graph, modules=())
    assert modules(graph)[0] == modules(unsized)[0] == tuple(f"{stem}.{copy}" for copy in copies)
    assert len(unnamed.repeated_blocks[0].ops) >= len(copies) - 1
    for each in (graph, unnamed):
        assert_true_copies(each)
        assert graph.backward[each.repeated_blocks[0].ops].any() == graph.backward.any()


def test_every_layer_of_a_llama_in_training_is_a_copy_with_all_its_products():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=3, tie_word_embeddings=True))
    tokens = torch.zeros(2, 5, dtype=torch.long)
    graph = lp.trace(model, (), {"input_ids": tokens, "labels": tokens}, training=True)
    assert_true_copies(graph)
    assert modules(graph)[0] == tuple(f"model.layers.{layer}" for layer in range(3))
    inside = {op for op, module in enumerate(graph.modules) if module.startswith("model.layers.")}
    assert {
        graph.op_names[op].rpartition("/")[2][:12] for op in inside - set(graph.repeated_blocks[0].ops.flat)
    } <= {"backward.add"}


@pytest.mark.parametrize("odd", [{"hidden": 17}, {"adds_input": False}])
@pytest.mark.parametrize("training", [False, True])
def test_a_block_that_differs_in_one_size_or_one_edge_is_no_copy(odd, training):
    assert modules(traced(stack(Layer(), Layer(**odd), Layer(), Layer()), training)) == [("1", "3", "4")]


def test_shapes_tell_apart_blocks_whose_flops_and_bytes_agree():
    def pooling(kernel):
        return nn.Sequential(nn.Unflatten(1, (1, 2, 4)), nn.AvgPool2d(kernel), nn.Flatten(), nn.Linear(4, 8))

    graph = traced(stack(pooling((1, 2)), pooling((2, 1)), pooling((1, 2))), training=False)
    assert modules(graph) == [("1", "3")]


def test_a_block_that_borrows_a_weight_is_no_copy_of_those_that_hold_theirs():
    model = stack(*(Layer() for _ in range(5)))
    model[4].up.weight = model[2].up.weight
    assert modules(traced(model))[0] == ("1", "2", "3", "5")


def test_the_calls_of_one_layer_are_copies_apart_from_the_one_that_holds_its_weights():
    (block,) = traced(stack(*[Layer()] * 5), training=False).repeated_blocks
    assert block.ops.shape == (4, 5) and block.modules == ("",) * 4


def test_of_two_equal_towers_the_layers_are_the_blocks():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = (stack(Layer(), Layer(), Layer()) for _ in range(2))

        def forward(self, x):
            return self.left(x) * self.right(x)

    assert modules(traced(Towers()))[0] == tuple(f"{side}.{n}" for side in ("left", "right") for n in "123")


def test_a_flat_sequence_is_cut_at_its_period():
    layers = [layer for _ in range(4) for layer in (nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))]
    graph = traced(stack(*layers))
    (block,) = graph.repeated_blocks
    forward = [graph.op_types[op] for op in block.ops[0] if not graph.backward[op]]
    assert (len(block.ops), forward) == (4, ["addmm", "relu", "addmm"])
    assert graph.gradient_bytes[block.ops].sum(axis=1).tolist() == [4 * (2 * 128 + 24)] * 4


def test_measured_times_count_only_for_ops_of_no_type():
    source = nx.path_graph(8, nx.DiGraph)
    nx.set_node_attributes(source, {op: {"seconds": op + 1, "module": f"m.{op // 2}"} for op in source})
    assert modules(lp.Graph.from_networkx(source)) == []
    nx.set_node_attributes(source, "Linear", "op_type")
    assert modules(lp.Graph.from_networkx(source)) == [("m.1", "m.2", "m.3")]


@given(st.integers(0, 10**6))
def test_whatever_is_found_in_a_random_graph_is_a_true_copy(seed):
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    alike = {"op_types": ("op",) * graph.num_ops, "tensor_bytes": (), "state_bytes": (), "weight_bytes": ()}
    names = tuple(f"m.{rng.integers(2)}.{op // 2}" * (seed % 2) for op in range(graph.num_ops))
    assert_true_copies(replace(graph, **alike, modules=names))
