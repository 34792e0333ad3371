"""The ways in which exporters store weights, compute shapes and name open dimensions."""

import numpy as np
import pytest

import laplacer as lp

onnx = pytest.importorskip("onnx")
node, tensor, FLOAT = onnx.helper.make_node, onnx.numpy_helper.from_array, onnx.TensorProto.FLOAT
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def described(name, shape=None):
    return onnx.helper.make_tensor_value_info(name, FLOAT, shape)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def load(tmp_path):
    def load(nodes, inputs, stored=(), opset=17, result=None, sparse=(), declared=(), **options):
        graph = onnx.helper.make_graph(
            nodes,
            "net",
            [described(*pair) for pair in inputs.items()],
            [described("y", result)],
            [tensor(np.asarray(values), name) for name, values in dict(stored).items()],
            value_info=declared,
            sparse_initializer=sparse,
        )
        opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("vendor", 1)]
        onnx.save(onnx.helper.make_model(graph, opset_imports=opsets), tmp_path / "net.onnx")
        return lp.load_graph(tmp_path / "net.onnx", **options)

    return load


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("storage", ["constant", "filled", "sparse initializer", "sparse constant", "branch"])
@pytest.mark.parametrize("width", [4, 64])
def test_a_weight_counts_the_same_however_it_is_stored(load, storage, width, training):
    weight = ones(width, width)
    sparse = onnx.helper.make_sparse_tensor(tensor(ones(2), "w"), tensor(np.array([0, 5])), weight.shape)
    branches = {
        side: onnx.helper.make_graph(
            [node("Identity", ["inner"], ["out"])], side, [], [described("out")], [tensor(values, "inner")]
        )
        for side, values in (("then_branch", ones(9, 9)), ("else_branch", weight))
    }
    first = {
        "constant": [node("Constant", [], ["w"], value=tensor(weight))],
        "filled": [node("ConstantOfShape", ["shape"], ["w"])],
        "sparse constant": [node("Constant", [], ["w"], sparse_value=sparse)],
        "branch": [node("If", ["no"], ["w"], **branches)],
    }.get(storage, [])
    layers, inputs = [node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "w"], ["y"])], {"x": [2, width]}
    stored = {"shape": weight.shape, "no": False}
    graph = load(first + layers, inputs, stored, sparse=[] if first else [sparse], training=training)
    expected = load(layers, inputs, {"w": weight}, training=training)
    assert graph.state_bytes.sum() == weight.nbytes * (4 if training else 1)
    for column in ("op_names", "state_bytes", "flops", "group_of", "tensor_bytes"):
        np.testing.assert_equal(getattr(graph, column), getattr(expected, column))


