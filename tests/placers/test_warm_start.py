import itertools

import numpy as np
import pytest

import laplacer as lp
from laplacer.placers.lpca_gat import LpcaGat
from laplacer.search import Search
from laplacer.search.warm import alignment, viterbi
from laplacer.search.warm.refitting import refit
from laplacer.search.warm.sketch import sketch
from laplacer.sources.generators import generate_graph

ONCE = lp.Budget(evaluations=1)


def cluster(devices=4):
    return lp.Cluster([{"memory": 1e12}] * devices, {"bandwidth": 1e11, "latency": 1e-6})


def stack(layers, scale=1.0):
    """Identical layers, each with two branches."""
    builder = lp.GraphBuilder()
    builder.add_op("join0", seconds=0.001)
    for layer in range(1, layers + 1):
        for name, seconds in (("left", 0.004), ("right", 0.003), ("join", 0.001)):
            builder.add_op(f"{name}{layer}", seconds=seconds * scale)
        builder.add_tensor(f"join{layer - 1}", 1e6 * scale, [f"left{layer}", f"right{layer}"])
        for name in ("left", "right"):
            builder.add_tensor(f"{name}{layer}", 1e6 * scale, [f"join{layer}"])
    return builder.build(name=f"stack{layers}")


def store(folder, graph, plan=None):
    plan = plan or lp.place(graph, cluster(), "anneal", lp.Budget(evaluations=500, threads=1))
    graph.save(folder / "graph.json.gz")
    plan.save(folder / "plan.json")
    return plan


def store_stages(folder, layers=8):
    graph = stack(layers)
    stages = np.maximum(np.arange(graph.num_ops) - 1, 0) * 4 // (3 * layers)
    return store(folder, graph, lp.Simulator(graph, cluster()).plan(stages))


def carried(folder, graph, devices=4, **options):
    plan = lp.place(graph, cluster(devices), "anneal", ONCE, warm_start=folder, **options)
    return dict(zip(plan.op_names, plan.devices.tolist(), strict=True))


@pytest.mark.parametrize("microbatches", [1, 4])
def test_the_same_graph_gets_its_old_plan_back(tmp_path, microbatches):
    graph = generate_graph("branches", 60)
    old = lp.place(graph, cluster(), "anneal", lp.Budget(evaluations=2000), microbatches=microbatches)
    store(tmp_path / "deep" / "down", graph, old)
    store(tmp_path / "another", generate_graph("branches", 60, seed=1))
    new = lp.place(graph, cluster(), "anneal", ONCE, microbatches=microbatches, warm_start=tmp_path)
    assert (new.op_names, new.step_time, new.evaluations) == (old.op_names, old.step_time, 1)
    assert np.array_equal((new.devices, new.microbatch), (old.devices, old.microbatch))
    assert new.details["warm_start"]["source"] == str(tmp_path / "deep" / "down" / "plan.json")
    assert new.details["warm_start"]["similarity"] == 1


def test_the_nearest_graph_is_chosen(tmp_path):
    store(tmp_path / "a", generate_graph("random_wiring", 40))
    store(tmp_path / "b", stack(8))
    store(tmp_path / "c", generate_graph("residual", 40))
    found = lp.place(stack(10), cluster(), "anneal", ONCE, warm_start=tmp_path).details["warm_start"]
    assert found["graph"] == "stack8"
    assert 0.5 < found["similarity"] < 1


def test_another_batch_size_keeps_devices_and_order(tmp_path):
    old = store(tmp_path, stack(6))
    new = lp.place(stack(6, scale=2), cluster(), "anneal", ONCE, warm_start=tmp_path)
    assert (new.op_names, new.devices.tolist()) == (old.op_names, old.devices.tolist())


