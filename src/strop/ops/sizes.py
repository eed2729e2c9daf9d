"""Operators that carry sizes into tensors and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from strop.graph import Array, Bindings, Dim, Expr, ModelError, Node, Op, RunError, TensorType
from strop.graph.conditions import at_least
from strop.graph.dims import bounds


@dataclass(frozen=True)
class Sizes(Op):
    """A small integer tensor whose elements are symbolic sizes."""

    elements: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    def reference(self) -> Array:
        return np.array(self.elements, np.int64).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class BindSizes(Op):
    """Gives one new symbol to each element of an integer tensor. It has no outputs."""

    symbols: tuple[Expr, ...]
    is_pure = False

    @property
    def defines(self) -> tuple[Expr, ...]:
        return self.symbols

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        if x.dtype.kind not in "iu" or x.size != len(self.symbols):
            raise ModelError(f"{len(self.symbols)} sizes cannot be read from {x}")
        return ()

    @cached_property
    def _ranges(self) -> list[tuple[str, int, int]]:
        return [(str(symbol.name), *bounds(symbol)) for symbol in self.symbols]

    def bind(self, sizes: Array, bindings: Bindings) -> None:
        for at, (name, low, high) in enumerate(self._ranges):
            if not low <= (size := sizes.item(at)) <= high:
                if low >= 0:
                    raise RunError(f"a size must be between {low} and {high}, got {size}")
                size = max(low, min(size, high))  # Formats write "to the end" as a huge number.
            bindings[name] = size

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        self.bind(arrays[0], bindings)
        return []


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on."""

    length: Dim
    dtype: np.dtype[Any]

    def infer(self) -> TensorType:
        at_least(self.length, 0, "a length")
        return TensorType((self.length,), self.dtype)

    def reference(self) -> Array:
        return np.arange(int(self.length)).astype(self.dtype)
