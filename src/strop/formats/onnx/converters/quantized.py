"""Quantization: QDQ, the QOperator family and dynamic quantization.

A QOperator is read as its QDQ form, which passes turn into integer layers.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters import linear, reduction, windows
from strop.formats.onnx.converters.normalization import embed_layer_normalization
from strop.formats.onnx.converters.windows import ConvWindow, PoolWindow
from strop.formats.onnx.registry import Ints, check_plain, converts, one_of
from strop.formats.onnx.tensors import Widened, dtype_of, holding_dtype, narrow_range, type_name
from strop.graph import ModelError, UnsupportedError, Value
from strop.graph.dims import ceil_div
from strop.ops import quantize
from strop.ops.blocks import BlockProduct, unpacked
from strop.ops.builder import positive_axis


def _plain(x: Value) -> Value:
    x = Value(x.type, constant=x.constant) if isinstance(x, Widened) else x
    check_plain(x)
    return x


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear", takes_any=True)
def quantize_linear(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    check_plain(x)
    code = zero_point.code if isinstance(zero_point, Widened) else output_dtype
    dtype = holding_dtype(code) if code else np.dtype(np.uint8)
    if dtype.kind not in "iu":
        raise UnsupportedError(f"it can quantize to integers, but not to {type_name(code)}")
    if precision and dtype_of(precision) == np.float64:
        raise UnsupportedError("it divides in float32, so its precision cannot be DOUBLE")
    operands = _plain(scale), zero_point and _plain(zero_point)
    return quantize.quantize(g, x, *operands, dtype=dtype, axis=axis, block=block_size, limits=narrow_range(code))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear", takes_any=True)
def dequantize_linear(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    x, scale = _plain(x), _plain(scale)
    if x.encoding.is_real:  # Small floats, which have no zero point.
        real = g.mul(x, quantize.spread(g, g.cast(scale, x.dtype), x, axis, block_size))
    else:
        real = quantize.dequantize(g, x, scale, zero_point and _plain(zero_point), axis=axis, block=block_size)
    return g.cast(real, dtype_of(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: OnnxBuilder, x: Value) -> tuple[Value, ...]:
    return quantize.quantize_dynamically(g, x)


@converts("MatMulInteger")
def matmul_integer(
    g: OnnxBuilder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return quantize.integer_matmul(g, a, b, a_zero, b_zero)


@converts("ConvInteger")
def conv_integer(
    g: OnnxBuilder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, *, window: ConvWindow
) -> Value:
    x = windows.with_known_channels(g, x, w, window.group)
    x, w = windows.channels_last(g, x), windows.channels_last(g, w)
    return windows.channels_first(g, quantize.integer_conv(g, window.conv(x, w), x, w, x_zero, w_zero))


def _scale(g: OnnxBuilder, scale: Value) -> Value:
    return g.cast(g.reshape(scale, ()) if scale.type.size == 1 else scale, np.float32)


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = g.cast(quantize.integer_matmul(g, a, b, a_zero, b_zero), np.float32)
    per_row = g.unsqueeze(a_scale, 1) if a_scale.rank == 1 else a_scale
    y = g.mul(sums, g.mul(_scale(g, per_row), _scale(g, b_scale)))
    return g.cast(g.add(y, bias) if bias else y, a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    g: OnnxBuilder, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero_point = quantize.quantize_dynamically(g, a)
    return matmul_integer_to_float(g, codes, b, scale, b_scale, zero_point, b_zero, bias)


@converts("com.microsoft.MatMulNBits")
def matmul_n_bits(
    g: OnnxBuilder,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """Only an `accuracy_level` of 4 rounds the data; the others compute in float32."""
    if groups:
        raise UnsupportedError("g_idx is not supported")
    if block_size < 1:
        raise ModelError(f"block_size must be positive, got {block_size}")
    blocks = ceil_div(K, block_size)
    op = BlockProduct(one_of("bits", bits, 2, 4, 8), rounds_data=accuracy_level == 4)
    if zeros and zeros.dtype == np.uint8:
        zeros = g.narrow(unpacked(g, g.reshape(zeros, [N, -1]), bits), 1, 0, blocks)
    zeros = zeros or g.broadcast(g.constant(2.0 ** (bits - 1)), [N, blocks])
    grid = (g.cast(g.reshape(numbers, [N, blocks]), np.float32) for numbers in (scales, zeros))
    rows = g.pad(g.cast(a, np.float32), [*[(0, 0)] * (a.rank - 1), (0, blocks * block_size - K)])
    y = g.cast(g.apply(op, rows, g.reshape(b, [N, blocks, -1]), *grid), a.dtype)
    return g.add(y, bias) if bias else y


@converts("com.microsoft.GatherBlockQuantized", takes_any=True)
def gather_block_quantized(
    g: OnnxBuilder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are picked are decoded. Bytes hold packed codes, centred unless `zeros` are given."""
    is_packed = not isinstance(table, Widened)
    if (positive_axis(gather_axis, table.rank), positive_axis(quantize_axis, table.rank)) != (0, table.rank - 1):
        raise UnsupportedError("it must gather along the first axis, and be quantized along the last")
    if table.dtype.kind not in "iu" or table.rank < 2 or block_size < 1:
        raise UnsupportedError(f"it needs rows of integer codes in blocks, got {table.type} in blocks of {block_size}")
    check_plain(indices)

    def picked(codes: Value) -> Value:
        rows = g.gather(_plain(codes), indices)
        return g.cast(unpacked(g, rows, one_of("bits", bits, 2, 4, 8)) if is_packed else rows, np.float32)

    codes, steps = picked(table), g.cast(g.gather(_plain(scales), indices), np.float32)
    blocks = g.div(g.iota(codes.shape[-1]), block_size)
    centre = g.gather(picked(zeros), blocks, -1) if zeros else 2 ** (bits - 1) * is_packed
    return g.cast(g.mul(g.sub(codes, centre), g.gather(steps, blocks, -1)), scales.dtype)


