"""The layers that the SSD fork of Caffe adds."""

import math
from typing import Any

import numpy as np

from strop.formats.caffe.layers import Converter
from strop.formats.caffe.net import Record
from strop.formats.protobuf import label
from strop.graph import Dim, ModelError, TensorType, UnsupportedError, Value
from strop.graph.dims import minimum, static
from strop.graph.verify import check_table
from strop.ops import normalization, rearrange
from strop.ops.builder import Builder
from strop.ops.detection import SuppressBoxes, suppress_boxes
from strop.ops.indexing import GatherND, TopK, nonzero


def _permute(g: Builder, layer: Record, x: Value) -> Value:
    order = list(layer.parameters("permute").order)
    return g.transpose(x, order + [axis for axis in range(x.rank) if axis not in order])


def _normalize(g: Builder, layer: Record, x: Value) -> Value:
    settings, pixels = layer.parameters("norm"), g.move_axis(x, 1, -1)
    scale = layer.weights(0, [1 if settings.channel_shared else int(x.shape[1])])
    axes = range(1, x.rank) if settings.across_spatial else [-1]
    total = g.add(g.reduce("sum", g.elementwise("square", pixels), axes, keepdims=True), settings.eps)
    return g.move_axis(normalization.affine(g, g.mul(pixels, g.elementwise("rsqrt", total)), scale, None), -1, 1)


def _prior_sizes(settings: Any) -> list[tuple[float, float]]:
    """The width and height in pixels of each box around one centre."""
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    if not settings.min_size or len(settings.max_size) not in (0, len(settings.min_size)):
        raise ModelError(f"min_size {settings.min_size} must not be empty, and max_size {settings.max_size} as long")
    sizes = []
    for index, side in enumerate(settings.min_size):
        squares = [side, math.sqrt(side * settings.max_size[index])] if settings.max_size else [side]
        sizes += [(square, square) for square in squares]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _prior_box(g: Builder, layer: Record, features: Value, image: Value) -> Value:
    """[1, 2, boxes * 4]: the corners of every default box as fractions of the image, then their variances."""
    settings = layer.parameters("prior_box")
    sizes, (rows, columns) = np.array(_prior_sizes(settings)), static(features.shape[2:])
    check_table(TensorType((2, rows, columns, len(sizes), 4), np.float64))
    height = settings.img_h or settings.img_size or int(image.shape[2])
    width = settings.img_w or settings.img_size or int(image.shape[3])
    steps = (settings.step_w or settings.step or width / columns, settings.step_h or settings.step or height / rows)
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)[:, :, None]
    centres = (cells + settings.offset) * steps
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1) / (width, height, width, height)
    if len(settings.variance) not in (0, 1, 4):
        raise ModelError(f"it takes one variance or four, got {settings.variance}")
    variances = np.broadcast_to(list(settings.variance) or 0.1, corners.shape)
    priors = np.stack([corners.clip(0, 1) if settings.clip else corners, variances])
    return g.constant(priors.reshape(1, 2, -1), np.float32)


def _decode(g: Builder, settings: Any, offsets: Value, priors: Value) -> Value:
    """Corners from offsets [batch, classes or 1, boxes, 4]."""
    corners, variances = rearrange.unstack(g, g.reshape(g.narrow(priors, 0, 0, 1), (2, -1, 4)), 0)
    offsets = offsets if settings.variance_encoded_in_target else g.mul(offsets, variances)
    low, high = g.split(corners, 1, (2, 2))
    sizes = g.sub(high, low)
    match label(settings, "code_type"):
        case "CORNER":
            boxes = g.add(offsets, corners)
        case "CORNER_SIZE":
            boxes = g.add(g.mul(offsets, g.concat([sizes, sizes], 1)), corners)
        case _:
            shifts, stretches = g.split(offsets, 3, (2, 2))
            centres = g.add(g.mul(shifts, sizes), g.mul(g.add(low, high), 0.5))
            halves = g.mul(g.elementwise("exp", stretches), g.mul(sizes, 0.5))
            boxes = g.concat([g.sub(centres, halves), g.add(centres, halves)], 3)
    return g.clip(boxes, 0, 1) if settings.clip else boxes


