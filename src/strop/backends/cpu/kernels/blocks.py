"""Products with weights of a few bits, which stay packed in memory.

One step lays the data out by blocks, and rounds it if asked. The other multiplies a block at a time: a few rows
decode the weights in registers, and more rows share a decoded copy of each block.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.sweep import row_kernel, unravel
from strop.backends.cpu.kernels.tile import CACHE_LINE, Tile
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Array, Node, TensorType, Value
from strop.graph.dims import ceil_div, product
from strop.ops.blocks import LARGEST_STEP, BlockProduct
from strop.plan.fusion import Group

_WORD_BITS = 32
_BLOCKS = (16, 32, 64, 128, 256)
_BLOCK_ROWS = 96
_FEW_ROWS = 2
_PREFETCH_BYTES = 4096


def _dot_for(op: BlockProduct, target: Target) -> Dot:
    """Codes take the place of the instruction's data, which may be unsigned. Those of four bits overflow no span."""
    dots = (*(target.product_dots[::-1] if op.bits <= 4 else ()), *target.integer_dots) if op.rounds_data else ()
    return next((dot for dot in dots if dot.depth * dot.data.itemsize * 8 == _WORD_BITS), FLOAT32_DOT)


def _tile_for(target: Target, dot: Dot) -> Tile:
    # Beside the sums live a vector of codes for each column, and a span's broadcast data.
    rows = 6 if dot.is_fused else 4
    return Tile(dot, rows, 4 if target.registers > 16 and not dot.span else 2, target.lanes())


