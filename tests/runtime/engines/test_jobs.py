"""What a real job needs beside the step, on several ranks."""

import dataclasses
import os
import signal
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from forked import PASSED, fork
from strategy_models import (
    BATCHES,
    Handwritten,
    adam,
    apply,
    assert_close,
    build,
    graph_of,
    plan_for,
    reference,
    traced_ahead,
    train,
)
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import laplacer as lp
from laplacer.runtime.dry_run.rank import run_rank
from laplacer.runtime.engines import checkpoints, pipeline
from laplacer.sources.tracing.calls import Call

pytestmark = pytest.mark.slow

CHECKS = {}
BY_POSITION = {"tensor": 2, "sequence_parallel": True}


def on(ranks):
    return lambda prepare: CHECKS.setdefault(prepare.__name__, (ranks, prepare))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_gradients(placed, plain, tolerance=1e-4):
    expected = dict(plain.named_parameters(remove_duplicate=False))
    for name, weight in placed.named_parameters():
        if weight.requires_grad and not weight.is_meta:
            error = (whole(weight.grad) - expected[name].grad).norm() / (expected[name].grad.norm() + 1e-3)
            assert error < tolerance, (name, error)


def with_gradients(family, *batches):
    plain = build(family)
    for batch in batches:
        plain(**batch)["loss"].backward()
    return plain


@on(4)
def each_replica_reads_only_its_share_at_its_own_length(_):
    plan, (expected, figures) = plan_for("llama", data=2, pipeline=2, microbatches=2), reference("llama")

    def run():
        placed = apply(build("llama"), plan, own_share=True)

        def share(batch):
            own = {name: tensor[placed.replica :: placed.replicas] for name, tensor in batch.items()}
            return {name: tensor[:, : own["attention_mask"].sum(1).max()] for name, tensor in own.items()}

        assert_close(train(placed, adam(placed.parameters()), BATCHES, share), figures)
        with torch.no_grad():
            found = placed(**share(BATCHES[0]))
            assert_close(found.logits, expected(**share(BATCHES[0])).logits)
            assert_close(found.loss, expected(**BATCHES[0]).loss)
        with pytest.raises(lp.LaplacerError, match="8 samples, and the plan takes 1 to 4"):
            placed.step(**BATCHES[0])

    return run


@on(4)
def steps_add_up_and_all_ranks_start_from_the_first_ones_weights(_):
    plans = [plan_for("qwen3", tensor=2, **{other: 2}, microbatches=2) for other in ("data", "pipeline")]
    plain = with_gradients("qwen3", *BATCHES[:2])

    def run():
        for plan in plans:
            model = build("qwen3")
            for weight in model.parameters():
                weight.data += dist.get_rank()
            placed = apply(model, plan)
            for batch in BATCHES[:2]:
                placed.step(**batch)
            assert_gradients(placed, plain)
            largest = max(weight.grad.abs().max() for weight in plain.parameters())
            assert_close(placed.clip_grad_norm_(1e9, "inf"), largest)

    return run


@on(4)
def a_model_on_the_meta_device_is_loaded_piece_by_piece_and_saved_whole(folder):
    (plain := build("gemma2")).save_pretrained(folder / "start", max_shard_size="40kB")
    plans = [
        plan_for("gemma2", data=2, zero=3, **{other: 2}, microbatches=2) for other in ("tensor", "pipeline")
    ]
    expected, figures = reference("gemma2")
    plans = [traced_ahead("gemma2", plan) for plan in plans]

    def run():
        for plan in plans:
            with torch.device("meta"):
                model = type(plain)(plain.config)
            with pytest.raises(lp.LaplacerError, match="meta device"):
                apply(model, plan)
            placed = apply(model, plan, weights=folder / "start")
            held = sum(weight.to_local().numel() for weight in placed.parameters() if not weight.is_meta)
            assert held < 0.3 * plain.num_parameters()
            assert_close(train(placed, adam(placed.parameters()), BATCHES), figures)
            with pytest.raises(lp.LaplacerError, match="save_pretrained"):
                model(**BATCHES[0])
            placed.save_pretrained(folder / "end")
            if dist.get_rank() == 1:
                assert_close(type(plain).from_pretrained(folder / "end").state_dict(), expected.state_dict())
            placed.load_state_dict(plain.state_dict())
            placed.load_state_dict(placed.state_dict())
            assert_close(placed.full_state_dict(), dict(plain.state_dict()), 0)

    return run


