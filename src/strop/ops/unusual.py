"""Rare operators that no composition of the core ones gives."""

from dataclasses import dataclass

import numpy as np

from strop.graph import Array, ModelError, Op, TensorType
from strop.graph.conditions import same


@dataclass(frozen=True)
class Determinant(Op):
    """Of each matrix in the last two axes."""

    def infer(self, x: TensorType) -> TensorType:
        if x.rank < 2 or x.dtype.kind != "f":
            raise ModelError(f"it needs real matrices, got {x}")
        same(x.shape[-1], x.shape[-2], "the rows and columns of a matrix")
        return x.with_shape(x.shape[:-2])

    def reference(self, x: Array) -> Array:
        return np.linalg.det(x.astype(np.float64))


@dataclass(frozen=True)
class CountNgrams(Op):
    """How often each n-gram occurs along the last axis, with up to `most_skipped` tokens between its own.

    `ngrams` pairs each with its place among the `width` float32 counts.
    """

    ngrams: tuple[tuple[tuple[int, ...], int], ...]
    width: int
    most_skipped: int

    def infer(self, x: TensorType) -> TensorType:
        if x.rank < 1 or x.dtype.kind not in "iu":
            raise ModelError(f"it needs rows of integers, got {x}")
        return TensorType((*x.shape[:-1], self.width))

    def reference(self, x: Array) -> Array:
        places, counts = dict(self.ngrams), np.zeros((*x.shape[:-1], self.width), np.float32)
        gaps = range(1, min(self.most_skipped, x.shape[-1]) + 2)
        patterns = [(size, gap) for size in set(map(len, places)) for gap in (gaps if size > 1 else [1])]
        for row in np.ndindex(x.shape[:-1]):
            tokens = x[row].tolist()
            for size, gap in patterns:
                for ngram in zip(*(tokens[at * gap :] for at in range(size)), strict=False):
                    if ngram in places:
                        counts[(*row, places[ngram])] += 1
        return counts
