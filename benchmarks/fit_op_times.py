"""Fits the coefficients of laplacer.cost.gpu to published measurements, and rewrites its coefficients.yaml.

    python benchmarks/fit_op_times.py DATA --cache FOLDER

DATA has the folders kernels/ and models/ that docs/op-times.md describes. The fit never sees the test split.
It also writes results/op_times_left_out.md: the errors on each GPU when the fit has seen none of its family.
"""

import argparse
from collections import Counter, defaultdict
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import op_time_priors as priors
import yaml
from common import table, write_result
from scipy import sparse

from laplacer.cost.gpu.coefficients import (
    COEFFICIENTS_FILE,
    LEVELS,
    OF_A_GPU,
    OF_A_VARIANT,
    USUAL_WATTS,
    factors_by_power,
    fitted,
)
from laplacer.cost.gpu.estimate import usage_of
from laplacer.cost.gpu.formulas import Rates, kernel_seconds
from laplacer.cost.gpu.kernels import Target
from laplacer.cost.gpu.launches import by_form, kernels_of
from laplacer.cost.host_times import CALLS, PASSES, calls_and_passes
from laplacer.cost.plans import optimizer_time
from laplacer.fidelity.data_files import TEST, TRAIN, VALIDATION
from laplacer.fidelity.kernels import read_timings
from laplacer.fidelity.predictions import cluster_of, traced_steps
from laplacer.fidelity.steps import AUTOCAST_IMAGES, SMALL_IMAGES, TRANSFORMERS, read_steps
from laplacer.problem.hardware import KINDS, LAUNCH_OVERHEAD

# The priors' standard deviations, in natural logarithms.
SPREAD = {"traffic": 0.25, "work": 0.4, "edge": 0.7, "load": 0.4, "start": 0.3}
SPREAD |= {"shared": 0.4, "host": 0.3, "machine": 0.3, "architecture": 0.06, "family": 0.1, "kind": 0.04}
LOOSER = {"power": 8, "launch": 2}  # for these factors of a GPU
NOISE = 0.3  # the scale of the loss. It is above the errors, since a source's rows are far from independent
STEP_WEIGHTS = {TRANSFORMERS: 2, AUTOCAST_IMAGES: 1, SMALL_IMAGES: 0.5}
KERNEL_WEIGHT = 60  # of all rows of one source, family and GPU together, at most
FEW_STEPS = 5  # a GPU's typical error counts the mean of all GPUs as this many steps of its own
REFERENCE_HOST = "hf_train_memory"  # the only host-bound runs of PyTorch 2. Each other host has its own speed
HEAD = """\
# The coefficients of the model of a GPU's op times. benchmarks/fit_op_times.py writes this file.
#
# Fitted to measurements by the authors of NeuSight (MIT), NVIDIA's aiconfigurator (Apache-2.0), Vidur (MIT),
# DeepBench (Apache-2.0), Liger-Kernel (BSD-2-Clause), timm (Apache-2.0), pytorch-gpu-benchmark (MIT) and
# transformers (Apache-2.0). docs/op-times.md gives the addresses. A cost "in FLOPs" is at `Rates.issue_rate`.
#
# shared    overlap: the power of the norm that joins computing and moving. last_wave: the share of a last
#           wave's idle time that is lost. split: idle SMs shorten a long sum by their ratio to this power.
#           tensor_load, plain_load: FLOPs to bring a byte into a tile. misaligned: their factor for rows that
#           are not aligned. score_extra: FLOPs for a mask or dropout on one score of attention.
#           throttle: the share by which a long product slows down. burst: the seconds at which half of
#           that is reached.
# variants  [traffic, work, edge, load, start]. traffic: times the least time for its bytes. work: times the
#           least time for its FLOPs, or for a stream FLOPs for each element. edge: FLOPs for each result of
#           a product, score of attention or row of a stream. load: times the shared load. start: its fixed
#           cost, in multiples of a device's `launch_overhead`.
# architecture, family, kind  [tensor, plain, memory, issue, power, launch]: factors on the time of tensor
#           cores, of other products, of memory and of instructions, on `throttle` and on `start`.
#           A GPU's three rows multiply, and a missing one is all 1.
# unmeasured  In place of the rows of family and kind, for a known GPU whose family has none:
#           usual * (its watts / 300) ** exponent.
# host      seconds: to issue a pointwise op without autograd. The others are factors, by call and by pass.
# typical_error  The mean error in step time on the test split, over the kind's family. Where that has few
#           steps, it is drawn towards the mean of all GPUs.
"""


