"""NCCL's times in closed form, and where they replace the cost of single messages."""

from itertools import product

import numpy as np
import pytest

import laplacer as lp
from laplacer.collectives import Algorithm, choose, cost, nccl_seconds
from laplacer.collectives.costing import Fabric
from laplacer.collectives.nccl import RING_COLLECTIVES
from laplacer.collectives.schedules import ALGORITHMS, COLLECTIVES, schedule
from laplacer.collectives.wires import wires_of
from laplacer.problem.arrays import ints
from laplacer.problem.hardware import KINDS
from laplacer.timing import TaskGraph


def booked(cluster, groups, nbytes, algorithm="ring"):
    """When the last of several all-reduces that start together ends."""
    tasks, fabric = TaskGraph(), Fabric(cluster)
    for devices in map(ints, groups):
        messages = schedule("all_reduce", nbytes, cluster.host_of[devices].tolist(), algorithm)
        fabric.book(tasks, messages, nbytes, devices)
    return tasks.run()[1].max()


@pytest.mark.parametrize(
    ("name", "mebibytes", "microseconds"),
    [
        ("8xA100", 4, 96),
        ("8xA100", 1024, 8193),
        ("3xA100", 64, 500),
        ("8xH100", 16, 119),
        ("4xH100", 64, 318),
        ("4xH100-PCIe-nvlink", 64, 2063),
    ],
)
def test_all_reduce_is_near_timings_that_the_fit_did_not_see(name, mebibytes, microseconds):
    """They are from VIA-Research/vTrain (A100) and microsoft/vidur (H100), both under the MIT licence."""
    choice = choose("all_reduce", mebibytes * 2**20, lp.load_cluster(name))
    assert choice.seconds == pytest.approx(microseconds * 1e-6, rel=0.2)


@pytest.mark.parametrize(
    ("name", "devices", "gigabytes", "medium"),
    [
        ("8xA100", range(3), 240, "nvlink"),
        ("4xA100", range(4), 240, "nvlink"),
        ("4xA100", range(2), 80, "nvlink"),
        ("8xV100", range(8), 135, "nvlink"),
        ("8xV100", range(3), 45, "nvlink"),
        ("8xV100", (0, 5), 12, "pcie"),
        ("8xMI300X", range(8), 336, "nvlink"),
        ("8xA100-pcie", range(8), 24, "pcie"),
        ("4xRTX3090-nvlink", range(2), 48, "nvlink"),
        ("4xRTX3090-nvlink", range(4), 24, "pcie"),
    ],
)
def test_a_group_fills_all_the_nvlinks_between_its_devices(name, devices, gigabytes, medium):
    local = wires_of(lp.load_cluster(name), tuple(devices)).local
    assert (local.rate / 1e9, local.medium) == (pytest.approx(gigabytes), medium)


@pytest.mark.parametrize("kind", ["A100", "RTX3090", "L40S", "generic"])
@pytest.mark.parametrize(("shared", "rate"), [(False, 24e9), (True, 6e9)])
def test_pcie_links_of_their_own_do_not_add_up_and_a_shared_one_is_split(kind, shared, rate):
    cluster = lp.Cluster([{"count": 4, "kind": kind, "memory": 1e9}], {"bandwidth": 24e9, "shared": shared})
    assert wires_of(cluster, (0, 1, 2, 3)).local.rate == rate


