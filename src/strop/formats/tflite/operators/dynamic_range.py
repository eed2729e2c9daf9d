"""Dynamic-range layers: a float input is quantized on each call, and meets 8-bit weights in integer products."""

import numpy as np

from strop.formats.tflite.call import Call
from strop.graph import Encoding, UnsupportedError, Value
from strop.ops import Builder
from strop.ops.builder import Axes
from strop.ops.contraction import Conv
from strop.ops.normalization import affine
from strop.ops.quantize import Dequantize, integer_conv, integer_matmul, quantize_dynamically


def applies(x: Value, w: Value) -> bool:
    return x.dtype.kind == "f" and w.quantization is not None and w.dtype.itemsize == 1


def signed_weights(g: Builder, w: Value) -> Value:
    """Early converters marked such weights UINT8, though their bytes are signed."""
    if w.dtype == np.uint8 and w.constant is not None and w.quantization and not np.any(w.quantization.zero_point):
        return g.constant(w.constant.view(np.int8), quantization=w.quantization)
    return w


def _parts(g: Builder, w: Value, channel_axis: int) -> tuple[Value, Value, Value]:
    """Codes, scales and zero points."""
    w = signed_weights(g, w)
    assert w.quantization
    if w.quantization.axis not in (None, channel_axis):
        raise UnsupportedError(f"the weights {w.type} are quantized along an axis other than the output channels")
    scale, zero_point = g.constant(w.quantization.scale, np.float32), g.constant(w.quantization.zero_point, w.dtype)
    return g.reinterpret(w, Encoding(w.dtype)), scale, zero_point


def rounded(g: Builder, x: Value, axes: Axes, *, symmetric: bool = False) -> Value:
    """The real numbers that `x` is quantized to, for layers whose products have no integer form."""
    return g.apply(Dequantize(), *quantize_dynamically(g, x, axes, dtype=np.int8, symmetric=symmetric))


def _is_symmetric(call: Call, w: Value) -> bool:
    """LiteRT's default kernels ignore the option, but leave UINT8 weights to older kernels that honour it."""
    return w.dtype == np.uint8 and not call.options.asymmetric_quantize_inputs


def _scaled(call: Call, sums: Value, x_scale: Value, w_scale: Value, bias: Value | None) -> Value:
    g = call.g
    return affine(g, g.mul(g.cast(sums, np.float32), x_scale), w_scale, bias, call.out)


def multiply(call: Call, x: Value, w: Value, bias: Value | None) -> Value:
    """Each row has a range of its own."""
    g = call.g
    x, x_scale, x_zero = quantize_dynamically(g, x, -1, dtype=np.int8, symmetric=_is_symmetric(call, w))
    w, w_scale, w_zero = _parts(g, w, w.rank - 1)
    return _scaled(call, integer_matmul(g, x, w, x_zero, w_zero), x_scale, w_scale, bias)


def convolve(call: Call, op: Conv, x: Value, w: Value, bias: Value | None) -> Value:
    """Each image has a range of its own, or each pixel where the layer is a plain matrix product."""
    g = call.g
    symmetric = _is_symmetric(call, w)
    if op == Conv((1, 1), op.dilations, ((0, 0), (0, 0))) and w.shape[1:-1] == (1, 1) and not symmetric:
        return multiply(call, x, g.transpose(g.squeeze(w, (1, 2)), (1, 0)), bias)
    w, w_scale, w_zero = _parts(g, w, 0)
    x, x_scale, x_zero = quantize_dynamically(g, x, range(1, x.rank), dtype=np.int8, symmetric=symmetric)
    return _scaled(call, integer_conv(g, op, x, w, x_zero, w_zero), x_scale, w_scale, bias)
