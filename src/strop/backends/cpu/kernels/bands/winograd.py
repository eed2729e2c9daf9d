"""Dense convolution with fewer multiplications: transform tiles of pixels, multiply, and transform back.

For quantized layers the transforms are integer ones, so the sums are exactly those of direct convolution.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.accumulate import Upcoming, accumulate
from strop.backends.cpu.kernels.bands.arithmetic import Products, choose_arithmetic, per_array
from strop.backends.cpu.kernels.bands.stage import Axis, Geometry, Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.bands.winograd_matrices import MOST_POSITIONS, Transform, transform
from strop.backends.cpu.kernels.bands.winograd_transforms import apply_data, apply_output, transform_tile
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tile import CACHE_LINE, Tile, choose_tile, pack_panels, tile_cycles
from strop.backends.cpu.targets import Target
from strop.graph import Array, Dim
from strop.graph.dims import ceil_div, typical
from strop.plan.fusion import Group

_SHORT_SUM = 64
# Longer windows would make the transforms' code too large.
_MOST_TAPS = 16


def _even_part(steps: int, most: int) -> int:
    """The longest that divides `steps` and is no longer than `most`; all of them if it would be short."""
    return next((part for part in range(min(most, steps), most // 3, -1) if steps % part == 0), steps)


def _tiles_along(axis: Axis, along: Transform, outputs: Dim) -> Dim:
    return ceil_div(outputs, along.outputs * axis.dilation) * axis.dilation


def _tile_origin(k: Kernel, axis: Axis, along: Transform, tile: Index) -> Index:
    """Under dilation, a tile's outputs lie that far apart and neighbouring tiles interleave."""
    stretch, phase = k.divmod(tile, axis.dilation)
    return stretch * (along.outputs * axis.dilation) + phase


def winograd_stages(group: Group, geometry: Geometry, products: Products, target: Target) -> Iterator["Winograd"]:
    """The tile sizes that this layer could use, within float32's accuracy or the integers' range."""
    y, x, weights = geometry.y, geometry.x, products.weights
    if weights.dtype == np.float64 or weights.shape[-1] != geometry.channels or len(weights) < target.lanes():
        return
    options = [(y, x, products)]
    if x.taps > 1 and x.dilation == 1:  # Only columns are transformed, and a row of taps is one run of channels.
        options.append((y, Axis(1, 1), replace(products, weights=weights.reshape(len(weights), y.taps, 1, -1))))
    for *axes, layer in options:
        is_long = [axis.taps > axis.stride for axis in axes]
        if not any(is_long) or max(axis.taps for axis in axes) > _MOST_TAPS:
            continue
        if layer.weights.shape[-1] < target.lanes() or any(axis.stride > 1 < axis.dilation for axis in axes):
            continue
        # Errors grow with the number of points, and multiply over the two axes.
        most = 6 if all(is_long) or layer.is_integer else MOST_POSITIONS
        for outputs in (2, 4):
            down, across = (
                transform(outputs if gains else 1, axis.taps, axis.stride, most, integer=layer.is_integer)
                for axis, gains in zip(axes, is_long, strict=True)
            )
            if not layer.is_integer or _stays_exact(layer, down, across):
                yield Winograd(group, geometry, layer, target, down, across)


def _stays_exact(products: Products, down: Transform, across: Transform) -> bool:
    def gain(a: Array, b: Array) -> int:
        return int(np.abs(a).sum(1).max() * np.abs(b).sum(1).max())

    scale = down.scale * across.scale
    return (
        gain(down.data, across.data) * max(map(abs, products.data_range)) < 2**15
        and gain(down.weights, across.weights) * max(map(abs, products.weight_range)) < 2**15
        and products.largest_sum * (scale & -scale) < 2**31
    )


