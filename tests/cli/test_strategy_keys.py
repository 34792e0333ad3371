"""Strategies on the command line, and in experiment `fidelity`."""

import csv
from pathlib import Path

import pytest
from language_models import cluster_of, config_of, predict

import laplacer as lp

JOB = ("place", "graph=hf:model", "cluster=4xH100", "batch_size=8", "sequence_length=128", "out=o")


@pytest.mark.parametrize("keys", [("strategy=auto", "strategy.tensor=2"), ("strategy.tensor=2",)])
def test_place_writes_a_plan_that_evaluate_scores_alike(laplacer, keys):
    config_of(num_hidden_layers=2).save_pretrained("model")
    result = laplacer(*JOB, *keys)
    assert result.status == 0 and "tensor=2" in result.out and Path("o/report.html").exists()
    assert lp.load_plan("o/plan.json").strategy.tensor == 2
    again = laplacer("evaluate", "plan=o")
    assert "(+0.0% now)" in again.out and not again.err
    assert "uses device" in laplacer("evaluate", "plan=o", "cluster=1xH100").err


def test_evaluate_repeats_what_the_search_left_out(laplacer):
    assert laplacer("place", "graph=gpt2", "cluster=2xH100", "strategy=auto", "out=o").status == 0
    assert "Tensor parallelism was left out" in laplacer("evaluate", "plan=o").out


@pytest.mark.parametrize(
    ("key", "message"),
    [("strategy.tensr=2", "'tensor'"), ("strategy=atuo", "'auto'"), ("strategy=auto", "trace")],
)
def test_a_bad_strategy_key_is_refused(laplacer, key, message):
    result = laplacer("place", "graph=g.json", "cluster=c.yaml", key)
    assert result.status != 0 and message in result.err


def test_fidelity_ranks_the_measured_strategies_of_a_job(laplacer):
    header = "gpu,layers,hidden,heads,seq_len,global_batch,n_gpus,dp,tp,pp,micro_batch,step_time_ms\n"
    rows = "A100,2,256,4,64,8,2,2,1,1,4,12\nA100,2,256,4,64,8,2,1,2,1,1,10\nA100,2,256,4,64,4,2,2,1,1,2,9\n"
    Path("data/sweeps").mkdir(parents=True)
    Path("data/sweeps/vtrain_single_node.csv").write_text(header + rows)
    assert laplacer("bench", "experiment=fidelity", "data=data", "out=o").status == 0
    assert "| 1 | +20.0% | +10.0% |" in Path("o/tables.md").read_text("utf-8")
    *_, smaller = csv.DictReader(Path("o/comparisons.csv").read_text().splitlines())
    sizes = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 50304, "n_positions": 64}
    config_of("gpt2", **sizes).save_pretrained("model")
    options = {"dtype": "float16", "compiled": True, "optimizer": "fused_adamw"}
    graph = lp.load_graph("hf:model", batch_size=4, sequence_length=64, **options)
    plan = predict(graph, cluster_of(), data=2, recompute="full")
    assert float(smaller["predicted"]) == pytest.approx(plan.step_time + plan.optimizer_time, rel=0.05)
