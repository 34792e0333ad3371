"""The plain rules on tasks, and every faster evaluator held equal to them."""

import numpy as np
import pytest
import stream_twin
from hypothesis import given
from hypothesis import strategies as st
from instances import random_cluster, random_gpus, random_graph, random_order, traced_like

from laplacer.cost.model import evaluator_of
from laplacer.cost.step_model import StepModel
from laplacer.cost.tables import index
from laplacer.lowering import Choices
from laplacer.lowering.buffers import buffers_of
from laplacer.lowering.workspace import workspace_of
from laplacer.search.scheduling import dispatch, earliest_start
from laplacer.search.scheduling.partial_schedule import new_partial_schedule

cases = given(st.integers(0, 10**6), st.sampled_from([1, 3, 70]), st.sampled_from([1, 3]))


def random_step(seed, devices, microbatches):
    graph, rng = random_graph(seed, 1 + seed % 25), np.random.default_rng(seed)
    graph, cluster = (
        (traced_like(graph), random_gpus(seed, devices))
        if seed % 4 < 2
        else (graph, random_cluster(seed, devices))
    )
    step = StepModel(graph, cluster, Choices(microbatches=microbatches))
    assignment = rng.choice(rng.choice(devices, min(devices, 4), replace=False), graph.num_groups)
    return step, assignment, random_order(step.lowered.graph, rng)


@cases
def test_the_walk_and_the_lanes_take_the_time_of_the_tasks(seed, devices, microbatches):
    step, assignment, order = random_step(seed, devices, microbatches)
    plain = step.time(assignment, order).step_time
    assert plain == pytest.approx(stream_twin.step_time(step.model, assignment, order), rel=1e-12)
    assert step.model.step_times([assignment], order)[0] == plain
    assert set(step.model.step_times([assignment] * 5, order)) == {plain}


@cases
def test_the_ledger_holds_the_bytes_of_the_buffers(seed, devices, microbatches):
    step, assignment, order = random_step(seed, devices, microbatches)
    tasks = step.lowered.tasks(assignment, order)
    buffers = buffers_of(
        tasks.graph, tasks.order, tasks.device, tasks.copies, workspace_of(tasks.graph, step.cluster)
    )
    plain = buffers.peaks(devices) + np.bincount(tasks.device, tasks.graph.state_bytes, devices)
    np.testing.assert_allclose(plain, stream_twin.peak_memory(step.model, assignment, order), atol=1e-3)
    np.testing.assert_allclose(step.model.peak_memory([assignment], order)[0], plain, atol=1e-3)


@pytest.mark.parametrize("rule", [dispatch, earliest_start])
@pytest.mark.parametrize("seed", range(10))
def test_the_list_scheduler_expects_the_times_that_its_plan_takes(rule, seed, monkeypatch):
    step, assignment, _ = random_step(seed + 10, 3, 1 + seed % 2)
    evaluator, made = evaluator_of(step.model), []
    monkeypatch.setattr(
        rule, "new_partial_schedule", lambda *given: made.append(new_partial_schedule(*given)) or made[0]
    )
    if rule is dispatch:
        dispatch.critical_first_order(evaluator, index(assignment))
    else:
        earliest_start.earliest_start_plan(evaluator, evaluator.tables.capacity)
    (schedule,) = made
    assert schedule.finish.tolist() == step.time(schedule.assignment, schedule.order).timeline.finish.tolist()
