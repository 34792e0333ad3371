"""The fused layers against the PyG layers that they replace, on both of their paths."""

import copy
import threading

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Batch, HeteroData
from torch_geometric.nn import GATConv, HeteroConv, RGCNConv

from laplacer.errors import LaplacerError
from laplacer.nn.fused import ops
from laplacer.nn.fused.gat import FusedHeteroGAT
from laplacer.nn.fused.prefetch import prefetch
from laplacer.nn.fused.rgcn import FusedRGCN

pytestmark = pytest.mark.filterwarnings("ignore:There exist node types")

SIZES = {"a": 41, "b": 7, "sender": 3, "none": 0}
EDGES = {
    ("a", "dense", "a"): 150,
    ("a", "sparse", "b"): 5,
    ("b", "empty", "a"): 0,
    ("b", "back", "a"): 30,
    ("b", "empty", "b"): 0,
    ("sender", "only", "b"): 9,
    ("none", "from", "a"): 0,
    ("a", "into", "none"): 0,
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["compiled", "tensor"])
def path(request, monkeypatch):
    if request.param == "tensor":
        monkeypatch.setattr(ops, "is_compiled", lambda x: False)


def make_data(edges=EDGES, widths=None, dtype=torch.float64):
    data = HeteroData()
    for name, size in SIZES.items():
        data[name].x = torch.randn(size, (widths or {}).get(name, 6), dtype=dtype, requires_grad=True)
    for kind, count in edges.items():
        ends = [torch.randint(max(SIZES[name], 1), (count,)) for name in kind[::2]]
        data[kind].edge_index = torch.stack(ends)
        data[kind].edge_attr = torch.randn(count, 3, dtype=dtype, requires_grad=True)
    return data


def make_conv(in_channels=lambda kind: 6, loops=False, aggr="sum", edge_dim=lambda kind: None, **options):
    convs = {
        kind: GATConv(
            in_channels(kind),
            4,
            add_self_loops=loops and kind[0] == kind[2],
            edge_dim=edge_dim(kind),
            **options,
        )
        for kind in EDGES
    }
    return randomised(HeteroConv(convs, aggr=aggr))


def randomised(module):
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def gradients(out, inputs):
    loss = sum(rows.sin().sum() for rows in out.values())
    return torch.autograd.grad(loss, list(inputs), materialize_grads=True, retain_graph=True)


def assert_equal_to_pyg(conv, data):
    layer = FusedHeteroGAT.from_pyg(conv)
    expected = conv(data.x_dict, data.edge_index_dict, edge_attr_dict=data.edge_attr_dict)
    out = layer(data.x_dict, data.edge_index_dict, edge_attr_dict=data.edge_attr_dict)
    assert_close(out, expected)
    inputs = [*data.x_dict.values(), *data.edge_attr_dict.values()]
    assert_close(gradients(out, inputs), gradients(expected, inputs))

    # Equal gradients take both layers to the same weights, so to the same outputs.
    for module, result in ((conv, expected), (layer, out)):
        for parameter, grad in zip(module.parameters(), gradients(result, module.parameters()), strict=True):
            parameter.data -= grad
    assert_close(
        layer(data.x_dict, data.edge_index_dict, data.edge_attr_dict),
        conv(data.x_dict, data.edge_index_dict, edge_attr_dict=data.edge_attr_dict),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"edge_dim": lambda kind: 3},
        {"edge_dim": lambda kind: 3, "loops": True},
        {"edge_dim": lambda kind: 3 if kind[0] == "a" else None, "bias": False},
        {"concat": False, "aggr": "mean", "negative_slope": 0.05, "loops": True},
        {"in_channels": lambda kind: 6 if kind[0] == "b" else (6, 6)},
    ],
    ids=["plain", "edge features", "self-loops", "some edge features", "means", "some bipartite"],
)
def test_gat_equals_hetero_conv_in_outputs_and_gradients(path, options):
    assert_equal_to_pyg(make_conv(heads=2, **options), make_data())


