"""Softmax and normalization: each line is shifted and scaled by numbers that are first computed from it."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var, VectorMath
from strop.backends.cpu.emit.transcendental import exp_of_negative
from strop.backends.cpu.kernels import map as map_kernels
from strop.backends.cpu.kernels.epilogue import Epilogue, Place, tail_cycles
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_but_float32
from strop.backends.cpu.kernels.lines import SHORT_LINE, Lines, LineSweep, OneLine, SeveralLines, split_axes
from strop.backends.cpu.kernels.sweep import copy_elements, row_kernel, spans
from strop.backends.cpu.kernels.tile import CACHE_LINE
from strop.graph import FLOAT32, Dim, Encoding, Node, Shape, TensorType, Value
from strop.graph.dims import ceil_div, product, typical
from strop.ops.elementwise import Pointwise
from strop.ops.reduction import Normalize, Softmax
from strop.plan.fusion import Group
from strop.plan.tails import columns_axis

_CACHED_ELEMENTS = 2048
"""Lines are taken this many elements at a time, which stay in the first-level cache from pass to pass."""
_WIDEST_POOLED_GROUP = 64
"""Groups of up to this many channels would waste lanes and cache lines, so their moments are taken by channel."""


def _scaled(x: Var, op: Softmax) -> Var:
    return x if op.beta == 1 else x * op.beta


def _moments(lines: Lines, op: Normalize) -> list[list[Var]]:
    """Each line's mean, and its mean square distance from that."""
    k = lines.k
    zero, share = k.full(0, np.float32), 1 / k.index(lines.length).to(np.float32)
    sums = lines.fold(lambda x, _: lines.real(x), operator.add, zero) if op.centre else None
    means = sums and [total * share for total in sums]

    def square(stored: Var, _: Index, *mean: Var) -> Var:
        centred = lines.real(stored) - mean[0] if mean else lines.real(stored)
        return centred * centred

    squares = lines.fold(square, operator.add, zero, *([means] if means else []))
    return [means or [zero.splat(total.lanes) for total in squares], [total * share for total in squares]]


def _factor(k: Kernel, op: Normalize, variance: Var) -> Var:
    return 1 / k.math.sqrt(variance + op.epsilon)


def _statistics(lines: Lines, op: Softmax | Normalize, powers: Pointer | None = None) -> list[list[Var]]:
    """Each line's shift and factor (for a logarithm, its second shift). A softmax leaves its terms in `powers`."""
    k = lines.k
    zero = k.full(0, np.float32)
    if isinstance(op, Normalize):
        means, variances = _moments(lines, op)
        return [means, [_factor(k, op, variance) for variance in variances]]

    def power(stored: Var, at: Index, top: Var) -> Var:
        term = exp_of_negative(k.math, _scaled(lines.real(stored), op) - top)
        if powers is not None:
            (powers + at).store(term)
        if isinstance(lines, SeveralLines):  # The next lines arrive while this pass computes.
            (lines.source + lines.count * lines.length + at).prefetch()
        return term

    tops = lines.fold(lambda x, _: _scaled(lines.real(x), op), k.max, k.full(-math.inf, np.float32))
    if not op.log:
        return [tops, [1 / total for total in lines.fold(power, operator.add, zero, tops)]]

    # The maximum's own term of 1 is left out of the sum, in which it would drown small ones.
    def is_top(stored: Var, top: Var) -> Var:
        return _scaled(lines.real(stored), op) - top == 0

    rests = lines.fold(lambda x, at, top: k.select(is_top(x, top), 0, power(x, at, top)), operator.add, zero, tops)
    ties = lines.fold(lambda x, _, top: is_top(x, top).to(np.float32), operator.add, zero, tops)
    return [tops, [k.math.log1p(rest + (count - 1)) for rest, count in zip(rests, ties, strict=True)]]


def _finished(m: VectorMath, op: Softmax | Normalize, x: Var, shift: Var, factor: Var) -> Var:
    if isinstance(op, Normalize):
        return (x - shift if op.centre else x) * factor
    return _scaled(x, op) - shift - factor if op.log else exp_of_negative(m, _scaled(x, op) - shift) * factor


@dataclass(frozen=True)
class _Finish(Pointwise):
    """The second half of `op`, from the input and its lines' statistics."""

    op: Softmax | Normalize

    def apply(self, m: Any, operands: Sequence[Any], inputs: Sequence[Encoding], output: Encoding) -> Any:
        x, shift, factor = operands
        result = _finished(m, self.op, x * inputs[0].quantization.scale if inputs[0].quantization else x, shift, factor)
        return result / output.quantization.scale if output.quantization else result


