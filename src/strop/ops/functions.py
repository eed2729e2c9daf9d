"""Elementwise functions, each written once against primitives that every backend supplies.

A formula's first argument `m` is the backend's set of primitives (`NumpyMath` is the model for it).
Operands support Python's arithmetic, comparison and bit operators, with each other and with numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Formula = Callable[..., Any]


@dataclass(frozen=True)
class Function:
    """`formula(m, *operands, *parameters)`. `domain` says which operands it takes."""

    arity: int
    formula: Formula
    domain: Literal["real", "number", "bits", "any"] = "real"
    is_predicate: bool = False


def _primitive(name: str) -> Formula:
    return lambda m, *operands: getattr(m, name)(*operands)


def _clip(m: Any, x: Any, low: float, high: float) -> Any:
    x = x if low == -math.inf else m.maximum(x, low)
    return x if high == math.inf else m.minimum(x, high)


def _sigmoid(m: Any, x: Any) -> Any:
    return 1 / (1 + m.exp(-x))


def _softplus(m: Any, x: Any) -> Any:
    return m.maximum(x, 0) + m.log1p(m.exp(-m.abs(x)))


def gelu_by_erf(m: Any, x: Any) -> Any:
    """The meaning of the primitive `gelu`, for backends that have no quicker way."""
    return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))


def _gelu_tanh(m: Any, x: Any) -> Any:
    # (1 + tanh(u)) / 2 == sigmoid(2u)
    return x * _sigmoid(m, math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


def _round_away(m: Any, x: Any) -> Any:
    whole = m.trunc(x)
    return m.where(m.abs(x - whole) >= 0.5, whole + _sign(m, x), whole)


def _sign(m: Any, x: Any) -> Any:
    return m.where(x > 0, m.full(x, 1), m.where(x < 0, m.full(x, 0) - 1, x))


def _floor_mod(m: Any, x: Any, y: Any) -> Any:
    rest = m.remainder(x, y)
    return m.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _floor_div(m: Any, x: Any, y: Any) -> Any:
    if m.is_float(x):
        return m.floor(x / y)
    quotient = m.divide(x, y)
    return m.where((m.remainder(x, y) != 0) & ((x < 0) != (y < 0)), quotient - 1, quotient)


_REAL_PRIMITIVES = (
    *("exp", "log", "log1p", "sqrt", "tanh", "erf", "floor", "ceil", "trunc", "rint"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)

FUNCTIONS: dict[str, Function] = {
    **{name: Function(1, _primitive(name)) for name in _REAL_PRIMITIVES},
    "identity": Function(1, lambda m, x: x, "any"),
    "abs": Function(1, _primitive("abs"), "number"),
    "neg": Function(1, lambda m, x: -x, "number"),
    "sign": Function(1, _sign, "number"),
    "square": Function(1, lambda m, x: x * x, "number"),
    "reciprocal": Function(1, lambda m, x: 1 / x),
    "rsqrt": Function(1, lambda m, x: 1 / m.sqrt(x)),
    "round_away": Function(1, _round_away),
    "clip": Function(1, _clip, "number"),
    "leaky_relu": Function(1, lambda m, x, alpha: m.where(x < 0, x * alpha, x)),
    "elu": Function(1, lambda m, x, alpha: m.where(x < 0, (m.exp(x) - 1) * alpha, x)),
    "sigmoid": Function(1, _sigmoid),
    "hard_sigmoid": Function(1, lambda m, x, alpha, beta: _clip(m, x * alpha + beta, 0, 1)),
    "hard_swish": Function(1, lambda m, x: x * _clip(m, x * (1 / 6) + 0.5, 0, 1)),
    "silu": Function(1, lambda m, x: x / (1 + m.exp(-x))),
    "softplus": Function(1, _softplus),
    "gelu": Function(1, _primitive("gelu")),
    "gelu_tanh": Function(1, _gelu_tanh),
    "is_nan": Function(1, lambda m, x: x != x, is_predicate=True),
    "not": Function(1, lambda m, x: ~x, "bits"),
    "add": Function(2, lambda m, x, y: x + y, "number"),
    "sub": Function(2, lambda m, x, y: x - y, "number"),
    "mul": Function(2, lambda m, x, y: x * y, "number"),
    "div": Function(2, _primitive("divide"), "number"),
    "floor_div": Function(2, _floor_div, "number"),
    "remainder": Function(2, _primitive("remainder"), "number"),
    "floor_mod": Function(2, _floor_mod, "number"),
    "pow": Function(2, _primitive("pow"), "number"),
    "atan2": Function(2, _primitive("atan2")),
    "minimum": Function(2, _primitive("minimum"), "number"),
    "maximum": Function(2, _primitive("maximum"), "number"),
    "squared_difference": Function(2, lambda m, x, y: (x - y) * (x - y), "number"),
    "prelu": Function(2, lambda m, x, alpha: m.where(x < 0, x * alpha, x), "number"),
    "equal": Function(2, lambda m, x, y: x == y, "any", is_predicate=True),
    "not_equal": Function(2, lambda m, x, y: x != y, "any", is_predicate=True),
    "less": Function(2, lambda m, x, y: x < y, "number", is_predicate=True),
    "less_equal": Function(2, lambda m, x, y: x <= y, "number", is_predicate=True),
    "greater": Function(2, lambda m, x, y: x > y, "number", is_predicate=True),
    "greater_equal": Function(2, lambda m, x, y: x >= y, "number", is_predicate=True),
    "and": Function(2, lambda m, x, y: x & y, "bits"),
    "or": Function(2, lambda m, x, y: x | y, "bits"),
    "xor": Function(2, lambda m, x, y: x ^ y, "bits"),
    "shift_left": Function(2, _primitive("shift_left"), "bits"),
    "shift_right": Function(2, _primitive("shift_right"), "bits"),
    "where": Function(3, _primitive("where"), "any"),
}
