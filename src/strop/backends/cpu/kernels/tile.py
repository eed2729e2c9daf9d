"""The register tile of every matrix product: a few rows of data by a few vectors of weights."""

import functools
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.targets import Dot, Target
from strop.graph import Array
from strop.graph.dims import ceil_div

CACHE_LINE = 64
# Each row needs a general register for its address.
_MOST_ROWS = 10
# Two multiply pipes of latency five need this many independent sums.
_SUMS_IN_FLIGHT = 10
# Bytes per cycle from the second-level cache.
_SECOND_LEVEL_RATE = 32


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` sums of `lanes` lanes stay in registers.

    With fewer columns than lanes, each column takes `fold` neighbouring lanes, which share its products.
    """

    dot: Dot
    rows: int
    vectors: int
    lanes: int
    fold: int = 1

    @property
    def depth(self) -> int:
        """The elements of a row that one step consumes."""
        return self.dot.depth * self.fold

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes // self.fold

    @property
    def step_elements(self) -> int:
        """The weights that one step consumes."""
        return self.vectors * self.lanes * self.dot.depth

    def step_cycles(self, target: Target) -> float:
        sums = self.rows * self.vectors
        loads = self.vectors + self.rows / (4 if target.multiplies_by_lane else 1)
        if self.dot.span > 1 and not target.multiplies_by_lane:
            loads += sums - self.vectors
        stalled = _SUMS_IN_FLIGHT if self.dot.is_fused else 0
        if self.dot.span and target.multiplies_by_lane:  # Each row's data must be broadcast.
            return (sums + self.rows) * self.dot.cycles * 0.8 + self.vectors / 8
        # Arm's narrower cores, which multiply by lane, lose more to each load.
        delay = loads / 3 if target.multiplies_by_lane else (self.rows + self.vectors) / 20
        return max(max(sums, stalled) * self.dot.cycles, loads / 2) + delay

    def fits(self, target: Target) -> bool:
        sums = self.rows * self.vectors
        if self.dot.row_pairs:
            return self.rows % 2 == 0 and sums + self.rows + 2 <= target.registers
        if target.multiplies_by_lane and not self.dot.span:  # A vector of each row stays live, and a pair of weights.
            return sums + self.rows + 2 <= target.registers
        if self.dot.span and target.multiplies_by_lane:  # A span's weights stay live, two to a register.
            return sums + self.vectors + ceil_div(self.vectors, 2) * self.dot.span + 3 <= target.registers
        if self.dot.span > 1:  # Weights are read from memory; beside the partial sums live data, a product and ones.
            return sums + self.vectors + 4 <= target.registers
        products = 0 if self.dot.is_fused else self.vectors - 1 + self.dot.span
        return sums + products + (self.vectors if self.rows > 1 else 1) + 1 <= target.registers


def tile_cycles(tile: Tile, target: Target, rows: int, columns: int, steps: float) -> float:
    """An estimate for a whole product, counting the waste at its edges."""
    # Integer sums are scaled and narrowed, in pairs and fours where rows hold such counts.
    per_vector = 0.75 if tile.dot.sums.kind == "f" else 2.5 if tile.vectors in (3, 5, 6, 7) else 1.75
    finishing = (per_vector + tile.dot.row_pairs) * tile.vectors * tile.rows + 6
    whole, rest = divmod(ceil_div(columns * tile.fold, tile.lanes), tile.vectors)
    step_cycles, step_bytes = tile.step_cycles(target), tile.step_elements * tile.dot.weights.itemsize
    if rows > tile.rows and steps * step_bytes > 0.75 * target.l1_bytes:  # Each pass fetches the panel anew.
        step_cycles = max(step_cycles, step_bytes / _SECOND_LEVEL_RATE)
        step_cycles *= 1.12 if steps * step_bytes > 0.75 * target.l2_bytes else 1
    cycles = whole * (steps * step_cycles + finishing)
    if rest:
        # A narrower last panel is a second copy of the code, worth avoiding where it gains little.
        last = tile_cycles(
            Tile(tile.dot, tile.rows, rest, tile.lanes), target, tile.rows, 1 + (rest - 1) * tile.lanes, steps
        )
        cycles = 1.02 * (cycles + last)
    return cycles * ceil_div(rows, tile.rows)


def choose_fold(target: Target, dot: Dot, columns: int, length: int, runs: int) -> int:
    """Over how many lanes to spread each column, so that few lanes are idle. It changes a float sum's last bits."""
    lanes = target.lanes(dot.sums)
    # Results then come in narrow vectors, which is too dear for many integer columns, or for multiplying by lane.
    most = lanes // (1 << (columns - 1).bit_length()) or 1 + (dot.sums.kind == "f" and not target.multiplies_by_lane)

    def steps(fold: int) -> int:
        """Adding up folded lanes costs about two."""
        return ceil_div(columns * fold, lanes) * (runs * ceil_div(length, dot.depth * fold) + 2 * fold.bit_length())

    return min((1 << shift for shift in range(most.bit_length())), key=lambda fold: steps(fold) * (1 + (fold > 1) / 16))


@functools.lru_cache(maxsize=4096)
def choose_tile(
    target: Target, dot: Dot, rows: int, columns: int, length: int, runs: int = 1, fold: int = 1, line: int = 0
) -> Tile:
    """The fastest tile for `rows` by `columns` sums over `runs` runs of `length` elements each.

    The rows may lie in separate lines of `line` each. A tile that spans lines looks up each row's address.
    """
    lanes = min(target.lanes(dot.sums), max(fold << (columns - 1).bit_length(), 16 // dot.sums.itemsize))
    steps = runs * ceil_div(length, dot.depth * fold)
    candidates = [
        Tile(dot, height, width, lanes, fold)
        for height in range(1, min(rows + dot.row_pairs, _MOST_ROWS) + 1)
        for width in range(1, min(ceil_div(columns * fold, lanes), 8) + 1)
    ]
    fitting = (tile for tile in candidates if tile.fits(target))

    def cycles(tile: Tile) -> float:
        if line and fits_lines(tile.rows, line):
            return tile_cycles(tile, target, line, columns, steps) * rows / line
        lookups = bool(line) * rows * ceil_div(columns, tile.columns)
        return tile_cycles(tile, target, rows, columns, steps) + lookups

    return min(fitting, key=cycles)


def fits_lines(rows: int, line: int) -> bool:
    """Whether tiles of so many rows cover a line with next to no waste."""
    return -line % rows <= line // 50


def pack_panels(tile: Tile, weights: Array) -> Array:
    """[..., columns, runs, length] as [..., panels, runs, steps, the tile's columns, depth], padded with zeros."""
    *outer, columns, runs, length = weights.shape
    panels, steps = ceil_div(columns, tile.columns), ceil_div(length, tile.depth)
    if (panels * tile.columns, steps * tile.depth) != (columns, length):
        spare = [(0, panels * tile.columns - columns), (0, 0), (0, steps * tile.depth - length)]
        weights = np.pad(weights, [(0, 0)] * len(outer) + spare)
    return np.moveaxis(weights.reshape(*outer, panels, tile.columns, runs, steps, tile.depth), -4, -2)
