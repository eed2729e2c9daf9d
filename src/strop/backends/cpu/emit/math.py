"""The primitives of elementwise functions, on vectors. `strop.ops.numpy_math` says what each means.

A primitive raises `NotImplementedError` for a dtype that it does not serve.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.backends.cpu.emit.doubles import DOUBLES
from strop.backends.cpu.emit.emitter import Emitter
from strop.backends.cpu.emit.transcendental import APPROXIMATIONS, gelu
from strop.backends.cpu.emit.values import Var


class VectorMath:
    """Names that are not defined here, such as `exp`, are the float32 `APPROXIMATIONS` and the float64 `DOUBLES`.

    `rounds` says that the processor has instructions that round floats to whole numbers, and
    `keeps_nan` that its minimum and maximum give NaN if either operand is.
    """

    def __init__(self, k: Emitter, *, rounds: bool = False, keeps_nan: bool = False) -> None:
        self.k, self._rounds, self._keeps_nan = k, rounds, keeps_nan

    def __getattr__(self, name: str) -> Callable[..., Var]:
        if name not in APPROXIMATIONS:
            raise AttributeError(name)
        return partial(self._approximate, name)

    def _approximate(self, name: str, *operands: Var) -> Var:
        if operands[0].dtype == np.float64 and name in DOUBLES:
            return DOUBLES[name](self, *operands)
        if operands[0].dtype != np.float32:
            raise NotImplementedError(f"there is no kernel for {name} of {operands[0].dtype}")
        return APPROXIMATIONS[name].emit(self, *self.k.alike(*operands))

    def gelu(self, x: Var) -> Var:
        if x.dtype != np.float32:
            raise NotImplementedError(f"there is no kernel for gelu of {x.dtype}")
        return gelu(self, x)

    def is_float(self, x: Var) -> bool:
        return x.is_float

    def full(self, like: Var, number: float) -> Var:
        return self.k.full(number, like.dtype, like.lanes)

    def where(self, condition: Var, x: Any, y: Any) -> Var:
        return self.k.select(condition, x, y)

    def minimum(self, x: Var, y: Var | float) -> Var:
        return self._extreme("minimum", self.k.min, x, y)

    def maximum(self, x: Var, y: Var | float) -> Var:
        return self._extreme("maximum", self.k.max, x, y)

    def _extreme(self, name: str, plain: Callable[[Any, Any], Var], x: Var, y: Var | float) -> Var:
        if x.is_float and self._keeps_nan:
            return self.k.intrinsic(name, x, y)
        return self.k.select(y != y, y, plain(x, y)) if isinstance(y, Var) and y.is_float else plain(x, y)

    def abs(self, x: Var) -> Var:
        if x.is_float:
            return self.k.intrinsic("fabs", x)
        return x if x.dtype.kind == "u" else self.k.max(x, -x)

    def copysign(self, size: Var | float, sign: Var) -> Var:
        return self.k.intrinsic("copysign", size, sign)

    def sqrt(self, x: Var) -> Var:
        return self.k.intrinsic("sqrt", x)

    def rint(self, x: Var) -> Var:
        if self._rounds:
            return self.k.intrinsic("rint", x)
        # Without the instruction LLVM would call the C library. From this size on, floats are whole.
        whole, size = 2.0 ** np.finfo(x.dtype).nmant, self.abs(x)
        return self.where(size < whole, self.copysign((size + whole) - whole, x), x)

    def floor(self, x: Var) -> Var:
        if self._rounds:
            return self.k.intrinsic("floor", x)
        nearest = self.rint(x)
        return self.where(nearest > x, nearest - 1, nearest)

    def ceil(self, x: Var) -> Var:
        return self.k.intrinsic("ceil", x) if self._rounds else -self.floor(-x)

    def trunc(self, x: Var) -> Var:
        return self.k.intrinsic("trunc", x) if self._rounds else self.copysign(self.floor(self.abs(x)), x)

    def _safe_divisor(self, y: Var) -> Var:
        """1 in place of the divisors at which the processor traps."""
        return self.where((y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0, 1, y)

    def divide(self, x: Var, y: Var) -> Var:
        if x.is_float:
            return x / y
        quotient = self.where(y == 0, 0, x // self._safe_divisor(y))
        return self.where(y == -1, -x, quotient) if y.dtype.kind == "i" else quotient

    def remainder(self, x: Var, y: Var) -> Var:
        return self._approximate("fmod", x, y) if x.is_float else x % self._safe_divisor(y)

    def pow(self, x: Var, y: Var) -> Var:
        if x.is_float:
            return self._approximate("pow", x, y)
        carry = [self.full(x, 1), x, self.abs(y)]
        for _ in self.k.range(8 * x.dtype.itemsize, carry=carry):
            result, square, bits = carry
            carry[:] = self.where((bits & 1) != 0, result * square, result), square * square, bits >> 1
        return self.where((y >= 0) | (self.abs(x) == 1), carry[0], 0)

    def _is_shift(self, y: Var) -> Var:
        if y.dtype.kind == "b":
            raise NotImplementedError("bools cannot be shifted")
        return y.view(f"u{y.dtype.itemsize}") < 8 * y.dtype.itemsize

    def shift_left(self, x: Var, y: Var) -> Var:
        return self.where(self._is_shift(y), x << y, 0)

    def shift_right(self, x: Var, y: Var) -> Var:
        return self.where(self._is_shift(y), x >> y, x >> 8 * x.dtype.itemsize - 1 if x.dtype.kind == "i" else 0)

    def cast(self, x: Var, dtype: DTypeLike) -> Var:
        new = np.dtype(dtype)
        if not x.is_float or new.kind not in "iu":
            return x.to(new)
        limits = np.iinfo(new.name)
        if new.itemsize < 4:  # The limits are exact as floats.
            clamped = self.k.min(self.k.max(self.where(x != x, 0, x), limits.min), limits.max)
            return clamped.to(np.int32).to(new)
        above = x >= float(limits.max + 1)
        inside = self.where(above | (x != x), 0, self.k.max(x, float(limits.min)))
        return self.where(above, int(limits.max), inside.to(new))
