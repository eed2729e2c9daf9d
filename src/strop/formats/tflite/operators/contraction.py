"""Convolutions and matrix products: float, quantized and dynamic-range."""

from collections.abc import Sequence

import numpy as np

from strop.formats.tflite.call import Call, codes, converts
from strop.formats.tflite.operators import dynamic_range
from strop.formats.tflite.operators.spatial import padding_of
from strop.formats.tflite.tensors import SMALLEST_SCALE
from strop.graph import Dim, Encoding, ModelError, Quantization, UnsupportedError, Value
from strop.graph.conditions import same
from strop.ops import Builder
from strop.ops.contraction import Conv
from strop.ops.window import Pads, reach, same_pads


def _bias(call: Call, index: int, x: Value, w: Value) -> Value | None:
    """An integer bias counts in units of the sum, whatever scale the file declares for it."""
    if (bias := call.optional(index)) is None or bias.type.size == 0:
        return None
    if bias.dtype.kind == "i" and x.quantization and w.quantization:
        unit = np.maximum(x.quantization.scale * np.asarray(w.quantization.scale, np.float64), SMALLEST_SCALE)
        flat = call.g.reshape(call.g.reinterpret(bias, Encoding(bias.dtype)), (-1,)) if bias.rank != 1 else bias
        return call.g.reinterpret(flat, Encoding(bias.dtype, Quantization(unit, 0, 0)))
    return call.g.reshape(bias, (-1,))


def _check_ranks(x: Value, w: Value, rank: int) -> None:
    if (x.rank, w.rank) != (rank, rank):
        raise ModelError(f"the input and the weights must have {rank} dimensions, got {x.type} and {w.type}")


def _geometry(call: Call, axes: str) -> tuple[list[int], list[int]]:
    """Strides and dilations along the axes with these initials."""
    strides = [getattr(call.options, f"stride_{axis}") for axis in axes]
    return strides, [vars(call.options).get(f"dilation_{axis}_factor", 1) for axis in axes]


def _forward_pads(
    space: Sequence[Dim], w: Value, strides: Sequence[int], dilations: Sequence[int], padding: str
) -> Pads:
    return same_pads(tuple(space), w.shape[1:-1], strides, dilations) if padding == "same" else ((0, 0),) * len(space)


def _convolve(call: Call, w: Value, axes: str) -> Value:
    x = call[0]
    strides, dilations = _geometry(call, axes)
    channels = x.shape[-1] if isinstance(x.shape[-1], int) else call.tensor(0).shape[-1]
    groups = channels // max(int(w.shape[-1]), 1)
    pads = _forward_pads(x.shape[1:-1], w, strides, dilations, padding_of(call))
    op, bias = Conv(tuple(strides), tuple(dilations), pads, groups), _bias(call, 2, x, w)
    if dynamic_range.applies(x, w):
        return call.activate(dynamic_range.convolve(call, op, x, w, bias))
    return call.activate(call.g.apply(op, x, w, *filter(None, [bias]), out=call.out))


@converts("CONV_2D")
def conv_2d(call: Call) -> Value:
    _check_ranks(call[0], call[1], 4)
    return _convolve(call, call[1], "hw")


@converts("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(call: Call) -> Value:
    _check_ranks(call[0], call[1], 4)
    same(call[1].shape[0], 1, "the first size of depthwise weights and 1")
    return _convolve(call, call.g.transpose(call[1], (3, 1, 2, 0)), "hw")


@converts("CONV_3D")
def conv_3d(call: Call) -> Value:
    _check_ranks(call[0], call[1], 5)
    return _convolve(call, call.g.move_axis(call[1], 4, 0), "dhw")


def transposed_pads(
    x: Value, w: Value, space: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int], padding: str
) -> list[tuple[Dim, Dim]]:
    """What to cut from a transposed convolution so that it undoes a convolution of an input of size `space`."""
    forward = _forward_pads(space, w, strides, dilations, padding)
    along = zip(x.shape[1:-1], w.shape[1:-1], strides, dilations, space, forward, strict=True)
    return [(pad, (size - 1) * step + reach(taps, gap) - pad - end) for size, taps, step, gap, end, (pad, _) in along]


def _convolve_transposed(call: Call, w: Value, axes: str) -> Value:
    x, shape = call[2], call.dims(0)
    if len(shape) != x.rank:
        raise ModelError(f"the output shape {list(shape)} does not fit {x.type}")
    strides, dilations = _geometry(call, axes)
    pads = transposed_pads(x, w, shape[1:-1], strides, dilations, padding_of(call))
    bias = _bias(call, 3, x, w)
    if dynamic_range.applies(x, w):
        x, w = dynamic_range.rounded(call.g, x, range(1, x.rank)), call.g.convert(w, x.encoding)
    return call.activate(
        call.g.conv(x, w, bias, strides=strides, dilations=dilations, padding=pads, transposed=True, out=call.out)
    )


@converts("TRANSPOSE_CONV")
def transpose_conv(call: Call) -> Value:
    _check_ranks(call[2], call[1], 4)
    return _convolve_transposed(call, call[1], "hw")


@converts("CONV_3D_TRANSPOSE")
def conv_3d_transpose(call: Call) -> Value:
    _check_ranks(call[2], call[1], 5)
    return _convolve_transposed(call, call.g.move_axis(call[1], 3, 0), "dhw")


def _multiply(call: Call, x: Value, w: Value, bias: Value | None) -> Value:
    if dynamic_range.applies(x, w):
        return dynamic_range.multiply(call, x, w, bias)
    if call.kind == "BATCH_MATMUL" and call.out.dtype == np.int32:  # LiteRT then sums the products of the codes.
        return call.g.matmul(codes(call.g, x), codes(call.g, w))
    return call.g.matmul(x, w, bias, out=call.out)


@converts("FULLY_CONNECTED")
def fully_connected(call: Call) -> Value:
    g, x, w = call.g, call[0], call[1]
    if call.options.weights_format:
        raise UnsupportedError("the weights format SHUFFLED4x16INT8 is not supported; only DEFAULT is")
    if call.options.quant_spec:
        raise UnsupportedError("the option quant_spec is not supported")
    if w.rank != 2:
        raise ModelError(f"the weights must be a matrix, got {w.type}")
    rows = x if call.options.keep_num_dims else g.reshape(x, (-1, w.shape[1]))
    if call.tensor(1).blocks:  # These weights were dequantized when they were read.
        rows = dynamic_range.rounded(g, rows, -1)
    return call.activate(_multiply(call, rows, g.transpose(w, (1, 0)), _bias(call, 2, x, w)))


def _adjoint(g: Builder, x: Value, wanted: bool) -> Value:
    return g.move_axis(x, -1, -2) if wanted else x


@converts("BATCH_MATMUL")
def batch_matmul(call: Call) -> Value:
    g = call.g
    x, w = _adjoint(g, call[0], call.options.adj_x), _adjoint(g, call[1], call.options.adj_y)
    return _multiply(call, x, w, None)
