"""Fitting a device's keys. No test here has a GPU: its timings are simulated."""

import numpy as np
import pytest
import torch

import laplacer as lp
from laplacer.fidelity import example_ops as ops
from laplacer.fidelity.calibration import calibrate, probe_ops
from laplacer.fidelity.probes import host_overhead

RATES = {"flops": 3e13, "half_flops": 1.7e14, "memory_bandwidth": 8e11, "launch_overhead": 9e-6}


@pytest.mark.parametrize("kind", ["NVIDIA A100-SXM4-40GB", "NVIDIA RTX A5000"])
def test_a_fit_to_noisy_timings_predicts_ops_that_were_not_timed(kind):
    real, probes = lp.Cluster([{"kind": kind, "memory": 2**34, **RATES}]), probe_ops(4096)
    noise = np.random.default_rng(0).normal(1, 0.03, len(probes))
    keys, error = calibrate(kind, probes, ops.seconds_of(probes, real) * noise)
    assert keys == pytest.approx(RATES, rel=0.08) and 0.005 < error < 0.05
    others = [
        ops.attention(4, 2048, 16, 16, 64, "float16"),
        *ops.over_rows("softmax", (4096, 512), "float32"),
    ]
    fitted = lp.Cluster([{"kind": kind, "memory": 2**34, **keys}])
    assert ops.seconds_of(others, fitted) == pytest.approx(ops.seconds_of(others, real), rel=0.08)


def test_the_hosts_overhead_follows_the_time_of_a_tiny_step(monkeypatch):
    found = []
    for seconds in (0.05, 0.1):
        monkeypatch.setattr("laplacer.fidelity.probes._cpu_seconds", lambda step, seconds=seconds: seconds)
        found.append(host_overhead(torch.device("cpu"), repeats=1))
    assert found[1] == pytest.approx(2 * found[0]) and 1e-6 < found[0] < 1e-4


@pytest.mark.gpu
def test_a_real_gpu_is_fitted():
    from laplacer.fidelity.probes import fitted_device

    entry, error = fitted_device(torch.device("cuda", 0), None, repeats=3)
    assert error < 0.2 and 1e-6 < entry["host_overhead"] < 1e-4 and lp.Cluster([entry]).devices[0].datasheet