def _pick(g: Builder, rows: Value, indices: Value) -> Value:
    """`rows[i, indices[i]]` for each `i`."""
    return g.apply(GatherND(batch_dims=1), rows, g.unsqueeze(indices, -1))


def _capped(limit: int, size: Dim) -> Dim:
    return size if limit < 0 else minimum(limit, size)


def _suppress(g: Builder, settings: Any, boxes: Value, scores: Value) -> tuple[Value, Value]:
    """From boxes [lists, boxes, 4] and scores [lists, boxes], the best first; unused places score minus infinity."""
    if settings.nms_param.eta != 1:
        raise UnsupportedError(f"adaptive suppression is not supported: eta must be 1, got {settings.nms_param.eta}")
    count = _capped(settings.nms_param.top_k, scores.shape[1])
    scores, places = g.apply_all(TopK(1, count), [scores])
    boxes = _pick(g, boxes, places)
    low, high = g.split(boxes, 2, (2, 2))
    upright = g.concat([low, g.elementwise("maximum", low, high)], 2)  # An inverted box overlaps nothing.
    op = SuppressBoxes(_capped(settings.keep_top_k, count))
    thresholds = settings.nms_param.nms_threshold, settings.confidence_threshold
    kept, scores = (g.squeeze(part, 1) for part in suppress_boxes(g, op, upright, g.unsqueeze(scores, 1), *thresholds))
    return _pick(g, boxes, kept), g.where(g.elementwise("greater_equal", kept, 0), scores, -np.inf)


def _detection_output(g: Builder, layer: Record, offsets: Value, confidences: Value, priors: Value) -> Value:
    """[1, 1, detections, 7], each (image, class, score, left, top, right, bottom), by image and falling score."""
    settings, batch = layer.parameters("detection_output"), offsets.shape[0]
    count, classes = priors.shape[-1] // 4, settings.num_classes
    scores = g.move_axis(g.reshape(confidences, (batch, count, classes)), 2, 1)
    offsets = g.reshape(offsets, (batch, count, 1 if settings.share_location else classes, 4))
    boxes = _decode(g, settings, g.move_axis(offsets, 2, 1), priors)
    check_table(TensorType((classes,), np.int64))
    numbers = np.arange(classes)
    labels = g.constant(numbers[numbers != settings.background_label_id], np.int64)
    lists = (batch, labels.shape[0])
    boxes = g.broadcast(boxes, (*lists, count, 4)) if settings.share_location else g.gather(boxes, labels, 1)
    scores = g.reshape(g.gather(scores, labels, 1), (-1, count))
    boxes, scores = _suppress(g, settings, g.reshape(boxes, (-1, count, 4)), scores)

    column = (*lists, scores.shape[1], 1)
    images = g.broadcast(g.reshape(g.cast(g.iota(batch), np.float32), (batch, 1, 1, 1)), column)
    names = g.broadcast(g.reshape(g.cast(labels, np.float32), (1, -1, 1, 1)), column)
    rows = g.concat([images, names, g.reshape(scores, column), g.reshape(boxes, (*column[:3], 4))], 3)
    scores = g.reshape(scores, (batch, -1))
    scores, best = g.apply_all(TopK(1, _capped(settings.keep_top_k, scores.shape[1])), [scores])
    rows = _pick(g, g.reshape(rows, (batch, -1, 7)), best)
    used = nonzero(g, g.elementwise("greater", g.reshape(scores, (-1,)), -np.inf))
    return g.unsqueeze(g.gather(g.reshape(rows, (-1, 7)), g.squeeze(used, 1)), (0, 1))


SSD_CONVERTERS: dict[str, Converter] = {
    "DetectionOutput": _detection_output,
    "Normalize": _normalize,
    "Permute": _permute,
    "PriorBox": _prior_box,
}
