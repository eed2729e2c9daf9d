"""Quantization whose scale and zero point are operands, and integer products with such zero points.

Codes are plain integer tensors here. Where scale and zero point are constant, `quantize` and
`dequantize` put them into the tensor's type instead, which lets the layers between run on integers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.graph import Encoding, ModelError, Quantization, TensorType, Value
from strop.graph.conditions import broadcast, same
from strop.graph.dims import ceil_div
from strop.ops.builder import Axes, Builder, positive_axis
from strop.ops.contraction import Conv
from strop.ops.elementwise import Pointwise

_FLOAT32 = np.dtype(np.float32)


def _check_operands(codes: TensorType, scale: TensorType, zero_point: TensorType) -> None:
    if codes.dtype.kind not in "iu" or zero_point.dtype != codes.dtype or scale.dtype != _FLOAT32:
        raise ModelError(f"a scale of {scale} and a zero point of {zero_point} do not fit codes of {codes.dtype}")


@dataclass(frozen=True)
class Quantize(Pointwise):
    """`rint(x / scale) + zero_point`, in the zero point's dtype and saturating. NaN becomes the zero point."""

    def infer(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        _check_operands(zero_point, scale, zero_point)
        if x.dtype != _FLOAT32:
            raise ModelError(f"only float32 can be quantized, got {x}")
        return TensorType(broadcast(x.shape, scale.shape, zero_point.shape), zero_point.dtype)

    def apply(self, m: Any, operands: Sequence[Any], inputs: Sequence[Encoding], output: Encoding) -> Any:
        x, scale, zero_point = operands
        steps = m.rint(x / scale)
        return m.cast(m.where(steps != steps, m.full(steps, 0), steps) + m.cast(zero_point, _FLOAT32), output.dtype)


@dataclass(frozen=True)
class Dequantize(Pointwise):
    """`(codes - zero_point) * scale`."""

    def infer(self, codes: TensorType, scale: TensorType, zero_point: TensorType) -> TensorType:
        _check_operands(codes, scale, zero_point)
        return TensorType(broadcast(codes.shape, scale.shape, zero_point.shape), _FLOAT32)

    def apply(self, m: Any, operands: Sequence[Any], inputs: Sequence[Encoding], output: Encoding) -> Any:
        codes, scale, zero_point = operands
        return (m.cast(codes, _FLOAT32) - m.cast(zero_point, _FLOAT32)) * scale


def constant_encoding(dtype: DTypeLike, scale: Value, zero_point: Value | None, axis: int = 0) -> Encoding | None:
    """The encoding for these operands; None unless they are constant, and the scales finite and positive."""
    zeros = np.zeros(1, np.int64) if zero_point is None else zero_point.constant
    if scale.constant is None or zeros is None:
        return None
    scales = scale.constant.astype(np.float32).ravel()
    if not (scales.size and zeros.size and np.all(np.isfinite(scales) & (scales > 0))):
        return None
    return Encoding(dtype, Quantization(np.resize(scales, max(scales.size, zeros.size)), zeros, axis))


def spread(g: Builder, operand: Value, x: Value, axis: int, block: int) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if operand.type.size == 1:
        return g.reshape(operand, ())
    axis = positive_axis(axis, x.rank)
    if not block:
        if operand.rank != 1:
            raise ModelError(f"a scale or zero point per axis must be a vector, got {operand.type}")
        same(operand.shape[0], x.shape[axis], f"the number of scales and the size of axis {axis}")
        return g.reshape(operand, operand.shape + (1,) * (x.rank - 1 - axis))
    if operand.rank != x.rank or block < 0:
        raise ModelError(f"{operand.type} does not hold one number per block of {block} in {x.type}")
    same(operand.shape[axis], ceil_div(x.shape[axis], block), "the numbers of scales and of blocks")
    return g.gather(operand, g.div(g.iota(x.shape[axis]), block), axis)


def _typed(
    dtype: DTypeLike, x: Value, scale: Value, zero_point: Value | None, axis: int, block: int
) -> Encoding | None:
    if all(operand.type.size == 1 for operand in filter(None, [scale, zero_point])):
        return constant_encoding(dtype, scale, zero_point)
    if block or scale.rank != 1 or x.shape[positive_axis(axis, x.rank)] != scale.shape[0]:
        return None
    return constant_encoding(dtype, scale, zero_point, positive_axis(axis, x.rank))


def quantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    dtype: DTypeLike = np.uint8,
    axis: int = 1,
    block: int = 0,
    limits: tuple[int, int] | None = None,
) -> Value:
    """Plain integer codes, in the zero point's dtype if there is one. `limits` narrow them, as to 4 bits.

    The operands hold one number, one per index of `axis`, or one per `block` elements along it.
    """
    dtype = np.dtype(dtype) if zero_point is None else zero_point.dtype
    x = g.cast(x, _FLOAT32)
    if encoding := _typed(dtype, x, scale, zero_point, axis, block):
        codes = g.reinterpret(g.convert(x, encoding), Encoding(dtype))
    else:
        operands = g.cast(scale, _FLOAT32), zero_point or g.constant(0, dtype)
        codes = g.apply(Quantize(), x, *(spread(g, operand, x, axis, block) for operand in operands))
    return codes if limits is None else g.clip(codes, *limits)


