"""`place` with open fields: what it chooses, what it says, and what it refuses."""

import json
import re
from dataclasses import asdict, replace
from itertools import product

import pytest
import torch
from language_models import cluster_of, config_of, graph_of, predict

import laplacer as lp
from laplacer.cost.strategies.job import Job
from laplacer.placers.strategies.advice import _other_fields
from laplacer.report import Report


def seconds(plan):
    return plan.step_time + plan.optimizer_time


@pytest.mark.parametrize("memory", ["1 TiB", "600 MiB"])
def test_auto_is_as_good_as_trying_everything(memory):
    graph, cluster, times = graph_of(batch=8), cluster_of("4xA100-pcie", memory), []
    meshes = [
        degrees for degrees in product((1, 2, 4), repeat=3) if degrees[0] * degrees[1] * degrees[2] == 4
    ]
    for (data, tensor, pipeline), zero, size, recompute in product(meshes, (0, 3), (1, 2), ("none", "full")):
        fields = {"data": data, "tensor": tensor, "pipeline": pipeline, "microbatch_size": size}
        roomy = predict(graph, cluster_of("4xA100-pcie"), zero=zero, recompute=recompute, **fields)
        times += [seconds(roomy)] * bool(max(roomy.peak_memory) <= cluster.memory[0])
    plan = lp.place(graph, cluster, strategy="auto")
    assert seconds(plan) <= min(times) * 1.005 and max(plan.peak_memory) <= cluster.memory[0]


def test_the_chosen_strategy_and_its_alternatives_are_predicted_alike_when_given():
    graph, cluster = graph_of(), cluster_of("8xA100", "700 MiB")
    plan = lp.place(graph, cluster, strategy="auto")
    ranked = [plan, *plan.alternatives]
    assert len(ranked) == 5 and list(map(seconds, ranked)) == sorted(map(seconds, ranked))
    for each in ranked:
        again = lp.place(graph, cluster, strategy=each.strategy)
        assert None not in asdict(each.strategy).values() and not again.layout.refusal
        assert (again.strategy, again.step_time) == (each.strategy, each.step_time)


def test_given_fields_are_kept():
    plan = lp.place(graph_of(), cluster_of(), strategy=lp.Strategy(tensor=2, recompute="full"))
    assert {(each.strategy.tensor, each.strategy.recompute) for each in (plan, *plan.alternatives)} == {
        (2, "full")
    }


def test_only_as_many_blocks_are_recomputed_as_memory_demands():
    graph, fixed = graph_of(), lp.Strategy(microbatch_size=16)
    needed = predict(graph, recompute=3).peak_memory[0]
    assert needed < predict(graph, recompute="selective").peak_memory[0]
    assert lp.place(graph, cluster_of("1xA100", needed + 1), strategy=fixed).strategy.recompute == 3


def test_the_stage_with_a_large_head_gets_fewer_blocks():
    graph = graph_of(num_hidden_layers=8, vocab_size=32768)
    chosen, even = (
        predict(graph, pipeline=2, microbatch_size=2, stage_blocks=each) for each in (None, (4, 4))
    )
    assert chosen.strategy.stage_blocks[1] < 4 and chosen.step_time < 0.9 * even.step_time


def test_unequal_cards_get_unequal_stages_in_an_order_that_the_placer_helps_to_find():
    kinds = [{"kind": "T4"}, {"kind": "RTX4090"}, {"kind": "T4"}]
    cluster, strategy = lp.Cluster(kinds, {"bandwidth": "12 GB/s"}), lp.Strategy(pipeline=3, schedule="1f1b")
    plan = lp.place(graph_of(num_hidden_layers=12), cluster, "anneal", strategy=strategy)
    blocks = dict(
        zip((stage[0][0] for stage in plan.layout.devices), plan.strategy.stage_blocks, strict=True)
    )
    assert blocks[1] >= 8 and plan.placer == "strategies and anneal"


