"""Recurrent cells: the operator's own `step`, run on rows in scratch memory, with products by packed weights.

A work item is a few sequences from start to end, since each time step needs the one before it. Where the weights
are large, the program itself loops over time, and an item is a part of the units for all sequences.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.accumulate import accumulate
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.matmul import LONGEST_INTEGER_SUM
from strop.backends.cpu.kernels.rows import Row, RowMath, Spot, StoredRow, combined, stored_row
from strop.backends.cpu.kernels.sweep import spans
from strop.backends.cpu.kernels.tile import Tile, pack_panels
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Array, Node, TensorType, Value
from strop.graph.dims import ceil_div, typical
from strop.ops.recurrent import Gru, Recurrent
from strop.plan.fusion import Group

_SEQUENCES_AT_ONCE = 4
_SUMS_FOR_ONE_SEQUENCE = 10
_LEAST_SHARED_BYTES = 512 << 10
"""A time step with fewer weights takes little longer than handing it to other threads."""
_MATRICES = ("weights", "projection")
_VARYING = ("gates", "hidden", "cell", "lengths")


@dataclass(frozen=True)
class _Grid:
    """Numbers that are whole multiples of `step`: at most 256 of them, from `least` on where that is known."""

    step: float
    least: int | None


_DYNAMIC_GRIDS: dict[str | None, _Grid] = {"symmetric": _Grid(1.0, -128), "asymmetric": _Grid(1.0, None)}


class _CellMath(RowMath):
    """Adds the cell's constants. `grids` has the rows that are known to hold 8-bit numbers."""

    def __init__(self, k: Kernel, layer: "_Layer", first: Index, shares: int = 1, share: Index = 0) -> None:
        """For the sequences from `first`, and one of some equal `shares` of the units."""
        super().__init__(k, k.min(k.size(layer.batch) - first, layer.most), layer.most)
        self.op, self.operands, self.first, self.shares, self.share = layer.op, layer.operands, first, shares, share
        self.units = layer.units // shares
        self.wholes: dict[Row, Row] = {}
        """The whole state, which products need, for a share of it."""
        self.grids: dict[Row, _Grid] = {}
        # Every other time step reads the weights backwards, and so starts with those that are still in the cache.
        self.goes_backwards: Var | bool = False

    def _parts(self, name: str, whole: Array, parts: range) -> Array:
        """For each share, some gates' parts of a constant, each padded to whole vectors."""
        length = len(whole) if name.startswith("projection") else self.units
        chosen = whole.reshape(-1, self.shares, length, *whole.shape[1:])[parts.start : parts.stop].swapaxes(0, 1)
        return np.pad(chosen, [(0, 0), (0, 0), (0, self.padded(length) - length), *[(0, 0)] * (whole.ndim - 1)])

    def _own(self, shares: Array) -> Pointer:
        return self.k.weights(shares) + self.share * shares[0].size

    def row(self, name: str, part: int = 0) -> Row:
        value = self.operands[name]
        assert value.constant is not None
        numbers = self._parts(name, value.encoding.decode(value.constant), range(part, part + 1))
        return stored_row(self._own(numbers), 1, 0, self.lanes)

    def products(self, row: Row, matrix: str, parts: range) -> list[Row]:
        value = self.operands[matrix]
        assert value.constant is not None
        length = len(value.constant) if matrix == "projection" else self.units
        sums, row = self.new_row(len(parts) * self.padded(length)), self.wholes.get(row, row)
        grid, quantization = self.grids.get(row, _DYNAMIC_GRIDS.get(self.op.dynamic)), value.quantization
        is_narrow = value.dtype.itemsize == 1 and row.length < LONGEST_INTEGER_SUM
        if grid and quantization and quantization.axis in (None, 0) and is_narrow:
            weights = self._parts(matrix, value.encoding.centred(value.constant), parts)
            scales = np.broadcast_to(quantization.scale * grid.step, len(value.constant)).astype(np.float32)
            self._multiply_integers(row, grid, weights, self._parts(matrix, scales, parts), sums)
        else:
            weights = self._parts(matrix, value.encoding.decode(value.constant), parts)
            self._multiply(FLOAT32_DOT, self.stored(row), weights, sums, lambda total, _: total)
        starts = range(0, sums.length, self.padded(length))
        return [stored_row(sums.start + start, length, sums.stride, self.lanes) for start in starts]

    def _multiply_integers(self, row: Row, grid: _Grid, weights: Array, scales: Array, sums: StoredRow) -> None:
        k, lanes = self.k, self.lanes
        are_bytes = -128 <= weights.min() <= weights.max() < 128
        dot = k.target.integer_dots[0 if are_bytes and grid.least is not None else -1]
        # Steps are shifted into the range of an 8-bit dot, and what that adds to the sums is taken off again.
        shift = np.iinfo(dot.data).min - grid.least if dot.data.itemsize == 1 and grid.least is not None else 0
        data = combined(lambda x: (k.target.instructions.round(k, x * (1 / grid.step)) + shift).to(dot.data), row)
        excess, units = self._own((shift * weights.sum(-1)).astype(np.int32)), self._own(scales)

        def real(total: Var, column: Index) -> Var:
            exact = total - (excess + column).load(lanes) if shift else total
            return exact.to(np.float32) * (units + column).load(lanes)

        stored = weights.astype(np.int8 if are_bytes else dot.weights)
        self._multiply(dot, self.stored(data, dot.data), stored, sums, real)

    def _heights(self) -> Iterator[int]:
        """The rows of the tile. Spare ones repeat the last sequence."""
        if isinstance(self.sequences, int):
            yield self.sequences
            return
        for height in dict.fromkeys([1, self.most]):
            with self.k.when((self.sequences > 1) == (height > 1)):
                yield height

    def _multiply(
        self, dot: Dot, data: StoredRow, weights: Array, sums: StoredRow, real: Callable[[Var, Index], Var]
    ) -> None:
        """A lone sequence takes several panels at once, to have enough independent sums."""
        k, lanes = self.k, self.lanes
        tiles = (Tile(dot, _SEQUENCES_AT_ONCE, vectors, lanes) for vectors in range(4, 0, -1))
        tile = next(tile for tile in tiles if tile.fits(k.target))
        widest = min(_SUMS_FOR_ONE_SEQUENCE, sums.length // lanes)
        if self.most == 1:
            vectors = sums.length // lanes
            tile = replace(tile, vectors=math.ceil(vectors / math.ceil(vectors / widest)))
        packed = pack_panels(tile, weights.reshape(self.shares, sums.length, 1, -1))
        panels, column_elements = self._own(packed), packed[0, 0].size // tile.columns
        for height in self._heights():
            width = tile.columns * (max(widest // tile.vectors, 1) if height == 1 else 1)
            for column, count in k.tiles(sums.length, width):
                if isinstance(column, Var):
                    column = k.select(self.goes_backwards, (sums.length // width - 1) * width - column, column)
                starts = range(0, count, lanes)
                sources = [
                    panels + (column + at - at % tile.columns) * column_elements + at % tile.columns * tile.depth
                    for at in starts
                ]
                totals = [k.full(0, tile.dot.sums, lanes)] * (height * len(starts))
                rows = [data.at(Spot(k.min(row, self.sequences - 1), 0)) for row in range(height)]
                accumulate(k, tile, totals, rows, sources, data.length)
                spots = [Spot(row, column + at) for row in range(height) for at in starts]
                for spot, total in zip(spots, totals, strict=True):
                    sums.at(spot).store(real(total, spot.column))


def _read(m: RowMath, value: Value, first: Index, offset: Index, target: StoredRow) -> None:
    """Decode part of each sequence's row of a tensor, starting at its row `first`."""
    k = m.k
    for sequence in k.range(m.sequences):
        source = k.input(value) + (first + sequence) * int(value.shape[-1]) + offset
        for at, ((_, count),) in spans(k, target.length, m.lanes):
            target.at(Spot(sequence, at)).store(load_real(k, source + at, value.encoding, m.lanes, count))


def _write(m: RowMath, row: Row, value: Value, first: Index, offset: Index = 0) -> None:
    k, epilogue = m.k, Epilogue.plain(m.k, value)
    for sequence in k.range(m.sequences):
        for at, ((_, count),) in spans(k, row.length, m.lanes):
            epilogue.store([Spot(sequence, at)[row]], [Place(first + sequence, offset + at, count)])


class _Layer:
    def __init__(self, node: Node, machine: Machine) -> None:
        assert isinstance(node.op, Recurrent)
        self.node, self.op, self.machine = node, node.op, machine
        self.operands = dict(zip(self.op.operands, node.inputs, strict=True))
        self.duration, self.batch, width = self.operands["gates"].shape
        self.units, self.most = int(width) // self.op.gate_count, max(min(typical(self.batch), _SEQUENCES_AT_ONCE), 1)
        self.step_work = self.batch * sum(x.type.size for name, x in self.operands.items() if name in _MATRICES)

    def shares(self) -> int:
        """Into how many the units are cut, if that lets threads divide the weights or sequences reuse them."""
        op, size, lanes = self.op, int(self.operands["weights"].type.nbytes), self.machine.target.lanes()
        if op.dynamic or {"projection", "norm_weights"} & set(op.extras):
            return 1  # A unit then needs the results of the others within a step.
        if isinstance(op, Gru) and not op.linear_before_reset:
            return 1
        is_reused = size > self.machine.target.l2_bytes and typical(self.batch) > _SEQUENCES_AT_ONCE
        if not (is_reused or (self.machine.threads > 1 and size >= _LEAST_SHARED_BYTES)):
            return 1
        return next((self.units // width for width in (4 * lanes, 2 * lanes, lanes) if self.units % width == 0), 1)

    def _mark_grid(self, m: _CellMath, row: Row) -> None:
        hidden = self.operands["hidden"]
        is_bytes = hidden.dtype.itemsize == 1 and hidden.encoding == self.node.outputs[1].encoding
        if not self.op.dynamic and hidden.quantization and is_bytes:
            least = hidden.encoding.code_range[0] - hidden.quantization.zero_point
            m.grids[row] = _Grid(hidden.quantization.scale, least)

    def _advance(self, m: _CellMath, step: Index, states: Sequence[StoredRow], following: Sequence[StoredRow]) -> None:
        """One time step, from some states into others, which may be the same."""
        k, op, stride = m.k, self.op, m.padded(m.units)
        time = k.size(self.duration) - 1 - step if op.reverse else step
        first, offset = time * k.size(self.batch) + m.first, m.share * m.units
        inputs = m.new_row(op.gate_count * stride)
        m.goes_backwards = (step & 1) != 0

        def gate(index: Index) -> StoredRow:
            return stored_row(inputs.start + index * stride, m.units, inputs.stride, m.lanes)

        def is_running(spot: Spot) -> Var:
            return (k.input(self.operands["lengths"]) + m.first + spot.sequence).load().to(np.int64) > time

        for index in k.range(op.gate_count):
            _read(m, self.operands["gates"], first, index * self.units + offset, gate(index))
        encodings = [output.encoding for output in self.node.outputs[1:]]
        results = op.step(m, list(map(gate, range(op.gate_count))), states, encodings)
        shown: Row = following[0]
        if "lengths" in self.operands:
            results = [m.where(Row(1, is_running), new, old) for new, old in zip(results, states, strict=True)]
            shown = m.where(Row(1, is_running), shown, 0)
        m.assign(following, results)
        _write(m, shown, self.node.outputs[0], first, offset)

    def whole(self) -> Kernel:
        work, most = self.duration * self.step_work, self.most
        cycles = work // self.machine.target.lanes()
        k = Kernel(self.machine, self.op.name.lower(), items=ceil_div(self.batch, most), cycles=cycles)
        k.multiply_adds = work
        for item in k.each_item():
            m = _CellMath(k, self, item * most)
            states = [m.new_row(int(self.operands[name].shape[1])) for name in self.op.states]
            for name, state in zip(self.op.states, states, strict=True):
                _read(m, self.operands[name], m.first, 0, state)
            self._mark_grid(m, states[0])
            for step in k.range(k.size(self.duration)):
                self._advance(m, step, states, states)
            for state, output in zip(states, self.node.outputs[1:], strict=True):
                _write(m, state, output, m.first)
        return k

    def in_shares(self, shares: int) -> list[Kernel]:
        """The states alternate between two copies. Each unit's sums are formed as in `whole`, so the bits are equal."""
        name, lanes = self.op.name.lower(), self.machine.target.lanes()
        copies = [Value(TensorType((2, self.batch, self.units))) for _ in self.op.states]
        counter, is_over = Value(TensorType((), np.int64)), Value(TensorType((), np.bool_))
        start, tick, end = (Kernel(self.machine, f"{name} {part}") for part in ("start", "clock", "end"))

        def rows(m: _CellMath, step: Index, length: int, offset: Index = 0) -> list[StoredRow]:
            at = ((step & 1) * m.k.size(self.batch) + m.first) * self.units + offset
            return [stored_row(m.k.input(copy) + at, length, self.units, lanes) for copy in copies]

        def groups(k: Kernel, *share: Any) -> Iterator[_CellMath]:
            return (_CellMath(k, self, first, *share) for first in k.range(0, k.size(self.batch), self.most))

        start.output(counter).store(start.full(0))
        for m in groups(start):
            for state, row in zip(self.op.states, rows(m, 0, self.units), strict=True):
                _read(m, self.operands[state], m.first, 0, row)

        # Weights arrive from the second-level cache at best.
        k = Kernel(self.machine, name, items=shares, cycles=self.step_work // lanes + self.units**2 // 4)
        k.multiply_adds, step = self.step_work, k.input(counter).load()
        with k.when(step < k.size(self.duration)):
            for item in k.each_item():
                for m in groups(k, shares, k.select((step & 1) != 0, k.begin + k.end - 1 - item, item)):
                    states, following = (rows(m, step + ahead, m.units, m.share * m.units) for ahead in (0, 1))
                    m.wholes[states[0]] = rows(m, step, self.units)[0]
                    self._mark_grid(m, m.wholes[states[0]])
                    self._advance(m, step, states, following)

        tick.output(counter).store(done := tick.input(counter).load() + 1)
        tick.output(is_over).store(done >= tick.size(self.duration))
        tick.loop = 2, is_over
        for m in groups(end):
            for row, output in zip(rows(m, end.size(self.duration), self.units), self.node.outputs[1:], strict=True):
                _write(m, row, output, m.first)
        return [start, k, tick, end]


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    layer = _Layer(node, machine)
    return layer.in_shares(shares) if (shares := layer.shares()) > 1 else [layer.whole()]


def _declines(node: Node, target: Target) -> str | None:
    assert isinstance(node.op, Recurrent)
    operands = list(zip(node.op.operands, node.inputs, strict=True))
    if any(value.constant is None or not value.constant.size for name, value in operands if name not in _VARYING):
        return "its weights must be constants"
    varying = [value for name, value in operands if name in _VARYING]
    if not all(isinstance(value.shape[-1], int) for value in varying if value.rank > 1):
        return "its widths must be fixed"
    return declines_but_float32(Node(node.op, varying, node.outputs), target)


FAMILY = Family((Recurrent,), _generate, _declines, takes_tail=False)