def _codes(g: OnnxBuilder, real: Value, scale: Value | None, zero_point: Value | None, like: Value) -> Value:
    if scale is None:
        raise ModelError("it lacks the scale of its output")
    return quantize.quantize(g, real, scale, zero_point, dtype=like.dtype)


def _real_bias(g: OnnxBuilder, bias: Value, x_scale: Value, w_scale: Value) -> Value:
    return quantize.dequantize(g, bias, g.mul(_scale(g, x_scale), _scale(g, w_scale)), axis=-1)


def _layout(g: OnnxBuilder, channels_last: int, layer: Callable[[Value], Value], x: Value) -> Value:
    return windows.channels_last(g, layer(windows.channels_first(g, x))) if channels_last else layer(x)


@converts("QLinearConv", "com.microsoft.QLinearConv")
def qlinear_conv(
    g: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    window: ConvWindow,
    channels_last: int = 0,
) -> Value:
    weights = quantize.dequantize(g, w, w_scale, w_zero, axis=0)
    layer = partial(windows.conv, g, w=weights, bias=bias and _real_bias(g, bias, x_scale, w_scale), window=window)
    return _codes(g, _layout(g, channels_last, layer, quantize.dequantize(g, x, x_scale, x_zero)), y_scale, y_zero, x)


def _real_matrix(g: OnnxBuilder, codes: Value, scale: Value, zero_point: Value | None, axis: int) -> Value:
    if scale.rank < 2:
        return quantize.dequantize(g, codes, scale, zero_point, axis=axis)
    return g.apply(quantize.Dequantize(), codes, _scale(g, scale), zero_point or g.constant(0, codes.dtype))


