"""Curves, callbacks, extending a run, and what it is validated on."""

import csv
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from instances import fork_join, uniform_cluster

import laplacer as lp
from laplacer.cli import main
from laplacer.cost.model import evaluator_of
from laplacer.rl import TrainingSettings, curriculum, decoder_training, pretrain, pretraining
from laplacer.rl.curriculum import TRAINING, VALIDATION, Curriculum
from laplacer.rl.cuts import searches
from laplacer.rl.cuts import training as cut_training
from laplacer.rl.policy_file import Design, read_training
from laplacer.sources.generators import generate_graph

pytestmark = pytest.mark.slow

V1 = Path(__file__).parents[1] / "fixtures/v1"
SIZES = {"steps": 4, "problems_per_step": 1, "problems": 2, "validation_problems": 1, "samples": 2}
TINY = TrainingSettings(**SIZES, checkpoint_every=3, families=("towers",), graphs=())
STEPS = [("decoder", n) for n in range(5)] + [("imitation", n) for n in range(1, 5)]
STEPS += [("policy_gradient", 1), ("policy_gradient", 2)]


@pytest.fixture(autouse=True, scope="module")
def small_problems_and_rounds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            curriculum, "generate_graph", lambda family, _, *more: generate_graph(family, 12, *more)
        )
        patch.setattr(searches, "_MOST_EVALUATIONS", 30)
        patch.setattr(pretraining, "_STEPS_PER_ROUND", 2)
        patch.setattr(cut_training, "PAIRS_PER_ROUND", 1)
        yield


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its folder, its policy and its callback's calls."""
    out, calls = tmp_path_factory.mktemp("finished"), []
    return out, pretrain(TINY, out, callback=lambda *call: calls.append(call)), calls


def rows_of(folder):
    rows = csv.DictReader((folder / "curves.csv").read_text().splitlines())
    return [
        (row.pop("stage"), int(row.pop("step")), {name: float(text) for name, text in row.items() if text})
        for row in rows
    ]


def assert_same_weights(one, other):
    for network in ("policy", "cuts"):
        ours, theirs = (getattr(saved, network).state_dict() for saved in (one, other))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_csv_holds_what_the_callback_was_told_of_every_step(finished):
    out, saved, calls = finished
    assert [call[:2] for call in calls] == STEPS
    assert rows_of(out) == [(stage, step, pytest.approx(figures, rel=1e-5)) for stage, step, figures in calls]
    figures = {(stage, step): found for stage, step, found in calls}
    assert figures["decoder", 1].keys() == {"reward", "loss", "entropy", "learning_rate"}
    assert figures["imitation", 3].keys() == {"loss", "entropy", "learning_rate", "validation"}
    assert figures["policy_gradient", 1].keys() == {"reward", "entropy", "learning_rate", "validation"}
    assert saved.training["curve"] == [[step, figures["decoder", step]["validation"]] for step in (0, 3, 4)]


def test_a_policy_that_chooses_blindly_has_the_entropy_of_a_die():
    policy, instance = (
        Design().build(),
        Design().prepare(evaluator_of(lp.Simulator(fork_join(), uniform_cluster(4)))),
    )
    sharp = decoder_training.add_gradient(policy, instance, 8, np.random.default_rng(0))
    policy.device_head.prior.zero_()
    blind = decoder_training.add_gradient(policy, instance, 8, np.random.default_rng(0))
    assert sharp["entropy"] < blind["entropy"] == pytest.approx(math.log(4), rel=1e-4)
    assert blind["reward"] < sharp["reward"] <= math.log(4)


def test_a_run_that_is_stopped_after_every_step_leaves_the_curves_and_weights_of_an_unbroken_one(
    finished, tmp_path
):
    for done in range(1, len(STEPS) + 1):
        saved = pretrain(TINY, tmp_path, callback=lambda *_: True)
        assert [row[:2] for row in rows_of(tmp_path)] == STEPS[:done]
    assert_same_weights(saved, finished[1])
    for name in ("curves.csv", "validation.csv"):
        assert (tmp_path / name).read_text() == (finished[0] / name).read_text()


def test_the_curves_are_written_while_it_runs_and_when_a_callback_fails(tmp_path, monkeypatch):
    def watch(stage, step, figures):
        if step == 1:
            assert rows_of(tmp_path)[-1][:2] == (stage, step)
            monkeypatch.setattr(pretraining, "_SAVE_SECONDS", math.inf)
        return 1 / (step - 2)  # only True stops a run

    monkeypatch.setattr(pretraining, "_SAVE_SECONDS", -1)
    with pytest.raises(ZeroDivisionError):
        pretrain(TINY, tmp_path, callback=watch)
    assert read_training(tmp_path / "checkpoint.safetensors")["step"] == 2