def test_a_batch_whose_split_would_change_the_result_stays_whole_unless_asked():
    class Contrastive(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x) @ x.T).logsumexp(1).mean()

    with torch.device("meta"):
        graph = lp.trace(Contrastive(512, 512), (torch.zeros(65536, 512),), training=True)
    plan = lp.place(graph, cluster_of(), strategy="auto")
    assert (plan.strategy.data, plan.microbatches) == (1, 1)
    with pytest.warns(UserWarning, match="can change the result"):
        lp.place(graph, cluster_of(), strategy=lp.Strategy(data=2))


def test_a_budget_of_evaluations_ends_the_search():
    plan = lp.place(graph_of(), cluster_of(), budget=lp.Budget(evaluations=2), strategy="auto")
    assert plan.evaluations == 2 and "budget ran out" in str(plan)


def test_every_remedy_for_a_job_that_does_not_fit_works():
    graph, given = graph_of(batch=4), lp.Strategy(data=1, tensor=1, microbatch_size=2, offload=False)
    cluster = cluster_of("1xA100", predict(graph, microbatch_size=2, recompute="full").peak_memory[0] - 1)
    with pytest.raises(lp.NoFitError, match=r"device 0 needs .*activations") as caught:
        lp.place(graph, cluster, strategy=given)
    message = str(caught.value).partition("It fits with")[2]
    changes = (
        r"microbatch_size=(\d+); or with sequence_length=(\d+); or with (\d+) such devices and \S+data=(\d+)"
    )
    size, length, count, data = re.search(changes, message).groups()
    lp.place(graph, cluster, strategy=replace(given, microbatch_size=int(size)))
    lp.place(graph_of(batch=4, length=int(length)), cluster, strategy=given)
    lp.place(graph, cluster_of(f"{count}xA100", cluster.memory[0]), strategy=replace(given, data=int(data)))


def test_a_refusal_without_a_strategy_names_one_and_nothing_that_cannot_apply():
    graph = graph_of(batch=1)
    cluster = cluster_of("1xA100", predict(graph).peak_memory[0] * 0.9)
    with pytest.raises(lp.NoFitError, match=r"It fits with strategy=auto.*recompute") as caught:
        lp.place(graph, cluster, "single")
    assert "microbatches" not in str(caught.value) and "batch size" not in str(caught.value)
    assert "microbatches" not in str(lp.place(graph, cluster_of(), "single"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": 4, "tensor": 4}, "only 8 devices"),
        ({"data": 3}, r"does not divide the batch of 16.*\[1, 2, 4, 8, 16\]"),
        ({"data": 4, "microbatch_size": 8}, "data = 4 with microbatch_size = 8"),
        ({"tensor": 8}, r"heads.*\[1, 2, 4\]"),
        ({"pipeline": 8}, "4 blocks"),
        ({"stage_blocks": [1, 1]}, "4 in all"),
        ({"data": 4, "shard_size": 3}, "does not divide data"),
        ({"virtual_stages": 2, "schedule": "gpipe"}, "interleaved"),
        ({"zero": 4}, "0, 1, 2 or 3"),
        ({"schedule": "1f2b"}, "1f1b"),
        ({"tensr": 2}, "'tensor'"),
    ],
)
def test_a_bad_strategy_is_refused_with_the_remedy(fields, message):
    with pytest.raises(lp.LaplacerError, match=message) as caught:
        lp.place(graph_of(), cluster_of(), strategy=fields)
    assert not isinstance(caught.value, lp.NoFitError)


def test_what_a_strategy_cannot_honour_is_refused():
    builder = lp.GraphBuilder()
    builder.add_op("only", seconds=1.0)
    for graph, options, message in (
        (builder.build(), {}, "laplacer.trace"),
        (graph_of().pin("lm_head", 1), {}, "pins"),
        (graph_of(), {"replicas": 2}, "field data"),
        (graph_of(), {"cost_model": "dataflow"}, "cost_model"),
    ):
        with pytest.raises(lp.LaplacerError, match=message):
            lp.place(graph, cluster_of(), strategy="auto", **options)


@pytest.fixture(scope="module")
def plan():
    strategy = lp.Strategy(tensor=2, pipeline=2, data=4)
    return lp.place(graph_of(batch=64, autocast="bfloat16"), cluster_of("16xH100"), strategy=strategy)


