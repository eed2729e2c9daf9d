"""Normalizations and softmax, recognised in their reductions and elementwise steps."""

import math
from dataclasses import replace
from typing import Any

from strop.graph import Node, Value
from strop.graph.dims import product
from strop.ops.reduction import Normalize, Reduce, Softmax
from strop.passes.driver import Rewriter
from strop.passes.patterns import Constant, Either, Match, rule

_EPSILON = Constant("epsilon", single=True)
_MEAN = Match(Reduce, "x", name="mean", shared=True)
_CENTRED = Match("sub", "x", _MEAN, shared=True)
_MEAN_SQUARE = Match("add", Match(Reduce, Match("square", "x"), name="variance"), _EPSILON)
_DIFFERENCE_OF_MOMENTS = Match("sub", Match(Reduce, Match("square", "x"), name="variance"), Match("square", _MEAN))
_VARIANCE = Either(
    Match(Reduce, Either(Match("squared_difference", "x", _MEAN), Match("square", _CENTRED)), name="variance"),
    _DIFFERENCE_OF_MOMENTS,
    Match("clip", _DIFFERENCE_OF_MOMENTS, name="floor"),
)
_INVERSE_DEVIATION = Match("rsqrt", Match("add", _VARIANCE, _EPSILON), name="inverse", shared=True)
_FACTOR = Either(_INVERSE_DEVIATION, Match("mul", _INVERSE_DEVIATION, "gain", shared=True))


_TOTAL = Match(Reduce, "x", name="total")


@rule(Match("mul", _TOTAL, Constant("number", single=True)), Match("div", _TOTAL, Constant("number", single=True)))
def sum_as_mean(g: Rewriter, node: Any, x: Value, total: Any, number: float) -> Value | None:
    """sum(x) / count"""
    count = int(product(x.shape[axis] for axis in total.op.axes))
    is_mean = number == count if node.op.function == "div" else math.isclose(number * count, 1, rel_tol=1e-7)
    return g.reduce("mean", x, total.op.axes, keepdims=True) if total.op.function == "sum" and is_mean else None


@rule(Match("div", "x", Match("sqrt", _MEAN_SQUARE)), Match("mul", "x", Match("rsqrt", _MEAN_SQUARE)))
def rms_norm(g: Rewriter, node: Node, x: Value, variance: Any, epsilon: float) -> Value | None:
    """x / sqrt(mean(x * x) + epsilon)"""
    if variance.op.function != "mean":
        return None
    return g.normalize(x, variance.op.axes, epsilon=epsilon, centre=False)


@rule(Match(Normalize, _CENTRED))
def layer_norm(g: Rewriter, node: Any, x: Value, mean: Node) -> Value | None:
    """Layer normalization is RMS normalization of x - mean(x)."""
    if mean.op != Reduce("mean", node.op.axes):
        return None
    return g.apply(replace(node.op, centre=True), x, out=node.output.encoding)


@rule(
    Match("mul", _CENTRED, _FACTOR),
    Match("add", Match("mul", "x", "factor"), Match("sub", "shift", Match("mul", _MEAN, _FACTOR, name="offset"))),
)
def layer_norm_by_moments(
    g: Rewriter, node: Node, x: Value, mean: Any, variance: Node, epsilon: float, **parts: Any
) -> Value | None:
    """(x - mean) * f, or x * f + (shift - mean * f), where f = gain * rsqrt(variance + epsilon)."""
    if mean.op.function != "mean" or variance.op != mean.op:
        return None
    if "floor" in parts and parts["floor"].op.parameters != (0, math.inf):
        return None
    if "offset" in parts and set(parts["offset"].inputs) != {mean.output, parts["factor"]}:
        return None
    result = g.normalize(x, mean.op.axes, epsilon=epsilon)
    result = g.mul(result, parts["gain"]) if "gain" in parts else result
    return g.add(result, parts["shift"]) if "shift" in parts else result


_EXPONENTIAL = Match("exp", "x", name="exponential", shared=True)


@rule(Match("div", _EXPONENTIAL, Match(Reduce, _EXPONENTIAL, name="total")))
def softmax(g: Rewriter, node: Node, x: Value, exponential: Node, total: Any) -> Value | None:
    """exp(x) / sum(exp(x))"""
    return g.softmax(x, total.op.axes[0]) if total.op.function == "sum" and len(total.op.axes) == 1 else None


@rule(Match("sub", "x", Match("log", Match(Reduce, _EXPONENTIAL, name="total"))))
def log_softmax(g: Rewriter, node: Node, x: Value, exponential: Node, total: Any) -> Value | None:
    """x - log(sum(exp(x)))"""
    is_one_sum = total.op.function == "sum" and len(total.op.axes) == 1
    return g.softmax(x, total.op.axes[0], log=True) if is_one_sum else None


@rule(Match(Softmax, Match("sub", "x", Match(Reduce, "x", name="peak", shared=True))))
def drop_softmax_shift(g: Rewriter, node: Any, x: Value, peak: Node) -> Value | None:
    """A softmax subtracts the maximum itself."""
    return g.repeat(node, x) if peak.op == Reduce("max", (node.op.axis,)) else None


RULES = (sum_as_mean, rms_norm, layer_norm, layer_norm_by_moments, softmax, log_softmax, drop_softmax_shift)
