"""The script behind `make test-gpu` reaches into the runtime, so this runs that part of it on the CPU."""

from pathlib import Path

import torch

import laplacer as lp


def test_each_op_of_a_placed_model_is_labelled_for_the_profiler(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gpu_accuracy import kernel_seconds

    labels, record = [], torch.profiler.record_function
    monkeypatch.setattr(torch.profiler, "record_function", lambda name: labels.append(name) or record(name))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.ones(2, 4)
    graph = lp.trace(model, (x,), training=False)
    placed = lp.apply(model, lp.place(graph, lp.load_cluster("1xA100"), "single"), ["cpu"])
    kernel_seconds(lambda: placed(x))
    assert sorted(labels) == sorted(f"op {name}" for name in graph.op_names)
