"""Elementwise layers, conversions, reductions, normalizations and matrix products."""

import numpy as np

from strop.formats.armnn.layers.call import Call, channels_last, is_channels_first, maps
from strop.graph import Encoding, ModelError, Quantization, UnsupportedError, Value
from strop.ops import Builder, normalization

ACTIVATIONS = {
    "Sigmoid": "sigmoid",
    "SoftReLu": "softplus",
    "Abs": "abs",
    "Sqrt": "sqrt",
    "Square": "square",
    "HardSwish": "hard_swish",
    "Gelu": "gelu",
}
ACTIVATIONS_WITH_A = {"LeakyReLu": "leaky_relu", "Elu": "elu"}
# Functions by kind of layer, and by the `Operation` of the kinds that have one.
UNARY_LAYERS = {"Floor": "floor", "Rsqrt": "rsqrt", "Abs": "abs"}
BINARY_LAYERS = {
    "Addition": "add",
    "Subtraction": "sub",
    "Multiplication": "mul",
    "Division": "div",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Prelu": "prelu",
}
OPERATIONS = {
    "ElementwiseUnary": {name: name.lower() for name in ("Abs", "Exp", "Sqrt", "Rsqrt", "Neg", "Log", "Sin", "Ceil")}
    | {"LogicalNot": "not"},
    "ElementwiseBinary": {name: name.lower() for name in ("Add", "Div", "Maximum", "Minimum", "Mul", "Sub")}
    | {"SqDiff": "squared_difference", "Power": "pow", "FloorDiv": "floor_div"},
    "Comparison": {
        "Equal": "equal",
        "Greater": "greater",
        "GreaterOrEqual": "greater_equal",
        "Less": "less",
        "LessOrEqual": "less_equal",
        "NotEqual": "not_equal",
    },
    "LogicalBinary": {"LogicalAnd": "and", "LogicalOr": "or"},
}
_LAYER_FUNCTIONS = UNARY_LAYERS | BINARY_LAYERS | {"Equal": "equal", "Greater": "greater"}
_LARGEST_ADJOINT = 16
SOFTMAX_CODES = Encoding(np.uint8, Quantization(1 / 256))


@maps(*UNARY_LAYERS, "ElementwiseUnary")
@maps(*BINARY_LAYERS, "Equal", "Greater", "ElementwiseBinary", "Comparison", "LogicalBinary", inputs=2)
def _elementwise(c: Call) -> Value:
    function = OPERATIONS[c.kind][c.d.Operation] if c.kind in OPERATIONS else _LAYER_FUNCTIONS[c.kind]
    return c.g.elementwise(function, *c.inputs, out=c.out)


@maps("Activation")
def _activation(c: Call) -> Value:
    g, name, a, b = c.g, c.d.Function, c.d.A, c.d.B
    if name in ACTIVATIONS:
        return g.elementwise(ACTIVATIONS[name], c.x, out=c.out)
    if name in ACTIVATIONS_WITH_A:
        return g.elementwise(ACTIVATIONS_WITH_A[name], c.x, parameters=[a], out=c.out)
    if name == "ReLu":
        return g.relu(c.x, out=c.out)
    if name == "BoundedReLu":
        return g.clip(c.x, min(a, b), a, out=c.out)
    if name == "Linear":
        return g.add(g.mul(c.real, a), b, out=c.out) if b else g.mul(c.x, a, out=c.out)
    if (a, b) == (1, 1):
        return g.elementwise("tanh", c.x, out=c.out)
    return g.mul(g.elementwise("tanh", g.mul(c.real, b)), a, out=c.out)


@maps("Quantize", "Dequantize", "Cast")
def _convert(c: Call) -> Value:
    """The declared type of the output is all that these do. A cast of a quantized tensor takes its real numbers."""
    return c.x


@maps("FakeQuantization")
def _fake_quantization(c: Call) -> Value:
    """The uint8 codes that the range from Min to Max would give, as floats."""
    if not c.d.Min <= 0 <= c.d.Max or c.d.Min == c.d.Max:
        raise ModelError(f"its range must hold zero, got {c.d.Min} to {c.d.Max}")
    span = c.d.Max - c.d.Min
    codes = c.g.convert(c.x, Encoding(np.uint8, Quantization(span / 255, int(-c.d.Min * 255 / span))))
    return c.g.reinterpret(codes, Encoding(np.uint8))


def _at_least_vector(g: Builder, x: Value) -> Value:
    return x if x.rank else g.reshape(x, [1])


@maps("Mean", "Reduce")
def _reduce(c: Call) -> Value:
    function, axes = ("Mean", c.d.Axis) if c.kind == "Mean" else (c.d.ReduceOperation, c.d.vAxis)
    reduced = c.g.reduce(function.lower(), c.x, axes or range(c.x.rank), keepdims=c.d.KeepDims, out=c.out)
    return _at_least_vector(c.g, reduced)


@maps("ArgMinMax")
def _arg_min_max(c: Call) -> Value:
    return _at_least_vector(c.g, c.g.arg_reduce(c.d.Function.lower(), c.x, c.d.Axis))


