"""A first Ctrl-C that arrives after the search, while its plan is being finished, loses nothing."""

from dataclasses import replace

import numpy as np
import pytest
from instances import chain, uniform_cluster

import laplacer as lp
from laplacer.cost.step_model import StepModel
from laplacer.placers import entry


class Alternating:
    """A placer from outside, whose plans no probe would make."""

    has_run = False

    def place(self, simulator, budget, seed):
        plan = simulator.plan(np.arange(simulator.graph.num_groups) % simulator.cluster.num_devices)
        self.has_run = True
        return plan


@pytest.mark.parametrize(
    ("options", "owner", "step", "call"),
    [
        ({}, lp.Simulator, "plan", 1),
        ({}, entry, "_versions", 1),
        ({"granularity": "module"}, StepModel, "_in_program_order", 1),
        ({"microbatches": "auto"}, lp.Simulator, "plan", 2),  # of one device, which beats the placer
        ({"replicas": 2}, StepModel, "time", 1),
        ({"replicas": 2}, StepModel, "_plan_of_replicas", 1),
    ],
)
def test_the_plan_is_that_of_an_undisturbed_run(monkeypatch, options, owner, step, call):
    graph, cluster = replace(chain(4, size=1e10, training=True), batch_size=4), uniform_cluster(4)
    budget = lp.Budget(evaluations=100)
    expected = lp.place(graph, cluster, Alternating(), budget, **options)
    placer, undisturbed, calls = Alternating(), getattr(owner, step), []

    def press_ctrl_c_once(*args):
        if placer.has_run:
            calls.append(args)
            if len(calls) == call:
                raise KeyboardInterrupt
        return undisturbed(*args)

    monkeypatch.setattr(owner, step, press_ctrl_c_once)
    try:
        plan = lp.place(graph, cluster, placer, budget, **options)
    except KeyboardInterrupt:  # it would end the whole test run
        pytest.fail("the plan was lost")
    assert plan.interrupted
    assert (plan.placer, plan.devices.tolist()) == (expected.placer, expected.devices.tolist())
