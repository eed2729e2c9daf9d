"""Reductions, softmax and running totals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.elementwise import restored, widened
from strop.formats.onnx.converters.movement import flatten
from strop.formats.onnx.registry import converts
from strop.graph import Value
from strop.ops import rearrange
from strop.ops.builder import positive_axis
from strop.ops.indexing import Cumulative

Reducer = Callable[[OnnxBuilder, Value, Sequence[int]], Value]


def _plain(function: str) -> Reducer:
    return lambda g, x, axes: g.reduce(function, x, axes, keepdims=True) if axes else x


_sum = _plain("sum")


def _log_sum_exp(g: OnnxBuilder, x: Value, axes: Sequence[int]) -> Value:
    largest = _plain("max")(g, x, axes)
    shift = g.where(g.elementwise("less", g.elementwise("abs", largest), np.inf), largest, 0)
    return g.add(g.elementwise("log", _sum(g, g.elementwise("exp", g.sub(x, shift)), axes)), shift)


def lp_norm(g: OnnxBuilder, x: Value, p: int, add_up: Callable[[Value], Value]) -> Value:
    if p == 1:
        return add_up(g.elementwise("abs", x))
    if p == 2:
        return g.elementwise("sqrt", add_up(g.elementwise("square", x)))
    return g.elementwise("pow", add_up(g.elementwise("pow", g.elementwise("abs", x), p)), 1 / p)


_REDUCERS: dict[str, Reducer] = {
    **{name: _plain(name.lower()) for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    "L1": lambda g, x, axes: _sum(g, g.elementwise("abs", x), axes),
    "SumSquare": lambda g, x, axes: _sum(g, g.elementwise("square", x), axes),
    "L2": lambda g, x, axes: lp_norm(g, x, 2, lambda powers: _sum(g, powers, axes)),
    "LogSum": lambda g, x, axes: g.elementwise("log", _sum(g, x, axes)),
    "LogSumExp": _log_sum_exp,
}


def reduce(
    name: str, g: OnnxBuilder, x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    along = g.integers(axes, "the axes") or ([] if noop_with_empty_axes else range(x.rank))
    needs_reals = name in ("L2", "LogSum", "LogSumExp") and not x.encoding.is_real
    working = g.cast(x, np.float64) if needs_reals else widened(g, x)
    reduced = g.folded(restored(g, _REDUCERS[name](g, working, along), x))
    return reduced if keepdims else g.squeeze(reduced, along)


def _arg_reduce(
    function: str, g: OnnxBuilder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    return g.arg_reduce(function, x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


def _hardmax(g: OnnxBuilder, x: Value, axis: int) -> Value:
    axis = positive_axis(axis, x.rank)
    return rearrange.one_hot(g, g.arg_reduce("max", x, axis), x.shape[axis], g.constant(1, x.dtype), 0, axis)


def rowwise(
    function: Callable[[OnnxBuilder, Value, int], Value], g: OnnxBuilder, x: Value, *, axis: int | None = None
) -> Value:
    """Before opset 13, softmax and its kin work on all axes from `axis` on, as one."""
    if g.opset >= 13:
        return function(g, x, -1 if axis is None else axis)
    axis = positive_axis(1 if axis is None else axis, x.rank)
    if all(size == 1 for size in x.shape[axis + 1 :]):
        return function(g, x, axis)
    return g.reshape(function(g, flatten(g, x, axis=axis), 1), x.shape)


def _cumulative(function: Any, g: OnnxBuilder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    (along,) = g.integers(axis, "the axis")
    return g.apply(Cumulative(function, positive_axis(along, x.rank), bool(exclusive), bool(reverse)), x)


for _name in _REDUCERS:
    converts(f"Reduce{_name}")(partial(reduce, _name))
converts("ArgMax")(partial(_arg_reduce, "max"))
converts("ArgMin")(partial(_arg_reduce, "min"))
converts("Softmax")(partial(rowwise, OnnxBuilder.softmax))
converts("LogSoftmax")(partial(rowwise, partial(OnnxBuilder.softmax, log=True)))
converts("Hardmax")(partial(rowwise, _hardmax))
converts("CumSum")(partial(_cumulative, "sum"))
converts("CumProd")(partial(_cumulative, "prod"))