def test_tensorboard_gets_each_point_once_though_a_run_was_killed(finished, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    checkpoint = tmp_path / "checkpoint.safetensors"
    pretrain(TINY, tmp_path, callback=lambda stage, step, _: step == 1)
    early = checkpoint.read_bytes()
    pretrain(TINY, tmp_path, callback=lambda stage, step, _: step == 3, tensorboard=True)
    checkpoint.write_bytes(early)
    (tmp_path / "tensorboard/notes.txt").write_text("mine")
    pretrain(TINY, tmp_path, tensorboard=True)
    log = events.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    found = [(tag, one.step, one.value) for tag in log.Tags()["scalars"] for one in log.Scalars(tag)]
    told = [(f"{stage}/{name}", step, row[name]) for stage, step, row in finished[2] for name in row]
    assert sorted(found) == [(tag, step, pytest.approx(value)) for tag, step, value in sorted(told)]
    assert (tmp_path / "tensorboard/notes.txt").exists()


def test_what_would_fail_later_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.delattr(Curriculum, "problem")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(lp.LaplacerError, match=r"\[tensorboard\]"):
        pretrain(TINY, tmp_path, tensorboard=True)
    with pytest.raises(lp.LaplacerError, match=r"callback\(stage, step, figures\)"):
        pretrain(TINY, tmp_path, callback=lambda step: None)
    with pytest.raises(lp.LaplacerError, match=r"steps = 2\.5\. Give a whole number"):
        pretrain(replace(TINY, steps=2.5), tmp_path)
    (tmp_path / "curves.csv").write_text("mine")
    with pytest.raises(lp.LaplacerError, match="laplacer did not write this"):
        pretrain(TINY, tmp_path)


def test_more_steps_extend_both_networks_and_fewer_are_refused(finished, tmp_path):
    longer, calls = replace(TINY, steps=6), []
    out, broken = (shutil.copytree(finished[0], tmp_path / name) for name in ("unbroken", "broken"))
    extended = pretrain(longer, out, callback=lambda *call: calls.append(call))
    added = [(stage, step) for stage in ("decoder", "imitation") for step in (5, 6)]
    assert [call[:2] for call in calls] == [*added, ("policy_gradient", 3)]
    assert [row for row in rows_of(out) if row[:2] in STEPS] == rows_of(finished[0])
    assert calls[0][2]["learning_rate"] == pytest.approx(0.004 * (1 + math.cos(math.pi * 4 / 6)) / 2 / 50)
    assert not extended.cuts.edge.weight.equal(finished[1].cuts.edge.weight)
    pretrain(longer, broken, callback=lambda *_: True)
    assert_same_weights(pretrain(longer, broken), extended)
    with pytest.raises(lp.LaplacerError, match="steps = 6, which cannot be shortened to 4"):
        pretrain(TINY, out)


def test_validation_is_the_same_for_every_run_and_none_trains_on_it(tmp_path, monkeypatch):
    def problems(stream, **keys):
        settings = TrainingSettings(families=("unet", "towers"), **{"graphs": ("vgg16",)} | keys)
        models = map(Curriculum(settings, tmp_path).problem, [stream] * 8, range(8))
        return [(model.graph.whole.fingerprint, model.cluster.fingerprint) for model in models]

    monkeypatch.setattr(curriculum, "trace_architecture", lambda _, seed: generate_graph("towers", 9, seed))
    validation = problems(VALIDATION)
    assert validation == problems(VALIDATION, seed=1, problems=8, graphs=())
    trained = {graph for seed in range(3) for graph, _ in problems(TRAINING, seed=seed)}
    assert not trained & {graph for graph, _ in validation}


def test_an_untrained_decoder_validates_alike_under_every_seed(finished, tmp_path):
    saved = pretrain(replace(TINY, seed=7, problems=9), tmp_path, callback=lambda *_: True)
    assert saved.training["curve"] == finished[1].training["curve"][:1]


def test_extending_a_checkpoint_of_the_release_says_that_validation_changed(tmp_path):
    before = dict(read_training(shutil.copy(V1 / "checkpoint.safetensors", tmp_path)))
    curve = before.pop("curve")
    with pytest.warns(UserWarning, match="up to step 2, on other problems"):
        saved = pretrain(TrainingSettings(**before | {"steps": 3, "validation_problems": None}), tmp_path)
    assert saved.training["curve"][:-1] == curve and saved.training["validation_changed_after"] == 2


class StopAt:
    def __init__(self, step):
        self.step = step

    def __call__(self, stage, step, figures):
        return step == self.step


def test_the_command_line_takes_a_callback(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_callback", sys.modules[__name__])
    train = ["train", "problems=1", "graphs=[]", "families=[towers]", f"out={tmp_path}"]
    assert main([*train, "callback._target_=my_callback.StopAt", "callback.step=2"]) == 0
    assert [row[:2] for row in rows_of(tmp_path)] == STEPS[:3]


def test_the_settings_and_the_environment_import_no_torch():
    program = (
        "import sys; from laplacer.rl import PlacementEnv, TrainingSettings; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
