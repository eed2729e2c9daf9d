"""Resizing, one output row at a time. The axis that would leave the least to do goes first."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real, to_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place, tail_cycles
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32, declines_per_axis
from strop.backends.cpu.kernels.map import vector_plan
from strop.backends.cpu.kernels.shuffles import permuted
from strop.backends.cpu.kernels.sweep import row_kernel, spans, strides_of, unravel
from strop.backends.cpu.targets import Target
from strop.graph import Array, Dim, Node, TensorType, Value
from strop.graph.dims import ceil_div, is_static, product, typical
from strop.ops.resize import Resize
from strop.plan.fusion import Group
from strop.plan.tails import columns_axis

_Store = Callable[[Sequence[Var], Sequence[Place]], None]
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


class _Pixels:
    """Makes one output row, whose pixels are picked or blended from a line of input pixels."""

    def __init__(self, k: Kernel, group: Group, tables: Sequence[_Table]) -> None:
        assert group.head is not None and isinstance(group.head.op, Resize)
        self.k, self.group, self.op, self.tables, (self.x,) = k, group, group.head.op, tables, group.head.inputs
        self.copies = self.op.mode == "nearest"
        self.keeps_codes = self.copies and group.head.output.encoding == self.x.encoding
        self.shape = group.output.shape
        self.lanes, unroll = vector_plan(group, k.target)
        if not self.keeps_codes:
            self.lanes = min(self.lanes, k.target.lanes())
        self.unroll = 4 if group.output.quantization else max(unroll, 2)
        self.is_narrow = isinstance(self.shape[-1], int) and 2 * self.shape[-1] <= self.lanes

    def emit_row(self, row: Index, indices: Sequence[Index], target: Pointer | None = None) -> None:
        """Row number `row` of the whole output, at `indices`. It goes to `target`, if not to its own place."""
        k, epilogue = self.k, Epilogue(self.k, self.group)

        def store(results: Sequence[Var], places: Sequence[Place]) -> None:
            first, channels = row * k.size(self.shape[-2]), k.size(self.shape[-1])
            moved = [
                Place(first + at.row, at.column, at.count, target and target + at.row * channels + at.column)
                for at in places
            ]
            epilogue.store(results, moved)

        self._spread(self._nearest_row(indices) if self.copies else self._blended_row(indices), indices[1:], store)

    def _spread(self, line: Pointer, position: Sequence[Index], store: _Store) -> None:
        """Resize a line along its length. Places count pixels from its start."""
        k, width, channels = self.k, self.k.size(self.shape[-2]), self.k.size(self.shape[-1])
        if self.is_narrow and isinstance(channels, int):  # Several pixels to a vector.
            lanes = 1 << (channels - 1).bit_length()
            for at, count in k.tiles(width, self.lanes // channels):
                pixels = [self._pixel(line, [*position, at + n], 0, [(0, channels)], lanes)[0] for n in range(count)]
                joined = k.concat([pixel.part(0, channels) for pixel in pixels]).part(0, self.lanes)
                store([joined], [Place(at, 0, count * channels)])
            return
        # A pixel's last, partial vector moves back to overlap the one before it, where there is one.
        lanes = self.lanes
        overlaps = isinstance(channels, int) and channels >= lanes
        for pixel in k.range(width):
            for start, planned in spans(k, channels, lanes, self.unroll):
                vectors = [(at + n - lanes, lanes) if overlaps and isinstance(n, int) else (at, n) for at, n in planned]
                results = self._pixel(line, [*position, pixel], start, vectors, lanes)
                store(results, [Place(pixel, start + at, n) for at, n in vectors])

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


class _Rows(_Pixels):
    """For few channels in an image that grows taller: input rows are widened once, and output rows blend those."""

    def __init__(self, k: Kernel, group: Group, tables: Sequence[_Table]) -> None:
        super().__init__(k, group, tables)
        self.taps, self.length = tables[0].taps, product(self.shape[-2:])
        self.dtype = self.x.dtype if self.keeps_codes else np.dtype(np.float32)
        pitch = ceil_div(self.length, self.lanes) * self.lanes
        self.kept, self.pitch = k.scratch(self.dtype, self.taps * pitch), k.size(pitch)
        self.sources = k.local(np.int64, self.taps)
        """The input row that each kept one was made from. Neighbouring rows take different slots."""
        self.sources.store(k.full(-1, np.int64, self.taps))

    def emit_row(self, row: Index, indices: Sequence[Index], target: Pointer | None = None) -> None:
        k, table, (image, y) = self.k, self.tables[0], indices

        def source(tap: Index) -> Var:
            index = (k.input(table.indices) + y * self.taps + tap).load()
            return image * k.size(self.x.shape[1]) + index.to(np.int64)

        def slot(tap: Index) -> Var:
            return source(tap) & (self.taps - 1)

        for tap in k.range(self.taps):
            wanted, at = source(tap), slot(tap)
            with k.when((self.sources + at).load() != wanted):
                (self.sources + at).store(wanted)
                self._widen(k.input(self.x) + wanted * k.size(product(self.x.shape[2:])), self.kept + at * self.pitch)
        lines = [self.kept + slot(tap) * self.pitch for tap in range(self.taps)]
        weights = [(k.input(table.weights) + y * self.taps + tap).load() for tap in range(self.taps)]
        epilogue = Epilogue(k, self.group, 2)
        for start, vectors in spans(k, k.size(self.length), self.lanes, 4):
            results = [(lines[0] + start + at).load(self.lanes) for at, _ in vectors]
            if not self.copies:
                results = [first * weights[0] for first in results]
                for line, weight in zip(lines[1:], weights[1:], strict=True):
                    loads = [(line + start + at).load(self.lanes) for at, _ in vectors]
                    results = [k.fma(load, weight, total) for load, total in zip(loads, results, strict=True)]
            epilogue.store(results, [Place(row, start + at, n, target and target + start + at) for at, n in vectors])

    def _widen(self, source: Pointer, target: Pointer) -> None:
        k, lanes, channels = self.k, self.lanes, self.shape[-1]
        picks = self._picks() if self.is_narrow and self.dtype == np.float32 else None
        if picks or not self.copies:  # A copy can be read past its end.
            length = product(self.x.shape[2:])
            stored, source = source, k.scratch(np.float32, length + lanes)
            for start, ((_, count),) in spans(k, k.size(length), lanes):
                (source + start).store(load_real(k, stored + start, self.x.encoding, lanes, count))
        if picks:
            self._permute(source, target, *picks)
            return

        def store(results: Sequence[Var], places: Sequence[Place]) -> None:
            for result, at in zip(results, places, strict=True):
                (target + at.row * k.size(channels) + at.column).store(result, at.count)

        self._spread(source, [0], store)

    def _picks(self) -> tuple[Array, Array] | None:
        """Each element's inputs and weights as [vectors, taps, lanes], if a vector's lie within one vector."""
        table, channels = self.tables[1], int(self.shape[-1])
        if table.indices.constant is None or table.weights.constant is None:
            return None

        def by_vector(elements: Array) -> Array:
            whole = np.pad(elements.reshape(-1, table.taps), [(0, -int(self.length) % self.lanes), (0, 0)], "edge")
            return whole.reshape(-1, self.lanes, table.taps).swapaxes(1, 2)

        inputs = by_vector(table.indices.constant[:, None] * channels + np.arange(channels, dtype=np.int32)[:, None])
        weights = by_vector(np.repeat(table.weights.constant, channels, 0))
        return (inputs, weights) if np.ptp(inputs, axis=2).max() < self.lanes else None

    def _permute(self, line: Pointer, target: Pointer, inputs: Array, weights: Array) -> None:
        k, (vectors, taps, lanes), firsts = self.k, inputs.shape, inputs.min(2, keepdims=True)
        starts, picks, factors = map(k.weights, (firsts, inputs - firsts, weights))
        for vector in k.range(vectors):
            terms = []
            for entry in (vector * taps + tap for tap in range(taps)):
                near = (line + (starts + entry).load().to(np.int64)).load(lanes)
                terms.append(
                    (permuted(near, (picks + entry * lanes).load(lanes)), (factors + entry * lanes).load(lanes))
                )
            total = terms[0][0] if self.copies else terms[0][0] * terms[0][1]
            for picked, factor in terms[1:]:
                total = k.fma(picked, factor, total)
            (target + vector * lanes).store(total)


def resizer(k: Kernel, group: Group, steps: list[Kernel]) -> _Pixels:
    """What makes a group's rows. Sizes that vary add `steps`, which must run first."""
    assert group.head is not None
    op = group.head.op
    assert isinstance(op, Resize)
    shape, sizes = group.head.inputs[0].shape, enumerate(zip(group.head.inputs[0].shape[1:-1], op.size, strict=True))
    tables = [_table(op, axis, old, new, k.machine, steps) for axis, (old, new) in sizes]
    plain = _Pixels(k, group, tables)
    is_taller = len(shape) == 4 and typical(op.size[0]) > typical(shape[1]) and tables[0].taps in (1, 2, 4)
    is_flat = is_taller and columns_axis(group) <= 2 and op.coordinates != "tf_crop_and_resize"
    # With many channels, whole output rows would outgrow the first-level cache, and pixels cost little.
    has_few = plain.is_narrow or (not plain.copies and isinstance(shape[-1], int) and shape[-1] <= plain.lanes)
    return _Rows(k, group, tables) if is_flat and has_few and group.output.dtype != bool else plain


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    op = group.head.op
    assert isinstance(op, Resize)
    shape, x, lanes, steps = group.output.shape, group.head.inputs[0], machine.target.lanes(), list[Kernel]()
    taps = [max(2 * op.reach(axis, *sizes), 1) for axis, sizes in enumerate(zip(x.shape[1:-1], op.size, strict=True))]
    cycles = ceil_div(product(shape[-2:]), lanes) * (2 + taps[-1] + tail_cycles(group))
    cycles = cycles + (op.mode != "nearest") * math.prod(taps[:-1]) * ceil_div(product(x.shape[-2:]), lanes)
    k, rows = row_kernel(machine, "resize", product(shape[:-2]), cycles)
    maker = resizer(k, group, steps)
    for row in rows:
        maker.emit_row(row, unravel(k, row, shape[:-2]))
    return [*steps, k]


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
