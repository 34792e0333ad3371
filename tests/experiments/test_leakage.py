from dataclasses import asdict, replace

import pytest

from laplacer.errors import LaplacerError
from laplacer.experiments import Built, Experiment, Grid, Run
from laplacer.experiments.leakage import nearest_training_graphs, warn_if_seen
from laplacer.placers.catalog import placer_named
from laplacer.rl.curriculum import TRAINING, draw_problem
from laplacer.rl.policy_file import Design, SavedPolicy
from laplacer.rl.training_settings import TrainingSettings
from laplacer.sources import load_graph
from laplacer.sources.generators import FAMILIES, generate_graph

SETTINGS = TrainingSettings(seed=5, problems=4, families=tuple(FAMILIES), graphs=("vgg16", "resnet50"))


def policy_file(folder, training):
    SavedPolicy(Design().build(), Design(), training, {}).save(folder / "policy.safetensors")
    return str(folder / "policy.safetensors")


def test_a_graph_that_was_trained_on_is_exposed(tmp_path):
    drawn = draw_problem((5, TRAINING, 2), SETTINGS.families, SETTINGS.graphs).graph
    graphs = {"drawn": drawn, "traced": load_graph("vgg16"), "unseen": load_graph("nmt")}
    found = nearest_training_graphs(graphs, policy_file(tmp_path, asdict(SETTINGS)))
    assert found["drawn"] == (f"{drawn.name} (problem 2)", 1)
    assert found["traced"] == ("vgg16", 1)
    assert found["unseen"].similarity < 0.6


def test_saved_cells_gain_the_figures_without_running_again(tmp_path):
    def run(**keys):
        def build(kind, name, settings):
            return Built(placer_named(name) if kind == "placer" else name, {"name": name})

        grid = {"graphs": ["vgg16"], "clusters": ["4xV100-pcie"], "methods": ["single"]}
        return Run(Grid("one", Experiment(**grid, budgets=[{"evaluations": 1}], **keys), build), tmp_path)

    before = run()
    list(before.execute(before.pending(), workers=0))
    after = run(training_graphs_of=policy_file(tmp_path, asdict(SETTINGS)))
    assert not after.pending()
    assert [(row.nearest_training_graph, row.similarity) for row in before.rows()] == [("", None)]
    assert [(row.nearest_training_graph, row.similarity) for row in after.rows()] == [("vgg16", 1)]


def test_a_policy_without_its_training_settings_is_refused(tmp_path):
    with pytest.raises(LaplacerError, match="does not record its seed"):
        nearest_training_graphs({}, policy_file(tmp_path, {}))


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({}, "towers"),
        ({"name": "two_towers-100"}, "two_towers"),
        ({"name": "nasnet"}, "searched_cells"),
        ({"name": "Qwen/Qwen3-8B", "info": {"heads": [32, 8]}}, "transformer"),
    ],
)
def test_a_test_graph_of_a_training_family_gets_a_warning_that_names_it(changes, family, recwarn):
    tested = {"mine": replace(generate_graph("towers", 5, seed=3), **changes)}
    others = tuple(name for name in TrainingSettings().families if name != family)
    warn_if_seen("gine", TrainingSettings(graphs=(), families=others), tested)
    assert not recwarn
    with pytest.warns(
        UserWarning, match=rf"of mine, .* methods\.gine\.pretrain\.families without {family}\.$"
    ):
        warn_if_seen("gine", TrainingSettings(graphs=()), tested)