def dequantize(
    g: Builder, codes: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, block: int = 0
) -> Value:
    """The float32 numbers that plain integer codes stand for. The operands are as for `quantize`."""
    if encoding := _typed(codes.dtype, codes, scale, zero_point, axis, block):
        return g.convert(g.reinterpret(codes, encoding), _FLOAT32)
    operands = g.cast(scale, _FLOAT32), zero_point or g.constant(0, codes.dtype)
    return g.apply(Dequantize(), codes, *(spread(g, operand, codes, axis, block) for operand in operands))


def quantize_dynamically(
    g: Builder, x: Value, axes: Axes | None = None, *, dtype: DTypeLike = np.uint8, symmetric: bool = False
) -> tuple[Value, Value, Value]:
    """Codes, scale and zero point that cover the range of `x` and zero, as ONNX's DynamicQuantizeLinear.

    The range is taken over `axes`, which stay with size 1; without them scale and zero point are scalars.
    """
    low, high = Encoding(dtype).code_range
    x = g.cast(x, _FLOAT32)

    def extreme(function: str) -> Value:
        return g.reduce(function, x, range(x.rank) if axes is None else axes, keepdims=axes is not None)

    least, most = g.clip(extreme("min"), high=0), g.clip(extreme("max"), low=0)
    reach = g.elementwise("maximum", most, g.elementwise("neg", least)) if symmetric else g.sub(most, least)
    scale = g.where(g.elementwise("equal", reach, 0), 1, g.div(reach, high if symmetric else high - low))
    if symmetric:
        zero_point = g.constant(0, dtype)
    else:
        zero_point = g.cast(g.elementwise("rint", g.sub(low, g.div(least, scale))), dtype)
    return g.apply(Quantize(), x, scale, zero_point), scale, zero_point


def _offset(g: Builder, zero_point: Value | None) -> Value | None:
    """A zero point as int32; None where it changes nothing."""
    if zero_point is None or (zero_point.constant is not None and not zero_point.constant.any()):
        return None
    return g.cast(g.reshape(zero_point, ()) if zero_point.type.size == 1 else zero_point, np.int32)


def _centred_weights(g: Builder, w: Value, zero_point: Value | None) -> tuple[Value, Value | None]:
    """Weights and offset with the same differences; int8 and no offset where constants allow it."""
    if w.constant is None or w.dtype.itemsize > 1 or (zero_point is not None and zero_point.constant is None):
        return w, _offset(g, zero_point)
    offset = _offset(g, zero_point)
    if offset is None or offset.constant is None:
        return w, offset
    centred = w.constant.astype(np.int16) - offset.constant.astype(np.int16)
    if centred.size and centred.shape == w.shape and centred.min() >= -128 and centred.max() <= 127:
        return g.constant(centred.astype(np.int8)), None
    return w, offset


def _sum(g: Builder, codes: Value, axes: Axes, offset: Value | None = None) -> Value:
    wide = g.cast(codes, np.int32)
    return g.reduce("sum", wide if offset is None else g.sub(wide, offset), axes, keepdims=True)


def integer_matmul(g: Builder, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None) -> Value:
    """`(x - x_zero) @ (w - w_zero)` in int32.

    `x_zero` is one number or one per row ([M] or [..., M, 1]); `w_zero` one or one per column.
    """
    if x.rank == 1:
        return g.squeeze(integer_matmul(g, g.unsqueeze(x, 0), w, x_zero, w_zero), -2 if w.rank > 1 else -1)
    if w.rank == 1:
        return g.squeeze(integer_matmul(g, x, g.unsqueeze(w, 1), x_zero, w_zero), -1)
    w, w_offset = _centred_weights(g, w, w_zero)
    sums = g.matmul(x, w)
    if x_offset := _offset(g, x_zero):
        per_row = g.unsqueeze(x_offset, 1) if x_offset.rank == 1 else x_offset
        sums = g.sub(sums, g.mul(per_row, _sum(g, w, -2, w_offset)))
    return g.sub(sums, g.mul(_sum(g, x, -1), w_offset)) if w_offset else sums


def integer_conv(
    g: Builder, op: Conv, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    """The convolution of `x - x_zero` by `w - w_zero` in int32. Padding counts as `x_zero`.

    `x_zero` is one number or one per image ([batch, 1, ..., 1]); `w_zero` one or one per output channel.
    """
    if w_zero is not None and w_zero.type.size != 1:
        w_zero = g.reshape(w_zero, (-1,) + (1,) * (w.rank - 1))
    w, w_offset = _centred_weights(g, w, w_zero)
    x_offset = _offset(g, x_zero)
    if x_zero and x_offset:
        pads = [(0, 0), *op.pads, (0, 0)]
        if x_offset.rank == 0:
            x = g.pad(x, pads, fill=x_zero)
        elif any(pair != (0, 0) for pair in pads):
            inside = g.pad(g.broadcast(g.constant(True), (1, *x.shape[1:-1], 1)), pads)
            x = g.where(inside, g.pad(x, pads), x_zero)
        op = Conv(op.strides, op.dilations, ((0, 0),) * len(op.pads), op.groups)
    sums = g.apply(op, x, w)
    if x_offset:
        sums = g.sub(sums, g.mul(x_offset, g.reshape(_sum(g, w, range(1, w.rank), w_offset), (-1,))))
    if w_offset:
        ones = g.broadcast(g.constant(1, np.int8), w.shape if op.groups > 1 else (1, *w.shape[1:]))
        sums = g.sub(sums, g.mul(g.apply(op, x, ones), g.reshape(w_offset, (-1,))))
    return sums
