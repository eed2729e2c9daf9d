"""The primitives of elementwise functions, on vectors. `strop.ops.numpy_math` says what each means."""

from typing import Any

from strop.backends.cpu.emit.emitter import Emitter
from strop.backends.cpu.emit.values import Var


class VectorMath:
    def __init__(self, k: Emitter) -> None:
        self.k = k

    def is_float(self, x: Var) -> bool:
        return x.is_float

    def full(self, like: Var, number: float) -> Var:
        return self.k.full(number, like.dtype, like.lanes)

    def where(self, condition: Var, x: Any, y: Any) -> Var:
        return self.k.select(condition, x, y)

    def minimum(self, x: Var, y: Var | float) -> Var:
        return self._keeping_nan(self.k.min(x, y), y)

    def maximum(self, x: Var, y: Var | float) -> Var:
        return self._keeping_nan(self.k.max(x, y), y)

    def _keeping_nan(self, result: Var, y: Var | float) -> Var:
        return self.k.select(y != y, y, result) if isinstance(y, Var) and y.is_float else result