class Case(NamedTuple):
    """One measurement. Its op `i` launches `launched[row_of[i]]`, as in `Usage`."""

    measured: object
    sheet: object
    launched: list
    row_of: np.ndarray
    time_share: np.ndarray
    launch_share: np.ndarray
    calls: np.ndarray
    passes: np.ndarray
    seconds_beside: float = 0.0


def kernel_case(timing):
    sheet, count = cluster_of(timing.gpu).devices[0].datasheet, len(timing.ops)
    launched = [kernels_of(op, Target.of(sheet, tf32=False)) for op in timing.ops]
    return Case(timing, sheet, launched, np.arange(count), *np.ones((2, count)), *np.zeros((2, count), int))


def step_case(step, graph):
    cluster = cluster_of(step.gpu)
    usage = usage_of(graph, sheet := cluster.devices[0].datasheet)
    by_op = (usage.row_of, usage.time_share, usage.launch_share, *calls_and_passes(graph))
    update = optimizer_time(graph, cluster, np.zeros(graph.num_ops, int)) if step.optimizer else 0.0
    beside = step.upload_seconds + step.other_seconds + update
    return Case(step, sheet, usage.launched, *(column[graph.order] for column in by_op), beside)


class Parameters:
    """The logarithms of all coefficients, each under a section and a name."""

    def __init__(self):
        self.index, self.prior, self.spread = {}, [], []
        for section, values in (("shared", priors.SHARED), ("host", priors.HOST)):
            for name, value in values.items():
                is_fixed = section == "host" and name in priors.FIXED
                self.of(section, name, None, value, 1e-4 if is_fixed else None)
        for variant, values in priors.VARIANTS.items():
            for name, value in zip(OF_A_VARIANT, values, strict=True):
                self.of("variants", variant, name, value, SPREAD[name])

    def of(self, section, key, name=None, prior=1.0, spread=None):
        if (section, key, name) not in self.index:
            self.index[section, key, name] = len(self.prior)
            self.prior.append(np.log(prior))
            self.spread.append(spread or SPREAD[section] * LOOSER.get(name, 1))
        return self.index[section, key, name]

    def picker(self, *columns):
        """A matrix that sums, for each row, the parameters that the columns name."""
        rows = np.tile(np.arange(len(columns[0])), len(columns))
        return sparse.csr_array(
            (np.ones(len(rows)), (rows, np.concatenate(columns))), (len(columns[0]), 2048)
        )

    def content(self, logs):
        content = defaultdict(dict)
        for (section, key, name), index in self.index.items():
            value = float(f"{np.exp(logs[index]):.4g}")
            content[section][key] = [*content[section].get(key, []), value] if name else value
        sections = ("shared", "variants", *LEVELS, "host")
        return {name: dict(sorted(content[name].items())) for name in sections}


