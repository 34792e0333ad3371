"""The fitted coefficients, which benchmarks/fit_op_times.py remakes."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from laplacer.problem import Device
from laplacer.problem.arrays import Floats, floats
from laplacer.problem.hardware import FAMILIES, KINDS, Datasheet
from laplacer.problem.yaml_files import read_yaml

COEFFICIENTS_FILE = Path(__file__).with_name("coefficients.yaml")
OF_A_VARIANT = ("traffic", "work", "edge", "load", "start")
OF_A_GPU = ("tensor", "plain", "memory", "issue", "power", "launch")
LEVELS = ("architecture", "family", "kind")  # a GPU's factors are the product of those of its levels
USUAL_WATTS = 300


@cache
def fitted() -> dict[str, Any]:
    content: dict[str, Any] = read_yaml(COEFFICIENTS_FILE)
    return content


def coefficients_for(sheet: Datasheet, variants: Sequence[str]) -> dict[str, Any]:
    """The coefficients that `formulas` needs for kernels of these variants on this GPU."""
    content = fitted()
    of_variants = np.array([content["variants"][variant] for variant in variants]).T
    levels = [content[level].get(getattr(sheet, level), [1] * len(OF_A_GPU)) for level in LEVELS]
    if sheet.family in FAMILIES and sheet.family not in content["family"]:
        levels.append(factors_by_power(content["unmeasured"], sheet.watts))
    names, values = (*OF_A_VARIANT, *OF_A_GPU), (*of_variants, *np.prod(levels, axis=0))
    return {**content["shared"], **dict(zip(names, values, strict=True))}


def factors_by_power(law: Mapping[str, Sequence[float]], watts: float) -> Floats:
    """Factors estimated from a GPU's power, for a family and kind that were not measured."""
    return floats(np.multiply(law["usual"], np.power(watts / USUAL_WATTS, law["exponent"])))


def typical_error(device: Device) -> float | None:
    """The mean error in step time on this kind of GPU, as a share, for models that the fit never saw.

    `None` if no whole steps were measured on its kind, or if the device has rates of its own.
    """
    if (kind := device.known_kind) is None or device.speed != 1:
        return None
    listed = KINDS[kind]
    has_listed_rates = (
        device.flops == listed.peak_flops["float32"]
        and device.half_flops == listed.peak_flops["float16"]
        and device.memory_bandwidth in (listed.memory_bandwidth, listed.memory_bandwidth_as_card)
    )
    errors: dict[str, float] = fitted()["typical_error"]
    if not has_listed_rates or kind not in errors:
        return None
    # A kind that beats the mean was mostly measured on easier models, which promises nothing for others.
    return max(errors[kind], round(fmean(errors.values()), 2))
