"""Walking a band's output pixels a register tile at a time, with as little address arithmetic as its shape allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Pointer
from strop.backends.cpu.kernels.bands.stage import Geometry, Plane
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tile import fits_lines
from strop.graph import Dim
from strop.graph.dims import ceil_div


@dataclass(frozen=True)
class Pixel:
    """Output number `number + further` of its band: where its window begins, and where its results go."""

    window: Pointer
    target: Pointer
    number: Index
    further: int = 0


@dataclass(frozen=True)
class _Side:
    """Pixel (row, column) of the band is at `start + row * pitch + column * step`."""

    start: Pointer
    pitch: Index
    step: Index
    is_even: bool
    """Whether the next row's first pixel is one more step on."""

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + row * self.pitch + column * self.step


class PixelWalk:
    """Where rows leave gaps, a tile may span them through a table of offsets that is filled once per band."""

    def __init__(
        self, k: Kernel, geometry: Geometry, planes: tuple[Plane, Plane], rows: tuple[Index, Index], most_rows: Dim
    ) -> None:
        y, x, (source, target), (top, bottom) = geometry.y, geometry.x, planes, rows
        self.k, self.height, self.width = k, bottom - top, k.size(x.outputs)
        self.pixels, self._most_pixels = self.height * self.width, most_rows * x.outputs
        is_column, pitch = x.outputs == 1, y.stride * source.pitch
        is_even = source.is_dense and y.stride == x.stride == x.taps == 1
        step = pitch if is_column else x.stride * source.channels
        self._sides = (
            _Side(source.at(top * y.stride), pitch, step, is_even or is_column),
            _Side(
                target.at(top),
                target.pitch,
                target.pitch if is_column else target.channels,
                target.is_dense or is_column,
            ),
        )

    def _offset_table(self, side: _Side) -> Pointer:
        k = self.k
        lanes = k.target.lanes(np.int32)
        table = k.scratch(np.int32, self._most_pixels + lanes)
        ramp = k.vector(range(lanes), np.int32) * k.index(side.step).to(np.int32)
        for row in k.range(self.height):
            for column in k.range(0, self.width, lanes):
                (table + row * self.width + column).store(
                    ramp + k.index(row * side.pitch + column * side.step).to(np.int32)
                )
        return table

    def tiles(self, count: int) -> Callable[[], Iterator[tuple[Index, list[Pixel]]]]:
        """Prepare a loop over `count` pixels at a time, each with a running number. The last set repeats some."""
        k, width, pixels, sides = self.k, self.width, self.pixels, self._sides

        def by_rows() -> Iterator[tuple[Index, list[Pixel]]]:
            assert isinstance(width, int)
            for row in k.range(self.height):
                for index in k.range(ceil_div(width, count)):
                    column = k.min(index * count, width - count) if width % count else index * count
                    window, target = (side.at(row, column) for side in sides)
                    first, steps = row * width + column, [side.step for side in sides]
                    tile = [Pixel(window + at * steps[0], target + at * steps[1], first, at) for at in range(count)]
                    yield row * ceil_div(width, count) + index, tile

        if isinstance(width, int) and fits_lines(count, width) and not all(side.is_even for side in sides):
            return by_rows
        tables = [None if side.is_even else self._offset_table(side) for side in sides]
        # Starting the last set early keeps all distances within a set constant.
        starts_early = any(isinstance(known, int) and known >= count for known in (width, pixels))

        def pixel(number: Index, further: int) -> Pixel:
            window, target = (
                side.start + number * side.step + further * side.step
                if table is None
                else side.start + (table + number + further).load()
                for side, table in zip(sides, tables, strict=True)
            )
            return Pixel(window, target, number, further)

        def across_rows() -> Iterator[tuple[Index, list[Pixel]]]:
            for index in k.range((pixels + count - 1) // count):
                if starts_early:
                    yield index, [pixel(k.min(index * count, pixels - count), at) for at in range(count)]
                else:
                    yield index, [pixel(k.min(index * count + at, pixels - 1), 0) for at in range(count)]

        return across_rows
