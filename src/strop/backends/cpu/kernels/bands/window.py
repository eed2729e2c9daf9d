"""Layers that treat each channel alone. A vector runs over channels, or over pixels too where those are few."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.bands.stage import Plane, Share, Sink, Stage
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tile import CACHE_LINE
from strop.backends.cpu.targets import Target
from strop.graph.dims import ceil_div, typical


@dataclass(frozen=True)
class Block:
    """`count` channels from `channel` on. Each load holds `width` channels of each of `pixels` neighbouring outputs."""

    channel: Index
    count: int
    width: int
    pixels: int = 1

    @property
    def elements(self) -> int:
        return self.width * self.pixels


@dataclass(frozen=True)
class Strip:
    """`length` loads' worth of neighbouring outputs, from (y, x) on along a row, or down the only column."""

    block: Block
    y: Index
    x: Index
    length: int
    window: Pointer
    stride: int
    """In input pixels between neighbouring outputs."""
    channels: int

    def load(self, k: Kernel, row: Pointer, position: int) -> Var:
        """The block at an input pixel, and at the corresponding ones of the outputs that share its vector."""
        block, start = self.block, row + position * self.channels
        if block.width == self.stride * self.channels:
            return start.load(block.elements)
        return k.concat([(start + at * self.stride * self.channels).load(block.width) for at in range(block.pixels)])

    def position(self, index: int) -> int:
        """The input pixel at which the window of the strip's `index`-th load begins."""
        return index * self.block.pixels * self.stride

    def store(self, sink: Sink, results: Sequence[Var], order: Sequence[int] | None = None, **how: Any) -> None:
        """Lane `i` of each load's worth of results belongs at its element `order[i]`."""
        block, lanes = self.block, results[0].lanes
        places = []
        for element in range(0, self.length * block.elements, lanes):
            further, offset = divmod(element, block.width)
            count = lanes if lanes > block.width else max(min(lanes, block.count - offset), 0)
            # A vector wholly past the last channel stores nothing, but must not read side inputs there.
            places.append(
                sink.place(self.y, self.x, block.channel, count, further=further, offset=offset if count else 0)
            )
        sink.store(results, places, order=order if order and len(order) > lanes else None, **how)


class WindowStage(Stage):
    """Walks strips of outputs. `depth` vectors of sums take one load's worth of elements."""

    target: Target
    depth: int = 1
    longest_strip: int = 8
    shares_vectors: bool = True
    """Whether neighbouring outputs may lie in one load."""

    def settle(self, target: Target) -> None:
        self.target = target
        self.full_width = target.lanes(self.storage.dtype) if self.depth > 1 else self.sum_lanes()
        self.overreads = self.geometry.channels % self.full_width != 0
        # A sequence has one pixel per row, so its strips run down the rows.
        geometry = self.geometry
        self.is_vertical = geometry.x.is_single
        self.along, self.across = (geometry.y, geometry.x) if self.is_vertical else (geometry.x, geometry.y)

    def sum_lanes(self) -> int:
        return self.target.lanes(self.storage.dtype)

    def strip_cycles(self) -> float:
        """An estimate per vector of elements."""
        raise NotImplementedError

    def channel_unit(self, rows: int) -> int:
        return self.full_width

    def estimate(self, rows: int) -> float:
        vectors = ceil_div(2 * self.geometry.channels, self.full_width) / 2
        return rows * typical(self.geometry.x.outputs) * vectors * self.strip_cycles()

    def last_block(self, sink: Sink) -> Block | None:
        """The channels that do not fill a vector."""
        channels = self.geometry.channels
        if not (rest := channels % self.full_width):
            return None
        width = 1 << (rest - 1).bit_length()
        # One vector of results may span pixels only if they are neighbours in memory.
        spans = (
            width == channels and sink.is_flat and (self.along.stride == 1 or width * self.storage.dtype.itemsize >= 8)
        )
        width = width if spans else max(width, min(4 * self.depth, self.full_width))
        pixels = self.full_width // width if spans else min(self.full_width // width, self.depth)
        return Block(channels - rest, rest, width, pixels if self.shares_vectors else 1)

    def _pieces(self, k: Kernel, start: Index, stop: Index, kind: Block) -> Iterator[tuple[Index, int, int]]:
        """(first output, loads, pixels per load) for strips that cover a range."""
        extent, pixels = stop - start, kind.pixels
        if isinstance(extent, int):
            while pixels > extent:
                pixels = pixels // 2 if pixels // 2 * kind.width >= self.depth else 1
            strips = ceil_div(extent, self.longest_strip * pixels)
            length = min(ceil_div(extent, strips * pixels), extent // pixels)
            size = length * pixels
            if pixels > 1 and -extent % size > extent // 4:  # Then a shorter strip ends the row.
                for first in k.range(start, stop - extent % size, size):
                    yield first, length, pixels
                last = ceil_div(extent % size, pixels)
                yield stop - last * pixels, last, pixels
            elif -extent % size <= extent // 8 or pixels > 1:  # The last strip starts early, and repeats a few outputs.
                for first in k.range(start, stop, size):
                    yield k.min(first, stop - size) if extent % size else first, length, pixels
            else:
                for first, count in k.tiles(extent, size):
                    yield start + first, count, 1
            return
        size = self.longest_strip * pixels
        is_long = extent >= size
        for first in k.range(start, k.select(is_long, stop, start), size):
            yield k.min(first, stop - size), self.longest_strip, pixels
        for first in k.range(start, k.select(is_long, start, stop)):
            yield first, 1, 1

    def _strips_of(
        self, k: Kernel, kind: Block, start: Index, count: Index, source: Plane, top: Index, bottom: Index
    ) -> Iterator[Strip]:
        """Blocks like `kind`, for so many channels from `start` on."""
        y, x = self.geometry.y, self.geometry.x
        span = (top, bottom) if self.is_vertical else (0, k.size(x.outputs))
        for row in [top] if self.is_vertical else k.range(top, bottom):
            for first, length, pixels in self._pieces(k, *span, kind):
                at = (first, 0) if self.is_vertical else (row, first)
                window = source.at(at[0] * y.stride, at[1] * x.stride)
                for offset in k.range(0, count, kind.width):
                    channel = start + offset
                    block = Block(
                        channel, kind.count, kind.width if pixels > 1 else max(kind.width, self.depth), pixels
                    )
                    yield Strip(block, *at, length, window + channel, self.along.stride, source.channels)

    def strips(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> Iterator[Strip]:
        """The outer loop takes a cache line of channels, whose weights and rows then stay in the nearest cache."""
        width = self.full_width
        first, last = (index * width for index in share.of(k, self.geometry.channels // width, width))
        run = max(CACHE_LINE // self.storage.dtype.itemsize, width)
        for start in k.range(first, last, run):
            count = k.min(run, last - start) if run > width else width
            yield from self._strips_of(k, Block(0, width, width), start, count, source, top, bottom)
        if rest := self.last_block(sink):
            with k.when(share.is_last):
                yield from self._strips_of(k, rest, rest.channel, rest.count, source, top, bottom)