@converts("QLinearMatMul")
def qlinear_matmul(
    g: OnnxBuilder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = g.matmul(_real_matrix(g, a, a_scale, a_zero, -2), _real_matrix(g, b, b_scale, b_zero, -1))
    return quantize.quantize(g, y, y_scale, y_zero, axis=-2)


@converts("com.microsoft.QGemm")
def qgemm(
    g: OnnxBuilder,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b_scale = g.mul(b_scale, alpha)
    if c and b_scale.type.size != 1:
        c = g.broadcast(c, b_scale.shape)
    operands = (
        quantize.dequantize(g, a, a_scale, a_zero),
        quantize.dequantize(g, b, b_scale, b_zero, axis=0 if transB else 1),
    )
    y = linear.gemm(g, *operands, c and _real_bias(g, c, a_scale, b_scale), transA=transA, transB=transB)
    return _codes(g, y, y_scale, y_zero, a) if y_scale else y


def _qlinear(g: OnnxBuilder, layer: Callable[..., Value], *operands: Value | None) -> Value:
    """Operands are (codes, scale, zero point) for each input, and then the output's scale and zero point."""
    triples = [operands[at : at + 3] for at in range(0, len(operands) - 2, 3)]
    reals = [quantize.dequantize(g, x, scale, zero_point) for x, scale, zero_point in triples if x and scale]
    y_scale, y_zero = [*operands[3 * len(triples) :], None, None][:2]
    if not reals or len(reals) != len(triples) or operands[0] is None:
        raise ModelError("it lacks an input or a scale")
    return _codes(g, layer(*reals), y_scale, y_zero, operands[0])


@converts("com.microsoft.QLinearAdd")
def qlinear_add(g: OnnxBuilder, *operands: Value) -> Value:
    return _qlinear(g, g.add, *operands)


@converts("com.microsoft.QLinearMul")
def qlinear_mul(g: OnnxBuilder, *operands: Value) -> Value:
    return _qlinear(g, g.mul, *operands)


@converts("com.microsoft.QLinearWhere")
def qlinear_where(g: OnnxBuilder, condition: Value, *operands: Value) -> Value:
    return _qlinear(g, partial(g.where, condition), *operands)


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(g: OnnxBuilder, scale: Value, zero_point: Value, *operands: Value, axis: int) -> Value:
    return _qlinear(g, lambda *parts: g.concat(parts, axis), *operands, scale, zero_point)


@converts("com.microsoft.QLinearSigmoid")
def qlinear_sigmoid(g: OnnxBuilder, *operands: Value) -> Value:
    return _qlinear(g, partial(g.elementwise, "sigmoid"), *operands)


@converts("com.microsoft.QLinearLeakyRelu")
def qlinear_leaky_relu(g: OnnxBuilder, *operands: Value, alpha: float = 0.01) -> Value:
    return _qlinear(g, partial(g.elementwise, "leaky_relu", parameters=[alpha]), *operands)


@converts("com.microsoft.QLinearSoftmax")
def qlinear_softmax(g: OnnxBuilder, *operands: Value, opset: int, axis: int = -1) -> Value:
    g.opset = opset
    return _qlinear(g, partial(reduction.rowwise, OnnxBuilder.softmax, g, axis=axis), *operands)


@converts("com.microsoft.QLinearReduceMean")
def qlinear_reduce_mean(g: OnnxBuilder, *operands: Value, axes: Ints, keepdims: int) -> Value:
    return _qlinear(g, lambda x: g.reduce("mean", x, axes, keepdims=bool(keepdims)), *operands)


@converts("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(g: OnnxBuilder, *operands: Value, channels_last: int = 0) -> Value:
    return _qlinear(g, partial(_layout, g, channels_last, partial(windows.global_pool, "mean", g)), *operands)


@converts("com.microsoft.QLinearAveragePool")
def qlinear_average_pool(
    g: OnnxBuilder, *operands: Value, window: PoolWindow, count_include_pad: int = 0, channels_last: int = 0
) -> Value:
    layer = partial(windows.average_pool, g, window=window, count_include_pad=count_include_pad)
    return _qlinear(g, partial(_layout, g, channels_last, layer), *operands)


@converts("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    g: OnnxBuilder, tokens: Value, segments: Value | None = None, *operands: Value, epsilon: float = 1e-12
) -> list[Value]:
    codes, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    words, positions, types, gain, bias = (
        table and quantize.dequantize(g, table, scale, zero)
        for table, scale, zero in zip(codes, scales, zeros, strict=True)
    )
    return embed_layer_normalization(g, tokens, segments, words, positions, types, gain, bias, mask, epsilon=epsilon)


@converts("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(g: OnnxBuilder, x: Value, *, window: PoolWindow) -> Value:
    return g.apply(window.pool("max", x), x)