class Problem:
    """All cases' predictions and their derivatives, as functions of the parameters."""

    def __init__(self, cases, parameters):
        self.cases, self.parameters = cases, parameters
        rows, row_of = {}, []
        for case in cases:
            own = [rows.setdefault((tuple(kernels), case.sheet), len(rows)) for kernels in case.launched]
            row_of.append(np.array(own)[case.row_of])
        sheets, owners, self.forms = [sheet for _, sheet in rows], [], []
        for owner, kernels in by_form(kernels for kernels, _ in rows):
            self.forms.append(self._form(kernels, [sheets[row] for row in owner]))
            owners.append(owner)
        owner, self.row_of = np.concatenate(owners), np.concatenate(row_of)
        self.sums = sparse.csr_array(
            (np.ones(len(owner)), (owner, np.arange(len(owner)))), (len(rows), len(owner))
        )
        self.time_share, self.launch_share, calls, passes = (
            np.concatenate([getattr(case, name) for case in cases])
            for name in ("time_share", "launch_share", "calls", "passes")
        )
        sizes = [len(case.row_of) for case in cases]
        self.case_of, self.starts = np.repeat(np.arange(len(cases)), sizes), np.cumsum([0, *sizes[:-1]])
        self.is_issued = calls > 0
        machines = np.array([self._machine(case.measured) for case in cases])
        self.host = parameters.picker(
            np.full(len(calls), parameters.of("host", "seconds")),
            np.array([parameters.of("host", call) for call in ("plain", *CALLS[1:])])[calls],
            np.array([parameters.of("host", name) for name in PASSES])[passes],
            machines[self.case_of],
        )
        self.measured = np.array([case.measured.seconds for case in cases])
        self.beside = np.array([case.seconds_beside for case in cases])

    def _machine(self, measured):
        if measured.source == REFERENCE_HOST or not hasattr(measured, "workload"):
            return self.parameters.of("machine", "reference", spread=1e-4)
        return self.parameters.of("machine", f"{measured.source} {measured.gpu}")

    def _form(self, kernels, sheets):
        of, picker = self.parameters.of, self.parameters.picker
        pairs = list(zip(sheets, kernels.dtype, strict=True))
        rates = {pair: np.hstack(Rates.of(pair[0], pair[1:])) for pair in set(pairs)}
        pickers = {name: picker([of("shared", name)] * len(sheets)) for name in priors.SHARED}
        for name in OF_A_VARIANT:
            pickers[name] = picker([self.parameters.index["variants", v, name] for v in kernels.variant])
        for name in OF_A_GPU:
            pickers[name] = picker(
                *([of(level, getattr(s, level), name) for s in sheets] for level in LEVELS)
            )
        return kernels, Rates(*np.array([rates[pair] for pair in pairs]).T.copy()), pickers

    def predict(self, logs, with_derivatives=False):
        seconds, starts, slopes, start_slopes = [], [], [], []
        for kernels, rates, pickers in self.forms:
            fit = {name: np.exp(picker @ logs) for name, picker in pickers.items()}
            seconds.append(now := kernel_seconds(kernels, rates, fit))
            starts.append(fit["start"] * fit["launch"] * LAUNCH_OVERHEAD)
            if with_derivatives:
                moved = {name: kernel_seconds(kernels, rates, fit | {name: fit[name] * 1.01}) for name in fit}
                slopes.append(sum(pickers[name] * ((moved[name] - now) / 0.01)[:, None] for name in fit))
                start_slopes.append((pickers["start"] + pickers["launch"]) * starts[-1][:, None])
        of_rows = [self.sums @ np.concatenate(values) for values in (seconds, starts)]
        busy = of_rows[0][self.row_of] * self.time_share + of_rows[1][self.row_of] * self.launch_share
        issue = np.exp(self.host @ logs) * self.is_issued
        # A step ends when some op has been issued, and it and all later ones have run without a gap.
        lead = np.cumsum(issue - busy) + busy
        longest = np.maximum.reduceat(lead, self.starts)
        before = (lead - issue)[self.starts]
        predicted = longest - before + np.add.reduceat(busy, self.starts) + self.beside
        if not with_derivatives:
            return predicted
        ops = np.arange(len(lead))
        turn = np.maximum.reduceat(ops * (lead == longest[self.case_of]), self.starts)[self.case_of]

        def by_case(values, columns, width):
            return sparse.csr_array((values, (self.case_of, columns)), (len(self.cases), width))

        derivatives = by_case(issue * (ops <= turn), ops, len(ops)) @ self.host
        for share, slope in ((self.time_share, slopes), (self.launch_share, start_slopes)):
            uses = by_case(share * (ops >= turn), self.row_of, self.sums.shape[0])
            derivatives += uses @ self.sums @ sparse.vstack(slope)
        return predicted, sparse.csr_array(derivatives / predicted[:, None])

    def fit(self, is_seen, start=None, rounds=25):
        """Least absolute errors of the logarithms, by damped Gauss-Newton steps."""
        count, weights = len(self.parameters.prior), self.weights(is_seen) / NOISE
        prior, precision = np.array(self.parameters.prior), np.array(self.parameters.spread) ** -2.0
        logs = np.pad(prior, (0, 2048 - count)) if start is None else start.copy()

        def loss(logs):
            errors = np.hypot(np.log(self.predict(logs) / self.measured), 0.03)
            return weights @ errors + precision @ (logs[:count] - prior) ** 2 / 2

        damping, lowest = 100.0, loss(logs)
        for _ in range(rounds):
            predicted, derivatives = self.predict(logs, with_derivatives=True)
            errors, derivatives = np.log(predicted / self.measured), derivatives[:, :count]
            weighted = derivatives.T * (weights / np.hypot(errors, 0.03))
            curvature = (weighted @ derivatives).toarray() + np.diag(precision)
            gradient = weighted @ errors + precision * (logs[:count] - prior)
            for _ in range(6):
                trial = logs.copy()
                trial[:count] -= np.linalg.solve(curvature + damping * np.eye(count), gradient)
                if (new := loss(trial)) < lowest:
                    logs, lowest, damping = trial, new, damping / 4
                    break
                damping = damping * 8 + 1
        return logs

    def weights(self, is_seen):
        groups = [(case.measured.source, case.measured.family, case.measured.gpu) for case in self.cases]
        sizes = Counter(group for group, seen in zip(groups, is_seen, strict=True) if seen)
        shares = [
            STEP_WEIGHTS.get(group[1]) or min(KERNEL_WEIGHT / max(sizes[group], 1), 1) for group in groups
        ]
        return np.array(shares) * is_seen

    def sheets(self, is_among):
        return list(dict.fromkeys(case.sheet for case in compress(self.cases, is_among)))

    def law_of_power(self, logs, is_seen):
        """A ridge regression of the seen kinds' own factors on their power limits, in logarithms."""
        sheets, of = self.sheets(is_seen), self.parameters.of
        power = np.log([sheet.watts / USUAL_WATTS for sheet in sheets])
        own = np.array(
            [
                [logs[of("family", s.family, n)] + logs[of("kind", s.kind, n)] for n in OF_A_GPU]
                for s in sheets
            ]
        )
        exponent = (power - power.mean()) @ own / (power.var() * (len(sheets) + 1))
        return {"usual": np.exp(own.mean(axis=0) - exponent * power.mean()), "exponent": exponent}

    def with_unmeasured(self, logs, is_seen):
        """`logs`, with the factors that the library gives to the GPUs of unseen families."""
        logs, law, of = logs.copy(), self.law_of_power(logs, is_seen), self.parameters.of
        families = {sheet.family for sheet in self.sheets(is_seen)}
        for sheet in self.sheets(~is_seen):
            if sheet.family not in families:
                for name, factor in zip(OF_A_GPU, factors_by_power(law, sheet.watts), strict=True):
                    logs[of("family", sheet.family, name)] = 0
                    logs[of("kind", sheet.kind, name)] = np.log(factor)
        return logs

    def errors(self, logs):
        """As the library predicts: with the reference host for all."""
        logs = logs.copy()
        logs[[index for key, index in self.parameters.index.items() if key[0] == "machine"]] = 0
        return self.predict(logs) / self.measured - 1

    def column(self, name):
        return np.array(
            [getattr(case.measured if name != "kind" else case.sheet, name) for case in self.cases]
        )


