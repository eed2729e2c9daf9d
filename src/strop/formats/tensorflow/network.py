"""TensorFlow's convolutions, pools, normalizations and image operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.formats.tensorflow.call import Attributes, Converter, integers, pairs
from strop.graph import Dim, ModelError, UnsupportedError, Value
from strop.graph.dims import minimum, product
from strop.ops import Builder, normalization, rearrange
from strop.ops.detection import SuppressBoxes, count_kept, suppress_boxes
from strop.ops.resize import resize_image
from strop.ops.window import reach, same_pads


class Layout:
    """Moves a node's tensors and per-axis attributes from its `data_format` to channels-last, and back."""

    def __init__(self, g: Builder, node: Attributes) -> None:
        self.g, self.node = g, node
        self.axis = 1 if node.choice("data_format", ("NHWC", "NDHWC", "NCHW", "NCDHW")).startswith("NC") else -1

    def inward(self, x: Value) -> Value:
        return self.g.move_axis(x, self.axis, -1)

    def outward(self, x: Value) -> Value:
        return self.g.move_axis(x, -1, self.axis)

    def spatial(self, per_axis: Sequence[Any], neutral: Any, what: str) -> list[Any]:
        """The entries for spatial axes. Those for the batch and the channels must be `neutral`."""
        if len(per_axis) < 3 or per_axis[0] != neutral or per_axis[self.axis] != neutral:
            raise UnsupportedError(f"{what} {list(per_axis)} must leave the batch and the channels alone")
        return list(per_axis[2:] if self.axis == 1 else per_axis[1:-1])

    def steps(self, name: str, rank: int) -> list[int]:
        return self.spatial(self.node.get(name, None) or [1] * rank, 1, name)

    def padding(self) -> str | list[tuple[int, int]]:
        if (kind := self.node.choice("padding", ("VALID", "SAME", "EXPLICIT"))) != "EXPLICIT":
            return kind.lower()
        flat = self.node.get("explicit_paddings")
        return self.spatial(list(zip(flat[::2], flat[1::2], strict=True)), (0, 0), "explicit_paddings")


def _conv(g: Builder, node: Attributes, x: Value, w: Value) -> Value:
    """Filters are [*window, input channels / groups, output channels]."""
    layout = Layout(g, node)
    x = layout.inward(x)
    if node.op == "DepthwiseConv2dNative":
        groups, w = int(w.shape[-2]), g.reshape(w, [*w.shape[:-2], 1, product(w.shape[-2:])])
    else:
        groups = x.shape[-1] // int(w.shape[-2]) if isinstance(x.shape[-1], int) else 1
    strides, dilations = layout.steps("strides", x.rank), layout.steps("dilations", x.rank)
    w = g.move_axis(w, -1, 0)
    return layout.outward(g.conv(x, w, strides=strides, dilations=dilations, padding=layout.padding(), groups=groups))


def _conv_transpose(g: Builder, node: Attributes, sizes: Value, w: Value, x: Value) -> Value:
    """The gradient of a convolution whose input has `sizes`. Filters are [*window, output channels, input channels]."""
    layout, shape, window = Layout(g, node), g.dims(sizes), w.shape[:-2]
    x = layout.inward(x)
    space = shape if len(shape) == len(window) else shape[2:] if layout.axis == 1 else shape[1:-1]
    if len(shape) == x.rank and isinstance(shape[layout.axis], int) and shape[layout.axis] != w.shape[-2]:
        raise UnsupportedError(f"filters {w.type} for {shape[layout.axis]} channels need groups, which it cannot have")
    strides, dilations = layout.steps("strides", x.rank), layout.steps("dilations", x.rank)
    forward: Any = layout.padding()
    if isinstance(forward, str):
        forward = same_pads(space, window, strides, dilations) if forward == "same" else [(0, 0)] * len(window)
    along = zip(x.shape[1:-1], space, window, strides, dilations, forward, strict=True)
    pads: list[tuple[Dim, Dim]] = [
        (before, (old - 1) * stride + reach(taps, gap) - before - new)
        for old, new, taps, stride, gap, (before, _) in along
    ]
    w = g.move_axis(w, -2, 0)
    return layout.outward(g.conv(x, w, strides=strides, dilations=dilations, padding=pads, transposed=True))


def _padded_conv(g: Builder, node: Attributes, x: Value, pads: Value, w: Value) -> Value:
    return _conv(g, node, g.pad(x, pairs(g, pads), node.choice("mode", ("REFLECT", "SYMMETRIC")).lower()), w)


def _resized_conv(g: Builder, node: Attributes, x: Value, size: Value, pads: Value, w: Value) -> Value:
    resized = resize_image(g, x, g.dims(size), "linear", align_corners=node.get("resize_align_corners", False))
    return _padded_conv(g, node, resized, pads, w)


