"""The commonest functions in float64, each within four units in the last place. Subnormal numbers count as zero."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from strop.backends.cpu.emit.transcendental import clamped, log_by_series, polynomial
from strop.backends.cpu.emit.values import Var

if TYPE_CHECKING:
    from strop.backends.cpu.emit.math import VectorMath

# The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10


def _exp_parts(x: Var) -> tuple[Var, Var]:
    """`fraction` and `half`, such that `exp(x) = (1 + fraction) * 2 * half`, so that none overflows early."""
    k, shift = x.k, 1.5 * 2**52 + 1022  # Adding it leaves the biased exponent in the low bits.
    shifted = k.fma(x, 1 / math.log(2), shift)
    whole = shifted - shift
    rest = k.fma(whole, -_LN2_LOW, k.fma(whole, -_LN2_HIGH, x))
    series = polynomial(rest, [1 / math.factorial(power) for power in range(2, 14)])
    return k.fma(rest * rest, series, rest), (shifted.view(np.int64) << 52).view(np.float64)


def exp(m: VectorMath, x: Var) -> Var:
    """Results below 4e-308 may be zero."""
    fraction, half = _exp_parts(clamped(m, x, -708.5, 710))
    return m.k.fma(fraction, 2, 2) * half


def tanh(m: VectorMath, x: Var) -> Var:
    fraction, half = _exp_parts(m.minimum(m.abs(x), 20) * -2)
    less_one = m.k.fma(fraction, half * 2, half * 2 - 1)
    return m.copysign(less_one / (less_one + 2), x)


def log(m: VectorMath, x: Var) -> Var:
    return log_by_series(m, x, [2 / odd for odd in range(3, 23, 2)], _LN2_HIGH, _LN2_LOW)


DOUBLES = {function.__name__: function for function in (exp, tanh, log)}
