"""Attention for a block of queries at a time, so that only the block's scores are ever held.

Both products are the ordinary register tile with a query in each row. A head's keys and values are packed
once as the weights, and masks and results are read and written as they lie.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.emit.transcendental import exp_of_negative
from strop.backends.cpu.kernels.accumulate import accumulate
from strop.backends.cpu.kernels.attention.problem import LOWEST, Heads, Problem
from strop.backends.cpu.kernels.codes import load_real, to_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.operands import as_operand
from strop.backends.cpu.kernels.shuffles import interleaved, load_transposed
from strop.backends.cpu.kernels.sweep import offset_of, spans, unravel
from strop.backends.cpu.kernels.tile import CACHE_LINE, Tile
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Dim, Encoding, Shape
from strop.graph.dims import ceil_div

_MOST_ROWS = 6
_MOST_VECTORS = 4
_TILES_IN_BLOCK = 6
"""They share each chunk of keys or values while that is in the cache."""
_CHUNK_KEYS = 256
_TRANSPOSED_AT_ONCE = 4
_MOST_PREFETCHED = 256
_SEEN, _HIDDEN = -1e10, -1e20
"""Beside a key whose mask is above the first, one whose mask is below the second has a share of exactly zero."""


def tile_rows(queries: Dim) -> int:
    return max(ceil_div(queries, max(ceil_div(queries, _MOST_ROWS), 1)), 1) if isinstance(queries, int) else _MOST_ROWS


def block_rows(queries: Dim) -> int:
    return tile_rows(queries) * _TILES_IN_BLOCK


def _widest_tile(target: Target, dot: Dot, rows: int) -> Tile:
    tiles = (Tile(dot, rows, vectors, target.lanes()) for vectors in range(_MOST_VECTORS, 0, -1))
    return next(tile for tile in tiles if tile.fits(target))


class QueryBlocks:
    def __init__(self, k: Kernel, problem: Problem, epilogue: Epilogue) -> None:
        self.k, self.problem, self.epilogue = k, problem, epilogue
        self.dot = dot = next((dot for dot in k.target.half_dots if dot.sums == np.float32), FLOAT32_DOT)
        self.lanes, self.rows, self.length = k.target.lanes(), tile_rows(problem.queries), k.size(problem.length)
        self.key_tile = _widest_tile(k.target, dot, self.rows)
        vectors = ceil_div(problem.values.depth, self.lanes)
        panels = ceil_div(vectors, self.key_tile.vectors)
        self.value_tile = Tile(dot, self.rows, ceil_div(vectors, panels), self.lanes)
        self.depth, self.width = ceil_div(problem.q.depth, dot.depth) * dot.depth, panels * self.value_tile.columns
        self.chunk = _CHUNK_KEYS // self.key_tile.columns * self.key_tile.columns
        # An odd number of cache lines between rows spreads them over the cache's sets.
        pitch = ceil_div(problem.length, CACHE_LINE) * CACHE_LINE + CACHE_LINE // dot.data.itemsize
        block, self.pitch = block_rows(problem.queries), k.size(pitch)
        self.keys = k.scratch(dot.weights, (problem.length + self.key_tile.columns) * self.depth)
        self.values = k.scratch(dot.weights, pitch * self.width)
        is_ready = problem.q.encoding == Encoding(dot.data) and self.depth == problem.q.depth
        self.queries = None if is_ready else k.scratch(dot.data, block * self.depth + self.lanes)
        self.scores = k.scratch(np.float32, block * pitch)
        self.shares = self.scores if dot == FLOAT32_DOT else k.scratch(dot.data, block * pitch)
        self.tops = k.scratch(np.float32, block * self.lanes)
        self.factors = k.scratch(np.float32, block)
        self.results = k.scratch(np.float32, block * self.width)
        self.reaches = k.scratch(np.int64, block)

    def emit(self, item_shape: Shape) -> None:
        """The call's items: a batch, a head and a block of queries each."""
        k, problem, packed = self.k, self.problem, [self.k.full(-1)]
        for item in k.range(k.begin, k.end, carry=packed):
            batch, head, part = unravel(k, item, item_shape)
            shared = problem.key_head(k, head)
            wanted = k.index(batch * k.size(problem.keys.count) + shared)
            with k.when(wanted != packed[0]):
                self._pack_keys(batch, shared)
                self._pack_values(batch, shared)
            packed[0] = wanted
            _Block(self, batch, head, part * block_rows(problem.queries)).emit()

    def key_vector(self, key: Index) -> Pointer:
        """Where the vector of keys from this one on starts."""
        panel, column = self.k.divmod(key, self.key_tile.columns)
        return self.keys + panel * (self.key_tile.columns * self.depth) + column * self.dot.depth

    def value_panel(self, column: Index, key: Index) -> Pointer:
        return self.values + column * self.pitch + key * self.value_tile.columns

    def _pack_keys(self, batch: Index, head: Index) -> None:
        """They take the scale. Spare lanes repeat the last key."""
        k, keys, step = self.k, self.problem.keys, self.dot.depth
        for key in k.range(0, self.length, self.lanes):
            rows = [keys.row(k, batch, k.min(key + lane, self.length - 1), head) for lane in range(self.lanes)]
            vector = self.key_vector(key)
            for start, count in k.tiles(keys.depth, _TRANSPOSED_AT_ONCE):
                stored = load_transposed(k, [row + start for row in rows], count, self.lanes)
                columns = [to_real(k, column, keys.encoding) * self.problem.op.scale for column in stored]
                for at in range(0, count, step):
                    target = vector + (start + at) * self.key_tile.columns
                    target.store(as_operand(k, columns[at : at + step], self.dot.weights, step))

    def _pack_values(self, batch: Index, head: Index) -> None:
        k, values, step = self.k, self.problem.values, self.dot.depth
        for key in k.range(0, self.length, step):
            rows = [values.row(k, batch, k.min(key + at, self.length - 1), head) for at in range(step)]
            for start, vectors in spans(k, values.depth, self.lanes, self.value_tile.vectors):
                for at, count in vectors:
                    parts = [load_real(k, row + start + at, values.encoding, self.lanes, count) for row in rows]
                    (self.value_panel(start, key) + at * step).store(as_operand(k, parts, self.dot.weights, step))


