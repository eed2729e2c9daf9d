"""Arithmetic, logic, activations and casts."""

import functools
from typing import Any

import numpy as np

from strop.formats.base import contents
from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.registry import check_plain, converts, one_of
from strop.formats.onnx.tensors import Widened, dtype_of
from strop.graph import ModelError, UnsupportedError, Value
from strop.ops.bitcast import bitcast
from strop.ops.elementwise import Elementwise

UNARY = {
    **{name: name.lower() for name in ("Abs", "Neg", "Sign", "Reciprocal", "Floor", "Ceil", "Sqrt", "Not")},
    **{name: name.lower() for name in ("Exp", "Log", "Log1p", "Erf", "Sigmoid", "Softplus")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Round": "rint",
    "IsNaN": "is_nan",
    "HardSwish": "hard_swish",
    "BitwiseNot": "not",
    "com.microsoft.Gelu": "gelu",
}
BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "Greater", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "PRelu": "prelu",
}


def _unary(function: str, g: OnnxBuilder, x: Value) -> Value:
    if function == "erf" and not x.encoding.is_real:
        return g.cast(g.elementwise(function, g.cast(x, np.float32)), x.dtype)
    return g.elementwise(function, x)


def _binary(function: str, g: OnnxBuilder, x: Value, y: Value) -> Value:
    return g.elementwise(function, x, y)


def _variadic(function: str, g: OnnxBuilder, first: Value, *others: Value) -> Value:
    return functools.reduce(functools.partial(g.elementwise, function), others, first)


for _table, _convert in (
    (UNARY, _unary),
    (BINARY, _binary),
    ({"Sum": "add", "Max": "maximum", "Min": "minimum"}, _variadic),
):
    for _kind, _function in _table.items():
        converts(_kind)(functools.partial(_convert, _function))


def widened(g: OnnxBuilder, x: Value) -> Value:
    """`x` in the precision that it computes in, so that the steps of a composition are not rounded to half."""
    return g.convert(x, x.encoding.decoded)


def restored(g: OnnxBuilder, y: Value, like: Value) -> Value:
    """A result in the type of `like`. Unlike a cast, this leaves passes free to skip a rounding to half."""
    return g.convert(g.cast(y, like.encoding.decoded), like.encoding)


@converts("Mean")
def mean(g: OnnxBuilder, first: Value, *others: Value) -> Value:
    return g.div(_variadic("add", g, widened(g, first), *others), 1 + len(others), out=first.encoding)


