"""What a model tells about itself."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from strop.backends.protocol import Step
from strop.graph import Expr, Quantization, TensorType


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A size that varies is the name of its symbol, or an expression over such names."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    quantization: Quantization | None

    @classmethod
    def of(cls, name: str, tensor: TensorType) -> Self:
        shape = tuple(repr(dim) if isinstance(dim, Expr) else dim for dim in tensor.shape)
        return cls(name, shape, tensor.dtype, tensor.quantization)


class Explanation(list[Step]):
    """A record per step. It prints as a table."""

    def __str__(self) -> str:
        rows = [("step", "backend", "kernel", "layers", "declined")]
        for index, step in enumerate(self):
            rows.append((str(index), step.backend, step.kernel, ", ".join(step.layers), step.declined))
        widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__
