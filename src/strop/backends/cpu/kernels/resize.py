"""Resizing, one output row at a time: input rows are blended first, and then pixels of the blend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real, to_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place, tail_cycles
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32, declines_per_axis
from strop.backends.cpu.kernels.map import vector_plan
from strop.backends.cpu.kernels.sweep import row_kernel, spans, strides_of, unravel
from strop.backends.cpu.targets import Target
from strop.graph import Array, Dim, Node, TensorType, Value
from strop.graph.dims import ceil_div, is_static, product
from strop.ops.resize import Resize
from strop.plan.fusion import Group

_UNROLLED_TAPS = 4
# Their number is exponential in the rank, and one output row cannot be interrupted.
_MOST_BLENDED_ROWS = 2**14


@dataclass(frozen=True)
class _Table:
    """Along one axis, the int32 indices and the weights of each output element's taps."""

    indices: Value
    weights: Value
    taps: int


def _constant(array: Array) -> Value:
    return Value(TensorType(array.shape, array.dtype), constant=array)


def _table(op: Resize, axis: int, old: Dim, new: Dim, machine: Machine, steps: list[Kernel]) -> _Table:
    """A constant table, or one that a step added to `steps` fills in."""
    if isinstance(old, int) and isinstance(new, int):
        indices, weights = op.table(axis, old, new)
        return _Table(_constant(indices.astype(np.int32)), _constant(weights), indices.shape[1])
    reach = op.reach(axis, old, new)
    taps = max(2 * reach, 1)
    table = _Table(Value(TensorType((new, taps), np.int32)), Value(TensorType((new, taps))), taps)
    steps.append(k := Kernel(machine, "resize table"))
    for at in k.range(k.size(new)):
        place, before, after = (k.index(number).to(np.float32) for number in (at, k.size(old), k.size(new)))
        for tap, (index, weight) in enumerate(op.taps(k.math, axis, place, before, after, reach)):
            inside = k.min(k.math.cast(index, np.int32), k.index(k.size(old) - 1).to(np.int32))
            (k.output(table.indices) + at * taps + tap).store(inside)
            (k.output(table.weights) + at * taps + tap).store(weight)
    return table


def _blend(k: Kernel, weights: Pointer, taps: int, load: Callable[[Index], list[Var]]) -> list[Var]:
    """The sum over taps of each tap's vectors times its weight."""
    first = weights.load()
    totals = [vector * first for vector in load(0)]
    for tap in range(1, taps) if taps <= _UNROLLED_TAPS else k.range(1, taps, carry=totals):
        weight = (weights + tap).load()
        totals[:] = [k.fma(vector, weight, total) for vector, total in zip(load(tap), totals, strict=True)]
    return totals


