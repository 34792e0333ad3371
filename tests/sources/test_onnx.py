from itertools import pairwise

import numpy as np
import pytest

import laplacer as lp
from laplacer.sources.onnx_costs import flops

onnx = pytest.importorskip("onnx")
node, FLOAT = onnx.helper.make_node, onnx.TensorProto.FLOAT


def save(path, nodes, shape, weights=(), **options):
    arrays = {
        name: np.zeros(w, np.float32) if isinstance(w, tuple) else np.array(w)
        for name, w in dict(weights).items()
    }
    graph = onnx.helper.make_graph(
        nodes,
        "net",
        [onnx.helper.make_tensor_value_info("x", FLOAT, shape)],
        [onnx.helper.make_tensor_value_info("y", FLOAT, None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), path, **options
    )
    return path


def convnet(path, batch=2, **options):
    nodes = [
        node("Conv", ["x", "kernel"], ["c"], "/stem/conv/Conv", pads=[1] * 4),
        node("Relu", ["c"], ["r"], "relu"),
        node("Flatten", ["r"], ["f"]),
        node("Gemm", ["f", "w", "b"], ["y"], "head", transB=1),
    ]
    return save(
        path, nodes, [batch, 3, 8, 8], {"kernel": (4, 3, 3, 3), "w": (10, 256), "b": (10,)}, **options
    )


def test_ops_work_and_sizes(tmp_path):
    graph = lp.load_graph(convnet(tmp_path / "net.onnx"))
    assert (graph.op_names, graph.modules[1]) == (("x", "/stem/conv/Conv", "relu", "head"), "stem.conv")
    assert graph.flops.tolist() == [0, 2 * 512 * 27, 512, 2 * 2 * 256 * 10]
    assert graph.state_bytes.tolist() == [0, 4 * 108, 0, 4 * 2570]
    assert graph.tensor_bytes.tolist() == [4 * 384, 4 * 512, 4 * 512, 4 * 20]
    assert np.transpose(graph.edges).tolist() == [[0, 1], [1, 2], [2, 3]]
    assert lp.place(graph, lp.load_cluster("2xV100-pcie"), "single").step_time > 0


@pytest.mark.parametrize(("element", "dtype"), [("BFLOAT16", "bfloat16"), ("DOUBLE", "float64")])
def test_a_backward_op_runs_at_the_rate_of_the_weights_dtype(tmp_path, element, dtype):
    element, shape = getattr(onnx.TensorProto, element), [2048, 2048]
    x, y = (onnx.helper.make_tensor_value_info(name, element, shape) for name in "xy")
    weight = onnx.TensorProto(name="w", dims=shape, data_type=element)
    model = onnx.helper.make_graph([node("MatMul", ["x", "w"], ["y"])], "net", [x], [y], [weight])
    onnx.save(onnx.helper.make_model(model), path := tmp_path / "net.onnx")
    graph, cluster = lp.load_graph(path, training=True, dtype=dtype), lp.load_cluster("1xT4")
    seconds = lp.Simulator(graph, cluster).op_seconds[graph.backward, 0].sum()
    assert graph.flops[graph.backward].sum() / seconds <= cluster.devices[0].datasheet.peak_flops[dtype]
    with pytest.raises(lp.LaplacerError, match="cannot honour dtype = float16"):
        lp.load_graph(path, dtype="float16")


def test_external_weights_are_not_read(tmp_path):
    path = convnet(tmp_path / "net.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").unlink()
    assert lp.load_graph(path).state_bytes.sum() == 4 * (108 + 2570)


def test_training_adds_backward_ops_and_optimizer_state(tmp_path):
    graph = lp.load_graph(convnet(tmp_path / "net.onnx"), training=True, optimizer="sgd")
    assert graph.op_names[4:] == ("head.backward", "relu.backward", "/stem/conv/Conv.backward")
    assert graph.group_of.tolist() == [0, 1, 2, 3, 3, 2, 1]
    assert graph.flops[4:].tolist() == [
        2 * graph.flops[3],
        512,
        graph.flops[1],
    ]  # the input needs no gradient
    assert graph.state_bytes.sum() == 2 * graph.gradient_bytes.sum() == 2 * 4 * (108 + 2570)
    assert {(3, 4), (4, 5), (5, 6), (2, 4), (2, 5), (0, 6)} <= set(zip(*graph.edges, strict=True))


def test_an_open_batch_is_asked_for_and_a_fixed_one_is_kept(tmp_path):
    path = convnet(tmp_path / "open.onnx", "N")
    with pytest.raises(lp.LaplacerError, match=r"dimension 0 \(N\) of input 'x' is open. Give batch_size"):
        lp.load_graph(path)
    graph = lp.load_graph(path, batch_size=6)
    assert (graph.batch_size, graph.tensor_bytes[-1]) == (6, 4 * 60)
    with pytest.raises(lp.LaplacerError, match="cannot honour batch_size = 6"):
        lp.load_graph(convnet(tmp_path / "fixed.onnx"), batch_size=6)


def test_shapes_computed_at_run_time_and_tied_weights(tmp_path):
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Shape", ["a"], ["shape"]),
        node("Div", ["shape", "by"], ["halved"]),
        node("Concat", ["halved", "two"], ["target"], axis=0),
        node("Reshape", ["a", "target"], ["b"]),
        node("Softmax", ["b"], ["c"]),
        node("Reshape", ["c", "shape"], ["d"]),
        node("MatMul", ["d", "w"], ["y"]),
    ]
    path = save(
        tmp_path / "net.onnx", nodes, ["batch", "tokens", 8], {"w": (8, 8), "by": [1, 1, 2], "two": [2]}
    )
    graph = lp.load_graph(path, batch_size=2, sequence_length=5)
    assert (graph.op_names, graph.group_of.tolist()) == (("x", "a", "c", "y"), [0, 1, 2, 1])
    assert (graph.state_bytes.sum(), set(graph.tensor_bytes)) == (4 * 64, {4 * 80})


