import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Prints what a search imports while its clock runs, and which of the slow libraries it imports at all.
WATCHED = """
import sys
import laplacer as lp
from laplacer.search import clock
graph, cluster, place = lp.load_graph("inception_v3"), lp.load_cluster("4xV100-pcie"), lp.place
timed = set()
sys.addaudithook(lambda event, args: event == "import" and not clock._watch.depth and timed.add(args[0]))
place(graph, cluster, budget=lp.Budget(evaluations=20_000))
print(sorted({"torch_geometric", "torch._dynamo", "networkx", "sklearn", "matplotlib"} & set(sys.modules)))
place(graph, cluster, lp.placers.LpcaGat(refine=False), lp.Budget(evaluations=20))
print(sorted(name for name in timed if name.startswith(("torch._dynamo", "torch_geometric", "scipy"))))
"""


def test_the_default_placer_imports_no_more_than_it_needs_and_not_on_the_budget():
    result = subprocess.run([sys.executable, "-c", WATCHED], capture_output=True, text=True)
    assert result.stdout == "[]\n[]\n", result.stderr


def test_the_command_tells_of_compiling_only_while_it_compiles(tmp_path):
    (tmp_path / "program.py").write_text(
        "from laplacer import cli, jit\n"
        "cli._run = lambda *_: print(jit.kernel(lambda x: x + 1)(1))\n"
        "cli.main()"
    )
    command, environment = [sys.executable, tmp_path / "program.py"], os.environ | {"NUMBA_CACHE_DIR": ""}
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True) for _ in "12")
    assert first.stdout == second.stdout == "2\n"
    assert first.stderr.startswith("laplacer: compiling kernels") and second.stderr == ""


def test_the_command_ends_without_a_library_reporting_leaks():
    pytest.importorskip("triton")
    program = "from laplacer import cli; cli._run = lambda *_: __import__('triton'); cli.main()"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""


def test_a_file_that_the_users_module_leaves_open_is_flushed_at_exit(tmp_path):
    (tmp_path / "own.py").write_text("LOG = open('log.txt', 'w')\ndef note():\n    LOG.write('kept')\n")
    program = "from laplacer import cli; cli._run = lambda *_: __import__('own').note(); cli.main()"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text() == "kept"
