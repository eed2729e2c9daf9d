"""Batched matrix products whose second operand is not known until the call, and is packed as it is used."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.accumulate import accumulate, unfold
from strop.backends.cpu.kernels.codes import widen_half
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.backends.cpu.kernels.operands import Matrices, as_operand
from strop.backends.cpu.kernels.shuffles import columns_of
from strop.backends.cpu.kernels.tile import CACHE_LINE, Tile, choose_fold, choose_tile
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT, FLOAT64_DOT
from strop.graph import FLOAT32, Dim, Expr, Node, TensorType, Value
from strop.graph.dims import ceil_div, minimum, product, typical
from strop.ops.contraction import MatMul
from strop.ops.movement import Transpose
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, made_by, rule
from strop.plan.fusion import Group

# Enough rows to repay packing a panel, and few enough to stay in cache.
_BLOCK_ROWS = 192
_PANEL_BYTES = 64 << 10
_SUMS_BYTES = 192 << 10
LONGEST_INTEGER_SUM = 2**31 // 255**2
_FEW_ROWS = 4
_STREAMS = 8
"""With one row, a product waits on memory, and reads this many rows of its second operand side by side."""


@dataclass(frozen=True)
class ProductOnViews(MatMul):
    """Sees its two operands with their axes in these orders."""

    orders: tuple[tuple[int, ...], ...] = ()

    def infer(self, x: TensorType, w: TensorType, bias: TensorType | None = None) -> TensorType:
        x, w = (Transpose(order).infer(each) for order, each in zip(self.orders, (x, w), strict=True))
        return super().infer(x, w, bias)


@rule(Match(MatMul, "x", Match(Transpose, "y", name="move")))
def _swap_operands(g: Rewriter, node: Node, x: Value, y: Value, move: Node) -> Value | None:
    """x @ y.T == (y @ x.T).T, which for a few rows reads `y` as it lies."""
    is_few = isinstance(x.shape[-2], int) and x.shape[-2] <= _FEW_ROWS < typical(node.output.shape[-1])
    if not is_few or not isinstance(move.op, Transpose) or move.op.permutation[-2] != y.rank - 1:
        return None
    if x.constant is not None or any(value.encoding != FLOAT32 for value in (x, y, node.output)):
        return None

    def flipped(value: Value) -> Value:
        *batch, rows, columns = value.shape
        return g.reshape(value, (*batch, columns, rows)) if 1 in (rows, columns) else g.move_axis(value, -1, -2)

    *others, inner, outer = move.op.permutation
    return flipped(g.matmul(g.transpose(y, (*others, outer, inner)), flipped(x)))


@rule(Match(MatMul))
def _read_through_transposes(g: Rewriter, node: Node) -> Value | None:
    """Packing transposes the second operand for little, and the first may have its rows anywhere."""
    if type(node.op) is not MatMul or any(x.constant is not None or x.type.is_per_axis for x in node.inputs[:2]):
        return None
    sources, orders = list(node.inputs), [tuple(range(x.rank)) for x in node.inputs[:2]]
    for at, x in enumerate(node.inputs[:2]):
        if (move := made_by(x, Transpose)) and g.is_sole(x):
            contiguous = move.op.permutation.index(x.rank - 1) - x.rank
            if contiguous == -1 or (contiguous == -2 and at == 1 and x.encoding == FLOAT32):
                sources[at], orders[at] = move.inputs[0], move.op.permutation
    if sources == node.inputs:
        return None
    return g.apply(ProductOnViews(tuple(orders)), *sources, out=node.output.encoding)


RULES = (_swap_operands, _read_through_transposes)


def _dots_for(node: Node, target: Target, length: Dim) -> list[tuple[Dot, Dim]]:
    """Instructions, each with 1 for the calls that it serves and 0 for others."""
    x, w = node.inputs[:2]
    if x.dtype.kind not in "iu":
        halves = (dot for dot in target.half_dots if dot.data == x.dtype == w.dtype and dot.sums == np.float32)
        return [(next(halves, FLOAT64_DOT if x.dtype == np.float64 else FLOAT32_DOT), 1)]
    if max(x.dtype.itemsize, w.dtype.itemsize) > 1:
        return [(FLOAT64_DOT, 1)]
    # Plain integer sums may wrap; scaled ones must not.
    may_wrap = minimum(length // LONGEST_INTEGER_SUM, 1) if x.quantization else 0
    return [(dot, used) for dot, used in ((target.integer_dots[0], 1 - may_wrap), (FLOAT64_DOT, may_wrap)) if used != 0]


def _orders(node: Node) -> Sequence[Sequence[int]]:
    return node.op.orders if isinstance(node.op, ProductOnViews) else [range(x.rank) for x in node.inputs[:2]]


def _tile_for(target: Target, dot: Dot, rows: Dim, columns: Dim, length: Dim, may_fold: bool) -> Tile:
    """All panels are equally wide."""
    lanes, height, width = target.lanes(dot.sums), max(typical(rows), 1), max(typical(columns), 1)
    if may_fold and dot == FLOAT32_DOT and isinstance(columns, int) and isinstance(length, int) and width < lanes:
        return choose_tile(target, dot, height, width, length, 1, choose_fold(target, dot, width, length, 1))
    vectors = ceil_div(width, lanes)
    tile = choose_tile(target, dot, height, vectors * lanes, typical(length))
    return replace(tile, vectors=ceil_div(vectors, ceil_div(vectors, tile.vectors)))


def _finish(k: Kernel, node: Node, sums: Var, column: Index, count: Index) -> Var:
    x, op = node.inputs[0], node.op
    assert isinstance(op, MatMul)
    if len(node.inputs) > 2:
        bias = node.inputs[2]
        if x.quantization and bias.constant is not None:
            start = k.weights(op.integer_bias(node, bias.constant))
        else:
            start = k.input(bias)
        addend = (start + column).load(sums.lanes, count)
        sums = sums.to(np.float64) if x.quantization else sums
        sums = sums + (widen_half(k, addend) if bias.encoding.is_half and not x.quantization else addend.to(sums.dtype))
    if not x.quantization:
        return sums.to(np.int64).to(np.int32) if x.dtype.kind in "iu" and sums.is_float else sums
    multiplier = op.multiplier(node)
    scale = (k.weights(multiplier) + column).load(sums.lanes, count) if multiplier.ndim else float(multiplier)
    return sums.to(np.float32) * scale


@dataclass(frozen=True)
class _Block:
    """`height` rows from `top` of one matrix, and a range of its panels."""

    matrix: Index
    top: Index
    height: Index
    first: Index
    last: Index


class _Product:
    """An item is one panel of columns for one block of rows.

    Neighbouring items are taken together, a chunk of the inner axis at a time, and their sums wait in between.
    """

    def __init__(self, group: Group, node: Node, dot: Dot, machine: Machine) -> None:
        self.node, operands, orders = node, node.inputs[:2], _orders(node)
        self.batch, (self.rows, self.columns) = node.output.shape[:-2], node.output.shape[-2:]
        self.length = operands[0].shape[orders[0][-1]]
        self.x, self.w = map(Matrices, operands, orders, (dot.data, dot.weights))
        self.is_transposed = orders[1][-1] != operands[1].rank - 1
        self.tile = tile = _tile_for(machine.target, dot, self.rows, self.columns, self.length, not self.is_transposed)
        self.width = tile.lanes // tile.fold
        is_one_tile = isinstance(self.rows, int) and self.rows <= tile.rows
        self.packs = self.is_transposed or not is_one_tile or tile.depth > 1 or dot.sums.kind == "i"
        self.blocks, self.panels = ceil_div(self.rows, _BLOCK_ROWS), ceil_div(self.columns, tile.columns)
        self.k = k = Kernel(machine, "batched product", items=product(self.batch) * self.blocks * self.panels)
        k.multiply_adds, k.is_integer = node.output.type.size * self.length, dot.sums.kind == "i"
        k.cycles = (k.multiply_adds + operands[1].type.size) // (tile.lanes * dot.depth)
        self.epilogue = Epilogue(k, group)

        height = ceil_div(minimum(self.rows, _BLOCK_ROWS), tile.rows) * tile.rows
        self.chunk: Dim = max(_PANEL_BYTES // (tile.columns * dot.weights.itemsize) // CACHE_LINE, 1) * CACHE_LINE
        if not self.is_transposed and tile.fold == 1 and typical(operands[1].shape[-1]) > 4 * tile.columns:
            self.chunk = minimum(self.chunk, _STREAMS * (self.rows + 1 if isinstance(self.rows, Expr) else self.rows))
        self.panel_sums = height * tile.vectors * tile.lanes
        self.together = max(_SUMS_BYTES // dot.sums.itemsize // max(typical(self.panel_sums), 1), 1)
        self.held = k.scratch(dot.sums, self.panel_sums * minimum(self.panels, self.together))
        self.panel = k.scratch(dot.weights, (self.chunk + tile.depth) * tile.columns)
        self.column_terms = k.scratch(dot.sums, tile.columns) if self.x.excess else None
        self.row_terms = k.scratch(dot.sums, height) if self.w.excess else None
        is_whole_steps = (isinstance(self.length, int) and isinstance(self.chunk, int)) or tile.depth == 1
        is_in_place = self.x.is_ready and is_whole_steps and self.row_terms is None
        self.pitch = self.x.strides[-2] if is_in_place else self.chunk + CACHE_LINE
        self.converted = None if is_in_place else k.scratch(dot.data, height * self.pitch)

    def emit(self) -> Kernel:
        k = self.k
        chunk, length = k.size(self.chunk), k.size(self.length)
        last = k.divmod(k.max(length - 1, 0), chunk)[0] * chunk
        for block in self._blocks():
            for start in k.range(0, last, chunk):
                self._multiply(block, start, chunk, is_last=False)
            self._multiply(block, last, length - last, is_last=True)
        return k

    def _blocks(self) -> Iterator[_Block]:
        k, panels = self.k, self.k.size(self.panels)
        begin, end = (0, 1) if k.items == 1 else (k.begin, k.end)
        for line in k.range(k.divmod(begin, panels)[0], k.divmod(end - 1, panels)[0] + 1):
            matrix, part = k.divmod(line, k.size(self.blocks))
            top = part * _BLOCK_ROWS
            height = k.min(k.size(self.rows) - top, _BLOCK_ROWS)
            start, stop = k.max(begin - line * panels, 0), k.min(end - line * panels, panels)
            for first in [0] if self.panels == 1 else k.range(start, stop, self.together):
                yield _Block(matrix, top, height, first, 1 if self.panels == 1 else k.min(first + self.together, stop))

    def _columns_of(self, panel: Index) -> tuple[Index, list[Index]]:
        """A panel's first column and the count in each vector. Where it can, the last one starts early instead."""
        k, columns, left = self.k, self.k.size(self.columns), panel * self.tile.columns
        offsets = range(0, self.tile.columns, self.width)
        if isinstance(columns, int) and columns >= self.tile.columns:
            return k.min(left, columns - self.tile.columns), [self.width] * len(offsets)
        return left, [k.max(k.min(columns - left - at, self.width), 0) for at in offsets]

    def _multiply(self, block: _Block, start: Index, count: Index, *, is_last: bool) -> None:
        k, tile, pitch = self.k, self.tile, self.k.size(self.pitch)
        data = self.x.matrix(k, self.batch, block.matrix) + block.top * k.size(self.x.strides[-2]) + start
        if self.converted is not None:
            for row in k.range(block.height):
                self._convert(data + row * k.size(self.x.strides[-2]), self.converted + row * pitch, row, count)
            data = self.converted
        weights = self.w.matrix(k, self.batch, block.matrix) + start * k.size(self.w.strides[-2])
        steps = count if isinstance(count, int) else (count + (tile.depth - 1)) & -tile.depth
        for panel in k.range(block.first, block.last):
            left, counts = self._columns_of(panel)
            if self.is_transposed:
                self._pack_transposed(weights, left, count)
            elif self.packs:
                self._pack(weights, left, count, counts)
            for first in k.range(0, block.height, tile.rows):
                rows = [k.min(first + at, block.height - 1) for at in range(tile.rows)]
                held = self.held + (panel - block.first) * k.size(self.panel_sums) + first * tile.vectors * tile.lanes
                sums = self._earlier_sums(held, start, rows)
                vectors = [self.panel + at * tile.lanes * tile.dot.depth for at in range(tile.vectors)]
                if self.packs:
                    accumulate(k, tile, sums, [data + row * pitch for row in rows], vectors, steps)
                else:
                    self._accumulate_unpacked(sums, [data + row * pitch for row in rows], weights + left, count, counts)
                if is_last:
                    self._store(
                        sums, [block.matrix * k.size(self.rows) + block.top + row for row in rows], left, counts
                    )
                    continue
                for at, total in enumerate(sums):
                    (held + at * tile.lanes).store(total)

    def _accumulate_unpacked(
        self, sums: list[Var], rows: Sequence[Pointer], weights: Pointer, count: Index, counts: Sequence[Index]
    ) -> None:
        k, lanes = self.k, self.tile.lanes
        for step in k.range(count, carry=sums):
            source = weights + step * k.size(self.w.strides[-2])
            vectors = [self.w.load(k, source + at * lanes, lanes, size) for at, size in enumerate(counts)]
            for at, row in enumerate(rows):
                own, operands = (
                    slice(at * len(counts), (at + 1) * len(counts)),
                    ((row + step).load().splat(lanes), vectors),
                )
                sums[own] = k.target.instructions.dot_row(k, self.tile.dot, sums[own], [operands])

    def _earlier_sums(self, held: Pointer, start: Index, rows: Sequence[Index]) -> list[Var]:
        """Those of earlier chunks, and what makes up for this one's operands being shifted."""
        k, tile = self.k, self.tile
        sums = [k.full(0, tile.dot.sums, tile.lanes)] * (tile.rows * tile.vectors)
        if (is_later := start > 0) is not False:
            with k.when(is_later, sums):
                sums[:] = [(held + at * tile.lanes).load(tile.lanes) for at in range(len(sums))]
        for at in range(len(sums)):
            row, vector = divmod(at, tile.vectors)
            if self.column_terms is not None:
                sums[at] -= (self.column_terms + vector * tile.lanes).load(tile.lanes)
            if self.row_terms is not None:
                sums[at] -= (self.row_terms + rows[row]).load()
        return sums

    def _store(self, sums: Sequence[Var], rows: Sequence[Index], left: Index, counts: Sequence[Index]) -> None:
        k, tile, width = self.k, self.tile, self.width
        places = [Place(row, left + at * width, count) for row in rows for at, count in enumerate(counts)]
        totals = [merged.part(at, width) for merged in unfold(k, tile, sums) for at in range(0, tile.lanes, width)]
        results = [_finish(k, self.node, total, at.column, at.count) for total, at in zip(totals, places, strict=False)]
        self.epilogue.store(results, places, in_steps=self.x.tensor.quantization is not None)

    def _convert(self, source: Pointer, target: Pointer, row: Index, count: Index) -> None:
        """A row of data, with zeros up to a whole step."""
        k, dot, lanes = self.k, self.tile.dot, self.tile.lanes * self.tile.dot.depth
        for at, size in k.tiles(count, lanes):
            (target + at).store(self.x.load(k, source + at, size))
        (target + count).store(k.full(0, dot.data, lanes))
        if self.row_terms is not None:
            total = [k.full(0, dot.sums, self.tile.lanes)]
            for at in k.range(0, count, lanes, total):
                ones = k.full(1, dot.weights, lanes)
                total[0] = k.target.instructions.dot(k, dot, total[0], (target + at).load(lanes), ones)
            centred = k.fold(total[0], operator.add) - k.index(count * self.x.excess).to(dot.sums)
            (self.row_terms + row).store(centred * self.w.excess)

    def _pack(self, weights: Pointer, left: Index, count: Index, counts: Sequence[Index]) -> None:
        k, tile, depth, pitch = self.k, self.tile, self.tile.depth, self.k.size(self.w.strides[-2])
        totals = [k.full(0, tile.dot.sums, tile.lanes)] * (len(counts) if self.column_terms else 0)

        def pack_step(first: Index, rest: Index) -> None:
            """Rows past the `rest` count as zeros."""
            rows = range(rest if isinstance(rest, int) else depth)
            sources = [weights + (first + k.min(at, rest - 1)) * pitch + left for at in rows]
            for vector, lanes in enumerate(counts):
                parts = [self.w.load(k, source + vector * self.width, self.width, lanes) for source in sources]
                parts = [k.select(rest > at, x, k.full(0, x.dtype, x.lanes)) for at, x in enumerate(parts)]
                mixed = as_operand(k, parts, tile.dot.weights, depth)
                (self.panel + first * tile.columns + vector * mixed.lanes).store(mixed)
                if totals:
                    ones = k.full(1, tile.dot.data, mixed.lanes)
                    totals[vector] = k.target.instructions.dot(k, tile.dot, totals[vector], ones, mixed)

        whole = count - count % depth if depth > 1 else count
        for first in k.range(0, whole, depth, totals):
            pack_step(first, depth)
        if depth > 1 and (has_rest := whole < count) is not False:
            with k.when(has_rest, totals):
                pack_step(whole, count - whole)
        for vector, total in enumerate(totals):
            assert self.column_terms is not None
            (self.column_terms + vector * tile.lanes).store(total * self.x.excess)

    def _pack_transposed(self, weights: Pointer, left: Index, count: Index) -> None:
        """Spare lanes repeat the last column."""
        k, last, pitch = self.k, self.k.size(self.columns - 1), self.k.size(self.w.strides[-1])
        for first in k.range(0, self.tile.columns, self.width):
            sources = [weights + k.min(left + first + lane, last) * pitch for lane in range(self.width)]
            for at, vector in columns_of(k, sources, count, FLOAT32):
                (self.panel + at * self.tile.columns + first).store(vector)


def generate(group: Group, machine: Machine) -> list[Kernel]:
    node, kernels = group.head, []
    assert node is not None
    for dot, used in _dots_for(node, machine.target, node.inputs[0].shape[_orders(node)[0][-1]]):
        kernels.append(k := _Product(group, node, dot, machine).emit())
        k.items, k.cycles, k.multiply_adds = k.items * used, k.cycles * used, k.multiply_adds * used
    return kernels
