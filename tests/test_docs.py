import re
from pathlib import Path

import pytest

import laplacer as lp
from laplacer.cli import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def run_snippets(page):
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S):
        exec(snippet, names)
    return names


def test_the_readmes_python_trains_on_both_devices():
    names = run_snippets("README.md")
    assert set(names["plan"].devices) == {0, 1}
    assert names["loss"].item() == pytest.approx(names["model"](names["x"]).item(), rel=1e-4)
    assert all(weight.grad.any() for weight in names["model"].parameters())


def test_the_readmes_command_beats_one_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(re.search(r"^laplacer (place .*)$", README, re.M)[1].split()) == 0
    plan = lp.load_plan("out/inception/plan.json")
    assert plan.step_time < plan.single_device_time


def test_the_manuals_first_snippets_run():
    names = run_snippets("docs/concepts.md")
    assert names["timeline"].step_time == pytest.approx(names["times"].min())
    assert run_snippets("docs/lpca-gat.md")["embeddings"].shape[1] == 32


def test_the_readmes_table_is_the_committed_one():
    tables = (ROOT / "benchmarks/results/paper/tables.md").read_text(encoding="utf-8")
    means = re.sub(r" \[.*?\]", "", tables)
    rows = re.search(r"^\| method .*?\n\n", README, re.M | re.S)[0].strip().splitlines()
    assert [row for row in rows if row not in means] == []


def test_every_link_leads_to_a_file():
    pages = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([\w./-]+)[)#]", page.read_text(encoding="utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []
