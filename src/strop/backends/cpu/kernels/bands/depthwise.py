"""Depthwise convolution. Integer taps are interleaved, so that one dot instruction takes several."""

import functools
from collections.abc import Sequence

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.bands.arithmetic import Products, choose_arithmetic, dots_for, per_array
from strop.backends.cpu.kernels.bands.stage import Geometry, Plane, Share, Sink
from strop.backends.cpu.kernels.bands.window import Block, Strip, WindowStage
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import SEGMENT_BYTES
from strop.graph import Array
from strop.graph.dims import ceil_div
from strop.plan.fusion import Group

Tap = tuple[int, int]
"""(across the strip, along it)"""

# Larger windows are loops, to bound the code's size.
_MOST_UNROLLED = 9


def _interleave(parts: Sequence[Var]) -> list[Var]:
    """Element `i` of every part side by side, within each segment, as the unpack instructions do it."""
    if len(parts) == 1:
        return list(parts)
    half, dtype = len(parts) // 2, parts[0].dtype
    mixed = []
    for a, b in zip(_interleave(parts[:half]), _interleave(parts[half:]), strict=True):
        a, b = (x.view(f"u{half * dtype.itemsize}") for x in (a, b))
        width = min(SEGMENT_BYTES // a.dtype.itemsize, a.lanes)
        for start in (0, width // 2):
            lanes = [at + start + lane for at in range(0, a.lanes, width) for lane in range(width // 2)]
            mixed.append(a.shuffle([pick for lane in lanes for pick in (lane, lane + a.lanes)], b).view(dtype))
    return mixed


def _interleaved_order(elements: int, depth: int, itemsize: int) -> Array:
    """The element that each lane of the `depth` vectors of sums ends up with."""
    width = min(SEGMENT_BYTES // itemsize, elements)
    return np.arange(elements).reshape(-1, depth, width // depth).transpose(1, 0, 2).ravel()


class Depthwise(WindowStage):
    name = "depthwise"

    def __init__(self, group: Group, geometry: Geometry, products: Products, target: Target) -> None:
        super().__init__(group, geometry)
        # Interleaving pads with zero weights, which would turn a neighbouring float infinity into NaN.
        dots = [dot for dot in dots_for(products, target) if products.is_integer or dot.depth == 1]
        self.arithmetic = choose_arithmetic(products, dots)
        self.weights, self.excess = self.arithmetic.weights.astype(self.arithmetic.dot.weights), None
        if products.is_integer and self.arithmetic.dot in dots[1:]:
            self._keep_bytes(products, dots[0], target)
        self.storage, self.fill, self.is_integer = self.arithmetic.storage, self.arithmetic.fill, products.is_integer
        dot = self.arithmetic.dot
        self.depth = dot.depth
        self.multiply_adds_per_pixel = products.weights.size
        self.settle(target)
        # Beside the sums live the weights of one line of taps, and the loads being interleaved.
        free = target.registers - (not dot.is_fused) - self.depth * (min(self.along.taps, 3) + 1)
        # Short strips share too few loads, so with few registers the weights are read at each use instead.
        self.holds_weights = free >= 3 * self.depth
        self.longest_strip = min((free if self.holds_weights else target.registers - self.depth) // self.depth, 8)

    def _keep_bytes(self, products: Products, dot: Dot, target: Target) -> None:
        """Use a byte instruction after all, if few blocks have weights that pass int8. Those take a second pass."""
        fitting = np.clip(products.weights, -128, 127)
        excess = products.weights - fitting
        blocks = np.unique(np.flatnonzero(excess.any((1, 2, 3))) // target.vector_bytes)
        is_rare = 2 * len(blocks) <= ceil_div(len(excess), target.vector_bytes) or target.multiplies_by_lane
        if products.data.dtype.itemsize == 1 and is_rare and np.abs(excess).max() <= 127:
            self.arithmetic = choose_arithmetic(products, [dot], excess="keep")
            self.weights, self.excess = fitting.astype(np.int8), excess.astype(np.int8)

    def sum_lanes(self) -> int:
        return self.target.lanes(self.arithmetic.dot.sums)

    def strip_cycles(self) -> float:
        return (self.geometry.taps + self.depth - 1) * 0.65 + self.depth * (1.5 if self.is_integer else 0.5)

    def _lines(self) -> list[list[list[Tap]]]:
        """The taps in sets of `depth`. The sets of one line slide along the strip, so they share their loads."""
        rows, columns, depth = self.across.taps, self.along.taps, self.depth
        lines = []
        for top in range(0, rows, depth):
            height = min(1 << (rows - top - 1).bit_length(), depth)
            lines.append([
                [(top + row, left + column) for column in range(depth // height) for row in range(height)]
                for left in range(0, columns, depth // height)
            ])  # fmt: skip
        return lines

    def _pack(self, k: Kernel, block: Block, values: Array) -> Pointer:
        """[channels, ...] as [blocks, ..., elements in the sums' order] for blocks of this kind."""
        channels = self.geometry.channels
        is_whole = block.count == self.full_width
        chosen = values[: channels - channels % block.width] if is_whole else values[channels - block.count :]
        chosen = np.pad(chosen, [(0, -len(chosen) % block.width)] + [(0, 0)] * (values.ndim - 1))
        order = _interleaved_order(block.elements, self.depth, self.storage.dtype.itemsize) % block.width
        blocks = chosen.reshape(-1, block.width, *values.shape[1:])[:, order]
        start = k.weights(np.moveaxis(blocks, 1, -2) if values.ndim > 1 else blocks)
        return start + block.channel * values[0].size if is_whole else start

    def _sums(self, k: Kernel, strip: Strip, pitch: Index) -> list[Var]:
        block = strip.block
        bias, lanes = self._pack(k, block, self.arithmetic.bias), block.elements // self.depth
        sums = [(bias + part * lanes).load(lanes) for part in range(self.depth)] * strip.length
        self._add_products(k, strip, pitch, self.weights, sums)
        if self.excess is not None:
            channels = self.excess.any((1, 2, 3))
            blocks = np.logical_or.reduceat(channels, range(0, len(channels), self.full_width))
            with k.when((k.weights(blocks) + block.channel // self.full_width).load(), sums):
                self._add_products(k, strip, pitch, self.excess, sums)
        return sums

    def _add_products(self, k: Kernel, strip: Strip, pitch: Index, values: Array, sums: list[Var]) -> None:
        arithmetic, block, depth, lines = self.arithmetic, strip.block, self.depth, self._lines()
        rows, columns = self.across.taps, self.along.taps
        table = np.pad(values.reshape(-1, rows, columns), [(0, 0), (0, depth), (0, depth)])
        taps = np.array([taps for line in lines for taps in line])
        weights = self._pack(k, block, table[:, taps[..., 0], taps[..., 1]])

        def add_line(line: Sequence[Sequence[Tap]], window: Pointer, line_weights: Pointer) -> None:
            uses: dict[tuple[Tap, ...], list[tuple[int, int]]] = {}
            for index in range(strip.length):
                for number, taps in enumerate(line):
                    # A tap outside the window has no weight, so any load that is already there will do.
                    seen = [(min(row, rows - 1), strip.position(index) + at * self.along.dilation) for row, at in taps]
                    uses.setdefault(tuple(seen), []).append((index, number))

            def load_weights(at: int) -> Var:
                return (line_weights + at * block.elements).load(block.elements)

            vector_at = functools.cache(load_weights) if self.holds_weights else load_weights
            for taken in sorted(uses):
                loads = [strip.load(k, window + row * self.across.dilation * pitch, at) for row, at in taken]
                for part, data in enumerate(_interleave(loads)):
                    for index, number in uses[taken]:
                        slot, vector = index * depth + part, vector_at(number * depth + part)
                        sums[slot] = k.target.instructions.dot(k, arithmetic.dot, sums[slot], data, vector)
                if depth > 2:
                    slots = [index * depth + part for index, _ in uses[taken] for part in range(depth)]
                    for slot, pinned in zip(
                        slots, k.target.instructions.pin(k, [sums[at] for at in slots]), strict=True
                    ):
                        sums[slot] = pinned

        def add_long_line(line: Sequence[Sequence[Tap]], window: Pointer, line_weights: Pointer) -> None:
            if len(line) <= _MOST_UNROLLED:
                add_line(line, window, line_weights)
                return
            step = (line[1][0][1] - line[0][0][1]) * self.along.dilation * strip.channels
            for first, count in k.tiles(len(line), 3, carry=sums):
                add_line(line[:count], window + first * step, line_weights + first * depth * block.elements)

        line_elements = len(lines[0]) * depth * block.elements
        looped = rows // depth if rows * columns > _MOST_UNROLLED else 0
        for line in k.range(*self._useful_lines(k, strip, looped), carry=sums):
            add_long_line(
                lines[0], strip.window + line * depth * self.across.dilation * pitch, weights + line * line_elements
            )
        for line in range(looped, len(lines)):
            add_long_line(lines[line], strip.window, weights + line * line_elements)

    def _useful_lines(self, k: Kernel, strip: Strip, lines: int) -> tuple[Index, Index]:
        """The range of lines of taps that see more than the zeros above and below the image."""
        y = self.geometry.y
        if self.fill or self.is_vertical or not y.is_padded or y.dilation > 1 or lines < 2:
            return 0, lines
        above = k.size(y.before) - strip.y * y.stride
        below = k.max(above + k.size(y.size) + self.depth - 1, 0)
        return k.max(above, 0) // self.depth, k.min(below // self.depth, lines)

    def finish(self, k: Kernel, strip: Strip, sums: list[Var]) -> list[Var]:
        lanes, table = sums[0].lanes, per_array(lambda values: self._pack(k, strip.block, values))
        fetches = [
            per_array(lambda values, at=at: (table(values) + at * lanes).load(lanes)) for at in range(self.depth)
        ]
        return [self.arithmetic.finish(total, fetches[at % self.depth]) for at, total in enumerate(sums)]

    def settle(self, target: Target) -> None:
        super().settle(target)
        self.overreads = self.overreads or self.depth > 1
        self.spare_pixels = (self.depth - 1) * self.along.dilation  # The last set of taps may not be full.

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        for strip in self.strips(k, source, sink, top, bottom, share):
            results = self.finish(k, strip, self._sums(k, strip, source.pitch))
            order = _interleaved_order(strip.block.elements, self.depth, self.storage.dtype.itemsize).tolist()
            strip.store(sink, results, order, in_steps=self.is_integer, bound=self.arithmetic.bound)