@converts("Mod")
def mod(g: OnnxBuilder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    if one_of("fmod", fmod, 0, 1):
        return g.elementwise("remainder", x, y)
    rest = g.elementwise("floor_mod", x, y)
    if not x.encoding.is_real:
        return rest
    signed_zero = g.where(g.elementwise("less", y, 0), g.constant(-0.0, x.dtype), g.constant(0.0, x.dtype))
    return g.where(g.elementwise("equal", rest, 0), signed_zero, rest)


@converts("Pow")
def power(g: OnnxBuilder, x: Value, y: Value) -> Value:
    if x.encoding.is_real or not y.encoding.is_real:
        return g.elementwise("pow", x, g.cast(y, x.encoding.decoded))
    return g.cast(g.elementwise("pow", g.cast(x, np.float64), g.cast(y, np.float64)), x.dtype)


@converts("Expm1")
def expm1(g: OnnxBuilder, x: Value) -> Value:
    wide = widened(g, x)
    # Near zero exp(x) - 1 cancels, while 2t / (1 - t) with t = tanh(x / 2) does not.
    half = g.elementwise("tanh", g.mul(wide, 0.5))
    size = g.elementwise("abs", wide)
    small = g.where(g.elementwise("less", size, 1e-17), wide, g.div(g.mul(half, 2), g.sub(1, half)))
    return g.where(g.elementwise("less", size, 1), small, g.sub(g.elementwise("exp", wide), 1), out=x.encoding)


@converts("BitShift")
def bit_shift(g: OnnxBuilder, x: Value, y: Value, *, direction: str) -> Value:
    return g.elementwise(f"shift_{one_of('direction', direction, 'LEFT', 'RIGHT').lower()}", x, y)


def _operands(value: Value, function: str) -> list[Value]:
    return value.producer.inputs if value.producer and value.producer.op == Elementwise(function) else []


@converts("Where")
def where(g: OnnxBuilder, condition: Value, x: Value, y: Value) -> Value:
    # PyTorch writes atan2(b, a) as where(a < 0, ..., atan(b / a)), which loses atan2(0, 0) == 0. Exact zeros
    # are common in the spectrum of silence, and one NaN phase spoils all of a vocoder's output.
    match _operands(condition, "less"), [_operands(ratio, "div") for ratio in _operands(y, "atan")]:
        case [tested, zero], [[b, a]] if tested is a and zero.constant is not None and not zero.constant.any():
            y = g.where(g.elementwise("and", g.elementwise("equal", a, 0), g.elementwise("equal", b, 0)), 0, y)
    return g.where(condition, x, y)


@converts("IsInf")
def is_inf(g: OnnxBuilder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    wanted = [limit for limit, detect in ((-np.inf, detect_negative), (np.inf, detect_positive)) if detect]
    return _variadic("or", g, *(g.elementwise("equal", x, limit) for limit in wanted or [np.nan]))


@converts("Clip")
def clip(g: OnnxBuilder, x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    limits = [limit and g.cast(g.reshape(limit, ()), x.encoding.decoded) for limit in (min, max)]
    numbers: list[Any] = [
        default if limit is None else None if limit.constant is None else limit.constant.item()
        for limit, default in zip(limits, (-np.inf, np.inf), strict=True)
    ]
    if None not in numbers and not np.isnan(numbers).any():
        return g.clip(x, *numbers)
    for function, limit in zip(("maximum", "minimum"), limits, strict=True):
        x = g.elementwise(function, x, limit) if limit else x
    return x


@converts("Relu")
def relu(g: OnnxBuilder, x: Value) -> Value:
    return g.relu(x)


@converts("LeakyRelu")
def leaky_relu(g: OnnxBuilder, x: Value, *, alpha: float = 0.01) -> Value:
    return g.elementwise("leaky_relu", x, parameters=[alpha])


@converts("Elu")
def elu(g: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.elementwise("elu", x, parameters=[alpha])


@converts("Selu")
def selu(g: OnnxBuilder, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return g.mul(elu(g, widened(g, x), alpha=alpha), gamma, out=x.encoding)


@converts("Celu")
def celu(g: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    curve = g.mul(g.sub(g.elementwise("exp", g.div(widened(g, x), alpha)), 1), alpha)
    return g.where(g.elementwise("less", x, 0), curve, x, out=x.encoding)


@converts("HardSigmoid")
def hard_sigmoid(g: OnnxBuilder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.elementwise("hard_sigmoid", x, parameters=[alpha, beta])


@converts("ThresholdedRelu")
def thresholded_relu(g: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    return g.where(g.elementwise("greater", x, alpha), x, 0)


@converts("Gelu")
def gelu(g: OnnxBuilder, x: Value, *, approximate: str = "none") -> Value:
    return g.elementwise("gelu" if one_of("approximate", approximate, "none", "tanh") == "none" else "gelu_tanh", x)


@converts("com.microsoft.BiasGelu")
def bias_gelu(g: OnnxBuilder, x: Value, bias: Value) -> Value:
    return gelu(g, g.add(x, bias))


@converts("com.microsoft.FastGelu")
def fast_gelu(g: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return gelu(g, g.add(x, bias) if bias else x, approximate="tanh")


@converts("com.microsoft.BiasSplitGelu")
def bias_split_gelu(g: OnnxBuilder, x: Value, bias: Value) -> Value:
    left, right = g.split(g.add(x, bias), -1, [x.shape[-1] // 2] * 2)
    return g.mul(left, gelu(g, right))


@converts("Swish")
def swish(g: OnnxBuilder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha == 1:
        return g.elementwise("silu", x)
    return g.mul(x, g.elementwise("sigmoid", g.mul(widened(g, x), alpha)))


@converts("com.microsoft.QuickGelu")
def quick_gelu(g: OnnxBuilder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(g, x, alpha=alpha)


def fused_activation(g: OnnxBuilder, x: Value, name: str, parameters: list[float]) -> Value:
    """The activation that ends one of ONNX Runtime's fused layers."""
    match one_of("activation", name, "", "Relu", "Clip", "LeakyRelu", "HardSigmoid", "Sigmoid", "Tanh", "HardSwish"):
        case "":
            return x
        case "Relu":
            return g.relu(x)
        case "Clip":
            return g.clip(x, parameters[0], parameters[1])
        case "LeakyRelu":
            return leaky_relu(g, x, alpha=parameters[0])
        case "HardSigmoid":
            return hard_sigmoid(g, x, alpha=parameters[0], beta=parameters[1])
    return g.elementwise(UNARY[name], x)


def _cast(g: OnnxBuilder, x: Value, dtype: np.dtype[Any]) -> Value:
    if isinstance(x, Widened):
        x = Value(x.type, constant=x.constant)
    check_plain(x)
    return g.folded(g.cast(x, dtype))


# `saturate` and `round_mode` concern only float8 results, which `dtype_of` refuses.
@converts("Cast", takes_any=True)
def cast(g: OnnxBuilder, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(g, x, dtype_of(to))


@converts("CastLike", takes_any=True)
def cast_like(g: OnnxBuilder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    check_plain(like)
    return _cast(g, x, like.dtype)


@converts("BitCast")
def bit_cast(g: OnnxBuilder, x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"the bits of {x.type} cannot be read as {dtype}")
    return g.cast(x, dtype) if dtype == np.bool_ else bitcast(g, x, dtype)


@converts("Dropout")
def dropout(
    g: OnnxBuilder,
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int = 0,
    is_test: int = 1,
) -> list[Value]:
    if training and training.dtype != np.bool_:
        raise ModelError(f"the training mode must be a bool, got {training.type}")
    is_training = not is_test or (training and contents(training, "the training mode").item())
    if is_training and (ratio is None or contents(ratio, "the ratio").item() != 0):
        raise UnsupportedError("it is in training mode; export the model for inference")
    return [x, g.broadcast(g.constant(1, np.bool_ if g.opset >= 10 else x.dtype), x.shape)]
