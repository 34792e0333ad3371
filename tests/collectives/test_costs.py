import json
import shutil
import subprocess
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from laplacer import Cluster, LaplacerError, load_cluster
from laplacer.collectives import Algorithm, choose, cost
from laplacer.collectives.schedules import schedule
from laplacer.timing import TaskGraph

LATENCY, PER_BYTE, OVERHEAD, ARITHMETIC = 7e-6, 1e-9, 1e-6, 2e-10
LINK = {"bandwidth": 1 / PER_BYTE, "latency": LATENCY}
RATES = {"overhead": OVERHEAD, "arithmetic": ARITHMETIC}
SIZES = [8, 3000, 2**22]
SYSTEM_PYTHON = "/usr/bin/python3"


def uniform(count, **link):
    return Cluster([{"count": count, "memory": 1e9}], LINK | link)


def hosts_of(hosts, each):
    devices = [{"count": each, "memory": 1e9, "host": host} for host in range(hosts)]
    return Cluster(devices, {"bandwidth": 2e10, "latency": 1e-6}, network=LINK)


def level(radix, n, combines, latency=LATENCY, per_byte=PER_BYTE):
    """One message end to end, and the other radix - 2 at the pace of the wire or of the parent."""
    receipt = OVERHEAD + combines * n * ARITHMETIC
    return OVERHEAD + n * per_byte + latency + receipt + (radix - 2) * max(n * per_byte, receipt)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(("radix", "height"), [(2, 1), (2, 6), (3, 3), (4, 2), (16, 1)])
def test_trees_cost_their_closed_forms(radix, height, n):
    cluster, tree = uniform(radix**height), Algorithm("knomial", radix)
    up, down = height * level(radix, n, True), height * level(radix, n, False)
    for collective, expected in (("reduce", up), ("broadcast", down), ("all_reduce", up + down)):
        assert cost(collective, n, cluster, tree, root=1, **RATES) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("ranks", [2, 5, 16])
def test_a_ring_costs_its_closed_form(ranks, n):
    expected = (ranks - 1) * (2 * (LATENCY + 2 * OVERHEAD) + (2 * PER_BYTE + ARITHMETIC) * n / ranks)
    assert cost("all_reduce", n, uniform(ranks), "ring", **RATES) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("n", SIZES)
def test_a_hierarchy_costs_its_two_levels_wherever_the_ranks_lie(n):
    expected = 3 * level(2, n, True, 1e-6, 1 / 2e10) + 2 * level(2, n, True)
    for devices in (None, np.random.default_rng(0).permutation(32)):
        seconds = cost("reduce", n, hosts_of(4, 8), "hierarchical", devices=devices, **RATES)
        assert seconds == pytest.approx(expected, rel=1e-9)


def test_segments_send_the_broadcast_down_while_the_reduce_climbs():
    n, segments = 2**20, 8
    seconds = cost("all_reduce", n, uniform(2), Algorithm("binomial", 2, n / segments), arithmetic=0)
    assert seconds == pytest.approx((segments + 1) * (LATENCY + n / segments * PER_BYTE), rel=1e-9)


def test_a_shared_link_carries_one_message_at_a_time():
    seconds = cost("all_reduce", 6e6, uniform(6, shared=True, latency=0), "ring", arithmetic=0)
    assert seconds == pytest.approx(2 * 5 * 6e6 * PER_BYTE)


def test_overhead_and_arithmetic_default_to_the_devices():
    cluster = Cluster([{"count": 2, "kind": "V100"}], LINK)
    expected = LATENCY + 2 * 5e-6 + 1e6 * (PER_BYTE + 3 / 900e9)
    assert cost("reduce", 1e6, cluster, "binomial") == pytest.approx(expected)


def test_one_rank_or_no_bytes_cost_nothing():
    assert cost("all_reduce", 1e6, uniform(4), "ring", devices=[2]) == 0
    assert choose("all_reduce", 0, uniform(4)).seconds == 0
    assert choose("all_reduce", 8, uniform(4), devices=[1]).seconds == 0


def test_the_chooser_follows_the_message_and_the_cluster():
    small = choose("reduce", 8, uniform(64), **RATES).algorithm
    assert small.name == "knomial" and small.radix > 2
    assert choose("all_reduce", 2**26, uniform(16), **RATES).algorithm.name == "ring"
    dealt = [0, 4, 1, 5, 2, 6, 3, 7]
    across = choose("all_reduce", 2**26, load_cluster("two-host"), devices=dealt, overhead=5e-6).algorithm
    assert across.name == "hierarchical" and across.segment_bytes < 2**26


