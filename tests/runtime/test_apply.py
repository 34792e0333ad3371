import copy
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from small_models import BATCH, MODELS, accumulate, assert_trains_alike, build, gpt2, random_plan
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.runtime import execution

CORES = ["cpu:0", "cpu:1", "cpu:2"]


def planned(name, training=True, microbatches=1):
    model, draw = build(name)
    args, kwargs = draw()
    return (
        model,
        args,
        kwargs,
        random_plan(lp.trace(model, args, kwargs, training=training), 3, 1, microbatches),
    )


@pytest.mark.parametrize(
    ("name", "microbatches"), [*product(MODELS, [1, 2]), ("gpt2", BATCH), ("lstm", BATCH), ("untidy", BATCH)]
)
def test_training_matches_the_unplaced_model(name, microbatches):
    assert_trains_alike(name, CORES, microbatches, seed=microbatches)


def test_one_thread_issuing_all_devices_matches_too(monkeypatch):
    monkeypatch.setattr(lp.runtime.devices, "ThreadTransport", lp.runtime.devices.StreamTransport)
    assert_trains_alike("untidy", CORES, microbatches=2)


@pytest.mark.parametrize("name", MODELS)
def test_on_fake_devices_every_op_lands_where_and_when_planned(name, monkeypatch):
    model, args, kwargs, plan = planned(name, microbatches=2)
    seen = []

    class Devices(execution.Watcher):
        def after(self, task, tensors):  # a recurrent layer's reserve space is a stand-in without memory
            seen.append((task.op.name, {t.device.index for t in tensors.values() if not t.is_meta}))

    with FakeTensorMode(allow_non_fake_inputs=True), execution.watched(Devices()):
        placed = lp.apply(model, plan, CORES)
        placed.step(*args, **kwargs)
    expected = [(op, {device}) for op, device in zip(plan.op_names, plan.devices, strict=True)]
    expected = [entry for entry in expected if not entry[0].endswith("resident")]
    assert all(len(devices) == 1 for _, devices in seen)
    seen = [entry for entry in seen if not entry[0].endswith("(a part's share)")]
    if name == "untidy":  # its buffers keep the micro-batches apart, whatever the plan's order
        seen, expected = sorted(seen), sorted(expected)
    assert seen == expected
    assert all(w.device.index == placed.state_devices[key] for key, w in placed.named_parameters())
    assert all(
        weight.grad.device == weight.device for weight in placed.parameters() if weight.grad is not None
    )


def test_a_tensor_is_copied_once_per_destination(monkeypatch):
    model, args, kwargs, plan = planned("gpt2")
    graph = lp.trace(model, args, kwargs, training=True)
    device = plan.resolve(graph)[0][graph.group_of]
    reads = zip(graph.read_tensor, device[graph.edges[0]], device[graph.read_op], strict=True)
    expected = Counter()
    for tensor, source, target in set(reads):
        expected[source, target] += graph.tensor_bytes[tensor] * (source != target)
    placed, sent = lp.apply(model, plan, CORES), []
    send = placed._transport.send
    monkeypatch.setattr(placed._transport, "send", lambda c, t: (sent.append((c, t.nbytes)), send(c, t)))
    placed.step(*args, **kwargs)
    assert sum((Counter({(c.source, c.target): size}) for c, size in sent), Counter()) == +expected


@pytest.mark.parametrize("microbatches", [1, BATCH])
def test_inference_returns_the_models_own_structure(microbatches):
    model, draw = build("lstm")
    x = draw()[0][0]
    expected = model(x)
    placed = lp.apply(model, random_plan(lp.trace(model, x), 3, 0, microbatches), CORES)
    torch.testing.assert_close(placed(x), expected)  # the state's batch is its second dimension
    with pytest.raises(lp.LaplacerError, match="for inference"):
        placed.step(x)


def test_a_training_plan_also_evaluates_and_takes_a_short_last_batch():
    model, (images, labels), _, plan = planned("resnet")
    reference, placed = copy.deepcopy(model), lp.apply(model, plan, CORES)
    short = images[:3], labels[:3]
    torch.testing.assert_close(placed.step(*short), accumulate(reference, short, {}, 1))
    torch.testing.assert_close(placed.eval()(images=images), reference.eval()(images))


def test_names_ties_and_an_earlier_optimizer_survive():
    model, args, kwargs, plan = planned("gpt2")
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
    placed = lp.apply(model, plan, CORES)
    placed.step(*args, **kwargs)
    optimizer.step()
    assert list(placed.state_dict()) == list(before)
    assert placed.lm_head.weight is placed.transformer.wte.weight
    assert not torch.equal(placed.lm_head.weight, before["lm_head.weight"])
    placed.load_state_dict(before)
    assert torch.equal(placed.lm_head.weight, before["lm_head.weight"])


def test_dropout_follows_the_seed_though_devices_run_at_once():
    model, draw = gpt2(dropout=0.3)
    _, kwargs = draw()
    placed = lp.apply(model, random_plan(lp.trace(model, (), kwargs, training=True), 3), CORES)
    losses = []
    for seed in (0, 0, 0, 0, 1):
        torch.manual_seed(seed)
        losses.append(placed.step(**kwargs).item())
    assert len(set(losses[:4])) == 1 and losses[4] != losses[0]


