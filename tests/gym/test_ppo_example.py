import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from instances import fork_join, uniform_cluster

import laplacer as lp
from laplacer.cli import main

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def beside_the_example(tmp_path, monkeypatch):
    shutil.copy(EXAMPLES / "ppo_placer.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    sys.modules.pop("ppo_placer", None)


def test_ppo_trains_until_the_budget_ends_and_a_seed_fixes_its_plan():
    from ppo_placer import Ppo

    problem, budget = (fork_join(size=3e8), uniform_cluster(4)), lp.Budget(evaluations=25)
    first, again = (lp.place(*problem, Ppo(num_envs=2), budget, seed=1) for _ in range(2))
    assert first.evaluations == 25 and first.step_time < first.single_device_time
    assert (first.step_time, first.details) == (again.step_time, again.details)


def test_the_experiment_puts_ppo_in_a_table_with_its_rivals():
    fork_join().save("graph.json")
    experiment = yaml.safe_load((EXAMPLES / "configs/experiment/ppo.yaml").read_text())
    small = {"graphs": ["graph.json"], "seeds": 1, "budgets": [{"evaluations": 16}]}
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/ppo.yaml").write_text(yaml.safe_dump(experiment | small))
    assert main(["bench", "experiment=ppo", "--config-dir", "configs", "out=out", "workers=0"]) == 0
    table = Path("out/tables.md").read_text("utf-8")
    assert all(f"| {method} " in table for method in ("ppo", "random", "placeto", "anneal"))
