"""Convolutions, matrix products, pooling and resizing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from strop.formats.armnn.layers.windows import AXES
from strop.formats.armnn.spelling.speller import Speller, mixes_types, spells
from strop.graph import Array, Node, Quantization, TensorType, UnsupportedError, Value
from strop.ops import Builder
from strop.ops.contraction import Contraction, Conv, ConvTranspose, GroupedContraction, MatMul
from strop.ops.rearrange import dilate
from strop.ops.reduction import Pool
from strop.ops.resize import Resize, resize_image
from strop.ops.window import Windowed

_POSITION_TOLERANCE = 1e-4


def _window_fields(op: Windowed, window: Sequence[int] = ()) -> dict[str, Any]:
    """Descriptor fields for two or three spatial axes. The file's table picks those that it has."""
    if len(op.strides) > len(AXES):
        raise UnsupportedError(f"Arm NN has no windows over {len(op.strides)} axes")
    fields: dict[str, Any] = {"DataLayout": "NHWC" if len(op.strides) == 2 else "NDHWC"}
    for at, (axis, before, after, size) in enumerate(AXES[-len(op.strides) :]):
        fields |= {f"Stride{axis}": op.strides[at], f"Dilation{axis}": op.dilations[at]}
        fields |= {f"Pad{before}": op.pads[at][0], f"Pad{after}": op.pads[at][1]}
        fields |= {f"Pool{size}": window[at]} if window else {}
    return fields


def _with_unit_height(op: Any) -> Any:
    return replace(op, strides=(1, *op.strides), dilations=(1, *op.dilations), pads=((0, 0), *op.pads))


def _needs_reals(node: Node, op: Contraction) -> bool:
    """Whether the node computes in floats on tensors that are stored another way."""
    if op.is_integer(node):
        return False
    return mixes_types(node) or any(value.quantization for value in node.inputs)


def _constants(g: Speller, node: Node, op: Contraction, weights: Value) -> dict[str, Value]:
    if len(node.inputs) < 3:
        return {"Weights": weights}
    bias = node.inputs[2]
    if op.is_integer(node):
        assert bias.constant is not None
        units = op.integer_bias(node, bias.constant)
        if np.any(units != units.astype(np.int32)):
            raise UnsupportedError("Arm NN has no biases wider than 32 bits")
        bias = g.constant(units, np.int32, Quantization(op.sum_scale(node), 0, 0))
    return {"Weights": weights, "Biases": bias}


@spells(Conv, ConvTranspose)
def _convolution(g: Speller, node: Node, op: GroupedContraction) -> Value:
    (x, w, *bias), output = node.inputs, node.output
    if any(value.constant is None for value in node.inputs[1:]):
        raise UnsupportedError("the weights of a convolution must be constant")
    if _needs_reals(node, op):
        return g.in_reals(node)
    if x.rank == 3:
        tall = g.apply(_with_unit_height(op), g.unsqueeze(x, 1), g.unsqueeze(w, 1), *bias, out=output.encoding)
        return g.squeeze(tall, 1)
    is_depthwise = isinstance(op, Conv) and x.rank == 4 and op.groups == x.shape[-1] > 1
    if op.groups > 1 and not is_depthwise:
        parts = zip(
            g.split(x, -1, [w.shape[-1]] * op.groups), *(_groups(g, v, op.groups) for v in (w, *bias)), strict=True
        )
        return g.concat([g.apply(replace(op, groups=1), *part, out=output.encoding) for part in parts], -1)
    if isinstance(op, ConvTranspose):
        return _transposed_convolution(g, node, op)
    if is_depthwise:
        kind, w = "DepthwiseConvolution2d", _depthwise_weights(w, op.groups)
    else:
        kind, w = ("Convolution2d", w) if x.rank == 4 else ("Convolution3d", g.move_axis(w, 0, -1))
    constants, fields = _constants(g, node, op, w), _window_fields(op) | {"BiasEnabled": bool(bias)}
    if kind == "Convolution3d":
        return g.emit(kind, [x, *constants.values()], output.type, None, **fields)
    return g.emit(kind, [x], output.type, constants, **fields)


def _groups(g: Speller, constant: Value, count: int) -> list[Value]:
    """Equal parts along the first axis, each with its own scales."""
    assert constant.constant is not None
    parts, quantization = np.split(constant.constant, count), constant.quantization
    if quantization is None or quantization.axis != 0:
        return [g.constant(part, None, quantization) for part in parts]
    pairs = zip(np.split(quantization.scale, count), np.split(quantization.zero_point, count), strict=True)
    return [g.constant(part, None, Quantization(*pair, 0)) for part, pair in zip(parts, pairs, strict=True)]


def _depthwise_weights(w: Value, channels: int) -> Value:
    """[M, I, H, W], where Arm NN takes per-axis scales to be per output channel although no axis is."""
    assert w.constant is not None
    codes = w.constant.reshape(channels, -1, *w.constant.shape[1:3]).swapaxes(0, 1)
    return Value(w.type.with_shape(codes.shape), constant=codes)


def _transposed_convolution(g: Speller, node: Node, op: ConvTranspose) -> Value:
    (x, w, *bias), output = node.inputs, node.output
    if x.rank != 4 or any(before < 0 for before, _ in op.pads) or (w.type.is_per_axis and max(op.dilations) > 1):
        raise UnsupportedError(f"Arm NN has no transposed convolution of {x.type} with {op}")
    constants = _constants(g, node, op, dilate(g, w, (1, *op.dilations, 1)))
    # Where the result runs past the last window, its declared shape says so.
    fields = _window_fields(replace(op, pads=tuple((before, max(after, 0)) for before, after in op.pads)))
    return g.emit("TransposeConvolution2d", [x], output.type, constants, BiasEnabled=bool(bias), **fields)