@maps("Softmax", "LogSoftmax")
def _softmax(c: Call) -> Value:
    return c.g.softmax(c.x, c.d.Axis, beta=c.d.Beta, log=c.kind == "LogSoftmax", out=c.out)


@maps("BatchNormalization")
@channels_last
def _batch_normalization(c: Call, x: Value) -> Value:
    vectors = (c.g.constant(_decoded(c.constant(name))) for name in ("Mean", "Variance", "Gamma", "Beta"))
    return normalization.batch_norm(c.g, x, *vectors, epsilon=c.d.Eps, out=c.out)


def _decoded(constant: Value) -> np.ndarray:
    assert constant.constant is not None
    return constant.encoding.decode(constant.constant)


@maps("InstanceNormalization")
@channels_last
def _instance_normalization(c: Call, x: Value) -> Value:
    return normalization.instance_norm(c.g, x, c.d.Gamma, c.d.Beta, epsilon=c.d.Eps, out=c.out)


@maps("L2Normalization")
def _l2_normalization(c: Call) -> Value:
    """Ranks below 4 count as having leading axes of size 1."""
    x = c.g.reshape(c.x, (1,) * (4 - c.x.rank) + c.x.shape)
    axis = 1 if is_channels_first(c.d.DataLayout) else -1
    return c.g.reshape(normalization.l2_norm(c.g, x, axis, epsilon=c.d.Eps, out=c.out), c.x.shape)


@maps("Normalization")
@channels_last
def _local_response_normalization(c: Call, x: Value) -> Value:
    if c.d.NormMethodType != "LocalBrightness":
        raise UnsupportedError(f"the method {c.d.NormMethodType} has no defined result; use LocalBrightness")
    radius, axes = c.d.NormSize // 2, [-1] if c.d.NormChannelType == "Across" else range(1, x.rank - 1)
    return normalization.local_response_norm(
        c.g, x, radius, radius, alpha=c.d.Alpha, beta=c.d.Beta, bias=c.d.K, axes=axes, out=c.out
    )


def bias_of(c: Call, weights: Value, channel_axis: int) -> Value | None:
    """The layer's bias. A Signed32 one without a scale counts in units of the integer sum."""
    if not c.d.BiasEnabled:
        return None
    bias = c.constant("Biases", 2)
    if c.x.quantization and weights.quantization and not bias.encoding.is_real:
        if weights.quantization.axis not in (None, channel_axis):
            raise ModelError(f"the weights {weights.type} are not quantized along their output channels")
        unit = Quantization(c.x.quantization.scale * weights.quantization.scale, 0, 0)
        return c.g.reinterpret(c.g.reshape(bias, [-1]), Encoding(bias.dtype, unit))
    return c.g.reshape(bias, [-1])


@maps("FullyConnected", inputs=None)
def _fully_connected(c: Call) -> Value:
    weights = c.constant("Weights", 1)
    if c.d.TransposeWeightMatrix:
        weights = c.g.transpose(weights, (1, 0))
    product = c.g.matmul(c.g.reshape(c.x, (-1, weights.shape[0])), weights, bias_of(c, weights, 1), out=c.out)
    return c.g.reshape(product, c.declared_shape or product.shape)  # Some parsers keep the input's leading axes.


@maps("BatchMatMul", inputs=2)
def _batch_matmul(c: Call) -> Value:
    """In a channels-last layout the matrices lie on the two axes before the last."""
    g, operands = c.g, []
    for x, side in zip(c.inputs, "XY", strict=True):
        layout, transpose, adjoint = (getattr(c.d, field + side) for field in ("DataLayout", "Transpose", "Adjoint"))
        if transpose and adjoint:
            raise ModelError(f"Transpose{side} and Adjoint{side} cannot both be set")
        x = x if is_channels_first(layout) else g.move_axis(x, -1, -3)
        operands.append(g.move_axis(x, -1, -2) if transpose else _adjugate(g, x) if adjoint else x)
    product = g.matmul(*operands, out=c.out)
    return product if is_channels_first(c.d.DataLayoutX) else g.move_axis(product, -3, -1)


def _adjugate(g: Builder, x: Value) -> Value:
    """By the Faddeev-LeVerrier recurrence, which needs only matrix products and loses digits as sizes grow."""
    size = int(x.shape[-1])
    if x.rank < 2 or x.shape[-2] != size or size > _LARGEST_ADJOINT:
        raise UnsupportedError(f"an adjoint needs square matrices of at most {_LARGEST_ADJOINT} rows, got {x.type}")
    matrix = g.cast(x, np.float64)
    identity = g.constant(np.eye(size))
    result = g.broadcast(identity, x.shape)
    for step in range(1, size):
        product = g.matmul(matrix, result)
        trace = g.reduce("sum", g.mul(product, identity), (-2, -1), keepdims=True)
        result = g.sub(g.mul(g.div(trace, step), identity), product)
    return g.cast(result, x.encoding.decoded)
