"""What is known about small tensors before a call: shape arithmetic that folding node by node cannot follow.

Exporters compute sizes in floats (`floor(float(height) * 0.5)`), and join them with numbers that depend on data.
Tracing a value back through its producers gives each element as a size, a ratio of sizes, or None.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from strop.graph import Array, Dim, Expr, Node, Undecided, Value, dims
from strop.graph.conditions import at_least
from strop.ops.assembler import known
from strop.ops.elementwise import Cast, Elementwise
from strop.ops.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose
from strop.ops.reduction import Reduce

_LARGEST_TRACED = 64
_DEEPEST_TRACE = 48
# float32 holds every integer up to here, and its quotient of two of them never rounds across a whole number.
_LARGEST_EXACT = 2**24
_LARGEST_DENOMINATOR = 256


@dataclass(frozen=True)
class Ratio:
    """A float that is `top / bottom`, with `bottom` positive, rounded once."""

    top: Dim
    bottom: Dim = 1

    @property
    def is_exact(self) -> bool:
        return isinstance(self.bottom, int) and self.bottom.bit_count() == 1


def exact_ratio(number: float) -> Ratio | None:
    """A float that is short enough for its products with sizes to be exact."""
    if not abs(number) <= _LARGEST_EXACT or (fraction := Fraction(number)).denominator > _LARGEST_DENOMINATOR:
        return None
    return Ratio(fraction.numerator, fraction.denominator)


def _quotient(a: Ratio, b: Ratio) -> Ratio | None:
    return Ratio(a.top * b.bottom, a.bottom * b.top) if b.top > 0 else None


def _scaled(combine: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(combine(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


_ROUNDINGS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floor": operator.floordiv,
    "ceil": dims.ceil_div,
    "trunc": lambda top, bottom: top // bottom if top >= 0 else -(-top // bottom),
}
_EXACT: dict[str, Callable[..., Ratio | None]] = {
    "add": _scaled(operator.add),
    "sub": _scaled(operator.sub),
    "minimum": _scaled(dims.minimum),
    "maximum": _scaled(dims.maximum),
    "mul": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "neg": lambda a: Ratio(-a.top, a.bottom),
    "div": _quotient,
}
_REDUCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": dims.minimum,
    "max": dims.maximum,
}


def rounded(ratio: Ratio, rounding: str) -> Dim:
    """`floor`, `ceil` or `trunc`, on the condition that floats would have got it right too."""
    at_least(_LARGEST_EXACT, ratio.top, "the largest size that can be computed in floats")
    return _ROUNDINGS[rounding](ratio.top, ratio.bottom)


def _on_ratios(function: str, *operands: Ratio) -> Ratio | None:
    if function in _ROUNDINGS:
        return Ratio(rounded(operands[0], function))
    return _EXACT[function](*operands) if function in _EXACT and all(ratio.is_exact for ratio in operands) else None


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    """Apply a function to elements that are all known."""

    def guarded(*elements: Any) -> Any:
        try:
            return None if any(element is None for element in elements) else function(*elements)
        except (Undecided, ZeroDivisionError):
            return None

    return np.asarray(np.frompyfunc(guarded, len(arrays), 1)(*arrays), object)


def is_small(value: Value) -> bool:
    return value.type.is_static and int(value.type.size) <= _LARGEST_TRACED


class Tracer:
    """Gives a small value as an object array: sizes if it holds integers, ratios if floats, and None where unknown."""

    def __init__(self) -> None:
        self._traced: dict[Value, Array] = {}

    def trace(self, value: Value, depth: int = 0) -> Array:
        if value not in self._traced:
            found = None
            if (contents := known(value)) is not None:
                found = (
                    _each(exact_ratio, contents.astype(float)) if value.encoding.is_real else contents.astype(object)
                )
            elif (node := value.producer) and depth < _DEEPEST_TRACE and all(map(is_small, node.inputs)):
                found = self._through(node, depth + 1)
            is_exact = not value.quantization and not value.encoding.is_half
            self._traced[value] = found if found is not None and is_exact else np.full(dims.static(value.shape), None)
        return self._traced[value]

    def _through(self, node: Node, depth: int) -> Array | None:
        op = node.op
        if any(op.symbolic_attributes()) or not node.inputs:
            return None
        first, is_real = node.inputs[0], node.inputs[-1].encoding.is_real
        if isinstance(op, Gather) and (indices := node.inputs[1].constant) is not None:
            return op.reference(self.trace(first, depth), indices)
        if not isinstance(op, Reshape | Transpose | Slice | Broadcast | Concat | Cast | Elementwise | Reduce):
            return None
        inputs = [self.trace(value, depth) for value in node.inputs]
        if isinstance(op, Cast):
            return _cast(inputs[0], is_real, op.dtype)
        if isinstance(op, Reduce):
            if is_real or op.function not in _REDUCTIONS or node.output.type.size != 1 or not inputs[0].size:
                return None
            total = _each(lambda *parts: functools.reduce(_REDUCTIONS[op.function], parts), *inputs[0].reshape(-1, 1))
            return total.reshape(dims.static(node.output.shape))
        if not isinstance(op, Elementwise):
            return np.asarray(op.reference(*inputs), object)
        if is_real:
            return _each(functools.partial(_on_ratios, op.function), *inputs)
        if op.function == "clip":
            return _each(functools.partial(_clipped, op.parameters[0], op.parameters[1]), *inputs)
        return _each(lambda *sizes: op.symbolic(*(np.array(size, object) for size in sizes)).item(), *inputs)


def _clipped(low: float, high: float, size: Dim) -> Dim:
    size = size if low == -np.inf else dims.maximum(size, int(low))
    return size if high == np.inf else dims.minimum(size, int(high))


def _cast(elements: Array, is_real: bool, dtype: np.dtype[Any]) -> Array | None:
    if dtype in (np.float32, np.float64):
        return elements if is_real else _each(lambda size: Ratio(size) if _is_short(size) else None, elements)
    if dtype == np.bool_:
        return None if is_real else _each(lambda size: size < 0 or size > 0, elements)
    if dtype not in (np.int32, np.int64):
        return None
    if is_real:
        return _each(lambda ratio: rounded(ratio, "trunc"), elements)
    return _each(lambda size: size + 0 if dtype == np.int64 or _is_short(size) else None, elements)


def _is_short(size: Dim) -> bool:
    return isinstance(size, Expr) or abs(size) <= _LARGEST_EXACT
