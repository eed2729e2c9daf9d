"""Resampling the spatial axes of a channels-last tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strop.graph import Array, Dim, Encoding, ModelError, Op, Shape, TensorType, UnsupportedError, Value
from strop.graph.conditions import at_least
from strop.graph.dims import minimum
from strop.graph.verify import check_table
from strop.ops.builder import Builder
from strop.ops.numpy_math import NUMPY

MODES = ("nearest", "linear", "cubic")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
# ONNX divides by output / input where TensorFlow multiplies by input / output. In float32 the two
# pick different neighbours at ties, so TensorFlow's conventions are listed apart, as "step_*".
COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
    *("step_asymmetric", "step_align_corners", "step_half_pixel", "step_centres"),
)
_LARGEST_WINDOW = 2**16


@dataclass(frozen=True)
class Resize(Op):
    """[batch, *space, channels] to [batch, *size, channels], one axis after another. Attributes are ONNX's.

    `scales` replaces `size / space` in the coordinates. `region` holds a (start, end) per axis, as
    fractions, for `tf_crop_and_resize`, which gives `outside` where it leaves the input.
    """

    size: Shape
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    scales: tuple[float, ...] | None = None
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    region: tuple[tuple[float, float], ...] | None = None
    outside: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        for given, known in ((self.mode, MODES), (self.coordinates, COORDINATES), (self.rounding, ROUNDINGS)):
            if given not in known:
                raise UnsupportedError(f"{given!r} is not one of {', '.join(known)}")
        per_axis = [item for item in (self.size, self.scales, self.region) if item is not None]
        if any(len(item) != x.rank - 2 for item in per_axis):
            raise ModelError(f"size {self.size}, scales {self.scales} and region {self.region} do not fit {x}")
        if not all(0 < scale < math.inf for scale in self.scales or ()):
            raise ModelError(f"scales must be finite and positive, got {self.scales}")
        if not np.isfinite(self.region or 0).all():
            raise ModelError(f"the region must be finite, got {self.region}")
        if self.mode != "nearest" and x.dtype.kind != "f":
            raise ModelError(f"{self.mode} interpolation needs real numbers, got {x}")
        for old, new in zip(x.shape[1:-1], self.size, strict=True):
            at_least(new, 0, "an output size")
            if not isinstance(old, int) or old == 0:
                at_least(old, minimum(new, 1), "a resized axis")
        return x.with_shape((x.shape[0], *self.size, x.shape[-1]))

    def _scale(self, axis: int, old: Any, new: Any) -> Any:
        return self.scales[axis] if self.scales else new / old

    def position(self, m: Any, axis: int, at: Any, old: Any, new: Any) -> Any:
        """Where output elements `at` lie in the input. They and both lengths are float32 operands of `m`."""
        scale, spans = self._scale(axis, old, new), m.maximum(new - 1, 1)
        match self.coordinates:
            case "half_pixel":
                return (at + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (old * scale)) + (at + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return m.where(new > 1, (at + 0.5) / scale - 0.5, m.full(at, 0))
            case "align_corners":
                return at * (old - 1) / spans
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "step_asymmetric":
                return at * (old / new)
            case "step_align_corners":
                return at * ((old - 1) / spans)
            case "step_half_pixel":
                return (at + 0.5) * (old / new) - 0.5
            case "step_centres":
                return (at + 0.5) * (old / new)
        start, end = self.region[axis] if self.region else (0.0, 1.0)
        spread = start * (old - 1) + at * (end - start) * (old - 1) / spans
        return m.where(new > 1, spread, 0.5 * (start + end) * (old - 1))

    def is_outside(self, m: Any, axis: int, at: Any, old: Any, new: Any) -> Any:
        """Whether a crop's output elements `at` lie outside the input. Arguments are as for `position`."""
        position = self.position(m, axis, at, old, new)
        return (position < 0) | (position > old - 1)

    def outside_table(self, axis: int, old: int, new: int) -> Array:
        return self.is_outside(NUMPY, axis, np.arange(new, dtype=np.float32), np.float32(old), np.float32(new))

    def reach(self, axis: int, old: Dim, new: Dim) -> int:
        """How many input elements on each side of a position have a weight; 0 for `nearest`."""
        radius = MODES.index(self.mode)
        if not self.antialias or not radius or new == 0:
            return radius
        reach = math.ceil(radius / min(self.scales[axis] if self.scales else int(new) / int(old), 1))
        if reach > _LARGEST_WINDOW:
            raise UnsupportedError(f"antialiasing over {reach:,} elements is past the limit of {_LARGEST_WINDOW:,}")
        return reach

    def taps(self, m: Any, axis: int, at: Any, old: Any, new: Any, reach: int) -> list[tuple[Any, Any]]:
        """(index, weight) of each input element that makes up output elements `at`. Indices are whole floats."""

        def clamped(index: Any) -> Any:
            return m.minimum(m.maximum(index, 0), old - 1)

        position = self.position(m, axis, at, old, new)
        below = m.floor(position)
        if self.mode == "nearest":
            rest = position - below
            rises = {"round_prefer_floor": rest > 0.5, "round_prefer_ceil": rest >= 0.5, "ceil": rest > 0}
            index = m.where(rises[self.rounding], below + 1, below) if self.rounding in rises else below
            return [(clamped(index), m.full(at, 1))]
        indices = [below + offset for offset in range(1 - reach, reach + 1)]
        squeeze = m.minimum(m.full(at, 1) * self._scale(axis, old, new), 1) if self.antialias else 1
        weights = [self._weight(m, m.abs(index - position) * squeeze) for index in indices]
        if self.exclude_outside:
            pairs = zip(indices, weights, strict=True)
            weights = [m.where(index == clamped(index), weight, m.full(at, 0)) for index, weight in pairs]
        if self.exclude_outside or self.antialias:
            total = sum(weights[1:], weights[0])
            weights = [weight / m.where(total == 0, m.full(at, 1), total) for weight in weights]
        return list(zip(map(clamped, indices), weights, strict=True))

    def _weight(self, m: Any, distance: Any) -> Any:
        if self.mode == "linear":
            return m.maximum(1 - distance, 0)
        a = self.cubic_a
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = a * (distance - 1) * (distance - 2) * (distance - 2)
        return m.where(distance <= 1, near, m.where(distance < 2, far, m.full(distance, 0)))

    def table(self, axis: int, old: int, new: int) -> tuple[Array, Array]:
        """Indices and float32 weights along one axis, each [new, taps]."""
        reach = self.reach(axis, old, new)
        check_table(TensorType((new, max(2 * reach, 1))))
        at, lengths = np.arange(new, dtype=np.float32), (np.float32(old), np.float32(new))
        with np.errstate(all="ignore"):
            indices, weights = zip(*self.taps(NUMPY, axis, at, *lengths, reach), strict=True)
            inside = np.clip(np.stack(indices, -1).astype(np.intp), 0, old - 1)
        return inside, np.stack(weights, -1).astype(np.float32)

    def reference(self, x: Array) -> Array:
        space, size = x.shape[1:-1], [int(new) for new in self.size]
        if 0 in size:
            return np.empty((x.shape[0], *size, x.shape[-1]), x.dtype)
        beyond = np.zeros((), bool)
        for axis, (old, new) in reversed(list(enumerate(zip(space, size, strict=True)))):
            indices, weights = self.table(axis, old, new)
            along = (new,) + (1,) * (len(space) - axis)
            taken = (np.take(x, column, axis + 1) for column in indices.T)
            if self.mode == "nearest":
                x = next(taken)
            else:
                x = np.asarray(sum(part * weight.reshape(along) for part, weight in zip(taken, weights.T, strict=True)))
            if self.coordinates == "tf_crop_and_resize":
                beyond = beyond | self.outside_table(axis, old, new).reshape(along)
        return np.where(beyond, NUMPY.cast(np.asarray(self.outside), x.dtype), x) if beyond.any() else x


def resize(g: Builder, x: Value, op: Resize, *, out: Encoding | None = None) -> Value:
    """Apply `op`, keeping the encoding of `x` by default. Plain integers are interpolated and then truncated.

    To resize the first or last axis too, give `x` an axis of size 1 at each end.
    """
    if op.mode == "nearest" or x.encoding.is_real:
        return g.apply(op, x, out=out or x.encoding)
    return g.cast(g.apply(op, g.cast(x, np.float32)), x.dtype)


def resize_image(
    g: Builder,
    x: Value,
    size: Sequence[Dim],
    mode: Literal["nearest", "linear"],
    *,
    align_corners: bool = False,
    half_pixel: bool = False,
    out: Encoding | None = None,
) -> Value:
    """Resize as TensorFlow, TFLite and Arm NN do, by their two flags."""
    if align_corners and half_pixel:
        raise ModelError("a resize can align corners or use half-pixel centres, but not both")
    centred = "step_centres" if mode == "nearest" else "step_half_pixel"
    coordinates = "step_align_corners" if align_corners else centred if half_pixel else "step_asymmetric"
    rounding = "round_prefer_ceil" if align_corners else "floor"
    return resize(g, x, Resize(tuple(size), mode, coordinates, rounding), out=out)
