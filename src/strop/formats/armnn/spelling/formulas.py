"""The primitives of elementwise formulas as graph nodes, so that any function can be written from simpler ones."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from strop.graph import Value
from strop.ops import Builder


def _operator(function: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Traced", *others: Any) -> "Traced":
        return self.m.call(function, *((*others, self) if reflected else (self, *others)))

    return method


@dataclass(eq=False)
class Traced:
    """A tensor whose Python operators add nodes."""

    m: "Primitives"
    value: Value

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __neg__, __invert__, __and__, __or__ = map(_operator, ("neg", "not", "and", "or"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")


class Primitives:
    """What `NumpyMath` is to arrays."""

    def __init__(self, g: Builder) -> None:
        self.g = g

    def __getattr__(self, function: str) -> Callable[..., Traced]:
        return lambda *operands: self.call("div" if function == "divide" else function, *operands)

    def call(self, function: str, *operands: Any) -> Traced:
        values = (operand.value if isinstance(operand, Traced) else operand for operand in operands)
        return Traced(self, self.g.elementwise(function, *values))

    def is_float(self, x: Traced) -> bool:
        return x.value.encoding.is_real

    def full(self, like: Traced, number: float) -> Traced:
        return Traced(self, self.g.constant(number, like.value.dtype))

    def cast(self, x: Traced, dtype: Any) -> Traced:
        return Traced(self, self.g.cast(x.value, dtype))


def _rint(m: Any, x: Any) -> Any:
    below = m.floor(x)
    rest, is_odd = x - below, m.floor(below * 0.5) * 2 != below
    return below + m.cast((rest > 0.5) | ((rest == 0.5) & is_odd), x.value.dtype)


def _remainder(m: Any, x: Any, y: Any) -> Any:
    return x - y * m.trunc(x / y) if m.is_float(x) else m.where(y == 0, 0, x - y * (x / y))


def _erf(m: Any, x: Any) -> Any:
    scaled = m.minimum(m.maximum(x * math.sqrt(2), -10), 10)
    return m.where(x == 0, x, 2 * m.gelu(scaled) / scaled - 1)


def _shift_right(m: Any, x: Any, y: Any) -> Any:
    """In two halves, so that neither divisor overflows."""
    y = m.minimum(y, 8 * x.value.dtype.itemsize)
    return m.floor_div(m.floor_div(x, m.pow(2, y / 2)), m.pow(2, y - y / 2))


# Primitives that Arm NN lacks, from those that it has.
SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "log1p": lambda m, x: m.log(x + 1),
    "cos": lambda m, x: 1 - 2 * m.square(m.sin(x * 0.5)),
    "tan": lambda m, x: m.sin(x) / m.cos(x),
    "sinh": lambda m, x: m.tanh(x) * m.cosh(x),
    "cosh": lambda m, x: (m.exp(x) + m.exp(-x)) * 0.5,
    "trunc": lambda m, x: m.floor(m.maximum(x, 0)) - m.floor(m.maximum(-x, 0)),
    "rint": _rint,
    "remainder": _remainder,
    "erf": _erf,
    "shift_left": lambda m, x, y: x * m.pow(2, y),
    "shift_right": _shift_right,
}
