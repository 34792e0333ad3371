"""Nonsense in Hydra's own keys, and configs that expand without end, get a message."""

from pathlib import Path

import pytest

PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=single", "budget.evaluations=5", "report=false")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hydra.verbose=5", "Hydra cannot run with hydra.verbose=5"),
        ("hydra.run.dir=g.json/x", "Not a directory"),
        ("hydra.job.env_copy=[NO_SUCH_VARIABLE]", "NO_SUCH_VARIABLE"),
        ("hydra.hydra_logging.version=7", "Unsupported version"),
        ("+hydra.verbos=true", "Did you mean 'hydra.verbose'"),
        ("-m hydra.sweeper.max_batch_size=0", "Hydra cannot run with hydra.sweeper.max_batch_size=0"),
        ("-m hydra.launcher._target_=pathlib.Path", "Invalid plugin"),
        ("-m seed=range(1000000000000)", "the sweep over seed is past the limit of 10,000 jobs"),
        ("-m seed=shuffle(range(1000000000000))", "past the limit of 10,000 jobs"),
        ("-m seed=range(200) batch_size=range(200)", "the sweep over seed, batch_size is past"),
        ("-m seed=range(0,nan)", "Hydra cannot read this"),
        ("placer._recursive_=maybe", "Give true or false"),
        ("placer._convert_=al", "Did you mean 'all'"),
        ("placer._target_=pathlib.Path", "pathlib.Path is no placer"),
        ("cost_model._target_=pathlib.Path", "pathlib.Path made no cost model"),
        ("cost_model._target_=math.sqrt", "math.sqrt made no cost model"),
    ],
)
def test_bad_overrides(laplacer, arguments, message):
    result = laplacer(*PLACE, *arguments.split())
    assert result.status == 1
    assert message in result.err


def layers(first, repeat):
    """Eight keys, each of which repeats the one before ten times."""
    return f"k0: &k0 {first}\n" + "".join(f"k{n + 1}: &k{n + 1} {repeat(f'k{n}')}\n" for n in range(8))


def under_placer(text):
    return "placer:\n" + "".join(f"  {line}\n" for line in text.splitlines())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layers("[1]", lambda key: f"[{f'*{key}, ' * 10}]"), "20,000 values"),
        (under_placer(layers("x", lambda key: f"${{.{key}}}" * 10)), "with each ${key} expanded"),
        (under_placer(layers("x", lambda key: [f"${{placer.{key}}}"] * 10)), "with each ${key} expanded"),
        ("hydra: {verbose: 5}", "Hydra cannot run with the config files in ."),
        ("hydra: {sweeper: {params: {seed: range(1000000000)}}}", "past the limit of 10,000 jobs"),
    ],
    ids=["aliases", "text references", "list references", "own key", "sweep"],
)
def test_bad_config_files(laplacer, text, message):
    Path("mine.yaml").write_text(text)
    result = laplacer(*PLACE, "--multirun", "--config-dir", ".", "--config-name", "mine")
    assert result.status == 1
    assert message in result.err


def test_files_that_include_each_other_many_times_are_refused(laplacer):
    for level in range(10):
        entries = [f"/level{level + 1}@copy{copy}" for copy in range(10)] if level < 9 else []
        Path(f"level{level}.yaml").write_text(f"defaults: {entries}")
    assert "Include less" in laplacer(*PLACE, "--config-dir", ".", "--config-name", "level0").err


def test_a_sweep_in_a_file_is_not_dropped_silently(laplacer):
    Path("mine.yaml").write_text("hydra: {sweeper: {params: {seed: '0,1'}}}")
    assert "Add --multirun" in laplacer(*PLACE, "--config-dir", ".", "--config-name", "mine").err


def test_an_error_in_ones_own_placer_is_not_blamed_on_hydras_keys(laplacer):
    Path("broken").touch()
    with pytest.raises(RuntimeError, match="no luck"):
        laplacer(*PLACE, "placer._target_=own.Fixed", "placer.trouble=raise", "seed=1", "hydra.verbose=false")


@pytest.mark.parametrize(
    ("target", "message"),
    [("builtins.dict", "the encoder is a dict"), ("torch.nn.Identity", "returned Data")],
)
def test_an_unrelated_class_is_no_encoder(laplacer, target, message):
    encoder = (f"placer.encoder._target_={target}", "placer.encoder._partial_=true")
    assert message in laplacer(*PLACE[:3], "budget.evaluations=3000", *encoder).err


def test_a_plain_torch_layer_is_no_encoder(laplacer):
    result = laplacer(*PLACE[:3], "budget.evaluations=3000", "placer.encoder._target_=torch.nn.ReLU")
    assert "ReLU is no encoder" in result.err
