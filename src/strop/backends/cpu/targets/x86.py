"""x86-64: AVX2 and AVX-512, with and without the VNNI dot products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Emitter, Pointer, Var
from strop.backends.cpu.targets.target import Dot, Instructions, Target

# LLVM's names by vector size, where they follow no rule.
_IRREGULAR = {
    "pmadd.wd": ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "pmadd.ub.sw": ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "pshuf.b": ("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"),
}


def _intrinsic(name: str, like: Var) -> str:
    names = _IRREGULAR.get(name, (f"sse2.{name}.128", f"avx2.{name}", f"avx512.{name}.512"))
    return "llvm.x86." + names[(16, 32, 64).index(like.dtype.itemsize * like.lanes)]


@dataclass(frozen=True)
class X86Instructions(Instructions):
    """Each takes vectors of 16 bytes up to `widest`, and leaves other sizes to the portable form."""

    widest: int
    has_vnni: bool
    permutes_bytes: bool = False
    rounds_bfloat16: bool = False

    def _fits(self, x: Var) -> bool:
        return x.dtype.itemsize * x.lanes in (16, 32, self.widest)

    def dot(self, k: Emitter, dot: Dot, sums: Var, data: Var, weights: Var) -> Var:
        if dot.sums.kind == "f" and dot.depth == 2 and self._fits(sums):
            return self._dot_bfloat16(k, sums, data, weights)
        if dot.sums.kind == "f" or dot.span or not self._fits(sums):
            return super().dot(k, dot, sums, data, weights)
        if self.has_vnni:
            name = "vpdpbusd" if dot.depth == 4 else "vpdpwssd"
            return k.call(f"llvm.x86.avx512.{name}.{32 * sums.lanes}", sums, sums, data, weights)
        return sums + k.call(_intrinsic("pmadd.wd", sums), sums, data, weights)

    def _dot_bfloat16(self, k: Emitter, sums: Var, data: Var, weights: Var) -> Var:
        # The vector language holds bfloat16 as integers, but this intrinsic wants LLVM's own type.
        kind, name = f"<{data.lanes} x bfloat>", f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}"
        a, b = (k.pure(f"bitcast {x} to {kind}", x.dtype, x.lanes).ref for x in (data, weights))
        k.declarations.add(f"declare {sums.type} @{name}({sums.type}, {kind}, {kind})")
        return k.pure(f"call {sums.type} @{name}({sums}, {kind} {a}, {kind} {b})", sums.dtype, sums.lanes)

    def with_bfloat16(self) -> Instructions:
        return replace(self, rounds_bfloat16=True)

    def to_bfloat16(self, k: Emitter, x: Var) -> Var:
        if not self.rounds_bfloat16 or x.lanes not in (8, 16):
            return super().to_bfloat16(k, x)
        kind, name = f"<{x.lanes} x bfloat>", f"llvm.x86.avx512bf16.cvtneps2bf16.{32 * x.lanes}"
        k.declarations.add(f"declare {kind} @{name}({x.type})")
        rounded = k.pure(f"call {kind} @{name}({x})", np.dtype(np.uint16), x.lanes)
        return k.pure(f"bitcast {kind} {rounded.ref} to {rounded.type}", rounded.dtype, x.lanes)

    def pin(self, k: Emitter, vectors: Sequence[Var]) -> list[Var]:
        return k.pin(vectors, "v") if self._fits(vectors[0]) else list(vectors)

    def dot_row(
        self, k: Emitter, dot: Dot, sums: Sequence[Var], steps: Sequence[tuple[Var, Sequence[Var]]]
    ) -> list[Var]:
        if not self._fits(sums[0]):
            return super().dot_row(k, dot, sums, steps)
        if dot.is_fused:
            return self.pin(k, super().dot_row(k, dot, sums, steps))
        if dot.span:
            ones = k.full(1, np.int16, 2 * sums[0].lanes)
            pairs = [
                [k.call(_intrinsic("pmadd.ub.sw", ones), ones, data, x) for x in weights] for data, weights in steps
            ]
            operands = [(sum(column[1:], column[0]), ones) for column in zip(*pairs, strict=True)]
        else:
            ((data, weights),) = steps
            operands = [(data, vector) for vector in weights]
        # All products and then all sums keep more pipes busy than taking turns.
        products = self.pin(k, [k.call(_intrinsic("pmadd.wd", sums[0]), sums[0], *pair) for pair in operands])
        return self.pin(k, [total + product for total, product in zip(sums, products, strict=True)])

    def round(self, k: Emitter, x: Var) -> Var:
        if not self._fits(x):
            return super().round(k, x)
        zeros = k.full(0, np.int32, x.lanes)
        if x.lanes == 16:
            every_lane, current_mode = k.full(-1, np.int16), k.full(4, np.int32)
            return k.call("llvm.x86.avx512.mask.cvtps2dq.512", zeros, x, zeros, every_lane, current_mode)
        return k.call("llvm.x86.avx.cvt.ps2dq.256" if x.lanes == 8 else "llvm.x86.sse2.cvtps2dq", zeros, x)

    def pack(self, k: Emitter, low: Var, high: Var, dtype: np.dtype[Any]) -> Var:
        if not self._fits(low):
            return super().pack(k, low, high, dtype)
        name = {"int16": "packssdw", "int8": "packsswb", "uint8": "packuswb"}[dtype.name]
        return k.call(_intrinsic(name, low), k.full(0, dtype, 2 * low.lanes), low, high)

    def arrange_table(self, table: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        if self.permutes_bytes:
            return table
        # Each row of 16 holds its difference from the row before it, within either half of the table.
        rows = table.reshape(2, 8, 16).copy()
        rows[:, 1:] ^= table.reshape(2, 8, 16)[:, :-1]
        return rows.ravel()

    def lookup(self, k: Emitter, table: Pointer, indices: Var) -> Var:
        if indices.lanes < (fewest := 64 if self.permutes_bytes else 16):
            return self.lookup(k, table, indices.splat(fewest)).part(0, indices.lanes)
        if self.permutes_bytes:
            low, high = (
                k.call(
                    "llvm.x86.avx512.vpermi2var.qi.512",
                    indices,
                    (table + at).load(64),
                    indices,
                    (table + at + 64).load(64),
                )
                for at in (0, 128)
            )
            return k.select(indices.view(np.int8) < 0, high, low)
        # A byte shuffle gives zero for a negative index, so only the rows up to an index's own contribute.
        index = (indices & 127).view(np.int8)
        halves = [k.full(0, np.int8, indices.lanes)] * 2
        for row in range(8):
            for half in range(2):
                entries = (table + 128 * half + 16 * row).view(np.int8).load(16).splat(indices.lanes)
                halves[half] = halves[half] ^ k.call(_intrinsic("pshuf.b", index), index, entries, index - 16 * row)
        return k.select(indices.view(np.int8) < 0, halves[1], halves[0]).view(np.uint8)


_VNNI_DOTS = (Dot.of(np.uint8, np.int8, np.int32, 4), Dot.of(np.int16, np.int16, np.int32, 2))

# Without VNNI the 8-bit multiply-add saturates at 16 bits, so operands are widened unless the weights are small.
AVX2 = Target(
    name="avx2",
    architecture="x86_64",
    cpu="x86-64",
    features=("avx2", "fma", "f16c", "bmi2"),
    vector_bytes=32,
    registers=16,
    integer_dots=(Dot.of(np.int16, np.int16, np.int32, 2, is_fused=False, cycles=0.625),),
    product_dots=tuple(
        Dot.of(np.uint8, np.int8, np.int32, 4, is_fused=False, cycles=cycles, span=span)
        for span, cycles in ((1, 1.045), (2, 0.85), (4, 0.76))
    ),
    instructions=X86Instructions(32, has_vnni=False),
)
AVX2_VNNI = replace(
    AVX2,
    name="avx2-vnni",
    features=(*AVX2.features, "avxvnni"),
    integer_dots=_VNNI_DOTS,
    product_dots=(),
    instructions=X86Instructions(32, has_vnni=True),
    l2_bytes=1 << 20,
)
AVX512 = replace(
    AVX2,
    name="avx512",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    vector_bytes=64,
    registers=32,
    instructions=X86Instructions(64, has_vnni=False),
    half_extensions=(("bfloat16", "avx512bf16"),),
    l2_bytes=1 << 20,
)
AVX512_VNNI = replace(
    AVX512,
    name="avx512-vnni",
    features=(*AVX512.features, "avx512vnni"),
    integer_dots=_VNNI_DOTS,
    product_dots=(),
    instructions=X86Instructions(64, has_vnni=True),
)
# All but the first processors with VNNI can also look up 128 bytes in one instruction.
AVX512_VBMI = replace(
    AVX512_VNNI,
    features=(*AVX512_VNNI.features, "avx512vbmi"),
    instructions=X86Instructions(64, has_vnni=True, permutes_bytes=True),
)
