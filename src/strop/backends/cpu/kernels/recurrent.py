"""Recurrent cells: the operator's own `step`, run on rows in scratch memory, with products by packed weights.

A work item is a few sequences from start to end, since each time step needs the one before it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.rows import Row, RowMath, Spot, StoredRow, combined, stored_row
from strop.backends.cpu.kernels.sweep import spans
from strop.backends.cpu.kernels.tile import Tile, accumulate, pack_panels
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Array, Node, Value
from strop.graph.dims import ceil_div, typical
from strop.ops.recurrent import Recurrent
from strop.plan.fusion import Group

_SEQUENCES_AT_ONCE = 4
_SUMS_FOR_ONE_SEQUENCE = 10
_LONGEST_INTEGER_SUM = 2**31 // 255**2
_VARYING = ("gates", "hidden", "cell", "lengths")


@dataclass(frozen=True)
class _Grid:
    """Numbers that are whole multiples of `step`: at most 256 of them, from `least` on where that is known."""

    step: float
    least: int | None


_DYNAMIC_GRIDS: dict[str | None, _Grid] = {"symmetric": _Grid(1.0, -128), "asymmetric": _Grid(1.0, None)}


class _CellMath(RowMath):
    """Adds the cell's constants. `grids` has the rows that are known to hold 8-bit numbers."""

    def __init__(self, k: Kernel, sequences: Index, most: int, op: Recurrent, operands: Mapping[str, Value]) -> None:
        super().__init__(k, sequences, most)
        self.op, self.operands = op, operands
        self.units = int(operands["gates"].shape[2]) // op.gate_count
        self.grids: dict[Row, _Grid] = {}
        # Every other time step reads the weights backwards, and so starts with those that are still in the cache.
        self.goes_backwards: Var | bool = False

    def _parts(self, name: str, whole: Array, parts: range) -> Array:
        """Some gates' parts of a constant, each padded to whole vectors."""
        length = len(whole) if name.startswith("projection") else self.units
        chosen = whole.reshape(-1, length, *whole.shape[1:])[parts.start : parts.stop]
        return np.pad(chosen, [(0, 0), (0, self.padded(length) - length), *[(0, 0)] * (whole.ndim - 1)])

    def row(self, name: str, part: int = 0) -> Row:
        value = self.operands[name]
        assert value.constant is not None
        numbers = self._parts(name, value.encoding.decode(value.constant), range(part, part + 1))
        return stored_row(self.k.weights(numbers), 1, 0, self.lanes)

    def products(self, row: Row, matrix: str, parts: range) -> list[Row]:
        value = self.operands[matrix]
        assert value.constant is not None
        length = len(value.constant) if matrix == "projection" else self.units
        sums = self.new_row(len(parts) * self.padded(length))
        grid, quantization = self.grids.get(row, _DYNAMIC_GRIDS.get(self.op.dynamic)), value.quantization
        is_narrow = value.dtype.itemsize == 1 and row.length < _LONGEST_INTEGER_SUM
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
        excess, units = k.weights((shift * weights.sum(-1)).astype(np.int32)), k.weights(scales)

        def real(total: Var, column: Index) -> Var:
            exact = total - (excess + column).load(lanes) if shift else total
            return exact.to(np.float32) * (units + column).load(lanes)

        stored = weights.astype(np.int8 if are_bytes else dot.weights)
        self._multiply(dot, self.stored(data, dot.data), stored, sums, real)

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
        packed = pack_panels(tile, weights.reshape(sums.length, 1, -1))
        panels, column_elements = k.weights(packed), packed[0].size // tile.columns
        for first, height in k.tiles(self.sequences, _SEQUENCES_AT_ONCE):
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
                rows = [data.at(Spot(first + row, 0)) for row in range(height)]
                accumulate(k, tile, totals, rows, sources, data.length)
                spots = [Spot(first + row, column + at) for row in range(height) for at in starts]
                for spot, total in zip(spots, totals, strict=True):
                    sums.at(spot).store(real(total, spot.column))


def _read(m: RowMath, value: Value, first: Index, offset: Index, target: StoredRow) -> None:
    """Decode part of each sequence's row of a tensor, starting at its row `first`."""
    k = m.k
    for sequence in k.range(m.sequences):
        source = k.input(value) + (first + sequence) * int(value.shape[-1]) + offset
        for at, ((_, count),) in spans(k, target.length, m.lanes):
            target.at(Spot(sequence, at)).store(load_real(k, source + at, value.encoding, m.lanes, count))


def _write(m: RowMath, row: Row, value: Value, first: Index) -> None:
    k, epilogue = m.k, Epilogue.plain(m.k, value)
    for sequence in k.range(m.sequences):
        for at, ((_, count),) in spans(k, row.length, m.lanes):
            epilogue.store([Spot(sequence, at)[row]], [Place(first + sequence, at, count)])


def _run(m: _CellMath, node: Node, first: Index) -> None:
    k, op, operands = m.k, m.op, m.operands
    duration, batch = map(k.size, operands["gates"].shape[:2])
    states = [m.new_row(int(operands[name].shape[1])) for name in op.states]
    for name, state in zip(op.states, states, strict=True):
        _read(m, operands[name], first, 0, state)
    hidden = operands["hidden"]
    if (
        not op.dynamic
        and hidden.quantization
        and hidden.dtype.itemsize == 1
        and hidden.encoding == node.outputs[1].encoding
    ):
        least = hidden.encoding.code_range[0] - hidden.quantization.zero_point
        m.grids[states[0]] = _Grid(hidden.quantization.scale, least)
    inputs, stride = m.new_row(op.gate_count * m.padded(m.units)), m.padded(m.units)
    for step in k.range(duration):
        time = duration - 1 - step if op.reverse else step
        m.goes_backwards = (step & 1) != 0

        def gate(index: Index) -> StoredRow:
            return stored_row(inputs.start + index * stride, m.units, inputs.stride, m.lanes)

        def is_running(spot: Spot, time: Index = time) -> Var:
            return (k.input(operands["lengths"]) + first + spot.sequence).load().to(np.int64) > time

        for index in k.range(op.gate_count):
            _read(m, operands["gates"], time * batch + first, index * m.units, gate(index))
        encodings = [output.encoding for output in node.outputs[1:]]
        following = op.step(m, list(map(gate, range(op.gate_count))), states, encodings)
        shown: Row = states[0]
        if "lengths" in operands:
            following = [m.where(Row(1, is_running), new, old) for new, old in zip(following, states, strict=True)]
            shown = m.where(Row(1, is_running), shown, 0)
        m.assign(states, following)
        _write(m, shown, node.outputs[0], time * batch + first)
    for state, output in zip(states, node.outputs[1:], strict=True):
        _write(m, state, output, first)


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    op = node.op
    assert isinstance(op, Recurrent)
    operands = dict(zip(op.operands, node.inputs, strict=True))
    duration, batch, _ = operands["gates"].shape
    most = min(typical(batch), _SEQUENCES_AT_ONCE)
    work = duration * batch * sum(operands[name].type.size for name in ("weights", "projection") if name in operands)
    k = Kernel(machine, op.name.lower(), items=ceil_div(batch, most), cycles=work // machine.target.lanes())
    k.multiply_adds = work
    for item in k.each_item():
        _run(_CellMath(k, k.min(k.size(batch) - item * most, most), most, op, operands), node, item * most)
    return [k]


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
