"""Times and memory of given strategies, against the simulator of ops and against closed forms."""

import pytest
from language_models import cluster_of, config_of, graph_of, predict

import laplacer as lp
from laplacer.collectives import nccl_seconds
from laplacer.cost.strategies import tasks
from laplacer.cost.strategies.plan import step_of


def traffic(plan, graph, kind, cluster=None):
    labels, *_ = step_of(plan, graph, cluster or cluster_of()).timeline()
    return labels.nbytes[labels.kind == kind].sum()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_one_device_costs_what_the_simulator_of_ops_says(family):
    ours, theirs = predict(graph_of(family)), lp.place(graph_of(family), cluster_of("1xA100"), "single")
    assert ours.step_time == pytest.approx(theirs.step_time, rel=0.02)
    assert ours.optimizer_time == pytest.approx(theirs.optimizer_time)
    assert ours.peak_memory[0] == pytest.approx(theirs.peak_memory[0])


def test_a_microbatch_costs_what_a_batch_of_its_size_does():
    parts, small = predict(graph_of(), microbatch_size=4), predict(graph_of(batch=4))
    assert parts.peak_memory == pytest.approx(small.peak_memory)
    assert 4 * small.step_time < parts.step_time < 4.1 * small.step_time


def test_each_level_of_zero_shards_more():
    graph = graph_of(num_hidden_layers=12)
    whole = graph.weight_bytes.sum()
    parts = [predict(graph, data=8, zero=zero, microbatch_size=1).memory_parts[0] for zero in range(4)]
    assert [each.optimizer / whole for each in parts] == pytest.approx([2, 1 / 4, 1 / 4, 1 / 4], rel=1e-3)
    assert parts[0].gradients == pytest.approx(whole, rel=1e-3) and parts[2].gradients < whole / 2
    assert parts[0].weights == whole and parts[3].weights < 0.6 * whole
    assert [each.total for each in parts] == sorted((each.total for each in parts), reverse=True)


@pytest.mark.parametrize(
    ("fields", "gathers", "scatters", "all_reduces"),
    [
        ({"zero": 0}, 0, 0, 1),
        ({"zero": 1}, 1, 1, 0),
        ({"zero": 2}, 1, 2, 0),
        ({"zero": 2, "shard_size": 4}, 1, 2, 1 / 4),
        ({"zero": 3}, None, 2, 0),
    ],
)
def test_the_bytes_of_data_parallelism(fields, gathers, scatters, all_reduces):
    graph = graph_of(autocast="bfloat16")
    plan, whole = predict(graph, data=8, microbatch_size=1, **fields), graph.weight_bytes.sum()
    ends = 2 * 4096 * 512 * 4  # the root module's weights are not gathered again for the backward pass
    gathered = 2 * (2 * whole - ends) if gathers is None else gathers * whole
    found = [traffic(plan, graph, kind) for kind in (tasks.GATHER, tasks.SCATTER, tasks.ALL_REDUCE)]
    assert found == pytest.approx([gathered / 2, scatters * whole, all_reduces * whole], rel=1e-3)


def test_gradients_are_reduced_beside_the_backward_pass():
    graph, cluster = graph_of(batch=64), cluster_of("8xA100-pcie")
    alone, shared = predict(graph_of(batch=8), cluster), predict(graph, cluster, data=8)
    reducing = nccl_seconds("all_reduce", graph.gradient_bytes.sum(), cluster)
    assert alone.step_time < shared.step_time < alone.step_time + 0.8 * reducing


def test_groups_that_cross_one_network_card_share_it():
    graph, cluster = graph_of(batch=2), lp.load_cluster("16xA100", network="1 Gbit/s")
    one_group = nccl_seconds("all_reduce", graph.gradient_bytes.sum() / 4, cluster, devices=[0, 4, 8, 12])
    plan = predict(graph_of(batch=4), cluster, data=4, tensor=4)
    assert plan.step_time == pytest.approx(4 * one_group, rel=0.15)


def test_a_pipeline_has_the_textbook_bubble_and_looped_schedules_shrink_it():
    graph = graph_of(batch=64, num_hidden_layers=8, vocab_size=8)
    common = {"pipeline": 4, "microbatch_size": 8}
    work = predict(graph, microbatch_size=8).step_time / 4
    plans = {
        name: predict(graph, schedule=name, **common)
        for name in ("gpipe", "1f1b", "interleaved", "zero_bubble")
    }
    assert plans["gpipe"].step_time == pytest.approx(work * (1 + 3 / 8), rel=0.03)
    assert plans["1f1b"].step_time == pytest.approx(work * (1 + 3 / 8), rel=0.03)
    assert plans["interleaved"].step_time == pytest.approx(work * (1 + 3 / 16), rel=0.03)
    assert plans["zero_bubble"].step_time < plans["interleaved"].step_time
    held = [plans[name].memory_parts[0].activations for name in ("gpipe", "1f1b")]
    assert held[0] / held[1] == pytest.approx(2, rel=0.1)


def test_a_tied_weight_is_held_and_reduced_at_both_ends_of_a_pipeline():
    graph, table = graph_of(tie_word_embeddings=True), 4096 * 512 * 4
    plan = predict(graph, pipeline=2, microbatch_size=4)
    assert sum(each.weights for each in plan.memory_parts) == graph.weight_bytes.sum() + table
    assert traffic(plan, graph, tasks.ALL_REDUCE) == 2 * table


def test_more_recomputation_takes_longer_and_holds_less():
    for kinds in (("none", 1, 3, "full"), ("none", "selective", "full")):
        plans = [predict(graph_of(), recompute=kind) for kind in kinds]
        times, peaks = [plan.step_time for plan in plans], [plan.peak_memory[0] for plan in plans]
        assert times == sorted(set(times)) and peaks == sorted(set(peaks), reverse=True)


def test_offload_moves_the_state_to_the_host():
    graph = graph_of(batch=2, num_hidden_layers=12)
    kept, moved = (predict(graph, data=2, zero=3, offload=offload) for offload in (False, True))
    assert moved.details["host_bytes"] == pytest.approx(graph.state_bytes.sum())
    assert kept.peak_memory[0] - moved.peak_memory[0] == pytest.approx(graph.state_bytes.sum() / 2)
    assert moved.step_time > kept.step_time and moved.optimizer_time > 10 * kept.optimizer_time


def test_generation_splits_the_cache_by_heads_and_its_largest_batch_is_the_last_that_fits(tmp_path):
    config_of().save_pretrained(tmp_path)

    def planned(batch, tensor):
        graph = lp.load_graph(f"hf:{tmp_path}", batch_size=batch, sequence_length=64, new_tokens=448)
        return graph, predict(graph, cluster_of("2xL40S", "256 MiB"), tensor=tensor, schedule="gpipe")

    (graph, alone), (_, split) = planned(8, 1), planned(8, 2)
    by_ops = lp.place(graph, cluster_of("1xL40S"), "single").generation
    assert alone.generation.tokens_per_second == pytest.approx(by_ops.tokens_per_second, rel=0.1)
    assert alone.memory_parts[0].cache == pytest.approx(2 * 4 * 8 * 256 * 512 * 4, rel=0.01)
    assert split.memory_parts[0].cache == alone.memory_parts[0].cache / 2
    planned(split.generation.largest_batch, 2)
    with pytest.raises(lp.NoFitError, match="batch_size="):
        planned(2 * (split.generation.largest_batch // 2 + 2), 2)
