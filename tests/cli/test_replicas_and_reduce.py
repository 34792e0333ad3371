import csv
from pathlib import Path

import pytest

from laplacer import load_plan

SMALL = ["bench", "experiment=reduce", "experiment.ranks=[32]", "experiment.sizes=[8,4MiB]", "out=o"]


def table_lines(text):
    return [line for line in text.splitlines() if line.startswith("|")]


def test_a_plan_with_replicas_is_placed_printed_and_evaluated(laplacer):
    keys = ["graph=vgg16", "cluster=two-host", "placer=contiguous", "budget.evaluations=100", "out=o"]
    placed = laplacer("place", *keys, "replicas=4", "microbatches=2")
    assert placed.status == 0 and "all-reduce" in placed.out
    plan = load_plan("o/plan.json")
    assert (len(plan.replica_devices), plan.microbatches) == (4, 2)
    assert laplacer("evaluate", "plan=o", "out=again").status == 0
    assert load_plan("again/plan.json").step_time == plan.step_time
    assert "stream model only" in laplacer("evaluate", "plan=o", "cost_model=dataflow").err
    assert "Choose replicas from [1, 2, 4, 8]" in laplacer("place", *keys, "replicas=3").err


def test_experiment_reduce_reports_simulated_gains(laplacer):
    assert laplacer(*SMALL, "experiment.overheads=[5us]").status == 0
    rows = csv.DictReader(Path("o/results.csv").read_text().splitlines())
    gain = {(row["method"], row["mapping"], float(row["nbytes"])): float(row["gain"]) for row in rows}
    assert len(gain) == 5 * 2 * 2
    assert gain["k-nomial", "block", 8] > 0 > gain["ring", "block", 8]
    # With whole hosts of eight in rank order, the binomial tree is hierarchical already.
    assert gain["hierarchical binomial", "block", 2**22] == pytest.approx(0)
    assert gain["hierarchical binomial", "cyclic", 2**22] > 0
    text = Path("o/tables.md").read_text()
    assert all(words in text for words in ("Simulated", "46%", "30%", "12 GB/s", "NCCL"))
    assert laplacer("tables", "results=o", "out=again").status == 0
    assert Path("again/tables.md").read_text() == text
    Path("o/config.yaml").unlink()
    assert laplacer("tables", "results=o").status == 0
    assert table_lines(Path("o/tables.md").read_text()) == table_lines(text)
    Path("o/results.csv").write_text(Path("o/results.csv").read_text().rstrip().rpartition("\n")[0])
    assert "some runs are missing" in laplacer("tables", "results=o").err


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("experiment.ranks=[2000]", "ranks"),
        ("experiment.device=A10000", "Did you mean"),
        ("seeds=3", "no seeds"),
    ],
)
def test_experiment_reduce_refuses_bad_settings(laplacer, override, words):
    result = laplacer(*[key for key in SMALL if key.split("=")[0] != override.split("=")[0]], override)
    assert result.status == 1 and words in result.err
