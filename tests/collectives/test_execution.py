"""Five processes on loopback run every case once. The tests read what each rank reported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from laplacer import LaplacerError, collectives

pytestmark = pytest.mark.slow

RANKS = 5


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("collective_ranks.py"), folder, str(RANKS)]
    subprocess.run(command, env=environment, check=True, timeout=600)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize(
    "topic", ["reduce", "broadcast", "all_reduce", "ops", "layouts", "hosts", "refusals"]
)
def test_every_rank_agrees_with_torch(reports, topic):
    for report in reports:
        assert report[topic], "no case ran"
        assert [case for case, passed in report[topic].items() if not passed] == []


@pytest.mark.parametrize(
    ("backend", "algorithm", "is_left_to_it"),
    [("nccl", "ring", True), ("nccl", "binomial", False), ("gloo", "ring", False)],
)
def test_over_nccl_the_ring_is_nccls_own(monkeypatch, backend, algorithm, is_left_to_it):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(dist, "get_backend_config", lambda group: f"cpu:{backend}")
        monkeypatch.setattr(dist, "all_reduce", lambda tensor, op, group: tensor.add_(1))
        collectives.all_reduce(strided := torch.zeros(2, 3).T, algorithm=algorithm)
    finally:
        dist.destroy_process_group()
    assert (strided == is_left_to_it).all()


def test_a_missing_process_group_is_named():
    with pytest.raises(LaplacerError, match="init_process_group"):
        collectives.broadcast(None, 0)