OPTIMIZERS = [
    partial(adam, fused=True),
    partial(adam, foreach=True, amsgrad=True),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
    partial(torch.optim.Adagrad, eps=1e-4, fused=True),
    partial(torch.optim.RMSprop, lr=1e-3, eps=1e-4),
    partial(torch.optim.NAdam, eps=1e-4),
]


@on(2)
def stock_optimizers_train_and_resume_on_sharded_weights(folder):
    plan, start = plan_for(Handwritten, data=2, zero=2), build(Handwritten).state_dict()
    expected = [reference(Handwritten, make)[0].state_dict() for make in OPTIMIZERS]

    def run():
        early = adam((model := build(Handwritten)).parameters())
        placed = apply(model, plan)
        with pytest.raises(lp.LaplacerError, match="Make it afterwards"):
            early.step()
        for kind in (torch.optim.LBFGS, torch.optim.Adafactor):
            with pytest.raises(lp.LaplacerError, match=kind.__name__):
                kind(placed.parameters()).step(lambda: 0)
        for make, weights in zip(OPTIMIZERS, expected, strict=True):
            placed.load_state_dict(start)
            train(placed, optimizer := make(placed.parameters()), BATCHES[:2])
            placed.save_checkpoint(folder, optimizer)
            placed.load_state_dict(start)
            placed.load_checkpoint(folder, optimizer := make(placed.parameters()))
            train(placed, optimizer, BATCHES[2:])
            assert_close(placed.full_state_dict(), dict(weights))

    return run


