import csv
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import laplacer as lp
from laplacer.datasets import problems

pytestmark = pytest.mark.slow

NAMES = ("bert-4fast-unequal-tight", "gpt2-3fast-unequal-m2")
PLACER = """
from pathlib import Path
from laplacer.datasets.problems import all_problems

class Copy:
    def __init__(self, note=""):
        pass

    def place(self, simulator, budget, seed):
        name = simulator.cluster.name
        with Path("calls.txt").open("a") as calls:
            print(name, seed, file=calls)
        if name.startswith("gpt2") and Path("trouble").exists():
            raise KeyboardInterrupt if Path("trouble").read_text() == "stop" else RuntimeError("no luck")
        return all_problems(1)[name].best_plan
"""
COPY = ("leaderboard", "placer._target_=copying.Copy", "budget.evaluations=5", "out=board")


@pytest.fixture(autouse=True)
def two(laplacer, monkeypatch):
    """The test split is two problems, and `best/` holds their best plans."""
    known = problems.all_problems(1)
    kept = {name: known[name] for name in (*NAMES, problems.problems_of("train", 1)[0].name)}
    monkeypatch.setattr(problems, "_read_index", lambda folder: kept)
    Path("copying.py").write_text(PLACER)
    for number, name in enumerate(NAMES):
        kept[name].best_plan.save(f"best/{number}.json")
    yield kept
    sys.modules.pop("copying", None)


