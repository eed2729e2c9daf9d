"""Products with weights of a few bits, which have a scale for each block along the inner axis."""

from dataclasses import dataclass

import numpy as np

from strop.graph import ModelError, TensorType, Value
from strop.graph.conditions import same
from strop.ops.builder import Builder
from strop.ops.composite import Composite

LARGEST_STEP = 127


def unpacked(g: Builder, packed: Value, bits: int) -> Value:
    """Each byte of the last axis as its codes, lowest bits first."""
    shifted = g.elementwise("shift_right", g.unsqueeze(packed, -1), np.arange(0, 8, bits))
    return g.reshape(g.elementwise("and", shifted, 2**bits - 1), [*packed.shape[:-1], -1])


@dataclass(frozen=True)
class BlockProduct(Composite):
    """`x @ ((codes - zeros) * scales).T`.

    `codes` are uint8 [columns, blocks, bytes], packed lowest bits first; `scales` and `zeros` are real
    [columns, blocks]. With `rounds_data`, each block of `x` is first rounded to 127ths of its largest size.
    """

    bits: int
    rounds_data: bool = False

    def infer(self, x: TensorType, codes: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
        if self.bits not in (2, 4, 8) or codes.rank != 3 or codes.dtype != np.uint8:
            raise ModelError(f"{codes} does not hold blocks of codes of {self.bits} bits")
        if not x.rank or any(real.encoding.decoded != np.float32 for real in (x, scales, zeros)):
            raise ModelError(f"it needs float32 rows, scales and zeros, got {x}, {scales} and {zeros}")
        if not scales.shape == zeros.shape == codes.shape[:2]:
            raise ModelError(f"{scales} and {zeros} do not hold one number for each block of {codes}")
        same(x.shape[-1], codes.shape[1] * codes.shape[2] * (8 // self.bits), f"the inner sizes of {x} and {codes}")
        return x.with_shape((*x.shape[:-1], codes.shape[0]))

    def expand(self, g: Builder, x: Value, codes: Value, scales: Value, zeros: Value) -> Value:
        centred = g.sub(g.cast(unpacked(g, codes, self.bits), np.float32), g.unsqueeze(zeros, -1))
        weights = g.reshape(g.mul(centred, g.unsqueeze(scales, -1)), (codes.shape[0], x.shape[-1]))
        if self.rounds_data:
            blocks = g.reshape(x, (*x.shape[:-1], *centred.shape[1:]))
            largest = g.reduce("max", g.elementwise("abs", blocks), -1, keepdims=True)
            factor = g.where(g.elementwise("equal", largest, 0), 0, g.div(g.constant(float(LARGEST_STEP)), largest))
            x = g.reshape(g.mul(g.elementwise("rint", g.mul(blocks, factor)), g.div(largest, LARGEST_STEP)), x.shape)
        return g.matmul(x, g.transpose(weights, (1, 0)))
