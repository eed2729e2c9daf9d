"""float32 approximations. Each states its largest error, and tests hold it to that over all magnitudes.

Polynomials and rational functions are minimax fits for relative error, lowest power first. Infinities and
NaN behave as in C. Kernels run with subnormal numbers flushed, so those count as zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from strop.backends.cpu.emit.values import Var

if TYPE_CHECKING:
    from strop.backends.cpu.emit.math import VectorMath

_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # Has so few bits that its product with an exponent is exact.
_EXP = (1.0, 0.9999997065, 0.4999914829, 0.1666763761, 0.04189809805, 0.008290283649)
_ROUGH_EXP2 = (1.0, 0.6932829, 0.242211, 0.0550089)
_LOG = (0.666667771, 0.3997744341, 0.2987459756)
_SIN = (-0.1666665418, 0.00833212864, -0.000195104476)
_COS = (1.0, -0.499999997, 0.0416666205, -0.001388667271, 2.438175458e-05)
_ATAN = (
    *(-0.3333316697, 0.1999413718, -0.1421420892, 0.1067893936),
    *(-0.07580575974, 0.04355351181, -0.01658116583, 0.002974585555),
)
_TANH = (
    (1.0, 0.1338102271, 0.003495584767, 2.060903133e-05, 1.335459836e-08),
    (1.0, 0.4671433829, 0.02587696911, 0.0003285629514, 7.776530899e-07),
)
_ERF = (
    (1.128379148, 0.1896681708, 0.05266826292, 0.00373840475, 0.0002850636799, 2.066464841e-06),
    (1.0, 0.5014218212, 0.1138195168, 0.01491439389, 0.001157390729, 3.827001146e-05),
)
_NORMAL_TAIL = (
    *(1.04427374, 0.05207782376, 0.02205603527, 0.003479697415),
    *(-2.955321683e-05, 9.204964816e-05, -5.883931017e-06, 1.22076395e-06),
)
# The first 200 bits of 2 / pi, in pieces whose products with a float32 are exact in float64.
_TWO_OVER_PI_BITS = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE
_TWO_OVER_PI = [(_TWO_OVER_PI_BITS >> 200 - end & 2**28 - 1) * 2.0**-end for end in range(28, 200, 28)]


@dataclass(frozen=True)
class Approximation:
    emit: Callable[..., Var]
    ulps: float
    """The largest error, in units in the last place of the exact result."""


APPROXIMATIONS: dict[str, Approximation] = {}


def _within_ulps(ulps: float) -> Callable[[Callable[..., Var]], Callable[..., Var]]:
    def register(emit: Callable[..., Var]) -> Callable[..., Var]:
        APPROXIMATIONS[emit.__name__] = Approximation(emit, ulps)
        return emit

    return register


def polynomial(x: Var, coefficients: Sequence[float]) -> Var:
    total = x.k.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = x.k.fma(total, x, coefficient)
    return total


def clamped(m: VectorMath, x: Var, low: float, high: float) -> Var:
    return m.minimum(m.maximum(x, low), high)


def _any(condition: Var) -> Var:
    return condition.k.fold(condition, lambda a, b: a | b)


def _scaled_exp(x: Var, power: int) -> Var:
    """`exp(x) * 2**power`. Twice the polynomial meets half the power of two, which then never overflows early."""
    k = x.k
    shift = 1.5 * 2**23 + 126 + power  # Adding it leaves the biased exponent in the low bits.
    shifted = k.fma(x, 1 / _LN2, shift)
    whole = shifted - shift
    rest = k.fma(whole, _LN2_HIGH - _LN2, k.fma(whole, -_LN2_HIGH, x))
    return polynomial(rest, [2 * term for term in _EXP]) * (shifted.view(np.int32) << 23).view(np.float32)


@_within_ulps(3)
def exp(m: VectorMath, x: Var) -> Var:
    """Results below 2e-38 may be zero."""
    return _scaled_exp(clamped(m, x, -87.5, 89), 0)


def exp_of_negative(m: VectorMath, x: Var, *, is_rough: bool = False) -> Var:
    """`exp` where `x` is not positive, for a softmax: the error grows by an ulp each time that `x` falls by five.

    A rough one is good to 13 bits, for results that are rounded to bfloat16.
    """
    x, shift = m.maximum(x, -88), 1.5 * 2**23 + 127
    shifted = m.k.fma(x, 1 / _LN2, shift)
    fraction = m.k.fma(x, 1 / _LN2, shift - shifted)
    terms = _ROUGH_EXP2 if is_rough else [term * _LN2**power for power, term in enumerate(_EXP)]
    return polynomial(fraction, terms) * (shifted.view(np.int32) << 23).view(np.float32)


def split(x: Var) -> tuple[Var, Var]:
    """A factor between sqrt(1/2) and sqrt(2), and the power of two that makes it a positive `x`."""
    bits, digits = x.view(f"i{x.dtype.itemsize}"), np.finfo(x.dtype).nmant
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))) >> digits
    return (bits - (exponent << digits)).view(x.dtype), exponent


def _log_at_edges(m: VectorMath, x: Var, inside: Var) -> Var:
    return m.where(x > 0, m.where(x < math.inf, inside, x), m.where(x == 0, m.full(x, -math.inf), math.nan))


def log_by_series(m: VectorMath, x: Var, series: Sequence[float], ln2_high: float, ln2_low: float) -> Var:
    # With s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s * (f - s^2 * series(s^2)).
    factor, exponent = split(x)
    f, power = factor - 1, exponent.to(np.int32).to(x.dtype)
    s = f / (factor + 1)
    near_one = m.k.fma(s, m.k.fma(s * s, polynomial(s * s, series), -f), f)
    return _log_at_edges(m, x, m.k.fma(power, ln2_high, m.k.fma(power, ln2_low, near_one)))


@_within_ulps(2)
def log(m: VectorMath, x: Var) -> Var:
    return log_by_series(m, x, _LOG, _LN2_HIGH, _LN2 - _LN2_HIGH)


@_within_ulps(3)
def log1p(m: VectorMath, x: Var) -> Var:
    total = x + 1
    lost = x - (total - 1)
    return log(m, total) + m.where((total > 0) & (total < 2.0**24), lost / total, 0)


def _saturating(m: VectorMath, x: Var, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Var:
    """An odd rational function that has passed 1 at `limit`, so that its tails are exactly 1 and -1."""
    x = clamped(m, x, -limit, limit)
    return clamped(m, x * polynomial(x * x, numerator) / polynomial(x * x, denominator), -1, 1)


@_within_ulps(7)
def tanh(m: VectorMath, x: Var) -> Var:
    return _saturating(m, x, 11, *_TANH)


@_within_ulps(7)
def erf(m: VectorMath, x: Var) -> Var:
    return _saturating(m, x, 4.2, *_ERF)


def gelu(m: VectorMath, x: Var) -> Var:
    """Within `1.5e-6 * abs(x)`, and closer far out. The normal tail is a polynomial to the power of -16."""
    size = m.abs(m.minimum(x, 30))
    power = polynomial(size, _NORMAL_TAIL)
    for _ in range(4):
        power = power * power
    return m.maximum(x, 0) - size / power


def _quarter_turns(m: VectorMath, x: Var) -> tuple[Var, Var]:
    """An angle within an eighth of a turn of zero, and the quarter turns that lead from it to `x`."""
    wide = x.to(np.float64)

    def reduced(pieces: Sequence[float]) -> list[Var]:
        rest = quarters = m.full(wide, 0)
        for piece in pieces:
            part = wide * piece
            rest = rest + m.k.fma(m.rint(part * 0.25), -4, part)
            rest, quarters = rest - m.rint(rest), quarters + m.rint(rest)
        return [(rest * (math.pi / 2)).to(np.float32), m.where(x == x, quarters, 0).to(np.int32)]

    product = wide * _TWO_OVER_PI[0]
    nearest = m.rint(product)
    rest = m.k.fma(wide, sum(_TWO_OVER_PI[1:]), product - nearest)
    is_large = m.abs(x) > 2.0**20
    result = [(rest * (math.pi / 2)).to(np.float32), m.where(m.abs(x) <= 2.0**20, nearest, 0).to(np.int32)]
    with m.k.when(_any(is_large), result):
        angle, quarters = reduced(_TWO_OVER_PI)
        result[:] = m.where(is_large, angle, result[0]), m.where(is_large & (angle == angle), quarters, result[1])
    return result[0], result[1]


def _sine(m: VectorMath, angle: Var, quarters: Var) -> Var:
    square = angle * angle
    odd = m.k.fma(angle * square, polynomial(square, _SIN), angle)
    size = m.where((quarters & 1) == 0, odd, polynomial(square, _COS))
    return (size.view(np.int32) ^ (quarters >> 1 << 31)).view(np.float32)


@_within_ulps(2)
def sin(m: VectorMath, x: Var) -> Var:
    return _sine(m, *_quarter_turns(m, x))


@_within_ulps(2)
def cos(m: VectorMath, x: Var) -> Var:
    angle, quarters = _quarter_turns(m, x)
    return _sine(m, angle, quarters + 1)


@_within_ulps(4)
def tan(m: VectorMath, x: Var) -> Var:
    angle, quarters = _quarter_turns(m, x)
    return _sine(m, angle, quarters) / _sine(m, angle, quarters + 1)


@_within_ulps(3)
def atan2(m: VectorMath, y: Var, x: Var) -> Var:
    rise, run = m.abs(y), m.abs(x)
    slope = m.minimum(rise, run) / m.maximum(rise, run)
    slope = m.where(rise == run, m.where(run == 0, run, 1), slope)
    angle = m.k.fma(slope * slope * slope, polynomial(slope * slope, _ATAN), slope)
    angle = m.where(rise > run, math.pi / 2 - angle, angle)
    return m.copysign(m.where(x.view(np.int32) < 0, math.pi - angle, angle), y)


@_within_ulps(3)
def atan(m: VectorMath, x: Var) -> Var:
    return atan2(m, x, m.full(x, 1))


@_within_ulps(4)
def asin(m: VectorMath, x: Var) -> Var:
    return atan2(m, x, m.sqrt((1 - x) * (1 + x)))


@_within_ulps(4)
def acos(m: VectorMath, x: Var) -> Var:
    return atan2(m, m.sqrt((1 - x) * (1 + x)), x)


@_within_ulps(4)
def cosh(m: VectorMath, x: Var) -> Var:
    half = _scaled_exp(m.k.min(m.abs(x), 89.5), -1)
    return half + 0.25 / half


@_within_ulps(5)
def sinh(m: VectorMath, x: Var) -> Var:
    half = _scaled_exp(m.k.min(m.abs(x), 89.5), -1)
    series = x * polynomial(x * x, [1 / math.factorial(power) for power in range(1, 12, 2)])
    return m.where(m.abs(x) < 1, series, m.copysign(half - 0.25 / half, x))


def _log1p_or_doubled(m: VectorMath, size: Var, small: Var) -> Var:
    """`log1p(small)`, which for a large `size` is `log(2 * size)` and would overflow on the way."""
    is_large = size > 2.0**26
    return log1p(m, m.where(is_large, size, small)) + m.where(is_large, m.full(size, _LN2), 0)


@_within_ulps(4)
def asinh(m: VectorMath, x: Var) -> Var:
    size = m.abs(x)
    return m.copysign(_log1p_or_doubled(m, size, size + x * x / (1 + m.sqrt(m.k.fma(x, x, 1)))), x)


@_within_ulps(4)
def acosh(m: VectorMath, x: Var) -> Var:
    return _log1p_or_doubled(m, x, (x - 1) + m.sqrt(x - 1) * m.sqrt(x + 1))


@_within_ulps(4)
def atanh(m: VectorMath, x: Var) -> Var:
    return m.copysign(0.5 * log1p(m, 2 * m.abs(x) / (1 - m.abs(x))), x)


@_within_ulps(0.6)
def pow(m: VectorMath, x: Var, y: Var) -> Var:
    """By way of float64, so that a power which float32 can hold is exact."""
    size = m.abs(x)
    factor, exponent = (part.to(np.float64) for part in split(size))
    s = (factor - 1) / (factor + 1)
    log2 = m.k.fma(s, polynomial(s * s, [2 / _LN2 / power for power in range(1, 14, 2)]), exponent)
    power = clamped(m, _log_at_edges(m, size.to(np.float64), log2) * y.to(np.float64), -200, 200)
    shift = 1.5 * 2**52 + 1023
    shifted = power + shift
    fraction = polynomial(power - (shifted - shift), [_LN2**term / math.factorial(term) for term in range(9)])
    result = (fraction * (shifted.view(np.int64) << 52).view(np.float64)).to(np.float32)
    is_whole = m.rint(y) == y
    result = m.where(is_whole & (m.rint(y * 0.5) != y * 0.5), m.copysign(result, x), result)
    result = m.where((x < 0) & (size < math.inf) & ~is_whole, math.nan, result)
    return m.where((y == 0) | (x == 1) | ((size == 1) & (m.abs(y) == math.inf)), 1, result)


@_within_ulps(0)
def fmod(m: VectorMath, x: Var, y: Var) -> Var:
    """Long division in float64, 26 bits of the quotient at a time, which keeps every step exact."""
    divisor = m.abs(y).to(np.float64)
    carry = [m.abs(x).to(np.float64)]

    def divide_by(multiple: Var) -> None:
        rest = m.k.fma(-m.floor(carry[0] / multiple), multiple, carry[0])
        carry[0] = m.where(rest < 0, rest + multiple, rest)

    with m.k.when(_any(carry[0] > divisor * 2.0**26), carry):
        carry.append(divisor * 2.0**260)
        for _ in m.k.range(10, carry=carry):
            divide_by(carry[1])
            carry[1] = carry[1] * 2.0**-26
        carry.pop()
    divide_by(divisor)
    return m.where(m.abs(x) < m.abs(y), x, m.copysign(carry[0].to(np.float32), x))
