"""`Builder`: the way to make a graph, for readers, passes and users alike."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from strop.graph import Dim, Encoding, ModelError, Value
from strop.graph.conditions import at_least, broadcast
from strop.graph.dims import LARGEST_SYMBOL, bounds, ceil_div, maximum, minimum, product
from strop.graph.limits import MAX_TENSOR_BYTES
from strop.ops.assembler import Assembler
from strop.ops.contraction import Conv, ConvTranspose, MatMul
from strop.ops.elementwise import Cast, Elementwise, Reinterpret
from strop.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from strop.ops.reduction import ArgReduce, Normalize, Pool, Reduce, Softmax
from strop.ops.sizes import Iota
from strop.ops.window import Pads, same_pads

Operand: TypeAlias = "Value | float | np.ndarray[Any, Any]"
Axes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = "str | Sequence[Sequence[Dim]]"

_HUGE_INDEX = 10**9


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is outside a tensor of {rank} dimensions")
    return int(axis) % rank


def positive_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    return tuple(sorted({positive_axis(axis, rank) for axis in np.ravel(axes).tolist()}))


def _per_axis(values: Axes, x: Value) -> tuple[int, ...]:
    return (values,) * (x.rank - 2) if isinstance(values, int) else tuple(map(int, values))


def _pads(padding: Padding, x: Value, window: Sequence[Dim], strides: Axes, dilations: Axes) -> Pads:
    if not isinstance(padding, str):
        return tuple((before, after) for before, after in padding)
    if padding not in ("same", "valid"):
        raise ModelError(f"padding must be 'same', 'valid' or (before, after) pairs, got {padding!r}")
    if padding == "same" and len(window) == len(_per_axis(strides, x)) == len(_per_axis(dilations, x)) == x.rank - 2:
        return same_pads(x.shape[1:-1], window, _per_axis(strides, x), _per_axis(dilations, x))
    return ((0, 0),) * (x.rank - 2)


class Builder(Assembler):
    """Builds a graph layer by layer.

    Spatial layers are channels-last. Axes may be negative. Where a method takes `out`, that is the
    encoding of its result; quantized inputs give a float32 result without it.
    """

    def elementwise(
        self, function: str, *operands: Operand, parameters: Sequence[float] = (), out: Encoding | None = None
    ) -> Value:
        """Any function of `strop.ops.functions`. Numbers and arrays take the dtype of the last tensor."""
        tensors = [operand for operand in operands[function == "where" :] if isinstance(operand, Value)]
        dtype = tensors[-1].encoding.decoded if tensors else None
        values = [operand if isinstance(operand, Value) else self.constant(operand, dtype) for operand in operands]
        return self.apply(Elementwise(function, tuple(parameters)), *values, out=out)

    def add(self, x: Operand, y: Operand, *, out: Encoding | None = None) -> Value:
        return self.elementwise("add", x, y, out=out)

    def sub(self, x: Operand, y: Operand, *, out: Encoding | None = None) -> Value:
        return self.elementwise("sub", x, y, out=out)

    def mul(self, x: Operand, y: Operand, *, out: Encoding | None = None) -> Value:
        return self.elementwise("mul", x, y, out=out)

    def div(self, x: Operand, y: Operand, *, out: Encoding | None = None) -> Value:
        return self.elementwise("div", x, y, out=out)

    def where(self, condition: Value, x: Operand, y: Operand, *, out: Encoding | None = None) -> Value:
        return self.elementwise("where", condition, x, y, out=out)

    def clip(self, x: Value, low: float = -np.inf, high: float = np.inf, *, out: Encoding | None = None) -> Value:
        """Keeps the encoding of `x` unless given another."""
        number = float if x.encoding.is_real else int
        limits = [limit if abs(limit) == np.inf else number(limit) for limit in (low, high)]
        return self.elementwise("clip", x, parameters=limits, out=out or x.encoding)

    def relu(self, x: Value, *, out: Encoding | None = None) -> Value:
        return self.clip(x, 0, out=out)

    def convert(self, x: Value, to: Encoding | DTypeLike) -> Value:
        """The same real numbers stored another way: quantize, dequantize, requantize or change precision."""
        encoding = to if isinstance(to, Encoding) else Encoding(to)
        return x if x.encoding == encoding else self.elementwise("identity", x, out=encoding)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return x if x.encoding == Encoding(dtype) else self.apply(Cast(np.dtype(dtype)), x)

    def reinterpret(self, x: Value, encoding: Encoding) -> Value:
        return x if x.encoding == encoding else self.apply(Reinterpret(encoding), x)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        """One size may be -1, for whatever is left."""
        sizes = list(x.type.with_shape(shape).shape)
        if sizes.count(-1) == 1:
            rest = product(size for size in sizes if size != -1)
            sizes[sizes.index(-1)] = 0 if rest == 0 else x.type.size // rest
        return x if tuple(sizes) == x.shape else self.apply(Reshape(tuple(sizes)), x)

    def squeeze(self, x: Value, axes: Axes) -> Value:
        dropped = positive_axes(axes, x.rank)
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])

    def unsqueeze(self, x: Value, axes: Axes) -> Value:
        """`axes` are positions in the result."""
        shape = list(x.shape)
        for axis in positive_axes(axes, x.rank + int(np.size(axes))):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        order = tuple(positive_axis(axis, x.rank) for axis in permutation)
        return x if order == tuple(range(x.rank)) else self.apply(Transpose(order), x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        """`move_axis(x, 1, -1)` makes a channels-first tensor channels-last."""
        order = [axis for axis in range(x.rank) if axis != positive_axis(source, x.rank)]
        order.insert(positive_axis(destination, x.rank), source)
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        """`x` broadcast against a tensor of this shape."""
        full = broadcast(x.shape, x.type.with_shape(shape).shape)
        return x if full == x.shape == tuple(shape) else self.apply(Broadcast(full), x)

    def slice(self, x: Value, cuts: Mapping[int, tuple[Dim | None, Dim | None, int]]) -> Value:
        """Python's slicing, with `(start, stop, step)` by axis."""
        starts: list[Dim] = [0] * x.rank
        steps, shape = [1] * x.rank, list(x.shape)
        for given, (start, stop, step) in cuts.items():
            axis = positive_axis(given, x.rank)
            if step == 0:
                raise ModelError("a slice's step cannot be 0")
            size = x.shape[axis]
            if step == 1 and start in (None, 0) and self._is_past_the_end(stop, size):
                continue
            low, high = (0, size) if step > 0 else (-1, size - 1)
            first, last = (
                default if end is None else minimum(maximum(end + size if end < 0 else end, low), high)
                for end, default in zip((start, stop), (low, high) if step > 0 else (high, low), strict=True)
            )
            count = maximum(ceil_div((last - first) * (1 if step > 0 else -1), abs(step)), 0)
            starts[axis], steps[axis], shape[axis] = first, step if count != 1 else 1, count
        whole = tuple(shape) == x.shape and set(steps) <= {1}
        return x if whole else self.apply(Slice(tuple(starts), tuple(steps), tuple(shape)), x)

    def _is_past_the_end(self, stop: Dim | None, size: Dim) -> bool:
        """Files write "to the end" as a huge number. One that a symbolic size could pass becomes a condition."""
        if not isinstance(stop, int):
            return stop is None
        if isinstance(size, int) or not _HUGE_INDEX <= stop < LARGEST_SYMBOL:
            return stop >= min(bounds(size)[1], MAX_TENSOR_BYTES)
        with self.layer(*self.layers):
            at_least(stop, size, "a slice's end")
        return True

    def narrow(self, x: Value, axis: int, start: Dim, length: Dim) -> Value:
        """`length` elements from `start` along one axis; they must exist."""
        axis = positive_axis(axis, x.rank)
        starts = tuple(start if at == axis else 0 for at in range(x.rank))
        shape = tuple(length if at == axis else size for at, size in enumerate(x.shape))
        return x if shape == x.shape and start == 0 else self.apply(Slice(starts, (1,) * x.rank, shape), x)

    def split(self, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
        parts = []
        start: Dim = 0
        for length in lengths:
            parts.append(self.narrow(x, axis, start, length))
            start = start + length
        return parts

    def pad(self, x: Value, pads: Sequence[Sequence[Dim]], mode: Any = "constant", fill: Operand = 0) -> Value:
        """`(before, after)` for every axis. `fill` is a real number, whatever the encoding."""
        op = Pad(tuple((before, after) for before, after in pads), mode)
        if op.pads == ((0, 0),) * x.rank:
            return x
        if mode != "constant":
            return self.apply(op, x)
        scalar = fill if isinstance(fill, Value) else self.constant(fill, x.encoding.decoded)
        return self.apply(op, x, self.convert(self.reshape(scalar, ()), x.encoding))

    def concat(self, parts: Sequence[Value], axis: int, *, out: Encoding | None = None) -> Value:
        if not parts:
            raise ModelError("there is nothing to concatenate")
        parts = [self.convert(part, out or parts[0].encoding) for part in parts]
        return parts[0] if len(parts) == 1 else self.apply(Concat(positive_axis(axis, parts[0].rank)), *parts)

    def gather(self, x: Value, indices: Value, axis: int = 0) -> Value:
        return self.apply(Gather(positive_axis(axis, x.rank)), x, indices)

    def iota(self, length: Dim, dtype: DTypeLike = np.int64) -> Value:
        return self.apply(Iota(length, np.dtype(dtype)))

    def reduce(
        self, function: Any, x: Value, axes: Axes, *, keepdims: bool = False, out: Encoding | None = None
    ) -> Value:
        """`sum`, `mean`, `max`, `min` or `prod`."""
        reduced = self.apply(Reduce(function, positive_axes(axes, x.rank)), x, out=out)
        return reduced if keepdims else self.squeeze(reduced, axes)

    def arg_reduce(self, function: Any, x: Value, axis: int, *, keepdims: bool = False, last: bool = False) -> Value:
        found = self.apply(ArgReduce(function, positive_axis(axis, x.rank), last), x)
        return found if keepdims else self.squeeze(found, axis)

    def softmax(
        self, x: Value, axis: int = -1, *, beta: float = 1.0, log: bool = False, out: Encoding | None = None
    ) -> Value:
        return self.apply(Softmax(positive_axis(axis, x.rank), beta, log), x, out=out)

    def normalize(
        self, x: Value, axes: Axes = -1, *, epsilon: float = 1e-5, centre: bool = True, out: Encoding | None = None
    ) -> Value:
        return self.apply(Normalize(positive_axes(axes, x.rank), epsilon, centre), x, out=out)

    def matmul(self, x: Value, w: Value, bias: Value | None = None, *, out: Encoding | None = None) -> Value:
        """NumPy's `matmul`, plus a bias per column."""
        rows, columns = self.unsqueeze(x, 0) if x.rank == 1 else x, self.unsqueeze(w, 1) if w.rank == 1 else w
        result = self.apply(MatMul(), rows, columns, *filter(None, [bias]), out=out)
        return self.squeeze(result, [axis for axis, operand in ((-2, x), (-1, w)) if operand.rank == 1])

    def conv(
        self,
        x: Value,
        w: Value,
        bias: Value | None = None,
        *,
        strides: Axes = 1,
        dilations: Axes = 1,
        padding: Padding = "valid",
        groups: int = 1,
        transposed: bool = False,
        out: Encoding | None = None,
    ) -> Value:
        """Weights are [output channels, *window, input channels / groups]. A transposed one takes explicit padding."""
        if transposed and padding == "same":
            raise ModelError("a transposed convolution takes (before, after) pairs as its padding, not 'same'")
        pads = _pads(padding, x, w.shape[1:-1], strides, dilations)
        op = (ConvTranspose if transposed else Conv)(_per_axis(strides, x), _per_axis(dilations, x), pads, groups)
        return self.apply(op, x, w, *filter(None, [bias]), out=out)

    def pool(
        self,
        function: Any,
        x: Value,
        window: Axes,
        *,
        strides: Axes = 1,
        dilations: Axes = 1,
        padding: Padding = "valid",
        counted: Pads | None = None,
        out: Encoding | None = None,
    ) -> Value:
        """`max` or `average`. `counted` is the part of the padding that an average counts as zeros."""
        pads = _pads(padding, x, _per_axis(window, x), strides, dilations)
        op = Pool(_per_axis(strides, x), _per_axis(dilations, x), pads, function, _per_axis(window, x), counted)
        return self.apply(op, x, out=out)
