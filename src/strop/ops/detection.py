"""Non-maximum suppression, and the post-processing of single-shot detectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.graph import FLOAT32, Array, Dim, ModelError, Node, Op, TensorType, Value
from strop.graph.conditions import at_least, same
from strop.graph.dims import maximum, minimum
from strop.ops.builder import Builder, Operand
from strop.ops.composite import Composite
from strop.ops.indexing import TopK


@dataclass(frozen=True)
class SuppressBoxes(Op):
    """For each batch and class, keeps the best box and drops those that overlap it, up to `limit` times.

    Takes boxes [batch, boxes, 4] as two opposite corners, scores [batch, classes, boxes], and three
    scalars: the intersection over union above which a box is dropped, the score above which it is
    considered, and `sigma`. Where that is positive, a kept box also scales the others' scores by
    `exp(-overlap ** 2 / (2 * sigma))`. Of equal scores the earlier box wins.

    Gives int32 indices and scores, each [batch, classes, limit], best first, filled up with -1 and 0.
    """

    limit: Dim
    keeps_equal_score: bool = False
    drops_equal_overlap: bool = False

    def infer(self, boxes: TensorType, scores: TensorType, *scalars: TensorType) -> tuple[TensorType, ...]:
        if [x.rank for x in (boxes, scores, *scalars)] != [3, 3, 0, 0, 0]:
            raise ModelError(f"it needs [batch, boxes, 4], [batch, classes, boxes] and scalars, got {boxes}, {scores}")
        if any(x.dtype != np.float32 for x in (boxes, scores, *scalars)):
            raise ModelError(f"boxes, scores and thresholds must be float32, got {boxes} and {scores}")
        same(boxes.shape[2], 4, "the coordinates of a box and 4")
        same(boxes.shape[1], scores.shape[2], "the numbers of boxes and of scores")
        at_least(self.limit, 0, "the number of boxes to keep")
        shape = (same(boxes.shape[0], scores.shape[0], "the batches of boxes and scores"), scores.shape[1], self.limit)
        return TensorType(shape, np.int32), TensorType(shape)

    def reference(self, boxes: Array, scores: Array, overlap: Array, least: Array, sigma: Array) -> tuple[Array, ...]:
        shape = (*scores.shape[:2], int(self.limit))
        indices, kept_scores = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        passes = np.greater_equal if self.keeps_equal_score else np.greater
        drops = np.greater_equal if self.drops_equal_overlap else np.greater
        for batch, label in np.ndindex(shape[:2]):
            left = np.flatnonzero(passes(scores[batch, label], least))
            values, corners = scores[batch, label, left], boxes[batch, left].T
            low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
            areas = (high - low).prod(0)
            alive = np.ones(left.size, bool)
            for rank in range(shape[2]):
                if not (candidates := np.flatnonzero(alive)).size:
                    break
                best = candidates[values[candidates].argmax()]
                indices[batch, label, rank], kept_scores[batch, label, rank] = left[best], values[best]
                sides = np.minimum(high, high[:, best, None]) - np.maximum(low, low[:, best, None])
                shared = np.maximum(sides, 0).prod(0)
                overlaps = np.where(shared > 0, shared / (areas + areas[best] - shared), 0)
                alive &= ~drops(overlaps, overlap)
                alive[best] = False
                if sigma > 0:
                    values = values * np.exp(-0.5 / sigma * overlaps * overlaps)
                    alive &= passes(values, least)
        return indices, kept_scores


def suppress_boxes(
    g: Builder, op: SuppressBoxes, boxes: Value, scores: Value, overlap: Operand, least: Operand, sigma: Operand = 0.0
) -> list[Value]:
    """Apply `op`, with thresholds that are numbers or tensors of one element."""
    scalars = [x if isinstance(x, Value) else g.constant(x, np.float32) for x in (overlap, least, sigma)]
    return g.apply_all(op, [boxes, scores, *(g.reshape(scalar, ()) for scalar in scalars)])


def count_kept(g: Builder, indices: Value) -> Value:
    """How many of `SuppressBoxes`' indices name a box, along the last axis, as int32."""
    return g.reduce("sum", g.cast(g.elementwise("greater_equal", indices, 0), np.int32), -1)


@dataclass(frozen=True)
class DetectionSettings:
    """The options of TFLite's and Arm NN's detection post-processing. `scales` are for y, x, height and width."""

    classes: int
    max_detections: int
    score_threshold: float
    iou_threshold: float
    scales: tuple[float, float, float, float]
    classes_per_detection: int = 1
    detections_per_class: int = 100
    regular_nms: bool = False


