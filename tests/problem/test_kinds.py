"""A GPU's name means the same as a `kind`, as `gpu=` and in a preset."""

from dataclasses import replace

import pytest
from instances import chain

import laplacer as lp
from laplacer.problem.kinds import measured_kinds


@pytest.fixture(params=["kind", "gpu", "preset"])
def device_named(request, tmp_path):
    (path := tmp_path / "topo.txt").write_text("\tGPU0\nGPU0\t X \n")
    read = {
        "kind": lambda name: lp.Cluster([{"kind": name}]),
        "gpu": lambda name: lp.load_cluster(path, gpu=name),
        "preset": lambda name: lp.load_cluster(f"1x{name}"),
    }[request.param]

    def with_whole_memory(name):
        cluster = read(name)
        assert 0 < cluster.reserve[0] < 0.2 * cluster.memory[0]
        return replace(cluster.devices[0], memory=cluster.memory[0] + cluster.reserve[0])

    return with_whole_memory


@pytest.mark.parametrize(
    ("name", "kind", "gibibytes", "gigabytes_per_second"),
    [
        ("NVIDIA H100 80GB HBM3", "H100", 81559 / 1024, 3350),
        ("NVIDIA H100 PCIe", "H100-PCIe", 81559 / 1024, 2000),
        ("h100_sxm5", "H100", 81559 / 1024, 3350),
        ("NVIDIA A100-SXM4-40GB", "A100", 40, 1555),
        ("NVIDIA A100-SXM4-80GB", "A100-80GB", 80, 2039),
        ("NVIDIA A100-PCIE-40GB", "A100-PCIe", 40, 1555),
        ("NVIDIA A100 80GB PCIe", "A100-80GB", 80, 1935),
        ("a100 80g", "A100-80GB", 80, 2039),
        ("A100 [80 GiB]", "A100-80GB", 80, 2039),
        ("A100, 81920 MiB", "A100-80GB", 80, 2039),
        ("A100-48GB", "A100", 48, 1555),
        ("Tesla V100-PCIE-32GB", "V100-PCIe", 32, 900),
        ("Tesla V100-SXM2-32GB-LS", "V100", 32, 900),
        ("Tesla V100-SXM2-16GB-N", "V100", 16, 900),
        ("Tesla V100-DGXS-32GB", "V100", 32, 900),
        ("NVIDIA A100-PG509-200", "A100", 40, 1555),
        ("NVIDIA Ampere A100", "A100", 40, 1555),
        ("gpu:a100", "A100", 40, 1555),
        ("HGX H100", "H100", 81559 / 1024, 3350),
        ("RTX 4090 Founders Edition", "RTX4090", 24564 / 1024, 1008),
        ("32GB V100", "V100", 32, 900),
        ("Tesla T4", "T4", 15, 320),
        ("T4 16GB", "T4", 15, 320),
        ("NVIDIA H200", "H200", 143771 / 1024, 4800),
        ("H200 SXM 141GB HBM3e", "H200", 143771 / 1024, 4800),
        ("NVIDIA B200", "B200", 183359 / 1024, 8000),
        ("NVIDIA H100 NVL", "H100-NVL", 95830 / 1024, 3900),
        ("NVIDIA GH200 480GB", "GH200", 97871 / 1024, 4000),
        ("NVIDIA L4", "L4", 23034 / 1024, 300),
        ("NVIDIA L40S", "L40S", 46068 / 1024, 864),
        ("NVIDIA A10G", "A10G", 23028 / 1024, 600),
        ("NVIDIA A40", "A40", 46068 / 1024, 696),
        ("NVIDIA RTX A6000", "A6000", 49140 / 1024, 768),
        ("NVIDIA GeForce RTX 5090", "RTX5090", 32607 / 1024, 1792),
        ("NVIDIA GeForce RTX 2080 Ti", "RTX2080Ti", 11, 616),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "RTX3080Ti-Laptop", 16, 512),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX-PRO-6000", 97887 / 1024, 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX-PRO-6000-MaxQ", 97887 / 1024, 1792),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000-Server", 97887 / 1024, 1597),
        ("NVIDIA TITAN RTX", "TITAN-RTX", 24, 672),
        ("NVIDIA TITAN Xp", "TITAN-Xp", 12, 548),
        ("Tesla P100-PCIE-16GB", "P100-PCIe", 16, 732),
        ("AMD Instinct MI300X", "MI300X", 196592 / 1024, 5300),
        ("NVIDIA GeForce RTX 4090", "RTX4090", 24564 / 1024, 1008),
        ("3090", "RTX3090", 24, 936),
        ("ＲＴＸ ３０９０", "RTX3090", 24, 936),
    ],
)
def test_known_names(device_named, name, kind, gibibytes, gigabytes_per_second):
    device = device_named(name)
    assert (device.kind, device.memory) == (kind, gibibytes * 2**30)
    assert device.memory_bandwidth == gigabytes_per_second * 1e9


