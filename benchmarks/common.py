"""What the benchmark scripts share: options, timing and the results file."""

import argparse
import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numba

from laplacer.problem.files import write_atomic

RESULTS = Path(__file__).parent / "results"


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="folder of outside data")
    return parser


def best_seconds(function, repeats=5):
    """The shortest of several timed calls, after one that warms up."""
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write_result(name, title, *sections):
    """Replace results/<name>.md, headed by the command and the machine."""
    command = " ".join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *sys.argv[1:]])
    libraries = ", ".join(f"{library} {version(library)}" for library in ("numpy", "numba", "torch"))
    machine = f"{numba.config.NUMBA_DEFAULT_NUM_THREADS} cores ({platform.machine()}), no GPU used"
    heading = f"# {title}\n\n`{command}` on {machine}; Python {platform.python_version()}, {libraries}."
    text = "\n\n".join([heading, *sections]) + "\n"
    write_atomic(RESULTS / f"{name}.md", text)
    print(text)
