"""How alike two values of one attribute are, from 0 to 1."""

import math
from dataclasses import dataclass
from numbers import Real

from laplacer.errors import LaplacerError


@dataclass(frozen=True)
class KroneckerDelta:
    """1 for equal values and `h` otherwise. Values are anything hashable."""

    h: float = 0.5

    def __post_init__(self) -> None:
        if not (isinstance(self.h, Real) and 0 <= self.h <= 1):
            raise LaplacerError(f"KroneckerDelta has h={self.h!r}. Give a number from 0 to 1.")


@dataclass(frozen=True)
class SquareExponential:
    """exp(-(a - b)² / (2 length_scale²)), for numbers."""

    length_scale: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.length_scale, Real) and 0 < self.length_scale < math.inf):
            raise LaplacerError(
                f"SquareExponential has length_scale={self.length_scale!r}. Give a finite number above 0."
            )


BaseKernel = KroneckerDelta | SquareExponential