def test_the_summary_speaks_in_the_users_terms(plan):
    text = str(plan)
    assert f"{64 * 1024 / seconds(plan):,.0f} tokens/s" in text and "of peak FLOP/s" in text
    assert "training with fused_adam, a batch of 64 × 1,024 tokens" in text and "bfloat16 autocast" in text
    assert re.findall(r"^  (\S+) H100 ", text, re.M) == ["0-7", "8-15"]
    assert re.search("weights +gradients +optimizer +activations", text) and "why it lost" in text
    assert "torchrun --nnodes=2 --nproc-per-node=8" in text
    assert sum(plan.details["breakdown"].values()) == pytest.approx(seconds(plan))


def test_a_plan_survives_its_file_and_an_edit_that_breaks_it_is_refused(plan, tmp_path):
    plan.save(path := tmp_path / "plan.json")
    loaded = lp.load_plan(path)
    assert (loaded.strategy, loaded.layout, loaded.alternatives) == (
        plan.strategy,
        plan.layout,
        plan.alternatives,
    )
    assert str(loaded) == str(plan)
    content = json.loads(path.read_text())
    content["strategy"]["data"] = 2
    path.write_text(json.dumps(content))
    with pytest.raises(lp.LaplacerError, match=r"strategy.data = 2 does not agree"):
        lp.load_plan(path)


@pytest.mark.parametrize("fields", [{"pipeline": 2, "schedule": "zero_bubble"}, {"zero": 3}])
def test_the_report_draws_the_step_that_was_planned(fields, tmp_path):
    graph, cluster = graph_of(), cluster_of()
    report = Report(plan := predict(graph, data=2, microbatch_size=2, **fields), graph, cluster)
    report.save_html(tmp_path / "report.html")
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert max(event["ts"] + event["dur"] for event in events if "dur" in event) == pytest.approx(
        plan.step_time * 1e6
    )
    levels = [event["args"]["bytes"] for event in events if event["ph"] == "C"]
    assert max(levels) == pytest.approx(max(plan.peak_memory)) and min(levels) < 0.8 * max(levels)
    assert "tokens/s" in (tmp_path / "report.html").read_text("utf-8")


class Twice(torch.nn.Module):
    def __init__(self, reuses):
        super().__init__()
        self.up, self.down, self.reuses = torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 256), reuses

    def forward(self, x):
        for _ in range(1 + self.reuses):
            x = x + self.down(self.up(x).relu())
        return x


class Blocks(torch.nn.Module):
    def __init__(self, reuses=False, extra=lambda model, x: 0):
        super().__init__()
        self.first, self.extra = torch.nn.Linear(256, 256), extra
        self.blocks = torch.nn.Sequential(*(Twice(reuses) for _ in range(4)))

    def forward(self, x):
        x = self.blocks(self.first(x))
        return x.square().mean() + self.extra(self, x)


def traced(model, **options):
    return lp.trace(model, torch.ones(16, 2048, 256, device="meta"), training=True, **options)


def strategies(graph, **fields):
    plan = lp.place(graph, cluster_of("2xA100"), strategy=lp.Strategy(**fields))
    assert not plan.layout.refusal
    return [each.strategy for each in (plan, *plan.alternatives)]


def test_zero_bubble_is_left_out_where_apply_could_not_run_it_as_planned():
    assert "zero_bubble" in {each.schedule for each in strategies(traced(Blocks()), pipeline=2)}
    for graph in (traced(Blocks(reuses=True)), traced(Blocks(), compiled=True)):
        assert "zero_bubble" not in {each.schedule for each in strategies(graph, pipeline=2)}


def test_a_block_whose_weight_is_read_outside_it_is_not_split():
    assert 2 in {each.tensor for each in strategies(traced(Blocks()), data=1)}
    penalised = traced(Blocks(extra=lambda model, _: model.blocks[1].up.weight.square().sum()))
    assert {(each.tensor, each.pipeline) for each in strategies(penalised, data=1)} == {(1, 1)}


def test_a_loss_of_several_terms_gets_a_note_if_the_batch_is_split():
    plain, double = (traced(Blocks(extra=extra)) for extra in (lambda *_: 0, lambda _, x: x.abs().mean()))
    assert "several terms" in str(predict(double, data=2))
    assert "several terms" not in str(predict(double)) + str(predict(plain, data=2))