@pytest.mark.parametrize("microbatches", [1, 2])
def test_checkpointed_dropout_has_the_same_mask_in_the_backward_pass(microbatches):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False).sum()

    model, x = Checkpointed(nn.Dropout(), nn.Linear(50, 1, bias=False)), torch.ones(2, 50)
    graph = lp.trace(model, x, training=True)
    placed = lp.apply(model, random_plan(graph, 3, 0, microbatches), CORES)
    loss, weight = placed.step(x), model[1].weight
    torch.testing.assert_close((weight * weight.grad).sum(), loss)  # as the loss is linear in the weight
    assert placed.step(x) != loss


def test_a_prediction_for_one_sample_is_not_taken_for_the_loss():
    class Regression(nn.Linear):
        def forward(self, x):
            prediction = super().forward(x).squeeze()
            return prediction, prediction.square().mean()

    model, x = Regression(3, 1), torch.randn(4, 3)
    graph = lp.trace(model, x, training=True)
    for microbatches, batch in ((4, x), (1, x[:1])):
        placed = lp.apply(model, random_plan(graph, 3, 0, microbatches), CORES)
        torch.testing.assert_close(placed.step(batch), model(batch)[1])


def test_a_transformer_encoder_takes_a_mask_without_the_causal_hint():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    args = torch.randn(2, 5, 4), nn.Transformer.generate_square_subsequent_mask(5)
    placed = lp.apply(model, random_plan(lp.trace(model, args), 3), CORES)
    torch.testing.assert_close(placed(*args), model(*args))


def test_inputs_are_not_overwritten_and_may_have_any_strides():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(6, 2))
    x = torch.randn(5, 3, 2)[1:].transpose(1, 2)
    for given in (x, x.contiguous()):
        kept = given.clone()
        result = lp.apply(model, random_plan(lp.trace(model, given), 1), ["cpu"])(given)
        assert torch.equal(given, kept)
        torch.testing.assert_close(result, model(kept))


def test_bfloat16_matches():
    model, draw = build("gpt2")
    reference, (_, kwargs) = copy.deepcopy(model.bfloat16()), draw()
    placed = lp.apply(model, random_plan(lp.trace(model, (), kwargs, training=True), 3), CORES)
    torch.testing.assert_close(placed.step(**kwargs), accumulate(reference, (), kwargs, 1))
    torch.testing.assert_close(model.lm_head.weight.grad, reference.lm_head.weight.grad)


def test_an_error_on_one_device_stops_the_others_and_names_the_op():
    model, _, kwargs, plan = planned("gpt2")
    placed = lp.apply(model, plan, CORES)
    with pytest.raises(IndexError, match="wte/embedding"):
        placed.step(**kwargs | {"input_ids": kwargs["input_ids"] + 100})
    assert placed.step(**kwargs).isfinite()


def test_a_plan_for_another_model_is_refused():
    model, args, _, plan = planned("resnet")
    with pytest.raises(lp.LaplacerError, match=r"another model \(ResNet\) than this Recurrent"):
        lp.apply(build("lstm")[0], plan, CORES)
    with pytest.raises(lp.LaplacerError, match="shapes or dtypes differ"):
        lp.apply(copy.deepcopy(model).double(), plan, CORES)
    with pytest.raises(lp.LaplacerError, match="not traced from a model"):
        lp.apply(model, replace(plan, graph_info={}), CORES)
    model.head.register_forward_hook(lambda module, inputs, logits: logits.tanh())
    with pytest.raises(lp.LaplacerError, match=r"tanh.* is in only one"):
        lp.apply(model, plan, CORES).step(*args)


def test_inputs_that_the_plan_cannot_take_are_refused():
    model, (images, labels), _, plan = planned("resnet", microbatches=2)
    placed = lp.apply(model, plan, CORES)
    for args, message in [
        ((images.repeat(2, 1, 1, 1), labels.repeat(2)), r"shape \(8, 3, 10, 10\), but the plan takes"),
        ((images.double(), labels), "float64"),
        ((images[:, :2], labels), "cannot trace ResNet"),
        ((images,), r"no loss.*\['labels'\]"),
    ]:
        with pytest.raises(lp.LaplacerError, match=message):
            placed.step(*args)


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (["cpu"], "list of 3"),
        ("cpu", "list of 3"),
        (["gpu0"] * 3, "no torch device"),
        ([99] * 3, "no cuda:99"),
    ],
)
def test_bad_devices_are_refused(devices, message):
    model, _, _, plan = planned("resnet")
    with pytest.raises(lp.LaplacerError, match=message):
        lp.apply(model, plan, devices)


def test_a_model_without_a_loss_is_planned_but_not_trained():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    placed = lp.apply(model, random_plan(lp.trace(model, x, training=True), 1), ["cpu"])
    with pytest.raises(lp.LaplacerError, match="no scalar loss"):
        placed.step(x)
