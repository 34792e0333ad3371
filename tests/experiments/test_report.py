import csv
import re

import pytest

from laplacer import LaplacerError
from laplacer.experiments import Row, read_results, write_report, write_results
from laplacer.experiments.markup import Best, latex_text, markdown_text
from laplacer.experiments.outputs import write_figure
from laplacer.experiments.plots import make_plots
from laplacer.experiments.tables import make_tables

NAME = '=a|b_$x^^{2}$ & <i>"\\input{z}", é'


def run(placer, step_time, seed=0, **columns):
    columns = {"graph": "g", "cluster": "c", "search_seconds": 2, "budget": "2 s"} | columns
    return Row(placer=placer, seed=seed, step_time=step_time, fits=step_time is not None, **columns)


def titled(rows, words):
    return next(table for table in make_tables(rows) if words in table.title)


def test_rows_survive_the_file_as_a_spreadsheet_saves_it(tmp_path):
    rows = [run(NAME, 0.1, curve=[(0.5, 3, 0.1)], other_step_times={"dataflow": 0.2}), run("'b", None)]
    write_results(rows, path := tmp_path / "results.csv")
    assert ",\"'=a|b" in path.read_text()
    path.write_bytes(
        b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b"true", b"TRUE")
    )
    assert read_results(tmp_path) == rows


@pytest.mark.parametrize(
    "start", ["", " ", "\t", "\r", "\r\n", "\xa0", "\u200b", "\ufeff", "\0", "'", " ' ", "a\r"]
)
def test_a_formula_stays_text_and_reads_back_exactly(tmp_path, start):
    names = [start + end for end in ("=1+1", "+1", "-1 ", "@a\n", "\uff1d1", " ")]
    rows = [run(name, None, graph=name, error=name) for name in names]
    write_results(rows, path := tmp_path / "results.csv")
    with path.open(newline="", encoding="utf-8") as file:
        cells = [row["placer"] for row in csv.DictReader(file)]
    assert len(cells) == len(names) and all(cell[0] in "'a" for cell in cells)
    assert read_results(path) == rows


def test_a_long_curve_survives_the_file(tmp_path):
    rows = [run("a", 0.1, curve=[(at / 7, at, 0.1) for at in range(10_000)])]
    write_results(rows, tmp_path / "results.csv")
    assert read_results(tmp_path) == rows


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-9], "line 2: .*cut short"),
        (lambda text: text.replace("0.1", "-0.1"), "line 2: step_time = '-0.1'"),
        (lambda text: text.replace("0.1", "nan"), "line 2: step_time = 'nan'"),
        (lambda text: text.replace("0.1", ""), "line 2: .*step_time is empty"),
        (lambda text: text.replace(",", ";"), "no column 'graph'"),
        (lambda text: text + text.splitlines()[1], "line 3: .*Drop one"),
        (lambda text: text.splitlines()[0], "no run"),
    ],
)
def test_a_damaged_file_is_refused_with_its_place(tmp_path, damage, words):
    write_results([run("a", 0.1)], path := tmp_path / "results.csv")
    path.write_text(damage(path.read_text()))
    with pytest.raises(LaplacerError, match=f"results.csv: .*{words}"):
        read_results(path)


def test_a_method_that_sometimes_finds_no_fit_is_never_the_best():
    rows = [run("steady", 2), run("steady", 2, 1), run("lucky", 1), run("lucky", None, 1)]
    (_, steady), (_, lucky) = titled(rows, "Step time").rows
    assert (steady, lucky) == ("2000", "1000 (1/2 fit)")
    assert isinstance(steady, Best) and not isinstance(lucky, Best)
    assert titled(rows, "Paired").rows[0][3:5] == ["50.00% (both fit in 1/2 runs)", "0/0/1"]


def test_a_large_loss_is_shown_as_a_factor():
    assert titled([run("quick", 1), run("slow", 30)], "Paired").rows[0][3] == "30.00x the time"


def test_equal_episodes_compare_measured_search_times():
    episodes = {"budget": "20 episodes", "budget_episodes": 20, "episodes": 20}
    rows = [run("slow", 1, search_seconds=10, **episodes), run("fast", 1, search_seconds=1, **episodes)]
    assert titled(rows, "Paired").rows == [["fast", "slow", "1", "0.00%", "0/1/0", "1", "90.00%", "0/2"]]
    assert titled(rows, "Step time").rows == [["slow", "1000"], ["fast", "1000"]]


def test_an_interval_over_one_problems_seeds_says_so():
    rows = [run("a", 4), run("a", 4, 1), run("b", 1), run("b", 3, 1)]
    assert titled(rows, "Paired").rows[0][3] == "50.00% [25.00, 75.00] (one problem)"


def test_runs_that_did_not_converge_are_marked_wherever_they_count():
    rows = [
        run(one, 1, n, converged=one == "a" or n > 0, episodes=10 + 20 * n) for one in "ab" for n in (0, 1)
    ]
    for table in make_tables(rows):
        assert str(table.rows).count("†1/2") == 1 and "not converged" in table.note, table.title
    assert titled(rows, "Episodes").rows[0] == ["a", "20", "10", "30"]


def test_a_list_of_rivals_stands_for_the_better_on_each_problem():
    times = {"a": (2, 8), "b": (8, 4), "ours": (1, 5)}
    rows = [
        run(method, time, graph=graph, versus=[["a", "b", "absent"]] * (method == "ours"))
        for method, own in times.items()
        for graph, time in zip("gh", own, strict=True)
    ]
    _, rival, _, saved, record, *_ = titled(rows, "Paired").rows[-1]
    assert (rival, saved, record) == ("the better of a and b", "12.50% [-25.00, 50.00]", "1/0/1")


