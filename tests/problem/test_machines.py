"""Any count of any known GPU is a cluster."""

import numpy as np
import pytest

import laplacer as lp
from laplacer.cli import main
from laplacer.problem.hardware import KINDS


def leaving_rate(cluster, host):
    """The sum over the distinct links that leave a host."""
    pairs = np.ix_(cluster.host_of == host, cluster.host_of != host)
    return sum(dict(zip(cluster.link_of[pairs].flat, cluster.bandwidth[pairs].flat, strict=True)).values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_makes_hosts_of_eight_that_survive_a_file(kind, tmp_path):
    for wiring in ("", "-pcie", "-nvlink")[: 3 if KINDS[kind].nvlinks else 2]:
        for count in (2, 3, 4, 7, 17):
            cluster = lp.load_cluster(f"{count}x{kind}{wiring}")
            assert cluster.host_of.tolist() == [device // 8 for device in range(count)]
        cluster.save(tmp_path / "c.yaml")
        assert lp.load_cluster(tmp_path / "c.yaml").fingerprint == cluster.fingerprint


@pytest.mark.parametrize(
    ("name", "gigabytes_from_first"),
    [
        ("2xH100", [370.8]),
        ("4xH100", [123.6] * 3),
        ("4xB200", [720] * 3),
        ("2xV100", [45]),
        ("8xV100", [22.5, 22.5, 45, 45, 12, 12, 12]),
        ("3xMI300X", [48, 48]),
        ("4xA6000", [24, 24, 24]),
        ("4xA6000-nvlink", [48, 24, 24]),
        ("3xA100-80GB-PCIe-nvlink", [240, 24]),
        ("9xH200-pcie", [48] * 7 + [12.5]),
    ],
)
def test_wiring(name, gigabytes_from_first):
    assert lp.load_cluster(name).bandwidth[0, 1:] / 1e9 == pytest.approx(gigabytes_from_first)


@pytest.mark.parametrize(
    ("name", "network", "of_a_host", "of_a_send"),
    [
        ("256xA100-80GB", "800 Gbit/s", 100e9, 25e9),
        ("16xA100", 12e9, 12e9, 12e9),
        ("16xH100", None, 400e9, 50e9),
        ("16xT4", "8 Tbit/s", 128e9, 16e9),
        ("two-host", "400 Gbit/s", 50e9, 25e9),
    ],
)
def test_network_is_a_hosts_total_and_no_send_beats_its_pcie_link(name, network, of_a_host, of_a_send):
    cluster = lp.load_cluster(name, network=network)
    assert (leaving_rate(cluster, 1), cluster.bandwidth[0, -1]) == (of_a_host, of_a_send)


def test_one_host_takes_a_network_so_that_a_sweep_over_counts_can_give_one():
    assert lp.load_cluster("8xH100", network="1 GB/s").fingerprint == lp.load_cluster("8xH100").fingerprint


def test_the_largest_cluster_has_a_short_description():
    cluster = lp.load_cluster("1024xH100")
    assert cluster.host_of[-1] == 127 and len(str(cluster.to_dict())) < 300_000


@pytest.mark.parametrize(
    ("name", "network", "message"),
    [
        ("1025xH100", None, "Give 1 to 1,024"),
        ("0xH100", None, "Give 1 to 1,024"),
        ("16xH100", "800G", "network = '800G': G could be bits or bytes"),
        ("16xH100", -1, "network = -1"),
        ("local", "1 GB/s", "is for a preset"),
        ("mine.yaml", "1 GB/s", "is for a preset"),
    ],
)
def test_refusals(name, network, message):
    with pytest.raises(lp.LaplacerError, match=message):
        lp.load_cluster(name, network=network)


def test_a_network_without_a_unit_gets_a_warning():
    with pytest.warns(UserWarning, match="network = 800 has no unit"):
        lp.load_cluster("16xH100", network=800)


def test_the_command_line_takes_a_network(tmp_path):
    place = ["place", "graph=vgg16", "cluster=16xL4", "network=25 Gbit/s", "placer=single", "report=false"]
    assert main([*place, f"out={tmp_path / 'a'}"]) == 0
    assert main(["evaluate", f"plan={tmp_path / 'a'}", "network=1GB/s", f"out={tmp_path / 'b'}"]) == 0
    for folder, network in (("a", "25 Gbit/s"), ("b", "1 GB/s")):
        stored = lp.load_plan(tmp_path / folder / "plan.json").cluster_fingerprint
        assert stored == lp.load_cluster("16xL4", network=network).fingerprint
