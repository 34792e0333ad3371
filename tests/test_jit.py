import itertools
import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest

from laplacer.jit import kernel, routine, step

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parents[1] / "src/laplacer"
HELPER = "from laplacer.jit import step\nOFFSET = 1\n@step\ndef scaled(x):\n    return 2 * x\n"
PROGRAM = """
import helper
from helper import OFFSET
from laplacer.jit import kernel
@kernel
def work(x):
    return helper.scaled(x) + OFFSET
"""


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture
def run_afresh(tmp_path, monkeypatch, caplog):
    """Import the two files again, as a new process would. Returns `work(20)`, and whether it was compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "laplacer.jit.compilations")
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(helper=HELPER):
        from laplacer.compiler.stamps import _digest

        (tmp_path / "helper.py").write_text(helper)
        _digest.cache_clear()
        caplog.clear()
        for name in ("helper", "program"):
            module = type(sys)(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(
                compile((tmp_path / f"{name}.py").read_text(), tmp_path / f"{name}.py", "exec"), vars(module)
            )
        return module.work(20), "compiling program.work" in caplog.messages

    return run


def flipped(data):
    return data[: len(data) // 4] + bytes([data[len(data) // 4] ^ 1]) + data[len(data) // 4 + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-9], lambda _: b"junk" * 99, flipped])
def test_a_damaged_file_of_the_cache_is_rebuilt_without_a_word(run_afresh, tmp_path, caplog, damage):
    assert (run_afresh(), run_afresh()) == ((41, True), (41, False))
    (file,) = (tmp_path / "cache").rglob("*.*")
    file.write_bytes(damage(file.read_bytes()))
    assert run_afresh() == (41, True) and {record.levelname for record in caplog.records} == {"INFO"}
    assert run_afresh() == (41, False)


def test_an_edit_to_a_step_in_another_file_compiles_the_kernel_again(run_afresh, tmp_path):
    assert run_afresh() == (41, True)
    assert run_afresh(HELPER.replace("2 * x", "3 * x")) == (61, True)
    assert len(list((tmp_path / "cache").rglob("*.*"))) == 1


def test_so_does_a_constant_from_a_file_without_kernels(run_afresh, tmp_path, monkeypatch):
    helper = HELPER.replace("OFFSET = 1", "import os; OFFSET = int(os.environ['OFFSET'])")
    for offset in (1, 2):
        monkeypatch.setenv("OFFSET", str(offset))
        assert run_afresh(helper) == (40 + offset, True)


def test_with_nowhere_to_cache_kernels_still_run_and_one_warning_names_the_remedy(tmp_path):
    """Files stand where the cache's folders would go, which stops root too."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "program.py").write_text(
        "from laplacer.jit import cached_njit, kernel\n"
        "twice, half = cached_njit()(lambda x: 2 * x), kernel(lambda x: x // 2)\n"
        "print(twice(21), half(21))"
    )
    result = python(tmp_path / "program.py", HOME=os.devnull, XDG_CACHE_HOME=os.devnull, NUMBA_CACHE_DIR="")
    assert (result.stdout, result.stderr.count("Set NUMBA_CACHE_DIR")) == ("42 10\n", 1)


def test_a_release_of_numba_that_was_not_tried_compiles_the_usual_way(tmp_path):
    program = """
import numba, sys
numba.version_info = numba.version_info._replace(short=(9, 9))
from laplacer.timing import TaskGraph
tasks = TaskGraph()
first, second, third = tasks.add([1.0, 2.0, 4.0], [0, 1, 1])
tasks.chain(first, second)
print(tasks.run()[1].tolist(), "laplacer.compiler.pipeline" in sys.modules)
"""
    assert python("-c", program, NUMBA_CACHE_DIR=str(tmp_path)).stdout == "[1.0, 6.0, 4.0] False\n"


def test_no_kernel_asks_numba_itself_for_a_cache():
    assert not [path for path in SOURCE.rglob("*.py") if re.search(r"\bcache=True", path.read_text("utf-8"))]


class Inner(NamedTuple):
    cube: np.ndarray
    flag: bool
    absent: None
    small: np.float32


class Outer(NamedTuple):
    count: int
    inner: Inner
    pair: tuple[np.ndarray, np.ndarray]
    strided: np.ndarray
    marks: np.ndarray


@step
def cell(inner, i, j, k):
    return inner.cube[i, j, k] * inner.small if inner.flag else 0.0


@routine
def bump(marks, place):
    marks[place] = not marks[place]


def mixed(both, i, j, k, out):
    (count, inner, (left, right), strided, marks), scale = both
    out[0], out[1] = cell(inner, i, j, k) + count * scale, left[k] - right[np.uint32(1)] + strided[j]
    out[-1] = inner.cube[i][j, k] + len(strided) + inner.cube.size
    bump(marks, j)


def test_a_kernel_reads_nested_tuples_and_indexes_as_python_does():
    compiled, cube, values = kernel(mixed), np.arange(24, dtype=np.int16).reshape(2, 3, 4), np.arange(9.0)
    for flag, *indices in itertools.product((True, False), (-1, 0), (-2, 1), (-4, 3)):
        results = []
        for function in (mixed, compiled):
            inner, out = Inner(cube, flag, None, np.float32(0.5)), np.zeros(3)
            outer = Outer(-7, inner, (values, values * 3), values[::2], np.zeros(3, bool))
            function((outer, 1.5), *indices, out)
            results.append((out.tolist(), outer.marks.tolist()))
        assert results[0] == results[1]