@spells(MatMul)
def _matmul(g: Speller, node: Node, op: MatMul) -> Value:
    (x, w, *bias), output = node.inputs, node.output
    if _needs_reals(node, op):
        return g.in_reals(node)
    if w.rank > 2 or any(value.constant is None for value in node.inputs[1:]):
        if bias:
            return g.add(g.matmul(x, w), *bias, out=output.encoding)
        return g.emit("BatchMatMul", [g.of_rank(x, output.rank), g.of_rank(w, output.rank)], output.type)
    depth, columns = w.shape
    if w.type.is_per_axis:  # Older releases take several scales only in a convolution.
        pixels, filters = g.reshape(x, (1, 1, -1, depth)), g.unsqueeze(g.transpose(w, (1, 0)), (1, 2))
        return g.reshape(g.conv(pixels, filters, *bias, out=output.encoding), output.shape)
    rows = g.reshape(x, (-1, depth))
    result = output.type.with_shape((rows.shape[0], columns))
    product = g.emit("FullyConnected", [rows], result, _constants(g, node, op, w), BiasEnabled=bool(bias))
    return g.reshape(product, output.shape)


@spells(Pool)
def _pool(g: Speller, node: Node, op: Pool) -> Value:
    (x,), output = node.inputs, node.output
    counted = op.counted if op.function == "average" and op.counted and any(map(any, op.counted)) else None
    if mixes_types(node):
        return g.in_reals(node)
    if x.rank == 3:
        tall = replace(_with_unit_height(op), window=(1, *op.window), counted=counted and ((0, 0), *counted))
        return g.squeeze(g.apply(tall, g.unsqueeze(x, 1), out=output.encoding), 1)
    has_empty_windows = any(max(pad) >= taps for pad, taps in zip(op.pads, op.window, strict=True))
    if counted and (counted != op.pads or has_empty_windows):
        overhang = tuple((a - c, b - d) for (a, b), (c, d) in zip(op.pads, counted, strict=True))
        padded = g.pad(x, [(0, 0), *counted, (0, 0)])
        return g.apply(replace(op, pads=overhang, counted=None), padded, out=output.encoding)
    if has_empty_windows and op.function == "max":
        lowest = -np.inf if x.encoding.is_real else x.encoding.code_range[0]
        padded = g.pad(x, [(0, 0), *op.pads, (0, 0)], fill=lowest)
        return g.apply(replace(op, pads=((0, 0),) * len(op.pads), counted=None), padded, out=output.encoding)
    if max(op.dilations) > 1:
        raise UnsupportedError("Arm NN has no dilated pooling")
    fields = _window_fields(op, op.window) | {"PaddingMethod": "IgnoreValue" if counted else "Exclude"}
    # Arm NN drops a last window that starts past the input, and the average there is zero.
    along = zip(output.shape[1:-1], op.strides, x.shape[1:-1], op.pads, strict=True)
    dropped = [int((count - 1) * stride >= size + pad[0]) for count, stride, size, pad in along]
    shape = [size - less for size, less in zip(output.shape, [0, *dropped, 0], strict=True)]
    kind = f"Pooling{len(op.window)}d"
    pooled = g.emit(kind, [x], output.type.with_shape(shape), None, PoolType=op.function.title(), **fields)
    return g.pad(pooled, [(0, less) for less in [0, *dropped, 0]])


@spells(Resize)
def _resize(g: Speller, node: Node, op: Resize) -> Value:
    (x,), output = node.inputs, node.output
    if op.coordinates == "tf_crop_and_resize":
        raise UnsupportedError("Arm NN has no resize that crops")
    if mixes_types(node):
        return g.in_reals(node)
    if (flags := _resize_flags(op, x)) is not None:
        fields = {"TargetHeight": op.size[0], "TargetWidth": op.size[1], "DataLayout": "NHWC", **flags}
        return g.emit("Resize", [x], output.type, None, **fields)
    x = g.real(x)
    for axis, (indices, weights) in reversed(list(enumerate(_tables(op, x), 1))):
        taken = [g.gather(x, g.constant(column), axis) for column in indices.T]
        factors = weights.T.reshape(len(taken), -1, *[1] * (x.rank - 1 - axis))
        x = taken[0] if op.mode == "nearest" else reduce(g.add, map(g.mul, taken, factors))
    return g.convert(x, output.encoding)


def _tables(op: Resize, x: Value) -> list[tuple[Array, Array]]:
    return [op.table(axis, int(x.shape[axis + 1]), int(size)) for axis, size in enumerate(op.size)]


def _resize_flags(op: Resize, x: Value) -> dict[str, Any] | None:
    """The fields of the Resize layer that samples the same places, if there is one."""
    if x.rank != 4 or op.mode == "cubic" or op.antialias:
        return None

    def places(resize: Any) -> Array:
        return np.concatenate([(indices * weights).sum(-1) for indices, weights in _tables(resize, x)])

    def distance(flags: tuple[bool, bool]) -> float:
        g = Builder()
        image = g.input("image", TensorType(x.shape))
        resize_image(g, image, op.size, mode, align_corners=flags[0], half_pixel=flags[1])
        return float(np.abs(places(g.nodes[0].op) - places(op)).max())

    mode: Any = op.mode
    best = min([(False, False), (True, False), (False, True)], key=distance)
    if distance(best) > _POSITION_TOLERANCE:
        return None
    method = "NearestNeighbor" if mode == "nearest" else "Bilinear"
    return {"Method": method, "AlignCorners": best[0], "HalfPixelCenters": best[1]}