@pytest.mark.parametrize(
    ("kind", "inputs", "output", "attributes", "multiply_adds"),
    [
        ("MatMul", [(7, 2, 3), (3, 5)], (7, 2, 5), {}, 210),
        ("Gemm", [(3, 2), (3, 5)], (2, 5), {"transA": 1}, 30),
        ("Einsum", [(7, 2, 3), (7, 3, 5)], (7, 2, 5), {"equation": b"...ij,...jk->...ik"}, 210),
        ("ConvTranspose", [(1, 2, 4), (2, 3, 2)], (1, 3, 8), {}, 48),
        ("LSTM", [(5, 2, 3), (1, 16, 3), (1, 16, 4)], (5, 1, 2, 4), {}, 10 * 16 * 7),
    ],
)
def test_products(kind, inputs, output, attributes, multiply_adds):
    assert flops(kind, inputs, [output], attributes) == 2 * multiply_adds


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("NonZero", ["x"], ["n"]), node("Cast", ["n"], ["y"], to=FLOAT)], "shape of 'n'"),
        ([node("Add", ["x", "ghost"], ["y"])], "ghost|not a valid"),
        ([], "no nodes"),
    ],
)
def test_a_model_that_cannot_be_costed_is_refused(tmp_path, nodes, message):
    with pytest.raises(lp.LaplacerError, match=rf"net\.onnx: .*({message})"):
        lp.load_graph(save(tmp_path / "net.onnx", nodes, [2, 3]))


def test_a_damaged_or_missing_file_is_refused(tmp_path):
    path = convnet(tmp_path / "net.onnx")
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(lp.LaplacerError, match="cut short"):
        lp.load_graph(path)
    with pytest.raises(lp.LaplacerError, match="cannot be read"):
        lp.load_graph(tmp_path / "absent.onnx")


def test_forward_ops_have_sizes(tmp_path):
    lp.load_graph(convnet(tmp_path / "net.onnx"), training=True).save(tmp_path / "net.json")
    graph = lp.load_graph(tmp_path / "net.json")
    assert graph.sizes_of.tolist() == [-1, 0, 1, 2, -1, -1, -1]
    conv, _, head = graph.op_sizes
    assert [(each.shape, each.is_weight) for each in conv.operands] == [
        ((2, 3, 8, 8), False),
        ((4, 3, 3, 3), True),
    ]
    assert (conv.attribute("pads"), conv.results[0].dtype) == ((1, 1, 1, 1), "float32")
    assert (head.operands[0].shape, head.attribute("transB")) == ((2, 256), 1)
    assert conv.resized(2) is None


def test_repeated_blocks_are_found_without_names(tmp_path):
    nodes, names = [], ["x", "a", "b", "c", "y"]
    for layer, (source, result) in enumerate(pairwise(names)):
        nodes += [node("MatMul", [source, f"w{layer}"], [f"p{layer}"]), node("Relu", [f"p{layer}"], [result])]
    graph = lp.load_graph(save(tmp_path / "net.onnx", nodes, [2, 4], {f"w{n}": (4, 4) for n in range(4)}))
    assert [block.ops.tolist() for block in graph.repeated_blocks] == [[[1, 2], [3, 4], [5, 6], [7, 8]]]
