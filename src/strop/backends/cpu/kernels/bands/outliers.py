"""Setting aside the weights that a byte multiply-add cannot take, so that it stays exact.

Those are weights that pass int8 once their zero point is gone, and those that could overflow 16 bits.
Some instructions give 16-bit lanes, and a `Dot` adds up `span` of their results before widening them.
Whatever the data, that fits if the weights that meet in a lane are small enough in total: for uint8
data 128 of either sign, and for int8 data 255 in all. Trained weights mostly are; the rest take extra
steps of their own.
"""

from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.targets import Dot
from strop.graph import Array


@dataclass(frozen=True)
class Outliers:
    """Extra steps `starts[panel]` up to `starts[panel + 1]` each repeat one `step` of one `run`, with other weights."""

    starts: Array
    runs: Array
    steps: Array
    weights: Array


def _allowed(lanes: Array, dot: Dot) -> Array:
    """As much of the weights as fits, where those along the first axis meet in one lane. The largest are cut first."""
    kept = np.clip(lanes, -128, 127)
    if not dot.span:
        return kept
    for sign, most in ((1, 128), (-1, 128)) if dot.data.kind == "u" else ((0, 255),):
        sizes = np.maximum(sign * kept, 0) if sign else np.abs(kept)
        excess = sizes.sum(0, dtype=np.int16) - most
        crowded = np.flatnonzero(excess > 0)
        sizes, excess = sizes[:, crowded], excess[crowded]
        while len(crowded):
            largest, each = sizes.argmax(0), np.arange(len(crowded))
            cut = np.minimum(sizes[largest, each], excess)
            kept[largest, crowded] -= np.sign(kept[largest, crowded]) * cut
            sizes[largest, each] -= cut
            left = excess > cut
            crowded, sizes, excess = crowded[left], sizes[:, left], (excess - cut)[left]
    return kept


def _fitting_part(packed: Array, dot: Dot, span: int) -> Array:
    """The part that fits of [..., steps, columns, depth], whose steps go together in sets of `span`."""
    *outer, steps, columns, depth = packed.shape
    padded = np.pad(packed, [(0, 0)] * len(outer) + [(0, -steps % span), (0, 0), (0, 0)])
    lanes = padded.reshape(-1, span, 2 * columns, depth // 2).transpose(1, 3, 0, 2)
    kept = _allowed(lanes.reshape(depth // 2 * span, -1), dot).reshape(lanes.shape).transpose(2, 0, 3, 1)
    return kept.reshape(padded.shape)[..., :steps, :, :]


def split_outliers(packed: Array, dot: Dot) -> tuple[Array, Outliers]:
    """Weights as [panels, runs, steps, columns, depth], as int8 ones that fit and the steps that make up the rest."""
    packed = packed.astype(np.int16, copy=False)
    fitting = _fitting_part(packed, dot, max(dot.span, 1))
    rest = (packed - fitting).reshape(-1, *packed.shape[-2:])
    numbers = np.arange(len(rest))
    found, weights = [numbers[:0]], [rest[:0]]
    while (is_left := rest.any((1, 2))).any():
        numbers, rest = numbers[is_left], rest[is_left]
        found.append(numbers)
        weights.append(_fitting_part(rest, dot, 1))
        rest = rest - weights[-1]
    order = np.argsort(np.concatenate(found), kind="stable")
    panels, runs, steps = np.unravel_index(np.concatenate(found)[order], packed.shape[:3])
    starts = np.searchsorted(panels, np.arange(len(packed) + 1))
    return fitting.astype(np.int8), Outliers(starts, runs, steps, np.concatenate(weights)[order].astype(np.int8))
