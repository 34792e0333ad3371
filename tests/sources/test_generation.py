"""`new_tokens`: the cache and the decoding step, against those of a real `generate`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import laplacer as lp
from laplacer.cli import main
from laplacer.cost.generation import with_generation
from laplacer.lowering.generation import cache_bytes, decoding_graph

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None, "pad_token_id": 0}
WINDOWS = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 6, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 8},  # the prompt is shorter than this window, and longer than the next
    "gemma3_text": WINDOWS,
    "gpt2": {"n_positions": 16, "num_key_value_heads": 4, "bos_token_id": 0},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}
JOB = {"batch_size": 2, "sequence_length": 6, "new_tokens": 7}


def address(folder, model_type="llama", **more):
    config = {"model_type": model_type, **SIZES, **MODELS.get(model_type, {}), **more}
    (folder / "config.json").write_text(json.dumps(config))
    return f"hf:{folder}"


def real_model(folder, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **settings).eval()


def generated_cache(model, tokens):
    """After a prompt of 6, and so many more. The last token that is made never enters the cache."""
    prompt = torch.ones(2, 6, dtype=torch.long)
    output = model.generate(prompt, max_new_tokens=tokens + 1, return_dict_in_generate=True)
    return next(item for item in output.values() if hasattr(item, "layers"))


def tensors_of(layer):
    items = [
        each for item in vars(layer).values() for each in (item.values() if type(item) is dict else [item])
    ]
    return [item for item in items if isinstance(item, torch.Tensor) and item.dim()]


def gpus(count, memory="16 GiB"):
    return lp.Cluster([{"kind": "A100-40GB", "count": count, "memory": memory}], {"bandwidth": "12 GB/s"})


@pytest.mark.parametrize("model_type", MODELS)
def test_each_layer_holds_the_cache_that_generate_leaves(model_type, tmp_path):
    graph = lp.load_graph(address(tmp_path, model_type), **JOB)
    layers, cache = generated_cache(real_model(tmp_path), 7).layers, cache_bytes(graph)
    assert cache[cache > 0].tolist() == [sum(each.nbytes for each in tensors_of(layer)) for layer in layers]
    assert (graph.state_bytes == graph.weight_bytes + cache).all()
    assert (cache[np.array(graph.op_types) == "attention"] > 0).all()
    assert graph.info["batch"]["split"] == "exact"


def test_a_sliding_window_holds_the_whole_prompt_until_the_prefill_ends(tmp_path):
    graph = lp.load_graph(address(tmp_path, "mistral", sliding_window=3), **JOB)
    layers = generated_cache(real_model(tmp_path), 0).layers
    held = sum(each.untyped_storage().nbytes() for layer in layers for each in tensors_of(layer))
    unread = np.setdiff1d(np.arange(graph.num_tensors), graph.read_tensor)
    logits = 2 * 40 * 4
    assert cache_bytes(graph).sum() + graph.tensor_bytes[unread].sum() == held + logits
    assert decoding_graph(graph).tensor_bytes[unread].sum() == logits


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "deepseek_v3"])
def test_prefill_and_decoding_have_the_flops_of_generate(model_type, tmp_path):
    address(tmp_path, model_type)
    model, totals = real_model(tmp_path, attn_implementation="eager"), []
    for tokens in (0, 3, 4):  # the fourth step is the middle one of seven
        with FlopCounterMode(display=False) as counter:
            generated_cache(model, tokens)
        totals.append(counter.get_total_flops())
    graph = lp.trace(model, torch.ones(2, 6, dtype=torch.long), new_tokens=7)
    step, is_product = decoding_graph(graph), np.isin(graph.op_types, ["mm", "bmm"])
    assert graph.flops[is_product].sum() == totals[0]
    assert step.flops[is_product].sum() == pytest.approx(totals[2] - totals[1], rel=0.01)
    assert step.op_names == graph.op_names and (step.group_of == graph.group_of).all()


def test_a_decoding_step_passes_one_token_from_layer_to_layer(tmp_path):
    step = decoding_graph(lp.load_graph(address(tmp_path), **JOB))
    assert step.tensor_bytes[step.tensor_producer == step.index_of("model.layers.0/add.1")] == 2 * 32 * 4
    attention = step.op_sizes[step.sizes_of[step.index_of("model.layers.0.self_attn/attention")]]
    assert [attention.operand(name).shape for name in ("query", "key")] == [(2, 4, 1, 8), (2, 2, 10, 8)]
    assert all(row.is_resizable for row in step.op_sizes)


def test_frozen_layers_keep_their_ops_in_a_decoding_step(tmp_path):
    graph = lp.load_graph(address(tmp_path), lora_rank=2, **JOB)
    assert not graph.info["decoding"]["more_work"]
    assert decoding_graph(graph).flops[np.char.endswith(graph.modules, "lm_head")].sum() == 2 * 2 * 32 * 40


def test_a_plan_for_generation_runs_a_single_call(tmp_path):
    plan = lp.place(lp.load_graph(address(tmp_path), **JOB), gpus(2), "layers")
    model, tokens = real_model(tmp_path), torch.randint(40, (2, 6))
    call = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "logits_to_keep": 1}
    expected = model(**call).logits
    torch.testing.assert_close(lp.apply(model, plan, ["cpu:0", "cpu:1"])(**call).logits, expected)


def test_one_token_reads_only_its_own_experts(tmp_path):
    source = address(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=2)
    for batch, experts in ((1, 2), (64, 8)):
        step = decoding_graph(lp.load_graph(source, **JOB | {"batch_size": batch}))
        assert {row.operands[1].shape[0] for row in step.op_sizes if "grouped_mm" in row.op_type} == {experts}


def test_a_model_of_ones_own_caches_what_its_attention_is_given():
    class Decoder(torch.nn.Linear):
        def forward(self, x):
            query, key, value = super().forward(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    graph = lp.trace(Decoder(5, 24), torch.zeros(5, 5, 5), new_tokens=9)
    assert cache_bytes(graph).sum() == 2 * 5 * (5 + 9) * 8 * 4
    assert decoding_graph(graph).flops.sum() == 2 * 5 * 5 * 24 + 4 * 5 * 10 * 8


@pytest.mark.parametrize("choices", [{}, {"microbatches": 2}, {"replicas": 2}])
def test_the_largest_batch_is_the_last_that_fits(choices, tmp_path):
    source, cluster, parts = address(tmp_path), gpus(2, "300 KiB"), 2 if choices else 1
    plan = lp.place(lp.load_graph(source, **JOB | {"batch_size": 4}), cluster, "layers", **choices)
    largest = plan.generation.largest_batch

    def fits(batch):
        from laplacer.cli.evaluate import rescore

        graph = lp.load_graph(source, **JOB | {"batch_size": batch})
        try:
            return bool(rescore(replace(plan, graph_fingerprint=""), graph, cluster, "stream"))
        except lp.NoFitError:
            return False

    assert largest > 4 and fits(largest) and not fits(largest + parts)


def test_replicas_share_the_cache_out_and_a_long_generation_does_not_fit(tmp_path):
    graph = lp.load_graph(address(tmp_path), **JOB | {"new_tokens": 10_000})
    cache = 2 * 2 * 2 * 10_006 * 16 * 4
    for replicas in (1, 2):
        peak = max(lp.place(graph, gpus(2), "single", replicas=replicas).peak_memory)
        # Each step copies one layer's keys, which are a quarter of this cache.
        assert peak - graph.weight_bytes.sum() == pytest.approx(1.25 * cache / replicas, rel=0.01)
    with pytest.raises(lp.NoFitError):
        lp.place(graph, gpus(1, cache), "single")


def test_decoding_a_large_model_is_bound_by_memory(tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "vocab_size": 1000}
    graph = lp.load_graph(address(tmp_path, **sizes), dtype="bfloat16", **JOB | {"sequence_length": 512})
    plan = lp.place(graph, cluster := gpus(1, "40 GiB"), "single")
    most = 2 * cluster.devices[0].memory_bandwidth / graph.weight_bytes.sum()
    assert 0.6 * most < plan.generation.tokens_per_second < most
    assert plan.generation.first_token_time == plan.step_time > 3 * 2 / plan.generation.tokens_per_second
    assert with_generation(replace(plan, generation=None), graph, cluster).generation == plan.generation


def test_the_command_line_shows_generation_and_its_files_keep_it(tmp_path, capsys):
    keys = [f"graph={address(tmp_path)}", *(f"{key}={value}" for key, value in JOB.items())]
    more = ["cluster=2xV100-pcie", "placer=layers", "granularity=module", f"out={tmp_path / 'o'}"]
    assert main(["place", *keys, *more]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "token" in line or "largest" in line]
    assert "7 new tokens after a prompt of 6, at a batch of 2, with 6.50 KiB of cache" in lines[0]
    assert len(lines) == 3 and lp.load_plan(tmp_path / "o/plan.json").generation.tokens_per_second > 0
    assert main(["evaluate", f"plan={tmp_path / 'o'}"]) == 0
    assert set(lines) <= set(capsys.readouterr().out.splitlines())


def test_a_graph_that_does_not_generate_has_no_cache():
    graph = lp.load_graph("vgg16", new_tokens=0)
    assert not cache_bytes(graph).any() and lp.place(graph, gpus(1), "single").generation is None
    with pytest.raises(lp.LaplacerError, match="Trace with new_tokens"):
        decoding_graph(graph)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"new_tokens": -1}, "new_tokens = -1"),
        ("llama", {"training": True}, "is for inference"),
        ("gpt2", {"new_tokens": 12}, "has 16 positions, and the prompt takes 6"),
        ("bert", {}, "BertForMaskedLM is no decoder-only"),
        ("t5", {}, "is no decoder-only"),
    ],
)
def test_what_cannot_generate_is_refused(model_type, options, message, tmp_path):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.load_graph(address(tmp_path, model_type), **JOB | options)


def test_a_model_without_attention_is_refused():
    with pytest.raises(lp.LaplacerError, match="has no fused causal self-attention"):
        lp.trace(torch.nn.Linear(2, 2), torch.zeros(2, 2), new_tokens=3)
