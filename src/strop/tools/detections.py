"""Boxes, classes and scores, recognised among a detector's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

Box = tuple[float, float, float, float]
# Boxes as [left, top, right, bottom], classes and scores, with a row for each candidate.
Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]
# Two boxes of one class are the same object when their intersection is this much of their union.
SAME_OBJECT = 0.45


@dataclass(frozen=True)
class Detection:
    """An object. `box` is its left, top, right and bottom: as shares of the model's input, until it is `placed`."""

    index: int
    label: str
    score: float
    box: Box

    def placed(self, window: Box, size: tuple[int, int]) -> "Detection":
        """In the pixels of a picture of that (width, height), of which the model saw the part in `window`."""
        corner, opposite = np.reshape(window, (2, 2))
        corners = np.sort(np.clip(corner + np.reshape(self.box, (2, 2)) * (opposite - corner), 0, size), axis=0)
        return replace(self, box=tuple(corners.ravel().round(1).tolist()))


def find_detections(
    outputs: Mapping[str, np.ndarray], labels: Sequence[str] | None = None, threshold: float = 0.5
) -> list[Detection] | None:
    """The first item's detections, best first, from real-valued outputs; None if they are not a known detector's."""
    candidates = (
        _post_processed(list(outputs.values())) or _caffe_rows(outputs) or _boxes_and_scores(outputs, threshold)
    )
    if candidates is None:
        return None
    names = dict(enumerate(labels or ()))
    found = [
        Detection(int(index), names.get(int(index), str(int(index))), float(score), tuple(box.tolist()))
        for box, index, score in zip(*candidates, strict=True)
        if score >= threshold and np.isfinite([*box, index]).all()
    ]
    return sorted(found, key=lambda detection: -detection.score)


def _post_processed(outputs: Sequence[np.ndarray]) -> Candidates | None:
    """TFLite's and Arm NN's detection post-processing: boxes, classes, scores and a count."""
    if len(outputs) != 4:
        return None
    # TensorFlow 1 exports them in that order, and TensorFlow 2 as scores, boxes, count and classes.
    for order in ((0, 1, 2, 3), (1, 3, 0, 2)):
        boxes, classes, scores, count = (outputs[index] for index in order)
        if boxes.shape == (*scores.shape, 4) == (*classes.shape, 4) and scores.ndim == 2 and count.size == 1:
            valid = np.arange(scores.shape[1]) < count.item()
            return boxes[0, valid][:, [1, 0, 3, 2]], classes[0, valid], scores[0, valid]
    return None


def _caffe_rows(outputs: Mapping[str, np.ndarray]) -> Candidates | None:
    """Caffe's DetectionOutput: rows of item, class, score and box."""
    rows = next(iter(outputs.values()))
    if len(outputs) != 1 or rows.ndim != 4 or rows.shape != (1, 1, rows.shape[2], 7):
        return None
    rows = rows[0, 0][rows[0, 0, :, 0] == 0]
    return rows[:, 3:], rows[:, 1], rows[:, 2]


def _boxes_and_scores(outputs: Mapping[str, np.ndarray], threshold: float) -> Candidates | None:
    """An SSD that ends before suppression: decoded "boxes", and "scores" by class, with the background first."""
    if outputs.keys() != {"boxes", "scores"}:
        return None
    boxes, scores = outputs["boxes"], outputs["scores"]
    if scores.ndim != 3 or scores.shape[2] < 2 or boxes.shape != (*scores.shape[:2], 4) or not len(boxes):
        return None
    if (boxes[..., 2:] < boxes[..., :2]).any():  # These are offsets from anchors that the file does not hold.
        return None
    from strop.ops.detection import SuppressBoxes

    suppress = SuppressBoxes(limit=boxes.shape[1], keeps_equal_score=True)
    settings = map(np.array, (SAME_OBJECT, threshold, 0.0))
    with np.errstate(all="ignore"):
        (kept,), (kept_scores,) = suppress.reference(boxes[:1], scores[:1, :, 1:].swapaxes(1, 2), *settings)
    classes, ranks = np.nonzero(kept >= 0)
    return boxes[0, kept[classes, ranks]], classes + 1, kept_scores[classes, ranks]
