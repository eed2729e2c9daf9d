"""Convolutions, pooling and resizing."""

from math import prod

import numpy as np

from strop.formats.armnn.layers.arithmetic import bias_of
from strop.formats.armnn.layers.call import Call, channels_last, is_channels_first, maps
from strop.graph import Dim, ModelError, Quantization, UnsupportedError, Value
from strop.graph.dims import ceil_div, maximum, minimum
from strop.ops.resize import resize_image

# For each spatial axis, the endings of its descriptor fields: a stride's or dilation's, the two pads', a size's.
AXES = (("Z", "Front", "Back", "Depth"), ("Y", "Top", "Bottom", "Height"), ("X", "Left", "Right", "Width"))


def _window(c: Call) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    """Strides, dilations and pads."""
    axes, fields = AXES[0 if "3d" in c.kind else 1 :], vars(c.d)
    if c.x.rank != len(axes) + 2:
        raise ModelError(f"it needs a tensor of {len(axes) + 2} dimensions, got {c.x.type}")
    return (
        [fields[f"Stride{axis}"] for axis, *_ in axes],
        [fields.get(f"Dilation{axis}", 1) for axis, *_ in axes],
        [(fields[f"Pad{before}"], fields[f"Pad{after}"]) for _, before, after, _ in axes],
    )


def _weights(c: Call) -> Value:
    """As [output channels, *window, input channels]."""
    weights = c.constant("Weights", 1)
    if c.kind == "Convolution3d":
        return c.g.move_axis(weights, -1, 0)
    return c.g.move_axis(weights, 1, -1) if is_channels_first(c.d.DataLayout) else weights


@maps("Convolution2d", "Convolution3d", inputs=None)
@channels_last
def _convolution(c: Call, x: Value) -> Value:
    weights, (strides, dilations, pads) = _weights(c), _window(c)
    return c.g.conv(x, weights, bias_of(c, weights, 0), strides=strides, dilations=dilations, padding=pads, out=c.out)


@maps("DepthwiseConvolution2d", inputs=None)
@channels_last
def _depthwise_convolution(c: Call, x: Value) -> Value:
    weights, (strides, dilations, pads) = _depthwise_weights(c), _window(c)
    bias, groups = bias_of(c, weights, 0), int(x.shape[-1])
    return c.g.conv(x, weights, bias, strides=strides, dilations=dilations, padding=pads, groups=groups, out=c.out)


def _depthwise_weights(c: Call) -> Value:
    """From [1, H, W, I * M], or from [M, I, H, W] before release 21.08, to [I * M, H, W, 1]."""
    weights = c.constant("Weights", 1)
    if weights.rank != 4:
        raise ModelError(f"its weights must have 4 dimensions, got {weights.type}")
    quantization, codes = weights.quantization, weights.constant
    if c.d.ChannelsLastWeights:
        return c.g.transpose(weights, (3, 1, 2, 0))
    multiplier, channels, *window = weights.shape
    shape = (channels * multiplier, *window, 1)
    if codes is None or quantization is None or quantization.axis is None:
        return c.g.reshape(c.g.transpose(weights, (1, 0, 2, 3)), shape)
    # Whatever axis they name, the scales are usually one per output channel, which no single axis is here.
    scales, counts = quantization.scale, codes.shape[:2]
    if scales.size != prod(counts):
        if quantization.axis > 1 or scales.size != counts[quantization.axis]:
            raise ModelError(f"{scales.size} scales do not fit the weights {weights.type}")
        scales = np.repeat(scales, counts[0]) if quantization.axis else np.tile(scales, counts[1])
    per_channel = Quantization(scales, quantization.zero_point[0], 0)
    return c.g.constant(codes.swapaxes(0, 1).reshape([int(size) for size in shape]), None, per_channel)