@pytest.mark.parametrize("kind", KINDS)
def test_time_grows_with_size_and_never_beats_a_devices_or_a_hosts_links(kind):
    sheet, sizes = KINDS[kind], 4.0 ** np.arange(1, 19)
    ports = max(sheet.nvlinks * sheet.nvlink_bandwidth, 64e9)
    for count in (2, 8, 24):
        cluster, hosts = lp.load_cluster(f"{count}x{kind}", network=10e9), -(-count // 8)
        for collective in RING_COLLECTIVES:
            seconds = np.array([nccl_seconds(collective, size, cluster) for size in sizes])
            passes = 2 if collective == "all_reduce" else 1
            assert (np.diff(seconds) > 0).all()
            assert (seconds > sizes * (count - 1) / count / ports).all()
            assert (seconds > sizes * passes * (hosts - 1) / hosts / 10e9).all()


def test_a_slow_links_latency_counts_for_every_hop():
    cluster = lp.Cluster([{"count": 4, "kind": "T4"}], {"bandwidth": 12e9, "latency": 1e-3})
    assert nccl_seconds("all_reduce", 8, cluster) == pytest.approx(6e-3, rel=0.01)


def test_a_tree_keeps_a_small_all_reduce_quick_over_many_hosts():
    cluster = lp.load_cluster("1024xH100")
    assert choose("all_reduce", 1024, cluster).seconds < nccl_seconds("all_gather", 1024, cluster) / 5


def test_a_send_is_its_links_latency_and_rate():
    assert nccl_seconds("send", 24e6, lp.load_cluster("2xL4")) == pytest.approx(1.01e-3)


@pytest.mark.parametrize("name", ["8xH100", "8xRTX4090", "two-host"])
@pytest.mark.parametrize("nbytes", [8, 2**26])
def test_cost_choose_and_booking_agree_and_no_tree_is_faster(name, nbytes):
    cluster = lp.load_cluster(name)
    seconds = nccl_seconds("all_reduce", nbytes, cluster)
    assert choose("all_reduce", nbytes, cluster) == (Algorithm("ring"), seconds)
    assert cost("all_reduce", nbytes, cluster, "ring") == seconds
    assert booked(cluster, [range(8)], nbytes) == pytest.approx(seconds)
    assert choose("all_reduce", nbytes, cluster, among=["knomial", "hierarchical"]).seconds > seconds


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("segment_bytes", [None, 10])
def test_a_schedule_shows_whether_it_is_a_rings_all_reduce(ranks, segment_bytes):
    for collective, name in product(COLLECTIVES, ALGORITHMS):
        messages = schedule(collective, 240, [0] * ranks, Algorithm(name, 2, segment_bytes))
        assert messages.is_all_reduce == (collective == "all_reduce")
        assert not messages.is_all_reduce or messages.starts_on_all_ranks == (name == "ring")


def test_groups_queue_on_a_network_card_that_they_share():
    groups = [(0, 8), (1, 9)]
    one_card, eight_cards = lp.load_cluster("16xH100", network=10e9), lp.load_cluster("16xH100")
    assert booked(one_card, groups, 2**30) == pytest.approx(2 * booked(one_card, groups[:1], 2**30), rel=0.01)
    assert booked(eight_cards, groups, 2**30) == booked(eight_cards, groups[:1], 2**30)


@pytest.mark.parametrize("stated", [{"overhead": 5e-6}, {"arithmetic": 3 / 900e9}])
def test_a_stated_overhead_or_arithmetic_asks_for_the_messages_cost(stated):
    cluster = lp.Cluster([{"count": 4, "kind": "V100"}], {"bandwidth": 1e10, "latency": 1e-5})
    by_formula = 3 * (2 * 1e-5 + 4 * 5e-6 + (2 / 1e10 + 3 / 900e9) * 1e6)
    assert cost("all_reduce", 4e6, cluster, "ring", **stated) == pytest.approx(by_formula)


def test_replicas_are_charged_nccls_time():
    cluster = lp.load_cluster("8xH100")
    plan = lp.place(lp.load_graph("vgg16"), cluster, "single", lp.Budget(evaluations=20), replicas=8)
    assert plan.reduction.algorithm == "ring"
    whole_bucket = nccl_seconds("all_reduce", plan.reduction.bucket_bytes, cluster)
    assert 0 < plan.details["reduction_tail_seconds"] <= whole_bucket * 1.001


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"collective": "allgather"}, "Did you mean 'all_gather'"),
        ({"collective": "send"}, "a send has 4 devices"),
        ({"nbytes": float("nan")}, "nbytes = nan"),
        ({"devices": [0, 4]}, "device = 4"),
        ({"cluster": "4xL4"}, "cluster is a str"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(lp.LaplacerError, match=message):
        nccl_seconds(
            **{"collective": "all_reduce", "nbytes": 8, "cluster": lp.load_cluster("4xL4")} | arguments
        )
