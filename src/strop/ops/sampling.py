"""Reading channels-last images at positions that data give: warps and regions of interest."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.graph import Array, Dim, ModelError, Op, RunError, TensorType, Value
from strop.graph.conditions import at_least, same
from strop.ops.builder import Builder
from strop.ops.movement import checked_indices
from strop.ops.normalization import along

_CUBIC_A = -0.75
MOST_SAMPLES_A_SIDE = 2**11
_MOST_NEIGHBOURS = 2**10  # Each is several nodes, and their number is exponential in the rank.


def _cubic_weight(g: Builder, distance: Value, *, is_near: bool) -> Value:
    if is_near:
        return g.add(g.mul(g.sub(g.mul(distance, _CUBIC_A + 2), _CUBIC_A + 3), g.elementwise("square", distance)), 1)
    return g.mul(g.mul(g.sub(distance, 1), g.elementwise("square", g.sub(distance, 2))), _CUBIC_A)


def _reflected(g: Builder, position: Value, last: Value, about_centres: bool) -> Value:
    margin = 0.0 if about_centres else 0.5
    span = g.add(last, 2 * margin)
    folded = g.elementwise("floor_mod", g.add(position, margin), g.clip(g.mul(span, 2), 1))
    return g.sub(g.sub(span, g.elementwise("abs", g.sub(folded, span))), margin)


def _taps(
    g: Builder, position: Value, size: Dim, mode: str, padding: str, about_centres: bool
) -> list[tuple[Value, Value]]:
    """The index and the weight of each element that a position draws on, along one axis."""
    last = g.cast(g.sizes(size - 1), position.dtype)
    if mode == "nearest":
        position = _reflected(g, position, last, about_centres) if padding == "reflection" else position
        taps = [(g.elementwise("rint", position), g.constant(1, position.dtype))]
    else:
        below = g.elementwise("floor", position)
        rest, taps = g.sub(position, below), []
        for offset in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
            distance = g.elementwise("abs", g.sub(rest, offset))
            weight = g.sub(1, distance) if mode == "linear" else _cubic_weight(g, distance, is_near=offset in (0, 1))
            taps.append((g.add(below, offset), weight))
    results = []
    for index, weight in taps:
        wanted = _reflected(g, index, last, about_centres) if padding == "reflection" else index
        inside = g.elementwise("minimum", g.relu(wanted), last)
        kept = g.where(g.elementwise("equal", inside, index), weight, 0) if padding == "zeros" else weight
        results.append((g.cast(inside, np.int64), kept))
    return results


def sample(
    g: Builder, x: Value, positions: Sequence[Value], mode: str, padding: str, *, about_centres: bool = False
) -> Value:
    """[batch, *space, channels] at positions in elements, one [batch, ...] tensor per axis, as [batch, ..., channels].

    `mode` is nearest, linear or cubic. Beyond the image lie `zeros`, its `border` or its `reflection`, which is about
    its edges or `about_centres` of its outermost elements.
    """
    batch, *space, channels = x.shape
    rows = g.cast(g.reshape(x, [-1, channels]), positions[0].dtype)
    per_axis = [_taps(g, at, size, mode, padding, about_centres) for at, size in zip(positions, space, strict=True)]
    if (count := math.prod(map(len, per_axis))) > _MOST_NEIGHBOURS:
        raise ModelError(f"blending {count:,} neighbours of each position is past the limit of {_MOST_NEIGHBOURS:,}")
    total = None
    for taps in itertools.product(*per_axis):
        row, share = along(g, g.iota(batch), positions[0], 0), None
        for (index, weight), size in zip(taps, space, strict=True):
            row, share = g.add(g.mul(row, g.sizes(size)), index), g.mul(share, weight) if share else weight
        assert share is not None
        part = g.mul(g.gather(rows, row), g.unsqueeze(share, -1))
        total = g.add(total, part) if total else part
    assert total is not None
    return total


@dataclass(frozen=True)
class RegionPool(Op):
    """Takes images, regions [count, 4] as (left, top, right, bottom) and each one's batch index.

    Divides each region into `size` cells, and gives [count, *size, channels].
    """

    size: tuple[int, int]

    def infer(self, x: TensorType, regions: TensorType, batches: TensorType) -> TensorType:
        if (x.rank, regions.rank, batches.rank) != (4, 2, 1) or x.dtype.kind != "f" or batches.dtype.kind not in "iu":
            raise ModelError(f"it needs images, regions and their batch indices, got {x}, {regions} and {batches}")
        same(regions.shape[1], 4, "the coordinates of a region and 4")
        for size in (*self.size, *x.shape[1:3]):
            at_least(size, 1, "a height or width")
        return x.with_shape(
            (same(regions.shape[0], batches.shape[0], "the numbers of regions"), *self.size, x.shape[3])
        )

    def pool(self, image: Array, region: Array) -> Array:
        raise NotImplementedError

    def reference(self, x: Array, regions: Array, batches: Array) -> Array:
        if not np.isfinite(regions).all():
            raise RunError("a region's corners must be finite")
        result = np.empty((len(regions), *self.size, x.shape[3]), x.dtype)
        for at, batch in enumerate(checked_indices(batches, len(x))):
            result[at] = self.pool(x[batch], regions[at])
        return result


@dataclass(frozen=True)
class RoiPool(RegionPool):
    """The largest element of each cell, whose edges are rounded outwards; zero where it is empty."""

    def pool(self, image: Array, region: Array) -> Array:
        corners = np.trunc(region + np.copysign(0.5, region))
        cuts = []
        for cells, start, end, size in zip(self.size, corners[1::-1], corners[:1:-1], image.shape, strict=False):
            edges = np.arange(cells + 1, dtype=np.float32) * np.float32(max(end - start + 1, 1) / cells)
            low, high = (np.clip(side + start, 0, size).astype(int) for side in (np.floor(edges), np.ceil(edges)))
            cuts.append(list(map(slice, low[:-1], high[1:])))
        zeros = np.zeros(image.shape[2], image.dtype)
        cells_by_row = ((image[rows, columns] for columns in cuts[1]) for rows in cuts[0])
        return np.array([[cell.max((0, 1)) if cell.size else zeros for cell in row] for row in cells_by_row])


@dataclass(frozen=True)
class RoiAlign(RegionPool):
    """Combines `samples` by `samples` bilinear samples in each cell; with 0, about one per element.

    `max` takes the largest of the samples' weighted terms, as ONNX does.
    """

    mode: Literal["avg", "max"]
    samples: int
    half_pixel: bool

    def _taps(self, cells: int, start: float, end: float, size: int) -> tuple[Array, Array]:
        """Indices and weights along one axis, each [cells, 2 * samples]."""
        length = (end - start if self.half_pixel else max(end - start, 1)) / cells
        count = self.samples if self.samples > 0 else max(math.ceil(length), 0)
        if cells * count > MOST_SAMPLES_A_SIDE:
            raise RunError(f"a region needs {cells * count:,} samples a side; the limit is {MOST_SAMPLES_A_SIDE:,}")
        at = start - 0.5 * self.half_pixel + length * (np.arange(cells)[:, None] + (np.arange(count) + 0.5) / count)
        inside = np.clip(at, 0, size - 1)
        below, is_near = inside.astype(np.intp), (at >= -1) & (at <= size)
        weights = np.hstack([(1 - inside + below) * is_near, (inside - below) * is_near])
        return np.hstack([below, np.minimum(below + 1, size - 1)]), weights.astype(np.float32)

    def pool(self, image: Array, region: Array) -> Array:
        rows, row_weights = self._taps(self.size[0], region[1], region[3], image.shape[0])
        columns, column_weights = self._taps(self.size[1], region[0], region[2], image.shape[1])
        if not (rows.size and columns.size):
            return np.zeros((), image.dtype)
        weights = row_weights[:, :, None, None, None] * column_weights[:, :, None]
        terms = image[rows[:, :, None, None], columns] * weights
        return terms.max((1, 3)) if self.mode == "max" else terms.sum((1, 3)) * 4 / (rows.shape[1] * columns.shape[1])
