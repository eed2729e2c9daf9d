"""Which multiply-add instruction a layer uses, and its weights and bias restated for that instruction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np

from strop.backends.cpu.emit import Var
from strop.backends.cpu.kernels.codes import Storage, zero_point
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT, FLOAT64_DOT
from strop.graph import Array, Encoding, Node
from strop.ops.contraction import Contraction, MatMul

_Made = TypeVar("_Made")
Excess = Literal["refuse", "shift", "keep"]


@dataclass(frozen=True)
class Products:
    """A layer's sums of products, in no particular instruction set. Integer weights have no zero point."""

    data: Encoding
    weights: Array
    """[output channels, window rows, window columns, input channels of a group]"""
    bias: Array
    multiplier: Array | None = None
    """One per output channel, where sums are integers that stand for real numbers."""
    weights_are_half: bool = False

    @property
    def is_integer(self) -> bool:
        return self.weights.dtype.kind == "i"

    @property
    def data_range(self) -> tuple[int, int]:
        low, high = self.data.code_range
        return low - zero_point(self.data), high - zero_point(self.data)

    @cached_property
    def weight_range(self) -> tuple[int, int]:
        return int(self.weights.min()), int(self.weights.max())

    @cached_property
    def totals(self) -> Array:
        return self.weights.sum((1, 2, 3), np.int64)

    @cached_property
    def _largest_sums(self) -> Array:
        size = np.abs(self.weights, dtype=np.int32).sum((1, 2, 3), np.int64)
        positive, negative = (size + self.totals) // 2, (size - self.totals) // 2
        low, high = self.data_range
        return np.maximum(positive * high - negative * low, negative * high - positive * low)

    @property
    def largest_sum(self) -> int:
        """A bound on the size of any integer sum, without its bias."""
        return int(self._largest_sums.max())

    @property
    def overflowing(self) -> Array:
        """For each channel, whether its sum and its bias together could pass 32 bits."""
        return self._largest_sums + np.abs(self.bias) >= 2**31

    def without_dead_channels(self, output: Encoding) -> "Products":
        """Quantizers give a channel with next to no weights a huge bias. If that alone settles its code, drop them."""
        if self.multiplier is None or not self.overflowing.any():
            return self
        ends = (self.bias + sign * self._largest_sums for sign in (-1, 1))
        lowest, highest = (output.round(end.astype(np.float32) * self.multiplier) for end in ends)
        is_dead = self.overflowing & (lowest == highest)
        return replace(
            self,
            weights=self.weights * ~is_dead[:, None, None, None],
            bias=np.where(is_dead, output.centred(lowest), self.bias),
            multiplier=np.where(is_dead, np.float32(1), self.multiplier),
        )

    @property
    def largest_result(self) -> float:
        """Infinite where scaling could overflow float32."""
        assert self.multiplier is not None
        largest = float(((self._largest_sums + np.abs(self.bias)) * self.multiplier.astype(np.float64)).max())
        return largest if largest < 2**100 else math.inf


def products_of(node: Node) -> Products:
    op, (data, weights, *biases) = node.op, node.inputs
    assert isinstance(op, Contraction) and weights.constant is not None
    bias = biases[0].constant if biases else None

    def arranged(array: Array) -> Array:
        array = array.reshape(array.shape[-2:]).T if isinstance(op, MatMul) else array
        return array.reshape(*array.shape[:-1], *(1,) * (4 - array.ndim), array.shape[-1])

    channels = int(node.output.shape[-1])
    if data.dtype.kind not in "iu":
        real = arranged(weights.encoding.decode(weights.constant))
        bias = np.zeros(channels, real.dtype) if bias is None else biases[0].encoding.decode(bias)
        return Products(
            data.encoding, real, bias, weights_are_half=weights.encoding.is_half and weights.dtype == data.dtype
        )
    centred, zeros = weights.constant, weights.quantization.spread(weights.rank)[1] if weights.quantization else 0
    if np.any(zeros) or centred.dtype.kind == "u":
        centred = np.subtract(centred, zeros, dtype=f"i{2 * centred.dtype.itemsize}", casting="unsafe")
    whole = np.zeros(channels, np.int64) if bias is None else op.integer_bias(node, bias) if data.quantization else bias
    multiplier = np.broadcast_to(op.multiplier(node), channels) if data.quantization else None
    products = Products(data.encoding, arranged(centred), whole.astype(np.int64), multiplier)
    is_rounded = node.output.quantization and node.output.dtype.itemsize <= 2
    return products.without_dead_channels(node.output.encoding) if is_rounded else products


