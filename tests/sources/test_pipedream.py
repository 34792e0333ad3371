import pytest

import laplacer as lp


def layer(name, kind, output, weights=0, forward=2.0):
    times = f"forward_compute_time={forward}, backward_compute_time=4.0"
    return f"{name} -- {kind} -- {times}, activation_size={output}, parameter_size={weights}\n"


PROFILE = (
    layer("node10", "Linear(in_features=1, out_features=1)", 5, 100)
    + layer("node1", "Input", 10)
    + layer("node2", "LSTM(4, 4)", "[20.0; 1.0]", 8)
    + "\tnode1 -- node2\n\tnode2 -- node10"
)


@pytest.fixture
def load(tmp_path):
    def loaded(text=PROFILE, **options):
        (tmp_path / "graph.txt").write_bytes(text.encode())
        return lp.load_graph(tmp_path / "graph.txt", **options)

    return loaded


def tensors(graph):
    return [
        (graph.op_names[producer], size, [graph.op_names[op] for op in graph.read_op[graph.read_tensor == t]])
        for t, (producer, size) in enumerate(zip(graph.tensor_producer, graph.tensor_bytes, strict=True))
    ]


def test_layers_become_forward_and_backward_ops(load):
    graph = load()
    assert graph.op_names == ("node1", "node2", "node10", "node10.backward", "node2.backward")
    assert graph.seconds.tolist() == [0, 0.002, 0.002, 0.004, 0.004]
    assert graph.group_of.tolist() == [0, 1, 2, 2, 1]
    assert graph.state_bytes.tolist() == [0, 32, 400, 0, 0]
    assert graph.gradient_bytes.tolist() == [0, 0, 0, 100, 8]
    assert tensors(graph) == [
        ("node1", 10, ["node2", "node2.backward"]),
        ("node2", 21, ["node10", "node10.backward", "node2.backward"]),
        ("node10", 5, ["node10.backward"]),
        ("node10.backward", 21, ["node2.backward"]),
    ]


def test_options_are_honoured_or_refused(load):
    assert load(optimizer="SGD").state_bytes.sum() == 2 * 108
    inference = load(training=False)
    assert inference.op_names == ("node1", "node2", "node10") and inference.state_bytes.sum() == 108
    with pytest.raises(lp.LaplacerError, match="cannot honour batch_size = 4, dtype = float16"):
        load(batch_size=4, dtype="fp16")


def test_a_file_as_people_save_it_reads_like_a_clean_one(load):
    untidy = "\ufeff\r\n" + PROFILE.replace("\t", "    ").replace("\n", " \r\n\r\n")
    assert load(untidy).fingerprint == load().fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROFILE + "\nnode10 -- node2", "cycle: node"),
        (PROFILE + "\nnode2 -- node11", "line 6: the edge names the unknown layer 'node11'"),
        (PROFILE + "\n" + layer("node2", "ReLU", 1), "line 6: layer 'node2' is given twice"),
        (layer("node1", "ReLU", -1), "line 1: activation_size = '-1'"),
        (layer("node1", "ReLU", 1, forward="nan"), "line 1: forward_compute_time = 'nan'"),
        (layer("node1", "ReLU", 1, forward="2,5"), "'5' follows a comma"),
        (PROFILE[:90], "line 1: backward_compute_time is missing"),
        (PROFILE.partition("\t")[0], "no edges"),
        ("hello", "neither a layer"),
        ("", "the file is empty"),
    ],
)
def test_a_bad_profile_is_refused_with_its_place(load, text, message):
    with pytest.raises(lp.LaplacerError, match=f"graph.txt: .*{message}"):
        load(text)


def test_a_profile_that_lost_its_last_edge_gets_a_warning(load):
    with pytest.warns(UserWarning, match="no edge leads to node10"):
        load(PROFILE.rpartition("\n")[0])


def test_only_an_input_is_free(load):
    assert load(PROFILE.replace("LSTM", "InputEmbedding")).seconds[1] == 0.002


def test_a_published_profile(shared_data):
    graph = lp.load_graph(
        shared_data / "pipedream/profiler/image_classification/profiles/inception_v3/graph.txt"
    )
    assert (graph.name, graph.num_groups) == ("inception_v3", 326)
    assert graph.seconds.sum() == pytest.approx(0.689, abs=1e-4)
