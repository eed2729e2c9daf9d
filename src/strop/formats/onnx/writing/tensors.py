"""Spelling the operators that work element by element, move data, index or reduce."""

from typing import Any

import numpy as np

from strop.formats.onnx.writing.emitter import UNARY_KINDS, Term
from strop.formats.onnx.writing.scope import Order, Scope, is_paired, plain, spells
from strop.graph import Encoding, Node, UnsupportedError, Value
from strop.graph.dims import LARGEST_SYMBOL, bounds, maximum, minimum
from strop.ops import Builder, indexing, movement, reduction, sizes
from strop.ops.composite import Composite
from strop.ops.elementwise import Cast, Elementwise, Reinterpret
from strop.ops.functions import FUNCTIONS
from strop.ops.quantize import Dequantize, Quantize
from strop.ops.random import Random
from strop.ops.signal import Fft
from strop.ops.unusual import Determinant

# Functions with an operator of their own, and the attributes that take their parameters.
_NAMED = {
    **{function: (kind, ()) for function, kind in UNARY_KINDS.items() if function != "not"},
    "leaky_relu": ("LeakyRelu", ("alpha",)),
    "elu": ("Elu", ("alpha",)),
    "hard_sigmoid": ("HardSigmoid", ("alpha", "beta")),
    "gelu": ("Gelu", ()),
}


def _computable(w: Scope, x: Term) -> Term:
    """Runtimes implement little arithmetic on narrow integers."""
    return w.cast(x, np.int32) if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else x


def _clip(w: Scope, x: Term, low: float, high: float) -> Term:
    if (low, high) == (0, np.inf) and w.is_float(x):
        return w.math("Relu", x)
    least, most = (reduction.extreme(x.dtype, lowest=lowest) for lowest in (True, False))
    return w.math("Clip", x, max(low, least), min(high, most))


def _shift(w: Scope, direction: str, x: Term, count: Term) -> Term:
    """BitShift takes only unsigned integers, so a negative number moves right as its complement."""
    if x.dtype.kind == "i" and direction == "RIGHT":
        signs = -w.cast(x < 0, x.dtype)
        return w.cast(_shift(w, direction, w.cast(x ^ signs, np.uint64), count), x.dtype) ^ signs
    return w.cast(w.math("BitShift", w.cast(x, np.uint64), w.cast(count, np.uint64), direction=direction), x.dtype)


def _function(w: Scope, op: Elementwise, operands: list[Term]) -> Term:
    operands = [_computable(w, x) for x in operands]
    if op.function.startswith("shift"):
        return _shift(w, op.function.removeprefix("shift_").upper(), *operands)
    if op.function == "where" and operands[1].dtype == np.bool_:
        return (operands[0] & operands[1]) | (~operands[0] & operands[2])
    if op.function in _NAMED:
        kind, names = _NAMED[op.function]
        return w.math(kind, *operands, **dict(zip(names, map(float, op.parameters), strict=True)))
    if op.function == "gelu_tanh":
        return w.math("Gelu", *operands, approximate="tanh")
    if op.function == "clip":
        return _clip(w, operands[0], *op.parameters)
    return FUNCTIONS[op.function].formula(w, *operands, *op.parameters)


def _changes_nothing(op: Elementwise, x: Value, y: Value) -> bool:
    """Whether this is a fused activation that the range of the quantized type already applies."""
    if (
        x.constant is not None
        or op.function != "clip"
        or x.encoding != y.encoding
        or not x.quantization
        or x.type.is_per_axis
    ):
        return False
    return tuple(x.encoding.encode(np.array(op.parameters)).tolist()) == x.encoding.code_range


@spells(Elementwise)
def elementwise(w: Scope, node: Node, op: Elementwise, *inputs: Value) -> None:
    order, y = w.order_of(*inputs), node.output
    if _changes_nothing(op, inputs[0], y):
        w.relabel(y, inputs[0], plain(y.rank))
    else:
        w.put(y, w.cast(_function(w, op, [w.get(x, order) for x in inputs]), y.encoding.decoded), order)


@spells(Cast)
def cast(w: Scope, node: Node, op: Cast, x: Value) -> None:
    order = w.order_of(x)
    w.put(node.output, w.cast(w.get(x, order), op.dtype), order, real=node.output.quantization is not None)


@spells(Reinterpret)
def reinterpret(w: Scope, node: Node, op: Reinterpret, x: Value) -> None:
    w.put(node.output, w.get(x, w.order_of(x), real=False), w.order_of(x), real=False)


@spells(Quantize, Dequantize)
def requantize(w: Scope, node: Node, op: Quantize | Dequantize, *inputs: Value) -> Term:
    terms, dtype = [w.get(x) for x in inputs], node.output.encoding.decoded
    if inputs[1].rank or inputs[2].rank or inputs[2].dtype.itemsize > 2:
        return op.apply(w, terms, [], Encoding(dtype))
    return w.op(f"{op.name}Linear", *terms, dtype=dtype)