@maps("TransposeConvolution2d", inputs=None)
@channels_last
def _transpose_convolution(c: Call, x: Value) -> Value:
    """Files lose the descriptor's OutputShape, so the declared shape says where the result ends."""
    weights, (strides, _, pads) = _weights(c), _window(c)
    padding: list[tuple[Dim, Dim]] = list(pads)
    shape = c.d.OutputShape if getattr(c.d, "OutputShapeEnabled", False) else c.declared_shape
    if shape and len(shape) == weights.rank == 4:
        space = shape[2:] if is_channels_first(c.d.DataLayout) else shape[1:3]
        along = zip(x.shape[1:3], weights.shape[1:3], strides, pads, space, strict=True)
        padding = [(pad[0], (size - 1) * step + taps - pad[0] - wanted) for size, taps, step, pad, wanted in along]
    return c.g.conv(x, weights, bias_of(c, weights, 0), strides=strides, padding=padding, transposed=True, out=c.out)


@maps("Pooling2d", "Pooling3d")
@channels_last
def _pooling(c: Call, x: Value) -> Value:
    g, (strides, _, pads), space = c.g, _window(c), x.shape[1:-1]
    window = [getattr(c.d, f"Pool{axis[3]}") for axis in AXES[-len(space) :]]
    counts: list[Dim] = [1] * len(space)
    if not any(strides):  # Global pooling: one window.
        window = [taps or int(size) for taps, size in zip(window, space, strict=True)]
        strides = [int(size) + sum(pad) for size, pad in zip(space, pads, strict=True)]
    elif not all(strides):
        raise ModelError(f"its strides must be all zero or all positive, got {strides}")
    else:
        ceiling = c.d.OutputShapeRounding == "Ceiling"
        counts = [_window_count(*axis, ceiling) for axis in zip(space, window, strides, pads, strict=True)]
    padding, counted = [], []
    for size, taps, stride, (before, after), count in zip(space, window, strides, pads, counts, strict=True):
        reached = maximum((count - 1) * stride + taps - size - before, 0)
        padding.append((before, reached))
        counted.append((before, minimum(after, reached)))

    def pool(function: str, data: Value, *, final: bool = True) -> Value:
        zeros = tuple(counted) if function == "average" and c.d.PaddingMethod == "IgnoreValue" else None
        out = c.out if final else None
        return g.pool(function, data, window, strides=strides, padding=padding, counted=zeros, out=out)

    if c.d.PoolType == "Average":
        return pool("average", x)
    if c.d.PoolType == "L2":
        squares = g.elementwise("square", g.convert(x, x.encoding.decoded))
        return g.elementwise("sqrt", pool("average", squares, final=False), out=c.out)
    result = pool("max", x)
    for axis, (size, taps, stride, pad) in enumerate(zip(space, window, strides, padding, strict=True), 1):
        if max(pads[axis - 1]) >= taps:
            result = _zero_empty_windows(c, result, axis, int(size), taps, stride, pad[0])
    return result


def _window_count(size: Dim, taps: int, stride: int, pad: tuple[int, int], ceiling: bool) -> Dim:
    """Arm NN's rule: round, and then drop the last window if it starts past the input."""
    room = size + pad[0] + pad[1] - taps
    count = (ceil_div(room, stride) if ceiling else room // stride) + 1
    return maximum(minimum(count, ceil_div(size + pad[0], stride)), count - 1)


def _zero_empty_windows(c: Call, pooled: Value, axis: int, size: int, taps: int, stride: int, before: int) -> Value:
    """The maximum of a window that holds only padding is zero."""
    count = int(pooled.shape[axis])
    first = min(max((before - taps) // stride + 1, 0), count)
    end = max(min(-(-(size + before) // stride), count), first)
    pads = [(first, count - end) if at == axis else (0, 0) for at in range(pooled.rank)]
    return c.g.pad(c.g.narrow(pooled, axis, first, end - first), pads)


@maps("Resize", "ResizeBilinear")
@channels_last
def _resize(c: Call, x: Value) -> Value:
    if x.rank != 4:
        raise UnsupportedError(f"it needs a tensor of 4 dimensions, got {x.type}")
    size, nearest = (c.d.TargetHeight, c.d.TargetWidth), getattr(c.d, "Method", "") == "NearestNeighbor"
    flags = {"align_corners": c.d.AlignCorners, "half_pixel": c.d.HalfPixelCenters}
    return resize_image(c.g, x, size, "nearest" if nearest else "linear", **flags, out=c.out)