def _statistics_step(
    x: Value,
    op: Softmax | Normalize,
    axes: Sequence[int],
    compute: Callable[[Lines], list[list[Var]]],
    machine: Machine,
) -> tuple[Kernel, list[Value]]:
    """A step that stores two numbers for each line, and the tensors that take them."""
    kind = TensorType([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    statistics = [Value(kind), Value(kind)]
    sweep = LineSweep(machine, f"{op.name.lower()} statistics", x, axes, 0, 8 if isinstance(op, Softmax) else 3)
    for results, places in sweep.results(compute):
        for value, vectors in zip(statistics, results, strict=True):
            for vector, place in zip(vectors, places, strict=True):
                (sweep.k.output(value) + sweep.flat_index(place)).store(vector, place.count)
    return sweep.k, statistics


def _pool_channels(op: Normalize, moments: Sequence[Value], width: Dim, machine: Machine) -> tuple[Kernel, list[Value]]:
    """From each channel's moments, the statistics of each `width` neighbouring channels, repeated for each of them."""
    k, groups = row_kernel(machine, "normalize groups", moments[0].type.size // width, 4 * width + 30)
    statistics, count = [Value(value.type) for value in moments], k.size(width)
    for first in (group * count for group in groups):
        means = OneLine(k, FLOAT32, [(count, 1)], k.target.lanes(), k.input(moments[0]) + first, 1)
        variances = replace(means, source=k.input(moments[1]) + first)
        (mean,), (between,) = _moments(means, op)
        (within,) = variances.fold(lambda x, _: x, operator.add, k.full(0, np.float32))
        factor = _factor(k, op, between + within / k.index(count).to(np.float32))
        for value, number in zip(statistics, (mean, factor), strict=True):
            copy_elements(k, number, k.output(value) + first, count)
    return k, statistics


def _in_steps(group: Group, op: Softmax | Normalize, axes: Sequence[int], machine: Machine) -> list[Kernel]:
    """For lines that are scattered or very short: all statistics, and then a pointwise chain."""
    assert group.head is not None
    (x,) = group.head.inputs
    (*outer, (width, stride)), first = split_axes(x, axes)[1], _first_trailing_axis(x.shape, axes)
    if isinstance(op, Normalize) and outer and stride == 1 and typical(width) <= _WIDEST_POOLED_GROUP:
        spatial = [axis for axis in axes if axis < first]
        by_channel, moments = _statistics_step(x, op, spatial, lambda lines: _moments(lines, op), machine)
        last, statistics = _pool_channels(op, moments, width, machine)
        steps = [by_channel, last]
    else:
        last, statistics = _statistics_step(x, op, axes, lambda lines: _statistics(lines, op), machine)
        steps = [last]
    finish = Node(_Finish(op), [x, *statistics], group.head.outputs)
    return [*steps, *map_kernels.FAMILY.generate(Group(None, [finish, *group.tail]), machine)]


def _first_trailing_axis(shape: Shape, axes: Sequence[int]) -> int:
    """The axis from which on all are folded, or have one element."""
    return max((axis + 1 for axis, size in enumerate(shape) if axis not in axes and size != 1), default=0)


def _line_by_line(group: Group, op: Softmax | Normalize, axis: int, machine: Machine) -> Kernel:
    """For lines that are the axes from `axis` on: each is finished while it is still in the cache."""
    assert group.head is not None
    (x,) = group.head.inputs
    length, lanes, is_softmax = product(x.shape[axis:]), machine.target.lanes(), isinstance(op, Softmax)
    cycles = length * ((10 if is_softmax else 4) + tail_cycles(group)) // lanes + 30
    rows, pitch = product(x.shape[:axis]), ceil_div(length, lanes) * lanes
    together = max(min(_CACHED_ELEMENTS // max(typical(length), 1), lanes, typical(rows)), 1)
    k, blocks = row_kernel(machine, op.name.lower(), ceil_div(rows, together), cycles * together)
    powers = k.scratch(np.float32, together * pitch + lanes) if isinstance(op, Softmax) and not op.log else None
    epilogue = Epilogue(k, group, axis)
    unroll = 4 if group.output.quantization else 2
    for top in (block * together for block in blocks):
        source, count = k.input(x) + top * k.size(length), k.min(k.size(rows) - top, together)
        axes = [(k.size(length), 1)]
        lines = SeveralLines(k, x.encoding, axes, lanes, source, count, k.size(pitch), 2 if is_softmax else 4)
        statistics = [lines.spilled(vector) for (vector,) in _statistics(lines, op, powers)]
        for row in k.range(count):
            line = lines.line(row)
            shift, factor = ((numbers + row).load().splat(lanes) for numbers in statistics)
            for at, vectors in spans(k, k.size(length), lanes, unroll):
                for offset in range(0, 0 if is_softmax else len(vectors) * lanes, CACHE_LINE // x.dtype.itemsize):
                    (line.source + together * k.size(length) + at + offset).prefetch()
                results = [
                    _finished(k.math, op, line.real((line.source + at + offset).load(lanes, size)), shift, factor)
                    if powers is None
                    else (powers + row * k.size(pitch) + at + offset).load(lanes) * factor
                    for offset, size in vectors
                ]
                epilogue.store(results, [Place(top + row, at + offset, size) for offset, size in vectors])
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    assert group.head is not None
    op, shape = group.head.op, group.output.shape
    assert isinstance(op, Softmax | Normalize)
    axes = (op.axis,) if isinstance(op, Softmax) else op.axes
    first = _first_trailing_axis(shape, axes)
    length = product(shape[first:])
    are_rows = all(axis >= first or shape[axis] == 1 for axis in axes) and first >= columns_axis(group)
    are_short = isinstance(length, int) and length <= SHORT_LINE and product(shape[:first]) != 1
    if are_rows and not are_short:
        return [_line_by_line(group, op, first, machine)]
    return _in_steps(group, op, axes, machine)


FAMILY = Family((Softmax, Normalize), _generate, declines_but_float32)
