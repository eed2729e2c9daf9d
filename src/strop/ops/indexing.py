"""Operators that pick, place, sort or accumulate elements by index. Negative indices count from the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from strop.graph import Array, Bindings, Dim, Expr, ModelError, Node, Op, TensorType, UnsupportedError, Value
from strop.graph.conditions import at_least, same
from strop.graph.dims import fresh_symbol, product
from strop.ops.builder import Builder
from strop.ops.composite import Composite
from strop.ops.movement import check_axes, checked_indices, moved
from strop.ops.sizes import BindSizes

Combine = Literal["replace", "add", "mul", "max", "min"]
_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _check_indices(indices: TensorType) -> None:
    if indices.dtype.kind not in "iu":
        raise ModelError(f"indices must be integers, got {indices}")


def _check_elements(x: TensorType, indices: TensorType, axis: int) -> None:
    check_axes((axis,), x)
    _check_indices(indices)
    if indices.rank != x.rank:
        raise ModelError(f"the indices {indices} must have the rank of {x}")
    for at, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if at != axis:
            at_least(size, count, f"axis {at} of {x}")


def _element_places(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = checked_indices(indices, x.shape[axis])
    return tuple(places)


def _slices_shape(x: TensorType, indices: TensorType, batch_dims: int) -> tuple[Dim, ...]:
    _check_indices(indices)
    if not 0 <= batch_dims < indices.rank or batch_dims + int(indices.shape[-1]) > x.rank:
        raise ModelError(f"the indices {indices} with {batch_dims} batch axes do not fit {x}")
    for size, count in zip(x.shape[:batch_dims], indices.shape, strict=False):
        same(size, count, "the batch sizes of data and indices")
    return indices.shape[:-1] + x.shape[batch_dims + int(indices.shape[-1]) :]


def _slice_places(x: Array, indices: Array, batch_dims: int) -> tuple[Array, ...]:
    """An index into `x[None]`. The extra axis keeps the indices' shape even if they name no axis at all."""
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    places = [checked_indices(indices[..., at], x.shape[batch_dims + at]) for at in range(indices.shape[-1])]
    return (np.zeros(indices.shape[:-1], np.intp), *batches, *places)


@dataclass(frozen=True)
class GatherElements(Op):
    """Each index replaces its own coordinate along `axis`: NumPy's `take_along_axis`, without broadcasting."""

    axis: int
    moves_data = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_elements(x, indices, self.axis)
        return moved(x, indices.shape)

    def reference(self, x: Array, indices: Array) -> Array:
        return x[_element_places(x, indices, self.axis)]


@dataclass(frozen=True)
class GatherND(Op):
    """The last axis of the indices holds coordinates for the leading axes of the data, after `batch_dims`."""

    batch_dims: int = 0
    moves_data = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return moved(x, _slices_shape(x, indices, self.batch_dims))

    def reference(self, x: Array, indices: Array) -> Array:
        return np.asarray(x[None][_slice_places(x, indices, self.batch_dims)])


@dataclass(frozen=True)
class Scatter(Op):
    """Takes data, indices and updates. Updates are applied in order, so under `replace` the last one wins."""

    combine: Combine = "replace"

    def result_type(self, x: TensorType, updates: TensorType, shape: tuple[Dim, ...]) -> TensorType:
        if self.combine != "replace" and self.combine not in _COMBINERS:
            raise ModelError(f"updates cannot be combined by {self.combine!r}")
        if updates.dtype != x.dtype or updates.rank != len(shape):
            raise ModelError(f"the updates must be {x.with_shape(shape)}, got {updates}")
        for size, wanted in zip(updates.shape, shape, strict=True):
            same(size, wanted, "the sizes of updates and indices")
        return x

    def place(self, target: Array, places: tuple[Array, ...], updates: Array) -> None:
        if self.combine == "replace":
            target[places] = updates
        else:
            _COMBINERS[self.combine].at(target, places, updates)


@dataclass(frozen=True)
class ScatterElements(Scatter):
    """The inverse of `GatherElements`."""

    axis: int = 0

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        _check_elements(x, indices, self.axis)
        return self.result_type(x, updates, indices.shape)

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        self.place(result, _element_places(x, indices, self.axis), updates)
        return result


@dataclass(frozen=True)
class ScatterND(Scatter):
    """The inverse of `GatherND`."""

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        return self.result_type(x, updates, _slices_shape(x, indices, 0))

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        result = x.copy()
        self.place(result[None], _slice_places(x, indices, 0), updates)
        return result


@dataclass(frozen=True)
class TopK(Op):
    """The `count` largest (or smallest) elements along an axis, in order, and their int64 indices.

    Of equal elements the earlier comes first. NaN counts as the largest number.
    """

    axis: int
    count: Dim
    largest: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        check_axes((self.axis,), x)
        at_least(self.count, 0, "the number of elements to keep")
        at_least(x.shape[self.axis], self.count, f"axis {self.axis} of {x}")
        shape = [self.count if axis == self.axis else size for axis, size in enumerate(x.shape)]
        return x.with_shape(shape), TensorType(shape, np.int64)

    def reference(self, x: Array) -> tuple[Array, ...]:
        if self.largest:  # Sorting the reversed axis, and reversing that, keeps ties in order without negating.
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, "stable"), self.axis)
        else:
            order = x.argsort(self.axis, "stable")
        kept = order.take(np.arange(int(self.count)), self.axis)
        return np.take_along_axis(x, kept, self.axis), kept


