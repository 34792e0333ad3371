"""`hf:<id>` and `<module>:<factory>`."""

import json
import sys

import pytest
import torch
from language_models import graph_of
from small_models import random_plan

import laplacer as lp

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
CONFIGS = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    "opt": SIZES | {"ffn_dim": 8, "word_embed_proj_dim": 8},
    "mixtral": SIZES | {"num_key_value_heads": 1, "num_local_experts": 2},
    "vit": SIZES | {"image_size": 32, "architectures": ["ViTForImageClassification"]},
}
FACTORIES = """
import torch

def plain():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()), (torch.zeros(2, 4),)

def sized(batch_size=1, sequence_length=1):
    return torch.nn.Linear(4, 4), {"input": torch.zeros(batch_size, sequence_length, 4)}

def lonely():
    return torch.nn.ReLU()

def broken():
    return 1 / 0
"""


def address(folder, model_type, **more):
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, **CONFIGS.get(model_type, {}), **more})
    )
    return f"hf:{folder}"


@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_config_alone_gives_a_training_graph(model_type, tmp_path):
    graph = lp.load_graph(address(tmp_path, model_type), batch_size=2, dtype="bfloat16")
    assert graph.info["inputs"]["labels"]["shape"][0] == 2 and graph.info["ops_without_formula"].keys() <= {
        "sort",
        "topk",
    }
    assert graph.gradient_bytes.sum() == 2 * graph.info["parameters"]


def test_inference_has_no_labels_dropout_or_optimizer(tmp_path):
    graph = lp.load_graph(address(tmp_path, "gpt2"), training=False, sequence_length=5)
    tokens = {"shape": [8, 5], "dtype": "int64"}
    assert graph.info["inputs"] == {"input_ids": tokens, "attention_mask": tokens}
    assert "native_dropout" not in graph.op_types and graph.state_bytes.sum() == 4 * graph.info["parameters"]


def test_a_plan_from_a_config_takes_what_a_tokenizer_gives(tmp_path):
    from transformers import AutoConfig, BertForMaskedLM

    graph = lp.load_graph(address(tmp_path, "bert", **SIZES, vocab_size=9), batch_size=2, sequence_length=4)
    model = BertForMaskedLM(AutoConfig.from_pretrained(tmp_path)).eval()
    tokens = torch.tensor([[1, 2, 3], [4, 5, 0]])
    batch = {
        "input_ids": tokens,
        "labels": tokens,
        "attention_mask": tokens.sign(),
        "token_type_ids": tokens % 2,
    }
    placed = lp.apply(model, random_plan(graph, 2), ["cpu:0", "cpu:1"])
    torch.testing.assert_close(placed.step(**batch), model(**batch).loss)
    torch.testing.assert_close(placed(tokens).logits, model(tokens).logits)


def parameters(source):
    return lp.load_graph(source, batch_size=2, sequence_length=4, training=False).info["parameters"]


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [("t5", "tie_word_embeddings"), ("mt5", "tie_word_embeddings"), ("t5", "scale_decoder_outputs")],
)
def test_an_untied_head_counts_though_the_config_class_ties_it(model_type, setting, tmp_path):
    sizes = CONFIGS["t5"] | {"vocab_size": 11}
    tied, untied = (parameters(address(tmp_path, model_type, **sizes | {setting: v})) for v in (True, False))
    assert untied == tied + 11 * 8


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_a_folders_checkpoint_decides_what_is_tied(head, tmp_path):
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    if head == "equal":
        pytest.importorskip("transformers", "5.17")  # 5.2 unties even equal tensors if both are stored
    source = address(tmp_path, "gpt2", vocab_size=11)
    stored = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).state_dict()
    weight = stored.pop("lm_head.weight")
    if head != "absent":
        stored["lm_head.weight"] = weight + (head == "different")
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    assert parameters(source) == AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters()


def test_layers_that_from_pretrained_keeps_in_float32_get_a_warning_whose_remedies_work(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    T5ForConditionalGeneration(T5Config(**CONFIGS["t5"], vocab_size=11)).save_pretrained(tmp_path)
    model = T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16)
    with pytest.warns(UserWarning, match=r"in float32, such as .*wo\.weight.*model\.to\(torch\.float16\)"):
        graph = lp.load_graph(f"hf:{tmp_path}", sequence_length=4, dtype="float16", training=False)
    tokens = torch.ones(2, 4, dtype=torch.long)
    call = {"input_ids": tokens, "decoder_input_ids": tokens, "use_cache": False}
    assert lp.trace(model, (), call).state_bytes.sum() > graph.state_bytes.sum()
    expected = model.to(torch.float16)(**call).logits
    assert graph.info["parameters"] == model.num_parameters()
    placed = lp.apply(model, random_plan(graph, 2), ["cpu:0", "cpu:1"])
    torch.testing.assert_close(placed(**call).logits, expected, atol=1e-2, rtol=1e-2)


