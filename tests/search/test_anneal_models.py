"""The annealers for the max-load model and for any cost model."""

import itertools

import numpy as np
import pytest
from instances import chain, random_cluster, random_graph, uniform_cluster

import laplacer as lp
from laplacer.cost import MaxLoad
from laplacer.cost.model import evaluator_of
from laplacer.search import Search
from laplacer.search.annealing.batches import BatchAnnealer
from laplacer.search.annealing.load_moves import load_problem, new_load_state
from laplacer.search.annealing.load_steps import LoadSettings, anneal_loads
from laplacer.search.annealing.loop import cool
from laplacer.search.annealing.max_load import LoadAnnealer
from laplacer.search.starts import on_one_device

both = pytest.mark.parametrize("annealer", [LoadAnnealer, BatchAnnealer])


def run(annealer, model, evaluations=5000, seed=0):
    search = Search(model, seed, evaluations=evaluations)
    search.score(on_one_device(search.evaluator))
    cool(search, annealer(search), search.best)
    return search


def optimum(model):
    rows = np.array(list(itertools.product(range(3), repeat=model.graph.num_groups)))
    return model.step_times(rows)[model.fits(rows)].min()


@pytest.mark.parametrize("seed", range(4))
def test_incremental_loads_stay_true(seed):
    model = MaxLoad(random_graph(seed, 60).bar("n5", 1), random_cluster(seed, 4))
    problem = load_problem(evaluator_of(model))
    chain = new_load_state(problem, np.zeros(model.graph.num_groups, np.uint32), np.random.default_rng(seed))
    assert anneal_loads(problem, chain, LoadSettings(1.0, 1.0), 3000) == 3000
    assert len(set(chain.assignment)) > 1 and model.fits([chain.assignment])[0]
    assert chain.load == pytest.approx(model.loads([chain.assignment])[0])
    assert chain.held == pytest.approx(model.peak_memory([chain.assignment])[0])
    assert chain.best_rank[1] == pytest.approx(model.step_times([chain.best])[0])


@both
@pytest.mark.parametrize("seed", range(4))
def test_small_problems_are_solved_under_tight_memory(annealer, seed):
    graph = random_graph(seed, 8).bar("n2", 0)
    model = MaxLoad(graph, random_cluster(seed, memory=0.6 * graph.state_bytes.sum()))
    assert run(annealer, model, 30_000).plan("anneal").step_time == pytest.approx(optimum(model))


def test_any_model_can_be_annealed():
    model = lp.Simulator(random_graph(1, 8), random_cluster(1))
    assert run(BatchAnnealer, model).best.step_time == pytest.approx(optimum(model))


@both
@pytest.mark.parametrize("evaluations", [1, 2, 7, 20_001])
def test_the_budget_is_spent_exactly_and_fixes_the_plan(annealer, evaluations):
    model = MaxLoad(random_graph(0, 40), random_cluster(0))
    first, second = (run(annealer, model, evaluations) for _ in range(2))
    assert first.evaluations == evaluations
    assert first.best.assignment.tolist() == second.best.assignment.tolist()


@both
def test_meeting_the_bound_ends_the_search(annealer):
    search = run(annealer, MaxLoad(chain(6), uniform_cluster(3)), 10**7)
    assert search.best.step_time == 2 and search.evaluations < 10**6


@both
def test_ops_of_no_time_are_spread_to_fit(annealer):
    assert run(annealer, MaxLoad(chain(6, 0.0, state=1e9), uniform_cluster(3, memory=2e9))).fits