def test_a_shared_number_joins_no_groups_and_a_tensor_sized_by_the_input_is_no_weight(load):
    nodes = [
        node("Constant", [], ["half"], value=tensor(ones(1))),
        node("Shape", ["x"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["zeros"]),
        node("Mul", ["x", "half"], ["a"]),
        node("Sum", ["a", "zeros", "half"], ["y"]),
    ]
    graph = load(nodes, {"x": ["batch", 512]}, batch_size=2)
    assert (graph.op_names, graph.num_groups) == (("x", "zeros", "a", "y"), 4)
    assert (graph.state_bytes.sum(), graph.tensor_bytes.tolist()) == (0, [4096] * 4)


@pytest.mark.parametrize("opset", range(5, 14))
def test_shapes_are_computed_by_the_rules_of_the_files_opset(load, opset):
    def with_lists(kind, source, result, since, **lists):
        if opset < since:
            return node(kind, [source], [result], **{key: [int(name)] for key, name in lists.items()})
        return node(kind, [source, *lists.values()], [result])

    nodes = [
        node("Shape", ["x"], ["shape"]),
        with_lists("Slice", "shape", "front", 10, starts="0", ends="1"),
        with_lists("Squeeze", "front", "batch", 13, axes="0"),
        with_lists("Unsqueeze", "batch", "rows", 13, axes="0"),
        node("Concat", ["rows", "rest"], ["target"], axis=-1),
        node("Reshape", ["x", "target"], ["folded"]),
        node("MatMul", ["folded", "w"], ["y"]),
    ]
    stored = {"0": [0], "1": [1], "rest": [-1, 3], "w": ones(3, 7)}
    graph = load(nodes, {"x": ["N", 12]}, stored, opset, batch_size=5)
    assert (graph.flops.sum(), graph.tensor_bytes[-1]) == (2 * 5 * 4 * 3 * 7, 4 * 5 * 4 * 7)


def test_a_long_chain_of_computed_shapes(load):
    nodes = []
    for n in range(100):
        nodes += [node("Shape", [f"x{n}"], [f"s{n}"]), node("Abs", [f"s{n}"], [f"t{n}"])]
        nodes.append(node("Reshape", [f"x{n}", f"t{n}"], [f"x{n + 1}"]))
    assert load([*nodes, node("Relu", ["x100"], ["y"])], {"x0": ["N", 3]}, batch_size=2).flops.sum() == 6


def test_a_branch_that_the_data_decides_is_refused(load):
    branch = onnx.helper.make_graph([node("Relu", ["x"], ["out"])], "branch", [], [described("out")])
    nodes = [
        node("Cast", ["x"], ["flag"], to=onnx.TensorProto.BOOL),
        node("If", ["flag"], ["y"], "choice", then_branch=branch, else_branch=branch),
    ]
    with pytest.raises(lp.LaplacerError, match="If node 'choice' is decided at run time"):
        load(nodes, {"x": [1]})


CONV = [node("Conv", ["x", "kernel"], ["y"], group=3, strides=[2, 2])]
KERNEL = {"kernel": ones(6, 1, 2, 2)}


@pytest.mark.parametrize("channels", ["num_channels", "C", None])
def test_open_channels_are_those_of_the_first_convolution(load, channels):
    graph = load(CONV, {"x": ["batch", channels, 8, 8]}, KERNEL, batch_size=2)
    assert graph.tensor_bytes.tolist() == [4 * 2 * 3 * 8 * 8, 4 * 2 * 6 * 4 * 4]
    channels_last = [node("Transpose", ["image"], ["x"], perm=[0, 3, 1, 2]), *CONV]
    with pytest.raises(lp.LaplacerError, match="cannot honour sequence_length = 128"):
        load(channels_last, {"image": [2, 8, 8, channels]}, KERNEL, sequence_length=128)


@pytest.mark.parametrize("sides", [("height", "width"), (None, None)])
def test_an_images_sides_are_not_taken_for_a_sequence(load, sides):
    image = {"x": ["batch", "num_channels", *sides]}
    with pytest.raises(lp.LaplacerError, match=r"dimension 2 .* neither the batch nor a sequence"):
        load(CONV, image, KERNEL, batch_size=2)
    with pytest.raises(lp.LaplacerError, match=r"dimension 2 .* neither the batch nor a sequence"):
        load(CONV, image | {"text": ["batch", "tokens"]}, KERNEL, batch_size=2, sequence_length=8)
    with pytest.warns(UserWarning, match="sequence_length = 8 is used for each open side of 'x'"):
        graph = load(CONV, image, KERNEL, result=["batch", 6, *sides], batch_size=2, sequence_length=8)
    assert graph.tensor_bytes.tolist() == [4 * 2 * 3 * 8 * 8, 4 * 2 * 6 * 4 * 4]


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        (["T", "batch", 4], {"T": 7, "batch": 2}),
        (["s0", "s1", "2*s1 + 1"], {"s0": 2, "s1": 7, "2*s1 + 1": 15}),
        (["N", "src_len", "tgt_len"], {"N": 2, "src_len": 7, "tgt_len": 7}),
        (["batch", "num_choices", "sequence"], "num_choices"),
        (["batch", "num_channels", "time"], "num_channels"),
    ],
)
def test_open_dimensions_are_sized_by_what_they_stand_for(load, dims, expected):
    arguments, sizes = ([node("Relu", ["x"], ["y"])], {"x": dims}), {"batch_size": 2, "sequence_length": 7}
    if isinstance(expected, str):
        with pytest.raises(lp.LaplacerError, match=rf"dimension 1 \({expected}\)"):
            load(*arguments, **sizes)
    else:
        assert load(*arguments, **sizes).info["dimensions"] == expected


