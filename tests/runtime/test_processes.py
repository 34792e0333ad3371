import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import DEVICE_TYPES, ENV

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("rank_main.py")
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@pytest.mark.parametrize("device_type", DEVICE_TYPES)
def test_two_processes_under_torchrun_train_like_the_unplaced_model(device_type):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, SCRIPT, "train", device_type]
    result = subprocess.run(command, env=ENV, timeout=900, **CAPTURED)
    assert result.returncode == 0, result.stdout
    assert "rank 0 matches" in result.stdout and "rank 1 matches" in result.stdout


def test_a_silent_or_dead_rank_ends_the_job_with_an_error(tmp_path):
    command = [sys.executable, SCRIPT, "lose_a_rank", tmp_path / "store"]
    ranks = [subprocess.Popen(command, env=ENV | {"RANK": rank}, **CAPTURED) for rank in "01"]
    try:
        output, _ = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 3], output
    assert "silence noticed" in output and "LaplacerError: rank 0 lost contact" in output
