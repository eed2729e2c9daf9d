"""Fourier transforms. A complex number is a last axis of 2; a real one is a last axis of 1."""

from dataclasses import dataclass

import numpy as np

from strop.graph import Array, Dim, ModelError, Op, TensorType, Value
from strop.graph.conditions import at_least, same
from strop.graph.dims import maximum, minimum
from strop.ops.builder import Builder, positive_axis


@dataclass(frozen=True)
class Fft(Op):
    """The discrete Fourier transform of `length` points along the second-last axis. The inverse divides by `length`.

    A `onesided` spectrum holds only the first `length // 2 + 1` bins, and its inverse is real.
    """

    length: Dim
    inverse: bool = False
    onesided: bool = False

    @property
    def bins(self) -> Dim:
        return self.length // 2 + 1 if self.onesided else self.length

    def infer(self, x: TensorType) -> TensorType:
        if x.rank < 2 or x.shape[-1] not in (1, 2) or x.dtype.kind != "f":
            raise ModelError(f"it needs real numbers with a last axis of 1 or 2, got {x}")
        at_least(self.length, 1, "the length of a Fourier transform")
        same(x.shape[-2], self.bins if self.inverse else self.length, "the given and the needed number of points")
        parts = 1 if self.inverse and self.onesided else 2
        return x.with_shape((*x.shape[:-2], self.length if self.inverse else self.bins, parts))

    def reference(self, x: Array) -> Array:
        points = x[..., 0].astype(np.complex128)
        if x.shape[-1] == 2:
            points.imag = x[..., 1]
        if self.inverse and self.onesided:
            return np.fft.irfft(points, int(self.length))[..., None]
        result = np.fft.ifft(points) if self.inverse else np.fft.fft(points)[..., : int(self.bins)]
        return np.stack([result.real, result.imag], -1)


def fft(
    g: Builder, x: Value, axis: int = -2, length: Dim | None = None, *, inverse: bool = False, onesided: bool = False
) -> Value:
    """Transform any axis but the last, after cutting it or padding it with zeros to suit `length`."""
    axis = positive_axis(axis, x.rank)
    if axis == x.rank - 1:
        raise ModelError(f"the last axis of {x.type} holds real and imaginary parts, and cannot be transformed")
    size = x.shape[axis]
    if length is None:
        length = 2 * (size - 1) if inverse and onesided else size
    op = Fft(length, inverse, onesided)
    needed = op.bins if inverse else length
    cut = g.narrow(x, axis, 0, minimum(size, needed))
    padded = g.pad(cut, [(0, maximum(needed - size, 0) if at == axis else 0) for at in range(x.rank)])
    return g.move_axis(g.apply(op, g.move_axis(padded, axis, -2)), -2, axis)


def frames(g: Builder, x: Value, axis: int, length: Dim, step: Dim) -> Value:
    """Replace an axis by two: every whole frame of `length` elements, `step` apart."""
    count = maximum((x.shape[axis] - length) // step + 1, 0)
    starts = g.mul(g.unsqueeze(g.iota(count), 1), g.sizes(step))
    return g.gather(x, g.add(starts, g.iota(length)), axis)
