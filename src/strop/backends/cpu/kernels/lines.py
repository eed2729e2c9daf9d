"""Folding the lines of a tensor, where a line is all the elements that differ only along some axes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import to_real
from strop.backends.cpu.kernels.epilogue import Place
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.backends.cpu.kernels.shuffles import load_strided
from strop.backends.cpu.kernels.sweep import ITEM_ELEMENTS, Sweep, offset_of, spans, strides_of, unravel
from strop.graph import Dim, Encoding, Value
from strop.graph.dims import ceil_div, product, typical

Axis = tuple[Dim, Dim]
"""A size and a stride."""
Combine = Callable[[Var, Var], Var]

_BLOCK_STEPS = 512
"""Longer folds are done in blocks of this many steps, which keeps the rounding error of sums small."""
_PIECE_UNIT = 64
SHORT_LINE = 4
"""Contiguous lines up to this length are folded a line per lane."""


def split_axes(x: Value, axes: Sequence[int]) -> tuple[list[Axis], list[Axis]]:
    """The axes that tell lines apart and those that run along them, with neighbours of one kind merged."""
    kinds: tuple[list[Axis], list[Axis]] = ([], [])
    for axis, (size, stride) in enumerate(zip(x.shape, strides_of(x.shape), strict=True)):
        if size != 1:
            kind = kinds[axis in axes]
            outer = kind.pop()[0] if kind and kind[-1][1] == size * stride else 1
            kind.append((outer * size, stride))
    return kinds[0] or [(1, 0)], kinds[1] or [(1, 0)]


@dataclass(frozen=True)
class Lines:
    """The lines that are being worked on: a few sets of them, each with a vector (or scalar) of results."""

    k: Kernel
    encoding: Encoding
    axes: Sequence[tuple[Index, Dim]]
    lanes: int

    @property
    def length(self) -> Index:
        return math.prod(size for size, _ in self.axes)

    def real(self, stored: Var) -> Var:
        return to_real(self.k, stored, self.encoding)

    def positions(self, at: Index, like: Var) -> Var:
        """Each lane's int32 position in its line, for the vector that a fold met `at` there."""
        raise NotImplementedError

    def fold(self, term: Callable[..., Var], combine: Combine, identity: Var, *given: Sequence[Var]) -> list[Var]:
        """For each set, `term(stored elements, at, *that set's given values)` combined along the line."""
        raise NotImplementedError

    def _nest(
        self, step: int, start: list[Var], combine: Combine, run: Callable[[Index, Any], list[Var]], axis: int = 0
    ) -> list[Var]:
        """Combine `run(offset, part of the last axis or None)` over the other axes and over blocks of the last."""
        k, (size, stride), totals = self.k, self.axes[axis], list(start)
        block = _BLOCK_STEPS * step
        if axis < len(self.axes) - 1:
            for at in k.range(size, carry=totals):
                shift = at * k.size(stride)
                inner = self._nest(step, start, combine, lambda rest, part: run(shift + rest, part), axis + 1)  # noqa: B023
                totals[:] = map(combine, totals, inner)
        elif (isinstance(size, int) and size <= 2 * block) or not start[0].is_float:
            totals = run(0, None)
        else:
            for at in k.range(0, size, block, totals):
                totals[:] = map(combine, totals, run(0, (at, block)))
        return totals


