"""A full disk, Ctrl-C and a second run lose nothing, and mix nothing."""

import errno
import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest
import yaml

import laplacer as lp
from laplacer.cli import folders, plan_folder
from laplacer.cli.folders import sole_writer

PLACE = ("place", "graph=g.json", "cluster=c.yaml", "placer=heft", "out=o")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def fill_disk(monkeypatch, folder, after_files):
    """Later writes to `folder` stop half way."""
    write, written = Path.write_bytes, []

    def write_or_fail(path, data):
        written.append(path)
        if path.parent.name == folder and len(written) > after_files:
            write(path, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_or_fail)


def test_on_a_full_disk_the_earlier_result_stays_and_the_plan_goes_elsewhere(laplacer, monkeypatch, tmp_path):
    laplacer(*PLACE)
    before = contents("o")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fill_disk(monkeypatch, "o", after_files=0)
    result = laplacer(*PLACE, "seed=7")
    (kept,) = tmp_path.glob("laplacer-plan-*.json")
    assert result.status == 1 and "No space left" in result.err and str(kept) in result.err
    assert lp.load_plan(kept).seed == 7 and "step time" in result.out and contents("o") == before


def test_a_disk_that_fills_after_the_plan_leaves_nothing_of_the_earlier_run(laplacer, monkeypatch):
    laplacer(*PLACE)
    fill_disk(monkeypatch, "o", after_files=1)
    result = laplacer(*PLACE, "seed=7")
    assert result.status == 1 and "The plan itself is in o/plan.json" in result.err
    assert list(contents("o")) == ["plan.json"] and lp.load_plan("o/plan.json").seed == 7


def test_ctrl_c_waits_until_the_plan_and_its_files_are_written(laplacer, monkeypatch):
    def press_then_save(*arguments):
        signal.raise_signal(signal.SIGINT)
        folders.save_config(*arguments)

    monkeypatch.setattr(plan_folder, "save_config", press_then_save)
    assert laplacer(*PLACE).status == 130
    assert contents("o").keys() == {"plan.json", "config.yaml", "graph.json.gz"}


@pytest.mark.parametrize(
    "module",
    [
        "try:\n    press()\nexcept KeyboardInterrupt:\n    raise SystemError('half imported')",
        "class Dropped:\n    __del__ = press\nDropped()\nimport time\ntime.sleep(0.5)\nopen('went on', 'w')",
    ],
    ids=["turned into another error", "dropped by a finalizer"],
)
def test_ctrl_c_stops_a_run_though_a_library_hides_it(laplacer, module):
    Path("own.py").write_text(f"import signal\npress = lambda *_: signal.raise_signal(2)\n{module}")
    result = laplacer(*PLACE, "placer._target_=own.Fixed")
    assert (
        result.status == 130
        and result.err.startswith("laplacer: interrupted.")
        and not Path("went on").exists()
    )


@pytest.mark.parametrize(
    "command",
    [PLACE, ("bench", "experiment=reduce", "experiment.ranks=[4]", "experiment.sizes=[8]", "out=o")],
    ids=["place", "bench"],
)
def test_a_run_waits_for_another_that_is_writing_to_its_folder(laplacer, monkeypatch, command):
    holding, waiting, seen = threading.Event(), threading.Event(), []
    monkeypatch.setattr(folders, "print", lambda *_, **__: waiting.set(), raising=False)

    def other_run():
        with sole_writer(Path("o")):
            holding.set()
            waiting.wait(60)
            time.sleep(0.1)
            seen.append(contents("o"))

    (other := threading.Thread(target=other_run)).start()
    holding.wait()
    assert laplacer(*command).status == 0
    other.join()
    assert waiting.is_set() and seen == [{}] and "config.yaml" in contents("o")


def test_a_config_file_of_ones_own_is_not_replaced(laplacer):
    Path("config.yaml").write_text("epochs: 3\n")
    assert "did not write its config.yaml" in laplacer(*PLACE, "out=.").err
    assert Path("config.yaml").read_text() == "epochs: 3\n"


def test_a_folder_named_as_a_bundled_graph_is_not_recorded_as_the_graph(laplacer):
    laplacer(*PLACE, "graph=vgg16", "out=vgg16", "report=false")
    assert yaml.safe_load(Path("vgg16/config.yaml").read_text())["graph"] == "vgg16"


def test_evaluate_needs_only_the_folder_and_leaves_it_consistent(laplacer):
    laplacer(*PLACE)
    Path("g.json").unlink()
    shutil.move("o", "moved")
    assert laplacer("evaluate", "plan=moved", "cluster=2xV100-pcie", "out=moved").status == 0
    assert contents("moved").keys() == {"plan.json", "config.yaml", "graph.json.gz"}
    assert "(+0.0% now): stream model, on 2xV100-pcie" in laplacer("evaluate", "plan=moved").out
