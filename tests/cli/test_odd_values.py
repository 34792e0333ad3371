import shutil

import pytest
from instances import chain

import laplacer as lp
from laplacer.rl.policy_file import SHIPPED

PLACE = ("place", "graph=g.json", "cluster=c.yaml", "budget.evaluations=5", "report=false")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cost_model=null", "there is no config 'cost_model/null'"),
        ("placer=5", "there is no config 'placer/5'"),
        ("out=${nothing}", "out: Interpolation key 'nothing' not found"),
    ],
)
def test_a_refusal_is_one_line(laplacer, override, message):
    result = laplacer(*PLACE, override)
    assert result.status == 1
    assert result.err.startswith(f"laplacer: {message}")


def test_an_empty_sweep_is_refused(laplacer):
    assert "holds no job" in laplacer(*PLACE, "--multirun", "seed=range(0)").err


def test_a_group_may_be_set_to_its_default_of_null(laplacer):
    laplacer(*PLACE, "placer=heft")
    assert "(+0.0% now): stream model" in laplacer("evaluate", "plan=out", "cost_model=null").out


def test_a_setting_takes_an_odd_path(laplacer):
    shutil.copy(SHIPPED, "my, é [1].safetensors")
    assert laplacer(*PLACE, "placer=pretrained", "placer.weights=my, é [1].safetensors").status == 0
    assert lp.load_plan("out/plan.json").placer == "pretrained"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("graphs=[vgg61]", "Did you mean 'vgg16'"),
        ("out=g.json", "out = g.json: cannot"),
        ("graphs=[idle.json]", "every op takes no time"),
    ],
)
def test_train_refuses_before_it_starts(laplacer, override, message):
    chain(seconds=0.0).save("idle.json")
    assert message in laplacer("train", "steps=1", "problems=1", "validation_problems=1", override).err