def test_gat_takes_types_of_unequal_width(path):
    widths = {"a": 6, "b": 2, "sender": 5, "none": 1}
    conv = make_conv(lambda kind: (widths[kind[0]], widths[kind[2]]), heads=2)
    assert_equal_to_pyg(conv, make_data(widths=widths))


@pytest.mark.parametrize(
    "edges", [{("a", "sparse", "b"): 5}, dict.fromkeys(EDGES, 0)], ids=["absent", "empty"]
)
def test_an_empty_relation_adds_its_bias_and_an_absent_one_does_not(path, edges):
    assert_equal_to_pyg(make_conv(heads=2, aggr="mean"), make_data(edges))


@pytest.mark.parametrize(
    ("width", "heads", "channels"), [(64, 4, 8), (19, 3, 11), (65, 2, 35), (1, 1, 1), (520, 1, 3)]
)
def test_gat_equals_hetero_conv_at_whole_and_partial_vectors(width, heads, channels):
    convs = {kind: GATConv(width, channels, heads, add_self_loops=False, edge_dim=3) for kind in EDGES}
    data = make_data(widths=dict.fromkeys(SIZES, width))
    assert_equal_to_pyg(HeteroConv(convs).double(), data)


def test_large_scores_do_not_overflow(path):
    data, conv = make_data(), make_conv(heads=2)
    x = {name: 1e4 * rows for name, rows in data.x_dict.items()}
    assert_close(FusedHeteroGAT.from_pyg(conv)(x, data.edge_index_dict), conv(x, data.edge_index_dict))


@pytest.mark.parametrize(
    "options", [{}, {"aggr": "add", "root_weight": False, "bias": False}, {"num_bases": 3}, {"num_blocks": 2}]
)
def test_rgcn_equals_rgcn_conv_in_outputs_and_gradients(path, options):
    data = make_data()
    conv = randomised(RGCNConv(6, 4, len(EDGES), **options))
    layer = FusedRGCN.from_pyg(conv, data.metadata())
    flat = data.to_homogeneous()
    expected = {"all": conv(flat.x, flat.edge_index, flat.edge_type)}
    out = layer(data.x_dict, data.edge_index_dict)
    assert_close(torch.cat(list(out.values())), expected["all"])
    x = list(data.x_dict.values())
    assert_close(gradients(out, [*x, *layer.parameters()]), gradients(expected, [*x, *conv.parameters()]))


def test_one_index_serves_the_contiguous_matrix_across_layers_and_repeats_exactly():
    data = make_data(dtype=torch.float32)
    gat, rgcn = FusedHeteroGAT(data.metadata(), 6, 4, 2, edge_dim=3), FusedRGCN(data.metadata(), 8, 5)
    index = gat.prepare(data)

    def run():
        hidden = gat(gat.pack(data.x_dict), index, gat.pack_edges(data.edge_attr_dict, index))
        return index.split(rgcn(hidden, index))

    hidden = gat(data.x_dict, data.edge_index_dict, data.edge_attr_dict) | {"sender": torch.zeros(3, 8)}
    assert_close(run(), rgcn(hidden, data.edge_index_dict))
    assert_close(gradients(run(), gat.parameters()), gradients(run(), gat.parameters()), rtol=0, atol=0)


def test_a_mini_batch_gives_each_graph_its_own_output():
    graphs = [make_data(), make_data()]
    layer = FusedHeteroGAT(graphs[0].metadata(), 6, 4, 2).double()
    batch = Batch.from_data_list(graphs)
    apart = [layer(graph.x_dict, layer.prepare(graph))["a"] for graph in graphs]
    assert_close(layer(batch.x_dict, layer.prepare(batch))["a"], torch.cat(apart))


def test_dropout_acts_only_in_training():
    data, conv = make_data(), make_conv(heads=2, dropout=0.5).eval()
    layer, expected = FusedHeteroGAT.from_pyg(conv), conv(data.x_dict, data.edge_index_dict)
    assert_close(layer(data.x_dict, data.edge_index_dict), expected)
    assert not torch.allclose(layer.train()(data.x_dict, data.edge_index_dict)["a"], expected["a"])