class Winograd(Stage):
    def __init__(
        self, group: Group, geometry: Geometry, products: Products, target: Target, down: Transform, across: Transform
    ) -> None:
        super().__init__(group, geometry)
        self.target, self.down, self.across = target, down, across
        self.run_length = products.weights.shape[-1]
        self.arithmetic = choose_arithmetic(products, target.integer_dots[-1:])
        self.storage, self.is_integer = self.arithmetic.storage, products.is_integer
        self.name = f"winograd {down.outputs}x{across.outputs}"
        self.row_unit, self.column_unit = down.outputs * geometry.y.dilation, across.outputs * geometry.x.dilation
        self.positions = down.positions * across.positions
        self.multiply_adds_per_pixel = products.weights.size
        self.weight_bytes = (
            geometry.output_channels * self.run_length * self.positions * self.arithmetic.dot.weights.itemsize
        )
        per_position = self.run_length * self.storage.dtype.itemsize + 4 * geometry.output_channels
        self._tile_bytes = self.positions * per_position
        self.overreads = self.ends_chain = True
        self.prepare(typical(geometry.y.outputs), 0)

    def _batches(self, rows: int) -> tuple[int, int]:
        """Into how many batches a band's tiles are divided, so that their transforms stay in cache, and how large."""
        y, x, cache = self.geometry.y, self.geometry.x, self.target.l2_bytes
        tiles = typical(_tiles_along(y, self.down, rows) * _tiles_along(x, self.across, x.outputs))
        # Each batch reads all the weights, so large ones want enough tiles to repay that.
        fewest = 12 if self.weight_bytes < cache / 2 else 30 if self.weight_bytes < 2 * cache else 64
        count = ceil_div(tiles, max(cache // 4 // self._tile_bytes, fewest))
        return count, ceil_div(tiles, count)

    def _tile_for(self, tiles: int) -> Tile:
        geometry = self.geometry
        return choose_tile(self.target, self.arithmetic.dot, tiles, geometry.output_channels, self.run_length)

    def prepare(self, usual_rows: int, most_rows: Dim) -> None:
        tiles = self._batches(usual_rows)[1]
        self.tile = self._tile_for(tiles)
        self.passes = ceil_div(tiles, self.tile.rows)
        self.channel_parts = max(self.geometry.output_channels // self.tile.columns, 1)

    def estimate(self, rows: int) -> float:
        geometry, (batches, tiles) = self.geometry, self._batches(rows)
        tile = self._tile_for(tiles)
        steps = ceil_div(self.run_length, tile.depth)
        products = tile_cycles(tile, self.target, tiles, geometry.output_channels, steps)
        vectors = ceil_div(steps, tile.lanes) + ceil_div(geometry.output_channels, tile.lanes)
        return batches * self.positions * (products + 3.0 * tiles * vectors)

    def scratch_bytes(self, rows: int) -> int:
        return self._batches(rows)[1] * self._tile_bytes

    def _packed_weights(self) -> Array:
        """Panels are cut last: their width depends on the thread count, and how BLAS rounds an element on its place."""
        weights, tile = self.arithmetic.weights, self.tile
        both = np.kron(self.down.weights, self.across.weights).astype(np.float32)  # Exact for the integers here.
        whole = replace(tile, vectors=ceil_div(len(weights), tile.lanes))
        taps = pack_panels(whole, np.moveaxis(weights.reshape(len(weights), -1, 1, self.run_length), 1, 0))
        steps = (both @ taps.astype(np.float32).reshape(len(taps), -1)).reshape(len(both), -1, whole.step_elements)
        if spare := -whole.step_elements % tile.step_elements:
            steps = np.pad(steps, [(0, 0), (0, 0), (0, spare)])
        return steps.reshape(*steps.shape[:2], -1, tile.step_elements).swapaxes(1, 2)

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        geometry, tile, dot = self.geometry, self.tile, self.arithmetic.dot
        y, x = geometry.y, geometry.x
        tile_rows = (bottom - top + self.row_unit - 1) // self.row_unit * y.dilation
        tile_columns = k.size(_tiles_along(x, self.across, x.outputs))
        capacity = self.passes * tile.rows
        panels = ceil_div(geometry.output_channels, tile.columns)
        inputs = _Matrices(k, dot.data, self.positions, capacity, self.run_length)
        sums = _Matrices(k, dot.sums, self.positions, capacity, panels * tile.columns)
        first_panel, last_panel = share.of(k, panels, tile.columns)
        channels = first_panel * tile.columns, k.min(last_panel * tile.columns, geometry.output_channels)

        def origin(number: Index) -> tuple[Index, Index]:
            row, column = k.divmod(number, tile_columns)
            return top + _tile_origin(k, y, self.down, row), _tile_origin(k, x, self.across, column)

        for first in k.range(0, tile_rows * tile_columns, capacity):
            count = k.min(tile_rows * tile_columns - first, capacity)
            for number in k.range(count):
                self._transform_data(k, source, *origin(first + number), inputs, number)
            self._multiply(k, inputs, sums, count, first_panel, last_panel)
            for number in k.range(count):
                self._finish(k, sink, sums, number, origin(first + number), bottom, channels)

    def _transform_data(
        self, k: Kernel, source: Plane, row: Index, column: Index, inputs: "_Matrices", number: Index
    ) -> None:
        y, x, down, across = self.geometry.y, self.geometry.x, self.down, self.across
        lanes = min(k.target.lanes(self.storage.dtype), 1 << (self.run_length - 1).bit_length())
        for channel in k.range(0, self.run_length, lanes):
            corner = source.at(row * y.stride, column * x.stride) + channel
            target = inputs.at(0, number) + channel
            steps = y.dilation * source.pitch, x.dilation * source.channels
            for line, values in transform_tile(k, apply_data, (down.data, across.data), corner, steps, lanes):
                for at, value in enumerate(values):
                    (target + line * (across.positions * inputs.pitch) + at * inputs.pitch).store(value)

    def _multiply(
        self, k: Kernel, inputs: "_Matrices", sums: "_Matrices", tiles: Index, first: Index, last: Index
    ) -> None:
        tile = self.tile
        panels, steps = ceil_div(self.geometry.output_channels, tile.columns), ceil_div(self.run_length, tile.depth)
        weights = k.packed(tile.dot.weights, self.positions * panels * steps * tile.step_elements, self._packed_weights)
        # Short sums round less, which the output transform would magnify, and their weights stay in the nearest cache.
        block = _even_part(steps, _SHORT_SUM)
        length, blocks, size = min(block * tile.depth, self.run_length), steps // block, block * tile.step_elements
        for position in k.range(self.positions):
            for index in k.range(first, last):
                for part in k.range(blocks):
                    start = weights + ((position * panels + index) * blocks + part) * size
                    skipped = k.select(index * blocks + part + 1 == last * blocks, (panels - last + first) * blocks, 0)
                    vectors = [start + at * tile.lanes * tile.depth for at in range(tile.vectors)]
                    for at in k.range((tiles + tile.rows - 1) // tile.rows):
                        corner = inputs.at(position, at * tile.rows) + part * length
                        rows = [corner + row * inputs.width for row in range(tile.rows)]
                        totals = [k.full(0, tile.dot.sums, tile.lanes)] * (tile.rows * tile.vectors)
                        ahead = Upcoming.part(k, start + (skipped + 1) * size, tile, block, at, self.passes)
                        accumulate(k, tile, totals, rows, vectors, length, may_overread=self.is_integer, upcoming=ahead)
                        self._put(k, totals, sums.at(position, at * tile.rows) + index * tile.columns, sums.width, part)

    def _put(self, k: Kernel, totals: list[Var], corner: Pointer, pitch: int, part: Index) -> None:
        """Store a register tile, added to what any earlier parts of its sums left."""
        tile = self.tile
        targets = [corner + row * pitch + at * tile.lanes for row in range(tile.rows) for at in range(tile.vectors)]
        if isinstance(part, Var):
            with k.when(part > 0, totals):
                totals[:] = [total + target.load(tile.lanes) for total, target in zip(totals, targets, strict=True)]
        for total, target in zip(totals, targets, strict=True):
            target.store(total)

    def _finish(
        self,
        k: Kernel,
        sink: Sink,
        sums: "_Matrices",
        number: Index,
        origin: tuple[Index, Index],
        bottom: Index,
        channels: tuple[Index, Index],
    ) -> None:
        """Transform a tile back, and send it through the epilogue.

        A pixel outside the band is stored in place of the last one inside, whose own result comes later.
        """
        y, x, arithmetic, lanes = self.geometry.y, self.geometry.x, self.arithmetic, self.tile.lanes
        down, across, total = self.down, self.across, self.geometry.output_channels
        table = per_array(lambda values: k.weights(np.pad(values, (0, lanes))))
        scale = down.scale * across.scale
        power = scale & -scale
        last_row = (bottom - 1 - origin[0]) // y.dilation
        last_column = (k.size(x.outputs) - 1 - origin[1]) // x.dilation
        is_cut = x.outputs % self.column_unit != 0
        columns = [origin[1] + (k.min(at, last_column) if is_cut else at) * x.dilation for at in range(across.outputs)]

        def store(channel: Index, count: int) -> None:
            fetch = per_array(lambda values: (table(values) + channel).load(lanes))
            corner, steps = sums.at(0, number) + channel, (across.positions * sums.pitch, sums.pitch)
            for line, values in transform_tile(k, apply_output, (down.output, across.output), corner, steps, lanes):
                if scale > 1:  # The sums wrapped, but an odd factor has an inverse modulo 2**32.
                    values = [value * pow(scale // power, -1, 2**32) >> power.bit_length() - 1 for value in values]
                results = [arithmetic.finish(value + fetch(arithmetic.bias), fetch) for value in values]
                row = origin[0] + k.min(line, last_row) * y.dilation
                places = [sink.place(row, column, channel, count) for column in columns]
                sink.store(
                    results[::-1], places[::-1], in_steps=arithmetic.multiplier is not None, bound=arithmetic.bound
                )

        whole = total - total % lanes
        with k.when((origin[0] < bottom) & (origin[1] < k.size(x.outputs))):
            for channel in k.range(channels[0], k.min(channels[1], whole), lanes):
                store(channel, lanes)
            if whole < total:
                with k.when(channels[1] > whole):
                    store(whole, total - whole)


class _Matrices:
    """For each position in a transformed tile, a matrix with a row per tile."""

    def __init__(self, k: Kernel, dtype: np.dtype[np.generic], positions: int, rows: int, columns: int) -> None:
        lanes, line = k.target.lanes(dtype), CACHE_LINE // dtype.itemsize
        self.width = ceil_div(columns, lanes) * lanes
        # An odd number of lines apart, so that the positions of one tile do not evict each other.
        self.pitch = (ceil_div(rows * self.width, 2 * line) * 2 + 1) * line
        self.start = k.scratch(dtype, positions * self.pitch)

    def at(self, position: Index, row: Index) -> Pointer:
        return self.start + position * self.pitch + row * self.width