def lines(name="leaderboard.csv"):
    with Path("board", name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def calls():
    return Path("calls.txt").read_text().splitlines()


def test_plans_are_matched_by_content_and_simulated_again(laplacer):
    edit("best/0.json", step_time=1e-9, cluster_name=NAMES[1])
    Path("best/0.json").rename(f"best/{NAMES[1]}.json")
    assert laplacer("leaderboard", "plans=best", "out=board").status == 0
    (line,) = lines()
    assert (line["entry"], line["solved"], line["budget"]) == ("best", "2", "not stated")
    assert float(line["over_best"]) == pytest.approx(1) and float(line["over_bound"]) > 1


def test_a_plan_without_fingerprints_goes_by_its_files_name(laplacer):
    edit("best/0.json", graph_fingerprint="", cluster_fingerprint="", cluster_name="")
    assert "Name it PROBLEM.json" in laplacer("leaderboard", "plans=best", "out=board").err
    Path("best/0.json").rename(f"best/{NAMES[0]}.json")
    laplacer("leaderboard", "plans=best", "out=board")
    assert [line["solved"] for line in lines()] == ["2"]


@pytest.mark.parametrize("status", ["missing", "damaged", "foreign", "no fit", "invalid"])
def test_a_bad_plan_is_reported_and_counts_as_the_worst(laplacer, two, status):
    problem, path = two[NAMES[0]], Path("best/0.json")
    if status == "missing":
        path.unlink()
    elif status == "damaged":
        path.write_text(path.read_text()[:999])
    elif status == "foreign":
        lp.place(problem.graph, problem.cluster.with_memory("1 TB"), "single").save(path)
    elif status == "no fit":
        replace(problem.best_plan, devices=0 * problem.best_plan.devices).save(path)
    else:
        edit(path, ops=json.loads(path.read_text())["ops"][::-1])
    result = laplacer("leaderboard", "plans=best", "out=board")
    assert result.status == 0 and status in result.err
    assert status in [line["status"] for line in lines("scores.csv")]
    assert lines()[0]["solved"] == "1" and float(lines()[0]["over_best"]) == pytest.approx(10**0.5)


@pytest.mark.parametrize(("best", "score", "new_bests"), [(2, 0.5, "1"), (0.01, 10, "0")])
def test_a_score_may_be_below_1_and_is_never_above_a_missing_plans(laplacer, two, best, score, new_bests):
    two[NAMES[0]] = replace(two[NAMES[0]], best_step_time=best * two[NAMES[0]].best_step_time)
    laplacer("leaderboard", "plans=best", "out=board")
    assert float(lines("scores.csv")[0]["over_best"]) == pytest.approx(score)
    assert lines()[0]["new_bests"] == new_bests


def test_more_plans_than_seeds_are_refused_and_fewer_count_as_missing(laplacer):
    Path("best/again.json").write_text(Path("best/0.json").read_text())
    assert "add seeds=2" in laplacer("leaderboard", "plans=best", "out=board").err
    laplacer("leaderboard", "plans=best", "seeds=2", "out=board")
    assert (lines()[0]["solved"], lines()[0]["runs"]) == ("3", "4")


def test_entries_gather_and_are_ranked_with_their_budgets_and_names_as_text(laplacer):
    laplacer("leaderboard", "placer=heft", "budget.evaluations=9", "budget.threads=1", "out=board")
    laplacer("leaderboard", "plans=best", "name==a|b_%", "budget.seconds=60", "out=board")
    assert [(line["rank"], line["entry"], line["budget"]) for line in lines()] == [
        ("1", "'=a|b_%", "60 s (stated)"),
        ("2", "heft", "9 evaluations, 1 thread"),
    ]
    assert r"| =a\|b\_% | 1 | **1.0000** |" in Path("board/leaderboard.md").read_text()
    assert r"=a\textbar{}b\_\% & 1 &" in Path("board/leaderboard.tex").read_text()
    (kept,) = Path("board/entries").glob("heft-*")
    laplacer("leaderboard", f"plans={kept}", "name=kept", "out=board")
    assert lines()[1]["over_best"] == lines()[2]["over_best"] and lines()[2]["rank"] == "2"


@pytest.mark.parametrize(("trouble", "status"), [("stop", 130), ("fail", 1)])
def test_a_placer_resumes_after_ctrl_c_or_a_failure(laplacer, trouble, status):
    Path("trouble").write_text(trouble)
    assert laplacer(*COPY).status == status and lines()[0]["solved"] == "1"
    Path("trouble").unlink()
    assert laplacer(*COPY).status == 0 and lines()[0]["solved"] == "2"
    assert calls() == [f"{name} 0" for name in (*NAMES, NAMES[1])]


def test_more_seeds_extend_an_entry_and_other_settings_replace_it_only_if_asked(laplacer):
    for seeds in (1, 2, 1):
        laplacer(*COPY, f"seeds={seeds}")
    assert len(calls()) == 4 and lines()[0]["solved"] == "4"
    assert "redo=true" in laplacer(*COPY, "placer.note=x").err
    Path("copying.py").write_text(PLACER + "# edited")
    assert "other code" in laplacer(*COPY).err
    assert laplacer(*COPY, "redo=true").status == 0
    assert len(list(Path("board").rglob("*.json.gz"))) == 2 and lines()[0]["runs"] == "2"


def test_exported_problems_are_placed_from_the_command_line(laplacer):
    laplacer("leaderboard", "export=true", "out=board")
    for line in lines("problems.csv"):
        keys = [f"{key}=board/{line[key]}" for key in ("graph", "cluster")]
        more = [f"microbatches={line['microbatches']}", "report=false", f"out=mine/{line['name']}"]
        assert laplacer("place", *keys, *more, "placer=heft").status == 0
    assert laplacer("leaderboard", "plans=mine", "out=board").err == ""
    assert lines()[0]["solved"] == "2"


def test_an_entry_of_format_version_1_keeps_opening(laplacer):
    Path("board/entries/old").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "fixtures/v1/entry.json", "board/entries/old")
    assert laplacer("leaderboard", "out=board").status == 0 and lines()[0]["solved"] == "1"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "Add placer=<name> or plans=<folder>"),
        ("plans=best placer=heft", "both given"),
        ("plans=nowhere", "is no folder"),
        ("plans=best split=train", "Score it with split=test"),
        ("placer=heft seeds=0", "Give a count from 1"),
    ],
)
def test_a_refusal_writes_nothing(laplacer, keys, message):
    result = laplacer("leaderboard", *keys.split(), "out=board")
    assert result.status == 1 and message in result.err and not Path("board").exists()


def test_a_users_file_is_not_overwritten(laplacer):
    Path("board").mkdir()
    Path("board/leaderboard.md").write_text("mine")
    assert "did not write its leaderboard.md" in laplacer("leaderboard", "plans=best", "out=board").err
