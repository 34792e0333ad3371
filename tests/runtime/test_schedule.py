from dataclasses import replace

import numpy as np
import pytest
import torch
from small_models import build, random_plan

import laplacer as lp
from laplacer.runtime import execution
from laplacer.runtime.schedule import Run, Transfer


def peak_bytes(model, args, graph, plan, monkeypatch):
    """The most that each device really holds after an op, with the copies that are on their way."""
    state = np.bincount(plan.resolve(graph)[0][graph.group_of], graph.state_bytes, plan.num_devices)
    monkeypatch.setattr(lp.runtime.devices, "ThreadTransport", lp.runtime.devices.StreamTransport)
    peaks, arriving, follow = np.zeros(plan.num_devices), {}, execution.Execution.follow

    def watched(self, instructions):
        for instruction in instructions:
            if isinstance(instruction, Run):
                follow(self, [instruction._replace(drops=[])])
                held = self.tensors[instruction.device]
                # A plan counts a weight's gradient as state, not as the tensor that it briefly is.
                brief = set(instruction.drops) & set(instruction.op.results)
                live = {
                    id(tensor): tensor.nbytes
                    for part in held
                    for value, tensor in part.items()
                    if not value.is_state and value not in brief
                }
                early = sum(size for copy, size in arriving.items() if copy.target == instruction.device)
                peaks[instruction.device] = max(peaks[instruction.device], sum(live.values()) + early)
                for value in instruction.drops:
                    del held[instruction.microbatch][value]
                continue
            if isinstance(instruction, Transfer) and instruction.action == "expect":
                arriving[instruction.copy] = instruction.copy.value.layout.nbytes
            elif isinstance(instruction, Transfer) and instruction.action == "receive":
                del arriving[instruction.copy]
            follow(self, [instruction])
        left = [value for device in self.tensors for part in device for value in part if not value.is_state]
        assert len(left) == 1  # the output

    monkeypatch.setattr(execution.Execution, "follow", watched)
    placed = lp.apply(model, plan, [f"cpu:{device}" for device in range(plan.num_devices)])
    (placed.step if graph.backward.any() else placed)(*args)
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
