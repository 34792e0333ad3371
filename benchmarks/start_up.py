"""How long `laplacer place` takes beyond its budget, on a first run and later, against importing torch."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import table, write_result

PLACE = ["-m", "laplacer", "place", "graph=inception_v3", "cluster=4xV100-pcie"]
TORCH = ["-c", "import torch"]


def seconds(arguments, folder):
    """Wall time of a new interpreter that keeps its kernels in the folder, and whether it compiled any."""
    environment = os.environ | {"NUMBA_CACHE_DIR": folder}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - began, b"compiling" in done.stderr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=4, help="the budget; 4 is enough to use every kernel"
    )
    parser.add_argument("--repeats", type=int, default=3, help="of the later run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        place = [*PLACE, f"budget.seconds={args.seconds}", f"out={folder}/out"]
        seconds(["-c", "import laplacer.cli.place, laplacer.rl.guidance"], folder)  # warms the disk's cache
        imports, runs = [seconds(TORCH, folder)[0]], []
        for _ in range(1 + args.repeats):
            runs.append(seconds(place, folder))
            imports.append(seconds(TORCH, folder)[0])
    assert runs[0][1], "the first run compiled nothing"
    unit, later = statistics.median(imports), statistics.median(wall for wall, _ in runs[1:])
    beyond = {"first run": runs[0][0] - args.seconds, "later runs": later - args.seconds}
    write_result(
        "start_up",
        "Starting up",
        f"The wall time of `laplacer {' '.join(PLACE[2:])}`, report included, less its budget of "
        f"{args.seconds:g} s. The first run has an empty cache of kernels. The later ones are a median of "
        f'{args.repeats}. `python -c "import torch"`, timed between them, takes {unit:.1f} s.',
        table(
            ["", "beyond the budget", "times `import torch`"],
            [[name, f"{wall:.1f} s", f"{wall / unit:.1f}"] for name, wall in beyond.items()],
        ),
    )


if __name__ == "__main__":
    main()
