"""What a strategy makes of a graph, against PyTorch's schedules and traces of the same work."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from language_models import cluster_of, graph_of, predict
from torch import nn

import laplacer as lp
from laplacer.cost.strategies.job import Job
from laplacer.lowering.strategies.anatomy import anatomy_of
from laplacer.lowering.strategies.schedules import Schedule, actions_of, in_flight


class Loss(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def traced(make_block, blocks=3):
    with torch.device("meta"):
        return lp.trace(Loss(*(make_block() for _ in range(blocks))), (torch.zeros(8, 32),), training=True)


@pytest.mark.parametrize("name", ["interleaved", "zero_bubble"])
@pytest.mark.parametrize(("ranks", "chunks", "microbatches"), [(2, 2, 4), (4, 3, 8), (4, 1, 12), (4, 2, 10)])
def test_looped_schedules_are_pytorchs(name, ranks, chunks, microbatches):
    from torch.distributed.pipelining import ScheduleInterleaved1F1B, ScheduleInterleavedZeroBubble

    schedule = Schedule(name, ranks, chunks, microbatches, True)
    theirs = ScheduleInterleaved1F1B if name == "interleaved" else ScheduleInterleavedZeroBubble
    sizes = SimpleNamespace(
        n_local_stages=chunks,
        pp_group_size=ranks,
        _n_microbatches=microbatches,
        microbatches_per_round=microbatches // max(1, microbatches // ranks),
    )
    for rank in range(ranks):
        letters = "FBW" if name == "interleaved" else "FIW"
        ours = [
            f"{stage}{letters[kind]}{part}"
            for kind, stage, part in zip(*actions_of(schedule, rank), strict=True)
        ]
        assert ours == [
            str(action) for action in theirs._calculate_single_rank_operations(sizes, rank) if action
        ]


@pytest.mark.parametrize(
    ("name", "chunks", "held"),
    [
        ("gpipe", 1, [64, 64, 64, 64]),
        ("1f1b", 1, [4, 3, 2, 1]),
        ("interleaved", 2, [11, 9, 7, 5]),
        ("zero_bubble", 1, [4, 4, 4, 4]),
    ],
)
def test_the_microbatches_in_flight_are_the_published_counts(name, chunks, held):
    waiting = in_flight(Schedule(name, 4, chunks, 64, True)).waiting
    assert (waiting.sum(axis=2).max(axis=1) + 1).tolist() == held


def test_a_llama_is_split_as_its_own_plan_says():
    layout = predict(graph_of(), tensor=2).layout
    assert layout.blocks == [f"model.layers.{block}" for block in range(4)]
    first = [name.rpartition(".")[2] for name in layout.column + layout.row if ".0." in name]
    assert first == ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "o_proj", "down_proj"]
    assert (layout.embedding, layout.head, layout.refusal) == ("model.embed_tokens", "lm_head", "")


@pytest.mark.parametrize("autocast", [None, "bfloat16"])
def test_a_tensor_ranks_costs_are_those_of_a_narrower_model(autocast):
    halves = {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 768,
        "vocab_size": 2048,
    }
    share = Job(graph_of(autocast=autocast), cluster_of()).costs(2, False, 4)
    narrow = Job(graph_of(autocast=autocast, **halves), cluster_of()).costs(1, False, 4)
    assert share.seconds == pytest.approx(narrow.seconds, rel=0.01)
    assert share.state.weights == pytest.approx(narrow.state.weights)
    # The five columns of a block share two casts of their inputs, and a split loss copies its scores.
    casts, scores = 3 * 4 * 1024 * 512 * 2 * bool(autocast), 4 * 1024 * 2048 * 4
    saved = np.array([0, *[casts] * 4, 0])
    assert share.activations.kept["none"] == pytest.approx(narrow.activations.kept["none"] - saved)
    peak = narrow.activations.peak - saved + [0, 0, 0, 0, 0, scores]
    assert share.activations.peak == pytest.approx(peak, rel=0.01)


def test_a_block_has_two_all_reduces_in_each_pass():
    costs = Job(graph_of(), cluster_of()).costs(2, False, 4)
    ((nbytes, counts),) = costs.all_reduces.items()
    assert nbytes == 4 * 1024 * 512 * 4
    assert counts[:2].tolist() == [[1, 2, 2, 2, 2, 0], [0, 2, 2, 2, 2, 1]]


def test_sequence_parallelism_splits_all_but_the_inputs_of_columns():
    job, hidden = Job(graph_of(), cluster_of()), 4 * 1024 * 512 * 4
    whole, split = (job.costs(*way, 4).activations.kept["none"][2] for way in ((1, False), (4, True)))
    assert split == pytest.approx((whole - 2 * hidden) / 4 + 2 * hidden)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_full_recomputation_costs_what_the_models_own_checkpoints_do(family):
    ours = predict(graph_of(family), recompute="full")
    theirs = lp.place(graph_of(family, checkpointed=True), cluster_of("1xA100"), "single")
    assert ours.busy_seconds[0] == pytest.approx(theirs.busy_seconds[0], rel=0.01)
    assert ours.peak_memory[0] == pytest.approx(theirs.peak_memory[0], rel=0.01)


def test_pairs_are_found_without_a_plan():
    graph = traced(lambda: Residual(nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32)))
    layout = predict(graph, tensor=4).layout
    assert (layout.column, layout.row, layout.refusal) == (["0.1", "1.1", "2.1"], ["0.3", "1.3", "2.3"], "")


@pytest.mark.parametrize(
    "layers", [lambda: [nn.Linear(32, 32)], lambda: [nn.Linear(32, 96), nn.LayerNorm(96), nn.Linear(96, 32)]]
)
def test_a_share_that_meets_a_sum_or_a_norm_is_no_pair(layers):
    graph = traced(lambda: Residual(*layers()))
    assert anatomy_of(graph).split is None
    assert "Tensor parallelism was left out" in str(lp.place(graph, cluster_of(), strategy="auto"))


def test_a_split_that_the_models_code_may_not_survive_is_only_a_prediction():
    plan = predict(graph_of("gpt2"), tensor=2)
    assert len(plan.layout.column) == 8 and "only a prediction" in str(plan)
    chosen = lp.place(graph_of("gpt2"), cluster_of(), strategy="auto")
    assert {each.strategy.tensor for each in (chosen, *chosen.alternatives)} == {1}


def test_a_block_that_leaves_no_op_is_still_listed():
    with torch.device("meta"):
        model = Loss(nn.Linear(32, 32), nn.Flatten(), nn.Linear(32, 32))
        layers = anatomy_of(lp.trace(model, (torch.zeros(8, 32),), training=True)).layers
    assert (layers.blocks, layers.no_pipeline) == (["0", "1", "2"], "")
    assert np.unique(layers.of_op).tolist() == [0, 1, 3, 4]
