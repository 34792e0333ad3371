import subprocess
import sys

import pytest

import laplacer as lp
from laplacer.problem.op_sizes import UNKNOWN_BATCH
from laplacer.sources import bundled_graphs
from laplacer.sources.bundle import bundled_example
from laplacer.sources.options import Options

# Millions of parameters, and billions of multiply-adds for one image, as the models' papers give them.
# Inception-V3 is without its auxiliary head.
IMAGE_MODELS = {
    "resnet50": (25.6, 4.1),
    "vgg16": (138.4, 15.5),
    "inception_v3": (23.8, 5.7),
    "nasnet": (88.9, 23.8),
    "pnasnet": (86.1, 25.0),
}
# Millions of parameters, layers, width, and millions of parameters that are only looked up.
TRANSFORMERS = {"bert": (110, 12, 768, 0.4), "gpt2": (124, 12, 768, 0.8), "llama7b": (6738, 32, 4096, 131)}


def forward_flops(graph):
    return graph.flops[~graph.backward].sum() / graph.batch_size


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_models_match_published_figures(name):
    graph, (parameters, multiply_adds) = lp.load_graph(name), IMAGE_MODELS[name]
    assert graph.info["parameters"] == pytest.approx(parameters * 1e6, rel=0.005)
    assert forward_flops(graph) == pytest.approx(2e9 * multiply_adds, rel=0.02)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_match_the_published_count_of_two_flops_per_weight_and_token(name):
    graph, (parameters, layers, width, looked_up) = lp.load_graph(name), TRANSFORMERS[name]
    length = graph.info["sequence_length"]
    assert graph.info["parameters"] == pytest.approx(parameters * 1e6, rel=0.005)
    seen = length if name == "bert" else length / 2  # a causal model's token attends to those before it
    per_token = 2e6 * (parameters - looked_up) + 4 * layers * seen * width
    assert forward_flops(graph) == pytest.approx(per_token * length, rel=0.02)


@pytest.mark.parametrize("name", bundled_graphs())
def test_every_bundled_graph_is_complete(name):
    graph = lp.load_graph(name.upper())
    assert graph.name == name and graph.batch_size % 8 == 0 and graph.info["ops_without_formula"] == {}
    if name != "llama7b":
        assert graph.flops.sum() == pytest.approx(3 * forward_flops(graph) * graph.batch_size, rel=0.02)
        assert graph.gradient_bytes.sum() == 4 * graph.info["parameters"]


def test_shipped_variants_need_no_torch():
    script = """
import sys, laplacer as lp
lp.load_graph("llama7b", training=False, dtype="fp16"), lp.load_graph("gpt2", optimizer="sgd")
lp.load_graph("vgg16", batch_size=5, training=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_image_model_scales_to_any_batch_and_optimizer():
    usual, other = lp.load_graph("vgg16"), lp.load_graph("vgg16", batch_size=5, optimizer="sgd")
    assert other.info["inputs"]["images"]["shape"] == [5, 3, 224, 224] and other.batch_size == 5
    assert other.tensor_bytes.max() == 5 * 64 * 224 * 224 * 4
    assert forward_flops(other) == pytest.approx(forward_flops(usual))
    assert other.state_bytes.sum() == usual.state_bytes.sum() / 2


def test_other_options_trace_the_model_again():
    graph = lp.load_graph("nmt", batch_size=2, sequence_length=2, dtype="bf16", training=False)
    assert graph.info["inputs"]["source"]["shape"] == [2, 2] and not graph.backward.any()
    assert graph.state_bytes.sum() == 2 * lp.load_graph("nmt").info["parameters"]


def test_the_shipped_file_is_what_the_tracer_gives():
    shipped = lp.load_graph("bert")
    traced, _ = bundled_example("bert", Options()).trace()
    assert traced.info["model_fingerprint"] == shipped.info["model_fingerprint"]
    assert traced.info["trace_version"] == shipped.info.get("trace_version")
    assert traced.flops.sum() == pytest.approx(shipped.flops.sum(), rel=1e-3)


def test_what_cannot_be_loaded_says_why(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "timm", None)
    lp.load_graph("vgg16").save(saved := tmp_path / "saved.json")
    assert lp.load_graph(saved, batch_size=32, optimizer="sgd").info["optimizer"] == "sgd"
    for source, options, message in [
        ("resnet5", {}, "Did you mean 'resnet50'"),
        ("vgg16", {"dtype": "float16"}, r'pip install ".\[timm\]"'),
        ("vgg16", {"sequence_length": 8}, "cannot honour sequence_length"),
        ("vgg16", {"batch_size": 0}, "batch_size = 0"),
        ("vgg16", {"dtype": "int8"}, "not a floating-point type"),
        ("vgg16", {"optimizer": "sgd", "training": False}, "no use"),
        (saved, {"training": False}, "saved.json: cannot honour training = False"),
        ("model.pt", {}, "not a graph"),
    ]:
        with pytest.raises(lp.LaplacerError, match=message):
            lp.load_graph(source, **options)


@pytest.mark.parametrize("name", bundled_graphs())
def test_every_bundled_graph_has_sizes_that_give_its_work_and_can_be_resized(name):
    graph = lp.load_graph(name, **{"batch_size": 3} if name in IMAGE_MODELS else {})
    rows = [graph.op_sizes[row] for row in graph.sizes_of[graph.sizes_of >= 0]]
    assert sum(row.flops for row in rows) == graph.flops.sum()
    assert sum(row.bytes_moved for row in rows) == graph.bytes_moved.sum()
    assert len(graph.op_sizes) < 300 and all(row.is_resizable for row in graph.op_sizes)
    assert (graph.tensor_batch_dim != UNKNOWN_BATCH).all()
