"""The int16 operators that TFLite defines by tables or coarse fixed point, many steps from the real functions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from strop.formats.tflite.call import codes
from strop.graph import FLOAT32, Array, Dim, Encoding, ModelError, TensorType, Value
from strop.graph.dims import static
from strop.graph.verify import check_table, check_type
from strop.ops import Builder
from strop.ops.elementwise import Elementwise

_TABULATED = ("exp", "log", "rsqrt", "gelu", "gelu_tanh")
_ONE = 2**15
_EXP_RANGE = 10.0
_PIXEL = 2**10
_LARGEST = 2**16 - 1


def _round(x: Array) -> Array:
    return Elementwise("round_away").reference(x)


def _interpolated(function: Callable[[Array], Array], low: float, high: float, unit: float = _ONE) -> Array:
    """The function at 65,536 even steps, from 513 samples that each take half of their midpoint's error."""
    with np.errstate(all="ignore"):
        exact = np.clip(function(np.linspace(low, high, 1025, dtype=np.float32)) * np.float32(unit), -1e30, 1e30)
    rounded = _round(exact)
    errors = _round((exact[2::2] + rounded[:-1:2]) / 2) - rounded[1::2]
    samples = np.clip(rounded[::2] - np.append(_round(errors / 2), 0), -_ONE, _ONE - 1).astype(np.int32)
    return (samples[:-1, None] + ((np.diff(samples)[:, None] * np.arange(128) + 64) >> 7)).astype(np.int16).ravel()


def has_table(function: str, x: Value) -> bool:
    return x.dtype == np.int16 and x.quantization is not None and function in _TABULATED


def tabulated(g: Builder, function: str, x: Value, out: Encoding) -> Value:
    """Where the function is undefined, it takes the end of the output's range that it tends to."""
    if x.quantization is None or out.quantization is None or out.dtype != np.int16:
        raise ModelError(f"it cannot take {x.type} to {out}")
    source, step = x.quantization.scale, out.quantization.scale
    limit = {"log": -_ONE * step, "rsqrt": (_ONE - 1) * step}.get(function)

    def real(points: Array) -> Array:
        results = Elementwise(function).reference(points)
        return results if limit is None else np.where(points > 0, results, np.float32(limit))

    table = _interpolated(real, -_ONE * source, (_ONE - 1) * source, 2 * _ONE / (_LARGEST * step))
    return g.gather(g.constant(table), g.add(g.cast(codes(g, x), np.int32), _ONE))


def _exponentials(scale: float) -> Array:
    """For each distance below the largest element, its exponential. The distance is scaled in fixed point."""
    fraction, exponent = math.frexp(scale / (_EXP_RANGE / _LARGEST))
    left, right = min(max(exponent, 0), 16), min(max(-exponent, 0), 31)
    distances = np.minimum(np.arange(_LARGEST + 1, dtype=np.int64) << left, 2**31)
    scaled = -((2**30 - distances * round(fraction * 2**31)) >> 31)
    scaled = (scaled + (1 << right >> 1)) >> right
    return _interpolated(np.exp, -_EXP_RANGE, 0)[_LARGEST - np.clip(scaled, 0, _LARGEST)]


def softmax16(g: Builder, x: Value, beta: float) -> Value:
    """Codes of scale 2 ** -15, along the last axis."""
    assert x.quantization

    def look_up(table: Array, indices: Value) -> Value:
        return g.cast(g.gather(g.constant(table), indices), np.int32)

    def halved_up(value: Value, shift: Value | int) -> Value:
        """A right shift by `shift + 1` that rounds."""
        return g.elementwise("shift_right", g.add(g.elementwise("shift_right", value, shift), 1), 1)

    wide = g.cast(codes(g, x), np.int32)
    distances = g.sub(g.reduce("max", wide, -1, keepdims=True), wide)
    terms = look_up(_exponentials(x.quantization.scale * beta), distances)
    total = g.reduce("sum", terms, -1, keepdims=True)
    reached = g.elementwise("greater_equal", total, 2 ** np.arange(31))
    bits = g.reduce("sum", g.cast(reached, np.int32), -1, keepdims=True)
    mantissa = halved_up(g.elementwise("shift_left", total, g.sub(31, bits)), 13)
    reciprocal = look_up(_interpolated(lambda rest: 1 / (1 + rest), 0, 1), g.clip(g.sub(mantissa, 2**16), 0, _LARGEST))
    return g.cast(g.clip(halved_up(g.mul(terms, reciprocal), g.sub(bits, 2)), 0, _ONE - 1), np.int16)


def resize_bilinear(g: Builder, x: Value, size: Sequence[Dim], *, align_corners: bool, half_pixel: bool) -> Value:
    """The step from one output pixel to the next is rounded to 1/1024 of an input pixel."""
    if x.rank != 4 or len(size) != 2 or min(size) < 1:
        raise ModelError(f"{x.type} cannot be resized to {list(size)}")
    check_type(x.type.with_shape((x.shape[0], *size, x.shape[3])))
    check_table(TensorType((max(static(size)),), np.float64))
    result = g.convert(x, FLOAT32)
    for axis, (old, new) in enumerate(zip(static(x.shape[1:3]), static(size), strict=True), 1):
        span, count = (old - 1, new - 1) if align_corners and new > 1 else (old, new)
        step = (_PIXEL * span + count // 2) // count
        places = (np.arange(new) * step + (step // 2 - _PIXEL // 2 if half_pixel else 0)) / _PIXEL
        places = np.clip(places, 0, old - 1)
        low, high = (g.gather(result, g.constant(end(places), np.int32), axis) for end in (np.floor, np.ceil))
        result = g.add(low, g.mul(g.sub(high, low), (places % 1).reshape(-1, *[1] * (3 - axis))))
    return g.convert(result, x.encoding)
