"""The three forms of kernel that the model knows, and what decides which kernels an op launches.

A kernel's `variant` names its coefficients. It can be no faster than `nbytes` at the memory's bandwidth, or
than `flops` at the peak rate of `dtype`.
"""

import math
from typing import NamedTuple

from laplacer.problem.hardware import BEFORE_AMPERE, Datasheet

_WITHOUT_TF32 = ("CDNA1", "CDNA2")


class Product(NamedTuple):
    """`batch` products of an m × k and a k × n matrix."""

    variant: str
    dtype: str
    nbytes: float
    flops: float
    batch: float
    m: float
    n: float
    k: float
    on_tensor_cores: bool
    is_misaligned: bool = False  # its rows do not begin at multiples of 16 bytes


class Attention(NamedTuple):
    """Fused attention. `heads` counts those of all samples."""

    variant: str
    dtype: str
    nbytes: float
    flops: float
    heads: float
    queries: float
    keys: float
    width: float  # of a key and a value together
    products: float  # as a multiple of the forward pass's
    is_causal: bool
    extras: float  # how many of a mask and dropout it applies to each score


class Stream(NamedTuple):
    """A pass over memory, with some instructions for each element and some for each row."""

    variant: str
    dtype: str
    nbytes: float
    flops: float
    elements: float
    rows: float = 0.0
    blocks: float = math.inf  # that can run side by side


Kernel = Product | Attention | Stream


class Target(NamedTuple):
    """What PyTorch and its libraries consider when they pick kernels."""

    tensor_dtypes: frozenset[str]  # those that run on tensor cores
    has_flash: bool
    tf32: bool | None  # `None` is PyTorch's default: convolutions yes, products no

    @classmethod
    def of(cls, sheet: Datasheet, tf32: bool | None = None) -> "Target":
        peaks = sheet.peak_flops
        dtypes = {dtype for dtype in ("float16", "bfloat16", "float8") if peaks[dtype] > peaks["float32"]}
        if "bfloat16" in dtypes and sheet.architecture not in ("", *_WITHOUT_TF32):
            dtypes.add("tf32")
        return cls(frozenset(dtypes), sheet.architecture not in BEFORE_AMPERE, tf32)

    def math_dtype(self, dtype: str, is_convolution: bool = False) -> str:
        """The key of `Datasheet.peak_flops` that holds for operands of this dtype."""
        if dtype in ("float16", "bfloat16", "float64"):
            return dtype
        if dtype.startswith(("float8", "float4", "int8", "uint8")):
            return "float8"
        allows_tf32 = is_convolution if self.tf32 is None else self.tf32
        return "tf32" if allows_tf32 and "tf32" in self.tensor_dtypes else "float32"


def round_up(size: float, multiple: int) -> float:
    return math.ceil(size / multiple) * multiple
