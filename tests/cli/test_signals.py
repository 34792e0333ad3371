"""Ctrl-C, SIGTERM and SIGHUP keep a verb's work, and a program's own handlers stay its own."""

import errno
import signal
import sys
from pathlib import Path

import pytest
import torch

import laplacer as lp
from laplacer.cli import folders, plan_folder
from laplacer.cli.folders import sole_writer
from laplacer.experiments import read_results, workers
from laplacer.rl import pretraining
from laplacer.rl.policy_file import load_policy
from laplacer.search import Search

pytestmark = pytest.mark.slow

PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=random", "budget.evaluations=50", "out=o")
BENCH = ("bench", "experiment=quick", "graphs=resnet50", "methods=heft", "seeds=3", "out=o")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
each_signal = pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)


@pytest.fixture(autouse=True)
def default_handlers():
    """The tests themselves may run under `nohup`."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS[1:]}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def send_after(monkeypatch):
    def arrange(owner, name, number, calls=1):
        original, seen = getattr(owner, name), []

        def call_and_send(*args, **kwargs):
            seen.append(original(*args, **kwargs))
            if len(seen) == calls:
                signal.raise_signal(number)
            return seen[-1]

        monkeypatch.setattr(owner, name, call_and_send)

    return arrange


@each_signal
def test_a_signal_during_the_search_keeps_the_best_plan(laplacer, send_after, number):
    handlers = list(map(signal.getsignal, SIGNALS))
    send_after(Search, "record", number)
    assert laplacer(*PLACE).status == 128 + number and lp.load_plan("o/plan.json").interrupted
    assert list(map(signal.getsignal, SIGNALS)) == handlers and laplacer(*PLACE).status == 0


def test_a_repeated_sigterm_does_not_spoil_the_save(laplacer, send_after):
    send_after(Search, "record", signal.SIGTERM)
    send_after(Search, "plan", signal.SIGTERM)
    assert laplacer(*PLACE).status == 143 and lp.load_plan("o/plan.json").interrupted


@each_signal
def test_a_signal_waits_until_the_plan_and_its_files_are_written(laplacer, send_after, number):
    send_after(plan_folder, "save_config", number)
    assert laplacer(*PLACE).status == 128 + number
    assert laplacer("evaluate", "plan=o").status == 0


@each_signal
@pytest.mark.parametrize("moment", [(folders, "tell"), (Search, "record")], ids=["waiting", "searching"])
def test_a_signal_ends_the_wait_for_a_folder_and_the_plan_goes_beside(
    laplacer, monkeypatch, send_after, number, moment
):
    monkeypatch.setattr(folders, "_LAST_WAIT_SECONDS", 0)
    send_after(*moment, number)
    with sole_writer(Path("o")):
        result = laplacer(*PLACE)
    (kept,) = Path.cwd().glob("o-kept-*")
    assert result.status == 128 + number and str(kept) in result.err and not list(Path("o").iterdir())
    assert laplacer("evaluate", f"plan={kept}").status == 0


def test_a_terminal_that_has_hung_up_loses_no_plan(laplacer, monkeypatch, send_after):
    def hung_up(*_):
        raise OSError(errno.EIO, "Input/output error")

    send_after(Search, "record", signal.SIGHUP)
    with monkeypatch.context() as patch:
        patch.setattr("rich.progress.Progress.stop", hung_up)
        patch.setattr(sys.stdout, "write", hung_up)
        patch.setattr(sys.stderr, "write", hung_up)
        assert laplacer(*PLACE).status == 129
    assert lp.load_plan("o/plan.json").interrupted


def test_a_signal_stops_a_sweep_after_its_job_is_saved(laplacer, send_after):
    send_after(Search, "record", signal.SIGTERM)
    assert laplacer(*PLACE, "--multirun", "seed=0,1").status == 143
    assert lp.load_plan("o/0/plan.json").interrupted and not Path("o/1").exists()


SENDER = """
import os, signal, time
from pathlib import Path
from laplacer.placers import SearchPlacer

class Sender(SearchPlacer):
    def run(self, search):
        search.score([0] * search.model.graph.num_groups)
        Path(f"began{search.seed}").touch()
        while search.seed == 1 and not Path("began0").exists():
            time.sleep(0.01)
        if search.seed == 1:
            os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)
"""


def test_a_signal_lets_the_parallel_jobs_of_a_sweep_save_and_starts_no_other(laplacer):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    get_reusable_executor().shutdown()  # an earlier test's processes are in another directory
    Path("own.py").write_text(SENDER)
    sweep = ("--multirun", "seed=0,1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert laplacer(*PLACE, "placer._target_=own.Sender", "report=false", *sweep).status == 143
    assert all(lp.load_plan(f"o/{job}/plan.json").interrupted for job in "01") and not Path("began2").exists()


@each_signal
def test_a_programs_own_handler_gets_its_signals(laplacer, send_after, number):
    calls = []
    before = signal.signal(number, handler := lambda got, _: calls.append(got))
    try:
        send_after(Search, "record", number)
        send_after(plan_folder, "save_config", number)
        assert laplacer(*PLACE).status == 0 and signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)
    assert calls == [number] * 2 and not lp.load_plan("o/plan.json").interrupted


def test_an_ignored_signal_stays_ignored(laplacer, send_after):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    send_after(Search, "record", signal.SIGHUP)
    assert laplacer(*PLACE).status == 0


@each_signal
@pytest.mark.parametrize(
    "module",
    [
        "try:\n    send()\nexcept KeyboardInterrupt:\n    raise SystemError('half imported')",
        "class Dropped:\n    __del__ = send\nDropped()\nimport time\ntime.sleep(0.3)\nopen('went on', 'w')",
    ],
    ids=["turned into another error", "dropped by a finalizer"],
)
def test_a_signal_stops_a_run_though_a_library_hides_it(laplacer, module, number):
    Path("own.py").write_text(f"import signal\nsend = lambda *_: signal.raise_signal({number:d})\n{module}")
    result = laplacer(*PLACE, "placer._target_=own.Fixed")
    assert result.status == 128 + number and result.err.startswith("laplacer: interrupted.")
    assert not Path("went on").exists()


def test_sigterm_keeps_the_cells_of_a_bench_even_one_that_is_not_read_yet(laplacer, send_after):
    others = set(workers.multiprocessing.active_children())
    send_after(workers, "wait", signal.SIGTERM, calls=2)
    assert laplacer(*BENCH, "workers=1").status == 143
    assert [(row.seed, row.fits) for row in read_results("o")] == [(0, True), (1, True)]
    assert set(workers.multiprocessing.active_children()) <= others


@pytest.mark.parametrize(("during", "calls", "step"), [("add_gradient", 3, 2), ("against_heft", 2, 4)])
def test_sigterm_saves_the_last_whole_step_of_a_training(laplacer, send_after, during, calls, step):
    keys = "train steps=4 problems=1 problems_per_step=1 validation_problems=1 graphs=[] families=[towers]"
    laplacer(*keys.split(), "out=unbroken")
    send_after(pretraining, during, signal.SIGTERM, calls)
    assert laplacer(*keys.split(), "out=o").status == 143
    assert load_policy("o/checkpoint.safetensors").training["step"] == step
    assert laplacer(*keys.split(), "out=o").status == 0
    resumed, unbroken = (load_policy(f"{folder}/policy.safetensors") for folder in ("o", "unbroken"))
    torch.testing.assert_close(resumed.policy.state_dict(), unbroken.policy.state_dict(), rtol=0, atol=0)
    assert resumed.training == unbroken.training