def _pool(g: Builder, node: Attributes, x: Value, window: Value | None = None, steps: Value | None = None) -> Value:
    layout = Layout(g, node)
    sizes = layout.spatial(integers(window, "the window") if window else node.get("ksize"), 1, "ksize")
    strides = layout.spatial(integers(steps, "the strides") if steps else node.get("strides"), 1, "strides")
    function = "max" if node.op.startswith("Max") else "average"
    return layout.outward(g.pool(function, layout.inward(x), sizes, strides=strides, padding=layout.padding()))


def _bias_add(g: Builder, node: Attributes, x: Value, bias: Value) -> Value:
    return g.add(x, normalization.along(g, bias, x, Layout(g, node).axis))


def _batch_norm(
    g: Builder, node: Attributes, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> Value:
    layout, epsilon = Layout(g, node), node.get("epsilon", 1e-4)
    x = layout.inward(x)
    if node.get("is_training", True):  # The batch's own statistics; Keras writes layer normalization this way too.
        return layout.outward(normalization.layer_norm(g, x, scale, bias, axes=range(x.rank - 1), epsilon=epsilon))
    return layout.outward(normalization.batch_norm(g, x, mean, variance, scale, bias, epsilon=epsilon))


def _global_batch_norm(
    g: Builder, node: Attributes, x: Value, mean: Value, variance: Value, bias: Value, scale: Value
) -> Value:
    factor = scale if node.get("scale_after_normalization") else None
    return normalization.batch_norm(g, x, mean, variance, factor, bias, epsilon=node.get("variance_epsilon"))


def _local_response(g: Builder, node: Attributes, x: Value) -> Value:
    radius = node.get("depth_radius", 5)
    settings = {"alpha": node.get("alpha", 1.0), "beta": node.get("beta", 0.5), "bias": node.get("bias", 1.0)}
    return normalization.local_response_norm(g, x, radius, radius, **settings)


def _matmul(g: Builder, node: Attributes, x: Value, w: Value) -> Value:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    x, w = (g.move_axis(v, -1, -2) if node.get(flag, False) else v for v, flag in zip((x, w), flags, strict=True))
    return g.matmul(x, w)


def _softmax(g: Builder, node: Attributes, x: Value) -> Value:
    return g.softmax(x, log=node.op == "LogSoftmax")


def _resize(g: Builder, node: Attributes, x: Value, size: Value) -> Value:
    flags = {"align_corners": node.get("align_corners", False), "half_pixel": node.get("half_pixel_centers", False)}
    if node.op == "ResizeBilinear":
        return resize_image(g, g.cast(x, np.float32), g.dims(size), "linear", **flags)
    return resize_image(g, x, g.dims(size), "nearest", **flags)


def _by_blocks(move: Callable[[Builder, Value, int], Value]) -> Converter:
    def convert(g: Builder, node: Attributes, x: Value) -> Value:
        layout = Layout(g, node)
        return layout.outward(move(g, layout.inward(x), node.get("block_size")))

    return convert


def _through_batch(move: Callable[..., Value]) -> Converter:
    def convert(g: Builder, node: Attributes, x: Value, *rest: Value) -> Value:
        block = integers(rest[0], "the block's shape") if node.op.endswith("ND") else [node.get("block_size")] * 2
        return move(g, x, block, pairs(g, rest[-1]))

    return convert


def _suppress(g: Builder, node: Attributes, boxes: Value, scores: Value, most: Value, *thresholds: Value) -> Value:
    if boxes.rank != 2:
        raise ModelError(f"boxes must be [count, 4], got {boxes.type}")
    overlap = thresholds[0] if thresholds else node.get("iou_threshold", 0.5)
    least = thresholds[1] if len(thresholds) > 1 else -np.inf
    op = SuppressBoxes(minimum(g.dims(most)[0], boxes.shape[0]))
    kept = g.reshape(suppress_boxes(g, op, g.unsqueeze(boxes, 0), g.unsqueeze(scores, (0, 1)), overlap, least)[0], [-1])
    return g.narrow(kept, 0, 0, g.dims(count_kept(g, kept))[0])


NETWORK: dict[str, Converter] = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), _conv),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _conv_transpose),
    **dict.fromkeys(("AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D", "MaxPoolV2"), _pool),
    **dict.fromkeys(("BiasAdd", "BiasAddV1"), _bias_add),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matmul),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor"), _resize),
    **dict.fromkeys(("SpaceToBatch", "SpaceToBatchND"), _through_batch(rearrange.space_to_batch)),
    **dict.fromkeys(("BatchToSpace", "BatchToSpaceND"), _through_batch(rearrange.batch_to_space)),
    **dict.fromkeys(("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3"), _suppress),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "BatchNormWithGlobalNormalization": _global_batch_norm,
    "DepthToSpace": _by_blocks(rearrange.depth_to_space),
    "FusedPadConv2D": _padded_conv,
    "FusedResizeAndPadConv2D": _resized_conv,
    "LRN": _local_response,
    "SpaceToDepth": _by_blocks(rearrange.space_to_depth),
}