@pytest.mark.parametrize("n", [8, 2**14, 2**24])
@pytest.mark.parametrize("collective", ["reduce", "broadcast", "all_reduce"])
def test_the_chooser_is_near_the_best_of_a_full_grid(collective, n):
    cluster = hosts_of(3, 4)
    shapes = [("ring", 2), *((name, k) for name in ("knomial", "hierarchical") for k in (2, 3, 4, 8, 12))]
    segments = [None, *(n / 2**i for i in range(1, 7) if n / 2**i >= 1024)]
    best = min(cost(collective, n, cluster, Algorithm(*s, cut), **RATES) for s in shapes for cut in segments)
    choice = choose(collective, n, cluster, **RATES)
    assert choice.seconds == cost(collective, n, cluster, choice.algorithm, **RATES)
    assert choice.seconds <= 1.02 * best


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": [0, 0]}, "a device of its own"),
        ({"devices": [0, 9]}, "device = 9"),
        ({"overhead": -1}, "overhead = -1"),
        ({"among": []}, "Name one or more"),
        ({"among": ["tree"]}, "no algorithm 'tree'"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(LaplacerError, match=words):
        choose("reduce", 8, uniform(4), **options)


def test_the_event_kernel_matches_its_plain_twin():
    rng, count, tasks = np.random.default_rng(0), 120, TaskGraph()
    hold, delay, held = rng.random(count), rng.random(count), rng.integers(-1, 9, (3, count))
    waits = [sorted(rng.choice(count, 2, replace=False)) for _ in range(200)]
    tasks.add(hold, *held, delay=delay)
    tasks.chain(*np.transpose(waits))
    finish, free, before = {}, {}, [[a for a, b in waits if b == task] for task in range(count)]
    while len(finish) < count:
        ready, task = min(
            (max((finish[a] for a in before[task]), default=0), task)
            for task in range(count)
            if task not in finish and all(a in finish for a in before[task])
        )
        resources = [resource for resource in held[:, task] if resource >= 0]
        start = max([ready, *(free.get(resource, 0) for resource in resources)])
        free |= dict.fromkeys(resources, start + hold[task])
        finish[task] = start + hold[task] + delay[task]
    assert tasks.run()[1].tolist() == [finish[task] for task in range(count)]


def test_contended_costs_agree_with_simgrid():
    """SimGrid shares a link among its flows and we queue them. The last one ends at the same time."""
    probe = [SYSTEM_PYTHON, "-c", "import simgrid"]
    if not shutil.which(SYSTEM_PYTHON) or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip(f"{SYSTEM_PYTHON} cannot import simgrid: apt install python3-simgrid")
    n, flat, bus = 6_000_000, Algorithm("knomial", 6), uniform(6, shared=True, latency=0)
    cases = {
        "five senders on a bus": ("reduce", uniform(6, shared=True), flat, 0),
        "five receivers on a bus": ("broadcast", uniform(6, shared=True), flat, 0),
        "a tree on a bus": ("all_reduce", bus, "binomial", 0),
        "a ring on a bus": ("all_reduce", bus, "ring", 0),
        "three senders behind one network card": ("reduce", hosts_of(2, 3), flat, 0),
        "a free ring, with arithmetic": ("all_reduce", uniform(6), "ring", ARITHMETIC),
    }
    described, ours = {}, {}
    for name, (collective, cluster, algorithm, arithmetic) in cases.items():
        messages = schedule(collective, n, cluster.host_of, algorithm)
        wiring = cluster.link_of, cluster.bandwidth, cluster.latency
        described[name] = {
            "ranks": 6,
            "size": n // messages.pieces,
            "arithmetic": arithmetic,
            "messages": np.transpose(
                [messages.step, messages.source, messages.target, messages.combines]
            ).tolist(),
            "routes": [
                [*pair, *(array[pair].item() for array in wiring)] for pair in permutations(range(6), 2)
            ],
        }
        ours[name] = cost(collective, n, cluster, algorithm, arithmetic=arithmetic)
    command = [SYSTEM_PYTHON, Path(__file__).with_name("simgrid_replay.py")]
    replay = subprocess.run(command, input=json.dumps(described), capture_output=True, text=True, timeout=60)
    assert replay.returncode == 0, replay.stderr
    assert ours == pytest.approx(json.loads(replay.stdout), rel=1e-6)
