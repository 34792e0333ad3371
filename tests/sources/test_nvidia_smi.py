import os
import re

import numpy as np
import pytest
from instances import chain

import laplacer as lp
from laplacer.sources.gpu_names import device_entry

MATRIX = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tNV4\tNODE\tSYS\tPIX\t0-15\t0
GPU1\tNV4\t X \tPIX\tSYS\tNODE\t0-15\t0
GPU2\tNODE\tPIX\t X \tSYS\tNODE\t0-15\t0
GPU3\tSYS\tSYS\tSYS\t X \tSYS\t16-31\t1
NIC0\tPIX\tNODE\tNODE\tSYS\t X

Legend:
  X    = Self
  NV#  = Connection traversing a bonded set of # NVLinks
"""
PEER_ACCESS = " \tGPU0\tGPU1\t\n GPU0\tX\tOK\t\n GPU1\tOK\tX\t\n\nLegend:\n  OK   = Status Ok\n"
LISTING = "".join(f"GPU {number}: NVIDIA A100-SXM4-80GB (UUID: GPU-{number})\n" for number in range(4))
GIGABYTES = [[np.inf, 80, 24, 20], [80, np.inf, 24, 20], [24, 24, np.inf, 20], [20, 20, 20, np.inf]]


@pytest.fixture
def load(tmp_path):
    def load(text, gpu="a100"):
        (tmp_path / "topo.txt").write_bytes(text.encode())
        return lp.load_cluster(tmp_path / "topo.txt", gpu=gpu)

    return load


@pytest.mark.parametrize(
    "text",
    [
        MATRIX,
        "\ufeff$ nvidia-smi topo -m\n" + MATRIX.replace("\n", "\r\n\r\n"),
        MATRIX.replace("\x1b", "").expandtabs(),
        MATRIX.replace("\x1b", "\ufffd"),
        MATRIX + PEER_ACCESS,
        PEER_ACCESS + MATRIX,
        f"GPU0 runs hot\nGPU1 does not\n{MATRIX}GPU0 -> GPU1: 23.9 GB/s\nGPU 0: 61 C\n",
        MATRIX + "GPU0 GPU1\nGPU0 X 23.9\nGPU1 24.1 X\n",
        "GPU Topology:" + MATRIX,
        "".join(f"> {line}\n" for line in f"```\n{MATRIX}```".splitlines()),
        MATRIX.replace("\t", " | "),
    ],
)
def test_rates_and_shared_links(load, text):
    cluster = load(text)
    assert (cluster.bandwidth / 1e9).tolist() == GIGABYTES
    assert cluster.link_of[0, 3] == cluster.link_of[2, 3] != cluster.link_of[3, 0]
    assert cluster.link_of[1, 2] != cluster.link_of[2, 1]


@pytest.mark.parametrize(
    ("name", "gpu", "count", "pairs"),
    [
        ("cubemesh_8xv100_tabs", "V100", 8, {(0, 1): 22.5, (0, 3): 45, (0, 5): 10}),
        ("nv12_2gpu_mlx5_tabs", "A100", 2, {(0, 1): 240}),
        ("nv12_pairs_4xa100_ansi_restored", "A100", 4, {(2, 3): 240, (1, 2): 20}),
        ("nv3_2gpu_header_unindented", "RTX 3090", 2, {(1, 0): 36}),
        ("nv4_pairs_4x3090_spaces", "3090", 4, {(0, 2): 48, (0, 1): 24, (0, 3): 24}),
        ("pcie_8x4090_nic_tabs", "rtx4090", 8, {(0, 1): 20, (0, 7): 20}),
    ],
)
def test_published_matrices(shared_data, name, gpu, count, pairs):
    cluster = lp.load_cluster(shared_data / "nvidia-smi" / f"{name}.txt", gpu=gpu)
    assert cluster.num_devices == count
    assert {pair: cluster.bandwidth[pair] / 1e9 for pair in pairs} == pairs


@pytest.mark.parametrize(("code", "switched"), [("NV12", True), ("NV4", False)])
def test_behind_an_nvswitch_a_gpus_sends_share_its_links(load, code, switched):
    rows = [f"GPU{a} " + " ".join("X" if a == b else code for b in range(4)) for a in range(4)]
    cluster = load("\n".join(["GPU0 GPU1 GPU2 GPU3", *rows]))
    assert (cluster.link_of[0, 1] == cluster.link_of[0, 2]) == switched


def test_the_kind_is_asked_for_unless_the_gpus_are_listed_too(load):
    with pytest.raises(lp.LaplacerError, match=r"topo\.txt: .* Add gpu=A100"):
        load(MATRIX, None)
    collect_env = "GPU models and configuration: " + re.sub(r" \(.*", "", LISTING)
    for text in (LISTING + MATRIX, MATRIX + LISTING, collect_env + MATRIX):
        assert {device.kind for device in load(text, None).devices} == {"A100-80GB"}
    with pytest.raises(lp.LaplacerError, match="has no use"):
        lp.load_cluster("4xV100-pcie", gpu="A100")


@pytest.mark.parametrize(
    ("text", "gpu", "message"),
    [
        (MATRIX[: MATRIX.index("GPU3\tSYS")], "A100", "names 4 GPUs, but 3 have a row"),
        (MATRIX[: MATRIX.index("SYS\t X \tSYS\t16")], "A100", "line 5: GPU3 to GPU2 is ''"),
        (MATRIX.replace("NV4", "NV2", 1), "A100", "line 3: GPU1 to GPU0 is 'NV4', not NV2"),
        (MATRIX.replace("NV4", "NVL"), "A100", "line 2: GPU0 to GPU1 is 'NVL'"),
        (MATRIX.replace("\tGPU3\tNIC0", "\tNIC0"), "A100", "line 1: the header names 3 GPUs, but 4"),
        (MATRIX.partition("\n")[2], "A100", "the header names 0 GPUs"),
        (MATRIX + MATRIX.replace("NV4", "NV2"), "A100", "line 11: a second matrix differs"),
        (PEER_ACCESS, "A100", "shows peer access, not links"),
        (MATRIX + LISTING + "GPU 0: Tesla T4 (UUID: GPU-9)", None, "GPU 0 is 'Tesla T4' here"),
        (MATRIX, "T4", "has 0 NVLinks"),
        (MATRIX, "A1000", "Did you mean 'A100'"),
    ],
)
def test_bad_matrices_are_refused(load, text, gpu, message):
    with pytest.raises(lp.LaplacerError, match=message):
        load(text, gpu)


@pytest.mark.parametrize(
    ("text", "gpu", "message"),
    [
        (MATRIX * 2, "A100", "line 11: a second matrix repeats the first"),
        (LISTING + MATRIX, "A100", "replaces the NVIDIA A100-SXM4-80GB"),
        (LISTING + "GPU 4: Tesla T4 (UUID: GPU-4)\n" + MATRIX, None, "5 GPUs are listed"),
    ],
)
def test_a_part_of_the_paste_that_is_not_used_gets_a_warning(load, text, gpu, message):
    with pytest.warns(UserWarning, match=rf"topo\.txt: .*{message}"):
        assert load(text, gpu).num_devices == 4


def test_driver_names():
    larger = {"kind": "V100-PCIe", "memory": 32 * 2**30, "reserve": 2406 * 2**20}
    assert device_entry("Tesla V100-PCIE-32GB") == larger
    assert device_entry("NVIDIA H100 80GB HBM3") == {"kind": "H100"}
    assert device_entry("NVIDIA GeForce RTX 4090") == {"kind": "RTX4090"}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts a stand-in for nvidia-smi first on the path."""

    def install(name="NVIDIA A100-SXM4-40GB", status=0, lanes="16 16 16 16"):
        (tmp_path / "lanes").write_text(lanes.replace(" ", "\n"))
        (tmp_path / "topo").write_text(MATRIX)
        (tmp_path / "query").write_text("".join(f"GPU-a{n}, {40000 + n}, 4, {name}\n" for n in range(4)))
        answer = "case $1 in topo) cat topo;; *width*) cat lanes;; *) cat query;; esac"
        script = f'#!/bin/sh\ncd "{tmp_path}"\n{answer}\nexit {status}\n'
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def test_local_gpus_follow_cuda_visible_devices(driver, monkeypatch):
    driver()
    assert (lp.load_cluster("Local").bandwidth / 1e9).tolist() == GIGABYTES
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a1, 0")
    cluster = lp.load_cluster("local")
    assert (cluster.reserve / 2**20).tolist() == [2768, 2768]
    assert (cluster.memory / 2**20).tolist() == [37233, 37232] and cluster.bandwidth[0, 1] == 80e9
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(lp.LaplacerError, match="names '7'"):
        lp.load_cluster("local")


