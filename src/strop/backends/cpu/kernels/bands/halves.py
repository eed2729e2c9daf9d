"""float32 weights that were widened from half precision, and can be read at half the size with no loss."""

import numpy as np

from strop.backends.cpu.emit import Pointer
from strop.backends.cpu.kernels.kernel import Kernel
from strop.graph import Array

# Fewer than this wait on the cache at worst.
_FEWEST = 32 << 10


def _has_clear_bits(weights: Array, mask: int) -> bool:
    """The first few settle it for most."""
    bits = weights.view(np.uint32)
    return not any(np.bitwise_or.reduce(part, axis=None) & mask for part in (bits.flat[:256], bits))


def halved(k: Kernel, weights: Array) -> Pointer | None:
    """The same weights in float16, or as the upper halves that bfloat16 keeps; None unless that is exact."""
    if weights.dtype != np.float32 or weights.size < _FEWEST or not _has_clear_bits(weights, 0x1FFF):
        return None
    if _has_clear_bits(weights, 0xFFFF):
        return k.packed(np.uint16, weights.size, lambda: weights.view(np.uint32) >> 16)
    with np.errstate(over="ignore"):
        is_exact = k.target.converts_float16 and np.array_equal(weights.astype(np.float16), weights)
    return k.packed(np.float16, weights.size, lambda: weights) if is_exact else None
