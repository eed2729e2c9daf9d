"""The transforms of Winograd's F(outputs, taps) along one axis, derived by Toom-Cook interpolation."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from strop.graph import Array

_POINTS = (0, 1, -1, 2, -2, Fraction(1, 2), Fraction(-1, 2))
# For six positions these round about 30% less in float32, and still give exact factors.
_FLOAT_POINTS = (0, Fraction(3, 4), Fraction(-3, 4), Fraction(3, 2), Fraction(-3, 2))
MOST_POSITIONS = len(_POINTS) + 1


@dataclass(frozen=True)
class Transform:
    """`scale * result = output @ ((weights @ window's weights) * (data @ inputs))`."""

    data: Array
    weights: Array
    output: Array
    scale: int = 1

    @property
    def positions(self) -> int:
        return len(self.data)

    @property
    def outputs(self) -> int:
        return len(self.output)


def _polynomial(roots: list[Fraction], length: int) -> list[Fraction]:
    """The coefficients, lowest first, of the monic polynomial with these roots."""
    coefficients = [Fraction(1)] + [Fraction(0)] * (length - 1)
    for root in roots:
        coefficients = [
            lower - root * own for lower, own in zip([Fraction(0), *coefficients], coefficients, strict=False)
        ]
    return coefficients


@functools.cache
def transform(outputs: int, taps: int, stride: int = 1, *, integer: bool) -> Transform:
    """With `integer`, all three matrices are whole numbers and the divisions are left to `scale`.

    Under a stride, each phase of the taps is a plain convolution of its own phase of the inputs.
    """
    phases = [_unstrided(outputs, len(range(at, taps, stride)), integer) for at in range(min(stride, taps))]
    inputs, taps_picked = np.eye((outputs - 1) * stride + taps, dtype=int), np.eye(taps, dtype=int)
    scale = math.lcm(*(phase.scale for phase in phases))
    return Transform(
        np.vstack([phase.data @ inputs[at::stride] for at, phase in enumerate(phases)]),
        np.vstack([phase.weights @ taps_picked[at::stride] for at, phase in enumerate(phases)]),
        np.hstack([phase.output * (scale // phase.scale) for phase in phases]),
        scale,
    )


def _unstrided(outputs: int, taps: int, integer: bool) -> Transform:
    if taps == 1:
        return Transform(np.eye(outputs, dtype=int), np.ones((outputs, 1), int), np.eye(outputs, dtype=int))
    positions = outputs + taps - 1
    points = [
        Fraction(point) for point in (_FLOAT_POINTS if positions == 6 and not integer else _POINTS)[: positions - 1]
    ]
    others = [[other for other in points if other != point] for point in points]
    divisors = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    data = np.array([_polynomial(roots, positions) for roots in [*others, points]])

    def powers(count: int) -> Array:
        return np.array([*([point**power for power in range(count)] for point in points), [0] * (count - 1) + [1]])

    shares = np.array([1 / Fraction(divisor) for divisor in [*divisors, 1]])
    if not integer:
        weights = powers(taps) * shares[:, None]
        return Transform(data.astype(float), weights.astype(float), powers(outputs).T.astype(float))
    scale = math.lcm(*(share.denominator for share in shares))
    output = powers(outputs).T * shares * scale
    return Transform(data.astype(int), powers(taps).astype(int), output.astype(int), scale)
