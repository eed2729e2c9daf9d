"""Attention without the matrix of scores: a tile of queries meets the keys block by block.

Each lane holds a query. The softmax then runs down the lanes with no shuffles and no masks, and both
products are the ordinary register tile, with the queries in the place of the weights.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.emit.transcendental import exp_of_negative
from strop.backends.cpu.kernels.attention.problem import LOWEST, Problem
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.shuffles import columns_of, rows_of
from strop.backends.cpu.kernels.sweep import offset_of, spans, unravel
from strop.backends.cpu.kernels.tile import Tile, accumulate
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Shape
from strop.graph.dims import ceil_div

_KEY_TILES = 32
"""A block of keys has this many tiles, so that its scores stay in the first-level cache."""


def query_tile(target: Target, queries: int) -> Tile:
    lanes = target.lanes()
    vectors = min(4 if lanes == 4 and target.registers > 16 else 2, -(-queries // lanes))
    return next(tile for rows in range(8, 0, -1) if (tile := Tile(FLOAT32_DOT, rows, vectors, lanes)).fits(target))


class QueryTiles:
    def __init__(self, k: Kernel, problem: Problem, tile: Tile, epilogue: Epilogue) -> None:
        self.k, self.tile, self.epilogue = k, tile, epilogue
        self.op, self.q, self.keys, self.values = problem.op, problem.q, problem.keys, problem.values
        self.problem, self.queries, self.length = problem, problem.queries, problem.length
        self.depth, self.value_depth = self.q.depth, self.values.depth
        self.lanes, self.width, self.block = tile.lanes, tile.columns, _KEY_TILES * tile.rows
        # An odd number of cache lines between rows spreads them over the cache's sets.
        self.value_stride = ceil_div(self.length, 32) * 32 + 16
        self.packed_keys = k.scratch(np.float32, (self.length + tile.rows) * self.depth + self.lanes)
        self.packed_values = k.scratch(np.float32, self.value_stride * self.value_depth)
        self.packed_queries = k.scratch(np.float32, self.depth * self.width)
        self.scores = k.scratch(np.float32, self.block * self.width)
        self.results = k.scratch(np.float32, self.value_depth * self.width)

    def emit(self, item_shape: Shape) -> None:
        """The call's items: a batch, a head and a tile of queries each. Keys and values are packed once per head."""
        k, problem, last_query = self.k, self.problem, self.k.size(self.queries - 1)
        packed = [k.full(-1)]
        for item in k.range(k.begin, k.end, carry=packed):
            batch, head, part = unravel(k, item, item_shape)
            shared = problem.key_head(k, head)
            wanted = k.index(batch * k.size(self.keys.count) + shared)
            with k.when(wanted != packed[0]):
                self._pack_head(batch, shared)
            packed[0] = wanted
            first = part * self.width
            for start in k.range(0, self.width, self.lanes):
                rows = [self.q.row(k, batch, query, head) for query in self._queries(first + start)]
                for at, column in columns_of(k, rows, self.depth, self.q.encoding):
                    (self.packed_queries + at * self.width + start).store(column * self.op.scale)
            self._attend(batch, head, first)
            for left, count, vectors in rows_of(k, self.results, self.value_depth, self.width):
                places = [
                    Place(problem.output_row(k, batch, k.min(first + row, last_query), head), left, count)
                    for row, _ in vectors
                ]
                self.epilogue.store([vector for _, vector in vectors], places)

    def _queries(self, first: Index) -> list[Index]:
        """The query in each lane. Spare lanes repeat the last one."""
        return [self.k.min(first + lane, self.k.size(self.queries - 1)) for lane in range(self.lanes)]

    def _pack_head(self, batch: Index, head: Index) -> None:
        """Keys as dense rows, and values transposed."""
        k, length, lanes = self.k, self.k.size(self.length), self.lanes
        for key in k.range(length):
            for at, vectors in spans(k, self.depth, lanes, 4):
                for offset, count in vectors:
                    source = self.keys.row(k, batch, key, head) + at + offset
                    target = self.packed_keys + key * self.depth + at + offset
                    target.store(load_real(k, source, self.keys.encoding, lanes, count))
        for key in k.range(0, length, lanes):
            rows = [self.values.row(k, batch, k.min(key + lane, length - 1), head) for lane in range(lanes)]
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
        running = [*self._everywhere(LOWEST), *self._everywhere(0)]
        for start in k.range(0, length, self.block, running):
            count = k.min(length - start, self.block)
            self._score(start, count)
            tops = self._mask([batch, head, first, start], count, running[:vectors])
            fading = [exp_of_negative(k.math, old - new) for old, new in zip(running, tops, strict=False)]
            totals = [total * factor for total, factor in zip(running[vectors:], fading, strict=True)]
            for key in k.range(count, carry=totals):
                for slot, scores in enumerate(self._vectors(self.scores, key)):
                    scores.store(share := exp_of_negative(k.math, scores.load(self.lanes) - tops[slot]))
                    totals[slot] += share
            self._add_values(start, count, fading)
            running[:] = [*tops, *totals]
        factors = [self.problem.inverse(k, total) for total in running[vectors:]]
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
                (self.scores + at).store(self.problem.capped(k, (self.scores + at).load(lanes)))
        for_all_queries = None
        if (mask := self.problem.mask) is not None:
            strides = self.problem.mask_strides
            source = k.input(mask) + offset_of(k, [*corner[:2], 0, corner[3]], strides)
            if strides[2] == 0:
                for_all_queries = source, k.size(strides[3]), mask.encoding
            for start in k.range(0, self.width if strides[2] != 0 else 0, lanes):
                rows = [source + query * k.size(strides[2]) for query in self._queries(corner[2] + start)]
                for at, column in columns_of(k, rows, count if strides[3] != 0 else 1, mask.encoding):
                    for key in [at] if strides[3] != 0 else k.range(count):
                        target = self.scores + key * self.width + start
                        target.store(target.load(lanes) + column)
        for key in k.range(count, carry=tops):
            if for_all_queries:
                shift = load_real(k, for_all_queries[0] + key * for_all_queries[1], for_all_queries[2], 1)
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
