from dataclasses import replace

import numpy as np
import pytest
from small_models import build, random_plan

import laplacer as lp
from laplacer.runtime import execution
from laplacer.runtime.schedule import Run, Transfer


def peak_bytes_of_a_step(name, memory_of, monkeypatch):
    """What each device really holds after each op, copies on their way included, and the plan."""
    model, draw = build(name)
    args, kwargs = draw()
    graph = lp.trace(model, args, kwargs, training=True)
    plan = random_plan(graph, 3, microbatches=2)
    plan = replace(plan, device_memory=memory_of(plan))
    state = np.bincount(plan.resolve(graph)[0][graph.group_of], graph.state_bytes)
    monkeypatch.setattr(lp.runtime.devices, "ThreadTransport", lp.runtime.devices.StreamTransport)
    peaks, arriving, follow = np.zeros(3), {}, execution.Execution.follow

    def watched(self, instructions):
        for instruction in instructions:
            if isinstance(instruction, Run):
                follow(self, [instruction._replace(drops=[])])
                held = self.tensors[instruction.device]
                live = {id(t): t.nbytes for part in held for value, t in part.items() if not value.is_state}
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
        assert len(left) == 2  # the loss of each micro-batch

    monkeypatch.setattr(execution.Execution, "follow", watched)
    lp.apply(model, plan, ["cpu:0", "cpu:1", "cpu:2"]).step(*args, **kwargs)
    return peaks + state, plan


@pytest.mark.parametrize("name", ["resnet", "lstm"])
def test_copies_are_held_back_to_stay_within_the_plan(name, monkeypatch):
    peaks, plan = peak_bytes_of_a_step(name, lambda plan: plan.peak_memory, monkeypatch)
    # Batch norm's statistics and the loss do not shrink with the micro-batch, as the plan assumes.
    assert (peaks <= np.array(plan.peak_memory) * 1.01).all()


def test_with_room_to_spare_copies_start_early(monkeypatch):
    peaks, plan = peak_bytes_of_a_step("lstm", lambda plan: plan.device_memory, monkeypatch)
    assert (peaks > np.array(plan.peak_memory) * 1.01).any()
