"""Tensor types, and the decoder and encoder between stored codes and real numbers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from strop.graph.dims import Dim, Expr, Shape, is_static, product, symbol
from strop.graph.errors import ModelError

Array: TypeAlias = NDArray[Any]


class Quantization:
    """`real = (code - zero_point) * scale`, with one pair for the tensor or one per index of `axis`.

    `scale` and `zero_point` are a float and an int where `axis` is None, and 1-D arrays otherwise.
    """

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None) -> None:
        scales, zeros = np.asarray(scale, np.float32).ravel(), np.asarray(zero_point, np.int64).ravel()
        if not scales.size or not np.all(np.isfinite(scales) & (scales > 0)):
            raise ModelError(f"quantization scales must be finite and positive, got {scales}")
        if zeros.size not in (1, scales.size) or (scales.size > 1 and axis is None):
            raise ModelError(f"{scales.size} scales do not fit {zeros.size} zero points along axis {axis}")
        self.axis = axis if scales.size > 1 else None
        self.scale: Any = float(scales[0]) if self.axis is None else scales
        self.zero_point: Any = int(zeros[0]) if self.axis is None else np.broadcast_to(zeros, scales.shape)
        self._key = (scales.tobytes(), np.asarray(self.zero_point).tobytes(), self.axis)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        if self.axis is None:
            return f"Quantization(scale={self.scale:.9g}, zero_point={self.zero_point})"
        return f"Quantization({self.scale.size} scales, axis={self.axis})"

    def along(self, axis: int) -> Quantization:
        return Quantization(self.scale, self.zero_point, axis)

    def spread(self, rank: int) -> tuple[Array, Array]:
        """Scale and zero point, shaped to broadcast against a tensor of this rank."""
        shape = () if self.axis is None else (-1,) + (1,) * (rank - 1 - self.axis)
        return np.asarray(self.scale, np.float32).reshape(shape), np.asarray(self.zero_point).reshape(shape)


@dataclass(frozen=True, init=False)
class Encoding:
    """How a tensor stores its numbers."""

    dtype: np.dtype[Any]
    quantization: Quantization | None

    def __init__(self, dtype: DTypeLike, quantization: Quantization | None = None) -> None:
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "quantization", quantization)
        if quantization and self.dtype.kind not in "iu":
            raise ModelError(f"only integer tensors can be quantized, got {self.dtype}")

    def __str__(self) -> str:
        return f"{'quantized ' if self.quantization else ''}{self.dtype}"

    @property
    def is_half(self) -> bool:
        return self.dtype.itemsize == 2 and self.dtype.kind not in "iu"

    @property
    def is_real(self) -> bool:
        return self.quantization is not None or self.dtype.kind not in "biu"

    @property
    def decoded(self) -> np.dtype[Any]:
        """The dtype that operators compute in."""
        return np.dtype(np.float32) if self.quantization or self.is_half else self.dtype

    @property
    def code_range(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    def centred(self, codes: Array) -> Array:
        """Integer codes less their zero point."""
        return codes.astype(np.int64) - (self.quantization.spread(codes.ndim)[1] if self.quantization else 0)

    def decode(self, stored: Array) -> Array:
        if self.quantization is None:
            return stored.astype(self.decoded, copy=False)
        return np.asarray(self.centred(stored).astype(np.float32) * self.quantization.spread(stored.ndim)[0])

    def encode(self, real: Array) -> Array:
        if self.quantization is None:
            return np.asarray(real).astype(self.dtype, copy=False)
        return self.round(np.asarray(real, np.float32) / self.quantization.spread(np.ndim(real))[0])

    def round(self, steps: Array) -> Array:
        """Codes for numbers counted in steps of the scale: ties to even, saturating, NaN to the zero point."""
        assert self.quantization is not None
        whole = np.rint(np.where(np.isnan(steps), 0, steps)).astype(np.float64)
        return np.asarray(np.clip(whole + self.quantization.spread(whole.ndim)[1], *self.code_range), self.dtype)


FLOAT32 = Encoding(np.float32)


@dataclass(frozen=True, init=False)
class TensorType:
    """A shape and an encoding. A string in `shape` names a symbol."""

    shape: Shape
    encoding: Encoding

    def __init__(
        self, shape: Any, dtype: DTypeLike | Encoding = np.float32, quantization: Quantization | None = None
    ) -> None:
        dims = tuple(
            dim if isinstance(dim, Expr) else symbol(dim) if isinstance(dim, str) else int(dim) for dim in shape
        )
        object.__setattr__(self, "shape", dims)
        object.__setattr__(self, "encoding", dtype if isinstance(dtype, Encoding) else Encoding(dtype, quantization))

    def __str__(self) -> str:
        return f"{self.encoding}[{', '.join(map(str, self.shape))}]"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.encoding.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.encoding.quantization

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return is_static(self.shape)

    @property
    def is_per_axis(self) -> bool:
        return self.quantization is not None and self.quantization.axis is not None

    def with_shape(self, shape: Any) -> TensorType:
        return TensorType(shape, self.encoding)

    def with_encoding(self, encoding: Encoding) -> TensorType:
        return TensorType(self.shape, encoding)

    def with_axis(self, shape: Shape, axis: int) -> TensorType:
        """A new shape in which the quantized axis has become `axis`."""
        assert self.quantization is not None
        return TensorType(shape, replace(self.encoding, quantization=self.quantization.along(axis)))
