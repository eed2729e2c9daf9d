"""TensorFlow's elementwise operators, reductions and quantization."""

import functools

import numpy as np

from strop.formats.base import contents
from strop.formats.tensorflow.call import Attributes, Converter, integer, integers
from strop.graph import ModelError, Value
from strop.ops import Builder, normalization
from strop.ops.builder import positive_axis
from strop.ops.indexing import Cumulative, TopK

_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "Ceil", "Cos", "Cosh", "Div", "Equal"),
    *("Erf", "Exp", "Floor", "Greater", "Less", "Log", "Log1p", "Maximum", "Minimum", "Mul", "Neg", "Pow"),
    *("Reciprocal", "Rint", "Rsqrt", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Sqrt", "Square", "Sub", "Tan"),
    "Tanh",
)
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAME},
    "AddV2": "add",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "FloorDiv": "floor_div",
    "FloorMod": "floor_mod",
    "GreaterEqual": "greater_equal",
    "Inv": "reciprocal",
    "IsNan": "is_nan",
    "LessEqual": "less_equal",
    "LogicalAnd": "and",
    "LogicalNot": "not",
    "LogicalOr": "or",
    "Mod": "remainder",
    "NotEqual": "not_equal",
    "RealDiv": "div",
    "SelectV2": "where",
    "SquaredDifference": "squared_difference",
    "TruncateMod": "remainder",
}
_REDUCTIONS = {"All": "min", "Any": "max", "Max": "max", "Mean": "mean", "Min": "min", "Prod": "prod", "Sum": "sum"}
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _function(g: Builder, node: Attributes, *operands: Value) -> Value:
    return g.elementwise(_FUNCTIONS[node.op], *operands)


def _select(g: Builder, node: Attributes, condition: Value, x: Value, y: Value) -> Value:
    """A vector of conditions picks whole rows."""
    return g.where(normalization.along(g, condition, x, 0) if condition.rank == 1 else condition, x, y)


def _cast(g: Builder, node: Attributes, x: Value) -> Value:
    target = node.get("DstT")
    if x.dtype.kind not in "biu" and target.kind not in "biu":  # Only between floats does this flag matter.
        node.choice("Truncate", (False,))
    return g.cast(x, target)


def _reduce(g: Builder, node: Attributes, x: Value, axes: Value) -> Value:
    chosen = integers(axes, "the axes")
    return g.reduce(_REDUCTIONS[node.op], x, chosen, keepdims=node.get("keep_dims", False)) if chosen else x


def _arg_reduce(g: Builder, node: Attributes, x: Value, axis: Value) -> Value:
    found = g.arg_reduce(node.op.removeprefix("Arg").lower(), x, integer(axis, "the axis"))
    return g.cast(found, node.get("output_type", np.int64))


def _top_k(g: Builder, node: Attributes, x: Value, count: Value | None = None) -> list[Value]:
    values, indices = g.apply_all(TopK(x.rank - 1, g.dims(count)[0] if count else node.get("k")), [x])
    return [values, g.cast(indices, node.get("index_type", np.int32))]


def _cumulative(g: Builder, node: Attributes, x: Value, axis: Value) -> Value:
    along = positive_axis(integer(axis, "the axis"), x.rank)
    flags = {name: node.get(name, False) for name in ("exclusive", "reverse")}
    return g.apply(Cumulative("sum" if node.op == "Cumsum" else "prod", along, **flags), x)


def _fake_quantize(
    g: Builder, node: Attributes, x: Value, low: Value | None = None, high: Value | None = None
) -> Value:
    """Rounds to the grid that a quantized tensor would have, after moving the range so that zero lies on it."""
    least, most = low or g.constant(node.get("min", -6.0)), high or g.constant(node.get("max", 6.0))
    first, last = int(node.get("narrow_range", False)), 2 ** node.choice("num_bits", (8, *range(2, 17))) - 1
    step = g.div(g.sub(most, least), last - first)
    zero = g.elementwise("round_away", g.clip(g.sub(first, g.div(least, step)), first, last))
    least, most = g.mul(g.sub(first, zero), step), g.mul(g.sub(last, zero), step)
    shifted = g.sub(g.elementwise("minimum", g.elementwise("maximum", x, least), most), least)
    codes = g.elementwise("floor", g.add(g.mul(shifted, g.div(1, step)), 0.5))
    return g.where(g.elementwise("equal", step, 0), 0, g.add(g.mul(codes, step), least))


def _dequantize(g: Builder, node: Attributes, codes: Value, low: Value, high: Value) -> Value:
    node.choice("axis", (-1,))
    if codes.dtype.kind not in "iu" or low.type.size != 1 or high.type.size != 1:
        raise ModelError(f"it needs integer codes and one range, got {codes.type}, {low.type} and {high.type}")
    least, most = (contents(end, "the range").item() for end in (low, high))
    first, last = codes.encoding.code_range
    step, mode = (most - least) / (last - first), node.choice("mode", ("MIN_COMBINED", "MIN_FIRST", "SCALED"))
    if mode == "SCALED":
        step = max(least / (first + node.get("narrow_range", False)), most / last) if first else most / last
        offset = 0.0
    else:
        on_grid = mode == "MIN_FIRST" and step != 0
        offset = (np.trunc(least / step + np.copysign(0.5, least)) * step if on_grid else least) - first * step
    return g.cast(normalization.affine(g, g.cast(codes, np.float32), step, offset), node.get("dtype", np.float32))


ARITHMETIC: dict[str, Converter] = {
    **dict.fromkeys(_FUNCTIONS, _function),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_reduce),
    **dict.fromkeys(("Cumprod", "Cumsum"), _cumulative),
    **dict.fromkeys(("TopK", "TopKV2"), _top_k),
    **{f"FakeQuantWithMinMax{kind}": _fake_quantize for kind in ("Args", "Vars", "VarsPerChannel")},
    "AddN": lambda g, node, *terms: functools.reduce(g.add, terms),
    "Cast": _cast,
    "ClipByValue": lambda g, node, x, low, high: g.elementwise("maximum", g.elementwise("minimum", x, high), low),
    "Dequantize": _dequantize,
    "DivNoNan": lambda g, node, x, y: g.where(g.elementwise("equal", y, 0), 0, g.div(x, y)),
    "Elu": lambda g, node, x: g.elementwise("elu", x, parameters=[1.0]),
    "Erfc": lambda g, node, x: g.sub(1, g.elementwise("erf", x)),
    "IsFinite": lambda g, node, x: g.elementwise("less", g.elementwise("abs", x), np.inf),
    "IsInf": lambda g, node, x: g.elementwise("equal", g.elementwise("abs", x), np.inf),
    "LeakyRelu": lambda g, node, x: g.elementwise("leaky_relu", x, parameters=[node.get("alpha", 0.2)]),
    "Relu": lambda g, node, x: g.relu(x),
    "Relu6": lambda g, node, x: g.clip(x, 0, 6),
    "Round": lambda g, node, x: g.elementwise("rint", x) if x.encoding.is_real else x,
    "Select": _select,
    "Selu": lambda g, node, x: g.mul(g.elementwise("elu", x, parameters=[_SELU_ALPHA]), _SELU_SCALE),
    "Softsign": lambda g, node, x: g.div(x, g.add(g.elementwise("abs", x), 1)),
}
