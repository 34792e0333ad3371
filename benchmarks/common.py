"""What the benchmark scripts share: options, timing and the results file."""

import argparse
import importlib.util
import json
import platform
import sys
import tempfile
import time
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numba

import laplacer as lp

RESULTS = Path(__file__).parent / "results"
GBPS = 12


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="folder of outside data")
    return parser


def profile_path(data, name):
    return next((data / "pipedream").rglob(f"{name}/graph.txt"))


def equal_devices(count, memory):
    return lp.Cluster([{"count": count, "memory": memory}], {"bandwidth": GBPS * 1e9, "latency": 10e-6})


@cache
def load_checker(path):
    spec = importlib.util.spec_from_file_location("checker", path)
    checker = sys.modules["checker"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(checker)
    return checker


def checked_seconds(checker_path, profile, plan, gib):
    """An independent checker's step time for the saved plan. It raises if it does not accept the plan."""
    checker = load_checker(checker_path)
    with tempfile.TemporaryDirectory() as folder:
        plan.save(path := Path(folder) / "plan.json")
        return checker.check(
            checker.read_profile(profile), json.loads(path.read_text()), plan.num_devices, GBPS, gib
        )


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


def write_result(name, title, *sections, gpu="no GPU used"):
    """Replace results/<name>.md, headed by the command, the commit and the machine."""
    # Version 0.1 lacks these, and against_release.py measures it with the helpers above.
    from laplacer.experiments.origin import source_name
    from laplacer.problem.files import write_atomic

    command = " ".join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *sys.argv[1:]])
    libraries = ", ".join(f"{library} {version(library)}" for library in ("numpy", "numba", "torch"))
    cores = numba.config.NUMBA_DEFAULT_NUM_THREADS
    machine = f"{cores} core{'s' * (cores > 1)} ({platform.machine()}), {gpu}"
    software = f"{source_name()}, Python {platform.python_version()}, {libraries}"
    heading = f"# {title}\n\n`{command}` on {machine}; {software}."
    text = "\n\n".join([heading, *sections]) + "\n"
    write_atomic(RESULTS / f"{name}.md", text)
    print(text)