@pytest.mark.parametrize("layers", [4, 12, 40])
def test_identical_layers_are_told_apart_by_position(tmp_path, layers):
    store_stages(tmp_path)
    devices = carried(tmp_path, stack(layers))
    stages = [devices[f"left{layer}"] for layer in range(1, layers + 1)]
    assert np.abs(np.array(stages) - np.arange(layers) * 4 // layers).max() <= 1
    assert np.abs(np.bincount(stages, minlength=4) - layers / 4).max() <= max(1, layers / 10)


def test_added_layers_keep_their_branches_apart(tmp_path):
    graph = stack(8)
    store(tmp_path, graph, lp.Simulator(graph, cluster()).plan([int("right" in op) for op in graph.op_names]))
    assert all(device == ("right" in op) for op, device in carried(tmp_path, stack(13)).items())


@pytest.mark.parametrize("devices", [1, 2, 8])
def test_another_number_of_devices_shares_a_pipeline_out(tmp_path, devices):
    store_stages(tmp_path)
    budget = lp.Budget(evaluations=60)
    plan = lp.place(stack(8), cluster(devices), "anneal", budget, microbatches=32, warm_start=tmp_path)
    assert plan.details["warm_start"]["step_time"] < 1.4 * plan.single_device_time / devices


def test_pins_swap_whole_devices_and_bars_hold(tmp_path):
    store_stages(tmp_path)
    devices = carried(tmp_path, stack(8).pin("left1", 3).bar("left4", [1]).pin("right4", 1))
    assert devices["left1"] == devices["left2"] == 3
    assert devices["right4"] == 1 != devices["left4"]


@pytest.mark.parametrize(
    "options", [{"microbatches": "auto"}, {"cost_model": "max_load"}, {"cost_model": "dataflow"}]
)
def test_the_search_goes_on_within_its_budget(tmp_path, options):
    store(tmp_path, stack(6))
    plan = lp.place(stack(9), cluster(), "anneal", lp.Budget(evaluations=200), warm_start=tmp_path, **options)
    assert plan.step_time <= plan.details["warm_start"]["step_time"]
    assert plan.evaluations <= 200


def test_a_start_that_overflows_is_repaired(tmp_path):
    graph = generate_graph("branches", 60)
    tight = cluster().with_memory(0.97 * max(store(tmp_path, graph).peak_memory))
    with pytest.raises(lp.NoFitError):
        lp.place(graph, tight, "anneal", ONCE, warm_start=tmp_path)
    plan = lp.place(graph, tight, "anneal", lp.Budget(evaluations=20_000, threads=1), warm_start=tmp_path)
    assert plan.details["warm_start"]["step_time"] < 1.1 * lp.load_plan(tmp_path / "plan.json").step_time


def test_whole_modules_can_start_from_a_plan_of_ops(tmp_path):
    graph = lp.load_graph("vgg16")
    store(tmp_path, graph)
    plan = lp.place(graph, cluster(), "anneal", ONCE, granularity="module", warm_start=tmp_path)
    assert plan.to_device_map() and plan.details["warm_start"]["graph"] == "vgg16"


def test_the_default_placer_is_never_worse_than_its_start(tmp_path):
    old = store(tmp_path, generate_graph("branches", 60))
    plan = lp.place(
        generate_graph("branches", 60), cluster(), budget=lp.Budget(None, 30), warm_start=tmp_path
    )
    assert plan.step_time <= plan.details["warm_start"]["step_time"] <= old.step_time


def test_bad_results_are_skipped_by_name(tmp_path):
    plan = store(tmp_path / "good", stack(4))
    store(tmp_path / "mixed", stack(4), store(tmp_path / "far", stack(5)))
    store(tmp_path / "cut", stack(4), plan)
    (tmp_path / "cut" / "graph.json.gz").write_bytes(b"\x1f\x8b")
    plan.save(tmp_path / "alone" / "plan.json")
    (tmp_path / "plan.json").write_text('{"holiday": true}')
    plan.save(tmp_path / "stray" / "other.json")
    with pytest.warns(UserWarning, match="skipped") as caught:
        assert carried(tmp_path, stack(4))
    text = " ".join(str(warning.message) for warning in caught)
    for name in ("mixed/plan.json", "cut/graph.json.gz", "alone/plan.json", "plan.json", "stray/other.json"):
        assert str(tmp_path / name) in text
    with pytest.warns(UserWarning, match="skipped"), pytest.raises(lp.LaplacerError, match="no usable"):
        carried(tmp_path / "cut", stack(4))


def test_reading_stops_when_the_seconds_run_low(tmp_path):
    plan = store(tmp_path / "a", stack(4))
    store(tmp_path / "b", stack(4), plan)
    with pytest.warns(UserWarning, match="after 1 of 2"):
        lp.place(stack(4), cluster(), "anneal", lp.Budget(seconds=1e-6), warm_start=tmp_path)


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("absent", {}, "no such folder"),
        ("empty", {}, "no plan.json"),
        ("good", {"placer": "heft"}, "heft does not improve"),
        ("good", {"placer": LpcaGat(refine=False)}, "refine=true"),
        ("good", {"replicas": 2}, "replicas = 2"),
    ],
)
def test_refusals(tmp_path, folder, options, message):
    (tmp_path / "empty").mkdir()
    store_stages(tmp_path / "good")
    with pytest.raises(lp.LaplacerError, match=message):
        lp.place(stack(4), cluster(), warm_start=tmp_path / folder, **options)


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_is_the_cheapest_of_all(seed):
    rng = np.random.default_rng(seed)
    new, old = (
        viterbi.Row(rng.integers(2, size=n, dtype=np.int32), 2 * rng.random(n), np.arange(n, dtype=np.int32))
        for n in (6, 4)
    )
    likeness = rng.random((6, 4))

    def cost(match):
        return viterbi.JUMP * sum(b != a + 1 for a, b in itertools.pairwise(match)) + sum(
            (new.kind[i] != old.kind[j])
            + min(abs(new.work[i] - old.work[j]), 1)
            + viterbi.DRIFT * abs((i + 0.5) / 6 - (j + 0.5) / 4)
            + viterbi.CONTEXT * (1 - likeness[i, j])
            for i, j in enumerate(match)
        )

    least = min(map(cost, itertools.product(range(4), repeat=6)))
    assert cost(viterbi.align(new, old, likeness, 4).tolist()) == pytest.approx(least)