@dataclass(frozen=True)
class DetectionPostProcess(Composite):
    """Boxes [1, D, 4], classes [1, D], scores [1, D] and their count [1], all float32, with zeros in unused rows.

    `encodings` are [1, anchors, 4 or more] and `anchors` [anchors, 4], both as (y, x, height, width).
    `scores` are [1, anchors, classes], perhaps after a background column. Boxes are (top, left, bottom, right).
    """

    settings: DetectionSettings

    def infer(self, encodings: TensorType, scores: TensorType, anchors: TensorType) -> tuple[TensorType, ...]:
        settings = self.settings
        if (encodings.rank, scores.rank, anchors.rank) != (3, 3, 2):
            raise ModelError(f"boxes {encodings}, scores {scores} and anchors {anchors} do not fit")
        same(encodings.shape[0], 1, "the batch and 1")
        same(encodings.shape[1], anchors.shape[0], "the numbers of boxes and of anchors")
        background = int(scores.shape[2]) - settings.classes
        if background not in (0, 1) or min(settings.classes, settings.classes_per_detection) < 1:
            raise ModelError(f"{settings.classes} classes, {settings.classes_per_detection} a box, do not fit {scores}")
        rows = settings.max_detections * settings.classes_per_detection
        return TensorType((1, rows, 4)), TensorType((1, rows)), TensorType((1, rows)), TensorType((1,))

    def expand_node(self, g: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Scores stay quantized until few of them are left."""
        results = self.expand(g, *inputs)
        return [g.convert(result, output.encoding) for result, output in zip(results, node.outputs, strict=True)]

    def expand(self, g: Builder, encodings: Value, scores: Value, anchors: Value) -> tuple[Value, ...]:
        settings = self.settings
        boxes = _decode_boxes(g, encodings, anchors, settings.scales)
        scores = g.narrow(g.squeeze(scores, 0), 1, scores.shape[2] - settings.classes, settings.classes)
        select = _best_per_class if settings.regular_nms else _best_per_box
        indices, classes, kept_scores, count = select(g, boxes, scores, settings)

        rows = settings.max_detections * settings.classes_per_detection
        is_used = g.elementwise("greater_equal", indices, 0)
        columns = [
            g.where(g.unsqueeze(is_used, 1), g.gather(g.squeeze(boxes, 0), indices), 0),
            g.where(is_used, g.cast(classes, np.float32), 0),
            g.where(is_used, g.convert(kept_scores, FLOAT32), 0),
        ]
        spare = (0, maximum(rows - indices.shape[0], 0))
        padded = [g.unsqueeze(g.pad(column, [spare, (0, 0)][: column.rank]), 0) for column in columns]
        return *padded, g.reshape(g.cast(count, np.float32), (1,))


def detection_post_process(
    g: Builder, encodings: Value, scores: Value, anchors: Value, settings: DetectionSettings
) -> list[Value]:
    return g.apply_all(DetectionPostProcess(settings), [encodings, scores, anchors])


def _decode_boxes(g: Builder, encodings: Value, anchors: Value, scales: tuple[float, ...]) -> Value:
    centres, sizes = g.split(g.convert(anchors, FLOAT32), 1, (2, 2))
    shifts, stretches = g.split(encodings, 2, (2, 2))
    centres = g.add(g.mul(g.div(g.convert(shifts, FLOAT32), np.array(scales[:2])), sizes), centres)
    growth = g.elementwise("exp", g.div(g.convert(stretches, FLOAT32), np.array(scales[2:])))
    halves = g.mul(g.mul(growth, sizes), 0.5)
    return g.concat([g.sub(centres, halves), g.add(centres, halves)], 2)


def _suppress(g: Builder, boxes: Value, scores: Value, limit: Dim, settings: DetectionSettings) -> list[Value]:
    op = SuppressBoxes(minimum(limit, boxes.shape[1]), keeps_equal_score=True)
    scores = g.reshape(scores, (1, -1, boxes.shape[1]))
    found = suppress_boxes(g, op, boxes, scores, settings.iou_threshold, settings.score_threshold)
    return [g.reshape(part, (-1,)) for part in found]


def _best_per_box(g: Builder, boxes: Value, scores: Value, settings: DetectionSettings) -> list[Value]:
    """Suppresses by each box's best score, whatever its class. Gives each row's box, class and score, and the count."""
    best = g.reduce("max", scores, 1, out=scores.encoding)
    indices, kept_scores = _suppress(g, boxes, best, settings.max_detections, settings)
    rows, each = g.gather(scores, indices), settings.classes_per_detection
    if each == 1:
        return [indices, g.arg_reduce("max", rows, 1), kept_scores, count_kept(g, indices)]
    known = min(each, settings.classes)
    kept_scores, classes = g.apply_all(TopK(1, known), [rows])
    spare = [(0, 0), (0, each - known)]
    repeated = g.pad(g.broadcast(g.unsqueeze(indices, 1), classes.shape), spare, fill=-1)
    parts = (repeated, g.pad(classes, spare), g.pad(kept_scores, spare))
    return [*(g.reshape(part, (-1,)) for part in parts), count_kept(g, indices)]


def _best_per_class(g: Builder, boxes: Value, scores: Value, settings: DetectionSettings) -> list[Value]:
    """Suppresses within each class, and keeps the best of all. Gives what `_best_per_box` does."""
    per_class = minimum(min(settings.detections_per_class, settings.max_detections), boxes.shape[1])
    indices, kept_scores = _suppress(g, boxes, g.transpose(scores, (1, 0)), per_class, settings)
    ranked = g.where(g.elementwise("greater_equal", indices, 0), kept_scores, -np.inf)
    kept_scores, places = g.apply_all(TopK(0, minimum(settings.max_detections, ranked.shape[0])), [ranked])
    indices = g.gather(indices, places)
    return [indices, g.div(places, g.sizes(per_class)), kept_scores, count_kept(g, indices)]
