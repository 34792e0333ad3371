"""Four processes on loopback run every case once. The tests read what each rank reported."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import DEVICE_TYPES, ENV

import laplacer as lp

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=DEVICE_TYPES)
def reports(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("replica_ranks.py"), folder, request.param]
    subprocess.run(command, env=ENV, check=True, timeout=900)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize(
    "case", ["two of two", "spread and pipelined", "three and an idle device", "four of one"]
)
def test_replicas_give_the_single_process_results(reports, case):
    for report in reports:
        checks = {name: passed for name, passed in report[case].items() if name != "holds"}
        assert len(checks) == 12
        assert [name for name, passed in checks.items() if not passed] == []


def test_each_rank_holds_only_its_own_weights(reports):
    first, second, third, fourth = (set(report["two of two"]["holds"]) for report in reports)
    assert first and second and (first, second) == (third, fourth)
    assert not first & second and len(first | second) == 6
    assert reports[2]["three and an idle device"]["holds"] == []


def test_buckets_are_reduced_during_the_backward_pass(reports):
    assert all(report["overlap"] for report in reports)


def test_ranks_that_would_reduce_differently_are_stopped(reports):
    assert all("different plans" in report["different plans"] for report in reports)


def test_one_process_cannot_run_replicas():
    model, cluster = torch.nn.Linear(2, 2), lp.load_cluster("2xV100-pcie")
    graph = lp.trace(model, (torch.ones(4, 2),), training=False)
    plan = lp.place(graph, cluster, "single", replicas=2)
    with pytest.raises(lp.LaplacerError, match="torchrun --nproc-per-node=2"):
        lp.apply(model, plan, ["cpu"] * 2)