IMAGES = SIZES | {"image_size": 24, "patch_size": 8, "num_channels": 1}


@pytest.mark.parametrize(
    ("model_type", "settings", "shape"),
    [
        (
            "vision-encoder-decoder",
            {
                "architectures": ["VisionEncoderDecoderModel"],
                "encoder": IMAGES | {"model_type": "vit", "image_size": [16, 24]},
                "decoder": CONFIGS["gpt2"] | {"model_type": "gpt2", "add_cross_attention": True},
            },
            [2, 1, 16, 24],
        ),
        ("clip", {"vision_config": IMAGES, "text_config": SIZES}, [2, 1, 24, 24]),
        ("timesformer", IMAGES | {"num_frames": 4}, [2, 4, 1, 24, 24]),
    ],
)
def test_images_have_the_shape_in_the_image_encoders_config(model_type, settings, shape, tmp_path):
    graph = lp.load_graph(address(tmp_path, model_type, **settings), batch_size=2, training=False)
    assert graph.info["inputs"]["pixel_values"]["shape"] == shape


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gpt2", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, r"quantized \(gptq\)"),
        ("gpt2", {"architectures": ["GPT2WithValueHead"]}, "has no GPT2WithValueHead"),
        (
            "llava",
            {
                "architectures": ["LlavaForConditionalGeneration"],
                "vision_config": IMAGES | {"model_type": "clip_vision_model"},
                "text_config": SIZES | {"model_type": "llama"},
            },
            "text alone",
        ),
    ],
)
def test_a_graph_that_is_not_the_whole_model_comes_with_a_warning(model_type, settings, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        parameters(address(tmp_path, model_type, **settings))


def test_remote_code_and_impossible_options_are_refused(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(lp.LaplacerError, match="never run"):
        lp.load_graph(address(tmp_path, "unheard_of", auto_map={"AutoConfig": "own.Config"}))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(lp.LaplacerError, match="past its 16 positions"):
        lp.load_graph(address(tmp_path, "gpt2"), sequence_length=17)
    with pytest.raises(lp.LaplacerError, match="reads no text"):
        lp.load_graph(address(tmp_path, "vit"), sequence_length=17)


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "my_models.py"
    sys.modules.pop("my_models", None)


def test_a_factory_is_found_in_the_current_folder_or_by_its_file(factories):
    graph = lp.load_graph("my_models:plain")
    assert graph.backward.any() and "native_dropout" in graph.op_types
    assert lp.load_graph(f"{factories}:plain").fingerprint == graph.fingerprint


def test_two_factory_files_of_one_name_stay_apart(factories):
    (other := factories.parent / "other" / factories.name).parent.mkdir()
    other.write_text(FACTORIES.replace("zeros(2, 4)", "zeros(3, 4)"))
    assert [lp.load_graph(f"{file}:plain").batch_size for file in (factories, other)] == [2, 3]


def test_options_reach_the_factory_or_are_applied_to_its_result(factories):
    sized = lp.load_graph("my_models:sized", batch_size=3, sequence_length=5)
    assert sized.info["inputs"]["input"]["shape"] == [3, 5, 4]
    plain = lp.load_graph("my_models:plain", batch_size=6, dtype="float16", training=False)
    assert plain.info["inputs"]["input"] == {"shape": [6, 4], "dtype": "float16"}
    assert plain.op_types == ("input", "addmm")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("my_models:plane", {}, "Did you mean 'plain'"),
        ("no_such_models:plain", {}, "No module named 'no_such_models'"),
        ("my_models:lonely", {}, r"Return \(model, args\)"),
        ("my_models:broken", {}, r"my_models.py, line 14 \(`return 1 / 0`\): ZeroDivisionError"),
        ("my_models:plain", {"sequence_length": 2}, "cannot honour sequence_length"),
    ],
)
def test_a_bad_factory_is_refused(factories, source, options, message):
    with pytest.raises(lp.LaplacerError, match=f"{source}: .*{message}"):
        lp.load_graph(source, **options)


def test_a_batch_of_billions_of_tokens_is_refused_before_it_takes_memory():
    with pytest.raises(lp.LaplacerError, match="tokens, and a mask is checked for at most 134,217,728"):
        graph_of(batch=2**20, length=2**14, num_hidden_layers=1)
