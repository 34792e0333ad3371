"""Placed models on a GPU, against plain PyTorch on that GPU. One GPU can stand for every device."""

import copy

import pytest
import torch
from small_models import ATTENTION_CASES, MODELS, Attention, assert_trains_alike, build, random_plan
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import laplacer as lp
from laplacer.runtime import execution, streams

pytestmark = pytest.mark.gpu


def gpus(count):
    return [f"cuda:{index % torch.cuda.device_count()}" for index in range(count)]


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("microbatches", [1, 2])
def test_training_on_gpus_and_the_cpu_matches_the_unplaced_model(name, microbatches):
    assert_trains_alike(name, gpus(3), microbatches)
    assert_trains_alike(name, [*gpus(2), "cpu"], microbatches)


@pytest.mark.parametrize("name", MODELS)
def test_copies_on_side_streams_wait_for_their_tensors(name, monkeypatch):
    """Each op is held up on the GPU, so that a copy that did not wait would read too early."""

    class Late(execution.Watcher):
        def before(self, task):
            with torch.cuda.device(gpus(3)[task.device]):
                torch.cuda._sleep(200_000)

    monkeypatch.setattr(streams, "_is_between_gpus", lambda *_: True)
    with execution.watched(Late()):
        assert assert_trains_alike(name, gpus(3), 2)._transport._side_streams


def test_dropout_follows_the_seed_and_a_checkpoint_sees_its_mask_again():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False).sum()

    model, x = Checkpointed(nn.Dropout(), nn.Linear(500, 1, bias=False)), torch.ones(2, 500)
    placed = lp.apply(model, random_plan(lp.trace(model, x, training=True), 3, 0, 2), gpus(3))
    losses = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        placed.zero_grad()
        losses.append(placed.step(x))
        torch.testing.assert_close(
            (model[1].weight * model[1].weight.grad).sum(), losses[-1], check_device=False
        )
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize("autocast", [None, "float16"])
def test_both_passes_of_fused_attention_drop_the_same_scores(case, autocast):
    torch.manual_seed(0)
    model, x = Attention(**ATTENTION_CASES[case], dropout_p=0.5), torch.randn(4, 6, 3)
    graph = lp.trace(model, x, training=True, autocast=autocast)
    loss = lp.apply(model, random_plan(graph, 3, 0, 2), gpus(3)).step(x)
    weight = model.values.weight
    torch.testing.assert_close((weight * weight.grad).sum(), loss, rtol=0.01, atol=0.1, check_device=False)


@pytest.mark.parametrize("name", ["gpt2", "t5", "resnet"])
def test_autocast_matches_cudas_own(name):
    model, draw = build(name)
    args, kwargs = torch.utils._pytree.tree_map(torch.Tensor.cuda, draw())
    reference = copy.deepcopy(model).cuda()
    with torch.autocast("cuda", torch.float16):
        output = reference(*args, **kwargs)
        graph = lp.trace(model, args, kwargs, training=True)
    (expected := getattr(output, "loss", output)).backward()
    loss = lp.apply(model, random_plan(graph, 3), gpus(3)).step(*args, **kwargs)
    found, plain = ([weight.grad for weight in each.parameters()] for each in (model, reference))
    torch.testing.assert_close([loss, *found], [expected, *plain], rtol=0.02, atol=5e-3, check_device=False)


@pytest.mark.parametrize("name", MODELS)
def test_every_op_is_profiled(name):
    model, draw = build(name)
    graph = lp.runtime.profile(
        model.bfloat16() if name == "gpt2" else model, *draw(), training=True, device="cuda:0", repeats=1
    )
    assert graph.info["profile"]["not_measured"] == []


def test_the_local_cluster_has_the_gpus_that_torch_sees():
    cluster = lp.load_cluster("local")
    assert cluster.num_devices == torch.cuda.device_count()
    assert cluster.memory[0] == pytest.approx(torch.cuda.get_device_properties(0).total_memory, rel=0.02)


