from dataclasses import asdict, replace

import pytest
import torch
from instances import fork_join, uniform_cluster

import laplacer as lp
from laplacer.cli import main
from laplacer.placers import LpcaGat, Pretrained
from laplacer.rl import curriculum, pretraining
from laplacer.rl.cuts import training as cut_training
from laplacer.rl.policy_file import SHIPPED, load_policy
from laplacer.rl.pretraining import DECODER, pretrain
from laplacer.rl.training_settings import ALL_FAMILIES, TrainingSettings, validation_size
from laplacer.sources.generators import FAMILIES, generate_graph

pytestmark = pytest.mark.slow

SIZES = {"steps": 6, "problems_per_step": 2, "problems": 3, "validation_problems": 1, "checkpoint_every": 2}
TINY = TrainingSettings(**SIZES, families=("towers", "nested"), graphs=())


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    def press_ctrl_c(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    def note(stage, done, total):
        steps.extend([done] * (stage == DECODER))

    unbroken = pretrain(TINY, tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        pretrain(TINY, tmp_path / "broken", press_ctrl_c)
    halfway, steps = load_policy(tmp_path / "broken/policy.safetensors").policy, []
    resumed = pretrain(TINY, tmp_path / "broken", note)
    assert steps == [4, 5, 6]
    torch.testing.assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
    assert not halfway.device_head[-1].weight.equal(resumed.policy.device_head[-1].weight)
    assert not halfway.order_head[-1].weight.equal(resumed.policy.order_head[-1].weight)
    assert resumed.training["curve"] == unbroken.training["curve"]
    with pytest.raises(lp.LaplacerError, match="trained with seed = 0, not 1"):
        pretrain(replace(TINY, seed=1), tmp_path / "broken")


@pytest.mark.parametrize("stage", ["long searches", "imitation", "policy_gradient"])
def test_the_cut_network_resumes_from_any_stage_to_the_same_weights(stage, tmp_path, monkeypatch):
    monkeypatch.setattr(pretraining, "_STEPS_PER_ROUND", 2)
    monkeypatch.setattr(cut_training, "PAIRS_PER_ROUND", 2)
    monkeypatch.setattr(
        curriculum, "generate_graph", lambda family, _, *more: generate_graph(family, 20, *more)
    )

    def press_ctrl_c(at, done, total):
        if (at, done) == (stage, 2):
            raise KeyboardInterrupt

    unbroken = pretrain(TINY, tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        pretrain(TINY, tmp_path / "broken", press_ctrl_c)
    resumed = pretrain(TINY, tmp_path / "broken")
    assert unbroken.cuts.tilt.any() and resumed.training == unbroken.training
    torch.testing.assert_close(resumed.cuts.state_dict(), unbroken.cuts.state_dict(), rtol=0, atol=0)


def test_a_run_from_before_the_traced_families_resumes_with_its_own(tmp_path):
    earlier = replace(TINY, families=tuple(FAMILIES))
    pretrain(earlier, tmp_path)
    assert (
        pretrain(replace(earlier, families=ALL_FAMILIES), tmp_path).training["families"] == earlier.families
    )


def test_validation_shares_no_traced_graph_with_training(tmp_path, monkeypatch):
    monkeypatch.setattr(curriculum, "trace_architecture", lambda _, seed: generate_graph("towers", 9, seed))
    problems = curriculum.Curriculum(TrainingSettings(families=("unet",), graphs=()), tmp_path)
    seen, unseen = ({problems.problem(stream, n).graph.name for n in range(30)} for stream in range(2))
    assert len(seen) > 5 and len(unseen) == 2 and not seen & unseen


def test_the_verb_writes_a_policy_that_both_placers_take(tmp_path):
    keys = "steps=2 problems=1 validation_problems=1 graphs=[] families=[towers] encoder=gat"
    assert main(["train", *keys.split(), f"out={tmp_path}"]) == 0
    assert [row.split(",")[0] for row in (tmp_path / "validation.csv").read_text().split()] == [
        "step",
        "0",
        "2",
    ]
    path = str(tmp_path / "policy.safetensors")
    for placer in (Pretrained(weights=path), LpcaGat(pretrained=path, refine=False)):
        assert lp.place(fork_join(), uniform_cluster(4), placer, lp.Budget(evaluations=9)).step_time < 4


def test_the_shipped_policy_is_small_and_made_by_the_defaults():
    training = dict(load_policy().training)
    assert training.pop("curve")[-1][0] == TrainingSettings().steps
    assert training.pop("cut_curve")[-1][0] == training.pop("round") > 0
    defaults = TrainingSettings(validation_problems=validation_size(TrainingSettings()))
    assert training == {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(defaults).items()}
    assert SHIPPED.stat().st_size < 2e6


@pytest.mark.parametrize("content", [b"", SHIPPED.read_bytes()[:-100], b"\x80\x04pickle"], ids=len)
def test_a_damaged_policy_is_refused(tmp_path, content):
    (path := tmp_path / "p.safetensors").write_bytes(content)
    with pytest.raises(lp.LaplacerError, match=r"p\.safetensors: not a usable policy"):
        load_policy(path)


@pytest.mark.gpu
def test_training_on_cuda_moves_the_weights(tmp_path):
    pretrain(replace(TINY, device="cuda"), tmp_path)
    assert load_policy(tmp_path / "policy.safetensors").policy.device_head[-1].weight.any()
