"""Operators that combine elements along axes or over windows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from strop.graph import Array, Bindings, ModelError, Node, Op, TensorType
from strop.graph.conditions import at_least
from strop.ops.movement import check_axes
from strop.ops.numpy_math import NUMPY
from strop.ops.window import Pads, Windowed


def extreme(dtype: np.dtype[Any], *, lowest: bool) -> Any:
    """The number that no other is below, or above."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if lowest else np.iinfo(dtype).max
    return not lowest if dtype.kind == "b" else -np.inf if lowest else np.inf


def _quantized_mean(node: Node, codes: Array, add_up: Callable[[Array], tuple[Array, Any]]) -> list[Array] | None:
    """`rint(float32(sum) * multiplier)` over exact integer sums, where both ends are quantized per tensor."""
    x, out = node.inputs[0], node.output
    if not (x.quantization and out.quantization) or x.type.is_per_axis or out.type.is_per_axis:
        return None
    sums, count = add_up(x.encoding.centred(codes))
    multiplier = np.asarray(x.quantization.scale / out.quantization.scale / np.asarray(count), np.float32)
    return [out.encoding.round(sums.astype(np.float32) * multiplier)]


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes stay, with size 1. On bools, `max` is "any" and `min` is "all"."""

    function: Literal["sum", "mean", "max", "min", "prod"]
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"Reduce{self.function.title()}"

    def infer(self, x: TensorType) -> TensorType:
        check_axes(self.axes, x)
        if self.function not in (("max", "min") if x.dtype.kind == "b" else ("sum", "mean", "max", "min", "prod")):
            raise ModelError(f"{x} cannot be reduced by {self.function!r}")
        return x.with_shape(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def _add_up(self, x: Array) -> tuple[Array, int]:
        count = int(np.prod([x.shape[axis] for axis in self.axes])) if self.function == "mean" else 1
        return x.sum(self.axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True), count

    def reference(self, x: Array) -> Array:
        if self.function in ("sum", "mean"):
            sums, count = self._add_up(x)
            return NUMPY.divide(np.asarray(sums), np.asarray(count, sums.dtype))
        if self.function == "prod":
            return x.prod(self.axes, keepdims=True)
        initial = extreme(x.dtype, lowest=self.function == "max")
        return getattr(x, self.function)(self.axes, keepdims=True, initial=initial)

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        exact = _quantized_mean(node, arrays[0], self._add_up) if self.function in ("sum", "mean") else None
        return exact or super().compute(node, arrays, bindings)


@dataclass(frozen=True)
class ArgReduce(Op):
    """The int64 index of the first (or last) largest or smallest element. The axis stays, with size 1."""

    function: Literal["max", "min"]
    axis: int
    last: bool = False

    @property
    def name(self) -> str:
        return f"Arg{self.function.title()}"

    def infer(self, x: TensorType) -> TensorType:
        check_axes((self.axis,), x)
        at_least(x.shape[self.axis], 1, "the length of the axis")
        return TensorType((1 if axis == self.axis else size for axis, size in enumerate(x.shape)), np.int64)

    def reference(self, x: Array) -> Array:
        find = np.argmax if self.function == "max" else np.argmin
        if self.last:
            return x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=True)
        return find(x, self.axis, keepdims=True)


@dataclass(frozen=True)
class Softmax(Op):
    """`exp(beta * x)` over its sum along an axis, or the logarithm of that."""

    axis: int
    beta: float = 1.0
    log: bool = False

    def infer(self, x: TensorType) -> TensorType:
        check_axes((self.axis,), x)
        if x.dtype.kind != "f":
            raise ModelError(f"it needs real numbers, got {x}")
        return x

    def reference(self, x: Array) -> Array:
        scaled = x * self.beta
        shifted = scaled - scaled.max(self.axis, keepdims=True, initial=-np.inf)
        if not self.log:
            return np.exp(shifted) / np.exp(shifted).sum(self.axis, keepdims=True)
        # The largest element's 1 is kept out of the sum, where it would swallow the small ones.
        others = np.where(shifted == 0, 0, np.exp(shifted)).sum(self.axis, keepdims=True)
        return shifted - np.log1p(others + ((shifted == 0).sum(self.axis, keepdims=True) - 1))


@dataclass(frozen=True)
class Normalize(Op):
    """`(x - mean) / sqrt(variance + epsilon)` over some axes; without `centre`, the mean is taken as zero.

    Layer, instance, group and RMS normalization are this, followed by a multiplication and an addition.
    """

    axes: tuple[int, ...]
    epsilon: float
    centre: bool = True

    def infer(self, x: TensorType) -> TensorType:
        check_axes(self.axes, x)
        if x.dtype.kind != "f":
            raise ModelError(f"it needs real numbers, got {x}")
        return x

    def reference(self, x: Array) -> Array:
        mean = Reduce("mean", self.axes).reference
        centred = x - mean(x) if self.centre else x.astype(np.float64)
        return centred / np.sqrt(mean(centred * centred) + self.epsilon)


@dataclass(frozen=True)
class Pool(Windowed):
    """The maximum or average of each window. Padding never wins a maximum.

    An average divides by the number of the window's elements that lie in the input or in `counted`,
    the part of `pads` that stands for zeros. The rest of `pads` is overhang.
    """

    function: Literal["max", "average"]
    window: tuple[int, ...]
    counted: Pads | None = None

    @property
    def name(self) -> str:
        return f"{self.function.title()}Pool"

    def infer(self, x: TensorType) -> TensorType:
        if self.function not in ("max", "average") or x.dtype.kind not in ("fiu" if self.function == "max" else "f"):
            raise ModelError(f"{x} cannot be pooled by {self.function!r}")
        for counted, pads in zip(self.counted or self.pads, self.pads, strict=True):
            for part, whole in zip(counted, pads, strict=True):
                at_least(whole, part, "padding")
        return x.with_shape((x.shape[0], *self.output_space(x, self.window), x.shape[-1]))

    def _add_up(self, x: Array) -> tuple[Array, Array]:
        counted = self.counted or ((0, 0),) * len(self.pads)
        space = [size + int(a + b) for size, (a, b) in zip(x.shape[1:-1], counted, strict=True)]
        overhang = tuple((a - c, b - d) for (a, b), (c, d) in zip(self.pads, counted, strict=True))
        ones = Windowed(self.strides, self.dilations, overhang).taps(np.ones((1, *space, 1), np.int32), self.window, 0)
        count = sum(seen for _, seen in ones)
        return np.asarray(sum(seen for _, seen in self.taps(x, self.window, 0))), np.maximum(count, 1)

    def reference(self, x: Array) -> Array:
        if self.function == "max":
            taps = self.taps(x, self.window, extreme(x.dtype, lowest=True))
            return functools.reduce(np.maximum, (seen for _, seen in taps))
        sums, count = self._add_up(x)
        return sums / count.astype(x.dtype)

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        exact = _quantized_mean(node, arrays[0], self._add_up) if self.function == "average" else None
        return exact or super().compute(node, arrays, bindings)
