"""Operators that rearrange elements without computing on them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.graph import Array, Dim, ModelError, Op, RunError, Shape, TensorType, UnsupportedError
from strop.graph.conditions import at_least, same
from strop.graph.dims import bounds, minimum, product


def check_axes(axes: tuple[int, ...], tensor: TensorType) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < tensor.rank for axis in axes):
        raise ModelError(f"axes {list(axes)} do not fit {tensor}")


def moved(x: TensorType, shape: Shape) -> TensorType:
    """The type of rearranged elements, which must not be quantized per axis."""
    if x.is_per_axis:
        raise UnsupportedError(f"{x} is quantized per axis, which only Reshape and Transpose keep")
    return x.with_shape(shape)


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if x.size != product(self.shape):
            same(x.size, product(self.shape), f"the element counts of {x} and {list(self.shape)}")
        if x.quantization and (old := x.quantization.axis) is not None:
            for axis, size in enumerate(self.shape):
                if size == x.shape[old] and product(self.shape[:axis]) == product(x.shape[:old]):
                    return x.with_axis(self.shape, axis)
        return moved(x, self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape([int(size) for size in self.shape])


@dataclass(frozen=True)
class Transpose(Op):
    """Axis `i` of the result is axis `permutation[i]` of the input."""

    permutation: tuple[int, ...]
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.permutation) != list(range(x.rank)):
            raise ModelError(f"{list(self.permutation)} does not permute the axes of {x}")
        shape = tuple(x.shape[axis] for axis in self.permutation)
        if x.quantization and x.quantization.axis is not None:
            return x.with_axis(shape, self.permutation.index(x.quantization.axis))
        return x.with_shape(shape)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.permutation)


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, element `i` of the result is element `start + i * step` of the input."""

    starts: tuple[Dim, ...]
    steps: tuple[int, ...]
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if not len(self.starts) == len(self.steps) == len(self.shape) == x.rank or 0 in self.steps:
            raise ModelError(f"starts {self.starts}, steps {self.steps} and sizes {self.shape} do not fit {x}")
        for start, step, count, size in zip(self.starts, self.steps, self.shape, x.shape, strict=True):
            if (start, step, count) == (0, 1, size):
                continue
            at_least(count, 0, "a slice's length")
            taken = 1 if bounds(count)[0] > 0 else minimum(count, 1)  # An empty slice may start anywhere.
            for index in (start, start + (count - 1) * step):
                at_least(index * taken, 0, f"an index into {x}")
                at_least(size * taken, (index + 1) * taken, f"a sliced axis of {x}")
        return moved(x, self.shape)

    def reference(self, x: Array) -> Array:
        if not self.shape:
            return x
        x = x[tuple(slice(int(start), None, step) for start, step in zip(self.starts, self.steps, strict=True))]
        return x[tuple(slice(int(count)) for count in self.shape)]


@dataclass(frozen=True)
class Pad(Op):
    """Adds `(before, after)` elements to each axis. Mode `constant` takes their value as a second, scalar input."""

    pads: tuple[tuple[Dim, Dim], ...]
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"
    moves_data = True

    def infer(self, x: TensorType, fill: TensorType | None = None) -> TensorType:
        if len(self.pads) != x.rank or self.mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
            raise ModelError(f"{self.mode} padding by {self.pads} does not fit {x}")
        if fill != (x.with_shape(()) if self.mode == "constant" else None):
            raise ModelError(f"{self.mode} padding of {x} cannot take {fill} as its value")
        for (before, after), size in zip(self.pads, x.shape, strict=True):
            at_least(before, 0, "padding")
            at_least(after, 0, "padding")
            if self.mode != "constant" and (before, after) != (0, 0):
                at_least(size, 1, f"an axis under {self.mode} padding")
        return moved(x, tuple(size + before + after for size, (before, after) in zip(x.shape, self.pads, strict=True)))

    def reference(self, x: Array, fill: Array | None = None) -> Array:
        pads = [(int(before), int(after)) for before, after in self.pads]
        if not pads:
            return x
        return np.pad(x, pads, self.mode) if fill is None else np.pad(x, pads, constant_values=fill)


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    moves_data = True

    def infer(self, *inputs: TensorType) -> TensorType:
        if not inputs or any((x.rank, x.encoding) != (inputs[0].rank, inputs[0].encoding) for x in inputs):
            raise ModelError(f"it needs inputs of one rank and encoding, got {', '.join(map(str, inputs))}")
        check_axes((self.axis,), inputs[0])
        shape = list(inputs[0].shape)
        for x in inputs[1:]:
            for axis, size in enumerate(x.shape):
                joined = axis == self.axis
                shape[axis] = shape[axis] + size if joined else same(shape[axis], size, f"the sizes of axis {axis}")
        return moved(inputs[0], tuple(shape))

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def symbolic(self, *inputs: Array) -> Array:
        return self.reference(*inputs)


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        if x.rank > len(self.shape):
            raise ModelError(f"{x} cannot be broadcast to {list(self.shape)}")
        for size, wanted in zip(x.shape[::-1], self.shape[::-1], strict=False):
            if size != 1:
                same(size, wanted, f"sizes broadcast from {x} to {list(self.shape)}")
        for wanted in self.shape:
            at_least(wanted, 0, "a size")
        return moved(x, self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, [int(size) for size in self.shape])


def checked_indices(indices: Array, size: int) -> Array:
    """Indices in `range(size)`, where negative ones count from the end."""
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise RunError(f"index {outside.flat[0]} is outside an axis of {size} elements")
    return np.where(indices < 0, indices.astype(np.int64) + size, indices).astype(np.intp)


@dataclass(frozen=True)
class Gather(Op):
    """NumPy's `take` along an axis."""

    axis: int
    moves_data = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axes((self.axis,), x)
        if indices.dtype.kind not in "iu":
            raise ModelError(f"indices must be integers, got {indices}")
        return moved(x, x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def reference(self, x: Array, indices: Array) -> Array:
        return np.asarray(np.take(x, checked_indices(indices, x.shape[self.axis]), self.axis), x.dtype)
