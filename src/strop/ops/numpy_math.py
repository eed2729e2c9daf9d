"""The primitives of elementwise functions, in NumPy. Other backends supply the same names."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.graph import Array
from strop.ops.functions import gelu_by_erf


class NumpyMath:
    """Names that are not defined here, such as `exp`, `minimum` and `where`, are NumPy's own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def is_float(self, x: Array) -> bool:
        return x.dtype.kind == "f"

    def full(self, like: Array, number: float) -> Array:
        return np.full_like(like, number)

    def erf(self, x: Array) -> Array:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)

    gelu = gelu_by_erf

    def divide(self, x: Array, y: Array) -> Array:
        """Integers are truncated towards zero; a zero divisor gives 0, and the smallest over -1 wraps."""
        return x / y if self.is_float(x) else (x - np.fmod(x, y)) // y

    def remainder(self, x: Array, y: Array) -> Array:
        """With the sign of `x`; for integers a zero divisor gives 0."""
        return np.fmod(x, y)

    def pow(self, x: Array, y: Array) -> Array:
        if self.is_float(x):
            return np.power(x, y)
        return np.where((y >= 0) | (np.abs(x) == 1), np.power(x, np.where(y < 0, y & 1, y)), 0).astype(x.dtype)

    def shift_left(self, x: Array, y: Array) -> Array:
        return np.left_shift(x, y)

    def shift_right(self, x: Array, y: Array) -> Array:
        return np.right_shift(x, y)

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        """C's conversion, except that a float saturates into an integer type and NaN becomes 0."""
        if not self.is_float(x) or np.dtype(dtype).kind not in "iu":
            return x.astype(dtype)
        info = np.iinfo(np.dtype(dtype).name)
        inside = np.where(np.isnan(x) | (x < info.min) | (x >= float(info.max + 1)), 0, x).astype(dtype)
        limits = np.array([info.min, info.max], dtype)
        return np.where(x < info.min, limits[0], np.where(x >= float(info.max + 1), limits[1], inside))


NUMPY = NumpyMath()
