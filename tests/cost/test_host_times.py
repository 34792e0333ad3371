"""The host's time to issue each op."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import laplacer as lp
from laplacer.cost.host_times import GENERATED_SHARE, issue_seconds

A100 = lp.Cluster([{"kind": "A100"}])


class Block(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x).tanh() * 2 + 1).sum()


def block(batch=8, **options):
    return lp.trace(Block(16, 16), (torch.ones(batch, 16),), **options)


def test_an_op_takes_microseconds_whatever_its_size_and_an_input_takes_none():
    graph = block(training=True)
    issue = issue_seconds(graph, A100)
    assert np.array_equal(issue > 0, graph.bytes_moved > 0) and 5e-6 < issue[issue > 0].mean() < 60e-6
    assert np.array_equal(issue_seconds(block(4096, training=True), A100), issue)
    assert np.array_equal(issue_seconds(graph.split_batch(4), A100), np.tile(issue, 4))


def test_autograd_adds_to_it_and_compiling_saves_most():
    inference, training = (issue_seconds(block(training=mode), A100) for mode in (False, True))
    assert training[: len(inference)].sum() > inference.sum()
    assert issue_seconds(block(training=True, compiled=True), A100).sum() < training.sum() / 2


def test_generated_code_takes_the_measured_share_of_eagers_time():
    graph, share = block(training=True), GENERATED_SHARE["training"]
    eager, pair = issue_seconds(graph, A100), lp.load_cluster("2xA100")
    assert share < 1 and issue_seconds(graph, pair) == pytest.approx(share * eager)
    assert np.array_equal(issue_seconds(graph, pair, eager=True), eager)
    by_ops, by_modules = (lp.place(graph, pair, "single", granularity=each) for each in ("op", "module"))
    assert sum(by_ops.host_seconds) == pytest.approx(share * sum(by_modules.host_seconds))


def test_measured_times_and_unknown_devices_have_no_host():
    graph = block()
    measured = replace(graph, kind_seconds={"A100": np.ones(graph.num_ops)})
    assert not issue_seconds(measured, A100).any()
    assert issue_seconds(measured, lp.Cluster([{"kind": "H100"}])).any()
    for entry in ({}, {"kind": "mine", "flops": 1e13, "memory_bandwidth": 1e12}):
        assert not issue_seconds(graph, lp.Cluster([{"memory": 2**30, **entry}])).any()


def test_a_device_key_sets_the_hosts_speed_and_is_saved(tmp_path):
    graph = block()
    slow, fast, none = (
        lp.Cluster([{"kind": "A100", "host_overhead": time}]) for time in ("20 us", "5 us", 0)
    )
    assert issue_seconds(graph, slow) == pytest.approx(4 * issue_seconds(graph, fast))
    none.save(tmp_path / "none.yaml")
    assert not issue_seconds(graph, lp.load_cluster(tmp_path / "none.yaml")).any()
    assert slow.fingerprint == A100.fingerprint
