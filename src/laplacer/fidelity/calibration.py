"""Fitting a device's keys to a few timed kernels, so that the model of op times agrees with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from laplacer.fidelity import example_ops
from laplacer.problem import Cluster
from laplacer.problem.hardware import LAUNCH_OVERHEAD
from laplacer.problem.op_sizes import OpSizes

_KEYS = ("flops", "half_flops", "memory_bandwidth", "launch_overhead")
_USUAL_EFFICIENCY = 0.8
_MOST_CHANGE = 4.0  # of a key's logarithm, from the first guess


class Calibration(NamedTuple):
    keys: dict[str, float]  # for a cluster file: the datasheet figures of a typical GPU of this speed
    error: float  # the mean over the timed kernels, as a share


def probe_ops(side: int) -> list[OpSizes]:
    """Products of up to `side` rows in two dtypes, additions too large for a cache, and two tiny ones."""
    shapes = [(side, side, side), (side, side // 4, side), (side, side, side // 4), (side // 2,) * 3]
    products = [example_ops.product(1, *sizes, dtype) for dtype in ("float32", "float16") for sizes in shapes]
    lengths = (4 * side**2, 2 * side**2, 256, 1024)
    return products + [example_ops.pointwise("add", (length,), "float32", inputs=2) for length in lengths]


def calibrate(kind: str, ops: Sequence[OpSizes], seconds: Sequence[float]) -> Calibration:
    """Fit the keys by least squares on log times. `seconds` are the times of `probe_ops` on the device."""
    timed = list(zip(ops, seconds, strict=True))
    rates = [max(op.flops / time for op, time in timed if op.operands[0].bits == bits) for bits in (32, 16)]
    rates.append(max(op.bytes_moved / time for op, time in timed))
    guess = np.array([*np.divide(rates, _USUAL_EFFICIENCY), LAUNCH_OVERHEAD])

    def keys_at(changes: Any) -> dict[str, float]:
        return dict(zip(_KEYS, (guess * np.exp(changes)).tolist(), strict=True))

    def errors(changes: Any) -> Any:
        cluster = Cluster([{"kind": kind, "memory": 2**40, **keys_at(changes)}])
        return np.log(example_ops.seconds_of(ops, cluster) / seconds)

    bounds = -_MOST_CHANGE, _MOST_CHANGE
    found = least_squares(errors, np.zeros(len(_KEYS)), bounds=bounds, loss="soft_l1", f_scale=0.05)
    keys = {key: float(f"{value:.3g}") for key, value in keys_at(found.x).items()}
    return Calibration(keys, float(np.abs(np.expm1(found.fun)).mean()))