def test_a_narrow_slot_slows_its_gpus_pcie_links_only(driver):
    driver(lanes="16 4 [N/A] 8")
    rates = lp.load_cluster("local").bandwidth / 1e9
    assert (rates[0, 1], rates[0, 2], rates[2, 1], rates[1, 2], rates[0, 3]) == (80, 24, 6, 6, 12)


def test_an_unknown_local_gpu_warns_and_a_failing_driver_is_reported(driver):
    driver("NVIDIA L20")
    with pytest.warns(UserWarning, match="L20 is not known"):
        assert lp.load_cluster("local").devices[0].kind == "NVIDIA L20"
    driver(status=9)
    with pytest.raises(lp.LaplacerError, match="failed"):
        lp.load_cluster("local")


def test_a_local_gpu_that_only_resembles_a_known_one_warns(driver):
    driver("NVIDIA H200 NVL")
    with pytest.warns(UserWarning, match="H200 NVL is not known, so a H200's is assumed"):
        device = lp.load_cluster("local").devices[0]
    assert (device.kind, device.flops) == ("NVIDIA H200 NVL", 67e12)
    with pytest.warns(UserWarning, match="size in gpu = 'A100-80G' is not used"):
        assert lp.load_cluster("local", gpu="A100-80G").memory[0] == 37232 * 2**20


def test_without_gpus_local_is_the_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5}, raising=False)
    cluster = lp.load_cluster("local")
    assert [device.kind for device in cluster.devices] == ["cpu"] * 3
    assert lp.place(chain(), cluster, "single").step_time == 4