@spells(Composite)
def composite(w: Scope, node: Node, op: Composite, *inputs: Value) -> list[Term]:
    g = Builder()
    computed = [x for x in inputs if x.constant is None]
    formal = {x: g.input(str(at), x.type) for at, x in enumerate(computed)}
    with g.layer(*node.layers):
        graph = g.build(op.expand_node(g, node, [formal.get(x, x) for x in inputs]))
    return w.run(graph, [w.get(x, real=False) for x in computed])


def _movable(w: Scope, x: Value, order: Order | None = None) -> Term:
    return w.get(x, order, real=is_paired(x) or x.encoding.is_half)


def _put_moved(w: Scope, node: Node, term: Term, order: Order | None = None) -> None:
    w.put(node.output, term, order, real=term.dtype != node.output.dtype)


@spells(movement.Transpose)
def transpose(w: Scope, node: Node, op: movement.Transpose, x: Value) -> Term | None:
    if x.constant is not None:
        return w.op("Transpose", _movable(w, x), perm=op.permutation)
    w.relabel(node.output, x, op.permutation)
    return None


@spells(movement.Reshape)
def reshape(w: Scope, node: Node, op: movement.Reshape, x: Value) -> Term:
    made = w.order_of(x)
    long_axes = [axis for axis in made if x.shape[axis] != 1]
    return w.reshape(_movable(w, x, made if long_axes == sorted(long_axes) else None), op.shape)


@spells(movement.Slice)
def slice_(w: Scope, node: Node, op: movement.Slice, x: Value) -> None:
    order, cuts = w.order_of(x), []
    for at, axis in enumerate(order):
        start, step, count = op.starts[axis], op.steps[axis], op.shape[axis]
        if (start, step, count) != (0, 1, x.shape[axis]):
            end = start + count * step
            # A negative end counts from the back, so "before the first element" lies a whole axis further on.
            end = end - (minimum(maximum(-end, 0), 1) * (x.shape[axis] + 1) if step < 0 else 0)
            cuts.append((start, end, at, step))
    term = _movable(w, x, order)
    _put_moved(w, node, w.op("Slice", term, *map(w.sizes, zip(*cuts, strict=True))) if cuts else term, order)


@spells(movement.Pad)
def pad(w: Scope, node: Node, op: movement.Pad, x: Value, fill: Value | None = None) -> None:
    order = w.order_of(x)
    term = _movable(w, x, order)
    if op.mode != "symmetric":
        value: Any = 0
        if fill and fill.constant is not None:
            value = fill.constant if term.dtype == x.dtype else fill.encoding.decode(fill.constant)
        elif fill:
            value = _movable(w, fill)
        _put_moved(w, node, w.pad(term, [op.pads[axis] for axis in order], value, op.mode), order)
        return
    for at, axis in enumerate(order):
        if op.pads[axis] != (0, 0):
            period = w.scalar(2 * x.shape[axis])
            places = w.math("Mod", w.iota(node.output.shape[axis], np.int64) - w.scalar(op.pads[axis][0]), period)
            term = w.op("Gather", term, w.minimum(places, period - 1 - places), axis=at)
    _put_moved(w, node, term, order)


@spells(movement.Concat)
def concat(w: Scope, node: Node, op: movement.Concat, *parts: Value) -> None:
    order = w.order_of(*parts)
    _put_moved(w, node, w.op("Concat", *(_movable(w, x, order) for x in parts), axis=order.index(op.axis)), order)


@spells(movement.Broadcast)
def broadcast(w: Scope, node: Node, op: movement.Broadcast, x: Value) -> Term:
    return w.op("Expand", _movable(w, x), w.sizes(op.shape))


def _indices(w: Scope, indices: Value) -> Term:
    return w.cast(w.get(indices, real=False), np.int64)


@spells(movement.Gather, indexing.GatherElements, indexing.GatherND)
def gather(w: Scope, node: Node, op: Any, x: Value, indices: Value) -> Term:
    # On codes, so that a large quantized table is not dequantized whole.
    return w.op(op.name, w.get(x, real=False), _indices(w, indices), **vars(op))


@spells(indexing.Scatter)
def scatter(w: Scope, node: Node, op: indexing.Scatter, x: Value, indices: Value, updates: Value) -> Term:
    combine, axis = None if op.combine == "replace" else op.combine, getattr(op, "axis", None)
    return w.op(op.name, w.get(x), _indices(w, indices), w.get(updates), reduction=combine, axis=axis)


@spells(indexing.TopK)
def top_k(w: Scope, node: Node, op: indexing.TopK, x: Value) -> list[Term]:
    term = _computable(w, w.get(x))
    best, places = w.node("TopK", [term, w.size(op.count)], [term.dtype, np.int64], axis=op.axis, largest=op.largest)
    return [w.cast(best, x.encoding.decoded), places]


