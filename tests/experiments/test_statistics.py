import numpy as np
import pytest
from scipy.stats import binomtest

from laplacer.experiments import Row
from laplacer.experiments import statistics as stats


def run(step_time, graph="g", seed=0, **columns):
    fits = step_time is not None
    return Row(graph=graph, cluster="c", placer="p", seed=seed, step_time=step_time, fits=fits, **columns)


def test_intervals_cover_the_true_mean_about_as_often_as_they_claim():
    samples = np.random.default_rng(1).normal(10, 1, (200, 30))
    intervals = [stats.mean(sample).interval for sample in samples]
    assert 0.89 < np.mean([low < 10 < high for low, high in intervals]) < 0.99


def test_one_seed_gives_no_interval():
    assert stats.mean([3.0]) == (3.0, None)


def test_pairing_cancels_what_a_seed_does_to_both_runs():
    theirs = [run(time, seed=seed) for seed, time in enumerate([1, 5, 20])]
    ours = [run(0.9 * row.step_time, seed=row.seed) for row in reversed(theirs)]
    assert stats.step_reduction(stats.pair_up(ours, theirs)).interval == pytest.approx((0.1, 0.1))


def test_each_graph_counts_once_whatever_its_step_time():
    pairs = [(run(50, "big"), run(100, "big")), (run(1, "small"), run(1, "small"))]
    assert stats.step_reduction(pairs).value == pytest.approx(0.25)


def test_no_fit_counts_before_step_time_and_a_failure_is_in_no_pair():
    ours = [run(None), run(1, seed=1), run(None, seed=2), run(None, seed=3, error="broke")]
    theirs = [run(9), run(2, seed=1), run(None, seed=2), run(1, seed=3)]
    pairs = stats.pair_up(ours, theirs)
    assert stats.win_tie_loss(pairs) == (0, 0, 1) and stats.step_reduction(pairs).value == 0.5
    assert stats.win_tie_loss([(run(None), run(None))]) == (0, 1, 0)


@pytest.mark.parametrize("seeds", [1, 2, 20])
def test_repeating_a_deterministic_run_adds_no_confidence(seeds):
    times = dict(zip("abcdefgh", [9, 9, 9, 9, 5, 5, 5, 5], strict=True))
    pairs = [(run(time, g, seed), run(10, g, seed)) for g, time in times.items() for seed in range(seeds)]
    assert stats.win_tie_loss(pairs) == (8, 0, 0) and stats.win_tie_loss(pairs).p_value == pytest.approx(
        2 / 2**8
    )
    assert stats.step_reduction(pairs).interval == pytest.approx((0.15, 0.45))


def test_a_problem_goes_to_the_lower_mean_and_not_to_most_seeds():
    pairs = [(run(time, seed=seed), run(2, seed=seed)) for seed, time in enumerate([1, 1, 9])]
    assert stats.win_tie_loss(pairs) == (0, 0, 1)


def test_a_paired_interval_covers_the_mean_over_unseen_problems():
    rng, covered = np.random.default_rng(0), []
    for gains in rng.normal(0.2, 0.1, (60, 12)):
        times = 1 - gains[:, None] + rng.normal(0, 0.02, (12, 3))
        pairs = [(run(time, str(g), seed), run(1, str(g), seed)) for (g, seed), time in np.ndenumerate(times)]
        low, high = stats.step_reduction(pairs).interval
        covered.append(low < 0.2 < high)
    assert np.mean(covered) > 0.85


@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (3, 3), (2, 9), (700, 600)])
def test_the_sign_test_is_scipys(wins, losses):
    assert stats.WinTieLoss(wins, 4, losses).p_value == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_a_race_ends_when_the_rival_found_its_best_and_not_when_it_stopped():
    rival = run(5, search_seconds=10, curve=[(1, 1, 8), (4, 9, 5)])
    assert stats.times_to_match(
        (run(2, search_seconds=10, curve=[(0.1, 1, 6), (0.5, 2, 5), (9, 3, 2)]), rival)
    ) == (
        0.5,
        4,
    )
    assert stats.times_to_match((run(6, search_seconds=0.01), rival)) == (
        10,
        4,
    )  # giving up early saves nothing
    assert stats.times_to_match((run(6, search_seconds=1), run(None, search_seconds=10))) == (1, 10)