@dataclass(frozen=True)
class OneLine(Lines):
    """A line whose last axis is contiguous. Vectors lie along it, and its results are scalars."""

    source: Pointer
    unroll: int = 4

    def positions(self, at: Index, like: Var) -> Var:
        return self.k.vector(range(like.lanes), np.int32) + self.k.index(at).to(np.int32)

    def fold(self, term: Callable[..., Var], combine: Combine, identity: Var, *given: Sequence[Var]) -> list[Var]:
        k, length = self.k, self.axes[-1][0]
        is_on_codes = identity.dtype == self.source.dtype
        lanes, unroll = k.target.lanes(identity.dtype) if is_on_codes else self.lanes, self.unroll
        if isinstance(length, int):
            lanes = min(lanes, 1 << max(length - 1, 0).bit_length())
            unroll = max(min(unroll, length // lanes), 1)
        neutral, extras = identity.splat(lanes), [values[0].splat(lanes) for values in given]

        def run(offset: Index, part: Any) -> list[Var]:
            totals = [neutral] * unroll
            for at, vectors in spans(k, length, lanes, unroll, totals, part):
                for slot, (shift, count) in enumerate(vectors):
                    value = term((self.source + offset + at + shift).load(lanes, count), at + shift, *extras)
                    if isinstance(count, Var):
                        value = k.select(k.first_lanes(count, lanes), value, neutral)
                    elif count < lanes:
                        value = value.shuffle([*range(count), *range(lanes + count, 2 * lanes)], neutral)
                    totals[slot] = value if totals[slot] is neutral else combine(totals[slot], value)
            while len(totals) > 1:
                totals = [*totals[2:], combine(totals[0], totals[1])]
            return totals

        return [k.fold(self._nest(lanes * unroll, [neutral], combine, run)[0], combine)]


@dataclass(frozen=True)
class SeveralLines(Lines):
    """Up to a vector's worth of contiguous lines that follow each other, with a lane of results for each.

    Each fold passes over them all, so that the processor overlaps the long chains that end neighbouring lines.
    A term's `at` counts `pitch` for each line before its own.
    """

    source: Pointer
    count: Index
    pitch: Index
    unroll: int = 4

    def line(self, index: Index) -> OneLine:
        return OneLine(self.k, self.encoding, self.axes, self.lanes, self.source + index * self.length, self.unroll)

    def spilled(self, vector: Var) -> Pointer:
        (lanes := self.k.local(vector.dtype, self.lanes)).store(vector)
        return lanes

    def fold(self, term: Callable[..., Var], combine: Combine, identity: Var, *given: Sequence[Var]) -> list[Var]:
        k, held, totals = self.k, [self.spilled(vector) for (vector,) in given], [identity.splat(self.lanes)]
        for index in k.range(self.count, carry=totals):

            def shifted(stored: Var, at: Index, *extras: Var, index: Index = index) -> Var:
                return term(stored, index * self.pitch + at, *extras)

            (total,) = self.line(index).fold(shifted, combine, identity, *([(x + index).load()] for x in held))
            totals[0] = k.select(k.vector(range(self.lanes), np.int32) == k.index(index).to(np.int32), total, totals[0])
        return totals


@dataclass(frozen=True)
class SideBySide(Lines):
    """A line in each lane. `sources` has each set's first element and number of lines, which lie `apart`."""

    sources: Sequence[tuple[Pointer, Index]]
    apart: Dim

    def positions(self, at: Index, like: Var) -> Var:
        return self.k.index(at).to(np.int32).splat(like.lanes)

    def fold(self, term: Callable[..., Var], combine: Combine, identity: Var, *given: Sequence[Var]) -> list[Var]:
        k, (size, stride) = self.k, self.axes[-1]
        start = [identity.splat(self.lanes)] * len(self.sources)

        def run(offset: Index, part: Any) -> list[Var]:
            totals = list(start)
            first, last = (0, size) if part is None else (part[0], k.min(part[0] + part[1], size))
            unrolled = range(size) if isinstance(size, int) and size <= SHORT_LINE else None
            for at in unrolled or k.range(first, last, carry=totals):
                for slot, (source, count) in enumerate(self.sources):
                    stored = load_strided(k, source + (offset + at * k.size(stride)), self.apart, self.lanes, count)
                    totals[slot] = combine(totals[slot], term(stored, at, *(values[slot] for values in given)))
            return totals

        return self._nest(1, start, combine, run)


@dataclass(frozen=True)
class Interleaved(Lines):
    """`width` lines whose elements take turns, so that one vector holds several of each."""

    source: Pointer
    width: int

    def positions(self, at: Index, like: Var) -> Var:
        return self.k.vector(np.arange(like.lanes) // self.width, np.int32) + self.k.index(at).to(np.int32)

    def fold(self, term: Callable[..., Var], combine: Combine, identity: Var, *given: Sequence[Var]) -> list[Var]:
        k, size, lanes, width = self.k, self.axes[-1][0], self.lanes, self.width
        together, neutral = 1 << (lanes // width).bit_length() - 1, identity.splat(lanes)
        extras = [vector.part(0, width).splat(lanes) for (vector,) in given]

        def run(offset: Index, part: Any) -> list[Var]:
            totals = [neutral]
            first, count = (0, size) if part is None else (part[0], k.min(part[1], size - part[0]))
            for at, rows in k.tiles(count, together, totals):
                value = term(
                    (self.source + offset + (first + at) * width).load(lanes, rows * width), first + at, *extras
                )
                if rows < together:
                    value = value.shuffle([*range(rows * width), *range(lanes + rows * width, 2 * lanes)], neutral)
                totals[0] = combine(totals[0], value)
            return totals

        (total,) = self._nest(together, [neutral], combine, run)
        for shift in reversed(range(together.bit_length() - 1)):
            total = combine(total, total.part(width << shift, lanes))
        return [total]


class LineSweep:
    """A kernel that computes a few numbers for each line of `x`.

    Results form a tensor in which the folded axes have size 1. Places count its columns from the axis
    `columns_axis`, which is `least_axis` or later. With several `parts`, each line is cut into that many
    pieces, and the results have one more axis in front.
    """

    def __init__(
        self, machine: Machine, name: str, x: Value, axes: Sequence[int], least_axis: int, cost: int, parts: int = 1
    ) -> None:
        self.x, self.parts = x, parts
        self.kept, self.folded = split_axes(x, axes)
        length, self.apart = product(size for size, _ in self.folded), self.kept[-1][1]
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        is_short = len(self.kept) == 1 and isinstance(self.apart, int) and self.apart <= SHORT_LINE
        self.is_side_by_side = self.apart == 1 or (is_short and self.apart != 0 and isinstance(product(shape), int))
        self.columns_axis = least_axis
        if self.apart == 1:  # A vector must stay within the last kept run of axes.
            self.columns_axis = max(least_axis, *(axis + 1 for axis in axes if x.shape[axis] != 1), 0)
        self.lanes = machine.target.vector_bytes // max(x.encoding.decoded.itemsize, 4)
        rows, columns = product(shape[: self.columns_axis]), product(shape[self.columns_axis :])
        is_narrow = isinstance(columns, int) and 0 < 2 * columns <= self.lanes and columns == self.kept[-1][0]
        self.is_interleaved = is_narrow and self.apart == 1 and self.folded[-1][1] == columns and typical(length) > 16
        unroll = (
            1
            if self.apart != 1 or self.is_interleaved
            else 8
            if cost == 1 and self.lanes * 8 <= typical(columns)
            else 4
            if cost < 4
            else 2
        )
        self.sweep = Sweep(
            (parts,), rows, columns, self.lanes, unroll, grain=ITEM_ELEMENTS * parts // max(typical(length), 1)
        )
        self.k = Kernel(machine, name, items=self.sweep.items, cycles=x.type.size * cost // self.lanes)

    def flat_index(self, place: Place) -> Index:
        return place.row * self.k.size(self.sweep.columns) + place.column

    def results(
        self, compute: Callable[[Lines], Sequence[list[Var]]]
    ) -> Iterator[tuple[Sequence[list[Var]], list[Place]]]:
        """Each batch's places, and for each number that `compute` gives, a vector per place."""
        k, (sizes, strides) = self.k, zip(*self.kept, strict=True)
        for batch in self.sweep.batches(k):
            start, axes = self._piece(batch.outer[0])
            common, before = (k, self.x.encoding, axes, self.lanes), batch.outer[0] * k.size(product(sizes))
            lines = [self.flat_index(place) - before for place in batch.places]
            if self.is_side_by_side:
                firsts = [start + offset_of(k, unravel(k, line, sizes), strides) for line in lines]
                sources = [(first, place.count) for first, place in zip(firsts, batch.places, strict=True)]
                if self.is_interleaved:
                    yield compute(Interleaved(*common, firsts[0], int(sizes[-1]))), batch.places
                else:
                    yield compute(SideBySide(*common, sources, self.apart)), batch.places
                continue
            (place,), gathered = batch.places, []
            for lane in k.range(k.min(place.count, self.lanes)):
                source = start + offset_of(k, unravel(k, lines[0] + lane, sizes), strides)
                for (number,) in compute(OneLine(*common, source)):
                    gathered.append(k.local(number.dtype, self.lanes))
                    (gathered[-1] + lane).store(number)
            yield [[numbers.load(self.lanes)] for numbers in gathered], batch.places

    def _piece(self, part: Index) -> tuple[Pointer, list[tuple[Index, Dim]]]:
        """Where a piece of the first line starts, and its axes. The outermost of them is what is cut."""
        k, (size, stride) = self.k, self.folded[0]
        axes = [(k.size(length), step) for length, step in self.folded]
        if self.parts == 1:
            return k.input(self.x), axes
        unit = _PIECE_UNIT if stride == 1 else 1
        each = ceil_div(size, self.parts * unit) * unit
        first = part * k.size(each)
        count = k.size(each) if each * self.parts == size else k.max(k.min(k.size(size) - first, k.size(each)), 0)
        return k.input(self.x) + first * k.size(stride), [(count, stride), *axes[1:]]
