"""Elementwise functions recognised in the several nodes that exporters spell them with."""

import math
from typing import Any

import numpy as np

from strop.graph import Node, Value
from strop.ops.elementwise import Elementwise
from strop.passes.driver import Rewriter
from strop.passes.patterns import Constant, Either, Match, Near, Pattern, rule

# Inside a saturating function, a constant that was rounded to half precision changes next to nothing.
_ROUGHLY = 3e-4
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


@rule(Match("pow", "x", Constant("exponent", single=True)))
def small_power(g: Rewriter, node: Node, x: Value, exponent: float) -> Value | None:
    if exponent in _POWERS:
        return g.elementwise(_POWERS[exponent], x)
    if exponent in (3, 4):
        square = g.elementwise("square", x)
        return g.mul(square, x if exponent == 3 else square)
    return x if exponent == 1 else None


@rule(Match("mul", "x", "x"))
def square(g: Rewriter, node: Node, x: Value) -> Value:
    return g.elementwise("square", x)


@rule(Match("div", 1, Match("sqrt", "x")), Match("reciprocal", Match("sqrt", "x")))
def inverse_root(g: Rewriter, node: Node, x: Value) -> Value:
    return g.elementwise("rsqrt", x)


@rule(Match(("minimum", "maximum"), "x", Constant("limit", single=True)))
def limit_as_clip(g: Rewriter, node: Any, x: Value, limit: float) -> Value | None:
    if math.isnan(limit):
        return None
    return g.clip(x, high=limit) if node.op.function == "minimum" else g.clip(x, low=limit)


@rule(Match(Elementwise, Match(Elementwise, "x", name="first")))
def merge_clips(g: Rewriter, node: Any, first: Any, x: Value) -> Value | None:
    """Two clips with overlapping ranges are a clip to the overlap."""
    if (
        not node.op.function == first.op.function == "clip"
        or not x.encoding == first.output.encoding == node.output.encoding
    ):
        return None
    lows, highs = zip(node.op.parameters, first.op.parameters, strict=True)
    return g.clip(x, max(lows), min(highs)) if max(lows) <= min(highs) else None


@rule(Match(Elementwise, "x"))
def drop_idle_clip(g: Rewriter, node: Any, x: Value) -> Value | None:
    """A clip whose limits lie at or past those of the type."""
    if node.op.function != "clip" or x.encoding != node.output.encoding or x.type.is_per_axis:
        return None
    low, high = node.op.parameters
    if x.quantization:
        with np.errstate(all="ignore"):
            limits = x.encoding.encode(np.array([low, high], np.float32)).tolist()
        return x if tuple(limits) == x.encoding.code_range and x.dtype.itemsize <= 2 else None
    return x if (low, high) == (-math.inf, math.inf) else None


@rule(Match("maximum", "x", Match("mul", "x", Constant("slope", single=True))))
def leaky_relu(g: Rewriter, node: Node, x: Value, slope: float) -> Value | None:
    return g.elementwise("leaky_relu", x, parameters=[slope]) if 0 < slope < 1 else None


def _scaled(inner: Pattern, name: str) -> Either:
    """The pattern itself, or multiplied or divided by a number."""
    return Either(
        inner,
        Match("mul", inner, Constant(f"{name}_factor", single=True)),
        Match("div", inner, Constant(f"{name}_divisor", single=True)),
    )


def _times(inner: Pattern, number: float) -> Either:
    return Either(Match("mul", inner, Near(number, _ROUGHLY)), Match("div", inner, Near(1 / number, _ROUGHLY)))


def _gated(gate: Pattern) -> Match:
    """`x * gate`, where either may be scaled by a number."""
    return Match("mul", _scaled(gate, "gate"), _scaled("x", "input"))


def _activation(g: Rewriter, function: str, x: Value, factor: float, numbers: dict[str, float]) -> Value | None:
    """`function(x)` times all the factors found. A scale that follows may then cancel them."""
    if 0 in numbers.values():
        return None
    factor *= math.prod(number if name.endswith("factor") else 1 / number for name, number in numbers.items())
    result = g.elementwise(function, x)
    return result if math.isclose(factor, 1, rel_tol=1e-6) else g.mul(result, factor)


@rule(_gated(Match("sigmoid", "x")))
def silu(g: Rewriter, node: Node, x: Value, **numbers: float) -> Value | None:
    return _activation(g, "silu", x, 1, numbers)


@rule(_gated(Either(Match("clip", Match("add", "x", 3), name="gate"), Match("hard_sigmoid", "x", name="gate"))))
def hard_swish(g: Rewriter, node: Node, x: Value, gate: Any, **numbers: float) -> Value | None:
    """x * clip(x + 3, 0, 6) / 6"""
    factor, parameters = (6, (0, 6)) if gate.op.function == "clip" else (1, (1 / 6, 0.5))
    fits = np.allclose(gate.op.parameters, parameters, rtol=1e-5, atol=0)
    return _activation(g, "hard_swish", x, factor, numbers) if fits else None


@rule(_gated(Match("add", Match("erf", _times("x", math.sqrt(0.5))), 1)))
def gelu(g: Rewriter, node: Node, x: Value, **numbers: float) -> Value | None:
    """x * (1 + erf(x / sqrt(2))) / 2"""
    return _activation(g, "gelu", x, 2, numbers)


_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_SQUARE_TERM = Either(_times(Match("square", "x"), _CUBIC), Match("mul", _times("x", _CUBIC), "x"))
_CUBE_TERM = Either(_times(Match("mul", Match("square", "x"), "x"), _CUBIC), Match("mul", _SQUARE_TERM, "x"))
_TANH_ARGUMENT = Either(
    _times(Match("add", "x", _CUBE_TERM), _SLOPE), Match("mul", _times("x", _SLOPE), Match("add", _SQUARE_TERM, 1))
)


@rule(_gated(Match("add", Match("tanh", _TANH_ARGUMENT), 1)))
def gelu_tanh(g: Rewriter, node: Node, x: Value, **numbers: float) -> Value | None:
    """x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2"""
    return _activation(g, "gelu_tanh", x, 2, numbers)


RULES = (
    small_power,
    square,
    inverse_root,
    limit_as_clip,
    merge_clips,
    drop_idle_clip,
    leaky_relu,
    silu,
    hard_swish,
    gelu,
    gelu_tanh,
)
