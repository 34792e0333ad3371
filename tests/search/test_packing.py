from dataclasses import replace

import numpy as np
import pytest

import laplacer as lp
from laplacer.placers.protocol import _threads_that_fit
from laplacer.search import Search, classical
from laplacer.search.packing import score_packings


def towers(count, depth):
    """Parallel chains that the program runs in turn, so that a run of it has a copy of every input."""
    layers = count * depth
    layer, inner = np.arange(layers), np.arange(count, layers)
    return lp.Graph(
        op_names=tuple(map(str, range(2 * layers))),
        seconds=np.full(2 * layers, 1e-3),
        group_of=np.r_[layer, layer[::-1]],
        backward=np.arange(2 * layers) >= layers,
        tensor_producer=np.r_[layer, 2 * layers - 1 - inner],
        tensor_bytes=np.r_[np.full(layers, 1e6), np.full(len(inner), 1e3)],
        read_tensor=np.r_[inner - count, inner - count, layer, layers + inner - count],
        read_op=np.r_[inner, 2 * layers - 1 - inner, 2 * layers - 1 - layer, 2 * layers - 1 - inner + count],
    )


def devices(*memories):
    return lp.Cluster([{"memory": memory} for memory in memories], {"bandwidth": 1e10})


def packed(graph, cluster):
    search = Search(lp.Simulator(graph, cluster))
    score_packings(search)
    return search


def test_regions_fit_where_runs_of_the_program_need_too_many_copies():
    graph, cluster = towers(40, 50), devices(*[1.2 * 2000e6 / 100] * 100)
    assert not lp.Simulator(graph, cluster).fits(np.arange(2000)[None] // 20)[0]
    assert packed(graph, cluster).fits


def test_unequal_devices_are_filled_by_their_size_and_pins_hold():
    graph = replace(towers(1, 600), pinned={"3": 5})
    search = packed(graph, devices(*[10e6, 30e6] * 20))
    assert search.fits and search.best.assignment[3] == 5


def test_the_estimate_is_corrected_by_what_it_missed():
    """Each of the first ops briefly needs much more than it keeps."""
    graph = towers(1, 200)
    graph = replace(graph, tensor_bytes=np.r_[np.full(200, 1e6), np.full(40, 6e6), np.full(159, 1e3)])
    search = Search(lp.Simulator(graph, devices(*[20e6] * 20)), evaluations=1)
    score_packings(search)
    assert not search.fits and packed(graph, search.model.cluster).fits


def test_with_memory_to_spare_the_work_is_shared_out():
    search = packed(towers(8, 50), devices(*[1e12] * 8))
    assert search.best.step_time < 0.8 / 4


@pytest.mark.parametrize("placer", ["anneal", "lpca_gat"])
def test_a_search_on_more_devices_than_a_split_has_stages_begins_with_a_packing(placer, monkeypatch):
    monkeypatch.setattr(classical, "_SLOW_HEFT_SECONDS", 0)
    plan = lp.place(towers(50, 100), devices(*[13e6] * 500), placer, lp.Budget(evaluations=5))
    assert np.count_nonzero(plan.peak_memory) > 384


def test_threads_are_held_back_only_where_each_needs_much_memory(monkeypatch):
    monkeypatch.setattr("laplacer.placers.protocol.num_threads", lambda: 64)
    many = lp.Cluster([{"count": 1024, "memory": 1e9}], {"bandwidth": 1e10})
    assert _threads_that_fit(towers(2, 5), devices(1e9, 1e9)) is None
    assert _threads_that_fit(towers(2, 5), many) < 16