def load(data, cache, wanted=lambda step: True):
    parameters = Parameters()
    fitted().update(parameters.content(parameters.prior))  # so that no result depends on the last fit
    fitted()["unmeasured"] = {"usual": [1] * len(OF_A_GPU), "exponent": [0] * len(OF_A_GPU)}
    cases = [kernel_case(timing) for timing in read_timings(data / "kernels")]
    steps = filter(wanted, read_steps(data / "models"))
    cases += [step_case(step, graph) for step, graph in traced_steps(steps, cache, Counter())]
    return Problem(cases, parameters)


def predict_other_work(problem, logs, cache):
    """`load` went by the priors for what some test steps do beside training. The reports go by the fit."""
    fitted().update(problem.parameters.content(logs))
    for index, case in enumerate(problem.cases):
        if before := getattr(case.measured, "other_seconds", 0):
            step, _ = next(traced_steps([case.measured], cache, Counter()))
            problem.beside[index] += step.other_seconds - before


def left_out_rows(problem, logs, is_seen):
    """For each family of GPUs: the errors with and without its rows in the fit."""
    families, kinds = np.array([case.sheet.family for case in problem.cases]), problem.column("family")
    is_test = problem.column("split") == TEST
    errors = problem.errors(problem.with_unmeasured(logs, is_seen))
    groups = {name: (kinds == name) & is_test for name in (TRANSFORMERS, AUTOCAST_IMAGES)}
    groups["kernels"] = ~np.isin(kinds, list(STEP_WEIGHTS)) & is_test
    groups["BERT, which the host was fitted to"] = (problem.column("source") == REFERENCE_HOST) & ~is_test
    unseen, without_power = np.full((2, len(errors)), np.nan)
    for family in sorted(set(families[np.any(list(groups.values()), axis=0)])):
        is_own = families == family
        refitted = problem.fit(is_other := is_seen & ~is_own, logs, rounds=8)
        unseen[is_own] = problem.errors(problem.with_unmeasured(refitted, is_other))[is_own]
        without_power[is_own] = problem.errors(refitted)[is_own]
    for name, in_group in groups.items():
        own = sorted(set(families[in_group]))
        for family in own + ["all"] * (len(own) > 1):
            rows = in_group & ((families == family) | (family == "all"))
            yield [
                name,
                family,
                rows.sum(),
                *(f"{np.abs(each[rows]).mean():.1%}" for each in (errors, unseen, without_power)),
            ]


