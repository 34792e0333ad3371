import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small_models import MODELS, build
from torch import nn

import laplacer as lp
from laplacer.cli import main
from laplacer.runtime import execution, measure_link, profile, profiling, stopwatch


@pytest.mark.parametrize("name", MODELS)
def test_every_op_gets_a_time_and_the_graph_stays_the_same(name):
    model, draw = build(name)
    args, kwargs = draw()
    seed = torch.get_rng_state()
    graph = profile(model, args, kwargs, training=True, repeats=1)
    assert graph.fingerprint == lp.trace(model, args, kwargs, training=True).fingerprint
    assert (graph.seconds[~np.isin(graph.op_types, ["input", "resident"])] > 0).all()
    assert torch.equal(seed, torch.get_rng_state()) and all(w.grad is None for w in model.parameters())


def test_each_distinct_op_and_shape_is_timed_once(monkeypatch):
    timed = itertools.count(1)
    monkeypatch.setattr(profiling, "_time_ops", lambda *_: next(timed))
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    graph = profile(model, torch.zeros(3, 4), kind="mine")
    assert graph.kind_seconds["mine"].tolist() == [0, 1, 2, 1, 2, 3] and np.isnan(graph.seconds[1:]).all()


def test_like_ops_are_timed_on_operands_of_their_own_on_all_devices_at_once(monkeypatch):
    clock, weights = SimpleNamespace(now=0.0), {}

    class Slow(execution.Watcher):
        def after(self, task, tensors):
            if task.device == 0:
                clock.now += 1e-4
            weights.setdefault(threading.get_ident(), set()).add(tensors[task.op.state()[0]].data_ptr())

    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    with execution.watched(Slow()):
        graph = profile(model, torch.zeros(2, 4), device=["cpu:0", "cpu:1"])
    assert graph.seconds == pytest.approx([0, 1e-4, 1e-4, 1e-4])
    assert [len(seen) for seen in weights.values()] == [3, 3]


def test_an_op_that_cannot_run_on_random_inputs_keeps_its_roofline_time():
    class Halve(nn.Module):
        def forward(self, a, b):
            return (a // b).float()

    with pytest.warns(UserWarning, match="1 of 2 distinct ops"):
        graph = profile(Halve(), (torch.ones(2, dtype=torch.long),) * 2)
    assert np.isnan(graph.seconds).tolist() == [False, False, True, False]


def test_a_link_is_fitted_from_a_small_and_a_large_copy(monkeypatch):
    clock, send = SimpleNamespace(now=0.0), lp.runtime.threads.ThreadTransport.send

    def slow_send(self, copy, tensor):
        clock.now += 1e-5 + tensor.nbytes / 2e9
        send(self, copy, tensor)

    monkeypatch.setattr(lp.runtime.threads.ThreadTransport, "send", slow_send)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    link = measure_link("cpu:0", "cpu:1", repeats=1)
    assert link == pytest.approx({"latency": 1e-5, "bandwidth": 2e9}, rel=1e-3)


def test_the_profile_verb_writes_a_graph_and_a_link_that_can_be_placed(tmp_path, capsys):
    assert main(["profile", "graph=small_models:profiled", "device=cpu", "repeats=1", f"out={tmp_path}"]) == 0
    cluster = tmp_path / "cluster.yaml"
    cluster.write_text("devices: [{count: 2, memory: 1 GiB}]\n" + (tmp_path / "link.yaml").read_text())
    graph = lp.load_graph(tmp_path / "graph.json.gz")
    assert lp.place(graph, lp.load_cluster(cluster), "single").step_time == pytest.approx(graph.seconds.sum())
    assert main(["profile", f"graph={tmp_path / 'graph.json.gz'}", "device=cpu", "repeats=1"]) == 1
    assert "needs a model" in capsys.readouterr().err


def test_tf32_is_set_for_recurrent_layers_too_and_put_back():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = [backend.fp32_precision for backend in backends]
    with profiling.kernels_as_traced(tf32=False):
        assert [backend.fp32_precision for backend in backends] == ["ieee"] * 3
    assert [backend.fp32_precision for backend in backends] == before
