"""`weights=` gives what the model's own loader gives, or says why it cannot."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import random_plan

import laplacer as lp

transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:laplacer", "error:.*were not loaded")
CORES, TOKENS = ["cpu:0", "cpu:1"], torch.tensor([[1, 2, 3], [4, 5, 6]])
SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


def llama(seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1, "initializer_range": 0.5} | settings)
    return transformers.LlamaForCausalLM(config).eval()


def empty(model):
    with accelerate.init_empty_weights():
        copy = type(model)(model.config).eval()
    copy.tie_weights()
    return copy


def loaded(model, weights, inputs=TOKENS):
    return lp.apply(model, random_plan(lp.trace(model, inputs), 2), CORES, weights=weights)


def edit(folder, change):
    save_file(change(load_file(file := folder / "model.safetensors")), file, {"format": "pt"})


def test_tied_weights_that_differ_are_refused_with_a_remedy_that_works(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    model.save_pretrained(tmp_path)
    edit(tmp_path, lambda stored: stored | {"lm_head.weight": torch.randn(9, 8)})
    reference, model = type(model).from_pretrained(tmp_path), empty(model)
    batch = {"input_ids": TOKENS, "labels": TOKENS}
    tied_plan = random_plan(lp.trace(model, kwargs=batch, training=True), 2)
    with pytest.raises(lp.LaplacerError, match=r"'shared\.weight' and 'lm_head\.weight' differ") as refusal:
        lp.apply(model, tied_plan, CORES, weights=tmp_path)
    exec(re.search("`(.*?)`", str(refusal.value))[1], {"model": model, "torch": torch})
    plan = random_plan(lp.load_graph(f"hf:{tmp_path}", batch_size=2, sequence_length=3), 2)
    for placed in (
        lp.apply(model, plan, CORES, weights=tmp_path),
        lp.apply(type(model).from_pretrained(tmp_path), plan, CORES),
    ):
        torch.testing.assert_close(placed.step(**batch), reference(**batch).loss)


@pytest.mark.parametrize("left_out", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_weight_loads_under_either_name_or_both(left_out):
    reference = llama(tie_word_embeddings=True)
    weights = {key: value.clone() for key, value in reference.state_dict().items() if key != left_out}
    placed = loaded(empty(reference), weights)
    assert placed.lm_head.weight is placed.model.embed_tokens.weight
    torch.testing.assert_close(placed(TOKENS).logits, reference(TOKENS).logits)


def test_tensors_that_are_not_loaded_are_named():
    with pytest.warns(UserWarning, match=r"9 of its 21 tensors were not loaded.*'model\.layers\.1\."):
        loaded(empty(llama()), llama(num_hidden_layers=2).state_dict())


def test_an_index_decides_which_files_are_the_checkpoint(tmp_path):
    reference = llama()
    reference.save_pretrained(tmp_path, max_shard_size="1KB")
    for stale in ("model-00001-of-00001", "backup"):
        save_file(llama(seed=1).state_dict(), tmp_path / f"{stale}.safetensors")
    save_file({"output.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    for weights in (tmp_path, index := tmp_path / "model.safetensors.index.json"):
        torch.testing.assert_close(loaded(empty(reference), weights)(TOKENS).logits, reference(TOKENS).logits)
    (tmp_path / (shard := json.loads(index.read_text())["weight_map"]["lm_head.weight"])).unlink()
    with pytest.raises(lp.LaplacerError, match=f"shard {shard} is missing"):
        loaded(empty(reference), tmp_path)


def test_older_names_and_leftover_buffers_load_as_in_from_pretrained(tmp_path):
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(**SIZES, num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    leftover = {"embeddings.position_ids": torch.zeros(1, 512, dtype=torch.long)}
    edit(tmp_path, lambda stored: {k.replace("Norm.weight", "Norm.gamma"): v + 1 for k, v in stored.items()})
    edit(tmp_path, lambda stored: stored | leftover)
    expected = transformers.BertModel.from_pretrained(tmp_path)(TOKENS)[0]
    torch.testing.assert_close(loaded(empty(model), tmp_path)(TOKENS)[0], expected)


def test_weights_that_a_wrapper_saves_under_other_names_are_loaded():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    torch.manual_seed(0)
    model, reference = (torch.nn.Sequential(checkpoint_wrapper(torch.nn.Linear(3, 3))) for _ in range(2))
    inputs = TOKENS.float()
    torch.testing.assert_close(loaded(model, reference.state_dict(), inputs)(inputs), reference(inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight: weight.to(torch.int8), "is torch.int8"),
        (lambda weight: weight.to(torch.float8_e4m3fn), "not quantized"),
        (lambda weight: weight.to("meta"), "lack 'weight'"),
        (lambda weight: {"inner": weight}, "'weight' is a dict, not a tensor"),
    ],
)
def test_what_is_not_the_weights_values_is_refused(change, message):
    model = torch.nn.Embedding(9, 2)
    with pytest.raises(lp.LaplacerError, match=message):
        loaded(model, {"weight": change(torch.ones(9, 2))})
