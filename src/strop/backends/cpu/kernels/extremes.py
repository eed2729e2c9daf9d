"""Both ends of the range that dynamic quantization covers, found in one pass."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine
from strop.backends.cpu.kernels.sweep import row_kernel, spans
from strop.graph import FLOAT32, Dim, TensorType, Value
from strop.graph.dims import ceil_div, product, typical
from strop.ops.builder import Builder
from strop.ops.composite import Composite
from strop.ops.reduction import Reduce
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, rule
from strop.plan.fusion import Group

_ENDS = (("min", (-np.inf, 0)), ("max", (0, np.inf)))
_PIECE = 16 << 10
"""Longer lines are cut into pieces of this length, which threads share."""
_SIGN = 1 << 31


@dataclass(frozen=True)
class Extremes(Composite):
    """The least and the greatest of zero and the elements along the axes from `axis` on."""

    axis: int

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return (Reduce("min", tuple(range(self.axis, x.rank))).infer(x),) * 2

    def expand(self, g: Builder, x: Value) -> tuple[Value, ...]:
        axes = range(self.axis, x.rank)
        return tuple(g.clip(g.reduce(function, x, axes, keepdims=True), *limits) for function, limits in _ENDS)


@rule(Match("clip", Match(Reduce, "x", name="fold")))
def _find_both_ends(g: Rewriter, node: Any, fold: Any, x: Value) -> Value | None:
    """The two ends become the same node, of which the driver keeps one."""
    end, axis = (fold.op.function, node.op.parameters), min(fold.op.axes, default=x.rank)
    if end not in _ENDS or any(value.encoding != FLOAT32 for value in (x, fold.output, node.output)):
        return None
    if x.type.size == 0 or any(x.shape[at] != 1 and at not in fold.op.axes for at in range(axis, x.rank)):
        return None
    return g.apply_all(Extremes(axis), [x])[_ENDS.index(end)]


def _fold(k: Kernel, lines: list[Pointer], length: Index) -> list[Var]:
    """The two ends of some lines together.

    As unsigned integers, negative floats are the largest and grow with their size; as signed ones, positive floats
    do. A NaN passes infinity in one of the two.
    """
    lanes, unroll = k.target.lanes(), 1 if isinstance(length, int) and length < 256 else 4
    ends = [k.full(_SIGN, np.uint32, lanes), k.full(0, np.int32, lanes)] * unroll
    for start, vectors in spans(k, length, lanes, 4, ends):
        for line in lines:
            for slot, (at, count) in enumerate(vectors):
                bits = (line + start + at).load(lanes, count)
                if isinstance(count, Var) or count < lanes:
                    bits = k.select(k.first_lanes(k.index(count), lanes), bits, 0)
                for end in (slot % unroll * 2, slot % unroll * 2 + 1):
                    ends[end] = k.max(ends[end], bits.view(ends[end].dtype))
    return [k.fold(functools.reduce(k.max, ends[at::2]), k.max).view(np.float32) for at in range(2)]


def _step(sources: list[Value], rows: Dim, length: Dim, pieces: Dim, results: list[Value], machine: Machine) -> Kernel:
    longest = length if pieces == 1 else _PIECE
    k, lines = row_kernel(machine, "extremes", rows * pieces, longest // machine.target.lanes() + 8)
    for line in lines:
        row, piece = k.divmod(line, k.size(pieces)) if pieces != 1 else (line, 0)
        start, count = row * k.size(length) + piece * _PIECE, k.size(length)
        count = count if pieces == 1 else k.min(count - piece * _PIECE, _PIECE)
        least, greatest = _fold(k, [k.input(source) + start for source in sources], count)
        is_nan = (least != least) | (greatest != greatest)
        for result, end in zip(results, (least, greatest), strict=True):
            (k.output(result) + line).store(k.select(is_nan, np.nan, end))
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    assert isinstance(node.op, Extremes)
    shape = node.inputs[0].shape
    rows, length = product(shape[: node.op.axis]), product(shape[node.op.axis :])
    if typical(length) <= 2 * _PIECE:
        return [_step(node.inputs, rows, length, 1, node.outputs, machine)]
    pieces = ceil_div(length, _PIECE)
    parts = [Value(TensorType((rows, pieces))) for _ in node.outputs]
    first = _step(node.inputs, rows, length, pieces, parts, machine)
    return [first, _step(parts, rows, pieces, 1, node.outputs, machine)]


FAMILY = Family((Extremes,), _generate, takes_tail=False, rules=(_find_both_ends,))
