"""Fit the constants of strategies on the Ultra-Scale runs. Experiment `fidelity` tests them on the rest."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import options
from scipy.optimize import least_squares

from laplacer.cost.strategies.constants import CONSTANTS_FILE, Constants
from laplacer.fidelity.sweep_predictions import simulated_runs
from laplacer.fidelity.sweeps import FITTED_SOURCE, read_runs

HEADER = """\
# The constants of constants.py. benchmarks/fit_strategies.py writes this file.
# Fitted to the H100 runs of Hugging Face's Ultra-Scale Playbook (Apache-2.0).
"""
START, LOW, HIGH = np.array([[1e-4, 1.1], [3e-5, 0.5], [3e-3, 2]])
MOST_GPUS = 8  # its runs on several hosts met a network that it does not describe
NOISE = 0.1  # of a run's time. Each is a single iteration, and some are many times too slow

parser = options(__doc__)
parser.add_argument("--cache", type=Path, help="a folder that keeps traced graphs")
arguments = parser.parse_args()
runs = [
    run
    for run in read_runs(arguments.data / "gpu/sweeps")
    if run.source == FITTED_SOURCE and run.devices <= MOST_GPUS
]
pairs = list(simulated_runs(runs, arguments.cache, Counter()))


def log_errors(logs):
    constants, errors = Constants(*np.exp(logs)), []
    for run, step in pairs:
        # The job keeps its costs, which do not depend on the constants.
        vars(step.times.job)["constants"] = constants
        errors.append(np.log(replace(step).seconds / run.seconds))
    return errors


bounds = np.log(LOW), np.log(HIGH)
found = least_squares(
    log_errors, np.log(START), bounds=bounds, loss="cauchy", f_scale=NOISE, diff_step=0.01, ftol=1e-4
)
lines = [f"{name}: {value:.3e}\n" for name, value in zip(Constants._fields, np.exp(found.x), strict=True)]
CONSTANTS_FILE.write_text(HEADER + "".join(lines))
print(*lines, f"median error on {len(pairs)} runs: {np.median(np.abs(np.expm1(found.fun))):.1%}", sep="")
