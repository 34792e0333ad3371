import sys
from types import SimpleNamespace

import pytest
from instances import fork_join, uniform_cluster

from laplacer.cli import main

OWN_PLACERS = '''
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from laplacer.placers import SearchPlacer


@dataclass
class Fixed:
    """Everything on one device."""

    device: int = 0
    trouble: str = ""

    def place(self, simulator, budget, seed):
        with Path("calls.txt").open("a") as calls:
            print(self.device, seed, file=calls)
        self.device += self.trouble == "drift"
        if seed == 1 and Path("broken").exists():
            if self.trouble == "raise":
                raise RuntimeError("no luck")
            if self.trouble == "die":
                os._exit(7)
            if self.trouble == "interrupt":
                raise KeyboardInterrupt
        return simulator.plan(np.full(simulator.graph.num_groups, self.device))


@dataclass
class Ordering:
    reorder: bool = False

    def place(self, simulator, budget, seed):
        return simulator.plan(np.full(simulator.graph.num_groups, int(self.reorder)))


class Interrupted(SearchPlacer):
    def run(self, search):
        search.score(np.zeros(search.model.graph.num_groups, int))
        raise KeyboardInterrupt
'''


@pytest.fixture
def laplacer(tmp_path, monkeypatch, capsys):
    """Run a command in a folder that holds g.json, c.yaml and the module `own`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fork_join(state=1e6).save("g.json")
    uniform_cluster(2).save("c.yaml")
    (tmp_path / "own.py").write_text(OWN_PLACERS)

    def run(*arguments):
        status, printed = main(list(arguments)), capsys.readouterr()
        return SimpleNamespace(status=status, out=printed.out, err=printed.err)

    yield run
    sys.modules.pop("own", None)
