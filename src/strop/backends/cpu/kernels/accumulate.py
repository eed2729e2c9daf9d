"""The inner loops of a register tile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import widen_half
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.tile import CACHE_LINE, Tile
from strop.graph.dims import ceil_div

# A row with no more multiply-adds than this is not a loop.
_MOST_UNROLLED = 110
# Where only a call tells how many passes share a panel's prefetching, it is paced for at least this many.
_FEWEST_PASSES = 4


@dataclass(frozen=True)
class Upcoming:
    """Weights to prefetch from `start` on, at `rate` bytes per step, which is no more than `most`."""

    start: Pointer
    rate: Index
    most: int

    @staticmethod
    def part(k: Kernel, panel: Pointer, tile: Tile, steps: int, index: Index, passes: Index) -> "Upcoming":
        """The part of the next panel that falls to pass `index` of `passes` over the current one."""
        size = tile.step_elements * panel.dtype.itemsize
        fewest = passes if isinstance(passes, int) else _FEWEST_PASSES
        passes = k.max(passes, fewest)
        rate = k.max(k.divmod(size + passes - 1, passes)[0], 4)
        start = panel.view(np.uint8) + k.min(index, passes - 1) * (rate * steps)
        return Upcoming(start, rate, max(ceil_div(size, fewest), 4))

    def after(self, steps: Index) -> "Upcoming":
        return replace(self, start=self.start + steps * self.rate)


def _load_all(k: Kernel, sources: Sequence[Pointer], length: int) -> list[Var]:
    """Neighbours that each fill half of a 16-byte register share one."""
    vectors: list[Var] = []
    while (at := len(vectors)) < len(sources):
        is_half = k.target.multiplies_by_lane and length * sources[at].dtype.itemsize == 8
        count = 2 if is_half and sources[at + 1 : at + 2] == [sources[at] + length] else 1
        loaded = sources[at].load(count * length)
        vectors += [loaded.part(part * length, length) for part in range(count)]
    return vectors


@dataclass(frozen=True)
class _Turn:
    """One turn of the loop: `count` elements of each row, and the weights that they meet."""

    k: Kernel
    tile: Tile
    rows: Sequence[Pointer]
    panels: Sequence[Pointer]
    count: int
    may_overread: bool

    @property
    def steps(self) -> int:
        return ceil_div(self.count, self.tile.depth)

    def data(self, row: int, first: int, steps: int) -> Var:
        """A row's elements for some steps, in a lane for each sum that they join. Zeros fill up the last step."""
        tile, unit = self.tile, _unit(self.tile)
        source, whole = self.rows[row] + first * tile.depth, steps * tile.depth
        count = min(self.count - first * tile.depth, whole)
        if count == whole or self.may_overread:
            return source.view(unit).load(whole // tile.dot.depth)
        zeros = self.k.full(0, tile.dot.data, whole)
        return source.load(whole, count).shuffle([*range(count), *range(whole + count, 2 * whole)], zeros).view(unit)

    def weights(self, step: int) -> list[Var]:
        k, tile, dot = self.k, self.tile, self.tile.dot
        stored = _load_all(k, [panel + step * tile.step_elements for panel in self.panels], tile.lanes * dot.depth)
        are_halves = dot.weights == np.float32 and stored[0].dtype.itemsize == 2
        return [widen_half(k, x) if are_halves else x.to(dot.weights) for x in stored]

    def spread(self, row: int, steps: range) -> list[Var]:
        """For each step, the row's elements in every lane."""
        tile, target = self.tile, self.k.target
        if tile.dot.span and target.multiplies_by_lane:
            some = self.data(row, steps[0], len(steps))
            return [some.shuffle([at] * target.lanes(some.dtype)).view(tile.dot.data) for at in range(len(steps))]
        return [self.data(row, step, 1).splat(tile.lanes).view(tile.dot.data) for step in steps]

    def add_by_lane(self, sums: list[Var]) -> None:
        """Each row's data stays in a register, and one vector of weights at a time meets a lane of each."""
        k, tile, instructions = self.k, self.tile, self.k.target.instructions
        held = [self.data(row, 0, self.steps).part(0, k.target.lanes(_unit(tile))) for row in range(len(self.rows))]
        for step in range(self.steps):
            for at, vector in enumerate(self.weights(step)):
                for data, slot in zip(held, range(at, len(sums), len(self.panels)), strict=True):
                    lane = data.shuffle([step] * tile.lanes).view(tile.dot.data)
                    sums[slot] = instructions.dot(k, tile.dot, sums[slot], lane, vector)
            if self.steps > 4:
                sums[:] = instructions.pin(k, sums)

    def add_by_row(self, sums: list[Var]) -> None:
        """A step's weights stay in registers, and one row at a time meets them all."""
        k, dot, width = self.k, self.tile.dot, len(self.panels)
        together = max(dot.span, 1)
        for first in range(0, self.steps, together):
            steps = range(first, min(first + together, self.steps))
            # Where loads ride on the multiplies, a span's weights are read again for each row instead of held.
            shared = list(map(self.weights, steps)) if together == 1 or k.target.multiplies_by_lane else None
            for row in range(len(self.rows)):
                own = slice(row * width, (row + 1) * width)
                operands = list(zip(self.spread(row, steps), shared or map(self.weights, steps), strict=True))
                sums[own] = k.target.instructions.dot_row(k, dot, sums[own], operands)


def _unit(tile: Tile) -> np.dtype[np.generic]:
    """A dtype for the elements that join one sum in one step."""
    dot = tile.dot
    return np.dtype(f"u{dot.data.itemsize * dot.depth}") if dot.depth > 1 else dot.data


def accumulate(
    k: Kernel,
    tile: Tile,
    sums: list[Var],
    rows: Sequence[Pointer],
    weights: Sequence[Pointer],
    length: Index,
    *,
    may_overread: bool = False,
    upcoming: Upcoming | None = None,
) -> None:
    """`sums[row * len(weights) + vector] += rows[row][:length] . that vector's weights`.

    Each of `weights` advances by `tile.step_elements` per step. A run-time `length` must be whole steps.
    With `may_overread`, a last partial step reads on, which is right only for integers.
    """
    dot = tile.dot
    if dot.row_pairs:
        assert isinstance(length, int)
        _accumulate_pairs(k, tile, sums, rows, weights, length)
        return
    by_lane = k.target.multiplies_by_lane and tile.fold == 1 and not dot.span
    is_small = len(sums) * (1 if dot.is_fused else 1.5) <= 12
    unroll = k.target.lanes(_unit(tile)) if by_lane else max(4 if is_small else 2, dot.span)

    def multiply(first: Index, count: int) -> None:
        panels = [panel + first * tile.step_elements for panel in weights]
        turn = _Turn(k, tile, [row + first * tile.depth for row in rows], panels, count, may_overread)
        if upcoming:
            for line in range(0, turn.steps * upcoming.most, CACHE_LINE):
                (upcoming.after(first).start + line).prefetch(2)
        (turn.add_by_lane if by_lane else turn.add_by_row)(sums)

    if isinstance(length, int) and ceil_div(length, tile.depth) * len(sums) <= _MOST_UNROLLED and not by_lane:
        multiply(0, length)
        return
    per_turn = unroll * tile.depth
    whole_steps = length // per_turn * unroll
    for first in k.range(0, whole_steps, unroll, carry=sums):
        multiply(first, per_turn)
    if isinstance(length, Var):
        for first in k.range(whole_steps, length // tile.depth, carry=sums):
            multiply(first, tile.depth)
    elif length % per_turn:
        multiply(whole_steps, length % per_turn)


def _accumulate_pairs(
    k: Kernel, tile: Tile, sums: list[Var], rows: Sequence[Pointer], weights: Sequence[Pointer], length: int
) -> None:
    """Registers hold two rows by two columns meanwhile. It reads up to a step past the end of each row."""
    width = len(weights)
    pairs = [(row * width + at, (row + 1) * width + at) for row in range(0, len(rows), 2) for at in range(width)]

    def zipped(a: Var, b: Var, half: int) -> Var:
        return a.view(np.uint64).shuffle([half, 2 + half], b.view(np.uint64)).view(a.dtype)

    def exchange_halves() -> None:
        for upper, lower in pairs:
            sums[upper], sums[lower] = (zipped(sums[upper], sums[lower], half) for half in range(2))

    exchange_halves()
    for first, steps in k.tiles(ceil_div(length, tile.depth), 2, carry=sums):
        held = [(row + first * tile.depth).load(2 * tile.depth, steps * tile.depth) for row in rows]
        both = [[zipped(a, b, step) for a, b in zip(held[::2], held[1::2], strict=True)] for step in range(steps)]
        for step in range(steps):
            for at, panel in enumerate(weights):
                for half in range(2):
                    columns = (panel + first * tile.step_elements + step * tile.step_elements + 16 * half).load(16)
                    for data, pair in zip(both[step], pairs[at::width], strict=True):
                        sums[pair[half]] = k.target.instructions.dot_pairs(k, sums[pair[half]], data, columns)
            sums[:] = k.target.instructions.pin(k, sums)
    exchange_halves()


def unfold(k: Kernel, tile: Tile, sums: Sequence[Var]) -> list[Var]:
    """Add up the lanes that share a column. Each vector of the result holds `fold` of the given ones."""
    merged = list(sums)
    for _ in range(tile.fold.bit_length() - 1):
        pairs = zip(merged[::2], [*merged[1::2], merged[-1]], strict=False)
        evens, odds = range(0, 2 * tile.lanes, 2), range(1, 2 * tile.lanes, 2)
        merged = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return merged
