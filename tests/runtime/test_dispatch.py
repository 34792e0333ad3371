"""Dispatched models against plain ones, on strict devices that stand for GPUs, and on GPUs themselves."""

import copy
import sys
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from small_models import build
from strict_devices import strict_devices
from torch import nn
from torch.nn.functional import cross_entropy

import laplacer as lp

pytestmark = pytest.mark.slow

transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
TOKENS = torch.randint(3, 20, (4, 6), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


def module_plan(model, args=(), kwargs=None, training=True, autocast=None, **options):
    """Each set of modules that can be placed alone is on another device than the one before."""

    class Alternate:
        def place(self, simulator, budget, seed):
            return simulator.plan([group % 2 for group in range(simulator.graph.num_groups)])

    graph = lp.trace(model, args, kwargs, training=training, autocast=autocast)
    return lp.place(graph, lp.load_cluster("2xV100-pcie"), Alternate(), granularity="module", **options)


@pytest.fixture(params=["strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def spread(request):
    """`with spread(model, plan)` dispatches. With one GPU, the CPU is the other device."""
    is_strict = request.param == "strict"
    devices = (
        ["cpu:0", "cpu:1"] if is_strict else ["cuda:0", "cuda:1" if torch.cuda.device_count() > 1 else "cpu"]
    )

    @contextmanager
    def dispatched(model, plan):
        with strict_devices() if is_strict else nullcontext():
            assert lp.dispatch(model, plan, devices) is model
            planned = plan.to_device_map(list(map(torch.device, devices)))
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                assert [tensor.device] == [
                    to for key, to in planned.items() if f"{name}.".startswith(f"{key}.")
                ]
            assert len({weight.device for weight in model.parameters()}) == 2
            yield

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield dispatched


def assert_same(found, expected):
    on_cpu = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu"), found)
    torch.testing.assert_close(on_cpu, expected, **CLOSE)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def llama(**more):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.3, **more)
    return transformers.LlamaForCausalLM(config)


class Classifier(nn.Module):
    """Has a weight and a buffer of its own, and uses its inputs again after the last layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Identity()) for _ in range(4)
        )
        self.scale, self.skips_layers = nn.Parameter(torch.rand(5)), False
        self.register_buffer("seen", torch.zeros(5))

    def forward(self, x, labels):
        hidden = x
        for layer in self.layers:
            if not (self.skips_layers and hidden.sum() < 0):
                hidden = layer(hidden)
        logits = (x + hidden) * self.scale
        self.seen.add_(x.sum(0))
        return cross_entropy(logits, labels)


def classifier():
    torch.manual_seed(0)
    return Classifier(), lambda: ((torch.randn(4, 5), torch.randint(5, (4,))), {})


@pytest.mark.parametrize("name", ["classifier", "gpt2", "t5", "resnet"])
def test_the_usual_loop_trains_as_the_plain_model_does(name, spread):
    model, draw = classifier() if name == "classifier" else build(name)
    plain, batches = copy.deepcopy(model), [draw() for _ in range(2)]

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
        for args, kwargs in batches:
            output = model(*args, **kwargs)
            losses.append(getattr(output, "loss", output))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        return losses, dict(model.named_parameters()), dict(model.named_buffers())

    expected = train(plain)
    with spread(model, module_plan(model, *batches[0])):
        found = train(model)
        assert found[0][0].device == torch.device("cpu")  # where the inputs were
        assert_same(found, expected)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_generate_gives_the_plain_models_tokens(name, spread):
    model = (llama() if name == "llama" else build(name)[0]).eval()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS[:2], **options)
    with spread(model, module_plan(model, kwargs=BATCH, training=False)):
        found = model.generate(TOKENS[:2].to(model.device), **options)
        assert_same((found.sequences, found.logits), (expected.sequences, expected.logits))


def test_trainer_trains_it_and_leaves_its_weights_where_they_are(spread, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.trainer.is_datasets_available", lambda: False
    )  # it finds tests/datasets

    def train(model):
        options = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "max_grad_norm": 0.5}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options, **quiet)
        rows = [{"input_ids": row, "labels": row, "unused": 0} for row in TOKENS]
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    plain, model = llama(tie_word_embeddings=True), llama(tie_word_embeddings=True)
    loss = train(plain)
    with spread(model, module_plan(model, kwargs=BATCH)):
        homes = [weight.device for weight in model.parameters()]
        assert train(model) == pytest.approx(loss, rel=1e-4)
        assert [weight.device for weight in model.parameters()] == homes
        assert_same(dict(model.named_parameters()), dict(plain.named_parameters()))


@pytest.mark.parametrize("adapt_first", [True, False])
def test_peft_adapters_train_whether_added_before_or_after(adapt_first, spread):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        layers = {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens"]}
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **layers)
        return peft.get_peft_model(model, config)

    plain, model = adapted(llama()), adapted(llama()) if adapt_first else llama()
    plain(**BATCH).loss.backward()
    with spread(model, module_plan(model, kwargs=BATCH)):
        model = model if adapt_first else adapted(model)
        model(**BATCH).loss.backward()
        assert len(gradients(model)) == 7
        assert_same(gradients(model), gradients(plain))


def test_hooks_branches_and_gradients_of_inputs_work(spread):
    def run(model):
        kept, x = [], torch.cat([-torch.ones(1, 5), torch.ones(1, 5)]).requires_grad_()
        model.skips_layers = True
        model.layers[0].register_forward_hook(lambda module, args, output: kept.append(output))
        model.scale.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad.clone()))
        for row in x.split(1):
            model(row, torch.tensor([1])).backward()
            model.seen.detach_()
        return kept, x.grad

    model, draw = classifier()
    expected = run(copy.deepcopy(model))
    assert len(expected[0]) == 3  # the first row skips the layers
    with spread(model, module_plan(model, *draw())):
        assert_same(run(model), expected)


class Collects(nn.Linear):
    def forward(self, x, skips, notes):
        skips.append(super().forward(x + skips[-1]))
        notes["last"] = skips[-1].square().mean()
        return skips[-1].tanh()


class WithSkips(nn.ModuleList):
    def forward(self, x):
        skips, notes = [x], {"last": x.sum()}
        for layer in self:
            x = layer(x, skips, notes)
        return x[x > 0].sum() + notes["last"] + len(skips)


def test_a_module_may_add_to_its_arguments_and_sizes_may_depend_on_data(spread):
    torch.manual_seed(0)
    model, x = WithSkips(Collects(3, 3) for _ in range(3)), torch.randn(2, 3)
    expected = model(x)
    with pytest.warns(UserWarning, match=r"depends on its data.*laplacer\.dispatch"):
        plan = module_plan(model, x)
    with pytest.raises(lp.LaplacerError, match=r"laplacer\.dispatch"):
        lp.apply(model, plan, ["cpu", "cpu"])
    with spread(model, plan):
        assert_same(model(x), expected)


def test_the_strict_devices_refuse_what_a_device_map_alone_would_mix():
    model, draw = classifier()
    plan = module_plan(model, *draw())
    with strict_devices():
        lp.dispatch(model, plan, ["cpu:0", "cpu:1"])
        with pytest.raises(RuntimeError, match="same device"):
            Classifier.forward(model, *draw()[0])


@pytest.mark.parametrize(
    "devices",
    [
        ["cpu", "cpu"],
        ["cpu:0", "cpu:1"],
        *(pytest.param(d, marks=pytest.mark.gpu) for d in ([0, 0], [0, "cpu"])),
    ],
)
@pytest.mark.filterwarnings("error")
def test_weights_stay_the_same_objects_and_the_model_saves_and_copies(devices, tmp_path):
    plain, model = llama(tie_word_embeddings=True), llama(tie_word_embeddings=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
    with warnings.catch_warnings(action="ignore"):
        plan = module_plan(model, kwargs=BATCH)
    twin = copy.deepcopy(lp.dispatch(model, plan, devices))
    for each, optimizer in zip((plain, model), optimizers, strict=True):
        each(**BATCH).loss.backward()
        optimizer.step()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), plain.state_dict())
    assert_same(twin(**BATCH).loss, llama(tie_word_embeddings=True)(**BATCH).loss)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_layers_weights_are_in_one_piece_for_cudnn():
    model, draw = build("lstm")
    expected = model(*(args := draw()[0]))
    torch.testing.assert_close(
        lp.dispatch(model, module_plan(model, args), [0, 0])(*args), expected, rtol=0.01, atol=0
    )


def test_an_empty_model_is_loaded_onto_its_devices(tmp_path):
    (plain := llama().eval()).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = llama().eval()
    plan = module_plan(model, kwargs=BATCH)
    with pytest.raises(lp.LaplacerError, match="Pass weights="):
        lp.dispatch(model, plan, ["cpu", "cpu"])
    assert_same(lp.dispatch(model, plan, ["cpu", "cpu"], weights=tmp_path)(**BATCH).loss, plain(**BATCH).loss)


def test_a_second_dispatch_replaces_the_first(spread):
    model, draw = classifier()
    expected = model(*(args := draw()[0]))
    plan, for_inference = module_plan(model, args), module_plan(model, args, training=False)
    mirrored = replace(for_inference, devices=1 - for_inference.devices)
    with spread(model, mirrored), spread(model, plan), warnings.catch_warnings(action="error"):
        assert_same(model(*args), expected)


def test_a_run_that_differs_from_the_plan_gets_a_warning():
    model, draw = classifier()
    args, cores = draw()[0], ["cpu", "cpu"]
    plan = module_plan(model, args)
    with pytest.warns(UserWarning, match="2 micro-batches"):
        lp.dispatch(model, replace(plan, microbatches=2), cores)
    with pytest.warns(UserWarning, match="a process for each device"):
        lp.dispatch(model, replace(plan, processes="per_device", host_seconds=[plan.step_time] * 2), cores)
    for differs, message, as_planned in (
        ({"training": False}, "for inference", torch.no_grad()),
        ({"autocast": "bfloat16"}, "autocast=bfloat16", torch.autocast("cpu")),
    ):
        lp.dispatch(model, replace(plan, graph_info={**plan.graph_info, **differs}), cores)
        with pytest.warns(UserWarning, match=message):
            model(*args)
        with as_planned, warnings.catch_warnings(action="error"):
            model(*args)


def test_what_cannot_be_dispatched_is_refused_with_the_remedy(monkeypatch):
    model, draw = classifier()
    plan, cores = module_plan(model, *draw()), ["cpu", "cpu"]
    for arguments, message in (
        ((model, "plan.json", cores), "load_plan"),
        ((model, replace(plan, modules=None), cores), 'single ops.*granularity="module"'),
        ((model, replace(plan, replica_devices=[[0], [1]]), cores), "replicas=1"),
        ((model, replace(plan, strategy=lp.Strategy(data=2)), cores), r"strategy.*laplacer\.apply"),
        ((model, replace(plan, modules=replace(plan.modules, hosts=[0, 1])), cores), "several hosts"),
        ((nn.Linear(5, 5), plan, cores), "another model"),
        ((copy.deepcopy(model).double(), plan, cores), "another model"),
        ((lp.apply(model, plan, cores), plan, cores), "the model itself"),
        ((model, plan, ["cpu"]), "list of 2"),
        ((model, plan, ["cpu", "cuda:99"]), "no cuda:99"),
        ((accelerate.cpu_offload(copy.deepcopy(model), "cpu"), plan, cores), "offloaded"),
    ):
        with pytest.raises(lp.LaplacerError, match=message):
            lp.dispatch(*arguments)
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(lp.LaplacerError, match=r'needs accelerate.*pip install "\.\[hf\]"'):
        lp.dispatch(model, plan, cores)
    assert "forward" not in vars(model)