def test_generation_takes_a_pipeline_only_as_a_prediction(tmp_path):
    config_of().save_pretrained(tmp_path)
    graph = lp.load_graph(f"hf:{tmp_path}", batch_size=4, sequence_length=16, new_tokens=4)
    assert {each.pipeline for each in strategies(graph)} == {1}
    assert "does not generate" in predict(graph, pipeline=2, schedule="gpipe").layout.refusal


def test_the_launch_command_numbers_the_devices_as_their_host_does():
    devices = [{"kind": "T4", "count": 2, "host": "a"}, {"kind": "A100", "count": 2, "host": "b"}]
    cluster = lp.Cluster(devices, {"bandwidth": "12 GB/s"}, network={"bandwidth": "1 GB/s"})
    plan = predict(graph_of(), cluster, data=2)
    assert plan.layout.devices == [[[2], [3]]]
    assert "host of devices 2-3" in str(plan) and "with: torchrun --nproc-per-node=2" in str(plan)


def plan_on_the_a100s(*devices):
    """`devices` are pairs of a kind and a host. The plan has a replica for each A100."""
    listed = [{"kind": kind, "host": host} for kind, host in devices]
    cluster = lp.Cluster(listed, {"bandwidth": "100 GB/s"}, network={"bandwidth": "100 GB/s"})
    fast = [device for device, (kind, _) in enumerate(devices) if kind == "A100"]
    plan = predict(graph_of(batch=48), cluster, data=len(fast))
    assert plan.layout.devices == [[[device] for device in fast]]
    return plan


def test_each_host_gets_a_launch_command_for_its_own_devices(tmp_path):
    plan = plan_on_the_a100s(("T4", "a"), ("T4", "b"), ("A100", "b"), ("A100", "c"), ("A100", "c"))
    plan.save(path := tmp_path / "plan.json")
    text = str(lp.load_plan(path))
    assert "NODE 0, with device 2: CUDA_VISIBLE_DEVICES=1 torchrun --nnodes=2 --nproc-per-node=1 " in text
    assert "NODE 1, with devices 3-4: torchrun --nnodes=2 --nproc-per-node=2 " in text


def test_accelerate_is_told_of_each_hosts_own_devices():
    later = plan_on_the_a100s(("A100", "a"), ("T4", "b"), ("A100", "b"))
    with pytest.warns(UserWarning, match=r"devices \[2\], which their host numbers \[1\]"):
        later.to_accelerate_config()
    uneven = plan_on_the_a100s(("A100", "a"), *[("A100", "b")] * 3)
    with pytest.raises(lp.LaplacerError, match="unequal numbers of processes"):
        uneven.to_accelerate_config()


def test_hosts_whose_devices_alternate_get_advice_and_no_command():
    text = str(plan_on_the_a100s(("A100", "a"), ("A100", "b"), ("A100", "a"), ("A100", "b")))
    assert "List each host's devices together" in text and "--nproc-per-node" not in text


def test_ctrl_c_in_the_placer_that_orders_the_devices_marks_the_plan_as_interrupted():
    class Interrupted(lp.placers.SearchPlacer):
        def run(self, search):
            search.score([0] * search.model.graph.num_groups)
            raise KeyboardInterrupt

    cluster = lp.Cluster([{"kind": "T4"}, {"kind": "RTX4090"}, {"kind": "T4"}], {"bandwidth": "12 GB/s"})
    assert lp.place(graph_of(), cluster, Interrupted(), strategy=lp.Strategy(pipeline=3)).interrupted


def test_a_remedy_spells_stage_blocks_as_the_command_line_takes_them():
    graph, fields = graph_of(), {"pipeline": 2, "microbatch_size": 2, "recompute": "none"}
    lopsided = predict(graph, stage_blocks=(4, 0), **fields)
    cluster = cluster_of("2xA100", lopsided.peak_memory[0] - 1)
    changes = " ".join(_other_fields(Job(graph, cluster), lopsided.strategy))
    assert re.search(r"strategy.stage_blocks=\[\d,\d\]", changes)