@dataclass(frozen=True)
class Cumulative(Op):
    """Running sums or products along an axis. An `exclusive` one leaves each element itself out."""

    function: Literal["sum", "prod"]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    @property
    def name(self) -> str:
        return f"Cum{self.function.title()}"

    def infer(self, x: TensorType) -> TensorType:
        check_axes((self.axis,), x)
        if x.dtype.kind == "b" or self.function not in ("sum", "prod"):
            raise ModelError(f"{x} cannot be accumulated by {self.function!r}")
        return x

    def reference(self, x: Array) -> Array:
        combine = np.add if self.function == "sum" else np.multiply
        direction = -1 if self.reverse else 1
        totals = combine.accumulate(np.moveaxis(x, self.axis, 0)[::direction], dtype=x.dtype)
        if self.exclusive:
            totals = np.concatenate([np.full_like(totals[:1], combine.identity), totals[:-1]])
        return np.moveaxis(totals[::direction], 0, self.axis)


@dataclass(frozen=True)
class CountNonZero(Op):
    """How many elements are not zero, as one int64."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType((), np.int64)

    def reference(self, x: Array) -> Array:
        return np.array(np.count_nonzero(x))


@dataclass(frozen=True)
class FindNonZero(Op):
    """`NonZero`, once the count is known."""

    count: Dim

    def infer(self, x: TensorType) -> TensorType:
        return TensorType((self.count, x.rank), np.int64)

    def reference(self, x: Array) -> Array:
        return np.argwhere(x)


@dataclass(frozen=True)
class Counting(Composite):
    """An operator whose data decide how many results there are: the new symbol `count`.

    Its parts first count and then fill, so that no kernel's result has an unknown size.
    """

    count: Expr
    is_pure = False

    @property
    def defines(self) -> tuple[Expr, ...]:
        return (self.count,)

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        return Op.compute(self, node, arrays, bindings)

    def find_nonzero(self, g: Builder, x: Value) -> Value:
        g.apply_all(BindSizes((self.count,)), [g.apply(CountNonZero(), x)])
        return g.apply(FindNonZero(self.count), x)


@dataclass(frozen=True)
class NonZero(Counting):
    """The int64 coordinates of the elements that are not zero, as [count, rank], in row-major order."""

    def infer(self, x: TensorType) -> TensorType:
        return TensorType((self.count, x.rank), np.int64)

    def reference(self, x: Array) -> Array:
        return np.argwhere(x)

    def expand(self, g: Builder, x: Value) -> Value:
        return self.find_nonzero(g, x)


@dataclass(frozen=True)
class Unique(Counting):
    """For the distinct slices along axis 0: where each first occurs, which one each slice is, and how often it occurs.

    They are numbered in ascending order if `sorted`, else in order of appearance. All results are int64.
    """

    sorted: bool = True

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        check_axes((0,), x)
        return tuple(TensorType((size,), np.int64) for size in (self.count, x.shape[0], self.count))

    def reference(self, x: Array) -> tuple[Array, ...]:
        _, firsts, numbers, counts = np.unique(x, True, True, True, axis=0)
        order = np.arange(firsts.size) if self.sorted else np.argsort(firsts)
        return firsts[order], np.argsort(order)[numbers.ravel()], counts[order]

    def expand(self, g: Builder, x: Value) -> tuple[Value, ...]:
        if product(x.shape[1:]) != 1 or x.dtype.kind not in "iuf":
            raise UnsupportedError("only single numbers can be sorted")
        length = x.shape[0]
        ascending, order = g.apply_all(TopK(0, length, largest=False), [g.reshape(x, [length])])
        ranks = g.iota(length)
        before = g.gather(ascending, g.sub(ranks, 1))
        is_same = g.elementwise("equal", ascending, before)
        if x.dtype.kind == "f":  # NaNs come last, and count as one.
            is_same = g.elementwise("or", is_same, g.elementwise("is_nan", before))
        is_first = g.elementwise("or", g.elementwise("not", is_same), g.elementwise("equal", ranks, 0))
        starts = g.squeeze(self.find_nonzero(g, is_first), 1)
        ends = g.narrow(g.concat([starts, g.sizes([length])], 0), 0, 1, self.count)
        firsts, counts = g.gather(order, starts), g.sub(ends, starts)
        numbers = g.sub(g.apply(Cumulative("sum", 0), g.cast(is_first, np.int64)), 1)
        if not self.sorted:
            firsts, earliest = g.apply_all(TopK(0, self.count, largest=False), [firsts])
            renumbered = g.apply(ScatterElements(), earliest, earliest, g.iota(self.count))
            numbers, counts = g.gather(renumbered, numbers), g.gather(counts, earliest)
        return firsts, g.apply(ScatterElements(), order, order, numbers), counts


def nonzero(g: Builder, x: Value) -> Value:
    """The coordinates of the elements that are not zero, as [count, rank]."""
    if x.constant is not None:
        return g.constant(NonZero(fresh_symbol("count")).reference(x.encoding.decode(x.constant)))
    return g.apply(NonZero(fresh_symbol("count")), x)


def unique(g: Builder, x: Value, *, sort: bool = True) -> list[Value]:
    """The distinct slices along axis 0, followed by the three results of `Unique`."""
    firsts, numbers, counts = g.apply_all(Unique(fresh_symbol("count"), sort), [x])
    return [g.gather(x, firsts), firsts, numbers, counts]
