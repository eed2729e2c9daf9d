"""The primitives of elementwise functions, in OpenCL C. `NumpyMath` says what each one means."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.backends.gpu.language import BOOL, Code, Var
from strop.ops.functions import gelu_by_erf


class OpenclMath:
    """Names that are not defined here, such as `exp`, `erf` and `rint`, are OpenCL's own."""

    def __init__(self, k: Code) -> None:
        self.k = k

    def __getattr__(self, name: str) -> Callable[..., Var]:
        return partial(self.k.call, name)

    def is_float(self, x: Var) -> bool:
        return x.dtype.kind == "f"

    def full(self, like: Var, number: float) -> Var:
        return self.k.number(number, like.dtype, like.lanes)

    def where(self, condition: Var, first: Any, second: Any) -> Var:
        return self.k.select(condition, first, second)

    def abs(self, x: Var) -> Var:
        return self.k.call("fabs", x) if self.is_float(x) else self.where(x < 0, -x, x)

    gelu = gelu_by_erf

    def maximum(self, x: Var, y: Any) -> Var:
        """NaN wins, which it does not in `fmax`."""
        if x.dtype == BOOL:
            return x | y
        larger = self.where(x < y, y, x)
        return self.where(y != y, y, larger) if isinstance(y, Var) and self.is_float(x) else larger

    def minimum(self, x: Var, y: Any) -> Var:
        if x.dtype == BOOL:
            return x & y
        smaller = self.where(x > y, y, x)
        return self.where(y != y, y, smaller) if isinstance(y, Var) and self.is_float(x) else smaller

    def _divide_integers(self, x: Var, y: Var, symbol: str, by_minus_one: Any) -> Var:
        """Neither a zero divisor nor the smallest number over -1 reaches the hardware."""
        is_minus_one = y == -1 if x.dtype.kind == "i" else self.k.number(False, BOOL)
        a, b = self.k.alike(x, self.where((y == 0) | is_minus_one, 1, y))
        return self.where(y == 0, 0, self.where(is_minus_one, by_minus_one, a.like(f"{a} {symbol} {b}")))

    def divide(self, x: Var, y: Var) -> Var:
        return x / y if self.is_float(x) else self._divide_integers(x, y, "/", -x)

    def remainder(self, x: Var, y: Var) -> Var:
        return self.k.call("fmod", x, y) if self.is_float(x) else self._divide_integers(x, y, "%", 0)

    def pow(self, x: Var, y: Var) -> Var:
        if self.is_float(x):
            return self.k.call("pow", x, y)
        x, y = self.k.alike(x, y)
        result, base, exponent = self.full(x, 1), x.like(x.name), self.abs(y)
        for _ in self.k.loop(0, 8 * x.dtype.itemsize):
            result.assign(self.where((exponent & 1) != 0, result * base, result))
            base.assign(base * base)
            exponent.assign(exponent.like(f"{exponent} >> 1"))
        return self.where((y >= 0) | (self.abs(x) == 1), result, 0)

    def _shift(self, x: Var, y: Var, symbol: str) -> Var:
        """OpenCL takes the count modulo the width; NumPy shifts everything out."""
        if x.dtype == BOOL:
            return self._shift(x.to(np.int8), y.to(np.int8), symbol).to(BOOL)
        a, b = self.k.alike(x, y)
        emptied = self.where(a < 0, -1, self.full(a, 0)) if symbol == ">>" else 0
        return self.where((b >= 0) & (b < 8 * x.dtype.itemsize), a.like(f"{a} {symbol} {b}"), emptied)

    def shift_left(self, x: Var, y: Var) -> Var:
        return self._shift(x, y, "<<")

    def shift_right(self, x: Var, y: Var) -> Var:
        return self._shift(x, y, ">>")

    def cast(self, x: Var, dtype: DTypeLike) -> Var:
        wanted = np.dtype(dtype)
        if not self.is_float(x) or wanted.kind not in "iu":
            return x.to(wanted)
        # Spelled out, since some drivers' saturating conversions mishandle NaN and the upper limit.
        info = np.iinfo(wanted.name)
        is_low, is_high = x < info.min, x >= info.max + 1
        inside = self.where(is_low | is_high | (x != x), 0, x).to(wanted)
        return self.where(is_low, info.min, self.where(is_high, info.max, inside))
