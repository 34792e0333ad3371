import shutil
import sys
from pathlib import Path

import pytest

from laplacer.experiments import read_results
from laplacer.rl import pretraining
from laplacer.rl.policy_file import read_training

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = "{steps: 2, problems: 1, problems_per_step: 1, samples: 2, validation_problems: 1, families: [towers]"
EXPERIMENT = f"""
graphs: [g.json]
clusters: [c.yaml]
budgets: [{{evaluations: 20}}, {{evaluations: 30}}]
seeds: [4]
methods:
  mine:
    placer: pretrained
    settings: {{encoder: {{_target_: encoders.Linear, _partial_: true}}, components: 4}}
    pretrain: {TINY}, graphs: [], checkpoint_every: 1}}
  heft:
"""
ENCODERS = """
from pathlib import Path
import torch

class Linear(torch.nn.Linear):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)

    def forward(self, data):
        if Path("broken").exists():
            raise RuntimeError("no luck")
        return super().forward(data.x)
"""


@pytest.fixture
def bench(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(EXPERIMENT)
    Path("encoders.py").write_text(ENCODERS)
    yield lambda *more: laplacer("bench", "experiment=mine", "workers=0", "out=o", "-cd", ".", *more)
    sys.modules.pop("encoders", None)


@pytest.fixture
def trained(monkeypatch):
    """The seed of each training that has begun."""
    seeds, pretrain = [], pretraining.pretrain

    def noting(settings, *args, **kwargs):
        seeds.append(settings.seed)
        return pretrain(settings, *args, **kwargs)

    monkeypatch.setattr(pretraining, "pretrain", noting)
    return seeds


def test_a_method_is_trained_once_a_seed_and_again_after_a_change(bench, trained):
    assert bench().status == 0 and trained == [4]
    rows = read_results("o")
    assert [row.fits for row in rows] == [True] * 4
    assert [bool(row.pretraining_seconds) for row in rows] == [True, False] * 2
    assert bench("keep=weights", "budget.evaluations=40").status == 0 and trained == [4]
    training = read_training("o/weights/mine/seed-4/policy.safetensors")
    assert (training["seed"], training["components"], training["encoder"]) == (4, 4, "outside: Linear")
    Path("encoders.py").write_text(ENCODERS + "# edited\n")
    assert bench().status == 0 and trained == [4] * 2
    assert bench("experiment.methods.mine.pretrain.steps=1").status == 0 and trained == [4] * 3
    assert bench("redo=mine").status == 0 and trained == [4] * 4


def test_a_failed_training_fails_only_its_cells_and_an_interrupted_one_resumes(bench, monkeypatch):
    Path("broken").touch()
    assert bench().status == 1
    failed = "its pretraining failed: RuntimeError: no luck"
    assert [row.error for row in read_results("o")] == [failed, ""] * 2
    Path("broken").unlink()
    steps, add_gradient = [], pretraining.add_gradient

    def stop_in_the_second(*args):
        steps.append(len(steps) + 1)
        if len(steps) == 2:
            raise KeyboardInterrupt
        return add_gradient(*args)

    monkeypatch.setattr(pretraining, "add_gradient", stop_in_the_second)
    assert [bench().status for _ in range(2)] == [130, 0] and len(steps) == 3


def test_no_two_shards_train_the_same(bench, trained):
    search = ("experiment.methods.mine.placer=lpca_gat", "experiment.methods.mine.settings.encoder=gat")
    for shard in (0, 1):
        assert bench(*search, "workers=2", f"shard={shard}", f"out=o{shard}").status == 0
    assert trained == [4] and len(list(Path().glob("o?/cells/*.json"))) == 4


def test_a_test_graph_among_the_training_graphs_gets_a_warning(bench):
    Path("broken").touch()  # the warning comes first
    assert "not zero-shot" in bench("experiment.methods.mine.pretrain.graphs=[g.json]").err
    assert "zero-shot" not in bench().err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("pretrain.step=1", "'steps'"),
        ("pretrain.steps=many", "steps = 'many'"),
        ("pretrain.steps=0", "steps = 0"),
        ("pretrain.seed=1", "`seeds`"),
        ("pretrain.components=2", "only once"),
        ("settings.weights=w.safetensors", "sets weights itself"),
        ("placer=heft", "Heft takes no pretrained weights"),
    ],
)
def test_a_mistake_is_refused_before_any_training(bench, change, words):
    result = bench(f"++experiment.methods.mine.{change}")
    assert result.status == 1 and words in result.err and not Path("o").exists()


def test_the_example_puts_an_outside_encoder_beside_lpca_gat_in_latex(laplacer, monkeypatch):
    monkeypatch.setattr("laplacer.experiments.plots.make_plots", lambda rows: {})
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)
    lines = Path("own_encoder.py").read_text("utf-8").splitlines()
    command = next(line for line in lines if line.startswith("laplacer ")).split()[1:]
    small = f"++experiment.methods.lpca_gat.pretrain={TINY}, graphs: []}}".replace(" ", "")
    result = laplacer(*command, small, "experiment.graphs=[g.json]", "workers=0", "out=o")
    sys.modules.pop("own_encoder")
    assert result.status == 0 and len(lines) <= 30 and "zero-shot" not in result.err
    rows = read_results("o")
    latex = [line.strip() for path in Path("o").rglob("*.tex") for line in path.read_text().splitlines()]
    for label, encoder in (("lpca_gat", "lpca_gat"), ("gine", "outside: Gine")):
        trainings = [read_training(f"o/weights/{label}/seed-{seed}/policy.safetensors") for seed in range(3)]
        assert [(one["encoder"], one["seed"], one["steps"]) for one in trainings] == [
            (encoder, seed, 2) for seed in range(3)
        ]
        mean = sum(row.step_time for row in rows if row.placer == label) / 3
        start = label.replace("_", r"\_") + " & "
        assert any(line.startswith(start) and f"{1000 * mean:.0f}" in line for line in latex)
    assert any(line.startswith(r"gine & lpca\_gat & 1") for line in latex)