@dataclass(frozen=True)
class Arithmetic:
    """`sum = bias + stored data . weights - weight_zero * the sum of the stored data`."""

    dot: Dot
    storage: Storage
    weights: Array
    """In any dtype that holds them."""
    bias: Array
    multiplier: Array | None = None
    fill: int = 0
    weight_zero: int = 0
    bound: float = math.inf
    """On the size of the finished sums."""
    late_bias: Array | None = None
    """A bias that the sums' type cannot hold, which is added to them in a wider one."""

    def finish(self, sums: Var, fetch: Callable[[Array], Var]) -> Var:
        """Sums as the epilogue takes them. `fetch` gives their channels' elements of a per-channel array."""
        if self.late_bias is not None:
            sums = sums.to(self.late_bias.dtype) + fetch(self.late_bias)
        return sums if self.multiplier is None else sums.to(np.float32) * fetch(self.multiplier)


def per_array(make: Callable[..., _Made]) -> Callable[[Array], _Made]:
    """`make`, called only once for each array."""
    made: dict[int, _Made] = {}

    def once(array: Array) -> _Made:
        if id(array) not in made:
            made[id(array)] = make(array)
        return made[id(array)]

    return once


def dots_for(products: Products, target: Target) -> tuple[Dot, ...]:
    """The instructions to try for a layer, other than float32's and float64's."""
    return target.integer_dots if products.is_integer else target.half_dots if products.weights_are_half else ()


def choose_arithmetic(products: Products, dots: Sequence[Dot], *, excess: Excess = "refuse") -> Arithmetic:
    """The first of `dots` that is exact.

    Weights outside an instruction's range are refused, or shifted into it for a kernel that sums rows,
    or kept as they are for one that sets the excess aside.
    """
    weights, bias, multiplier = products.weights, products.bias, products.multiplier
    if not products.is_integer:
        for dot in dots:
            if dot.data == products.data.dtype:
                start, late = (bias, None) if dot.sums == bias.dtype else (np.zeros(len(bias), dot.sums), bias)
                return Arithmetic(dot, Storage(dot.data), weights, start, late_bias=late)
        dot = FLOAT64_DOT if weights.dtype == np.float64 else FLOAT32_DOT
        return Arithmetic(dot, Storage(dot.data), weights, bias)
    bound = math.inf if multiplier is None else products.largest_result
    zero = zero_point(products.data)
    # Plain integer sums may wrap; scaled ones must not.
    for dot in dots if multiplier is None or products.largest_sum < 2**31 else ():
        fill = _shift_into(products.data_range, dot.data)
        weight_zero = 0 if excess == "keep" else _shift_into(products.weight_range, dot.weights)
        if fill is None or weight_zero is None or (weight_zero and excess == "refuse"):
            continue
        late_bias = bias.astype(np.float64) if multiplier is not None and products.overflowing.any() else None
        start = (bias if late_bias is None else 0) - fill * products.totals
        shifted = (weights + weight_zero).astype(dot.weights) if weight_zero else weights
        storage = Storage(dot.data, zero - fill)
        return Arithmetic(
            dot, storage, shifted, start.astype(np.int32), multiplier, fill, weight_zero, bound, late_bias
        )
    wide = FLOAT64_DOT  # Exact for any sum of 16-bit products.
    storage = Storage(wide.data, zero)
    return Arithmetic(wide, storage, weights, bias.astype(wide.sums), multiplier, bound=bound)


def _shift_into(span: tuple[int, int], dtype: np.dtype[np.integer]) -> int | None:
    """The least shift that brings a range of integers, and zero, into a dtype's; None if none does."""
    info, low, high = np.iinfo(dtype), min(span[0], 0), max(span[1], 0)
    shift = max(info.min - low, min(info.max - high, 0))
    return shift if high + shift <= info.max else None
