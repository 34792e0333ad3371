"""What sets each classical placer apart. What they all promise is in test_contract.py."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from instances import chain, fork_join, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost.model import evaluator_of
from laplacer.placers import Brkga, CrossEntropy, m_etf, m_topo
from laplacer.problem import GraphBuilder
from laplacer.search.scheduling.earliest_start import earliest_start_plan


def devices(graph, cluster, placer, evaluations=500):
    return lp.place(graph, cluster, placer, lp.Budget(evaluations=evaluations)).resolve(graph)[0].tolist()


def with_weights(graph, weights):
    return replace(graph, weight_bytes=weights, state_bytes=weights)


def test_m_topo_fills_each_device_to_the_mean_plus_the_largest_group():
    assert devices(chain(9, state=1e6), uniform_cluster(3), "m_topo") == [0] * 4 + [1] * 4 + [2]


def test_m_topo_corrects_its_shares_for_memory_that_it_does_not_reserve(monkeypatch):
    graph = replace(chain(8, state=1e9), tensor_bytes=[2e9] + [0] * 7)
    cluster = uniform_cluster(2, memory=5.5e9)
    assert devices(graph, cluster, "m_topo") == [0] * 3 + [1] * 5
    monkeypatch.setattr(m_topo, "_TRIES", 1)
    with pytest.raises(lp.NoFitError):
        devices(graph, cluster, "m_topo")


def test_m_etf_spreads_branches_and_keeps_chains_together():
    assert lp.place(fork_join(size=1e3), uniform_cluster(4), "m_etf").step_time == pytest.approx(3, rel=1e-3)
    assert len(set(devices(chain(6, size=1e6), uniform_cluster(4), "m_etf"))) == 1


def test_m_etf_moves_on_only_when_a_device_is_full():
    assert devices(chain(5, size=1e3, state=1e9), uniform_cluster(3, 2.5e9), "m_etf") == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("seed", range(4))
def test_m_etf_always_takes_the_earliest_start_of_all_pairs(seed):
    graph = random_graph(seed, 30)
    graph = replace(graph, tensor_bytes=0 * graph.tensor_bytes)
    sim, (producers, readers) = lp.Simulator(graph, uniform_cluster(3)), graph.edges
    assignment, order = earliest_start_plan(evaluator_of(sim), sim.tables.capacity)
    timeline, free, placed = sim.timeline(assignment, order), np.zeros(3), {}
    for here, op in enumerate(order):
        starts = [
            max([free[device], *timeline.finish[producers[readers == other]]])
            for other in order[here:]
            if np.isin(producers[readers == other], order[:here]).all()
            for device in placed.get(graph.group_of[other], range(3))
        ]
        assert timeline.start[op] == pytest.approx(min(starts))
        free[timeline.device[op]], placed[graph.group_of[op]] = timeline.finish[op], [timeline.device[op]]


def test_m_etf_places_a_very_wide_graph():
    graph = lp.Graph(op_names=tuple(map(str, range(40_000))), seconds=np.ones(40_000))
    assert lp.place(graph, uniform_cluster(4), "m_etf").step_time == 10_000


def test_m_etf_states_its_limit(monkeypatch):
    monkeypatch.setattr(m_etf, "MAX_PAIRS", 7)
    with pytest.raises(lp.LaplacerError, match="at most 7 pairs"):
        lp.place(chain(4), uniform_cluster(2), "m_etf")


def test_layers_balances_weights_and_ignores_time():
    graph = replace(with_weights(chain(6), [4e6, 1e6, 1e6, 1e6, 1e6, 0]), seconds=[1, 1, 1, 1, 1, 99])
    assert devices(graph, uniform_cluster(2), "layers") == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(("first", "second"), [("net.h.0", "net.h.1"), ("Mixed_5b", "Mixed_5c")])
def test_layers_parts_a_layer_only_to_make_it_fit(first, second):
    modules = (f"{first}.a", f"{first}.b", f"{first}.mlp.fc1", f"{second}.a")
    graph = replace(chain(4, state=1e9), modules=modules)
    assert devices(graph, uniform_cluster(2), "layers") == [0, 0, 0, 1]
    assert devices(graph, uniform_cluster(2, memory=2.5e9), "layers") == [0, 0, 1, 1]


def test_metis_cuts_the_thin_tensor():
    graph = replace(chain(40), tensor_bytes=np.where(np.arange(40) == 19, 1e3, 1e8))
    assert np.flatnonzero(np.diff(devices(graph, uniform_cluster(2), "metis"))).tolist() == [19]


def test_metis_gives_a_faster_device_more():
    cluster = lp.Cluster([{"memory": 1e15}, {"memory": 1e15, "speed": 3}], {"bandwidth": 1e9})
    assert sum(devices(chain(80, size=1e3), cluster, "metis")) == pytest.approx(60, abs=2)


def test_metis_is_silent_when_one_group_outweighs_all_others(capfd):
    devices(replace(chain(12, size=1.0), seconds=[1000] + [1] * 11), uniform_cluster(8), "metis")
    assert capfd.readouterr() == ("", "")


def test_metis_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(lp.LaplacerError, match=r"\.\[metis\]"):
        lp.place(chain(), uniform_cluster(), "metis")


@pytest.mark.parametrize("placer", ["cem", "brkga"])
def test_population_methods_beat_random_search_at_equal_evaluations(placer):
    graph, cluster, budget = fork_join(4, 10, size=2e9), uniform_cluster(4), lp.Budget(evaluations=8000)
    found, blind = (lp.place(graph, cluster, name, budget).step_time for name in (placer, "random"))
    assert found < 0.7 * blind


def test_brkga_searches_the_order_too():
    builder = GraphBuilder()
    for name in ("spare", "first", "second"):
        builder.add_op(name, seconds=1.0)
    builder.add_tensor("first", 0.0, ["second"])
    graph = builder.build().pin("spare", 0).pin("first", 0).pin("second", 1)
    assert lp.Simulator(graph, uniform_cluster()).step_times([[0, 0, 1]])[0] == 3
    assert lp.place(graph, uniform_cluster(), "brkga", lp.Budget(evaluations=100)).step_time == 2


@pytest.mark.parametrize(("kind", "key", "value"), [(CrossEntropy, "step", 2), (Brkga, "elite", 0.9)])
def test_bad_settings_are_refused(kind, key, value):
    with pytest.raises(lp.LaplacerError, match=key):
        kind(**{key: value})


@pytest.mark.parametrize("placer", ["cem", "brkga"])
def test_population_methods_move_whole_branches_unaided(placer):
    graph = fork_join(2, 200, size=5e9)
    plan = lp.place(graph, uniform_cluster(2), placer, lp.Budget(evaluations=4000))
    assert plan.details["unaided_step_time"] < 0.7 * plan.single_device_time


@pytest.mark.parametrize("placer", ["cem", "brkga"])
def test_population_methods_find_a_fit_with_no_room_to_spare(placer):
    graph, cluster = chain(400, size=1e3, state=1e9), uniform_cluster(8, memory=50.5e9)
    plan = lp.place(graph, cluster, placer, lp.Budget(evaluations=100))
    assert plan.details["unaided_step_time"] is None
    assert np.bincount(plan.devices).tolist() == [50] * 8
