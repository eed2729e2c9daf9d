"""The target record, and the portable form of each instruction that targets may do better."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.backends.cpu.emit import Emitter, Pointer, Var

SEGMENT_BYTES = 16
"""Packing and interleaving work within parts of a vector of this size."""


@dataclass(frozen=True)
class Dot:
    """A multiply-add: each lane of the sums gains `depth` products of neighbouring data and weight elements."""

    data: np.dtype[Any]
    weights: np.dtype[Any]
    sums: np.dtype[Any]
    depth: int
    is_fused: bool = True
    """False where multiplying and adding are separate instructions."""
    cycles: float = 0.5
    """Per vector, at full rate."""
    span: int = 0
    """If not zero, products from this many steps are added in 16 bits, which the weights must not overflow."""
    row_pairs: bool = False
    """Whether the instruction multiplies two rows by two columns."""

    @staticmethod
    def of(data: DTypeLike, weights: DTypeLike, sums: DTypeLike, depth: int, **options: Any) -> Dot:
        return Dot(np.dtype(data), np.dtype(weights), np.dtype(sums), depth, **options)


FLOAT32_DOT = Dot.of(np.float32, np.float32, np.float32, 1)
FLOAT64_DOT = Dot.of(np.float64, np.float64, np.float64, 1)


class Instructions:
    """The meaning of the special instructions, in IR that compiles for any processor."""

    def dot(self, k: Emitter, dot: Dot, sums: Var, data: Var, weights: Var) -> Var:
        if dot.sums.kind == "f" and dot.depth == 1:
            return k.fma(data, weights, sums)
        if dot.sums.kind == "f":  # Pairs of bfloat16, which is the upper half of a float32.
            a, b = data.view(np.uint32), weights.view(np.uint32)
            sums = k.fma((a & 0xFFFF0000).view(dot.sums), (b & 0xFFFF0000).view(dot.sums), sums)
            return k.fma((a << 16).view(dot.sums), (b << 16).view(dot.sums), sums)
        products = data.to(dot.sums) * weights.to(dot.sums)
        parts = [products.shuffle(range(start, products.lanes, dot.depth)) for start in range(dot.depth)]
        return sums + sum(parts[1:], parts[0])

    def pin(self, k: Emitter, vectors: Sequence[Var]) -> list[Var]:
        """Keep code in the order written. Left alone, LLVM loads ahead and regroups sums until a full tile spills."""
        return list(vectors)

    def dot_pairs(self, k: Emitter, sums: Var, rows: Var, columns: Var) -> Var:
        """Sums (0, 0), (0, 1), (1, 0) and (1, 1) of two rows and two columns of eight int8 each."""
        halves = np.arange(16).reshape(2, 8)
        data, weights = rows.shuffle(halves[[0, 0, 1, 1]].ravel()), columns.shuffle(halves[[0, 1, 0, 1]].ravel())
        return Instructions.dot(self, k, Dot.of(np.int8, np.int8, np.int32, 8), sums, data, weights)

    def dot_row(
        self, k: Emitter, dot: Dot, sums: Sequence[Var], steps: Sequence[tuple[Var, Sequence[Var]]]
    ) -> list[Var]:
        """One row of a register tile, for one step or up to `dot.span`: each step's data and vectors of weights."""
        for data, weights in steps:
            sums = [
                self.dot(k, dot, total, data.part(0, vector.lanes), vector)
                for total, vector in zip(sums, weights, strict=True)
            ]
        return list(sums)

    def round(self, k: Emitter, x: Var) -> Var:
        """float32 to int32, ties to even. Exact below 2**22; larger numbers keep their sign and stay large."""
        shift = 1.5 * 2**23  # Adding it leaves the rounded integer in the low bits.
        clamped = k.min(k.max(x, -(2.0**22)), 2.0**22)
        return (clamped + shift).view(np.int32) - int(np.float32(shift).view(np.int32))

    def to_bfloat16(self, k: Emitter, x: Var) -> Var:
        """The bits of the nearest bfloat16, ties to even."""
        bits = x.view(np.uint32)
        return k.select(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(np.uint16)

    def with_bfloat16(self) -> Instructions:
        """These, on a processor with the target's extension for that dtype."""
        return self

    def pack(self, k: Emitter, low: Var, high: Var, dtype: np.dtype[Any]) -> Var:
        """Two vectors of signed integers, saturated to half their width, alternating by segment."""
        limits, both = np.iinfo(dtype), k.concat([low, high])
        narrow = k.min(k.max(both, int(limits.min)), int(limits.max)).to(dtype)
        return narrow.shuffle(packed_order(range(low.lanes), range(low.lanes, both.lanes), low.dtype.itemsize))

    def lookup(self, k: Emitter, table: Pointer, indices: Var) -> Var:
        """`table[index]` for each uint8 lane. The table is as `arrange_table` left it."""
        lanes = k.local(np.uint8, indices.lanes)
        lanes.store(indices)
        for lane in k.range(indices.lanes):
            (lanes + lane).store((table + (lanes + lane).load()).load())
        return lanes.load(indices.lanes)

    def arrange_table(self, table: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return table


def packed_order(low: Sequence[int], high: Sequence[int], itemsize: int) -> list[int]:
    """Where `pack` puts the lanes of its two operands, given a label for each."""
    width = SEGMENT_BYTES // itemsize
    return [lane for at in range(0, len(low), width) for part in (low, high) for lane in part[at : at + width]]


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    """As an LLVM triple begins; empty for that of the machine that compiles."""
    cpu: str
    features: tuple[str, ...]
    """LLVM's names for all that the code may use. A processor that lacks one cannot run it."""
    vector_bytes: int
    registers: int
    integer_dots: tuple[Dot, ...]
    """Fastest first. The last takes int16 operands."""
    instructions: Instructions
    product_dots: tuple[Dot, ...] = ()
    """Faster still, but only for whole register tiles, and not always: those with a `span` or on `row_pairs`."""
    half_extensions: tuple[tuple[str, str], ...] = ()
    """A precision that some of its processors multiply in, and the feature that those have."""
    half_dots: tuple[Dot, ...] = ()
    multiplies_by_lane: bool = False
    """Whether one operand of a multiply-add can be a lane of a register, so that no broadcast is needed."""
    converts_float16: bool = True
    rounds_floats: bool = True
    extremes_keep_nan: bool = False
    """Whether a float minimum or maximum that gives NaN for either operand is one instruction."""
    rounds_by_adding: bool = False
    """Whether an addition and a truncation beat converting to integers and narrowing with saturation."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, dtype: DTypeLike = np.float32) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize

    def for_precision(self, precision: str, available: Collection[str]) -> Target:
        """This target with the instructions for a half precision, if they are among the available features."""
        feature = dict(self.half_extensions).get(precision)
        if feature is None or feature not in available:
            return self
        instructions = self.instructions
        if precision == "float16":
            dot = Dot.of(np.float16, np.float16, np.float16, 1)
        else:
            from ml_dtypes import bfloat16

            dot = Dot.of(bfloat16, bfloat16, np.float32, 2)
            instructions = instructions.with_bfloat16()
        return replace(self, features=(*self.features, feature), half_dots=(dot,), instructions=instructions)

    def emulated(self) -> Target:
        """This target's tiles and lane orders in portable instructions, for tests on a machine that lacks it."""
        portable = replace(self, architecture="", cpu="", features=(), instructions=Instructions())
        return replace(portable, converts_float16=False, rounds_floats=False, extremes_keep_nan=False)
