"""Pooling: an average is a depthwise layer with weights of one, and a maximum works on the stored codes."""

from dataclasses import replace

import numpy as np

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.bands.arithmetic import Products
from strop.backends.cpu.kernels.bands.depthwise import Depthwise
from strop.backends.cpu.kernels.bands.stage import Axis, Geometry, Plane, Share, Sink
from strop.backends.cpu.kernels.bands.window import Strip, WindowStage
from strop.backends.cpu.kernels.codes import Storage, zero_point
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.targets import Target
from strop.ops.reduction import extreme
from strop.plan.fusion import Group


def _like(number: Index, other: Index) -> Index:
    """The number in the dtype of another, where both are run-time values."""
    return number.to(other.dtype) if isinstance(number, Var) and isinstance(other, Var) else number


def _counted_taps(k: Kernel, axis: Axis, output: Index) -> Index:
    """How many of an output's taps along an axis lie in the input or its counted padding."""
    counted = axis.counted
    if counted == (axis.before, axis.after):
        return axis.taps
    start = output * axis.stride - _like(k.size(axis.before - counted[0]), output)
    size = _like(k.size(axis.size + counted[0] + counted[1]), output)
    first = (k.max(-start, 0) + axis.dilation - 1) // axis.dilation
    stop = (k.max(size - start, 0) + axis.dilation - 1) // axis.dilation
    return k.max(k.min(stop, axis.taps) - first, 0)


class AveragePool(Depthwise):
    name = "average pool"

    def __init__(self, group: Group, geometry: Geometry, target: Target) -> None:
        assert group.head is not None
        source, result = group.head.inputs[0].encoding, group.head.output.encoding
        self.ratio = 1.0
        ones = np.ones((geometry.channels, geometry.y.taps, geometry.x.taps, 1), source.decoded)
        products = Products(source, ones, np.zeros(geometry.channels, ones.dtype))
        if source.quantization:
            self.ratio = source.quantization.scale / (result.quantization.scale if result.quantization else 1)
            multiplier = np.full(geometry.channels, self.ratio, np.float32)
            products = replace(
                products, weights=ones.astype(np.int16), bias=products.bias.astype(np.int64), multiplier=multiplier
            )
        super().__init__(group, geometry, products, target)
        self.multiply_adds_per_pixel = 0
        is_even = all(axis.counted == (axis.before, axis.after) for axis in (geometry.y, geometry.x))
        self.shares_vectors = is_even or self.depth == 1

    def finish(self, k: Kernel, strip: Strip, sums: list[Var]) -> list[Var]:
        results, block = [], strip.block
        for at, total in enumerate(sums):
            along = (strip.y if self.is_vertical else strip.x) + at // self.depth * block.pixels
            if block.pixels > 1 and self.depth == 1:
                along = k.index(along).to(np.int32) + k.vector(np.arange(total.lanes) // block.width, np.int32)
            counts = (
                _counted_taps(k, self.along, along),
                _counted_taps(k, self.across, 0 if self.is_vertical else strip.y),
            )
            count = k.max(counts[0] * _like(counts[1], counts[0]), 1)
            # One over a count rounds alike from either precision.
            exact = np.float32 if self.ratio == 1 and total.dtype != np.float64 else np.float64
            multiplier = self.ratio / (count.to(exact) if isinstance(count, Var) else count)
            real = total.to(np.float32) if self.is_integer else total
            results.append(real * (multiplier.to(real.dtype) if isinstance(multiplier, Var) else multiplier))
        return results


class MaxPool(WindowStage):
    name = "max pool"
    longest_strip = 4

    def __init__(self, group: Group, geometry: Geometry, target: Target) -> None:
        super().__init__(group, geometry)
        assert group.head is not None
        self.source = group.head.inputs[0].encoding
        self.keeps_codes = self.source == group.head.output.encoding and not group.tail
        if self.source.quantization and not self.keeps_codes:
            self.storage = Storage(np.dtype(np.float32), zero_point(self.source))
        else:
            self.storage = Storage(self.source.decoded if self.source.is_half else self.source.dtype)
        self.fill = extreme(self.storage.dtype, lowest=True)
        self.settle(target)

    def strip_cycles(self) -> float:
        return self.geometry.taps * (1 if self.storage.dtype.kind == "f" else 0.5) + 1

    def emit(self, k: Kernel, source: Plane, sink: Sink, top: Index, bottom: Index, share: Share) -> None:
        along, across = self.along, self.across
        for strip in self.strips(k, source, sink, top, bottom, share):
            best = [k.full(self.fill, self.storage.dtype, strip.block.elements)] * strip.length
            for row in k.range(across.taps, carry=best):
                for first, count in k.tiles(along.taps, min(along.taps, 4), carry=best):
                    line = strip.window + row * across.dilation * source.pitch + first * along.dilation * strip.channels
                    for index in range(strip.length):
                        for tap in range(count):
                            seen = strip.load(k, line, strip.position(index) + tap * along.dilation)
                            best[index] = k.math.maximum(best[index], seen)
            if self.source.quantization and not self.keeps_codes:
                best = [steps * self.source.quantization.scale for steps in best]
            strip.store(sink, best)
