"""Convolution and matrix product, as one implicit matrix product with a tile of sums in registers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from strop.backends.gpu.kernels.codes import zero_point
from strop.backends.gpu.kernels.epilogue import Epilogue
from strop.backends.gpu.kernels.kernel import Kernel, Machine
from strop.backends.gpu.kernels.sums import Sums
from strop.backends.gpu.kernels.window import axes_of, depthwise
from strop.backends.gpu.language import Pointer, offset_of
from strop.graph import Array, Node
from strop.graph.dims import static
from strop.ops.contraction import Conv
from strop.plan.fusion import Group
from strop.plan.tails import broadcast_strides

_MOST_ROWS, _MOST_VECTORS = 8, 4
# Weights up to this size stay in a second-level cache while the data streams past them.
_CACHED_WEIGHTS = 2**18

Taps = Callable[[str, list[str]], Iterator[tuple[str, list[Pointer]]]]
"""From a batch and a tile's rows: each tap's number, and where each row's `depth` elements for it lie."""


@dataclass(frozen=True)
class Tile:
    """A work-item's share of a product of `total_rows` by `total_columns`."""

    total_rows: int
    total_columns: int
    rows: int
    vectors: int
    lanes: int

    @property
    def row_tiles(self) -> int:
        return -(-self.total_rows // self.rows)

    @property
    def column_tiles(self) -> int:
        return -(-self.total_columns // (self.vectors * self.lanes))

    def pack(self, weights: Array) -> Array:
        """[batch, length, columns] as [batch, column tiles, length, a tile's columns]."""
        starts = np.minimum(np.arange(self.column_tiles * self.vectors) * self.lanes, self.total_columns - self.lanes)
        picked = weights.take(np.add.outer(starts, np.arange(self.lanes)).reshape(self.column_tiles, -1), axis=2)
        return picked.transpose(0, 2, 1, 3)


def _evenly(total: int, most: int) -> int:
    """The smallest piece that covers `total` in as few pieces as `most` would."""
    return -(-total // -(-total // most))


def choose_tile(k: Kernel, rows: int, columns: int) -> Tile:
    """The record's tile. Where the product is narrow one way, its registers are spent the other way."""
    record, lanes = k.record, k.width_for(columns)
    registers, all_vectors = record.rows * record.vectors, -(-columns // lanes)
    vectors = _evenly(all_vectors, max(record.vectors, min(registers // min(rows, record.rows), _MOST_VECTORS)))
    return Tile(rows, columns, _evenly(rows, max(min(registers // vectors, _MOST_ROWS), 1)), vectors, lanes)


@dataclass(frozen=True)
class _Product:
    """`batches` products of `taps * depth` terms each: a convolution's groups, or a stack of matrices."""

    tile: Tile
    batches: int
    depth: int
    taps: Taps
    weights: Callable[[str, str, str, int, str], Pointer]
    """From a batch, a column tile, a term, a vector of the tile and its first column."""
    are_groups: bool


def _packed_weights(k: Kernel, tile: Tile, weights: Array) -> Callable[[str, str, str, int, str], Pointer]:
    packed, length, width = k.constant(tile.pack(weights)), weights.shape[1], tile.vectors * tile.lanes
    strides = [tile.column_tiles * length * width * (len(weights) > 1), length * width]
    return lambda batch, block, term, vector, _: (
        packed + offset_of([batch, block], strides) + f"({term}) * {width}" + vector * tile.lanes
    )


def _convolution(k: Kernel, node: Node, op: Conv, sums: Sums) -> _Product:
    (x, w), (down, across) = node.inputs[:2], axes_of(node)
    channels, depth, columns = int(x.shape[-1]), int(w.shape[-1]), int(w.shape[0]) // op.groups
    tile = choose_tile(k, prod(static(node.output.shape[:-1])), columns)
    weights = sums.fixed_weights().reshape(op.groups, columns, -1).swapaxes(1, 2)
    padding = k.constant(np.full(depth, zero_point(x.encoding), x.dtype))

    def taps(group: str, rows: list[str]) -> Iterator[tuple[str, list[Pointer]]]:
        pixels = [k.unravel(row, (int(x.shape[0]), down.outputs, across.outputs)) for row in rows]
        for tap in k.loop(0, down.taps * across.taps):
            tap_y, tap_x = k.unravel(tap, (down.taps, across.taps))
            sources = []
            for image, out_y, out_x in pixels:
                y, at = k.index(down.source(out_y, tap_y)), k.index(across.source(out_x, tap_x))
                place = f"(({image} * {down.size} + {y}) * {across.size} + {at}) * {channels} + {group} * {depth}"
                is_inside = " && ".join(down.checks(y) + across.checks(at)) or "1"
                sources.append((k.tensor(x) + place).unless(is_inside, padding))
            yield tap, sources

    return _Product(tile, op.groups, depth, taps, _packed_weights(k, tile, weights), are_groups=True)


def _matrix_product(k: Kernel, node: Node, sums: Sums) -> _Product:
    x, w = node.inputs[:2]
    *stack, height, columns = static(node.output.shape)
    depth, is_plain = int(x.shape[-1]), w.rank == 2
    tile = choose_tile(k, prod(stack) * height if is_plain else height, columns)

    def matrix(index: int, batch: str) -> Pointer:
        value = node.inputs[index]
        strides = broadcast_strides(value, (*stack, *value.shape[-2:]))[:-2]
        return k.tensor(value) + (0 if is_plain else offset_of(k.unravel(batch, stack), strides))

    def taps(batch: str, rows: list[str]) -> Iterator[tuple[str, list[Pointer]]]:
        yield "0", [matrix(0, batch) + f"{row} * {depth}" for row in rows]

    def in_place(batch: str, block: str, term: str, vector: int, column: str) -> Pointer:
        return matrix(1, batch) + f"({term}) * {columns}" + column

    is_packed = is_plain and w.constant is not None
    weights = _packed_weights(k, tile, sums.fixed_weights()[None]) if is_packed else in_place
    return _Product(tile, 1 if is_plain else prod(stack), depth, taps, weights, are_groups=False)


def _tiles(k: Kernel, product: _Product, weights_bytes: int) -> Iterator[tuple[str, str, str]]:
    """Each work-item's batch, row tile and column tile. Neighbours share whichever operand is costlier to fetch."""
    tile, cost = product.tile, product.depth * product.tile.rows * product.tile.vectors
    if weights_bytes <= _CACHED_WEIGHTS:
        for batch, row_tile, column_tile in k.items((product.batches, tile.row_tiles, tile.column_tiles), cost):
            yield batch, row_tile, column_tile
    else:
        for batch, column_tile, row_tile in k.items((product.batches, tile.column_tiles, tile.row_tiles), cost):
            yield batch, row_tile, column_tile


def _emit_tile(k: Kernel, product: _Product, sums: Sums, epilogue: Epilogue, where: tuple[str, str, str]) -> None:
    (batch, row_tile, column_tile), tile, depth = where, product.tile, product.depth
    top = k.vector_start(row_tile, tile.rows, tile.total_rows)
    # Groups lie side by side in the output, and stacked matrices below each other.
    left, above = (
        (f"{batch} * {tile.total_columns}", "0") if product.are_groups else ("0", f"{batch} * {tile.total_rows}")
    )

    def start_of(vector: str | int) -> str:
        start = f"({column_tile} * {tile.vectors} + {vector}) * {tile.lanes}"
        return k.index(f"min({start}, {tile.total_columns - tile.lanes})")

    starts = list(map(start_of, range(tile.vectors)))
    totals = [[sums.initial(f"{left} + {start}", tile.lanes) for start in starts] for _ in range(tile.rows)]

    def add_terms(tap: str, sources: list[Pointer], span: range) -> None:
        for at in k.loop(span.start, span.stop, span.step):
            data = [sums.data((source + at).load(span.step)) for source in sources]
            for lane in range(span.step):
                term = f"{tap} * {depth} + {at} + {lane}"
                places = [product.weights(batch, column_tile, term, *vector) for vector in enumerate(starts)]
                weights = [sums.weights(place, tile.lanes) for place in places]
                for x, row_totals in zip(data, totals, strict=True):
                    for w, total in zip(weights, row_totals, strict=True):
                        sums.accumulate(total, x.lane(lane), w)

    step = min(k.record.depth, k.width_for(depth))
    for tap, sources in product.taps(batch, [k.index(f"{top} + {row}") for row in range(tile.rows)]):
        add_terms(tap, sources, range(0, depth - depth % step, step))
        add_terms(tap, sources, range(depth - depth % step, depth))
    for at, total in k.each([total for row_totals in totals for total in row_totals]):
        row, vector = k.unravel(at, (tile.rows, tile.vectors))
        sums.store(epilogue, total, k.index(f"{above} + {top} + {row}"), k.index(f"{left} + {start_of(vector)}"))


def generate(group: Group, machine: Machine) -> list[Kernel]:
    node = group.nodes[0]
    op = node.op
    if isinstance(op, Conv) and op.groups == node.inputs[0].shape[-1] == node.output.shape[-1]:
        return depthwise(group, machine)
    k = Kernel(machine)
    sums = Sums(k, node)
    product = _convolution(k, node, op, sums) if isinstance(op, Conv) else _matrix_product(k, node, sums)
    for where in _tiles(k, product, int(sums.w.type.nbytes)):
        _emit_tile(k, product, sums, Epilogue(k, group), where)
    return [k]
