import hashlib
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import laplacer as lp
from laplacer.cost import host_times, op_times
from laplacer.datasets.entries import Entry
from laplacer.datasets.problems import SPLITS, VERSIONS, all_problems, folder_of, problems_of
from laplacer.lowering import workspace
from laplacer.problem import hardware
from laplacer.rl.training_settings import TrainingSettings

# A published version never changes. Build a new one instead of editing these.
CHECKSUMS = {1: "ad7cb907bc50d9d1b251cbc35e9bc1688a2cdb35491d5958479e080428c1d0ce"}
FINGERPRINTS = {1: "1cc2d63ad6f13734"}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_version_is_frozen(version):
    digest, folder = hashlib.sha256(), folder_of(version)
    for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.json.gz")):
        digest.update(name.encode() + (folder / name).read_bytes())
    assert digest.hexdigest() == CHECKSUMS[version]


@pytest.mark.parametrize("version", VERSIONS)
def test_fingerprints_tell_the_problems_apart_and_stay_what_stored_plans_hold(version):
    problems = all_problems(version).values()
    keys = [(one.graph.fingerprint, one.cluster.fingerprint, one.microbatches) for one in problems]
    assert len(set(keys)) == len(keys)
    assert hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16] == FINGERPRINTS[version]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_best_plan_fits_and_takes_its_recorded_time_above_its_bound(version):
    for problem in all_problems(version).values():
        plan = problem.best_plan
        assert plan.step_time == pytest.approx(problem.best_step_time, rel=1e-12), problem.name
        assert (plan.peak_memory <= problem.cluster.memory).all(), problem.name
        assert 0 < problem.lower_bound <= problem.best_step_time, problem.name


def test_placement_matters_in_every_problem():
    for problem in all_problems(1).values():
        if problem.best_step_time > 0.85 * problem.single_device_time:
            model = lp.Simulator(problem.graph, problem.cluster)
            assert not model.fits(np.zeros((1, model.graph.num_groups), int))[0], problem.name


def test_splits_share_no_family_and_the_shipped_policy_saw_no_test_family():
    train, validation, test = ({one.family for one in problems_of(split, 1)} for split in SPLITS)
    assert not (train & validation or train & test or validation & test)
    assert not test & {*TrainingSettings().families, *TrainingSettings().graphs}
    assert [len(problems_of(split, 1)) for split in SPLITS] == [74, 16, 24]


def test_a_new_calibration_moves_no_score_and_no_fingerprint(monkeypatch):
    def figures(graph, cluster, plan):
        again = lp.Simulator(graph, cluster).plan(*plan.resolve(graph))
        return again.step_time, again.peak_memory, again.lower_bound, cluster.fingerprint

    def of_problems():
        fresh = [replace(one) for one in problems_of("test", 1) if one.family in ("bert", "gpt2")]
        return [figures(one.graph, one.cluster, one.best_plan) for one in fresh]

    def of_traced():
        graph = lp.load_graph("vgg16")
        return lp.Simulator(graph, lp.load_cluster("2xA100")).plan(np.zeros(graph.num_groups, int)).step_time

    before, traced_before = of_problems(), of_traced()
    estimate, fitted = op_times.estimate, host_times.fitted()
    monkeypatch.setattr(op_times, "estimate", lambda *given: slower(estimate(*given)))
    monkeypatch.setattr(op_times, "_roofline", lambda graph, *_: np.ones(graph.num_ops))
    monkeypatch.setattr(host_times, "fitted", lambda: {"host": fitted["host"] | {"seconds": 1e-3}})
    monkeypatch.setattr(workspace, "_scratch", lambda *_: 1e9)
    monkeypatch.setattr("laplacer.problem.cluster_description.usual_reserve", lambda memory: memory / 2)
    for key, rate in hardware.GENERIC_RATES.items():
        monkeypatch.setitem(hardware.GENERIC_RATES, key, rate / 2)
    assert of_traced() > 1.5 * traced_before
    assert of_problems() == before


def slower(cost):
    return cost._replace(seconds=2 * cost.seconds)


@pytest.mark.parametrize(
    ("split", "version", "message"),
    [("tset", 1, "Did you mean 'test'"), ("test", 99, "upgrade laplacer"), ("test", "1", r"Choose from \[1")],
)
def test_an_unknown_split_or_version_is_refused(split, version, message):
    with pytest.raises(lp.LaplacerError, match=message):
        problems_of(split, version)


def test_the_package_is_reached_from_a_plain_import_and_needs_no_torch_to_score():
    code = (
        "import sys, laplacer; assert 'PlacementDataset' in dir(laplacer.datasets);"
        "import laplacer.cli.leaderboard; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_entry_is_ranked_with_its_split_however_that_is_spelled():
    keys = {"dataset_version": 1, "budget": "1 s", "seeds": [0], "source": "plans"}
    entries = [Entry(name=split, split=split, **keys) for split in ("val", " Validation")]
    assert [entry.split for entry in entries] == ["validation"] * 2
