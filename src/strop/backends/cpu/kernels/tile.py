"""The register tile of every matrix product: a few rows of data by a few vectors of weights."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import widen_half
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.targets import Dot, Target
from strop.graph import Array
from strop.graph.dims import ceil_div

CACHE_LINE = 64
# Each row needs a general register for its address.
_MOST_ROWS = 10
# Two multiply pipes of latency five need this many independent sums.
_SUMS_IN_FLIGHT = 10
# A row with no more multiply-adds than this is not a loop.
_MOST_UNROLLED = 110
# Where only a call tells how many passes share a panel's prefetching, it is paced for at least this many.
_FEWEST_PASSES = 4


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
    cycles = whole * (steps * tile.step_cycles(target) + finishing)
    if rows > tile.rows and steps * tile.step_elements * tile.dot.weights.itemsize > 0.75 * target.l2_bytes:
        cycles *= 1.12  # Each pass fetches the panel anew.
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


def block_steps(tile: Tile, steps: int, most: int) -> int:
    """The longest even part of `steps` that is no longer than `most`; all of them if such parts would be short."""
    return next((part for part in range(min(most, steps), most // 3, -1) if steps % part == 0), steps)


def pack_panels(tile: Tile, weights: Array) -> Array:
    """[..., columns, runs, length] as [..., panels, runs, steps, the tile's columns, depth], padded with zeros."""
    *outer, columns, runs, length = weights.shape
    panels, steps = ceil_div(columns, tile.columns), ceil_div(length, tile.depth)
    if (panels * tile.columns, steps * tile.depth) != (columns, length):
        spare = [(0, panels * tile.columns - columns), (0, 0), (0, steps * tile.depth - length)]
        weights = np.pad(weights, [(0, 0)] * len(outer) + spare)
    return np.moveaxis(weights.reshape(*outer, panels, tile.columns, runs, steps, tile.depth), -4, -2)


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
    instructions, dot, vector_length = k.target.instructions, tile.dot, tile.lanes * tile.dot.depth
    if dot.row_pairs:
        assert isinstance(length, int)
        _accumulate_pairs(k, tile, sums, rows, weights, length)
        return
    by_lane = k.target.multiplies_by_lane and tile.fold == 1 and not dot.span
    unit = np.dtype(f"u{dot.data.itemsize * dot.depth}") if dot.depth > 1 else dot.data
    unroll = k.target.lanes(unit) if by_lane else 4 if len(sums) * (1 if dot.is_fused else 1.5) <= 12 else 2
    together = max(dot.span, 1)
    unroll = max(unroll, together)

    def data(source: Pointer, steps: int, count: int) -> Var:
        """`count` elements, and zeros up to whole steps."""
        whole = steps * tile.depth
        if count == whole or may_overread:
            return source.view(unit).load(whole // dot.depth)
        zeros = k.full(0, dot.data, whole)
        return source.load(whole, count).shuffle([*range(count), *range(whole + count, 2 * whole)], zeros).view(unit)

    def multiply(first: Index, count: int) -> None:
        steps = ceil_div(count, tile.depth)
        panels = [panel + first * tile.step_elements for panel in weights]
        sources = [row + first * tile.depth for row in rows]
        held = [data(source, steps, count).part(0, unroll) for source in sources] if by_lane else []
        for line in range(0, steps * upcoming.most if upcoming else 0, CACHE_LINE):
            assert upcoming is not None
            (upcoming.after(first).start + line).prefetch(2)

        def vectors(step: int) -> list[Var]:
            stored = _load_all(k, [p + step * tile.step_elements for p in panels], vector_length)
            are_halves = dot.weights == np.float32 and stored[0].dtype.itemsize == 2
            return [widen_half(k, x) if are_halves else x.to(dot.weights) for x in stored]

        def spread(row: int, step: int) -> Var:
            if by_lane:
                return held[row].shuffle([step] * tile.lanes).view(dot.data)
            some = data(sources[row] + step * tile.depth, 1, min(count - step * tile.depth, tile.depth))
            return some.splat(tile.lanes).view(dot.data)

        for step in range(0, steps, together):
            if by_lane:
                for at, vector in enumerate(vectors(step)):
                    for row, slot in enumerate(range(at, len(sums), len(panels))):
                        sums[slot] = instructions.dot(k, dot, sums[slot], spread(row, step), vector)
                if steps > 4:
                    sums[:] = instructions.pin(k, sums)
                continue
            spanned = range(step, min(step + together, steps))
            # Where loads ride on the multiplies, a span's weights are read again for each row instead of held.
            shared = [vectors(at) for at in spanned] if together == 1 or k.target.multiplies_by_lane else None
            for row in range(len(rows)):
                own = slice(row * len(panels), (row + 1) * len(panels))
                if dot.span and k.target.multiplies_by_lane:
                    some = data(
                        sources[row] + step * tile.depth,
                        len(spanned),
                        min(count - step * tile.depth, len(spanned) * tile.depth),
                    )
                    spreads = [some.shuffle([at] * k.target.lanes(unit)).view(dot.data) for at in range(len(spanned))]
                else:
                    spreads = [spread(row, at) for at in spanned]
                operands = list(zip(spreads, shared or map(vectors, spanned), strict=True))
                sums[own] = instructions.dot_row(k, dot, sums[own], operands)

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
