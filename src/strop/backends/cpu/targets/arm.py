"""AArch64: Neon as in Armv8.0, and with the dot-product and matrix-multiply extensions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Emitter, Pointer, Var
from strop.backends.cpu.targets.target import Dot, Instructions, Target


class NeonInstructions(Instructions):
    def dot(self, k: Emitter, dot: Dot, sums: Var, data: Var, weights: Var) -> Var:
        if dot.sums.kind == "f" or dot.span or sums.lanes != 4:
            return super().dot(k, dot, sums, data, weights)
        if dot.depth == 4:
            return k.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums, sums, weights, data)
        return sums + k.call("llvm.aarch64.neon.smull.v4i32", sums, weights, data)

    def dot_row(
        self, k: Emitter, dot: Dot, sums: Sequence[Var], steps: Sequence[tuple[Var, Sequence[Var]]]
    ) -> list[Var]:
        if not dot.span or sums[0].lanes != 4:
            return super().dot_row(k, dot, sums, steps)
        like = k.full(0, np.int16, 8)
        partial: list[Var] = []
        for data, weights in steps:
            # Every second vector of weights is a register's upper half, which needs the data there too.
            (both,) = self.pin(k, [data])
            products = [
                k.call("llvm.aarch64.neon.smull.v8i16", like, vector, both.part(at % 2 * 8, 8))
                for at, vector in enumerate(weights)
            ]
            partial = self.pin(k, [a + b for a, b in zip(partial, products, strict=True)] if partial else products)
        pairs = [k.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", sums[0], total) for total in partial]
        return self.pin(k, [total + pair for total, pair in zip(sums, pairs, strict=True)])

    def dot_pairs(self, k: Emitter, sums: Var, rows: Var, columns: Var) -> Var:
        return k.call("llvm.aarch64.neon.smmla.v4i32.v16i8", sums, sums, rows, columns)

    def pin(self, k: Emitter, vectors: Sequence[Var]) -> list[Var]:
        return k.pin(vectors, "w") if vectors[0].lanes * vectors[0].dtype.itemsize == 16 else list(vectors)

    def round(self, k: Emitter, x: Var) -> Var:
        if x.lanes != 4:
            return super().round(k, x)
        return k.call("llvm.aarch64.neon.fcvtns.v4i32.v4f32", k.full(0, np.int32, 4), x)

    def pack(self, k: Emitter, low: Var, high: Var, dtype: np.dtype[Any]) -> Var:
        if low.lanes * low.dtype.itemsize != 16:
            return super().pack(k, low, high, dtype)
        half = k.full(0, dtype, low.lanes)
        name = f"llvm.aarch64.neon.{'sqxtun' if dtype.kind == 'u' else 'sqxtn'}.{half.suffix}"
        return k.concat([k.call(name, half, low), k.call(name, half, high)])

    def lookup(self, k: Emitter, table: Pointer, indices: Var) -> Var:
        if indices.lanes < 16:
            return self.lookup(k, table, indices.splat(16)).part(0, indices.lanes)
        found = indices
        for start in range(0, 256, 64):  # An index past these 64 entries leaves its lane as it was.
            entries = [(table + start + row).load(16) for row in range(0, 64, 16)]
            found = k.call("llvm.aarch64.neon.tbx4.v16i8", found, found, *entries, indices - start)
        return found


NEON = Target(
    name="neon",
    architecture="aarch64",
    cpu="generic",
    features=("neon",),
    vector_bytes=16,
    registers=32,
    integer_dots=(Dot.of(np.int16, np.int16, np.int32, 1),),
    instructions=NeonInstructions(),
    product_dots=tuple(
        Dot.of(np.int8, np.int8, np.int32, 2, is_fused=False, cycles=cycles, span=span)
        for span, cycles in ((2, 0.85), (4, 0.7), (8, 0.65))
    ),
    multiplies_by_lane=True,
    rounds_by_adding=True,
    extremes_keep_nan=True,
)
NEON_DOT = replace(
    NEON,
    name="neon-dot",
    features=("neon", "dotprod"),
    integer_dots=(Dot.of(np.int8, np.int8, np.int32, 4), *NEON.integer_dots),
    half_extensions=(("float16", "fullfp16"),),
    product_dots=(),
    l1_bytes=64 << 10,
)
NEON_I8MM = replace(
    NEON_DOT,
    name="neon-i8mm",
    features=(*NEON_DOT.features, "i8mm"),
    product_dots=(Dot.of(np.int8, np.int8, np.int32, 8, cycles=0.55, row_pairs=True),),
)