@pytest.mark.parametrize("total", ["past_sequence_length + 1", "past_sequence_length", "total", None])
def test_a_decoder_with_a_cache(load, total):
    nodes = [
        node("Unsqueeze", ["x", "head_axis"], ["new"]),
        node("Concat", ["past_key_values.0.key", "new"], ["keys"], axis=2),
        node("Einsum", ["new", "keys"], ["scores"], equation="bhqd,bhkd->bhqk"),
        node("Unsqueeze", ["attention_mask", "mask_axes"], ["mask"]),
        node("Add", ["scores", "mask"], ["y"]),
    ]

    def score_bytes(new_tokens):
        inputs = {"x": ["batch", new_tokens, 4], "attention_mask": ["batch", total]}
        inputs["past_key_values.0.key"] = ["batch", 1, "past_sequence_length", 4]
        axes = {"head_axis": [1], "mask_axes": [1, 2]}
        return load(nodes, inputs, axes, batch_size=2, sequence_length=5).tensor_bytes[-1]

    assert score_bytes(1) == 4 * 2 * 1 * 6
    with pytest.warns(UserWarning, match="cache is counted as empty"):
        assert score_bytes("sequence_length") == 4 * 2 * 5 * 5


def test_stated_shapes_count_only_where_none_can_be_inferred(load):
    nodes = [
        node("Relu", ["x"], ["a"]),
        node("Fused", ["a"], ["b"], domain="vendor"),
        node("Relu", ["b"], ["y"]),
    ]
    stale, stated = described("a", [1, 4]), described("b", ["batch", 9])
    graph = load(nodes, {"x": ["batch", 4]}, declared=[stale, stated], batch_size=3)
    assert graph.tensor_bytes.tolist() == [48, 48, 108, 108]
    with pytest.raises(lp.LaplacerError, match="shape of 'b', made by Fused node"):
        load(nodes, {"x": ["batch", 4]}, batch_size=3)


@pytest.mark.parametrize(("kind", "other"), [("Add", ones(1, 4)), ("Reshape", [1, 4])])
def test_sizes_that_the_model_cannot_run_with_are_refused(load, kind, other):
    nodes, inputs = [node(kind, ["x", "other"], ["a"]), node("Relu", ["a"], ["y"])], {"x": [1, "tokens"]}
    with pytest.raises(
        lp.LaplacerError, match=f"{kind} node 'a' cannot take .* does not run with tokens = 5"
    ):
        load(nodes, inputs, {"other": other}, sequence_length=5)


@pytest.mark.parametrize(
    ("name", "dims"),
    [
        ("features", ["features_dynamic_axes_1"]),
        ("depth_map", ["depth_map_dynamic_axes_1"]),
        ("inputs_embeds", ["inputs_embeds_dynamic_axes_1", "inputs_embeds_dynamic_axes_2"]),
        ("hidden_states", ["hidden_states_dim_0", "hidden_states_dim_1"]),
        ("x", ["feature_batch"]),
        ("x", ["rows"]),
        ("x", ["N", "feature_frames"]),
        ("past_values", ["batch", "context_length"]),
        ("past_target", ["batch", "past_length"]),
    ],
)
def test_a_batch_and_a_sequence_are_found_whatever_else_their_names_hold(load, name, dims):
    sizes = dict(zip(("batch_size", "sequence_length"), (5, 7)[: len(dims)], strict=False))
    graph = load([node("Relu", [name], ["y"])], {name: [*dims, 3]}, **sizes)
    assert (graph.batch_size, graph.flops.sum()) == (5, 3 * np.prod([*sizes.values()]))