class _Block:
    """Generates the work on the queries from `first` on. Spare rows of the last tile repeat the last query."""

    def __init__(self, shared: QueryBlocks, batch: Index, head: Index, first: Index) -> None:
        self.shared, self.k, self.problem = shared, shared.k, shared.problem
        self.batch, self.head, self.first = batch, head, first
        self.height = self.k.min(self.k.size(self.problem.queries) - first, block_rows(self.problem.queries))

    def emit(self) -> None:
        k, shared = self.k, self.shared
        for top in self._tiles():
            (shared.reaches + top).store(k.index(self._reach(top)))
            for row in range(shared.rows):
                (shared.tops + (top + row) * shared.lanes).store(k.full(LOWEST, np.float32, shared.lanes))
        if shared.queries is not None:
            for query in k.range(self.height):
                self._convert_query(query, shared.queries + query * shared.depth)
        for top, start, stop in self._chunks():
            self._prefetch(self.problem.keys, top, start == 0)
            self._score(top, start, stop)
        for top in self._tiles():
            self._prefetch(self.problem.values, top, True)
            self._share_out(top)
        for top, start, stop in self._chunks():
            self._prefetch(self.problem.q, top, start == 0)
            self._add_values(top, start, stop)

    def _tiles(self) -> Iterator[Index]:
        return self.k.range(0, self.height, self.shared.rows)

    def _chunks(self) -> Iterator[tuple[Index, Index, Index]]:
        """A tile's first row, and a range of the keys that it reaches."""
        k, shared = self.k, self.shared
        for start in k.range(0, shared.length, shared.chunk):
            for top in self._tiles():
                stop = k.min(start + shared.chunk, (shared.reaches + top).load())
                with k.when(start < stop):
                    yield top, start, stop

    def _prefetch(self, heads: Heads, top: Index, is_due: Var | bool) -> None:
        """A tile's rows of the next head, which lie too far apart for the processor to foresee."""
        k = self.k
        head = (self.head if heads is self.problem.q else self.problem.key_head(k, self.head)) + 1
        with k.when(is_due):
            for row in k.range(self.first + top, self.first + top + self.shared.rows):
                start = heads.row(k, self.batch, row, head)
                for at in range(0, min(heads.depth, _MOST_PREFETCHED), CACHE_LINE // start.dtype.itemsize):
                    (start + at).prefetch(2)

    def _query(self, row: Index) -> Index:
        return self.first + self.k.min(row, self.height - 1)

    def _masks(self, top: Index, key: Index, count: Index) -> list[Var]:
        """A vector of the mask for each row of a tile, if there is one."""
        k, mask, strides, lanes = self.k, self.problem.mask, self.problem.mask_strides, self.shared.lanes
        if mask is None:
            return []
        rows = range(self.shared.rows if strides[2] != 0 else 1)
        starts = [offset_of(k, [self.batch, self.head, self._query(top + row), key], strides) for row in rows]
        width = (lanes, count) if strides[3] != 0 else (1, None)
        vectors = [load_real(k, k.input(mask) + start, mask.encoding, *width).splat(lanes) for start in starts]
        return vectors * (self.shared.rows // len(vectors))

    def _reach(self, top: Index) -> Index:
        """How many keys count for a tile: a causal mask, or padding, hides all from some point on."""
        k, lanes, length = self.k, self.shared.lanes, self.shared.length
        if self.problem.mask is None or self.problem.mask_strides[3] == 0:
            return length

        def holds_everywhere(tests: Sequence[Var]) -> Var:
            return k.fold(functools.reduce(operator.and_, tests), operator.and_)

        def is_end_hidden() -> Var:
            return holds_everywhere([x < _HIDDEN for x in self._masks(top, k.max(reach[0] - lanes, 0), lanes)])

        reach = [k.index(length)]
        sees_first = holds_everywhere([mask.part(0) > _SEEN for mask in self._masks(top, 0, 1)])
        with k.when(sees_first & (reach[0] > lanes), reach):
            for _ in k.repeat(is_end_hidden, reach):
                reach[0] = reach[0] - lanes
        return k.min((reach[0] + (lanes - 1)) & -lanes, length)

    def _convert_query(self, row: Index, target: Pointer) -> None:
        k, q, lanes = self.k, self.problem.q, self.shared.lanes
        source = q.row(k, self.batch, self.first + row, self.head)
        for start, vectors in spans(k, q.depth, lanes, _MOST_VECTORS):
            for at, count in vectors:
                real = load_real(k, source + start + at, q.encoding, lanes, count)
                (target + start + at).store(as_operand(k, [real], target.dtype))
        if self.shared.depth > q.depth:
            (target + q.depth).store(k.full(0, target.dtype))

    def _query_row(self, row: Index) -> Pointer:
        if self.shared.queries is None:
            return self.problem.q.row(self.k, self.batch, self._query(row), self.head)
        return self.shared.queries + self.k.min(row, self.height - 1) * self.shared.depth

    def _score(self, top: Index, start: Index, stop: Index) -> None:
        """Masked scores, -inf past the last key, and the running maximum of each row's lanes."""
        k, shared, tile, lanes = self.k, self.shared, self.shared.key_tile, self.shared.lanes
        rows = [self._query_row(top + row) for row in range(tile.rows)]

        def multiply(key: Index, vectors: int, count: Index) -> None:
            sums = [k.full(0, np.float32, lanes)] * (tile.rows * vectors)
            weights = [shared.key_vector(key) + at * lanes * tile.depth for at in range(vectors)]
            accumulate(k, tile, sums, rows, weights, shared.depth)
            scores = interleaved(lambda x: self.problem.capped(k, x), sums) if self.problem.op.softcap else sums
            for at in range(vectors):
                for row, mask in enumerate(self._masks(top, key + at * lanes, count)):
                    scores[row * vectors + at] += mask
            if isinstance(count, Var):
                scores = [k.select(k.first_lanes(count, lanes), x, -np.inf) for x in scores]
            for row in range(tile.rows):
                own, highest = scores[row * vectors : (row + 1) * vectors], shared.tops + (top + row) * lanes
                for at, vector in enumerate(own):
                    (shared.scores + (top + row) * shared.pitch + key + at * lanes).store(vector)
                highest.store(functools.reduce(k.max, own, highest.load(lanes)))

        for vectors in dict.fromkeys([tile.vectors, 2]):
            whole = start + k.divmod(stop - start, vectors * lanes)[0] * (vectors * lanes)
            for key in k.range(start, whole, vectors * lanes):
                multiply(key, vectors, lanes)
            start = whole
        for key in k.range(start, stop, lanes):
            multiply(key, 1, stop - key)

    def _share_out(self, top: Index) -> None:
        """The softmax, but for its division."""
        k, shared, lanes = self.k, self.shared, self.shared.lanes
        rows = [top + row for row in range(shared.rows)]

        def power(score: Var, highest: Var) -> Var:
            return exp_of_negative(k.math, score - highest, is_rough=shared.dot != FLOAT32_DOT)

        for some in (rows[at : at + 3] for at in range(0, len(rows), 3)) if k.target.registers <= 16 else [rows]:
            tops = [k.fold((shared.tops + row * lanes).load(lanes), k.max).splat(lanes) for row in some]
            totals = [k.full(0, np.float32, lanes)] * len(some)
            for key in k.range(0, (shared.reaches + top).load(), lanes, totals):
                scores = [(shared.scores + row * shared.pitch + key).load(lanes) for row in some]
                shares = interleaved(power, scores, tops)
                for row, share in zip(some, shares, strict=True):
                    (shared.shares + row * shared.pitch + key).store(as_operand(k, [share], shared.shares.dtype))
                totals[:] = map(operator.add, totals, shares)
            for row, total in zip(some, totals, strict=True):
                (shared.factors + row).store(self.problem.inverse(k, k.fold(total, operator.add)))

    def _add_values(self, top: Index, start: Index, stop: Index) -> None:
        k, shared, tile, lanes = self.k, self.shared, self.shared.value_tile, self.shared.lanes
        rows = [shared.shares + (top + row) * shared.pitch + start for row in range(tile.rows)]
        for left, vectors in spans(k, self.problem.values.depth, lanes, tile.vectors):
            cells = [(top + row, left + at, count) for row in range(tile.rows) for at, count in vectors]
            held = [shared.results + row * shared.width + column for row, column, _ in cells]
            sums = [k.full(0, np.float32, lanes)] * len(cells)
            if isinstance(start, Var):
                with k.when(start > 0, sums):
                    sums[:] = [source.load(lanes) for source in held]
            weights = [shared.value_panel(left, start) + at * tile.depth for at, _ in vectors]
            accumulate(k, tile, sums, rows, weights, (stop - start + (tile.depth - 1)) & -tile.depth)
            goes_on = stop < (shared.reaches + top).load()
            with k.when(goes_on):
                for target, total in zip(held, sums, strict=True):
                    target.store(total)
            with k.when(~goes_on):
                self._finish(sums, cells)

    def _finish(self, sums: Sequence[Var], cells: Sequence[tuple[Index, Index, Index]]) -> None:
        results = [total * (self.shared.factors + row).load() for total, (row, _, _) in zip(sums, cells, strict=True)]
        places = [
            Place(self.problem.output_row(self.k, self.batch, self._query(row), self.head), column, count)
            for row, column, count in cells
        ]
        self.shared.epilogue.store(results, places)
