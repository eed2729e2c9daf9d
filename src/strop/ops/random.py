"""Random numbers."""

import math
import secrets
from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.graph import Array, ModelError, Op, Shape, TensorType, Value
from strop.graph.conditions import at_least
from strop.graph.dims import static
from strop.ops.builder import Builder
from strop.ops.indexing import Cumulative
from strop.ops.noise import draw, key_of
from strop.ops.numpy_math import NUMPY


@dataclass(frozen=True)
class Random(Op):
    """float32 numbers, uniform in [0, 1) or standard normal.

    With a `seed`, every call gives the same numbers, so that no result depends on an earlier call.
    """

    distribution: Literal["uniform", "normal"]
    shape: Shape
    seed: int | None = None
    is_pure = False

    @property
    def name(self) -> str:
        return f"Random{self.distribution.title()}"

    def infer(self) -> TensorType:
        if self.distribution not in ("uniform", "normal"):
            raise ModelError(f"the distribution must be 'uniform' or 'normal', got {self.distribution!r}")
        for size in self.shape:
            at_least(size, 0, "a size")
        return TensorType(self.shape)

    def reference(self) -> Array:
        shape = static(self.shape)
        key = key_of(secrets.randbits(64) if self.seed is None else self.seed)
        return draw(NUMPY, self.distribution, np.arange(math.prod(shape), dtype=np.uint32), key).reshape(shape)


def multinomial(g: Builder, logits: Value, count: int, seed: int | None = None) -> Value:
    """`count` int64 classes drawn for each row of [batch, classes] unnormalized log-probabilities."""
    if logits.rank != 2:
        raise ModelError(f"the logits must be [batch, classes], got {logits.type}")
    totals = g.apply(Cumulative("sum", 1), g.softmax(g.cast(logits, np.float32)))
    draws = g.mul(g.apply(Random("uniform", (logits.shape[0], count), seed)), g.slice(totals, {1: (-1, None, 1)}))
    passed = g.elementwise("less_equal", g.unsqueeze(g.slice(totals, {1: (0, -1, 1)}), 1), g.unsqueeze(draws, 2))
    return g.reduce("sum", g.cast(passed, np.int64), 2)
