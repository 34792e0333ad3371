"""LoRA adapters and mixtures of experts, from a config alone."""

import json

import numpy as np
import pytest
import torch
from small_models import random_plan
from torch.utils.flop_counter import FlopCounterMode

import laplacer as lp
from laplacer.cli import main

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "head_dim": 4},
}
SHAPE = {"batch_size": 4, "sequence_length": 5}


def address(folder, model_type="llama", **more):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **SIZES, **more}))
    return f"hf:{folder}"


def real_model(folder, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **settings).train()


def real_batch():
    tokens = torch.randint(40, (4, 5))
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}


def assert_trains_alike(model, plan):
    batch, trained = real_batch(), [weight for weight in model.parameters() if weight.requires_grad]
    loss = model(**batch).loss
    expected = torch.autograd.grad(loss, trained)
    torch.testing.assert_close(lp.apply(model, plan, ["cpu:0", "cpu:1"]).step(**batch), loss)
    torch.testing.assert_close([weight.grad for weight in trained], list(expected))


@pytest.mark.parametrize("task", [None, "CAUSAL_LM"])
def test_a_lora_plan_trains_the_users_own_peft_model(task, tmp_path):
    import peft

    graph = lp.load_graph(address(tmp_path), lora_rank=3, lora_targets="q_proj, up_proj", **SHAPE)
    assert graph.gradient_bytes.sum() == 4 * 2 * 3 * ((16 + 16) + (16 + 24))
    assert graph.state_bytes.sum() == graph.weight_bytes.sum() + 3 * graph.gradient_bytes.sum()
    settings = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(real_model(tmp_path), peft.LoraConfig(**settings, task_type=task))
    assert lp.trace(model, kwargs=real_batch(), training=True).fingerprint == graph.fingerprint
    assert_trains_alike(model, random_plan(graph, 2, microbatches=2))


def test_adapters_stay_in_float32_on_every_linear_layer(tmp_path):
    graph = lp.load_graph(
        address(tmp_path), dtype="bfloat16", lora_rank=1, lora_targets="all-linear", **SHAPE
    )
    assert graph.gradient_bytes.sum() == 4 * 2 * (2 * (16 + 16) + 2 * (16 + 8) + 3 * (16 + 24))
    assert graph.info["dtype"] == "bfloat16" and graph.info["heads"] == [4, 2]
    assert graph.info["tp_plan"]["base_model.model.model.layers.*.mlp.down_proj"] == "rowwise"


def test_a_trace_has_the_models_heads_and_tensor_parallel_plan(tmp_path):
    address(tmp_path)
    model = real_model(tmp_path)
    info = lp.trace(model, real_batch()["input_ids"]).info
    assert info["heads"] == [4, 2] and info["tp_plan"] == model.tp_plan
    assert info["tp_plan"]["model.layers.*.self_attn.q_proj"] == "colwise"
    assert not {"heads", "tp_plan"} & lp.trace(torch.nn.Linear(2, 2), torch.zeros(2, 2)).info.keys()


def test_the_command_line_takes_lora_and_evaluate_finds_it_again(tmp_path, capsys):
    keys = [f"graph={address(tmp_path)}", "cluster=2xV100-pcie"]
    lora = ["lora_rank=2", "lora_targets=v_proj,o_proj", "batch_size=2", "sequence_length=4"]
    assert main(["place", *keys, *lora, "placer=single", f"out={tmp_path / 'o'}"]) == 0
    plan = lp.load_plan(tmp_path / "o/plan.json")
    assert plan.graph_info["lora_targets"] == ["o_proj", "v_proj"]
    plan.save(tmp_path / "alone.json")
    assert main(["evaluate", f"plan={tmp_path / 'alone.json'}", *keys]) == 0
    assert "+0.0% now" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            None,
            {"lora_rank": 2, "lora_targets": ["q_proj", "v_prj"]},
            "no layer 'v_prj'. Did you mean 'v_proj'",
        ),
        (None, {"lora_rank": 2, "lora_targets": "mlp"}, "peft could not add adapters"),
        (None, {"lora_targets": "q_proj"}, "Add lora_rank"),
        (None, {"lora_rank": 2, "lora_targets": []}, r"lora_targets = \[\]"),
        (None, {"lora_rank": 0}, "lora_rank = 0"),
        ("nmt", {"lora_rank": 2}, "only to a Hugging Face model"),
    ],
)
def test_bad_lora_options_are_refused(source, options, message, tmp_path):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.load_graph(source or address(tmp_path), **options)


@pytest.mark.parametrize(("model_type", "dtype"), [("mixtral", "float32"), ("qwen3_moe", "bfloat16")])
def test_all_experts_are_held_and_the_top_ones_compute(model_type, dtype, tmp_path):
    graph = lp.load_graph(address(tmp_path, model_type, **EXPERTS[model_type]), dtype=dtype, **SHAPE)
    model = real_model(tmp_path, experts_implementation="eager")  # it loops over the experts, with plain `mm`
    with FlopCounterMode(display=False) as counter:
        model(**real_batch()).loss.backward()
    is_product = np.array([kind == "mm" or "grouped_mm" in kind for kind in graph.op_types])
    assert graph.flops[is_product].sum() == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert graph.gradient_bytes.sum() == model.num_parameters() * getattr(torch, dtype).itemsize
    assert graph.info["batch"]["split"] == "exact" and all(row.is_resizable for row in graph.op_sizes)
    # Half of the batch has the sizes of a trace of that half, with the experts' weights whole.
    half = lp.load_graph(f"hf:{tmp_path}", dtype=dtype, batch_size=2, sequence_length=5)
    assert (graph.split_batch(2).tensor_bytes[: half.num_tensors] == half.tensor_bytes).all()


def test_experts_in_micro_batches_give_the_whole_batchs_gradients(tmp_path):
    graph = lp.load_graph(address(tmp_path, "mixtral", **EXPERTS["mixtral"]), **SHAPE)
    assert_trains_alike(real_model(tmp_path), random_plan(graph, 2, microbatches=4))


def test_frozen_experts_get_no_gradient_product(tmp_path):
    graph = lp.load_graph(address(tmp_path, "mixtral", **EXPERTS["mixtral"]), lora_rank=2, **SHAPE)
    flops = graph.flops * np.array(["grouped_mm" in kind for kind in graph.op_types])
    assert flops[graph.backward].sum() == flops[~graph.backward].sum() == 2 * 2 * (4 * 5 * 2) * 3 * 16 * 24


def test_a_balancing_loss_depends_on_the_whole_batch(tmp_path):
    source = address(tmp_path, "mixtral", **EXPERTS["mixtral"], output_router_logits=True)
    assert lp.load_graph(source, **SHAPE).info["batch"]["split"] != "exact"