class _Resizer:
    def __init__(self, group: Group, op: Resize, tables: Sequence[_Table], machine: Machine) -> None:
        assert group.head is not None
        self.op, self.tables, (self.x,) = op, tables, group.head.inputs
        self.copies = op.mode == "nearest"
        self.keeps_codes = self.copies and group.head.output.encoding == self.x.encoding
        self.shape = group.output.shape
        self.lanes, unroll = vector_plan(group, machine.target)
        if not self.keeps_codes:
            self.lanes = min(self.lanes, machine.target.lanes())
        self.unroll = 4 if group.output.quantization else max(unroll, 2)
        vectors = self.shape[-2] * ceil_div(self.shape[-1], self.lanes)
        cycles = vectors * (1 + tables[-1].taps + tail_cycles(group))
        if not self.copies:
            rows = product(table.taps for table in tables[:-1])
            cycles = cycles + rows * ceil_div(product(self.x.shape[-2:]), self.lanes)
        self.k, self.rows = row_kernel(machine, "resize", product(self.shape[:-2]), cycles)
        self.epilogue = Epilogue(self.k, group)

    def generate(self) -> Kernel:
        channels = self.shape[-1]
        for row in self.rows:
            indices = unravel(self.k, row, self.shape[:-2])
            line = self._nearest_row(indices) if self.copies else self._blended_row(indices)
            if isinstance(channels, int) and 2 * channels <= self.lanes:
                self._narrow_pixels(line, row, indices[1:], channels)
            else:
                self._wide_pixels(line, row, indices[1:], self.k.size(channels))
        return self.k

    def _narrow_pixels(self, line: Pointer, row: Index, position: Sequence[Index], channels: int) -> None:
        """Several pixels to a vector."""
        k, width, lanes = self.k, self.k.size(self.shape[-2]), 1 << (channels - 1).bit_length()
        for at, count in k.tiles(width, self.lanes // channels):
            pixels = [self._pixel(line, [*position, at + each], 0, [(0, channels)], lanes)[0] for each in range(count)]
            joined = k.concat([pixel.part(0, channels) for pixel in pixels]).part(0, self.lanes)
            self.epilogue.store([joined], [Place(row * width + at, 0, count * channels)])

    def _wide_pixels(self, line: Pointer, row: Index, position: Sequence[Index], channels: Index) -> None:
        """A pixel's last, partial vector moves back to overlap the one before it, where there is one."""
        k, width, lanes = self.k, self.k.size(self.shape[-2]), self.lanes
        overlaps = isinstance(channels, int) and channels >= lanes
        for pixel in k.range(width):
            for start, planned in spans(k, channels, lanes, self.unroll):
                vectors = [(at + n - lanes, lanes) if overlaps and isinstance(n, int) else (at, n) for at, n in planned]
                results = self._pixel(line, [*position, pixel], start, vectors, lanes)
                self.epilogue.store(results, [Place(row * width + pixel, start + at, n) for at, n in vectors])

    def _nearest_row(self, indices: Sequence[Index]) -> Pointer:
        k, strides = self.k, strides_of(self.x.shape)
        source = k.input(self.x) + indices[0] * k.size(strides[0])
        for table, index, stride in zip(self.tables, indices[1:], strides[1:], strict=False):
            source += (k.input(table.indices) + index).load().to(np.int64) * k.size(stride)
        return source

    def _blended_row(self, indices: Sequence[Index]) -> Pointer:
        k, strides, tables, lanes = self.k, strides_of(self.x.shape), self.tables[:-1], self.k.target.lanes()
        taps, length = int(product(table.taps for table in tables)), product(self.x.shape[-2:])
        offsets, weights = k.scratch(np.int64, taps), k.scratch(np.float32, taps)
        for tap in k.range(taps):
            offset, weight = k.index(indices[0] * k.size(strides[0])), k.full(1, np.float32)
            picks = unravel(k, tap, [table.taps for table in tables])
            for table, index, pick, stride in zip(tables, indices[1:], picks, strides[1:], strict=False):
                entry = index * table.taps + pick
                offset += (k.input(table.indices) + entry).load().to(np.int64) * k.size(stride)
                weight *= (k.input(table.weights) + entry).load()
            (offsets + tap).store(offset)
            (weights + tap).store(weight)
        line = k.scratch(np.float32, length + lanes)
        for start, vectors in spans(k, k.size(length), lanes, 2):

            def load(tap: Index, start: Index = start, vectors: Sequence[tuple[int, Index]] = vectors) -> list[Var]:
                source = k.input(self.x) + (offsets + tap).load() + start
                return [load_real(k, source + at, self.x.encoding, lanes, count) for at, count in vectors]

            for (at, _), total in zip(vectors, _blend(k, weights, taps, load), strict=True):
                (line + start + at).store(total)
        return line

    def _pixel(
        self, line: Pointer, position: Sequence[Index], start: Index, vectors: Sequence[tuple[int, Index]], lanes: int
    ) -> list[Var]:
        k, table = self.k, self.tables[-1]
        entry = position[-1] * table.taps

        def load(tap: Index) -> list[Var]:
            source = line + (k.input(table.indices) + entry + tap).load().to(np.int64) * k.size(self.shape[-1]) + start
            return [(source + at).load(lanes, count if self.copies else None) for at, count in vectors]

        if self.copies:
            results = [x if self.keeps_codes else to_real(k, x, self.x.encoding) for x in load(0)]
        else:
            results = _blend(k, k.input(table.weights) + entry, table.taps, load)
        if self.op.coordinates != "tf_crop_and_resize":
            return results
        is_outside = k.full(False, bool)
        for axis, sizes in enumerate(zip(self.x.shape[1:-1], self.shape[1:-1], strict=True)):
            at, old, new = (k.index(number).to(np.float32) for number in (position[axis], *map(k.size, sizes)))
            is_outside |= self.op.is_outside(k.math, axis, at, old, new)
        return [k.select(is_outside, self.op.outside, result) for result in results]


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    op, steps = group.head.op, list[Kernel]()
    assert isinstance(op, Resize)
    sizes = enumerate(zip(group.head.inputs[0].shape[1:-1], op.size, strict=True))
    tables = [_table(op, axis, old, new, machine, steps) for axis, (old, new) in sizes]
    return [*steps, _Resizer(group, op, tables, machine).generate()]


def _declines(node: Node, target: Target) -> str | None:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, Resize)
    if not op.size:
        return "it has no spatial axes"
    if op.antialias and not is_static((*x.shape[1:-1], *op.size)):
        return "antialiasing needs fixed sizes"
    reaches = (op.reach(axis, *sizes) for axis, sizes in enumerate(zip(x.shape[1:-2], op.size, strict=False)))
    if math.prod(max(2 * reach, 1) for reach in reaches) > _MOST_BLENDED_ROWS:
        return f"each output row blends more than {_MOST_BLENDED_ROWS:,} input rows"
    if op.coordinates == "tf_crop_and_resize" and op.mode == "nearest" and x.dtype != np.float32:
        return "nearest cropping needs float32"
    return (declines_per_axis if op.mode == "nearest" else declines_but_float32)(node, target)


FAMILY = Family((Resize,), _generate, _declines)
