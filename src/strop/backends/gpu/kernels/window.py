"""Depthwise convolution and pooling: each work-item slides one vector of channels along a few pixels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strop.backends.gpu.kernels.codes import centred, to_real
from strop.backends.gpu.kernels.epilogue import Epilogue
from strop.backends.gpu.kernels.kernel import Kernel, Machine
from strop.backends.gpu.kernels.sums import Sums
from strop.backends.gpu.language import FLOAT, INT, LONG, Var, offset_of
from strop.graph import Array, Node
from strop.graph.dims import static
from strop.ops.reduction import Pool, extreme
from strop.ops.window import Windowed
from strop.plan.fusion import Group

_MOST_PIXELS = 4
_LONGEST_UNROLLED = 5


@dataclass(frozen=True)
class Axis:
    """A window along one axis of `size` inputs and `outputs` outputs."""

    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def source(self, output: str, tap: str) -> str:
        return f"{offset_of([output, tap], [self.stride, self.dilation])} - {self.before}"

    def checks(self, source: str) -> list[str]:
        """The conditions under which a source lies in the input; none if it always does."""
        last = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        return [f"(uint)({source}) < {self.size}"] if self.before or last >= self.size else []


def axes_of(node: Node) -> tuple[Axis, Axis]:
    """Down and across. A 1-D layer has one row."""
    op = node.op
    assert isinstance(op, Windowed)
    window = op.window if isinstance(op, Pool) else node.inputs[1].shape[1:-1]
    sizes = map(static, (node.inputs[0].shape[1:-1], node.output.shape[1:-1], window))
    axes = map(Axis, *sizes, op.strides, op.dilations, static(before for before, _ in op.pads))
    down, across = [Axis(), *axes][-2:]
    return down, across


class _Slider:
    """The loops that both kinds of layer share. `tiles` sets the current tile's coordinates."""

    def __init__(self, k: Kernel, node: Node) -> None:
        self.k, self.x = k, node.inputs[0]
        self.down, self.across = axes_of(node)
        self.channels = int(self.x.shape[-1])
        self.lanes = k.width_for(self.channels)
        self.pixels = min(k.record.rows, _MOST_PIXELS, self.across.outputs)
        self.batch = self.y = self.first = self.channel = "0"

    def tiles(self) -> Iterator[None]:
        k, down, across = self.k, self.down, self.across
        counts = -(-across.outputs // self.pixels), -(-self.channels // self.lanes)
        extents = int(self.x.shape[0]), down.outputs, *counts
        for batch, y, tile, vector in k.items(extents, self.pixels * down.taps * across.taps):
            self.batch, self.y = batch, y
            self.first = k.vector_start(tile, self.pixels, across.outputs)
            self.channel = k.vector_start(vector, self.lanes, self.channels)
            yield

    def taps(self) -> Iterator[tuple[str, list[tuple[str, Var]]]]:
        """Each tap's number, and for each pixel a condition and the stored elements that it sees if that holds."""
        k, down, across = self.k, self.down, self.across
        for tap_y in k.loop(0, down.taps):
            y = k.index(down.source(self.y, tap_y))
            is_short = across.taps <= _LONGEST_UNROLLED
            for tap_x in map(str, range(across.taps)) if is_short else k.loop(0, across.taps):
                seen = []
                for pixel in range(self.pixels):
                    x = k.index(across.source(f"{self.first} + {pixel}", tap_x))
                    is_inside = k.index(" && ".join(down.checks(y) + across.checks(x)) or "1")
                    place = f"(({self.batch} * {down.size} + {y}) * {across.size} + {x}) * {self.channels}"
                    source = k.tensor(self.x) + f"{is_inside} ? {place} + {self.channel} : 0"
                    seen.append((is_inside, source.load(self.lanes)))
                yield f"{tap_y} * {across.taps} + {tap_x}", seen

    def place(self, pixel: str) -> str:
        """A pixel's place in its output image."""
        return self.k.index(f"{self.y} * {self.across.outputs} + {self.first} + {pixel}")

    def row(self, pixel: str) -> str:
        return self.k.index(f"{self.batch} * {self.down.outputs * self.across.outputs} + {self.place(pixel)}")


def depthwise(group: Group, machine: Machine) -> list[Kernel]:
    k, node = Kernel(machine), group.nodes[0]
    slider, sums, epilogue = _Slider(k, node), Sums(k, node), Epilogue(k, group)
    weights = k.constant(sums.fixed_weights().reshape(slider.channels, -1).T)
    for _ in slider.tiles():
        totals = [sums.initial(slider.channel, slider.lanes) for _ in range(slider.pixels)]
        for tap, seen in slider.taps():
            w = sums.weights(weights + f"({tap}) * {slider.channels} + {slider.channel}", slider.lanes)
            for total, (is_inside, stored) in zip(totals, seen, strict=True):
                sums.accumulate(total, k.select(is_inside, sums.data(stored), 0), w)
        for pixel, total in k.each(totals):
            sums.store(epilogue, total, slider.row(pixel), slider.channel)
    return [k]


def _divisors(op: Pool, down: Axis, across: Axis) -> Array:
    """How many elements each output's average counts."""
    counted = [(0, 0), *(op.counted or [(0, 0)] * len(op.pads))][-2:]
    counts = []
    for axis, (before, after) in zip((down, across), counted, strict=True):
        sources = np.add.outer(np.arange(axis.outputs) * axis.stride, np.arange(axis.taps) * axis.dilation)
        counts.append(
            ((sources >= axis.before - int(before)) & (sources < axis.before + axis.size + int(after))).sum(1)
        )
    return np.maximum(np.outer(counts[0], counts[1]), 1)


def _average_pool(k: Kernel, group: Group, op: Pool) -> None:
    node = group.nodes[0]
    slider, epilogue = _Slider(k, node), Epilogue(k, group)
    x, out, divisors = node.inputs[0].encoding, node.output.encoding, _divisors(op, slider.down, slider.across)
    is_exact = bool(x.quantization and out.quantization)
    if x.quantization and out.quantization:
        dtype = INT if int(divisors.max()) * 256**x.dtype.itemsize < 2**31 else LONG
        factors = k.constant(np.asarray(x.quantization.scale / out.quantization.scale / divisors, FLOAT))
    else:
        dtype, factors = x.decoded, k.constant(divisors.astype(x.decoded))
    for _ in slider.tiles():
        totals = [k.number(0, dtype, slider.lanes) for _ in range(slider.pixels)]
        for _, seen in slider.taps():
            for total, (is_inside, stored) in zip(totals, seen, strict=True):
                term = centred(stored, x).to(dtype) if is_exact else to_real(stored, x)
                total.assign(total + k.select(is_inside, term, 0))
        for pixel, total in k.each(totals):
            factor = (factors + slider.place(pixel)).load()
            if is_exact:
                epilogue.store_working(total.to(FLOAT) * factor, slider.row(pixel), slider.channel)
            else:
                epilogue.store_real(total / factor, slider.row(pixel), slider.channel)


def _max_pool(k: Kernel, group: Group) -> None:
    node = group.nodes[0]
    slider, epilogue, x = _Slider(k, node), Epilogue(k, group), node.inputs[0].encoding
    for _ in slider.tiles():
        best = [k.number(extreme(x.decoded, lowest=True), x.decoded, slider.lanes) for _ in range(slider.pixels)]
        for _, seen in slider.taps():
            for largest, (is_inside, stored) in zip(best, seen, strict=True):
                largest.assign(k.select(is_inside, k.math.maximum(largest, to_real(stored, x)), largest))
        for pixel, largest in k.each(best):
            epilogue.store_real(largest, slider.row(pixel), slider.channel)


def pool(group: Group, machine: Machine) -> list[Kernel]:
    k, op = Kernel(machine), group.nodes[0].op
    assert isinstance(op, Pool)
    if op.function == "max":
        _max_pool(k, group)
    else:
        _average_pool(k, group, op)
    return [k]
