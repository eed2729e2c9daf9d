"""Convolution as an implicit matrix product: each output pixel is a row of the register tile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.bands.arithmetic import Products, choose_arithmetic
from strop.backends.cpu.kernels.bands.stage import Geometry, Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tile import Tile, accumulate, choose_tile, pack_panels, tile_cycles, unfold
from strop.backends.cpu.targets import Target
from strop.graph import Array, Expr
from strop.graph.dims import ceil_div, typical
from strop.plan.fusion import Group

# Weights smaller than this stay in cache from one band to the next.
_PREFETCH_BYTES = 128 << 10


@dataclass(frozen=True)
class _Pixel:
    """The output pixel `further` on from (y, x), which is number `number + further` of its band."""

    window: Pointer
    y: Index
    x: Index
    number: Index
    further: int = 0


@dataclass(frozen=True)
class _Panel:
    """Up to a tile's width of output channels. Slots count channels with the padding of each group's last panel."""

    weights: Pointer
    slot: Index
    channel: Index
    count: int


class Dense(Stage):
    def __init__(self, group: Group, geometry: Geometry, products: Products, target: Target) -> None:
        super().__init__(group, geometry)
        self.target, self.group_channels = target, products.weights.shape[-1]
        self.groups = geometry.channels // self.group_channels
        self.columns = geometry.output_channels // self.groups
        self.arithmetic = choose_arithmetic(products, target.integer_dots, sums_rows=self.groups == 1)
        self.storage, self.fill, self.is_integer = self.arithmetic.storage, self.arithmetic.fill, products.is_integer
        # Neighbouring taps of a row are one run of memory, unless dilation or groups part them.
        y, x = geometry.y, geometry.x
        self.runs_per_row = 1 if self.groups == 1 and x.dilation == 1 else x.taps
        self.runs, self.run_length = y.taps * self.runs_per_row, x.taps // self.runs_per_row * self.group_channels
        self.multiply_adds_per_pixel = products.weights.size
        self.weight_bytes = self.arithmetic.weights.nbytes
        self.name = "convolution" if geometry.taps > 1 else "product"
        self.prepare(typical(y.outputs), 0)

    def _tile_for(self, rows: int) -> Tile:
        pixels = rows * typical(self.geometry.x.outputs)
        return choose_tile(self.target, self.arithmetic.dot, pixels, self.columns, self.run_length, self.runs)

    def prepare(self, usual_rows: int, most_rows: int) -> None:
        self.band_rows, self.tile = most_rows, self._tile_for(usual_rows)
        self.channel_parts = self.groups if self.groups > 1 else max(self.columns // self.tile.columns, 1)

    def cycles(self, rows: int) -> float:
        tile = self._tile_for(rows)
        pixels, steps = rows * typical(self.geometry.x.outputs), self.runs * ceil_div(self.run_length, tile.depth)
        return 0.9 * self.groups * tile_cycles(tile, self.target, pixels, self.columns, steps)

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        _Band(self, k, source, sink, top, bottom).emit(share)


class _Band:
    """Generates one band of a `Dense` stage."""

    def __init__(self, stage: Dense, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index) -> None:
        self.stage, self.k, self.source, self.sink, self.top, self.bottom = stage, k, source, sink, top, bottom
        arithmetic, tile = stage.arithmetic, stage.tile
        packed = pack_panels(tile, arithmetic.weights.reshape(stage.groups, stage.columns, stage.runs, -1))
        self.panels_per_group, self.panel_elements = packed.shape[1], packed[0, 0].size
        self.weights = k.weights(packed)
        self.bias = self._by_slot(arithmetic.bias)
        self.multiplier = None if arithmetic.multiplier is None else self._by_slot(arithmetic.multiplier)
        self.row_terms = self._sum_rows() if arithmetic.weight_zero else None

    def _by_slot(self, values: Array) -> Pointer:
        spare = self.panels_per_group * self.stage.tile.columns - self.stage.columns
        return self.k.weights(np.pad(values.reshape(self.stage.groups, -1), [(0, 0), (0, spare)]))

    def emit(self, share: Share) -> None:
        k, stage, tile = self.k, self.stage, self.stage.tile
        whole, rest = divmod(stage.columns, tile.columns)
        by_panel = Share() if stage.groups > 1 else share
        first, last = by_panel.of(whole)
        for group in k.range(*(share if stage.groups > 1 else Share()).of(stage.groups)):
            height = stage.geometry.y.outputs
            if isinstance(height, Expr) and stage.geometry.x.outputs == 1 and whole > 1 and tile.rows > 2:
                # One row cannot fill the registers, so several panels do.
                is_single, together = k.size(height) == 1, max(8 // tile.vectors, 1)
                with k.when(is_single):
                    for index in k.range(first, last, together):
                        panels = [self._panel(group, k.min(index + at, last - 1)) for at in range(together)]
                        self._multiply(replace(tile, rows=1), group, panels)
                first = k.select(is_single, last, first)
            for index in k.range(first, last):
                self._multiply(tile, group, [self._panel(group, index)])
            if rest:
                with k.when(by_panel.stop == by_panel.parts):
                    self._multiply(tile, group, [replace(self._panel(group, whole), count=rest)])

    def _panel(self, group: Index, index: Index) -> _Panel:
        columns, number = self.stage.tile.columns, group * self.panels_per_group + index
        weights = self.weights + number * self.panel_elements
        return _Panel(weights, number * columns, group * self.stage.columns + index * columns, columns)

    def _tiles(self, count: int) -> Iterator[tuple[Index, list[_Pixel]]]:
        """The band's pixels, `count` at a time, with a running number. The last set repeats some."""
        k, source, top = self.k, self.source, self.top
        y, x = self.stage.geometry.y, self.stage.geometry.x
        width = k.size(x.outputs)
        pixels = (self.bottom - top) * width
        is_even = source.is_dense and y.stride == x.stride == 1 and x.size == x.outputs and x.taps == 1
        step = y.stride * source.pitch if x.outputs == 1 else x.stride * source.channels
        in_line = (is_even or x.outputs == 1) and self.sink.plane.is_dense
        # Starting the last set early keeps all distances within a set constant.
        can_start_early = (isinstance(width, int) and width >= count) or (isinstance(pixels, int) and pixels >= count)

        def neighbours(row: Index, column: Index) -> list[_Pixel]:
            window = source.at(row * y.stride) + column * step
            number = (row - top) * width + column
            return [_Pixel(window + at * step, row, column, number, at) for at in range(count)]

        if in_line and can_start_early:
            for index in k.range((pixels + count - 1) // count):
                yield index, neighbours(top, k.min(index * count, pixels - count))
        elif isinstance(width, int) and -width % count <= width // 32:
            for row in k.range(top, self.bottom):
                for index in k.range(ceil_div(width, count)):
                    column = k.min(index * count, width - count) if width % count else index * count
                    yield (row - top) * ceil_div(width, count) + index, neighbours(row, column)
        else:
            for index in k.range((pixels + count - 1) // count):
                tile = []
                for at in range(count):
                    number = k.min(index * count + at, pixels - 1)
                    row, column = (0, number) if in_line else k.divmod(number, width)
                    window = source.at(top * y.stride) + (
                        number * step if is_even or in_line else row * y.stride * source.pitch + column * step
                    )
                    tile.append(_Pixel(window, top + row, column, number))
                yield index, tile

    def _run_windows(
        self,
        tile: Tile,
        sums: list[Var],
        windows: Sequence[Pointer],
        weights: Sequence[Pointer],
        upcoming: Pointer | None,
    ) -> None:
        k, stage, source = self.k, self.stage, self.source
        y, x = stage.geometry.y, stage.geometry.x
        run_elements = ceil_div(stage.run_length, tile.depth) * tile.step_elements
        may_overread = source.is_scratch and tile.dot.sums.kind == "i"
        for tap_row in k.range(y.taps, carry=sums):
            for run in k.range(stage.runs_per_row, carry=sums):
                shift = tap_row * y.dilation * source.pitch + run * x.dilation * source.channels
                done = (tap_row * stage.runs_per_row + run) * run_elements
                rows, vectors = [window + shift for window in windows], [vector + done for vector in weights]
                ahead = upcoming and upcoming + done // 4
                accumulate(k, tile, sums, rows, vectors, stage.run_length, may_overread=may_overread, upcoming=ahead)

    def _sum_rows(self) -> Pointer:
        """For each pixel, the weights' zero point times the sum of its window: a product with one column."""
        k, stage = self.k, self.stage
        dot = stage.arithmetic.dot
        lanes = min(max(1 << (ceil_div(stage.run_length, dot.depth) - 1).bit_length(), 4), k.target.lanes(dot.sums))
        tile = Tile(dot, min(lanes, 8, stage.band_rows * typical(stage.geometry.x.outputs)), 1, lanes, fold=lanes)
        zeros = np.full((1, stage.runs, stage.run_length), stage.arithmetic.weight_zero, dot.weights)
        weights = k.weights(pack_panels(tile, zeros))
        terms = k.scratch(dot.sums, stage.band_rows * stage.geometry.x.outputs)
        for _, pixels in self._tiles(tile.rows):
            sums = [k.full(0, dot.sums, lanes)] * tile.rows
            self._run_windows(tile, sums, [pixel.window for pixel in pixels], [weights], None)
            (total,) = unfold(k, tile, sums)
            if pixels[-1].further:
                (terms + pixels[0].number).store(-total, tile.rows)
                continue
            for lane, pixel in enumerate(pixels):
                (terms + pixel.number).store((-total).part(lane))
        return terms

    def _multiply(self, tile: Tile, group: Index, panels: Sequence[_Panel]) -> None:
        k, stage, arithmetic = self.k, self.stage, self.stage.arithmetic
        width = tile.lanes // tile.fold
        vectors = [(panel, offset) for panel in panels for offset in range(0, panel.count, width)]
        weights = [panel.weights + offset * tile.depth for panel, offset in vectors]

        def per_column(table: Pointer) -> list[Var]:
            return [(table + panel.slot + offset).load(width) for panel, offset in vectors]

        def starts(pixels: Sequence[_Pixel]) -> list[Var]:
            bias = per_column(self.bias)
            if self.row_terms is None:
                return bias * len(pixels)
            terms = [(self.row_terms + pixel.number + pixel.further).load() for pixel in pixels]
            return [vector + term for term in terms for vector in bias]

        for index, pixels in self._tiles(tile.rows):
            upcoming = None
            if stage.weight_bytes > _PREFETCH_BYTES and tile.rows > 1:
                upcoming = panels[0].weights + self.panel_elements + index % 4 * (self.panel_elements // 4)
            sums = starts(pixels) if tile.fold == 1 else [k.full(0, tile.dot.sums, tile.lanes)] * tile.rows
            windows = [pixel.window + group * stage.group_channels for pixel in pixels]
            self._run_windows(tile, sums, windows, weights, upcoming)
            if tile.fold > 1:
                totals = [rows.part(at, width) for rows in unfold(k, tile, sums) for at in range(0, tile.lanes, width)]
                sums = [total + start for total, start in zip(totals, starts(pixels), strict=False)]
            multipliers = [None] * len(vectors) if self.multiplier is None else per_column(self.multiplier)
            results = [arithmetic.finish(total, multipliers[at % len(vectors)]) for at, total in enumerate(sums)]
            places = [
                self.sink.place(
                    pixel.y,
                    pixel.x,
                    panel.channel,
                    min(width, panel.count - offset),
                    further=pixel.further,
                    offset=offset,
                )
                for pixel in pixels
                for panel, offset in vectors
            ]
            self.sink.store(results, places, in_steps=self.multiplier is not None, is_tame=arithmetic.is_tame)
