"""The dynamic program against enumeration, and its stage figures against the cost models."""

import json
from itertools import combinations, islice, permutations

import numpy as np
import pytest
from instances import chain, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost.max_load import MaxLoad
from laplacer.cost.model import evaluator_of
from laplacer.problem import GraphBuilder
from laplacer.problem.arrays import positions
from laplacer.search import Search
from laplacer.search.contiguous import score_contiguous
from laplacer.search.contiguous.sequences import program_sequence, sequences
from laplacer.search.contiguous.stages import measure_stages


def uneven_network(seed, length=8, reach=1):
    """Training layers of random times and sizes, each read by the next and by the one `reach` on."""
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    sizes = rng.integers(1, 9, length) * 1e8
    readers = [{other for other in (layer + 1, layer + reach) if other < length} for layer in range(length)]
    for layer in range(length):
        builder.add_op(f"l{layer}", seconds=rng.uniform(0.1, 1), state_bytes=rng.integers(1, 9) * 1e8)
        names = [f"{kind}{other}" for other in readers[layer] for kind in "lb"]
        builder.add_tensor(f"l{layer}", sizes[layer], [f"b{layer}", *names])
    for layer in reversed(range(length)):
        builder.add_op(f"b{layer}", seconds=rng.uniform(0.1, 1), group=f"l{layer}", backward=True)
        for other in readers[layer]:
            builder.add_tensor(f"b{other}", sizes[layer], [f"b{layer}"])
    return builder.build()


def best_by_enumeration(model):
    groups, devices = model.graph.num_groups, model.cluster.num_devices
    rows = [
        np.repeat(line, np.diff([0, *cuts, groups]))
        for used in range(1, devices + 1)
        for line in permutations(range(devices), used)
        for cuts in combinations(range(1, groups), used - 1)
    ]
    return model.step_times(rows)[model.fits(rows)].min()


def best_found(model, **options):
    search = Search(model)
    score_contiguous(search, **options)
    assert search.fits
    return search.best


@pytest.mark.parametrize("seed", range(6))
def test_the_fastest_split_that_fits_is_found(seed):
    graph = uneven_network(seed)
    alone = lp.Simulator(graph, uniform_cluster(1)).peak_memory([[0] * 8])[0, 0]
    model = lp.Simulator(graph, uniform_cluster(3, memory=0.57 * alone, latency=0.01))
    assert best_found(model).step_time == pytest.approx(best_by_enumeration(model))


@pytest.mark.parametrize("seed", range(6))
def test_the_least_largest_load_is_found_on_unequal_devices(seed):
    devices = [{"memory": 1e12, "speed": speed} for speed in (1, 1, 0.3)]
    model = MaxLoad(uneven_network(seed, reach=3), lp.Cluster(devices, {"bandwidth": 2e10}))
    assert best_found(model).step_time == pytest.approx(best_by_enumeration(model))


@pytest.mark.parametrize("reach", [1, 3])
def test_every_stage_has_the_memory_that_the_simulator_counts(reach):
    graph = uneven_network(0, reach=reach)
    model = lp.Simulator(
        graph, uniform_cluster(3, memory=graph.state_bytes.sum() + 0.9 * graph.tensor_bytes.sum())
    )
    stages = measure_stages(evaluator_of(model), program_sequence(evaluator_of(model)), 100)
    for begin, end in combinations(range(9), 2):
        peak = model.peak_memory([np.repeat([0, 1, 2], [begin, end - begin, 8 - end])])[0, 1]
        assert stages.state[end] - stages.state[begin] + stages.peak[begin, end] == pytest.approx(peak)


@pytest.mark.parametrize("seed", range(4))
def test_every_stage_has_the_load_that_the_max_load_model_counts(seed):
    model = MaxLoad(random_graph(seed), uniform_cluster(2))
    sequence = program_sequence(evaluator_of(model))
    stages, place = measure_stages(evaluator_of(model), sequence, 7), positions(sequence)
    for begin, end in combinations(range(len(stages.cuts)), 2):
        inside = (stages.cuts[begin] <= place) & (place < stages.cuts[end])
        load = stages.seconds[1, end] - stages.seconds[1, begin] + stages.exchanged[begin, end] / 1e9
        assert load == pytest.approx(model.loads([inside.astype(int)])[0, 1])


def test_every_line_of_ungrouped_ops_is_topological():
    graph = random_graph(3, 40)
    graph = lp.Graph(**{
        column: getattr(graph, column)
        for column in ("op_names", "tensor_producer", "tensor_bytes", "read_tensor", "read_op")
    })  # fmt: skip
    producers, readers = graph.edges
    model = lp.Simulator(graph, uniform_cluster())
    for sequence in islice(sequences(evaluator_of(model), np.random.default_rng(0)), 8):
        assert (positions(sequence)[producers] < positions(sequence)[readers]).all()


def test_devices_stay_unused_where_they_do_not_help():
    best = best_found(lp.Simulator(chain(6, size=1e10, training=True), uniform_cluster(4), 4))
    assert len(set(best.assignment)) == 1


def test_a_pipeline_keeps_to_the_fast_links():
    devices = [{"memory": 1e15, "host": host} for host in "abab"]
    cluster = lp.Cluster(devices, {"bandwidth": 1e12}, network={"bandwidth": 1e9})
    best = best_found(lp.Simulator(chain(8, size=2e8, training=True), cluster, 8))
    assert len(set(best.assignment)) == 4
    assert np.count_nonzero(np.diff(cluster.host_of[best.assignment])) == 1


def test_stages_follow_the_pins():
    graph = chain(6, training=True).pin("l0", 2).pin("l3", 0).pin("l5", 1)
    model = lp.Simulator(graph, uniform_cluster(3), 6)
    assert best_found(model, shortlist=1).assignment.tolist() == [2, 2, 0, 0, 1, 1]


def test_few_candidate_cuts_still_balance_a_long_chain():
    best = best_found(MaxLoad(chain(2000), uniform_cluster(4)), cuts=40)
    assert best.step_time <= 1.05 * 500


def test_a_tied_weight_makes_the_pipeline_a_ring():
    builder = GraphBuilder()
    for layer in range(18):
        tied = layer in (0, 16)
        builder.add_op(f"l{layer}", seconds=1.0, state_bytes=1e6 * tied, group="tied" if tied else layer)
        builder.add_tensor(f"l{layer}", 1e12 if layer == 16 else 1.0, [f"l{layer + 1}"] * (layer < 17))
    model = lp.Simulator(builder.build(), uniform_cluster(3), 8)
    best = best_found(model)
    assert best.assignment[0] == best.assignment[-1]
    assert best.step_time < 0.7 * 18


def test_the_published_contiguous_splits_are_reached_within_one_percent(shared_data):
    for name, known in json.loads((shared_data / "reference/max_load.json").read_text()).items():
        path = shared_data / "dnn-partitioning" / name
        best = best_found(MaxLoad(lp.load_graph(path), lp.load_cluster(path)), cuts=1024, orders=4)
        assert best.step_time * 1e3 <= known["contiguous_linearized_ms"] * 1.01, name