class _Layer:
    def __init__(self, node: Node, target: Target) -> None:
        assert isinstance(node.op, BlockProduct)
        self.op, (self.x, self.codes, self.scales, self.zeros) = node.op, node.inputs
        self.columns, self.blocks, size = map(int, self.codes.shape)
        self.block, self.words, self.rows = size * 8 // self.op.bits, size // 4, product(self.x.shape[:-1])
        self.dot = _dot_for(self.op, target)
        self.tile = _tile_for(target, self.dot)
        self.steps_in_word = _WORD_BITS // self.op.bits // self.dot.depth
        self.panels = ceil_div(self.columns, self.tile.columns)
        self.data = Value(TensorType((self.blocks, self.rows, self.block), self.dot.weights))
        self.moments = Value(TensorType((self.blocks, self.rows, 2)))
        """Each block's real step, and its real sum."""
        self.shift = 128 if self.op.bits == 8 and self.dot.data == np.int8 else 0

    def by_panel(self, array: Array) -> Array:
        """[columns, ...] as [panels, ..., a panel's columns]."""
        padded = np.pad(array, [(0, -self.columns % self.tile.columns), *[(0, 0)] * (array.ndim - 1)])
        return np.moveaxis(padded.reshape(self.panels, self.tile.columns, *array.shape[1:]), 1, -1)

    def packed_words(self) -> Array:
        """Codes are moved within each word, so that one shift and one mask give those of a step."""
        assert self.codes.constant is not None
        bits, depth = self.op.bits, self.dot.depth
        words = np.ascontiguousarray(self.codes.constant ^ np.uint8(self.shift)).view("<u4")
        if depth > 1 and self.steps_in_word > 1:
            given, words = words, np.zeros_like(words)
            for code in range(_WORD_BITS // bits):
                step, element = divmod(code, depth)
                words |= (given >> code * bits & 2**bits - 1) << element * _WORD_BITS // depth + step * bits
        return self.by_panel(words)

    def decoded(self, words: Var, step: int) -> Var:
        bits, depth = self.op.bits, self.dot.depth
        codes = (words >> step * bits) & sum(2**bits - 1 << at for at in range(0, _WORD_BITS, _WORD_BITS // depth))
        return codes.view(self.dot.data) if depth > 1 else codes.view(np.int32).to(np.float32)


def _arrange_data(layer: _Layer, machine: Machine) -> Kernel:
    k, rows = row_kernel(machine, "blocks", layer.rows, layer.blocks * (layer.block // 8 + 12))
    lanes = machine.target.lanes()
    for row in rows:
        for block in k.range(layer.blocks):
            source = k.input(layer.x) + (row * layer.blocks + block) * layer.block
            place = block * k.size(layer.rows) + row
            parts = [load_real(k, source + at, layer.x.encoding, lanes) for at in range(0, layer.block, lanes)]
            step = k.full(1, np.float32)
            if layer.op.rounds_data:  # As integers, sizes keep their order and NaN is the largest.
                sizes = functools.reduce(k.max, [k.math.abs(part).view(np.int32) for part in parts])
                largest = k.fold(sizes, k.max).view(np.float32)
                step, factor = largest / LARGEST_STEP, k.select(largest == 0, 0, LARGEST_STEP / largest)
                parts = [k.target.instructions.round(k, part * factor) for part in parts]
            for at, part in enumerate(parts):
                (k.output(layer.data) + place * layer.block + at * lanes).store(part.to(layer.dot.weights))
            total = k.fold(functools.reduce(operator.add, parts), operator.add).to(np.float32) * step
            (k.output(layer.moments) + place * 2).store(k.concat([step, total]))
    return k


class _Multiplier:
    """An item is one panel of columns for one block of rows."""

    def __init__(self, layer: _Layer, group: Group, machine: Machine) -> None:
        self.layer, self.tile, self.lanes = layer, layer.tile, layer.tile.lanes
        self.item_shape = ceil_div(layer.rows, _BLOCK_ROWS), layer.panels
        self.k = k = Kernel(machine, "block product", items=product(self.item_shape))
        weights = layer.columns * layer.blocks * layer.block
        k.multiply_adds, k.is_integer = layer.rows * weights, layer.dot.sums.kind == "i"
        k.cycles = (k.multiply_adds // layer.dot.depth + weights) // self.lanes
        self.epilogue, self.offsets = Epilogue(k, group), range(0, self.tile.columns, self.lanes)
        count = layer.panels * layer.blocks * self.tile.columns
        self.words = k.packed(np.uint32, count * layer.words, layer.packed_words)
        assert layer.scales.constant is not None and layer.zeros.constant is not None
        self.scales = k.weights(layer.by_panel(layer.scales.encoding.decode(layer.scales.constant)))
        zeros = layer.zeros.encoding.decode(layer.zeros.constant) - layer.shift
        self.zeros = float(zeros.flat[0]) if np.all(zeros == zeros.flat[0]) else k.weights(layer.by_panel(zeros))
        self.copy = k.scratch(layer.dot.data, layer.block * self.tile.columns)
        self.totals = k.scratch(np.float32, (_BLOCK_ROWS + self.tile.rows) * self.tile.columns)

    def emit(self) -> Kernel:
        k, layer = self.k, self.layer
        for item in k.each_item():
            part, panel = unravel(k, item, self.item_shape)
            top = part * _BLOCK_ROWS
            height = k.min(k.size(layer.rows) - top, _BLOCK_ROWS)
            if (are_few := height <= _FEW_ROWS) is not False:
                with k.when(are_few):
                    for row in k.range(height):
                        self._multiply_row(panel, top, row)
            if are_few is not True:
                with k.when(height > _FEW_ROWS):
                    self._multiply_rows(panel, top, height)
            left = panel * self.tile.columns
            is_even = layer.columns % self.tile.columns == 0
            counts = [self.lanes if is_even else k.max(layer.columns - left - at, 0) for at in self.offsets]
            for row in k.range(height):
                places = [Place(top + row, left + at, count) for at, count in zip(self.offsets, counts, strict=True)]
                self.epilogue.store([total.load(self.lanes) for total in self._totals(row)], places)
        return k

    def _totals(self, row: Index) -> list[Pointer]:
        return [self.totals + row * self.tile.columns + at for at in self.offsets]

    def _words(self, panel: Index, block: Index, word: Index) -> list[Var]:
        layer = self.layer
        start = self.words + ((panel * layer.blocks + block) * layer.words + word) * self.tile.columns
        for at in range(0, self.tile.columns * 4, CACHE_LINE):
            (start.view(np.uint8) + at + _PREFETCH_BYTES).prefetch(2)
        return [(start + at).load(self.lanes) for at in self.offsets]

    def _grid(self, panel: Index, block: Index, vector: int) -> tuple[Var, Var]:
        """A vector's scales and zeros."""
        at = (panel * self.layer.blocks + block) * self.tile.columns + vector * self.lanes
        if isinstance(self.zeros, float):
            return (self.scales + at).load(self.lanes), self.k.full(self.zeros, np.float32, self.lanes)
        return (self.scales + at).load(self.lanes), (self.zeros + at).load(self.lanes)

    def _accumulate(
        self, sums: list[Var], places: Sequence[Index], first: Index, count: int, codes: Callable[[int, int], Var]
    ) -> None:
        """`count` steps from `first` of a block, for the rows at these places. `codes` takes a step and a vector."""
        k, layer, dot, vectors = self.k, self.layer, self.layer.dot, self.tile.vectors
        unit = np.uint32 if dot.depth > 1 else np.float32
        rows = [(k.input(layer.data) + place * layer.block).view(unit) + first for place in places]
        for start in range(0, count, max(dot.span, 1)):
            steps = range(start, min(start + max(dot.span, 1), count))
            held = [[codes(step, vector) for step in steps] for vector in range(vectors)]
            for at, row in enumerate(rows):
                spreads = [(row + step).load().splat(self.lanes).view(dot.weights) for step in steps]
                for vector, each in enumerate(held):
                    operands = [(code, [spread]) for code, spread in zip(each, spreads, strict=True)]
                    slot = slice(at * vectors + vector, at * vectors + vector + 1)
                    sums[slot] = k.target.instructions.dot_row(k, dot, sums[slot], operands)

    def _added(self, total: Var, sums: Var, place: Index, grid: tuple[Var, Var]) -> Var:
        k, moments = self.k, self.k.input(self.layer.moments) + place * 2
        real = sums.to(np.float32) * moments.load() if self.layer.op.rounds_data else sums
        return k.fma(k.fma(-grid[1], (moments + 1).load(), real), grid[0], total)

    def _multiply_row(self, panel: Index, top: Index, row: Index) -> None:
        k, layer = self.k, self.layer
        totals = [k.full(0, np.float32, self.lanes)] * self.tile.vectors
        together = max(layer.dot.span // layer.steps_in_word, 1)
        for block in k.range(layer.blocks, carry=totals):
            place, sums = block * k.size(layer.rows) + top + row, [k.full(0, layer.dot.sums, self.lanes)] * len(totals)
            for word, count in k.tiles(layer.words, together, sums):
                words = [self._words(panel, block, word + at) for at in range(count)]

                def codes(step: int, vector: int, words: Sequence[list[Var]] = words) -> Var:
                    return layer.decoded(words[step // layer.steps_in_word][vector], step % layer.steps_in_word)

                self._accumulate(sums, [place], word * layer.steps_in_word, count * layer.steps_in_word, codes)
            for vector, own in enumerate(sums):
                totals[vector] = self._added(totals[vector], own, place, self._grid(panel, block, vector))
        for target, total in zip(self._totals(row), totals, strict=True):
            target.store(total)

    def _multiply_rows(self, panel: Index, top: Index, height: Index) -> None:
        """Spare rows of the last tile repeat the last one."""
        k, layer, tile, depth = self.k, self.layer, self.tile, self.layer.dot.depth
        for row in k.range(height + tile.rows):
            for target in self._totals(row):
                target.store(k.full(0, np.float32, self.lanes))
        for block in k.range(layer.blocks):
            self._decode_block(panel, block)
            for first in k.range(0, height, tile.rows):
                places = [block * k.size(layer.rows) + top + k.min(first + at, height - 1) for at in range(tile.rows)]
                targets = [target for at in range(tile.rows) for target in self._totals(first + at)]
                zeros = [k.full(0, layer.dot.sums, self.lanes)] * len(targets)
                sums = zeros if layer.op.rounds_data else [target.load(self.lanes) for target in targets]
                for start in k.range(0, layer.block // depth, 4, sums):

                    def codes(step: int, vector: int, start: Index = start) -> Var:
                        source = self.copy + start * tile.step_elements + step * tile.step_elements
                        return (source + vector * self.lanes * depth).load(self.lanes * depth)

                    self._accumulate(sums, places, start, 4, codes)
                for at, (target, total) in enumerate(zip(targets, sums, strict=True)):
                    if layer.op.rounds_data:
                        grid = self._grid(panel, block, at % tile.vectors)
                        total = self._added(target.load(self.lanes), total, places[at // tile.vectors], grid)
                    target.store(total)

    def _decode_block(self, panel: Index, block: Index) -> None:
        """To the real weights, or to codes where the data's steps must be applied afterwards anyway."""
        layer = self.layer
        for word in self.k.range(layer.words):
            for vector, words in enumerate(self._words(panel, block, word)):
                scales, zeros = self._grid(panel, block, vector)
                for step in range(layer.steps_in_word):
                    codes = layer.decoded(words, step)
                    target = self.copy + (word * layer.steps_in_word + step) * self.tile.step_elements
                    (target + vector * codes.lanes).store(codes if layer.op.rounds_data else (codes - zeros) * scales)


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    layer = _Layer(group.head, machine.target)
    return [_arrange_data(layer, machine), _Multiplier(layer, group, machine).emit()]


def _declines(node: Node, target: Target) -> str | None:
    assert isinstance(node.op, BlockProduct)
    if any(value.constant is None or not value.constant.size for value in node.inputs[1:]):
        return "its weights must be constants"
    if node.inputs[1].shape[2] * 8 // node.op.bits not in _BLOCKS:
        return f"its blocks must hold one of {_BLOCKS} codes"
    return declines_but_float32(node, target)


FAMILY = Family((BlockProduct,), _generate, _declines)
