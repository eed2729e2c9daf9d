"""Walking over a tensor in work items and vectors, for kernels that compute each output element on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.epilogue import Place
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.graph import Dim, Shape
from strop.graph.dims import ceil_div, product, typical

ITEM_ELEMENTS = 4096
"""About how many cheap elements make a work item: enough to hide the cost of finding it."""
_Piece = tuple[Index, int, Index, list[tuple[int, int, Index]]]
"""A batch's first row, its rows, its first column, and each vector's two offsets and count."""


def strides_of(shape: Shape) -> tuple[Dim, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def unravel(k: Kernel, index: Index, shape: Sequence[Dim]) -> list[Index]:
    """A flat index as one index per axis."""
    indices: list[Index] = []
    for axis in reversed(range(len(shape))):
        index, rest = k.divmod(index, k.size(shape[axis])) if product(shape[:axis]) != 1 else (0, index)
        indices.append(0 if shape[axis] == 1 else rest)
    return indices[::-1]


def offset_of(k: Kernel, indices: Sequence[Index], strides: Sequence[Dim]) -> Index:
    return sum((index * k.size(stride) for index, stride in zip(indices, strides, strict=True) if stride != 0), 0)


def spans(
    k: Kernel,
    length: Index,
    lanes: int,
    unroll: int = 1,
    carry: list[Any] | None = None,
    part: tuple[Index, int] | None = None,
) -> Iterator[tuple[Index, list[tuple[int, Index]]]]:
    """Cover `length` elements by batches of vectors: each batch's start, and its vectors' offsets and counts.

    With `part`, a start and a size that are whole batches, only that much is covered.
    """
    step = lanes * unroll
    whole = length - length % step
    start, stop = (0, whole) if part is None else (part[0], part[0] + part[1])
    for at in k.range(start, whole if part is None else k.min(whole, stop), step, carry):
        yield at, [(offset, lanes) for offset in range(0, step, lanes)]
    if step == 1 or (isinstance(length, int) and length == whole):
        return
    with k.when(part is None or length <= stop, carry):
        if isinstance(length, int):
            rest = length % step
            yield whole, [(offset, min(lanes, rest - offset)) for offset in range(0, rest, lanes)]
        else:
            for at in k.range(whole, length, lanes, carry):
                yield at, [(0, length - at)]


def row_kernel(machine: Machine, name: str, rows: Dim, row_cycles: Dim) -> tuple[Kernel, Iterator[Index]]:
    """A kernel whose work is independent rows, and the loop over those of a call."""
    each = max(ITEM_ELEMENTS // 4 // max(typical(row_cycles), 1), 1)
    k = Kernel(machine, name, items=ceil_div(rows, each), cycles=rows * row_cycles)
    if k.items == 1:
        return k, k.range(k.size(rows))
    return k, k.range(k.begin * each, k.min(k.end * each, k.size(rows)))


def as_bits(pointer: Pointer) -> Pointer:
    """The same elements as unsigned integers, for moving them whatever they are."""
    return pointer.view(f"u{pointer.dtype.itemsize}")


def copy_elements(k: Kernel, source: Pointer | Var, target: Pointer, length: Index) -> None:
    """Copy `length` elements, or fill them with a scalar, without masked moves."""
    lanes = k.target.lanes(target.dtype)

    def move(at: Index, count: int) -> None:
        (target + at).store(source.splat(count) if isinstance(source, Var) else (source + at).load(count))

    if isinstance(length, int):
        width = min(lanes, 1 << max(length.bit_length() - 1, 0))
        for at, vectors in spans(k, length, width, 4):
            for offset, count in vectors:  # The last vector overlaps the one before it.
                move(at + offset + count - width, width)
        return
    for at in k.range(0, length - (2 * lanes - 1), 2 * lanes):
        move(at, lanes)
        move(at + lanes, lanes)
    with k.when(length >= lanes):
        move(k.max(length - 2 * lanes, 0), lanes)
        move(length - lanes, lanes)
    for at in k.range(k.select(length < lanes, length, 0)):
        move(at, 1)


@dataclass(frozen=True)
class Batch:
    """Vectors to compute together. Each place's row counts through the whole output.

    `outer` and `row` are the indices of the first row. Each of `offsets` is a place's distance, in rows and
    columns, from the batch's first `row` and `column`.
    """

    outer: list[Index]
    row: Index
    column: Index
    offsets: list[tuple[int, int]]
    places: list[Place]
    height: int
    """How many rows the vectors touch."""


@dataclass(frozen=True)
class Sweep:
    """A walk over [*outer, rows, columns], `unroll` vectors at a time.

    Short rows are taken several at once. With `wraps`, a vector then runs on from one row into the next.
    A work item has about `grain` elements.
    """

    outer: Shape
    rows: Dim
    columns: Dim
    lanes: int
    unroll: int = 1
    wraps: bool = False
    grain: int = ITEM_ELEMENTS

    @property
    def _item_columns(self) -> int:
        return -(-max(self.grain, 1) // (self.lanes * self.unroll)) * self.lanes * self.unroll

    @property
    def _is_short(self) -> bool:
        return isinstance(self.columns, int) and self.columns <= self._item_columns

    @property
    def rows_at_once(self) -> int:
        if not isinstance(self.columns, int):
            return 1
        columns, lanes = self.columns, self.lanes
        if not self.wraps or columns % lanes == 0:
            return max(self.unroll // -(-columns // lanes), 1)

        def merit(rows: int) -> tuple[float, int]:
            vectors = -(-rows * columns // lanes)
            return rows * columns / vectors, -abs(vectors - self.unroll)

        return max(range(1, 4 * lanes // columns + 1), key=merit, default=1)

    @property
    def _item_rows(self) -> int:
        return max(self.grain // int(self.columns) // self.rows_at_once, 1) * self.rows_at_once

    @property
    def _item_shape(self) -> Shape:
        if self._is_short:
            return *self.outer, ceil_div(self.rows, self._item_rows)
        return *self.outer, self.rows, ceil_div(self.columns, self._item_columns)

    @property
    def items(self) -> Dim:
        return product(self._item_shape)

    def batches(self, k: Kernel) -> Iterator[Batch]:
        for item in k.each_item():
            indices = unravel(k, item, self._item_shape)
            outer, inner = indices[: len(self.outer)], indices[len(self.outer) :]
            first = offset_of(k, outer, strides_of((*self.outer, self.rows))[:-1])
            for row, height, column, vectors in (
                self._short_rows(k, *inner) if self._is_short else self._long_row(k, *inner)
            ):
                places = [Place(first + row + down, column + across, count) for down, across, count in vectors]
                yield Batch(outer, row, column, [vector[:2] for vector in vectors], places, height)

    def _long_row(self, k: Kernel, row: Index, block: Index | None = None) -> Iterator[_Piece]:
        part = None if block is None else (block * self._item_columns, self._item_columns)
        for column, vectors in spans(k, k.size(self.columns), self.lanes, self.unroll, part=part):
            yield row, 1, column, [(0, offset, count) for offset, count in vectors]

    def _short_rows(self, k: Kernel, block: Index) -> Iterator[_Piece]:
        rows, step, start = k.size(self.rows), self.rows_at_once, block * self._item_rows
        stop = k.min(rows, start + self._item_rows)
        if step == 1:
            for row in k.range(start, stop):
                yield from self._long_row(k, row)
            return
        whole = rows - rows % step
        for row in k.range(start, k.min(stop, whole), step):
            yield row, step, 0, self._vectors(step)
        if isinstance(rows, Var):
            for row in k.range(whole, stop):
                yield row, 1, 0, self._vectors(1)
        elif rows % step:
            with k.when(stop == rows):
                yield whole, rows % step, 0, self._vectors(rows % step)

    def _vectors(self, rows: int) -> list[tuple[int, int, Index]]:
        columns, lanes = int(self.columns), self.lanes
        if self.wraps:
            return [(0, at, min(lanes, rows * columns - at)) for at in range(0, rows * columns, lanes)]
        return [(row, at, min(lanes, columns - at)) for row in range(rows) for at in range(0, columns, lanes)]
