"""Convolution as an implicit matrix product: each output pixel is a row of the register tile."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.accumulate import Upcoming, accumulate, unfold
from strop.backends.cpu.kernels.bands.arithmetic import Products, choose_arithmetic, per_array
from strop.backends.cpu.kernels.bands.halves import halved
from strop.backends.cpu.kernels.bands.outliers import Outliers, split_outliers
from strop.backends.cpu.kernels.bands.pixels import Pixel, PixelWalk
from strop.backends.cpu.kernels.bands.stage import Geometry, Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tile import Tile, choose_fold, choose_tile, pack_panels, tile_cycles
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT
from strop.graph import Array, Dim, Expr
from strop.graph.dims import ceil_div, typical
from strop.plan.fusion import Group

# Weights smaller than this stay in cache from one band to the next.
_PREFETCH_BYTES = 128 << 10
# Per vector of an extra step, which shares its widening with no other.
_OUTLIER_CYCLES = 1.2


@dataclass(frozen=True)
class _Panel:
    """Up to a tile's width of output channels."""

    weights: Pointer
    number: Index
    input_channel: Index
    channel: Index
    count: int


class Dense(Stage):
    def __init__(
        self,
        group: Group,
        geometry: Geometry,
        products: Products,
        target: Target,
        dots: Sequence[Dot],
        sets_aside: bool = False,
    ) -> None:
        """One that `sets_aside` gives weights that its instruction cannot take extra steps of their own."""
        super().__init__(group, geometry)
        self.sets_aside = sets_aside
        self.target, self.group_channels = target, products.weights.shape[-1]
        self.groups = geometry.channels // self.group_channels
        self.columns = geometry.output_channels // self.groups
        self.arithmetic = choose_arithmetic(
            products, dots, excess="keep" if sets_aside else "shift" if self.groups == 1 else "refuse"
        )
        self.storage, self.fill, self.is_integer = self.arithmetic.storage, self.arithmetic.fill, products.is_integer
        # Neighbouring taps of a row, or of a sequence, are one run of memory, unless dilation or groups part them.
        y, x = geometry.y, geometry.x
        self.tap_rows = 1 if x.is_single and self.groups == y.dilation == 1 else y.taps
        self.runs_per_row = 1 if self.groups == x.dilation == 1 else x.taps
        self.runs = self.tap_rows * self.runs_per_row
        self.run_length = geometry.taps * self.group_channels // self.runs
        self.multiply_adds_per_pixel = products.weights.size
        dot = self.arithmetic.dot
        # A product with one row waits on memory, as do weights that outgrow the cache, so those stay bytes if they can.
        has_one_row = geometry.pixels <= 2 or (isinstance(y.outputs, Expr) and group.output.rank == 2)
        is_lean = has_one_row or products.weights.size > target.l2_bytes / 2
        fits_bytes = dot.weights == np.int16 and -128 <= products.weight_range[0] <= products.weight_range[1] <= 127
        self.weight_dtype = np.dtype(np.int8) if is_lean and fits_bytes else dot.weights
        self.weight_bytes = products.weights.size * self.weight_dtype.itemsize
        takes_whole_steps = sets_aside or dot.row_pairs
        self.overreads = takes_whole_steps and self.run_length % dot.depth != 0
        self.fold = 1 if takes_whole_steps else choose_fold(target, dot, self.columns, self.run_length, self.runs)
        self._extra_steps: dict[int, float] = {}
        self.name = "convolution" if geometry.taps > 1 else "product"
        self.prepare(typical(y.outputs), 0)

    def _tile_for(self, rows: int) -> Tile:
        width = self.geometry.x.outputs
        pixels, line = rows * typical(width), width if isinstance(width, int) and width > 1 else 0
        return choose_tile(
            self.target, self.arithmetic.dot, pixels, self.columns, self.run_length, self.runs, self.fold, line
        )

    def prepare(self, usual_rows: int, most_rows: Dim) -> None:
        self.band_rows, self.tile = most_rows, self._tile_for(usual_rows)
        self.usual_pixels = usual_rows * typical(self.geometry.x.outputs)
        self.channel_parts = self.groups if self.groups > 1 else max(self.columns // self.tile.columns, 1)

    def channel_unit(self, rows: int) -> int:
        return self._tile_for(rows).columns if self.groups == 1 else 0

    def estimate(self, rows: int) -> float:
        tile = self._tile_for(rows)
        pixels = rows * typical(self.geometry.x.outputs)
        steps: float = self.runs * ceil_div(self.run_length, tile.depth)
        steps += self._outlier_steps(tile) * _OUTLIER_CYCLES / tile.dot.cycles if self.sets_aside else 0
        if self.arithmetic.weight_zero:  # Row sums cost about as much as one more vector and its finishing.
            steps += (steps + 16) * tile.lanes / max(self.columns, tile.lanes) / 2
        return self.groups * tile_cycles(tile, self.target, pixels, self.columns, steps)

    def _outlier_steps(self, tile: Tile) -> float:
        """Per panel, judged from the first ones, with a little for starting their loop."""
        if tile.columns not in self._extra_steps:
            sample = self.arithmetic.weights[: 2 * tile.columns]
            packed = pack_panels(tile, sample.reshape(len(sample), self.runs, -1))
            extra = len(split_outliers(packed, tile.dot)[1].steps)
            self._extra_steps[tile.columns] = extra / len(packed) + 0.3 * bool(extra)
        return self._extra_steps[tile.columns]

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        _Band(self, k, source, sink, top, bottom).emit(share)


class _Band:
    """Generates one band of a `Dense` stage."""

    def __init__(self, stage: Dense, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index) -> None:
        self.stage, self.k, self.source, self.sink, self.top = stage, k, source, sink, top
        self.walk = PixelWalk(k, stage.geometry, (source, sink.plane), (top, bottom), stage.band_rows)
        arithmetic, tile = stage.arithmetic, stage.tile
        packed = pack_panels(tile, arithmetic.weights.reshape(stage.groups, stage.columns, stage.runs, -1))
        self.panels_per_group, self.panel_elements = packed.shape[1], packed[0, 0].size
        self.outliers: Outliers | None = None
        if stage.sets_aside:
            packed, self.outliers = split_outliers(packed.reshape(-1, *packed.shape[2:]), tile.dot)
        # One row waits on memory. For more, widening would take the place of multiplying.
        self.halve: Callable[[], Pointer | None] = lambda: halved(k, packed) if tile.dot == FLOAT32_DOT else None
        halves = self.halve() if stage.geometry.pixels <= 2 else None
        self.weights = halves or k.packed(stage.weight_dtype, packed.size, lambda: packed)
        self.by_slot, self.table = per_array(self._by_slot), per_array(k.weights)
        self.row_terms = self._sum_rows() if arithmetic.weight_zero else None

    def _by_slot(self, values: Array) -> Pointer:
        """A per-channel array, with each group padded to whole panels."""
        spare = self.panels_per_group * self.stage.tile.columns - self.stage.columns
        return self.k.weights(np.pad(values.reshape(self.stage.groups, -1), [(0, 0), (0, spare)]))

    def emit(self, share: Share) -> None:
        k, stage, tile = self.k, self.stage, self.stage.tile
        whole, rest = divmod(stage.columns, tile.columns)
        by_group, by_panel = (share, Share()) if stage.groups > 1 else (Share(), share)
        first, last = by_panel.of(k, whole, tile.columns)
        height, is_matrix = stage.geometry.y.outputs, stage.geometry.is_matrix
        may_be_one = isinstance(height, Expr) and math.gcd(*height.terms.values()) == 1
        if may_be_one and is_matrix and whole > 1 and tile.rows > 2 and not tile.dot.row_pairs:
            is_single = k.size(height) == 1
            with k.when(is_single):
                self._multiply_one_row(by_group, first, last)
            first = k.select(is_single, last, first)

        def panels() -> Iterator[_Panel]:
            for group in k.range(*by_group.of(k, stage.groups, stage.columns)):
                for index in k.range(first, last):
                    yield self._panel(group, index)
                if rest:
                    with k.when(by_panel.is_last):
                        yield replace(self._panel(group, whole), count=rest)

        # The inner loop runs over whichever stays in the first-level cache.
        tiles = self.walk.tiles(tile.rows)
        if stage.weight_bytes <= 0.75 * k.target.l1_bytes:
            for _, pixels in tiles():
                for panel in panels():
                    self._multiply(tile, pixels, [panel])
            return
        usual = ceil_div(stage.usual_pixels, tile.rows)
        is_cold = stage.weight_bytes > _PREFETCH_BYTES and usual > 1
        passes = (self.walk.pixels + tile.rows - 1) // tile.rows if isinstance(height, Expr) else usual
        steps = self.panel_elements // tile.step_elements
        for panel in panels():
            for index, pixels in tiles():
                upcoming = Upcoming.part(k, panel.weights + self.panel_elements, tile, steps, index, passes)
                self._multiply(tile, pixels, [panel], upcoming if is_cold else None)

    def _multiply_one_row(self, by_group: Share, first: Index, last: Index) -> None:
        """One row cannot fill the registers, so several panels do."""
        k, tile = self.k, replace(self.stage.tile, rows=1)
        together = max(8 // tile.vectors, 1)
        pixel = Pixel(self.source.at(0), self.sink.plane.at(0), 0)
        halves = self.halve()
        for group in k.range(*by_group.of(k, self.stage.groups, self.stage.columns)):
            for index in k.range(first, last, together):
                panels = [self._panel(group, k.min(index + at, last - 1), halves) for at in range(together)]
                self._multiply(tile, [pixel], panels)

    def _panel(self, group: Index, index: Index, start: Pointer | None = None) -> _Panel:
        columns, number = self.stage.tile.columns, group * self.panels_per_group + index
        weights = (start or self.weights) + number * self.panel_elements
        return _Panel(
            weights,
            number,
            group * self.stage.group_channels,
            group * self.stage.columns + index * columns,
            columns,
        )

    def _run_windows(
        self,
        tile: Tile,
        sums: list[Var],
        windows: Sequence[Pointer],
        weights: Sequence[Pointer],
        upcoming: Upcoming | None,
    ) -> None:
        k, stage, source = self.k, self.stage, self.source
        y, x = stage.geometry.y, stage.geometry.x
        run_elements = ceil_div(stage.run_length, tile.depth) * tile.step_elements
        may_overread = source.is_scratch and tile.dot.sums.kind == "i"
        for tap_row in k.range(stage.tap_rows, carry=sums):
            for run in k.range(stage.runs_per_row, carry=sums):
                shift = tap_row * y.dilation * source.pitch + run * x.dilation * source.channels
                done = (tap_row * stage.runs_per_row + run) * run_elements
                rows, vectors = [window + shift for window in windows], [vector + done for vector in weights]
                ahead = upcoming and upcoming.after(
                    (tap_row * stage.runs_per_row + run) * (run_elements // tile.step_elements)
                )
                accumulate(k, tile, sums, rows, vectors, stage.run_length, may_overread=may_overread, upcoming=ahead)

    def _add_outliers(self, tile: Tile, sums: list[Var], windows: Sequence[Pointer], panels: Sequence[_Panel]) -> None:
        k, outliers, geometry = self.k, self.outliers, self.stage.geometry
        if outliers is None or not len(outliers.steps):
            return
        tap_rows, runs = np.divmod(outliers.runs, self.stage.runs_per_row)
        along = runs * geometry.x.dilation * geometry.channels + outliers.steps * tile.depth
        places = k.weights(np.stack([along, tap_rows * geometry.y.dilation], 1).astype(np.int32))
        single, count = replace(tile, dot=replace(tile.dot, span=min(tile.dot.span, 1))), len(sums) // len(panels)
        for at, panel in enumerate(panels):  # Several only where there is one row.
            own, bounds = sums[at * count : (at + 1) * count], self.table(outliers.starts) + panel.number
            for step in k.range(bounds.load(), (bounds + 1).load(), carry=own):
                shift = (places + step * 2).load().to(np.int64)
                if self.stage.tap_rows > 1:
                    shift += (places + step * 2 + 1).load().to(np.int64) * self.source.pitch
                start = self.table(outliers.weights) + step * tile.step_elements
                vectors = [start + offset * tile.depth for offset in range(0, panel.count, tile.lanes)]
                accumulate(k, single, own, [window + shift for window in windows], vectors, tile.depth)
            sums[at * count : (at + 1) * count] = own

    def _sum_rows(self) -> Pointer:
        """For each pixel, the weights' zero point times the sum of its window: a product with one column."""
        k, stage = self.k, self.stage
        dot = k.target.integer_dots[0]
        lanes = min(max(1 << (ceil_div(stage.run_length, dot.depth) - 1).bit_length(), 4), k.target.lanes(dot.sums))
        tile = Tile(dot, min(lanes, 8, stage.usual_pixels), 1, lanes, fold=lanes)
        zeros = np.full((1, stage.runs, stage.run_length), stage.arithmetic.weight_zero, dot.weights)
        weights = k.weights(pack_panels(tile, zeros))
        terms = k.scratch(dot.sums, stage.band_rows * stage.geometry.x.outputs)
        for _, pixels in self.walk.tiles(tile.rows)():
            sums = [k.full(0, dot.sums, lanes)] * tile.rows
            self._run_windows(tile, sums, [pixel.window for pixel in pixels], [weights], None)
            (total,) = unfold(k, tile, sums)
            if pixels[-1].further:
                (terms + pixels[0].number).store(-total, tile.rows)
                continue
            for lane, pixel in enumerate(pixels):
                (terms + pixel.number).store((-total).part(lane))
        return terms

    def _multiply(
        self, tile: Tile, pixels: Sequence[Pixel], panels: Sequence[_Panel], upcoming: Upcoming | None = None
    ) -> None:
        k, arithmetic, width = self.k, self.stage.arithmetic, tile.lanes // tile.fold
        vectors = [(panel, offset) for panel in panels for offset in range(0, panel.count, width)]

        fetches = [
            per_array(lambda values, at=panel.number * tile.columns + offset: (self.by_slot(values) + at).load(width))
            for panel, offset in vectors
        ]

        def starts() -> list[Var]:
            bias = [fetch(arithmetic.bias) for fetch in fetches]
            if self.row_terms is None:
                return bias * len(pixels)
            terms = [(self.row_terms + pixel.number + pixel.further).load() for pixel in pixels]
            return [vector + term for term in terms for vector in bias]

        sums = starts() if tile.fold == 1 else [k.full(0, tile.dot.sums, tile.lanes)] * (len(pixels) * len(vectors))
        windows = [pixel.window + panels[0].input_channel for pixel in pixels]
        self._run_windows(tile, sums, windows, [panel.weights + at * tile.depth for panel, at in vectors], upcoming)
        self._add_outliers(tile, sums, windows, panels)
        if tile.fold > 1 and self._is_one_run(pixels, len(vectors) * width):
            self._store_run(unfold(k, tile, sums), pixels)
            return
        if tile.fold > 1:
            totals = [rows.part(at, width) for rows in unfold(k, tile, sums) for at in range(0, tile.lanes, width)]
            sums = [total + start for total, start in zip(totals, starts(), strict=False)]
        results = [arithmetic.finish(total, fetches[at % len(vectors)]) for at, total in enumerate(sums)]
        places = [
            replace(
                self.sink.place(self.top, pixel.number, panel.channel, min(width, panel.count - at), pixel.further, at),
                address=pixel.target + panel.channel + at,
            )
            for pixel in pixels
            for panel, at in vectors
        ]
        self.sink.store(results, places, in_steps=arithmetic.multiplier is not None, bound=arithmetic.bound)

    def _is_one_run(self, pixels: Sequence[Pixel], columns: int) -> bool:
        """Whether a tile's results are neighbours in memory, from the first to the last."""
        is_all = columns == self.stage.columns == self.stage.geometry.output_channels
        is_whole = is_all and self.sink.is_flat and self.row_terms is None
        return is_whole and all(pixel.target == pixels[0].target + at * columns for at, pixel in enumerate(pixels))

    def _store_run(self, sums: Sequence[Var], pixels: Sequence[Pixel]) -> None:
        """Finish whole vectors, each of which may span several pixels."""
        arithmetic, lanes, columns = self.stage.arithmetic, sums[0].lanes, self.stage.columns
        repeated = per_array(lambda values: self.k.weights(np.resize(values, columns + lanes)))
        fetches = [per_array(lambda values, at=at: (repeated(values) + at).load(lanes)) for at in range(columns)]
        results, places = [], []
        for at, total in zip(range(0, len(pixels) * columns, lanes), sums, strict=True):
            fetch = fetches[at % columns]
            results.append(arithmetic.finish(total + fetch(arithmetic.bias), fetch))
            place = self.sink.place(self.top, pixels[0].number, 0, min(lanes, len(pixels) * columns - at), offset=at)
            places.append(replace(place, address=pixels[0].target + at))
        self.sink.store(results, places, in_steps=arithmetic.multiplier is not None, bound=arithmetic.bound)
