from dataclasses import asdict, replace

import pytest
import torch
from instances import fork_join, uniform_cluster

import laplacer as lp
from laplacer.cli import main
from laplacer.placers import LpcaGat, Pretrained
from laplacer.rl.policy_file import SHIPPED, load_policy
from laplacer.rl.pretraining import pretrain
from laplacer.rl.training_settings import TrainingSettings

TINY = TrainingSettings(
    steps=6, problems_per_step=2, problems=3, validation_problems=1, checkpoint_every=2, graphs=()
)


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    def press_ctrl_c(step):
        if step == 3:
            raise KeyboardInterrupt

    unbroken = pretrain(TINY, tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        pretrain(TINY, tmp_path / "broken", press_ctrl_c)
    halfway, steps = load_policy(tmp_path / "broken/policy.safetensors").policy, []
    resumed = pretrain(TINY, tmp_path / "broken", steps.append)
    assert steps == [3, 4, 5, 6]
    torch.testing.assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
    assert not halfway.device_head[-1].weight.equal(resumed.policy.device_head[-1].weight)
    assert not halfway.order_head[-1].weight.equal(resumed.policy.order_head[-1].weight)
    assert resumed.training["curve"] == unbroken.training["curve"]
    with pytest.raises(lp.LaplacerError, match="trained with seed = 0, not 1"):
        pretrain(replace(TINY, seed=1), tmp_path / "broken")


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
    assert training == {
        k: list(v) if isinstance(v, tuple) else v for k, v in asdict(TrainingSettings()).items()
    }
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