class Around(nn.Module):
    """A function of a convolution's result."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.first, self.layers = function, nn.Conv2d(4, 4, 1), nn.Sequential(*layers)

    def forward(self, x):
        return self.function(self.first(x), self.layers).float().sin().mean()


def through(x, layers):
    return layers(x)


def recomputed(x, layers):
    return checkpoint(layers, x, use_reentrant=False)


def channels_last(x, layers):
    return layers(x.permute(0, 3, 1, 2))


def attends(x, _):
    return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def attends_with_a_mask(x, _):
    return functional.scaled_dot_product_attention(
        x, x, x, (x.detach() > 0) | (x.detach() == x.amax(-1, True))
    )


def under_autocast(x, layers):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layers(x)


def without_autocast(x, layers):
    with torch.autocast("cuda", enabled=False):
        return layers(x)


CASES = {
    "group norm of channels last": (channels_last, nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)),
    "batch norm of channels last": (channels_last, nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)),
    "layer norm": (recomputed, nn.LayerNorm(4), nn.LayerNorm(4, elementwise_affine=False)),
    "frozen batch norm": (recomputed, nn.BatchNorm2d(4).eval()),
    "rms norm": (recomputed, nn.RMSNorm(4)),
    "instance norm": (recomputed, nn.InstanceNorm2d(4)),
    "group norm": (recomputed, nn.GroupNorm(2, 4, affine=False)),
    "log sigmoid": (recomputed, nn.LogSigmoid()),
    "attention": (attends,),
    "masked attention": (attends_with_a_mask,),
    "a literal on the GPU": (lambda x, _: x * torch.tensor([1, 2, 3, 4], device="cuda"),),
    "a factory on the GPU": (lambda x, _: x + torch.arange(4, device="cuda"),),
    "a move to the GPU": (lambda x, _: x.to("cuda") + torch.ones(4).cuda(),),
    "a trip to the CPU": (lambda x, _: x.cpu().exp().to(x.device),),
    "a scalar on the CPU": (lambda x, _: x * torch.tensor(2.0),),
    "autocast": (under_autocast, nn.Linear(4, 4), nn.Softmax(-1), nn.LayerNorm(4)),
    "autocast switched off": (without_autocast, nn.Linear(4, 4)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ops_that_differ_between_the_cpu_and_cuda(case, dtype):
    torch.manual_seed(0)
    reference = copy.deepcopy(Around(*CASES[case])).to("cuda", dtype)
    x = torch.randn(2, 4, 4, 4, device="cuda", dtype=dtype)
    (expected := reference(x)).backward()
    is_rough = dtype == torch.bfloat16 or case == "autocast"
    close = {"check_device": False, "rtol": 0.05 if is_rough else 1e-4, "atol": 0.02 if is_rough else 1e-5}
    for seed, devices in enumerate([gpus(3), [*gpus(2), "cpu"], ["cpu", *gpus(2)]]):
        model = copy.deepcopy(reference)
        model.zero_grad()
        placed = lp.apply(model, random_plan(lp.trace(model, x, training=True), 3, seed), devices)
        torch.testing.assert_close(placed.step(x), expected, **close)
        torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, reference)), **close)


class Sequence(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x[:, 0])[0]


def cudnn_calls(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    kernels = ("cudnn_convolution", "cudnn_batch_norm", "cudnn_batch_norm_backward", "_cudnn_rnn")
    return {event.name for event in profile.events()} & {
        f"aten::{k}" for k in (*kernels, "_cudnn_rnn_backward")
    }


CUDNN_LAYERS = {
    "batch norm": lambda: nn.BatchNorm2d(4),
    "frozen batch norm": lambda: nn.BatchNorm2d(4).eval(),
    "lstm": lambda: Sequence(nn.LSTM(4, 8, 2, bidirectional=True, proj_size=4)),
    "gru": lambda: Sequence(nn.GRU(4, 4, 2, bias=False, batch_first=True)),
    "rnn": lambda: Sequence(nn.RNN(4, 4, nonlinearity="relu")),
}


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("layer", CUDNN_LAYERS)
@pytest.mark.parametrize("autocast", [None, "float16"])
def test_layers_reach_cudnn_as_in_eager_pytorch(layer, autocast):
    torch.manual_seed(0)
    reference, x = Around(through, CUDNN_LAYERS[layer]()).cuda(), torch.randn(2, 4, 4, 4, device="cuda")
    model = copy.deepcopy(reference)
    placed = lp.apply(model, random_plan(lp.trace(model, x, training=True, autocast=autocast), 3), gpus(3))

    def eager():
        with torch.autocast("cuda", torch.float16, enabled=bool(autocast)):
            loss = reference(x)
        loss.backward()

    for _ in range(2):
        assert cudnn_calls(lambda: placed.step(x)) == cudnn_calls(eager) > {"aten::cudnn_convolution"}
    close = {"rtol": 0.02, "atol": 5e-3} if autocast else {"rtol": 1e-4, "atol": 1e-5}
    found, plain = ([weight.grad for weight in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(found, plain, check_device=False, **close)
