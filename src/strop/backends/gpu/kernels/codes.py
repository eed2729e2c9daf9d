"""Between what memory holds and what kernels compute on."""

import numpy as np

from strop.backends.gpu.kernels.kernel import Kernel
from strop.backends.gpu.language import BOOL, FLOAT, INT, LONG, Var, stored_dtype, suffix
from strop.graph import Encoding


def zero_point(encoding: Encoding) -> int:
    """That of a tensor, or 0 if it has one per channel."""
    quantization = encoding.quantization
    return quantization.zero_point if quantization and quantization.axis is None else 0


def centred(stored: Var, encoding: Encoding) -> Var:
    """Integer codes less their zero point."""
    wide = stored.to(INT if stored.dtype.itemsize < 4 else LONG)
    return wide - zero_point(encoding) if zero_point(encoding) else wide


def to_working(stored: Var, encoding: Encoding) -> Var:
    """Elements as `Pointwise.apply` takes them: quantized ones as float32 steps, half-precision ones as float32."""
    if encoding.quantization:
        return centred(stored, encoding).to(FLOAT)
    if encoding.dtype == np.float16:
        return stored.k.let(f"vload_half{suffix(stored.lanes)}(0, (const half *)&{stored})", FLOAT, stored.lanes)
    if encoding.is_half:
        return (stored.to(np.uint32) * 0x10000).view(FLOAT)
    return stored.to(encoding.dtype)


def to_real(stored: Var, encoding: Encoding) -> Var:
    working = to_working(stored, encoding)
    return working * encoding.quantization.scale if encoding.quantization else working


def round_steps(k: Kernel, steps: Var, encoding: Encoding) -> Var:
    """Whole steps that the encoding can hold: ties to even, and NaN as 0."""
    low, high = (limit - zero_point(encoding) for limit in encoding.code_range)
    return k.math.rint(k.math.minimum(k.math.maximum(k.select(steps != steps, 0, steps), low), high))


def to_stored(k: Kernel, working: Var, encoding: Encoding) -> Var:
    """The inverse of `to_working`. Steps must be whole and in range."""
    if encoding.quantization and encoding.dtype.itemsize < 4:
        return (working.to(INT) + zero_point(encoding)).to(encoding.dtype)
    if encoding.quantization:  # float32 cannot hold the limits of these exactly.
        codes, (low, high) = k.math.cast(working, LONG) + zero_point(encoding), encoding.code_range
        return k.math.minimum(k.math.maximum(codes, low), high).to(encoding.dtype)
    if encoding.dtype == np.float16:
        bits = k.number(0, np.uint16, working.lanes)
        k.line(f"vstore_half{suffix(bits.lanes)}_rte({working}, 0, (half *)&{bits});")
        return bits
    if encoding.is_half:
        bits = working.view(np.uint32)
        rounded = bits.like(f"({bits} + 0x7FFFu + (({bits} >> 16) & 1u)) >> 16")
        return k.select(working != working, 0x7FC0, rounded).to(np.uint16)
    return working.to(stored_dtype(BOOL) if encoding.dtype == BOOL else encoding.dtype)