def typical_errors(problem, logs, is_seen):
    """For the kinds in the fit whose family has whole steps in it. Those of batch 12 mostly time a host."""
    families = np.array([case.sheet.family for case in problem.cases])
    errors = np.abs(problem.errors(problem.with_unmeasured(logs, is_seen)))
    is_step = np.isin(problem.column("family"), [TRANSFORMERS, AUTOCAST_IMAGES])
    is_reported = is_step & (problem.column("split") == TEST)
    for kind in sorted(set(problem.column("kind")[is_seen].tolist())):
        if ((is_own := families == KINDS[kind].family) & is_step & is_seen).any():
            own = [*errors[is_own & is_reported], *[errors[is_reported].mean()] * FEW_STEPS]
            yield kind, round(float(np.mean(own)), 2)


def write_coefficients(problem, logs, is_seen):
    content = problem.parameters.content(logs)
    for level in ("family", "kind"):
        seen = {getattr(sheet, level) for sheet in problem.sheets(is_seen)}
        content[level] = {name: factors for name, factors in content[level].items() if name in seen}
    law = problem.law_of_power(logs, is_seen)
    content["unmeasured"] = {name: values.round(3).tolist() for name, values in law.items()}
    content["typical_error"] = dict(typical_errors(problem, logs, is_seen))
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=104)
    COEFFICIENTS_FILE.write_text(f"{HEAD}\n{text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, help="a folder for traced graphs")
    parser.add_argument(
        "--validate", action="store_true", help="fit the train split alone, and write nothing"
    )
    options = parser.parse_args()
    problem = load(options.data, options.cache, lambda step: step.split != TEST or not options.validate)
    splits, families = problem.column("split"), problem.column("family")
    is_seen = splits == TRAIN if options.validate else splits != TEST
    logs = problem.fit(is_seen)
    if options.validate:
        errors = np.abs(problem.errors(logs))
        for family in sorted(set(families)):
            print(f"{family}: {errors[(families == family) & (splits == VALIDATION)].mean():.1%}")
        return
    predict_other_work(problem, logs, options.cache)
    write_coefficients(problem, logs, is_seen)
    write_result(
        "op_times_left_out",
        "Op times on a GPU that the fit never saw",
        "Mean absolute error on the test split. For `left out`, the model is fitted again without any row of "
        "that family of GPUs, which it then knows by its datasheet and its architecture alone. The last "
        "column shows that without the factors that follow from its power limit.",
        table(
            ["rows", "GPU", "cases", "as shipped", "left out", "and without its power"],
            list(left_out_rows(problem, logs, is_seen)),
        ),
    )


if __name__ == "__main__":
    main()
