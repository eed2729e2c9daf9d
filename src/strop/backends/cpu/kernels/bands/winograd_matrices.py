"""The transforms of Winograd's F(outputs, taps) along one axis, derived by Toom-Cook interpolation."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from strop.graph import Array
from strop.graph.dims import ceil_div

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
def transform(outputs: int, taps: int, stride: int = 1, most: int = 6, *, integer: bool) -> Transform:
    """With `integer`, all three matrices are whole numbers and the divisions are left to `scale`.

    The window is a sum of plain ones of up to `most` positions: each phase of its stride, in parts if that is long.
    """
    phases = [np.arange(at, taps, stride) for at in range(min(stride, taps))]
    parts = [part for phase in phases for part in np.array_split(phase, ceil_div(len(phase), most - outputs + 1))]
    plain = [_plain(outputs, len(part), integer) for part in parts]
    inputs, window = np.eye((outputs - 1) * stride + taps, dtype=int), np.eye(taps, dtype=int)
    scale = math.lcm(*(own.scale for own in plain))
    return Transform(
        np.vstack(
            [own.data @ inputs[part[0] :: stride][: own.positions] for own, part in zip(plain, parts, strict=True)]
        ),
        np.vstack([own.weights @ window[part] for own, part in zip(plain, parts, strict=True)]),
        np.hstack([own.output * (scale // own.scale) for own in plain]),
        scale,
    )


def _plain(outputs: int, taps: int, integer: bool) -> Transform:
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
