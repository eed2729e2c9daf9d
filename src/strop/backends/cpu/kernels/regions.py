"""Pooling regions of interest. A cell combines the pixels that a run of taps along each axis names."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.gather import checked_index
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.sweep import row_kernel, spans
from strop.graph import Node
from strop.graph.dims import ceil_div
from strop.ops.sampling import MOST_SAMPLES_A_SIDE, RegionPool, RoiAlign, RoiPool
from strop.plan.fusion import Group

_USUAL_TAPS = 16


@dataclass(frozen=True)
class _Axis:
    """`taps` gives a cell's first tap and the one after its last. `tap` gives one's index, and its weight if any."""

    taps: Callable[[Index], tuple[Var, Var]]
    tap: Callable[[Index], tuple[Index, Var | None]]


def _whole_pixels(k: Kernel, cells: int, start: Var, end: Var, size: Index) -> _Axis:
    start, end = (k.math.trunc(side + k.math.copysign(0.5, side)) for side in (start, end))
    step = k.max(end - start + 1, 1) / cells

    def edge(cell: Index, rounded: Callable[[Var], Var]) -> Var:
        place = rounded(k.index(cell).to(np.float32) * step) + start
        return k.min(k.min(k.max(0, place), 2.0**31).to(np.int64), size)

    return _Axis(lambda cell: (edge(cell, k.math.floor), edge(cell + 1, k.math.ceil)), lambda at: (at, None))


def _bilinear(k: Kernel, op: RoiAlign, cells: int, start: Var, end: Var, size: Index) -> _Axis:
    length = (end - start if op.half_pixel else k.max(end - start, 1)) / cells
    samples = k.full(op.samples, np.float32) if op.samples > 0 else k.max(0, k.math.ceil(length))
    k.fail_if(samples * cells > MOST_SAMPLES_A_SIDE, f"a region needs more than {MOST_SAMPLES_A_SIDE:,} samples a side")
    count, indices, weights = samples.to(np.int64), *(k.scratch(kind, 2 * MOST_SAMPLES_A_SIDE) for kind in ("i8", "f4"))
    origin, last = (start - 0.5 * op.half_pixel).to(np.float64), k.index(size - 1)
    for cell in k.range(cells):
        for sample in map(k.index, k.range(count)):
            share = (sample.to(np.float64) + 0.5) / samples.to(np.float64)
            at = origin + length.to(np.float64) * (k.index(cell).to(np.float64) + share)
            inside = k.min(k.max(0, at), last.to(np.float64))
            below, is_near = inside.to(np.int64), (at >= -1) & (at <= (last + 1).to(np.float64))
            rest, first = inside - below.to(np.float64), (cell * count + sample) * 2
            for side, (index, weight) in enumerate(((below, 1 - rest), (k.min(below + 1, last), rest))):
                (indices + first + side).store(index)
                (weights + first + side).store(k.select(is_near, weight.to(np.float32), 0))
    return _Axis(
        lambda cell: (count * 2 * cell, count * 2 * (cell + 1)),
        lambda at: ((indices + at).load(), (weights + at).load()),
    )


class _Pooler:
    def __init__(self, node: Node, op: RegionPool, machine: Machine) -> None:
        self.op, (self.x, self.regions, self.batches), self.lanes = op, node.inputs, machine.target.lanes()
        self.is_mean = isinstance(op, RoiAlign) and op.mode == "avg"
        cycles = math.prod(op.size) * _USUAL_TAPS * (3 + ceil_div(self.x.shape[3], self.lanes))
        self.k, self.rows = row_kernel(machine, "pool regions", node.output.shape[0], cycles)
        self.epilogue = Epilogue.plain(self.k, node.output, 3)

    def generate(self) -> Kernel:
        k, op, (height, width, channels) = self.k, self.op, map(self.k.size, self.x.shape[1:])
        for region in self.rows:
            corners = load_real(k, k.input(self.regions) + region * 4, self.regions.encoding, 4)
            k.fail_if(~k.fold(k.math.abs(corners) < math.inf, Var.__and__), "a region's corners must be finite")
            batch = checked_index(k, k.input(self.batches) + region, self.x.shape[0])
            image, axes = k.input(self.x) + batch * height * width * channels, []
            for cells, first, size in zip(op.size, (1, 0), (height, width), strict=True):
                extent = cells, corners.part(first), corners.part(first + 2), size
                axes.append(_bilinear(k, op, *extent) if isinstance(op, RoiAlign) else _whole_pixels(k, *extent))
            for y in k.range(op.size[0]):
                for x in k.range(op.size[1]):
                    self._cell(image, axes, y, x, (region * op.size[0] + y) * op.size[1] + x)
        return k

    def _cell(self, image: Pointer, axes: list[_Axis], y: Index, x: Index, row: Index) -> None:
        k, lanes, (width, channels) = self.k, self.lanes, map(self.k.size, self.x.shape[2:])
        rows, columns = axes[0].taps(y), axes[1].taps(x)
        taps = k.max(rows[1] - rows[0], 0) * k.max(columns[1] - columns[0], 0)
        for at, vectors in spans(k, channels, lanes, 8):
            totals = [k.full(0 if self.is_mean else -math.inf, np.float32, lanes)] * len(vectors)
            for down, row_weight in map(axes[0].tap, k.range(*rows, carry=totals)):
                for across, column_weight in map(axes[1].tap, k.range(*columns, carry=totals)):
                    pixel = image + (down * width + across) * channels + at
                    for slot, (offset, count) in enumerate(vectors):
                        term = load_real(k, pixel + offset, self.x.encoding, lanes, count)
                        if row_weight is not None and column_weight is not None:
                            term *= row_weight * column_weight
                        totals[slot] = totals[slot] + term if self.is_mean else k.math.maximum(totals[slot], term)
            results = [total * (4 / taps.to(np.float32)) if self.is_mean else total for total in totals]
            places = [Place(row, at + offset, count) for offset, count in vectors]
            self.epilogue.store([k.select(taps > 0, result, 0) for result in results], places)


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    assert isinstance(node.op, RegionPool)
    return [_Pooler(node, node.op, machine).generate()]


FAMILY = Family((RoiAlign, RoiPool), _generate, declines_but_float32, takes_tail=False)