@spells(indexing.Cumulative)
def cumulative(w: Scope, node: Node, op: indexing.Cumulative, x: Value) -> Term:
    if op.function != "sum":
        raise UnsupportedError("the opset that is written has no running product")
    totals = w.op("CumSum", _computable(w, w.get(x)), op.axis, exclusive=op.exclusive, reverse=op.reverse)
    return w.cast(totals, x.encoding.decoded)


@spells(indexing.NonZero)
def nonzero(w: Scope, node: Node, op: indexing.NonZero, x: Value) -> Term:
    return w.op("Transpose", w.op("NonZero", w.cast(w.get(x), np.bool_), dtype=np.int64))


@spells(indexing.Unique)
def unique(w: Scope, node: Node, op: indexing.Unique, x: Value) -> list[Term]:
    term = w.get(x) if x.encoding.is_real else w.cast(w.get(x), np.int64)
    return w.node("Unique", [term], [term.dtype, *[np.int64] * 3], axis=0, sorted=op.sorted)[1:]


@spells(sizes.Sizes)
def sizes_(w: Scope, node: Node, op: sizes.Sizes) -> Term:
    vector = w.sizes(op.elements)
    return w.cast(vector if len(op.shape) == 1 else w.reshape(vector, op.shape), op.dtype)


@spells(sizes.BindSizes)
def bind_sizes(w: Scope, node: Node, op: sizes.BindSizes, x: Value) -> None:
    vector = w.reshape(_indices(w, x), [len(op.symbols)])
    for at, symbol in enumerate(op.symbols):
        element = w.op("Gather", vector, [at])
        w.define(symbol, element if bounds(symbol)[0] >= 0 else _clip(w, element, -LARGEST_SYMBOL, LARGEST_SYMBOL))


@spells(sizes.Iota)
def iota(w: Scope, node: Node, op: sizes.Iota) -> Term:
    return w.iota(op.length, op.dtype)


@spells(Random)
def random(w: Scope, node: Node, op: Random) -> Term:
    seed = None if op.seed is None else float(np.uint32(op.seed % 2**32).view(np.float32))
    return w.op(f"{op.name}Like", w.op("ConstantOfShape", w.sizes(op.shape), dtype=np.float32), seed=seed)


def _reduced(w: Scope, kind: str, x: Term, axes: list[int]) -> Term:
    return w.op(kind, x, axes) if axes else x


@spells(reduction.Reduce)
def reduce(w: Scope, node: Node, op: reduction.Reduce, x: Value) -> None:
    order = w.order_of(x)
    term, axes = w.get(x, order), sorted(map(order.index, op.axes))
    if op.function == "mean" and x.encoding.decoded == np.float32 and axes == list(range(2, x.rank)) != []:
        result = w.op("GlobalAveragePool", term)
    else:
        result = _reduced(w, op.name, w.cast(term, np.int32) if x.dtype == np.bool_ else _computable(w, term), axes)
    w.put(node.output, w.cast(result, term.dtype), order)


@spells(reduction.ArgReduce)
def arg_reduce(w: Scope, node: Node, op: reduction.ArgReduce, x: Value) -> Term:
    term = w.cast(w.get(x), np.int32) if x.dtype == np.bool_ else _computable(w, w.get(x))
    return w.op(op.name, term, dtype=np.int64, axis=op.axis, select_last_index=op.last)


@spells(reduction.Softmax)
def softmax(w: Scope, node: Node, op: reduction.Softmax, x: Value) -> None:
    order = w.order_of(x)
    scaled = w.get(x, order) if op.beta == 1 else w.get(x, order) * op.beta
    w.put(node.output, w.op("LogSoftmax" if op.log else "Softmax", scaled, axis=order.index(op.axis)), order)


@spells(reduction.Normalize)
def normalize(w: Scope, node: Node, op: reduction.Normalize, x: Value) -> Term:
    term, axes = w.get(x), list(op.axes)
    if op.centre and op.axes and op.axes == plain(x.rank)[op.axes[0] :]:
        ones = w.op("Expand", w.constant(1, term.dtype), w.sizes(x.shape[axes[0] :]))
        return w.op("LayerNormalization", term, ones, axis=axes[0], epsilon=float(op.epsilon))
    centred = term - _reduced(w, "ReduceMean", term, axes) if op.centre else term
    return centred / w.sqrt(_reduced(w, "ReduceMean", centred * centred, axes) + op.epsilon)


@spells(Fft)
def fft(w: Scope, node: Node, op: Fft, x: Value) -> Term:
    term = w.op("Unsqueeze", w.get(x), [0])  # DFT needs a batch axis.
    length = w.scalar(op.length) if op.inverse and op.onesided else None
    return w.op("Squeeze", w.op("DFT", term, length, -2, inverse=op.inverse, onesided=op.onesided), [0])


@spells(Determinant)
def determinant(w: Scope, node: Node, op: Determinant, x: Value) -> Term:
    return w.op("Det", w.get(x))
