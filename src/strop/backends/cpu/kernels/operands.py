"""Operands that are not known until the call, brought into the form that a register tile multiplies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import narrow_half, widen_half, zero_point
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.sweep import strides_of
from strop.graph import Encoding, Shape, Value


def as_operand(k: Kernel, parts: Sequence[Var], dtype: np.dtype[Any], depth: int = 1) -> Var:
    """`depth` vectors as one of `dtype`, with their lanes taking turns. Missing ones count as zeros."""
    zeros = k.full(0, parts[0].dtype, parts[0].lanes)
    together = k.concat([*parts, *[zeros] * (depth - len(parts))])
    if together.dtype != dtype:
        together = narrow_half(k, together, dtype) if Encoding(dtype).is_half else together.to(dtype)
    return together.shuffle(np.arange(together.lanes).reshape(depth, -1).T.ravel())


@dataclass(frozen=True)
class Matrices:
    """An operand of a batched product, seen with its axes in `order`, for an instruction that takes `dtype`."""

    tensor: Value
    order: Sequence[int]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape[axis] for axis in self.order)

    @property
    def strides(self) -> Shape:
        return tuple(strides_of(self.tensor.shape)[axis] for axis in self.order)

    @property
    def _zero(self) -> int:
        return 0 if self.tensor.type.is_per_axis else zero_point(self.tensor.encoding)  # Per axis, all are zero.

    @property
    def _shift(self) -> int:
        """What is taken from integer codes: their zero point, unless they stay bytes."""
        if self.dtype.itemsize > 1:
            return self._zero
        return self.tensor.encoding.code_range[0] - int(np.iinfo(self.dtype).min)

    @property
    def excess(self) -> int:
        """By how much a loaded element is above the number that it stands for."""
        return self._zero - self._shift

    @property
    def is_ready(self) -> bool:
        return self.tensor.dtype == self.dtype and not self._shift

    def matrix(self, k: Kernel, batch: Shape, index: Index) -> Pointer:
        """The matrix for one index into the broadcast leading axes."""
        start = k.input(self.tensor)
        for size, own, stride in zip(batch[::-1], self.shape[-3::-1], self.strides[-3::-1], strict=False):
            index, position = k.divmod(index, k.size(size))
            start = start + position * k.size(stride) if own != 1 else start
        return start

    def load(self, k: Kernel, source: Pointer, lanes: int, count: Index | None = None) -> Var:
        stored = source.load(lanes, count)
        if self.tensor.encoding.is_half and stored.dtype != self.dtype:
            return widen_half(k, stored)
        return stored.to(self.dtype) - self._shift if self._shift else stored.to(self.dtype)
