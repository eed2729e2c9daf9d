"""Kernels that combine the elements of a line: reductions, softmax, normalization and arg-max."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from strop.backends.gpu.kernels.codes import centred, to_real
from strop.backends.gpu.kernels.epilogue import Epilogue
from strop.backends.gpu.kernels.kernel import Kernel, Machine
from strop.backends.gpu.language import BOOL, FLOAT, INT, LONG, Var, c_type, offset_of
from strop.graph import Op, Value
from strop.graph.dims import static
from strop.ops.indexing import Cumulative
from strop.ops.reduction import ArgReduce, Normalize, Reduce, Softmax, extreme
from strop.plan.fusion import Group

# Long sums are added in pieces of this many terms, which keeps their rounding error small.
_PIECE = 512
# Each member of a work-group that shares a line should have at least this many vectors to itself.
_LEAST_SHARE = 4
_LARGEST_TEAM = 64  # A device may not fit a larger work-group of a kernel with many registers.


class Lines:
    """A tensor as lines along some axes, with one work-item or one whole work-group for each.

    Vectors lie along the last axis: they hold neighbouring lines if it is kept, and a piece of one line if not.
    """

    def __init__(self, k: Kernel, x: Value, axes: Sequence[int], *, in_order: bool = False) -> None:
        self.k, self.x, self.axes = k, x, tuple(axes)
        self.shape = static(x.shape) or (1,)
        self.columns, self.is_along = self.shape[-1], len(self.shape) - 1 in axes
        self.length = prod(self.shape[axis] for axis in axes)
        self.lanes = 1 if in_order and self.is_along else k.width_for(self.columns)
        # A piece of a line must not overlap the one before it, so what vectors leave over goes one by one.
        self.steps = self.length
        if self.is_along and self.length:
            self.steps = self.length // self.columns * (self.columns // self.lanes)
        team = min(k.group, _LARGEST_TEAM)
        self.team = team if not in_order and self.steps >= _LEAST_SHARE * team else 1
        self.member: str | int = 0
        self.place = "0", "0"
        """The current line's row and column in a tensor whose reduced axes have size 1."""
        self._start: list[str] = []

    def each(self) -> Iterator[None]:
        """Make each line the current one."""
        k, lanes = self.k, 1 if self.is_along else self.lanes
        kept = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        extents = prod(kept[:-1]), -(-kept[-1] // lanes)
        if self.team > 1:
            k.work_items, k.group, self.member = prod(extents) * self.team, self.team, k.index("get_local_id(0)")
        lines = [k.unravel(k.index("get_group_id(0)"), extents)] if self.team > 1 else k.items(extents, self.steps)
        for row, vector in lines:
            self.place = row, k.vector_start(vector, lanes, kept[-1])
            self._start = [*k.unravel(row, kept[:-1]), self.place[1]]
            yield

    def element(self, position: str, lanes: int, first: int = 0, count: int | None = None) -> tuple[Var, str, str]:
        """Stored elements with their row and column. Along the last axis, `count` vectors start at column `first`."""
        extents = [self.shape[axis] for axis in self.axes]
        if self.is_along:
            extents[-1] = self.columns // lanes if count is None else count
        at = list(self._start)
        for axis, place in zip(self.axes, self.k.unravel(position, extents), strict=True):
            at[axis] = place
        column = self.k.index(f"{first} + {at[-1]} * {lanes}") if self.is_along else at[-1]
        row = self.k.index(offset_of(at[:-1], [prod(self.shape[after:-1]) for after in range(1, len(at))]))
        return (self.k.tensor(self.x) + f"{row} * {self.columns} + {column}").load(lanes), row, column

    def _leftovers(self) -> Iterator[tuple[Var, str, str]]:
        if self.is_along and (count := self.columns % self.lanes):
            for position in self.k.loop(self.member, self.length // self.columns * count, self.team):
                yield self.element(position, 1, self.columns - count, count)

    def elements(self) -> Iterator[tuple[Var, str, str]]:
        """This work-item's share of the line."""
        for position in self.k.loop(self.member, self.steps, self.team):
            yield self.element(position, self.lanes)
        yield from self._leftovers()

    def fold(self, term: Callable[[Var], Var], combine: Callable[[Var, Var], Var], neutral: Any, dtype: Any) -> Var:
        """`term` of each stored element, combined over the whole line."""
        k, span = self.k, _PIECE * self.team
        total = k.number(neutral, dtype, self.lanes)
        for start in k.loop(0, self.steps, span):
            piece = k.number(neutral, dtype, self.lanes)
            for position in k.loop(f"{start} + {self.member}", f"min({start} + {span}, {self.steps})", self.team):
                piece.assign(combine(piece, term(self.element(position, self.lanes)[0])))
            total.assign(combine(total, piece))
        if self.is_along:
            total = reduce(combine, map(total.lane, range(self.lanes)))
        for stored, _, _ in self._leftovers():
            total.assign(combine(total, term(stored)))
        return self._shared(total, combine) if self.team > 1 else total

    def _shared(self, own: Var, combine: Callable[[Var, Var], Var]) -> Var:
        """Every member of the work-group gets the same combination of all their parts."""
        k, parts = self.k, self.k.fresh("parts")
        k.declarations.append(f"  local {c_type(own.dtype, own.lanes)} {parts}[{self.team}];")
        k.line(f"{parts}[{self.member}] = {own};")
        k.line("barrier(CLK_LOCAL_MEM_FENCE);")
        total = own.like(f"{parts}[0]")
        for member in k.loop(1, self.team):
            total.assign(combine(total, own.like(f"{parts}[{member}]")))
        return total

    def real(self, stored: Var) -> Var:
        return to_real(stored, self.x.encoding)

    def sum(self, term: Callable[[Var], Var]) -> Var:
        """The sum of a function of the real elements."""
        return self.fold(lambda stored: term(self.real(stored)), operator.add, 0, self.x.encoding.decoded)


def _reduce(lines: Lines, op: Reduce, epilogue: Epilogue) -> None:
    k, x, out = lines.k, lines.x.encoding, epilogue.head.encoding
    count, store = lines.length if op.function == "mean" else 1, epilogue.store_real
    if op.function in ("max", "min"):
        combine = k.math.maximum if op.function == "max" else k.math.minimum
        result = lines.fold(lines.real, combine, extreme(x.decoded, lowest=op.function == "max"), x.decoded)
    elif op.function == "prod":
        result = lines.fold(lines.real, operator.mul, 1, x.decoded)
    elif x.quantization and out.quantization:
        total = lines.fold(lambda stored: centred(stored, x).to(LONG), operator.add, 0, LONG)
        multiplier = x.quantization.scale / out.quantization.scale / max(count, 1)
        result, store = total.to(FLOAT) * multiplier, epilogue.store_working
    elif x.is_real:
        result = lines.sum(lambda real: real) / count
    else:
        wide = np.dtype(f"{x.dtype.kind}8")
        total = lines.fold(lambda stored: stored.to(wide), operator.add, 0, wide)
        result = k.math.divide(total, k.number(count, wide)).to(x.dtype)
    with k.block(f"if ({lines.member} == 0)"):
        store(result, *lines.place)


def _softmax(lines: Lines, op: Softmax, epilogue: Epilogue) -> None:
    m = lines.k.math
    largest = lines.fold(lambda stored: lines.real(stored) * op.beta, m.maximum, -np.inf, lines.x.encoding.decoded)
    total = lines.sum(lambda real: m.exp(real * op.beta - largest))
    logarithm = m.log(total)
    for stored, row, column in lines.elements():
        shifted = lines.real(stored) * op.beta - largest
        epilogue.store_real(shifted - logarithm if op.log else m.exp(shifted) / total, row, column)


def _normalize(lines: Lines, op: Normalize, epilogue: Epilogue) -> None:
    mean = lines.sum(lambda real: real) / lines.length if op.centre else 0
    variance = lines.sum(lambda real: (real - mean) * (real - mean)) / lines.length
    spread = lines.k.math.sqrt(variance + op.epsilon)
    for stored, row, column in lines.elements():
        epilogue.store_real((lines.real(stored) - mean) / spread, row, column)


def _arg_reduce(lines: Lines, op: ArgReduce, epilogue: Epilogue) -> None:
    """As in NumPy, the first NaN beats every number."""
    k, first = lines.k, lines.length - 1 if op.last else 0
    found, best = k.number(first, INT, lines.lanes), lines.real(lines.element(str(first), lines.lanes)[0])
    best = best.to(INT) if best.dtype == BOOL else best
    for step in k.loop(1, lines.length):
        position = k.index(f"{first} - {step}" if op.last else step)
        seen = lines.real(lines.element(position, lines.lanes)[0]).to(best.dtype)
        wins = (seen > best if op.function == "max" else seen < best) | ((seen != seen) & (best == best))
        found.assign(k.select(wins, k.let(position, INT), found))
        best.assign(k.select(wins, seen, best))
    epilogue.store_real(found.to(LONG), *lines.place)


def _cumulative(lines: Lines, op: Cumulative, epilogue: Epilogue) -> None:
    k = lines.k
    total = k.number(op.function == "prod", lines.x.encoding.decoded, lines.lanes)
    for step in k.loop(0, lines.length):
        position = k.index(f"{lines.length - 1} - {step}" if op.reverse else step)
        stored, row, column = lines.element(position, lines.lanes)
        following = total + lines.real(stored) if op.function == "sum" else total * lines.real(stored)
        epilogue.store_real(total if op.exclusive else following, row, column)
        total.assign(following)


_WRITERS: dict[type[Op], Callable[[Lines, Any, Epilogue], None]] = {
    Reduce: _reduce,
    Softmax: _softmax,
    Normalize: _normalize,
    ArgReduce: _arg_reduce,
    Cumulative: _cumulative,
}
OPERATORS = tuple(_WRITERS)


def generate(group: Group, machine: Machine) -> list[Kernel]:
    k, node = Kernel(machine), group.nodes[0]
    op: Any = node.op
    axes = sorted(op.axes) if isinstance(op, Reduce | Normalize) else [op.axis]
    lines = Lines(k, node.inputs[0], axes, in_order=isinstance(op, ArgReduce | Cumulative))
    for _ in lines.each():
        _WRITERS[type(op)](lines, op, Epilogue(k, group))
    return [k]
