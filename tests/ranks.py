"""What the tests' processes need to meet on loopback, on CPU cores or on as few as one GPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENV = os.environ | {
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "NCCL_IB_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
DEVICE_TYPES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def devices_of_ranks(device_type, rank, count):
    if device_type == "cpu":
        return ["cpu"] * count
    torch.backends.cudnn.allow_tf32 = False
    if torch.cuda.device_count() < count:
        # NCCL refuses two ranks on one GPU of one host, so each rank goes by a host name of its own.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    return [f"cuda:{index % torch.cuda.device_count()}" for index in range(count)]
