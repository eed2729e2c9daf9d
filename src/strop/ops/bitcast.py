"""Reading a tensor's bytes as another dtype."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.graph import Array, ModelError, Op, TensorType, Value
from strop.graph.conditions import same
from strop.ops.builder import Builder


@dataclass(frozen=True)
class Bitcast(Op):
    """A narrower dtype adds a last axis for the pieces of each element, and a wider one takes that axis away."""

    dtype: np.dtype[Any]
    moves_data = True

    def infer(self, x: TensorType) -> TensorType:
        old, new = x.dtype.itemsize, self.dtype.itemsize
        if old >= new:
            return TensorType(x.shape if old == new else (*x.shape, old // new), self.dtype)
        if not x.rank:
            raise ModelError(f"{x} is too small to be read as {self.dtype}")
        same(x.shape[-1], new // old, f"the last size of {x} and the pieces of one {self.dtype}")
        return TensorType(x.shape[:-1], self.dtype)

    def reference(self, x: Array) -> Array:
        shape = self.infer(TensorType(x.shape, x.dtype)).shape
        return x.ravel().view(self.dtype).reshape([int(size) for size in shape])


def bitcast(g: Builder, x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else g.apply(Bitcast(np.dtype(dtype)), x)
