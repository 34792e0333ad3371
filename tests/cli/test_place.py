import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from instances import chain, uniform_cluster

from laplacer import load_plan
from laplacer.cli import VERBS
from laplacer.cost import COST_MODELS
from laplacer.placers import PLACERS

PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=random", "budget.evaluations=50")
OWN = (*PLACE, "placer._target_=own.Fixed")
EXAMPLES = Path(__file__).parents[2] / "examples"


def files_in(folder="."):
    return {str(path) for path in Path(folder).rglob("*") if not path.name.startswith(".laplacer-")}


def test_place_writes_its_files_under_out_and_nowhere_else(laplacer):
    before = files_in()
    result = laplacer(*PLACE, "out=o", "microbatches=2", "seed=3")
    plan = load_plan("o/plan.json")
    assert (result.status, plan.microbatches, plan.seed) == (0, 2, 3) and 0 < plan.evaluations <= 50
    assert str(plan) in result.out
    written = ("plan.json", "graph.json.gz", "config.yaml", "report.html", "trace.json")
    assert files_in() - before == {"o", *(f"o/{name}" for name in written)}


def test_a_result_is_a_warm_start_for_the_next(laplacer):
    laplacer(*PLACE, "out=all, é/first", "report=false")
    again = ("placer=anneal", "budget.evaluations=1", "warm_start=all, é", "out=o", "report=false")
    assert laplacer(*PLACE[:3], *again).status == 0
    assert load_plan("o/plan.json").devices.tolist() == load_plan("all, é/first/plan.json").devices.tolist()


def test_a_saved_config_repeats_the_run(laplacer):
    laplacer(*PLACE, "out=o", "seed=5")
    assert laplacer("place", "--config-dir", "o", "--config-name", "config", "out=again").status == 0
    assert load_plan("again/plan.json").devices.tolist() == load_plan("o/plan.json").devices.tolist()


@pytest.mark.parametrize("sweep", [(), ("--multirun",)])
@pytest.mark.parametrize("folder", ["a b, é [1] (x)", "it's={x}", "back\\slash", "007"])
def test_awkward_paths_are_taken_as_typed(laplacer, folder, sweep):
    Path(folder).mkdir()
    shutil.copy("g.json", folder)
    assert laplacer(*PLACE, f"graph={folder}/g.json", f"out={folder}", *sweep).status == 0
    assert Path(folder, "0" * len(sweep), "plan.json").is_file()


def test_each_job_of_a_sweep_has_a_folder_and_a_failure_stops_no_other(laplacer):
    result = laplacer(*PLACE, "--multirun", "graph=nowhere,g.json", "seed=0,1", "out=o")
    assert result.status == 1 and "2 of 4 jobs failed" in result.err
    assert [load_plan(f"o/{job}/plan.json").seed for job in (2, 3)] == [0, 1]


@pytest.mark.parametrize("setting", ["placer.device=1", "+placer.device=1", "++placer.device=1"])
def test_a_setting_of_ones_own_class_needs_no_plus(laplacer, setting):
    assert laplacer(*OWN, setting).status == 0
    assert set(load_plan("out/plan.json").devices) == {1}


def test_cfg_shows_the_defaults_of_a_class_named_in_a_config_dir(laplacer):
    Path("my configs/placer").mkdir(parents=True)
    Path("my configs/placer/mine.yaml").write_bytes(b"\xef\xbb\xbf_target_: own.Fixed\r\n\r\n")
    result = laplacer("place", "placer=mine", "--config-dir", "my configs", "--cfg", "job")
    assert yaml.safe_load(result.out)["placer"] == {"_target_": "own.Fixed", "device": 0, "trouble": ""}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["budget.secnds=1"], "'budget.seconds'"),
        (["seconds=1"], "'budget.seconds'"),
        (["+sed=1"], "'seed'"),
        (["placer=singel"], "'single'"),
        (["placer._target_=own.Fixed", "placer.devise=1"], "'device'"),
        (["placer._target_=nowhere.Fixed"], "No module named 'nowhere'"),
        (["seed=abc"], "seed: Value 'abc'"),
        (["seed=1,2"], "--multirun"),
        (["seed=(("], "cannot read"),
        (["seed=" + "9" * 5000], "5000 digits"),
        (["placer._target_=own.Fixd"], "Did you mean 'Fixed'"),
        (["placer=[heft,anneal]"], "choose one"),
        (["placer=lpca_gat", "placer.encoder._target_=laplacer.nn.GAT"], "`_partial_: true`"),
        (["placer=lpca_gat", "placer.encoder={_target_:laplacer.nn.GAT,_partial_:true,head:2}"], "'heads'"),
        (["budget.seconds=-1"], "seconds = -1"),
        (["microbatches=some"], "'some'"),
        (["cluster=4xV100-pci"], "'4xV100-pcie'"),
        (["cluster=null"], "cluster is missing"),
        (["graph="], "graph is empty"),
        (["g.json"], "not key=value"),
        (["--config-dir", "nowhere"], "no folder"),
        (["--experimental-rerun", "x"], "pickle"),
    ],
)
def test_a_mistake_gets_its_remedy_and_leaves_no_file(laplacer, arguments, words):
    before = files_in()
    result = laplacer(*PLACE, *arguments)
    assert result.status == 1 and result.err.startswith("laplacer: ") and words in result.err
    assert files_in() == before


