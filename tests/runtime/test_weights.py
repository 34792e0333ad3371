import pytest
import torch
from safetensors.torch import save_file
from small_models import accumulate, build, random_plan

import laplacer as lp

CORES = ["cpu:0", "cpu:1"]


def planned_on_meta(name):
    with torch.device("meta"):
        model, draw = build(name)
        return model, random_plan(lp.trace(model, *draw(), training=True), 2)


@pytest.mark.parametrize("name", ["gpt2", "resnet", "lstm"])
def test_a_model_planned_on_the_meta_device_loads_its_weights(name, tmp_path):
    (model, plan), (reference, draw) = planned_on_meta(name), build(name)
    weights = reference.state_dict()
    if name == "gpt2":  # in shards, with the tied weight once and without the `transformer.` prefix
        reference.transformer.save_pretrained(weights := tmp_path, max_shard_size="2KB")
    elif name == "resnet":
        save_file(weights, weights := tmp_path / "weights.safetensors")
    placed, (args, kwargs) = lp.apply(model, plan, CORES, weights=weights), draw()
    torch.testing.assert_close(placed.step(*args, **kwargs), accumulate(reference, args, kwargs, 1))
    gradients = [
        {key: weight.grad for key, weight in each.named_parameters()} for each in (placed, reference)
    ]
    torch.testing.assert_close(*gradients)


def test_a_hugging_face_body_loads_from_the_whole_models_checkpoint():
    (whole, draw), body = build("gpt2"), planned_on_meta("gpt2")[0].transformer
    tokens = draw()[1]["input_ids"]
    with pytest.warns(UserWarning, match=r"no such weight: 'lm_head\.weight'"):
        placed = lp.apply(body, random_plan(lp.trace(body, tokens), 2), CORES, weights=whole.state_dict())
    torch.testing.assert_close(placed(tokens)[0], whole.transformer(tokens)[0])


def test_missing_or_wrong_weights_are_refused_before_any_is_moved(tmp_path):
    (model, plan), good = planned_on_meta("resnet"), build("resnet")[0].state_dict()
    torch.save(good, tmp_path / "pickled.pt")
    for weights, message in [
        (None, "on the meta device"),
        ({key: tensor for key, tensor in good.items() if key != "head.bias"}, "lack 'head.bias'"),
        (good | {"head.bias": torch.zeros(9)}, r"shape \(9,\)"),
        (tmp_path / "pickled.pt", "never loaded"),
        (tmp_path / "absent.safetensors", "not a readable"),
        (tmp_path, "holds no safetensors"),
    ]:
        with pytest.raises(lp.LaplacerError, match=message):
            lp.apply(model, plan, CORES, weights=weights)
    assert all(weight.is_meta for weight in model.parameters())
