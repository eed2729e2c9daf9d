"""Operands that are not known until the call, brought into the form that a register tile multiplies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Var
from strop.backends.cpu.kernels.codes import narrow_half
from strop.backends.cpu.kernels.kernel import Kernel
from strop.graph import Encoding


def as_operand(k: Kernel, parts: Sequence[Var], dtype: np.dtype[Any], depth: int = 1) -> Var:
    """`depth` vectors as one of `dtype`, with their lanes taking turns. Missing ones count as zeros."""
    zeros = k.full(0, parts[0].dtype, parts[0].lanes)
    together = k.concat([*parts, *[zeros] * (depth - len(parts))])
    if together.dtype != dtype:
        together = narrow_half(k, together, dtype) if Encoding(dtype).is_half else together.to(dtype)
    return together.shuffle(np.arange(together.lanes).reshape(depth, -1).T.ravel())
