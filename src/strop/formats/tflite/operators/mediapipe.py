"""MediaPipe's custom operators."""

import itertools
import struct

import numpy as np

from strop.formats.tflite.call import CUSTOM, Call, converts
from strop.formats.tflite.file import damage_reported
from strop.formats.tflite.operators.contraction import transposed_pads
from strop.graph import ModelError, UnsupportedError, Value
from strop.ops import rearrange
from strop.ops.window import same_pads

_PADDINGS = {1: "same", 2: "valid"}
_LARGEST_WINDOW = 1024


def _c_integers(call: Call, count: int) -> tuple[int, ...]:
    """MediaPipe's operators keep their options as the bytes of a C structure that starts with the padding."""
    with damage_reported("its table of options"):
        fields = struct.unpack_from(f"<{count}i", call.operator.custom_options)
    if fields[0] not in _PADDINGS:
        raise ModelError(f"the padding must be 1 (same) or 2 (valid), got {fields[0]}")
    return fields


@converts("Convolution2DTransposeBias", table=CUSTOM)
def conv_transpose_bias(call: Call) -> Value:
    x, w = call[0], call[1]
    if (x.rank, w.rank) != (4, 4):
        raise ModelError(f"the input and the weights must have 4 dimensions, got {x.type} and {w.type}")
    code, stride_w, stride_h = _c_integers(call, 3)
    strides, padding = (stride_h, stride_w), _PADDINGS[code]
    along = zip(x.shape[1:3], w.shape[1:3], strides, strict=True)
    space = [size * step if padding == "same" else (size - 1) * step + taps for size, taps, step in along]
    pads = transposed_pads(x, w, space, strides, (1, 1), padding)
    return call.g.conv(x, w, call[2], strides=strides, padding=pads, transposed=True, out=call.out)


def _pooling(call: Call) -> tuple[str, tuple[int, int], tuple[int, int], int]:
    """Padding, strides, window and activation."""
    code, stride_w, stride_h, width, height, activation = _c_integers(call, 6)
    if call[0].rank != 4 or min(width, height) < 1 or width * height > _LARGEST_WINDOW:
        raise ModelError(f"a window of {height} by {width} does not fit {call[0].type}")
    return _PADDINGS[code], (stride_h, stride_w), (height, width), activation


@converts("MaxPoolingWithArgmax2D", table=CUSTOM)
def max_pool_with_argmax(call: Call) -> list[Value]:
    """The second output is each maximum's place in its window, row by row, as a float."""
    g, x = call.g, call[0]
    padding, strides, window, activation = _pooling(call)
    largest = g.pool("max", x, window, strides=strides, padding=padding)
    if padding == "same":
        x = g.pad(x, [(0, 0), *same_pads(x.shape[1:3], window, strides, (1, 1)), (0, 0)], fill=-np.inf)
    seen = []
    for tap in itertools.product(*map(range, window)):
        along = zip(tap, strides, largest.shape[1:3], strict=True)
        cuts = [(at, at + (count - 1) * step + 1, step) for at, step, count in along]
        seen.append(g.slice(x, dict(enumerate(cuts, 1))))
    places = g.arg_reduce("max", rearrange.stack(g, seen, -1), -1)
    return [call.activate(largest, activation), g.cast(places, np.float32)]


@converts("MaxUnpooling2D", table=CUSTOM)
def max_unpool(call: Call) -> Value:
    """Puts each element back at its place in its window, among zeros."""
    g, x = call.g, call[0]
    _, strides, window, _ = _pooling(call)
    if strides != window:
        raise UnsupportedError(f"its strides {strides} must equal its window {window}")
    batch, rows, columns, channels = x.shape
    spread = (batch, rows, 1, columns, 1, channels)
    places = np.arange(window[0] * window[1]).reshape(window[0], 1, window[1], 1)
    is_here = g.elementwise("equal", g.reshape(g.elementwise("floor", call[1]), spread), places)
    return g.reshape(
        g.where(is_here, g.reshape(x, spread), 0), (batch, rows * window[0], columns * window[1], channels)
    )
