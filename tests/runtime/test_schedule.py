import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from small_models import build, random_plan

import laplacer as lp
from laplacer.runtime import execution
from laplacer.runtime.matching import state_devices
from laplacer.runtime.schedule import Transfer, schedule
from laplacer.runtime.scheduled_call import ScheduledCall
from laplacer.sources.tracing.calls import Call


def peak_bytes(model, args, graph, plan, monkeypatch):
    """The most that each device really holds after an op, with the copies that are on their way."""
    state = np.bincount(plan.resolve(graph)[0][graph.group_of], graph.state_bytes, plan.num_devices)
    monkeypatch.setattr(lp.runtime.devices, "ThreadTransport", lp.runtime.devices.StreamTransport)
    peaks, alive, send = np.zeros(plan.num_devices), {}, lp.runtime.devices.StreamTransport.send

    def note(device, value, tensor):
        key = id(tensor)
        alive[key] = device, value, weakref.ref(tensor, lambda _: alive.pop(key, None))

    def noted_send(self, copy, tensor):
        send(self, copy, tensor)
        note(copy.target, copy.value, self._in_flight[copy.number][0])

    class Memory(execution.Watcher):
        def after(self, task, tensors):
            # A plan counts a weight's gradient as state, not as the tensor that it briefly is.
            brief = set(task.drops) & set(task.op.results)
            for value in set(task.op.outputs()) - brief:
                note(task.device, value, tensors[value])
            held = sum(value.layout.nbytes for device, value, _ in alive.values() if device == task.device)
            peaks[task.device] = max(peaks[task.device], held)

    monkeypatch.setattr(lp.runtime.devices.StreamTransport, "send", noted_send)
    placed = lp.apply(model, plan, [f"cpu:{device}" for device in range(plan.num_devices)])
    with execution.watched(Memory()):
        (placed.step if graph.backward.any() else placed)(*args)
    assert not alive
    return peaks + state


@pytest.mark.filterwarnings("error:this call needs")
@pytest.mark.parametrize("name", ["resnet", "lstm"])
def test_a_step_with_no_memory_to_spare_stays_within_the_plan(name, monkeypatch):
    model, draw = build(name)
    args, _ = draw()
    graph = lp.trace(model, args, training=True)
    plan = random_plan(graph, 3)
    peaks = peak_bytes(model, args, graph, replace(plan, device_memory=plan.peak_memory), monkeypatch)
    assert (peaks <= plan.peak_memory).all()


def test_a_call_that_outgrows_its_plan_is_warned_of():
    model, x = torch.nn.Dropout().eval(), torch.ones(256)
    placed = lp.apply(model, lp.place(lp.trace(model, x), lp.Cluster([{"memory": 1024}]), "single"), ["cpu"])
    with pytest.warns(UserWarning, match=r"needs 1.00 KiB more than device 0"):
        placed.train()(x)


class Fan(torch.nn.Module):
    def forward(self, x):
        return torch.stack([part.sum() for part in [x * factor for factor in range(2, 10)]])


@pytest.mark.parametrize(("memory", "held"), [(4100, 1), (12_100, 3), (1e6, 8)])
def test_copies_start_as_early_as_the_targets_memory_allows(memory, held, monkeypatch):
    args = (torch.ones(1000),)
    graph = lp.trace(Fan(), args)
    cluster = lp.Cluster([{"memory": 1e6}, {"memory": memory}], {"bandwidth": 1e9})
    plan = lp.Simulator(graph, cluster).plan(np.isin(graph.op_types, ["sum", "stack"]).astype(int))
    assert peak_bytes(Fan(), args, graph, plan, monkeypatch)[1] // 4000 == held


@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_runtime_makes_the_copies_that_were_simulated(microbatches):
    model = torch.nn.Sequential(
        *(layer for _ in range(3) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
    )
    x = torch.randn(4, 8)
    graph = lp.trace(model, x)
    simulator = lp.Simulator(
        graph, lp.Cluster([{"count": 3, "kind": "V100"}], {"bandwidth": 1e9}), microbatches
    )
    assignment = np.arange(graph.num_groups) % 3
    copies, split = simulator.timeline(assignment).transfers, simulator.graph
    producers = split.tensor_producer[copies.tensor]
    names, parts = np.array(split.op_names)[producers], producers // graph.num_ops
    planned = zip(names, parts, split.tensor_bytes[copies.tensor], copies.source, copies.target, strict=True)

    plan = simulator.plan(assignment)
    scheduled = ScheduledCall(model, Call.of(model, x, None), False, plan, state_devices(model, plan))
    made = [
        each.copy
        for each in scheduled.instructions
        if isinstance(each, Transfer) and each.action == "receive"
    ]
    assert len(made) == 6 * microbatches
    assert list(planned) == [
        (copy.value.producer.name, copy.microbatch, copy.value.layout.nbytes, copy.source, copy.target)
        for copy in made
    ]


def test_scheduling_takes_no_memory_for_each_op_on_each_device():
    model, x = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(300))), torch.ones(2)
    graph = lp.trace(model, x)
    cluster = lp.Cluster(
        [{"count": 1024, "memory": 1e9, "flops": 1e12, "memory_bandwidth": 1e9}], {"bandwidth": 1e9}
    )
    plan = lp.Simulator(graph, cluster).plan(np.arange(graph.num_groups) * 3)
    tasks = ScheduledCall(model, Call.of(model, x, None), False, plan, {}).tasks
    tracemalloc.start()
    schedule(tasks, plan.device_memory)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1024 * 300 / 2
