"""Fit the model of NCCL's collectives, and report its errors on measurements that the fit did not see.

python benchmarks/fit_nccl.py DATA

DATA holds the folder `collectives`. This rewrites src/laplacer/collectives/nccl.yaml and results/nccl.md.
"""

import sys
from itertools import groupby

import numpy as np
from common import table, write_result
from scipy.optimize import least_squares

from laplacer.collectives.nccl import COEFFICIENTS_FILE, estimate
from laplacer.collectives.wires import wires_of
from laplacer.fidelity.collectives import FITTED_SOURCES, compare, read_measurements
from laplacer.problem.hardware import KINDS

LARGE = 2**20
SMALL_WEIGHT = 0.4  # gradients and activations are seldom smaller than LARGE
PRIOR_WEIGHT = 0.1  # keeps a coefficient that the data hardly decides near its first guess
INSIDE = {"start": 5e-6, "hop": 1e-6, "fill": 2e-5, "fill_per_hop": 3e-6, "slowness": 1, "own_chunk": 0.3}
FIRST_GUESS = {
    "nvlink": INSIDE | {"share": 0.9, "switch_share": 0.8},
    "pcie": INSIDE | {"share": 0.9, "crowded_share": 0.6},
}
NETWORK_GUESS = {"network": {"share": 0.9, "slowness": 2, "fill_per_hop": 3e-5}}
HEAD = """\
# Coefficients of nccl.py, in seconds and plain ratios. benchmarks/fit_nccl.py writes this file.
# Fitted to nccl-tests' timings by NVIDIA (ai-dynamo/aiconfigurator, Apache-2.0) and by AWS
# (aws-samples/awsome-distributed-training, MIT-0). An architecture's entries replace those of nvlink.
"""


def log_errors(fit, cases):
    return np.log(
        [estimate(one.collective, one.nbytes, wires, fit).seconds / one.seconds for one, wires in cases]
    )


def fit_parts(guess, fixed, cases):
    """Robust least squares of the logarithms. No share exceeds 1, so the model never beats a link."""
    keys = [(part, key) for part in guess for key in guess[part]]
    first = np.log([guess[part][key] for part, key in keys])
    upper = np.array([0 if key.endswith("share") else np.inf for _, key in keys])
    weights = np.array([1 if one.nbytes >= LARGE else SMALL_WEIGHT for one, _ in cases])

    def unpack(logs):
        fit = {part: {} for part in guess}
        for (part, key), value in zip(keys, np.exp(logs), strict=True):
            fit[part][key] = float(f"{value:.12g}")
        return fixed | fit

    def residuals(logs):
        return np.append(weights * log_errors(unpack(logs), cases), PRIOR_WEIGHT * (logs - first))

    start = np.minimum(first, upper - 1e-3)
    return unpack(least_squares(residuals, start, bounds=(-np.inf, upper), loss="soft_l1", f_scale=0.1).x)


def fit_all(cases):
    """First what all GPUs share, which serves those never measured. Then architectures and networks."""
    inside = [case for case in cases if case[1].hosts == 1]
    fit = fit_parts(FIRST_GUESS, NETWORK_GUESS, inside)
    on_nvlink = [case for case in inside if case[1].local.medium == "nvlink"]
    for architecture in sorted({wires.architecture for _, wires in on_nvlink}):
        own = [case for case in on_nvlink if case[1].architecture == architecture]
        keys = ["share", "own_chunk", *["switch_share"] * any(wires.local.switch_adds for _, wires in own)]
        fit = fit_parts({architecture: {"delay": 1} | {key: fit["nvlink"][key] for key in keys}}, fit, own)
    # Small messages show the latency of one network, which is a cluster's own figure.
    return fit_parts(
        NETWORK_GUESS, fit, [case for case in cases if case[1].hosts > 1 and case[0].nbytes >= LARGE]
    )


def save(fit):
    entries = {
        part: "".join(f"  {key}: {value:.3e}\n" for key, value in own.items()) for part, own in fit.items()
    }
    COEFFICIENTS_FILE.write_text(HEAD + "".join(f"{part}:\n{text}" for part, text in entries.items()))


def summary(errors):
    return [len(errors), *(f"{np.percentile(np.abs(errors), share):.1%}" for share in (50, 90))]


def by_source(rows):
    def key(row):
        return row.source, row.gpu, row.cluster.endswith("PCIe-nvlink"), row.hosts, row.collective, row.caveat

    for (source, gpu, is_bridged, hosts, collective, caveat), group in groupby(sorted(rows, key=key), key):
        own = list(group)
        errors = [row.error for row in own]
        seen = caveat or ("fitted" if own[0].is_fitted else "held out")
        name = gpu + ", bridged pairs" * is_bridged
        yield source, name, hosts, collective, *summary(errors), f"{np.median(errors):+.0%}", seen


def by_architecture(cases):
    """Each is left out of the fit in turn, and so known only by its datasheet."""

    def label(case):
        return f"{KINDS[case[0].gpu].architecture}, {case[1].local.medium}"

    for name in sorted(set(map(label, cases))):
        fit = fit_all([case for case in cases if label(case) != name])
        own = [case for case in cases if label(case) == name and case[0].nbytes >= LARGE]
        reduces = [case for case in own if case[0].collective == "all_reduce"]
        gpus = ", ".join(sorted({one.gpu for one, _ in own}))
        yield (
            name,
            gpus,
            *summary(np.expm1(log_errors(fit, reduces))),
            *summary(np.expm1(log_errors(fit, own))),
        )


def main(data):
    fitted = [one for one in read_measurements(data) if one.source in FITTED_SOURCES and not one.caveat]
    cases = [(one, wires_of(one.cluster, one.devices)) for one in fitted]
    save(fit_all(cases))
    rows, figures = compare(data), ["cases", "median", "90th percentile"]
    large, totals = [row for row in rows if row.nbytes >= LARGE], []
    for name, chosen in {
        "held out": lambda row: not row.is_fitted and not row.caveat,
        "held out, with the machines that have a caveat": lambda row: not row.is_fitted,
        "fitted": lambda row: row.is_fitted,
    }.items():
        for collective in sorted({row.collective for row in rows if chosen(row)}):
            own = [row for row in rows if chosen(row) and row.collective == collective]
            sizes = ([row.error for row in own if (row.nbytes >= LARGE) == side] for side in (True, False))
            totals.append([name, collective, *summary(next(sizes)), summary(next(sizes))[1]])
    sys.argv[1] = "DATA"  # for the heading, which shows the command
    write_result(
        "nccl",
        "NCCL's collectives, predicted against measured",
        "Errors are |predicted / measured - 1|, from 1 MiB up unless stated. The fit saw the sources "
        f"{' and '.join(FITTED_SOURCES)}. The model's shape was chosen with all sources in view.",
        table(["measurements", "collective", *figures, "median below 1 MiB"], totals),
        "## An architecture left out of the fit",
        table(["left out", "GPUs", "all-reduces", *figures[1:], "all", *figures[1:]], by_architecture(cases)),
        "## By machine",
        table(["source", "GPU", "hosts", "collective", *figures, "median, signed", ""], by_source(large)),
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
