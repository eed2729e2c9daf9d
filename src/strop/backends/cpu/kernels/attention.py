"""Attention without the matrix of scores: a tile of queries meets the keys block by block.

Each lane holds a query. The softmax then runs down the lanes with no shuffles and no masks, and both
products are the ordinary register tile, with the queries in the place of the weights.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.emit.transcendental import exp_of_negative
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.shuffles import columns_of, rows_of
from strop.backends.cpu.kernels.sweep import offset_of, spans, strides_of, unravel
from strop.backends.cpu.kernels.tile import Tile, accumulate
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Node, Value
from strop.graph.dims import ceil_div, is_static, product, typical
from strop.ops.attention import Attention
from strop.plan.fusion import Group
from strop.plan.tails import broadcast_strides

_KEY_TILES = 32
"""A block of keys has this many tiles, so that its scores stay in the first-level cache."""
_LOWEST = float(np.finfo(np.float32).min)
"""The running maximum starts here rather than at -inf, so that a wholly masked block subtracts to -inf, not NaN."""


def _tile(target: Target, queries: int) -> Tile:
    lanes = target.lanes()
    vectors = min(4 if lanes == 4 and target.registers > 16 else 2, -(-queries // lanes))
    return next(tile for rows in range(8, 0, -1) if (tile := Tile(FLOAT32_DOT, rows, vectors, lanes)).fits(target))


class _Attender:
    def __init__(self, group: Group, op: Attention, machine: Machine) -> None:
        assert group.head is not None
        self.op, (self.q, self.keys, self.values, *self.masks) = op, group.head.inputs
        (batch, self.queries, self.heads, _), self.length = self.q.shape, self.keys.shape[1]
        self.depth, self.value_depth = int(self.q.shape[3]), int(self.values.shape[3])
        self.tile = tile = _tile(machine.target, typical(self.queries))
        self.lanes, self.width, self.block = tile.lanes, tile.columns, _KEY_TILES * tile.rows
        self.item_shape = (batch, self.heads, ceil_div(self.queries, self.width))
        work = batch * self.heads * self.queries * self.length * (self.depth + self.value_depth)
        self.k = k = Kernel(machine, "attention", items=product(self.item_shape), cycles=work // self.lanes)
        k.multiply_adds = work
        self.epilogue = Epilogue(k, group)
        # An odd number of cache lines between rows spreads them over the cache's sets.
        self.value_stride = ceil_div(self.length, 32) * 32 + 16
        self.packed_keys = k.scratch(np.float32, (self.length + tile.rows) * self.depth + self.lanes)
        self.packed_values = k.scratch(np.float32, self.value_stride * self.value_depth)
        self.packed_queries = k.scratch(np.float32, self.depth * self.width)
        self.scores = k.scratch(np.float32, self.block * self.width)
        self.results = k.scratch(np.float32, self.value_depth * self.width)

    def generate(self) -> Kernel:
        k, last_query = self.k, self.k.size(self.queries - 1)
        packed = [k.full(-1)]
        for item in k.range(k.begin, k.end, carry=packed):
            batch, head, part = unravel(k, item, self.item_shape)
            shared = k.divmod(head, k.size(self.heads // self.keys.shape[2]))[0]
            wanted = k.index(batch * k.size(self.heads) + shared)
            with k.when(wanted != packed[0]):
                self._pack_head(batch, shared)
            packed[0] = wanted
            first = part * self.width
            for start in k.range(0, self.width, self.lanes):
                rows = [self._row(self.q, batch, query, head) for query in self._queries(first + start)]
                for at, column in columns_of(k, rows, self.depth, self.q.encoding):
                    (self.packed_queries + at * self.width + start).store(column * self.op.scale)
            self._attend(batch, head, first)
            for column, count, vectors in rows_of(k, self.results, self.value_depth, self.width):
                queries = [batch * k.size(self.queries) + k.min(first + row, last_query) for row, _ in vectors]
                places = [Place(query * k.size(self.heads) + head, column, count) for query in queries]
                self.epilogue.store([vector for _, vector in vectors], places)
        return k

    def _queries(self, first: Index) -> list[Index]:
        """The query in each lane. Spare lanes repeat the last one."""
        return [self.k.min(first + lane, self.k.size(self.queries - 1)) for lane in range(self.lanes)]

    def _row(self, x: Value, *indices: Index) -> Pointer:
        return self.k.input(x) + offset_of(self.k, indices, strides_of(x.shape)[:3])

    def _pack_head(self, batch: Index, head: Index) -> None:
        """Keys as dense rows, and values transposed."""
        k, length, lanes = self.k, self.k.size(self.length), self.lanes
        for key in k.range(length):
            for at, vectors in spans(k, self.depth, lanes, 4):
                for offset, count in vectors:
                    source = self._row(self.keys, batch, key, head) + at + offset
                    target = self.packed_keys + key * self.depth + at + offset
                    target.store(load_real(k, source, self.keys.encoding, lanes, count))
        for key in k.range(0, length, lanes):
            rows = [self._row(self.values, batch, k.min(key + lane, length - 1), head) for lane in range(lanes)]
            for at, column in columns_of(k, rows, self.value_depth, self.values.encoding):
                (self.packed_values + at * k.size(self.value_stride) + key).store(column)

    def _vectors(self, matrix: Pointer, row: Index) -> list[Pointer]:
        return [matrix + row * self.width + at for at in range(0, self.width, self.lanes)]

    def _everywhere(self, number: float) -> list[Var]:
        return [self.k.full(number, np.float32, self.lanes)] * self.tile.vectors

    def _attend(self, batch: Index, head: Index, first: Index) -> None:
        k, vectors, length = self.k, self.tile.vectors, self.k.size(self.length)
        for row in k.range(self.value_depth):
            for target, zero in zip(self._vectors(self.results, row), self._everywhere(0), strict=True):
                target.store(zero)
        running = [*self._everywhere(_LOWEST), *self._everywhere(0)]
        for start in k.range(0, length, self.block, running):
            count = k.min(length - start, self.block)
            self._score(start, count)
            tops = self._mask([batch, head, first, start], count, running[:vectors])
            fading = [exp_of_negative(old - new) for old, new in zip(running, tops, strict=False)]
            totals = [total * factor for total, factor in zip(running[vectors:], fading, strict=True)]
            for key in k.range(count, carry=totals):
                for slot, scores in enumerate(self._vectors(self.scores, key)):
                    scores.store(share := exp_of_negative(scores.load(self.lanes) - tops[slot]))
                    totals[slot] += share
            self._add_values(start, count, fading)
            running[:] = [*tops, *totals]
        factors = [1 / total for total in running[vectors:]]
        if self.op.zero_masked_rows or not isinstance(length, int) or length == 0:
            empty = [(total == 0) & (self.op.zero_masked_rows or k.index(length) == 0) for total in running[vectors:]]
            factors = [k.select(is_empty, 0, factor) for is_empty, factor in zip(empty, factors, strict=True)]
        for row in k.range(self.value_depth):
            for target, factor in zip(self._vectors(self.results, row), factors, strict=True):
                target.store(target.load(self.lanes) * factor)

    def _score(self, start: Index, count: Index) -> None:
        """Whole tiles of keys: the scores of rows past the last key are never read."""
        k, tile = self.k, self.tile
        for key in k.range(0, count, tile.rows):
            sums = self._everywhere(0) * tile.rows
            rows = [self.packed_keys + (start + key + row) * self.depth for row in range(tile.rows)]
            accumulate(k, tile, sums, rows, self._vectors(self.packed_queries, 0), self.depth)
            targets = [target for row in range(tile.rows) for target in self._vectors(self.scores, key + row)]
            for target, total in zip(targets, sums, strict=True):
                target.store(total)

    def _mask(self, corner: Sequence[Index], count: Index, tops: list[Var]) -> list[Var]:
        """Cap and mask a block's scores, whose first has these indices, and give the new maxima."""
        k, lanes = self.k, self.lanes
        if self.op.softcap:
            for at in k.range(0, count * self.width, lanes):
                capped = k.math.tanh((self.scores + at).load(lanes) / self.op.softcap) * self.op.softcap
                (self.scores + at).store(capped)
        for_all_queries = None
        for mask in self.masks:
            strides = broadcast_strides(mask, (self.q.shape[0], self.heads, self.queries, self.length))
            source = k.input(mask) + offset_of(k, [*corner[:2], 0, corner[3]], strides)
            if strides[2] == 0:
                for_all_queries = source, k.size(strides[3])
                continue
            for start in k.range(0, self.width, lanes):
                rows = [source + query * k.size(strides[2]) for query in self._queries(corner[2] + start)]
                for at, column in columns_of(k, rows, count if strides[3] != 0 else 1, mask.encoding):
                    for key in [at] if strides[3] != 0 else k.range(count):
                        target = self.scores + key * self.width + start
                        target.store(target.load(lanes) + column)
        for key in k.range(count, carry=tops):
            if for_all_queries:
                shift = load_real(k, for_all_queries[0] + key * for_all_queries[1], self.masks[0].encoding, 1)
            for slot, target in enumerate(self._vectors(self.scores, key)):
                scores = target.load(lanes)
                if for_all_queries:
                    target.store(scores := scores + shift)
                tops[slot] = k.max(tops[slot], scores)
        return tops

    def _add_values(self, start: Index, count: Index, fading: Sequence[Var]) -> None:
        k, stride = self.k, self.k.size(self.value_stride)
        for first, height in _even_tiles(k, self.value_depth, self.tile.rows):
            targets = [target for row in range(height) for target in self._vectors(self.results, first + row)]
            sums = [target.load(self.lanes) * fading[at % len(fading)] for at, target in enumerate(targets)]
            rows = [self.packed_values + start + first * stride + row * stride for row in range(height)]
            accumulate(k, self.tile, sums, rows, self._vectors(self.scores, 0), count)
            for target, total in zip(targets, sums, strict=True):
                target.store(total)


def _even_tiles(k: Kernel, extent: int, most: int) -> Iterator[tuple[Index, int]]:
    """`(start, count)` of as few tiles as possible, whose sizes differ by at most one, so that none is thin."""
    tiles = -(-extent // most)
    small, larger = divmod(extent, tiles)
    for start in k.range(0, larger * (small + 1), small + 1):
        yield start, small + 1
    for start in k.range(larger * (small + 1), extent, small):
        yield start, small


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None and isinstance(group.head.op, Attention)
    return [_Attender(group, group.head.op, machine).generate()]


def _declines(node: Node, target: Target) -> str | None:
    if not is_static(x.shape[3] for x in node.inputs[:3]):
        return "the depth of a head must be fixed"
    return declines_but_float32(node, target)


FAMILY = Family((Attention,), _generate, _declines)
