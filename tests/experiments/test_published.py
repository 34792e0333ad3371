import pytest

from laplacer.experiments import Row, read_results
from laplacer.experiments.tables import make_tables

EPISODES = {"budget": "20 episodes", "budget_episodes": 20, "episodes": 20}


def run(placer, step_time, target="Placeto", settings=(), **columns):
    settings = {"_target_": f"laplacer.placers.{target}", "learn": True, "batch": 8, **dict(settings)}
    columns = {"graph": "g", "cluster": "c", "seed": 0, "search_seconds": 2, "budget": "2 s"} | columns
    return Row(placer=placer, step_time=step_time, fits=True, settings=settings, **columns)


def ours(settings=(), **columns):
    return run("a", 3, settings={"encoder": "lpca_gat", "reorder": False, **dict(settings)}, **columns)


def published(rows):
    return next((table for table in make_tables(rows) if "published" in table.title), None)


def test_equal_seconds_give_both_counts_of_search_time():
    rows = [run("b", 4, curve=[(1, 9, 4)]), ours(curve=[(0.1, 1, 4), (2, 9, 3)])]
    assert published(rows).rows[1] == ["a against b", "25.00%", "90.00%", "95.00%"]
    assert "No random search ran" in published(rows).note


def test_equal_episodes_give_step_time_and_search_time():
    rows = [run("b", 4, search_seconds=10, **EPISODES), ours(search_seconds=1, **EPISODES)]
    assert published(rows).rows[1] == ["a against b", "25.00%", "90.00%", "0/2"]


def test_rivals_are_known_by_their_encoder_and_are_paired_unasked():
    rows = [
        run("placeto", 4, settings={"encoder": "gat"}),
        run("own", 4, settings={"encoder": {"_target_": "mine.Mine"}}),
        run("c", 4, "PlacetoGraphSAGE"),
        run("d", 4, settings={"encoder": "pgnn"}),
        ours(),
    ]
    assert [line[0] for line in published(rows).rows[1:]] == ["a against c", "a against d"]
    paired = next(table for table in make_tables(rows) if "Paired" in table.title)
    assert ["a", "d"] in [line[:2] for line in paired.rows]


@pytest.mark.parametrize(
    "other",
    [
        ours({"reorder": True}),
        ours({"learn": False}),
        ours({"batch": 16}),
        ours({"_target_": "mine.Placeto"}),
        ours(groups=50),
        ours(threads=2),
        run("lpca_gat_unrefined", 3, "LpcaGat"),
    ],
)
def test_any_other_difference_keeps_a_comparison_out(other):
    assert published([run("placeto", 4), other]) is None


def test_results_of_the_release_make_no_claim(request):
    assert published(read_results(request.config.rootpath / "tests/fixtures/v1")) is None


@pytest.mark.parametrize(
    ("time", "reorder", "entry"),
    [(4, False, "no figure: b is not better than random search"), (5, False, "25.00%"), (1, True, "25.00%")],
)
def test_a_rival_must_beat_random_search_of_the_same_budget(time, reorder, entry):
    random = run("r", time, "RandomSearch", {"reorder": reorder}, budget_title="Another comparison")
    longer = run("r", 1, "RandomSearch", budget="9 s")
    assert published([run("b", 4), ours(), random, longer]).rows[1][1] == entry


@pytest.mark.parametrize(
    ("late", "entry"), [(1, "25.00%"), (2, "no figure: most runs of b did not converge")]
)
def test_most_runs_must_have_converged(late, entry):
    rows = [one for n in range(3) for one in (run("b", 4, seed=n, converged=n >= late), ours(seed=n))]
    assert published(rows).rows[1][:2] == [f"a against b †{late}/3", entry]