def test_large_graphs_are_aligned_within_a_band(monkeypatch):
    monkeypatch.setattr(alignment, "_MOST_CELLS", 1)
    new, old = stack(50), stack(40)
    twin = alignment.counterparts(*(alignment.Lineup(graph, sketch(graph)) for graph in (new, old)))
    assert [old.op_names[op][0] for op in twin] == [name[0] for name in new.op_names]


def recurrent(layers, steps=6, ops=8):
    """A grid of cells, each a chain of ops, that reads the cell below and its own last state."""
    builder, grid = lp.GraphBuilder(), list(itertools.product(range(steps), range(layers), range(ops)))
    names = {(step, layer, op): f"{layer}.{step}.{op}" for step, layer, op in grid}
    for (_, layer, _), name in names.items():
        builder.add_op(name, seconds=0.001, module=f"cells.{layer}")
    for (step, layer, op), name in names.items():
        readers = [(step, layer, op + 1)] if op + 1 < ops else [(step, layer + 1, 0), (step + 1, layer, 0)]
        builder.add_tensor(name, 1e6, [names[reader] for reader in readers if reader in names])
    return builder.build()


def test_a_recurrent_layer_copies_the_same_old_layer_at_every_step():
    new, old = recurrent(6), recurrent(3)
    twin = alignment.counterparts(*(alignment.Lineup(graph, sketch(graph)) for graph in (new, old)))
    copied = {(name[0], old.op_names[op][0]) for name, op in zip(new.op_names, twin, strict=True)}
    assert copied == {(str(layer), str(layer // 2)) for layer in range(6)}


def test_refitting_hands_an_added_layer_to_the_idle_device():
    graph = recurrent(4, steps=40, ops=1)
    search = Search(lp.Simulator(graph, cluster()), evaluations=300)
    search.score([0, 1, 1, 2] * 40)
    refit(search, alignment.Lineup(graph, sketch(graph)), np.arange(160.0))
    assert search.best.step_time == pytest.approx(0.043, rel=0.01)
