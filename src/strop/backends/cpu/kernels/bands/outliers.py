"""Making a multiply-add with 16-bit partial sums exact, by setting aside the weights that could overflow them.

Such an instruction adds pairs of uint8-by-int8 products, and a `Dot` adds up `span` of its results before
widening them. Whatever the data, that fits 16 bits if the positive weights that meet in a lane total at
most 128, and the negative ones likewise. Trained weights mostly do; the rest take extra steps of their own.
"""

from dataclasses import dataclass

import numpy as np

from strop.graph import Array

_MOST_WEIGHT = 128


@dataclass(frozen=True)
class Outliers:
    """Extra steps `starts[panel]` up to `starts[panel + 1]` each repeat one `step` of one `run`, with other weights."""

    starts: Array
    runs: Array
    steps: Array
    weights: Array


def _allowed(lanes: Array) -> Array:
    """As much of the weights as fits, where those along the first axis meet in one lane. It takes small ones first."""
    kept = np.clip(lanes, -128, 127)
    for sign in (1, -1):
        sizes = np.maximum(sign * kept, 0)
        excess = sizes.sum(0, dtype=np.int16) - _MOST_WEIGHT
        crowded = np.flatnonzero(excess > 0)
        sizes, excess = sizes[:, crowded], excess[crowded]
        while len(crowded):
            largest, each = sizes.argmax(0), np.arange(len(crowded))
            cut = np.minimum(sizes[largest, each], excess)
            kept[largest, crowded] -= sign * cut
            sizes[largest, each] -= cut
            left = excess > cut
            crowded, sizes, excess = crowded[left], sizes[:, left], (excess - cut)[left]
    return kept


def _fitting_part(packed: Array, span: int) -> Array:
    """The part that fits of [..., steps, columns, 4], whose steps go together in sets of `span`."""
    *outer, steps, columns, _ = packed.shape
    padded = np.pad(packed, [(0, 0)] * len(outer) + [(0, -steps % span), (0, 0), (0, 0)])
    lanes = padded.reshape(-1, span, 2 * columns, 2).transpose(1, 3, 0, 2)
    kept = _allowed(lanes.reshape(2 * span, -1)).reshape(lanes.shape).transpose(2, 0, 3, 1)
    return kept.reshape(padded.shape)[..., :steps, :, :]


def split_outliers(packed: Array, span: int) -> tuple[Array, Outliers]:
    """Weights as [panels, runs, steps, columns, 4], as int8 weights that fit and the steps that make up the rest."""
    fitting = _fitting_part(packed, span)
    rest = (packed - fitting).reshape(-1, *packed.shape[-2:])
    numbers = np.arange(len(rest))
    found, weights = [numbers[:0]], [rest[:0]]
    while (is_left := rest.any((1, 2))).any():
        numbers, rest = numbers[is_left], rest[is_left]
        found.append(numbers)
        weights.append(_fitting_part(rest, 1))
        rest = rest - weights[-1]
    order = np.argsort(np.concatenate(found), kind="stable")
    panels, runs, steps = np.unravel_index(np.concatenate(found)[order], packed.shape[:3])
    starts = np.searchsorted(panels, np.arange(len(packed) + 1))
    return fitting.astype(np.int8), Outliers(starts, runs, steps, np.concatenate(weights)[order].astype(np.int8))
