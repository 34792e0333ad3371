"""Plans that version 1 of the trace made are still evaluated, and still apply to their models."""

import copy
from pathlib import Path

import pytest
import torch
import traced_before
from instances import uniform_cluster
from transformers import LlamaForCausalLM

import laplacer as lp
from laplacer.cli import main

FOLDER = Path(__file__).parent / "fixtures" / "traces-v1"
LLAMA = f"hf:{FOLDER / 'llama'}"


def weight_devices(plan):
    device_of = dict(zip(plan.op_names, plan.devices.tolist(), strict=True))
    return {name: device_of[op] for name, op in plan.graph_info["state"].items()}


@pytest.mark.parametrize("name", ["attends", "attends-modules", "attends-replicas", "autocasts", "llama"])
def test_it_is_evaluated_on_a_new_trace_with_its_weights_in_place(name, tmp_path, capsys):
    source = LLAMA if name == "llama" else f"traced_before:{name.partition('-')[0]}"
    keys = [f"plan={FOLDER / name}.json", f"graph={source}", "cluster=4xV100-pcie", f"out={tmp_path}"]
    keys += ["sequence_length=6"] * (name == "llama")
    assert main(["evaluate", *keys]) == 0
    assert "now traces to other ops" in capsys.readouterr().out
    old, new = lp.load_plan(f"{FOLDER / name}.json"), lp.load_plan(tmp_path / "plan.json")
    moved = {name for name, device in weight_devices(new).items() if device != weight_devices(old)[name]}
    assert moved == ({"layers.0.bias"} if name == "autocasts" else set())  # it now stays with its weight
    assert new.graph_fingerprint != old.graph_fingerprint
    assert (new.microbatches, new.replica_devices) == (old.microbatches, old.replica_devices)
    assert not old.modules or new.to_device_map() == old.to_device_map()


def test_it_resolves_on_a_new_trace_of_the_same_call_only():
    plan, (model, args) = lp.load_plan(FOLDER / "attends.json"), traced_before.attends()
    graph = lp.trace(model, args, training=True)
    assert "attention" in graph.op_types and "attention" not in plan.op_names
    assert lp.Simulator(graph, uniform_cluster(2), 2).plan(*plan.resolve(graph)).step_time > 0
    for other in (
        lp.trace(model, [each[:2] for each in args], training=True),
        lp.trace(model, args, training=True, autocast="bfloat16"),
    ):
        with pytest.raises(lp.LaplacerError, match="another graph"):
            plan.resolve(other)


def assert_steps_alike(name, model, *args, **kwargs):
    plan, reference = lp.load_plan(FOLDER / f"{name}.json"), copy.deepcopy(model)
    output = reference(*args, **kwargs)
    (expected := getattr(output, "loss", output)).backward()
    placed = lp.apply(model, plan, ["cpu:0", "cpu:1"])
    torch.testing.assert_close(placed.step(*args, **kwargs), expected)
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, reference)))
    assert placed.state_devices == weight_devices(plan)
    return placed


def test_it_applies_to_attention_with_a_mask_and_dropout():
    model, args = traced_before.attends()
    model.dropout = 0.0
    placed = assert_steps_alike("attends", model, *args)
    model.dropout = 0.25
    assert 0 < placed.step(*args) != placed.step(*args)


def test_it_keeps_the_cpus_autocast_that_its_sizes_were_planned_for():
    model, args = traced_before.autocasts()
    assert_steps_alike("autocasts", model, *args)


@pytest.mark.parametrize("padding", [0, 2])
def test_it_applies_to_a_hugging_face_model(padding):
    torch.manual_seed(0)
    model, tokens = LlamaForCausalLM(traced_before.llama_config()), torch.randint(12, (4, 6))
    mask = (torch.arange(6) >= padding).long().repeat(4, 1)
    assert_steps_alike("llama", model, input_ids=tokens, labels=tokens, attention_mask=mask)