@pytest.mark.parametrize("kind", [FusedHeteroGAT, FusedRGCN])
def test_aten_calls_do_not_grow_with_the_relations(path, kind):
    def calls(relations):
        data = make_data({("a", str(r), "ab"[r % 2]): 20 for r in range(relations)})
        layer = kind(data.metadata(), 6, 8).double()
        with torch.profiler.profile() as profile:
            gradients(layer(data.x_dict, data.edge_index_dict), layer.parameters())
        events = [event for event in profile.events() if event.name.startswith("aten::")]
        return sum(not (event.cpu_parent and event.cpu_parent.name.startswith("aten::")) for event in events)

    assert 0 < calls(4) == calls(64)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [FusedHeteroGAT, FusedRGCN])
def test_cuda_equals_the_cpu(kind):
    data = make_data()
    layer = kind(data.metadata(), 6, 4).double()
    x, index = layer.pack(data.x_dict), layer.prepare(data)
    assert_close(copy.deepcopy(layer).cuda()(x.cuda(), index).cpu(), layer(x, index))


def test_inputs_that_do_not_match_are_refused():
    data = make_data()
    layer = FusedHeteroGAT(data.metadata(), 6, 4, edge_dim=3).double()
    x, index = layer.pack(data.x_dict), layer.prepare(data)
    looped = FusedHeteroGAT(data.metadata(), 6, 4, add_self_loops=True)
    edge = torch.tensor([[0], [7]])
    refusals = {
        "names node 7, but type 'b' has 7 nodes": lambda: layer.prepare(SIZES, {("a", "sparse", "b"): edge}),
        "Did you mean.*'sparse'": lambda: layer.prepare(SIZES, {("a", "sprase", "b"): edge}),
        "Give integers": lambda: layer.prepare(SIZES, {("a", "sparse", "b"): edge.float()}),
        r"x has shape \(50, 6\)": lambda: layer(x[1:], index),
        "edge_attr has shape": lambda: layer(x, index, torch.zeros(2, 3)),
        "Give 6 columns": lambda: layer(data.x_dict | {"b": torch.zeros(7, 5)}, index),
        "Prepare it again": lambda: layer(data.x_dict | {"b": torch.zeros(8, 6)}, index),
        "self-loops": lambda: looped(x, index),
        "edge_attr_dict has the relation": lambda: layer(x, index, {("a", "sprase", "b"): edge}),
        "edges is a Tensor": lambda: layer(data.x_dict, edge),
        "metadata is a HeteroData": lambda: FusedHeteroGAT(data, 6, 4),
        "Give a HeteroConv": lambda: FusedHeteroGAT.from_pyg(GATConv(6, 4)),
        "Give an RGCNConv": lambda: FusedRGCN.from_pyg(make_conv(), data.metadata()),
        "data is a dict": lambda: layer.prepare(data.x_dict),
        "lists 'a' 2 times": lambda: FusedRGCN((["a", "a"], [("a", "to", "a")]), 6, 4),
        "dropout is 50": lambda: FusedHeteroGAT(data.metadata(), 6, 4, dropout=50),
        "not in metadata": lambda: FusedHeteroGAT(data.metadata(), 6, 4, edge_dim={("a", "dens", "a"): 3}),
        "aggr='max'": lambda: FusedHeteroGAT.from_pyg(make_conv(aggr="max")),
        "residual=True": lambda: FusedHeteroGAT.from_pyg(make_conv(residual=True)),
    }
    for message, call in refusals.items():
        with pytest.raises(LaplacerError, match=message):
            call()


def test_prefetch_prepares_the_next_batch_while_this_one_is_in_use():
    started = [threading.Event() for _ in range(3)]

    def prepare(batch):
        started[batch].set()
        return -batch

    batches = prefetch(range(3), prepare)
    assert next(batches) == (0, 0)
    assert started[1].wait(30)
    assert not started[2].is_set()
    assert list(batches) == [(1, -1), (2, -2)]


def test_prefetch_raises_an_error_at_its_batch():
    batches = prefetch([1, 0], lambda batch: 1 / batch)
    assert next(batches) == (1, 1.0)
    with pytest.raises(ZeroDivisionError):
        next(batches)
