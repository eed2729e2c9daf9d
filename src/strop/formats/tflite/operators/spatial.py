"""Pooling, resizing, and moves between space, depth and batch."""

from typing import Any

import numpy as np

from strop.formats.tflite.call import Call, converts
from strop.formats.tflite.operators import int16
from strop.graph import FLOAT32, ModelError, Value
from strop.ops import rearrange
from strop.ops.resize import resize_image


def padding_of(call: Call) -> str:
    if call.options.padding not in (0, 1):
        raise ModelError(f"the padding must be SAME or VALID, got number {call.options.padding}")
    return "valid" if call.options.padding else "same"


def _pool(call: Call, function: str, x: Value, **more: Any) -> Value:
    options = call.options
    window, strides = (options.filter_height, options.filter_width), (options.stride_h, options.stride_w)
    return call.g.pool(function, x, window, strides=strides, padding=padding_of(call), **more)


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(call: Call) -> Value:
    """LiteRT pools the codes, whatever scale the output declares."""
    x = call.g.reinterpret(call[0], call.out) if call.out.quantization else call[0]
    return call.activate(_pool(call, "max" if call.kind == "MAX_POOL_2D" else "average", x, out=call.out))


@converts("L2_POOL_2D")
def l2_pool(call: Call) -> Value:
    g = call.g
    mean_square = _pool(call, "average", g.elementwise("square", call[0], out=FLOAT32))
    return call.activate(g.elementwise("sqrt", mean_square, out=call.out))


@converts("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(call: Call) -> Value:
    flags: dict[str, Any] = {
        "align_corners": bool(call.options.align_corners),
        "half_pixel": bool(call.options.half_pixel_centers),
    }
    if call.kind == "RESIZE_BILINEAR" and call[0].dtype == np.int16 and call[0].quantization:
        return int16.resize_bilinear(call.g, call[0], call.dims(1), **flags)
    return resize_image(call.g, call[0], call.dims(1), "linear" if "BILINEAR" in call.kind else "nearest", **flags)


@converts("SPACE_TO_DEPTH")
def space_to_depth(call: Call) -> Value:
    return rearrange.space_to_depth(call.g, call[0], call.options.block_size)


@converts("DEPTH_TO_SPACE")
def depth_to_space(call: Call) -> Value:
    return rearrange.depth_to_space(call.g, call[0], call.options.block_size)


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(call: Call) -> Value:
    return rearrange.space_to_batch(call.g, call[0], call.numbers(1), call.pairs(2))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(call: Call) -> Value:
    return rearrange.batch_to_space(call.g, call[0], call.numbers(1), call.pairs(2))