def test_a_config_file_is_held_to_the_yaml_limits(laplacer):
    Path("placer").mkdir()
    Path("placer/deep.yaml").write_text("a: " + "[" * 50 + "]" * 50)
    assert "deep.yaml: not usable YAML" in laplacer(*PLACE, "placer=deep", "--config-dir", ".").err


def test_an_unwritable_out_is_refused_before_the_search(laplacer):
    assert "cannot be written" in laplacer(*OWN, "out=g.json/inside").err
    assert not Path("calls.txt").exists()


def test_ctrl_c_keeps_the_best_plan(laplacer):
    assert laplacer(*PLACE, "placer._target_=own.Interrupted").status == 130
    assert load_plan("out/plan.json").interrupted


def test_a_terminal_gets_a_progress_bar(laplacer, monkeypatch):
    assert laplacer(*PLACE).err == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "50 plans, best" in laplacer(*PLACE).err


def test_evaluate_finds_the_problem_again_and_takes_another_cluster(laplacer):
    laplacer(*PLACE, "out=o")
    uniform_cluster(2, bandwidth=1e3).save("slow.yaml")
    assert laplacer("evaluate", "plan=o", "out=same").status == 0
    assert laplacer("evaluate", "plan=o/plan.json", "cluster=slow.yaml", "out=slow").status == 0
    assert laplacer("evaluate", "plan=o", "cost_model=dataflow", "out=other").status == 0
    saved, same, slow, other = (load_plan(f"{name}/plan.json") for name in ("o", "same", "slow", "other"))
    assert saved.step_time == same.step_time < slow.step_time
    assert other.cost_model == "dataflow" and other.step_time != saved.step_time


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("graph=other.json", "another graph"),
        ("cluster=one.yaml", "has only 1"),
        ("cluster=tight.yaml", "not fit"),
    ],
)
def test_evaluate_refuses_what_the_plan_cannot_run_on(laplacer, change, words):
    chain().save("other.json")
    uniform_cluster(1).save("one.yaml")
    uniform_cluster(2, memory=1e6).save("tight.yaml")
    laplacer(*PLACE)
    result = laplacer("evaluate", "plan=out", change)
    assert result.status == 1 and words in result.err


@pytest.mark.parametrize(("what", "names"), [("placers", PLACERS), ("cost_models", COST_MODELS)])
def test_every_built_in_has_a_config_and_is_listed(laplacer, what, names):
    listed = {line.split()[0] for line in laplacer("list", f"what={what}").out.splitlines()[1:] if line}
    assert listed == set(names)


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_explains_its_keys(laplacer, verb):
    assert verb in laplacer("--help").out
    assert f"laplacer {verb}" in laplacer(verb, "--help").out


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "laplacer", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_imports_nothing_heavy_and_plain_placers_no_torch(laplacer):
    assert not imported_by("--help") & {"numpy", "hydra"}
    modules = imported_by(*PLACE)
    assert "numba" in modules and "torch" not in modules


def test_the_example_placer_beats_one_device():
    result = subprocess.run(
        [sys.executable, EXAMPLES / "own_placer.py"], capture_output=True, text=True, check=True
    )
    assert float(result.stdout.partition("speed-up ")[2].partition("x")[0]) > 1


def test_the_example_joins_an_experiment(laplacer, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    arguments = ["methods=[hill_climb,heft]", "graphs=inception_v3", "budget.evaluations=200", "workers=0"]
    result = laplacer("bench", "experiment=own", "--config-dir", "configs", f"out={tmp_path}/o", *arguments)
    assert result.status == 0 and "| hill_climb | heft |" in (tmp_path / "o/tables.md").read_text()


@pytest.mark.parametrize("name", PLACERS)
def test_every_placers_defaults_fit_in_a_config(laplacer, name):
    result = laplacer(*PLACE[:3], f"placer={name}", "--cfg", "job")
    assert result.status == 0 and "_target_: laplacer.placers." in result.out


@pytest.mark.parametrize(("more", "encoder"), [((), "placeto"), (("placer.encoder=lpca_gat",), "lpca_gat")])
def test_placeto_takes_an_encoder_by_name(laplacer, more, encoder):
    assert laplacer(*PLACE, "placer=placeto", "report=false", "out=o", *more).status == 0
    assert yaml.safe_load(Path("o/config.yaml").read_text())["placer"]["encoder"] == encoder