def test_a_note_states_limited_memory_and_unequal_graphs():
    facts = {"memory": 2**31, "memory_share": 0.5}
    rows = [run(method, 1, groups=groups, **facts) for method, groups in (("a", 9), ("b", 9), ("c", 50))]
    note = titled(rows, "Step time").note
    assert (
        "2.00 GiB for g (50% of its one-device peak)" in note
        and "c had 50 groups where the others had 9" in note
    )
    older = [run("a", 1, memory=2**31), run("a", 1, graph="h", memory=2**34)]
    assert "limited to 2.00 GiB for g." in titled(older, "Step time").note


def test_each_table_has_a_file_and_a_label_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    titles = ["Placeto's loop", "a b", "A/B", "図", "表", NAME * 9]
    write_report([run("a", 1, budget_title=title, experiment="My run") for title in titles], tmp_path)
    whole = (tmp_path / "tables.tex").read_text()
    slugs = re.findall(r"\\label\{tab:my-run-([-a-z0-9]+)\}", whole)
    assert len(set(slugs)) == len(titles) and slugs[0] == "step-time-placetos-loop-2-s"
    assert "Placeto's loop, at 2 s: step time" in whole
    for slug in slugs:
        assert (tmp_path / f"table-{slug}.tex").read_text().partition(r"\begin")[2] in whole


def test_the_opening_says_where_the_runs_come_from(tmp_path, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    facts = {"command": "laplacer bench a=`b`\nc", "versions": "Python 3, laplacer 1.0"}
    write_report([run(one, 1, commit=one * 3, machine=one, **facts) for one in "ab"], tmp_path)
    for name in ("tables.md", "tables.tex", "table-paired-2-s.tex"):
        text = (tmp_path / name).read_text()
        assert "not come from one commit: 1 from laplacer 1.0 at commit aaa and" in text
        assert "2 different machines" in text and "laplacer bench a=`b` c" in text


@pytest.mark.parametrize(("limit", "axis"), [("90 evaluations", "evaluations"), ("2 s", "search time (s)")])
def test_reordering_does_not_change_what_a_plot_counts(limit, axis):
    rows = [run("a", 1, budget=f"{limit} with reordering", evaluations=90, curve=[(0.1, 7, 1)])]
    assert make_plots(rows)["convergence"].get_supxlabel() == axis


def test_no_time_is_saved_against_a_rival_that_never_fit():
    rows = [run("a", None), run("b", 1, curve=[(0.02, 1, 1)])]
    assert titled(rows, "Paired").rows[0][-3:] == ["1/0/0", "1", "- (the rival never fit)"]


def test_every_comparison_gets_a_convergence_plot_with_bands():
    budgets = [("a", "2 s", 2), ("a", "1 s", 1), ("b", "90 evaluations", 0.5)]
    rows = [
        run(method, time, time, budget=budget, search_seconds=seconds, evaluations=90, curve=[(0.1, 7, time)])
        for method, budget, seconds in budgets
        for time in (1, 2)
    ]
    plots = make_plots(rows)
    assert list(plots) == ["convergence", "convergence-90-evaluations", "quality"]
    counted = plots["convergence-90-evaluations"]
    assert counted.get_supxlabel() == "evaluations" and counted.axes[0].lines[0].get_xydata()[
        0
    ] == pytest.approx([7, 1500])
    assert set(counted.axes[0].collections[0].get_paths()[0].vertices[:, 1]) == {1000, 2000}


def test_a_pdf_has_the_same_bytes_each_time_and_truetype_fonts(tmp_path):
    for name in "ab":
        write_figure(make_plots([run("a", 1)])["convergence"], tmp_path, name)
    content = (tmp_path / "a.pdf").read_bytes()
    assert content == (tmp_path / "b.pdf").read_bytes()
    assert b"/FontFile2" in content and b"/Type3" not in content and b"Date" not in content


def test_a_policy_that_loses_to_its_starting_plan_is_shown_as_it_is():
    assert titled([run("heft", 1), run("policy", 1, policy_step_time=3)], "own best").rows == [
        ["policy", "3000"]
    ]


def test_names_stay_text(tmp_path):
    assert markdown_text("a|b <i> *c* _d_ e_f [x](y)") == r"a\|b \<i\> \*c\* \_d\_ e_f [x]\(y)"
    assert latex_text(r"a_b & 5% \input{z}") == r"a\_b \& 5\% \textbackslash{}input\{z\}"
    assert latex_text("λ=2") == r"$\lambda$=2"
    write_report([run(NAME, 1, graph=NAME), run("_b", None, graph=NAME)], tmp_path)
    assert r"\input" not in (tmp_path / "tables.tex").read_text()
    assert (tmp_path / "quality.png").read_bytes().startswith(b"\x89PNG")


def test_quality_against_time_has_a_point_per_budget():
    rows = [
        run("a", time, budget=f"{seconds} s", search_seconds=seconds) for seconds, time in [(5, 2), (1, 3)]
    ]
    assert make_plots(rows)["quality"].axes[0].lines[0].get_xydata().tolist() == [[1, 1.5], [5, 1]]


def test_quality_is_plotted_though_no_method_ran_on_every_problem():
    rows = [run("a", 1), run("b", 2), run("large", 1, graph="h")]
    assert [line.get_label() for line in make_plots(rows)["quality"].axes[0].lines] == ["a", "b"]


def test_scaling_is_plotted_along_what_varies():
    facts = {"bandwidth": 1e9, "ops": 9, "single_device_time": 8}
    rows = [run("a", 8 / count, cluster=str(count), devices=count, **facts) for count in (2, 4, 8)]
    (axes,) = make_plots(rows)["scaling"].axes
    assert axes.get_xlabel() == "devices" and axes.lines[0].get_ydata().tolist() == [2, 4, 8]