@pytest.mark.parametrize(
    "name",
    [
        *("NVIDIA GeForce RTX 3090 Ti", "RTX3090Ti", "RTX 4090 Laptop GPU", "RTX4090D", "RTX 5090 D"),
        *("NVIDIA A10", "NVIDIA A800-SXM4-80GB", "NVIDIA RTX A1000", "GRID A100-4C"),
        *("NVIDIA H200 NVL", "GB200", "H20", "T400 4GB", "T4G", "Tesla V100S-PCIE-32GB", "NVIDIA L40"),
        *("Tesla P100-SXM2-16GB", "RTX 3080 Ti", "RTX 6000 Ada", "MI250X", "MI300A", "TITAN V", "RTX A4000"),
    ],
)
def test_another_gpu_is_neither_taken_for_a_known_one_nor_offered_one(device_named, name):
    with pytest.raises(lp.LaplacerError, match="is not known") as refusal:
        device_named(name)
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize(
    "name", ["A100-80", "A100 80GB 40GB", "A100-0GB", "A100 3g", "A100 80M", "A100 80Gbit", "A100 or H100"]
)
def test_a_name_that_is_only_partly_understood_is_refused(device_named, name):
    with pytest.raises(lp.LaplacerError):
        device_named(name)


def test_a_mistyped_name_gets_a_kind_of_its_own_family(device_named):
    with pytest.raises(lp.LaplacerError, match=r"(?i)Did you mean '(\dx)?H100-PCIe'"):
        device_named("NVIDIA H100 PCI")


def test_a_long_name_with_figures_of_its_own_takes_none_from_the_datasheet():
    entry = {"kind": "Tesla T4", "memory": 1e9, "flops": 1e12, "memory_bandwidth": 1e11}
    (device,) = lp.Cluster([entry]).devices
    assert (device.kind, device.half_flops, device.launch_overhead) == ("Tesla T4", None, 0)


def test_times_measured_under_a_long_name_apply_to_the_device_of_that_name():
    graph = replace(chain(2), kind_seconds={"Tesla V100-SXM2-32GB": [3.0, 4.0], "V100": [1.0, 1.0]})
    cluster = lp.Cluster([{"kind": "Tesla V100-SXM2-32GB", "memory": "30 GiB"}])
    assert cluster.devices[0].flops == 15.7e12
    assert lp.place(graph, cluster, "single").step_time == 7


def test_measured_times_go_by_the_own_name_first_and_then_by_the_gpu():
    assert measured_kinds("T4", 8.1e12, ["Tesla T4", "t4", "T400"]) == ["t4"]
    assert measured_kinds("T4", 8.1e12, ["Tesla T4", "T400"]) == ["Tesla T4"]
    assert measured_kinds("Tesla T4", 1e12, ["T4"]) == []


@pytest.mark.parametrize(
    ("name", "preset"),
    [("8 x NVIDIA H100 80GB HBM3", "8xH100-nvlink"), ("4xTesla V100-PCIE-16GB", "4xV100-pcie")],
)
def test_a_preset_under_a_long_name_is_the_same_cluster(name, preset):
    assert lp.load_cluster(name).fingerprint == lp.load_cluster(preset).fingerprint


def test_a_preset_takes_a_size_and_an_odd_count():
    cluster = lp.load_cluster("3xV100-32G-pcie")
    assert (cluster.memory + cluster.reserve).tolist() == [32 * 2**30] * 3
    assert (cluster.devices[2].kind, cluster.bandwidth[2, 0]) == ("V100-PCIe", 12e9)


@pytest.mark.parametrize("name", ["4xT4-nvlink", "2xRTX4090-nvlink", "4xV100-PCIe-nvlink"])
def test_a_preset_invents_no_nvlink(name):
    with pytest.raises(lp.LaplacerError, match="has no NVLink"):
        lp.load_cluster(name)
