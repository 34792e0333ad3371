import json
from dataclasses import fields

import numpy as np
import pytest
from instances import chain, uniform_cluster

import laplacer as lp

GRAPH = chain(2, size=1e9, training=True)
SHORTEST = {
    "format": "laplacer-plan",
    "version": 1,
    "step_time": 6,
    "lower_bound": 4,
    "peak_memory": [2e9, 2e9],
    "ops": [{"name": name, "device": int(name[1])} for name in ("l0", "l1", "b1", "b0")],
}


@pytest.fixture
def load(tmp_path):
    def read(**changes):
        (path := tmp_path / "plan.json").write_text(json.dumps(SHORTEST | changes))
        return lp.load_plan(path)

    return read


def test_a_file_keeps_every_field(tmp_path):
    plan = lp.place(GRAPH, uniform_cluster(), "heft", microbatches=2)
    plan.save(tmp_path / "plan.json")
    loaded = lp.load_plan(tmp_path / "plan.json")
    for field in fields(plan):
        np.testing.assert_equal(getattr(loaded, field.name), getattr(plan, field.name))


def test_the_shortest_file_loads_prints_and_scores(load):
    plan = load()
    assignment, order = plan.resolve(GRAPH)
    assert lp.Simulator(GRAPH, uniform_cluster()).step_times([assignment], order) == 6
    assert "6.000 s (simulated" in str(plan)
    assert "gap 50.0%" in str(plan)


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ("l0:0 l1:1 b1:1", "another graph: op 'b0'"),
        ("l1:1 l0:0 b1:1 b0:0", "'l1' comes before its input from 'l0'"),
        ("l0:0 l1:1 b1:0 b0:0", "not with the rest of its group"),
        ("l0:0 l0:0 b1:0 b0:0", r"ops\[1\] lists 'l0' again"),
        ("l0:0 l1:2 b1:2 b0:0", r"ops\[1\] is on device 2"),
    ],
)
def test_bad_plans_are_refused(load, ops, message):
    with pytest.raises(lp.LaplacerError, match=message):
        load(ops=[{"name": op[:2], "device": int(op[3])} for op in ops.split()]).resolve(GRAPH)


def test_a_plan_for_other_tensor_sizes_is_refused():
    with pytest.raises(lp.LaplacerError, match="sizes differ"):
        lp.place(GRAPH, uniform_cluster(), "single").resolve(chain(2, size=2e9, training=True))


def test_a_failed_save_keeps_the_old_file(tmp_path, load, monkeypatch):
    def full_disk(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    plan = load()
    monkeypatch.setattr(type(tmp_path), "write_bytes", full_disk)
    with pytest.raises(lp.LaplacerError, match="No space left"):
        plan.save(tmp_path / "plan.json")
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [SHORTEST]