@on(3)
def a_job_that_is_killed_while_saving_resumes_under_another_strategy(folder):
    before = plan_for("qwen3", data=2, zero=3, tensor=2)
    after = plan_for("qwen3", pipeline=3, stage_blocks=(1, 1, 0), microbatches=4)
    expected, figures = reference("qwen3")
    before, after = (traced_ahead("qwen3", plan) for plan in (before, after))

    def first_job(_):
        placed = apply(build("qwen3"), before)
        optimizer = adam(placed.parameters())
        for step in range(2):
            train(placed, optimizer, [BATCHES[step]])
            placed.save_checkpoint(folder / "saved", optimizer, {"steps": step + 1})
        train(placed, optimizer, BATCHES[2:])
        with patch.object(checkpoints, "write_atomic", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
            with pytest.raises(lp.LaplacerError, match="lost contact"):
                placed.save_checkpoint(folder / "saved", optimizer, {"steps": 3})
            os._exit(7)

    assert fork(4, first_job) == [-signal.SIGKILL, 7, 7, 7]
    assert len(list(folder.glob("saved/tensors-*"))) == 2

    def run():
        placed = apply(build("qwen3"), after)
        optimizer = torch.optim.AdamW(placed.parameters(), lr=7.0, fused=True)
        assert placed.load_checkpoint(folder / "saved", optimizer) == {"steps": 2}
        assert_close(train(placed, optimizer, BATCHES[2:]), figures[2:])
        placed.save_checkpoint(folder / "saved", optimizer)
        assert len(list(folder.glob("saved/tensors-*"))) == 1
        alone = apply(build("qwen3"), plan_for("qwen3"), distributed=False)
        alone.load_checkpoint(folder / "saved")
        assert_close(alone.full_state_dict(), dict(expected.state_dict()))

    return run


@on(1)
def a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(folder):
    plans = [plan_for(family) for family in ("llama", "qwen3")]

    def run():
        placed, other = (
            apply(build(family), plan) for family, plan in zip(("llama", "qwen3"), plans, strict=True)
        )
        train(placed, optimizer := adam(placed.parameters()), BATCHES[:1])
        with pytest.raises(lp.LaplacerError, match=r"no checkpoint\.json"):
            placed.load_checkpoint(folder)
        with pytest.raises(lp.LaplacerError, match="JSON"):
            placed.save_checkpoint(folder, optimizer, {"tensor": torch.ones(1)})
        placed.save_checkpoint(folder, optimizer)
        with pytest.raises(lp.LaplacerError, match="another model"):
            other.load_checkpoint(folder)
        assert_close(other.full_state_dict(), dict(build("qwen3").state_dict()), 0)
        with pytest.raises(lp.LaplacerError, match="AdamW, not SGD"):
            placed.load_checkpoint(folder, torch.optim.SGD(placed.parameters()))
        with pytest.raises(lp.LaplacerError, match="other groups"):
            placed.load_checkpoint(folder, adam(list(placed.parameters())[1:]))
        os.truncate(next(folder.glob("tensors-*/*")), 100)
        with pytest.raises(lp.LaplacerError, match="cut short"):
            placed.load_checkpoint(folder)

    return run


@on(1)
def a_rank_that_dies_ends_the_other_with_a_message(_):
    def job(plan, rank):
        placed = apply(model := build(Handwritten), plan)
        if rank:
            model.layers[-1][1].register_forward_hook(lambda *_: os._exit(3))
        with pytest.raises(lp.LaplacerError, match="rank 0 lost contact during a step"):
            placed.step(**BATCHES[0])
        os._exit(7)

    for given in ({"data": 2, "zero": 3}, {"tensor": 2}, {"pipeline": 2}):
        assert fork(2, partial(job, plan_for(Handwritten, microbatches=2, **given))) == [7, 3]
    return lambda: None


def collectives_of_a_step(placed):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        placed.step(**BATCHES[0])
    names = [event.name.replace("_", "") for event in profile.events() if event.name.startswith("c10d::")]
    return Counter(next((k for k in ("allgather", "reducescatter", "allreduce") if k in n), n) for n in names)


@on(2)
def collectives_are_those_that_plans_count(_):
    units, passes = (
        5,
        4,
    )  # four blocks and the root. Each step also gathers the parts' sizes, and sums the loss
    expected = {
        0: {"allgather": 1, "allreduce": 2},
        1: {"allgather": 1 + units, "reducescatter": units, "allreduce": 1},
        2: {"allgather": 1 + units, "reducescatter": units * passes, "allreduce": 1},
        3: {"allgather": 1 + (2 * units - 1) * passes, "reducescatter": units * passes, "allreduce": 1},
    }
    cases = [
        (plan_for(Handwritten, data=2, zero=z, microbatches=passes), Handwritten, n)
        for z, n in expected.items()
    ]
    whole_vocabulary = {"embedding": "", "head": ""}
    for recompute in ("none", "selective"):  # two pairs in each block, in both passes
        plan = plan_for("llama", tensor=2, recompute=recompute, layout=whole_vocabulary)
        cases.append((plan, "llama", {"allgather": 1, "allreduce": 2 * 2 * 2}))

    def run():
        for plan, family, counts in cases:
            assert collectives_of_a_step(apply(build(family), plan)) == counts, plan.strategy

    return run


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nbytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        for name, kind, whole in (
            ("_allgather_base_", "all_gather", 0),
            ("_reduce_scatter_base_", "reduce_scatter", 1),
        ):
            if func.overloadpacket.__name__ == name:
                self.nbytes[kind, (0, 1)] += args[whole].nbytes
        return func(*args, **kwargs or {})


@on(2)
def real_ranks_send_as_much_as_a_dry_run(_):
    plan = plan_for(Handwritten, data=2, zero=3, microbatches=2, recompute="full")
    model = build(Handwritten)
    dry = run_rank(model, Call.of(model, (), BATCHES[0]), plan, 0, 2)

    def run():
        placed = apply(build(Handwritten), plan)
        with Watching() as real:
            placed.step(**BATCHES[0])
        assert len(real.nbytes) == 2 and real.nbytes == dry.traffic, (real.nbytes, dry.traffic)
        with pytest.raises(lp.LaplacerError, match="process of its own"):
            run_rank(model, Call.of(model, (), BATCHES[0]), plan, 0, 2)

    return run


@on(2)
def a_stage_holds_receive_buffers_only_for_microbatches_in_flight(_):
    plan = plan_for("gpt2", pipeline=2, microbatches=8)

    def run():
        buffers, most, make = [], [], pipeline.Pipeline.__init__

        def watched(self, model, settings, mesh, forward, buffer):
            def counted(*args):
                buffers.append(
                    torch.multiprocessing.reductions.StorageWeakRef((new := buffer(*args)).untyped_storage())
                )
                most.append(sum(not each.expired() for each in buffers))
                return new

            make(self, model, settings, mesh, forward, counted)

        with patch.object(pipeline.Pipeline, "__init__", watched):
            apply(build("gpt2"), plan).step(**BATCHES[0])
        assert len(most) == 8 and max(most) <= 2, most

    return run


@on(2)
def autocast_gives_the_gradients_of_plain_autocast(_):
    cases = []
    for family, dtype, given in (
        ("gpt2", "bfloat16", {"data": 2}),
        ("gpt2", "bfloat16", {"data": 2, "zero": 1, "recompute": "selective"}),
        ("llama", "bfloat16", BY_POSITION | {"recompute": "selective"}),
        ("llama", "bfloat16", {"pipeline": 2, "schedule": "zero_bubble"}),
        ("llama", "float16", {"data": 2, "zero": 3}),
    ):
        plain = build(family)
        with torch.autocast("cpu", getattr(torch, dtype)):
            loss = plain(**BATCHES[0]).loss
        loss.backward()
        cases.append((family, plan_for(family, 2, graph=graph_of(family, autocast=dtype), **given), plain))

    def run():
        for family, plan, plain in cases:
            placed, dtypes = apply(model := build(family), plan), set()
            model.lm_head.register_forward_pre_hook(
                lambda head, _, dtypes=dtypes: dtypes.add(head.weight.dtype)
            )
            scaler = torch.amp.GradScaler("cpu", 256.0, enabled=plan.graph_info["autocast"] == "float16")
            placed.grad_scaler, optimizer = scaler, adam(placed.parameters())
            placed.step(**BATCHES[0])
            scaler.unscale_(optimizer)
            assert dtypes <= {getattr(torch, plan.graph_info["autocast"])}
            assert_gradients(placed, plain, 0.05)
            scaler.step(optimizer)

    return run


@on(4)
def autocast_works_with_sharded_stages(_):
    plan = plan_for(
        "gpt2",
        2,
        graph=graph_of("gpt2", autocast="bfloat16"),
        data=2,
        zero=1,
        pipeline=2,
        schedule="zero_bubble",
    )
    plain = with_gradients("gpt2", BATCHES[0])

    def run():
        (placed := apply(build("gpt2"), plan)).step(**BATCHES[0])
        assert_gradients(placed, plain, 0.05)

    return run


@on(2)
def dropout_agrees_where_work_is_repeated_and_differs_where_it_is_not(_):
    plans = {
        (split, recompute): plan_for("dropout", recompute=recompute, tensor=2, sequence_parallel=split)
        for split in (False, True)
        for recompute in ("none", "full")
    }
    replicas = plan_for("dropout", data=2, microbatches=2)

    def run():
        found = {}
        for key, plan in plans.items():
            torch.manual_seed(dist.get_rank())
            (placed := apply(build("dropout"), plan)).step(**BATCHES[0])
            found[key] = [whole(weight.grad) for weight in placed.parameters()]
            first = [gradient.clone() for gradient in found[key]]
            for gradient in first:
                dist.broadcast(gradient, 0)
            assert_close(found[key], first, 0)
        for split in (False, True):
            assert_close(found[split, "full"], found[split, "none"], 1e-6)
        placed, tokens = apply(build("dropout"), replicas), BATCHES[0]["input_ids"][:1].expand(4, -1)
        rows = torch.cat([placed(input_ids=tokens).logits for _ in range(2)])
        assert len(rows.unique(dim=0)) == 8

    return run


@cache
def adapted():
    import peft

    return peft.get_peft_model(
        build("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    )


@on(4)
def adapters_train_on_frozen_stages(folder):
    plan = plan_for(adapted, 2, data=2, zero=3, pipeline=2, stage_blocks=(0, 2), recompute="full")
    plan, (expected, figures) = traced_ahead(adapted, plan), reference(adapted)

    def run():
        placed = apply(build(adapted), plan)
        assert_close(train(placed, adam(placed.parameters()), BATCHES), figures)
        assert_close(placed.full_state_dict(), dict(expected.state_dict()))
        placed.save_pretrained(folder)
        assert (folder / "adapter_model.safetensors").is_file()

    return run


@on(4)
def an_inference_plan_gives_the_plain_outputs(_):
    plain, tokens = build("llama"), BATCHES[0]["input_ids"]
    plan = plan_for(
        "llama", 2, graph=graph_of("llama", training=False), tensor=2, pipeline=2, schedule="gpipe"
    )

    def run():
        placed = apply(build("llama"), plan).eval()
        with torch.inference_mode():
            for rows in (tokens, tokens[:1, :1]):
                assert_close(placed(rows).logits, plain(rows).logits)
        with pytest.raises(lp.LaplacerError, match="for inference"):
            placed.step(**BATCHES[0])
        with pytest.raises(lp.LaplacerError, match="output_hidden_states"):
            placed(tokens, output_hidden_states=True)

    return run


class LastScore(Handwritten):
    """For one sample, its output is a single entry whose stride is not 1."""

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden[:, -1, 0]


@on(2)
def outputs_that_are_slices_are_joined_from_single_samples(_):
    plain, tokens = build(LastScore).eval(), BATCHES[0]["input_ids"][:2]
    graph = lp.trace(plain, tokens)
    plans = [
        plan_for(LastScore, graph=graph, data=2),
        plan_for(LastScore, 2, graph=graph, pipeline=2, schedule="gpipe"),
    ]

    def run():
        for plan in plans:
            assert_close(apply(build(LastScore).eval(), plan)(tokens), plain(tokens).detach())

    return run


@on(2)
def compiled_blocks_give_the_same_gradients(_):
    graph, plain = graph_of(Handwritten, compiled=True), with_gradients(Handwritten, BATCHES[0])
    ways = [{"data": 2, "zero": 3, "recompute": "full"}, {"pipeline": 2}]
    eager = [{"tensor": 2}, {"data": 2, "recompute": "selective"}, {"pipeline": 2, "schedule": "zero_bubble"}]
    plans = [plan_for(Handwritten, 2, graph=graph, **given) for given in (*ways, *eager)]

    def run():
        for plan in plans[: len(ways)]:
            # The default backend would take a minute, and needs a C++ compiler.
            with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
                placed = apply(build(Handwritten), plan)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                placed.step(**BATCHES[0])
            assert any("CompiledFunctionBackward" in event.name for event in profile.events())
            assert_gradients(placed, plain)
        for plan in plans[len(ways) :]:
            with pytest.warns(UserWarning, match="run eagerly"):
                apply(build(Handwritten), plan)

    return run


@on(2)
def compiled_attention_runs_on_shares_of_the_positions(_):
    plan = plan_for("llama", graph=graph_of("llama", compiled=True), recompute=1, **BY_POSITION)
    plain = with_gradients("llama", BATCHES[0])

    def run():
        with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
            placed = apply(build("llama"), plan)
        placed.step(**BATCHES[0])
        assert_gradients(placed, plain)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            placed.step(**BATCHES[0])
        assert any("CompiledFunctionBackward" in event.name for event in profile.events())

    return run


class Skipping(Handwritten):
    def forward(self, input_ids, attention_mask, labels):
        hidden = first = self.embed(input_ids)
        for layer in self.layers:
            hidden = layer(hidden + first)
        return {"loss": hidden.square().mean()}


class Penalized(Handwritten):
    def reduce(self, losses, counts):
        return losses.mean() + self.layers[0][1].weight.square().sum()


class Smoothed(Handwritten):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(*reversed(self.embed.weight.shape))

    def forward(self, input_ids, attention_mask, labels):
        scores = self.head(self.layers[0](self.embed(input_ids))).flatten(0, 1)
        return {"loss": torch.nn.functional.cross_entropy(scores, labels.flatten(), label_smoothing=0.2)}


@on(2)
def what_would_be_wrong_is_refused_or_done_the_slow_way(_):
    unpaired = plan_for("llama", tensor=2)
    columns = [name for name in unpaired.layout.column if "up_proj" not in name]
    refused = [
        (Skipping, plan_for(Skipping, 2, pipeline=2), "also needs the result of embed"),
        (Penalized, plan_for(Penalized, tensor=2), "outside a call of layers.0"),
        ("llama", plan_for("llama", tensor=2, layout={"column": columns}), "combines a share with a whole"),
        (
            "gpt2",
            plan_for("gpt2", tensor=2, layout={"column": ["transformer.h.0.mlp.c_fc"]}),
            "torch.nn.Linear",
        ),
    ]
    smoothed = plan_for(Smoothed, tensor=2, layout={"embedding": "embed", "head": "head"})
    slower = [
        (Smoothed, smoothed, "are gathered"),
        (Handwritten, plan_for(Handwritten, **BY_POSITION), "left off"),
    ]
    replicas = plan_for(Handwritten, data=2)

    def run():
        for family, plan, reason in refused:
            with pytest.raises(lp.LaplacerError, match=reason):
                apply(build(family), plan).step(**BATCHES[0])
        for family, plan, reason in slower:
            with pytest.warns(UserWarning, match=reason):
                (placed := apply(build(family), plan)).step(**BATCHES[0])
            plain = with_gradients(family, BATCHES[0])
            assert_close(placed.clip_grad_norm_(1), torch.nn.utils.clip_grad_norm_(plain.parameters(), 1))
        with pytest.raises(lp.LaplacerError, match="different batches"):
            apply(build(Handwritten), replicas).step(**BATCHES[dist.get_rank()])
        with pytest.raises(lp.LaplacerError, match="different plans"):
            apply(build(Handwritten), dataclasses.replace(replicas, microbatches=1 + dist.get_rank()))

    return run


class Gated(torch.nn.Module):
    """It has a scalar weight, and its hidden state is not its first argument."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.gate = torch.nn.Linear(width, width), torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, kept, hidden):
        return hidden + self.gate * kept * self.linear(hidden).tanh()


class Unusual(Handwritten):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Gated(self.embed.embedding_dim) for _ in range(2))
        self.temperature = torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, input_ids, attention_mask, labels, reduction="mean"):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = layer(attention_mask[..., None].float(), hidden)
        scores = (hidden @ self.embed.weight.T * self.temperature).flatten(0, 1)
        return {"loss": torch.nn.functional.cross_entropy(scores, labels.flatten(), reduction=reduction)}


class Demanding(Unusual):
    def forward(self, input_ids, attention_mask, labels, reduction):
        return super().forward(input_ids, attention_mask, labels, reduction)


@on(2)
def scalar_weights_penalties_and_other_arguments_train(folder):
    graph = lp.trace(build(Demanding), kwargs=BATCHES[0] | {"reduction": "sum"}, training=True)
    summed = [batch | {"reduction": "sum"} for batch in BATCHES[:2]]
    cases = [
        (Unusual, plan_for(Unusual, 2, data=2, zero=3), BATCHES[:2]),
        (Unusual, plan_for(Unusual, data=2, zero=3, offload=True), BATCHES[:2]),
        (Demanding, plan_for(Demanding, 2, graph=graph, pipeline=2), summed),
        (Penalized, plan_for(Penalized, 2, data=2, zero=3), BATCHES[:2]),
    ]

    def run():
        for family, plan, batches in cases:
            with (
                pytest.warns(UserWarning, match="layers.0 are read") if family is Penalized else nullcontext()
            ):
                plain, placed = build(family), apply(build(family), plan)
            optimizer = adam(placed.parameters(), foreach=True)
            assert_close(train(placed, optimizer, batches), train(plain, adam(plain.parameters()), batches))
            placed.save_checkpoint(folder, optimizer)
            placed.load_state_dict(build(family).state_dict())
            placed.load_checkpoint(folder, optimizer)
            assert_close(placed.full_state_dict(), dict(plain.state_dict()))

    return run


@on(2)
def generation_gives_the_plain_tokens(_):
    plain, graph = build("llama").eval(), graph_of("llama", training=False)
    prompts = {name: BATCHES[0][name][:5].flip(1) for name in ("input_ids", "attention_mask")}
    options = prompts | {"max_new_tokens": 4}
    options["eos_token_id"] = plain.generate(**options)[3:, -3].tolist()  # one replica ends early
    expected, first = plain.generate(**options), {name: rows[:1] for name, rows in prompts.items()}
    ways = [{"data": 2, "zero": 3, "microbatches": 4}, {"data": 2}, BY_POSITION]
    plans = [plan_for("llama", graph=graph, **given) for given in ways]
    piped = plan_for("llama", 2, graph=graph, pipeline=2, schedule="gpipe")

    def run():
        for plan in plans:
            placed = apply(build("llama").eval(), plan)
            assert_close(placed.generate(**options), expected, 0)
            assert_close(placed.generate(**options | first), plain.generate(**options | first), 0)
        torch.manual_seed(dist.get_rank())
        dist.broadcast(theirs := (drawn := placed.generate(**options, do_sample=True)).clone(), 0)
        assert drawn.equal(theirs) and not drawn.equal(expected)
        with pytest.raises(lp.LaplacerError, match="takes no return_dict_in_generate"):
            apply(build("llama").eval(), plans[1]).generate(**options, return_dict_in_generate=True)
        with pytest.raises(lp.LaplacerError, match="a pipeline cannot generate"):
            apply(build("llama"), piped).generate(**options)

    return run


@pytest.mark.parametrize("name", CHECKS)
def test_on_ranks(name, results):
    assert results[name] == PASSED, results[name]
