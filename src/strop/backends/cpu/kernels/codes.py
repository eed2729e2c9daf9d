"""Between what memory holds and what kernels compute on: half precision, and rounding to quantized codes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.targets.target import packed_order
from strop.graph import Encoding


@dataclass(frozen=True)
class Storage:
    """How a kernel wants a tensor laid down: as `dtype`, with `offset` taken from integer codes."""

    dtype: np.dtype[Any]
    offset: int = 0


def zero_point(encoding: Encoding) -> int:
    return encoding.quantization.zero_point if encoding.quantization else 0


def to_working(k: Kernel, stored: Var, encoding: Encoding) -> Var:
    """Elements as `Pointwise.apply` takes them: quantized ones as float32 steps, half-precision ones as float32."""
    if encoding.is_half:
        return widen_half(k, stored)
    if encoding.quantization is None:
        return stored
    if stored.dtype.itemsize > 2:
        return (stored.to(np.int64) - zero_point(encoding)).to(np.float32)
    with k.late_numbers():
        return stored.to(np.float32) - zero_point(encoding) if zero_point(encoding) else stored.to(np.float32)


def load_real(k: Kernel, source: Pointer, encoding: Encoding, lanes: int, count: Index | None = None) -> Var:
    """Decoded elements."""
    return to_real(k, source.load(lanes, count), encoding)


def to_real(k: Kernel, stored: Var, encoding: Encoding) -> Var:
    working = to_working(k, stored, encoding)
    with k.late_numbers():
        return working * encoding.quantization.scale if encoding.quantization else working


def widen_half(k: Kernel, half: Var) -> Var:
    if half.is_float and k.target.converts_float16:
        return half.to(np.float32)
    bits = half.view(np.uint16).to(np.uint32)
    if not half.is_float:
        return (bits << 16).view(np.float32)
    # Without the instruction, LLVM would call a library function that is not there.
    size = bits & 0x7FFF
    normal = (size << 13) + k.select(size >= 0x7C00, k.full(224 << 23, np.uint32), 112 << 23)
    subnormal = (size.to(np.int32).to(np.float32) * 2.0**-24).view(np.uint32)
    return (k.select(size < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).view(np.float32)


def narrow_half(k: Kernel, x: Var, dtype: np.dtype[Any]) -> Var:
    """float32 to float16 or bfloat16, ties to even."""
    if dtype.kind == "f" and k.target.converts_float16:
        return x.to(dtype)
    if dtype.kind != "f":
        return k.target.instructions.to_bfloat16(k, x).view(dtype)
    bits = x.view(np.uint32)
    size = bits & 0x7FFFFFFF
    normal = k.min((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    subnormal = (size.view(np.float32) + 0.5).view(np.uint32) - (126 << 23)
    half = k.select(x != x, 0x7E00, k.select(size < (113 << 23), subnormal, normal))
    return (half | ((bits >> 16) & 0x8000)).to(np.uint16).view(dtype)


def round_steps(k: Kernel, steps: Var, low: int, high: int) -> Var:
    """Whole steps within limits, still as floats."""
    with k.late_numbers():
        clamped = k.min(k.max(steps, low), high)
    if max(-low, high) >= 2**22:
        return k.math.rint(clamped)
    shift = 1.5 * 2**23  # float32 has no fraction bits at this size.
    return (clamped + shift) - shift


def pack_codes(
    k: Kernel,
    steps: Sequence[Var],
    bound: float,
    dtype: np.dtype[Any],
    zero: int,
    limits: tuple[int, int],
    order: Sequence[int],
) -> Var:
    """Rounded steps plus `zero`, saturated to `limits`, in one vector of an 8-bit or 16-bit dtype.

    It takes as many vectors as fill the result, or fewer. Lane `i` of them all belongs at `order[i]`.
    """
    instructions, lanes = k.target.instructions, steps[0].lanes
    if lanes < 4 or dtype == np.uint16 or (dtype.itemsize == 2 and zero):
        whole = k.concat([instructions.round(k, x) for x in steps])
        return (k.min(k.max(whole, limits[0] - zero), limits[1] - zero) + zero).to(dtype).shuffle(np.argsort(order))
    labels = [list(order[at : at + lanes]) for at in range(0, len(steps) * lanes, lanes)]

    def halved(parts: Sequence[Var], pack: Callable[[Var, Var], Var]) -> list[Var]:
        if len(parts) % 2:
            parts = [*parts, parts[-1]]
            labels.append([-1] * len(labels[-1]))
        itemsize = parts[0].dtype.itemsize * parts[0].lanes // len(labels[0])
        labels[:] = [packed_order(labels[at], labels[at + 1], itemsize) for at in range(0, len(parts), 2)]
        return [pack(parts[at], parts[at + 1]) for at in range(0, len(parts), 2)]

    if k.target.rounds_by_adding and lanes == 4 and bound + abs(zero) < 2**15 - 1:
        # Adding this leaves the rounded number in the low bits. An even zero point moves no tie, so it can ride along.
        with k.late_numbers():
            shifted = [(x + (1.5 * 2**23 + zero // 2 * 2)).view(np.int16) for x in steps]
        parts, zero = halved(shifted, lambda a, b: a.shuffle(range(0, 16, 2), b)), zero % 2
    else:
        parts = halved(
            [instructions.round(k, x) for x in steps], partial(instructions.pack, k, dtype=np.dtype(np.int16))
        )
    if zero:
        parts = [k.intrinsic("sadd.sat", part, _late_integer(k, zero, part)) for part in parts]
    if dtype.itemsize == 1:
        parts = halved(parts, partial(instructions.pack, k, dtype=dtype))
    (codes,), bounds = parts, np.iinfo(dtype)
    codes = k.max(codes, _late_integer(k, limits[0], codes)) if limits[0] > bounds.min else codes
    codes = k.min(codes, _late_integer(k, limits[1], codes)) if limits[1] < bounds.max else codes
    place = {label: lane for lane, label in enumerate(labels[0])}
    return codes.shuffle(place.get(lane, -1) for lane in range(codes.lanes))


def _late_integer(k: Kernel, number: int, like: Var) -> Var:
    if number == 0:
        return k.full(0, like.dtype, like.lanes)
    word = int(np.full(4 // like.dtype.itemsize, number, like.dtype).view(np.uint32)[0])
    return k.late_word(word).splat(like.lanes * like.dtype.itemsize // 4).view(like.dtype)
