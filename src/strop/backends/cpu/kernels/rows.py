"""Rows of a recurrent cell as formulas that are computed only when needed, so that whole chains fuse into one loop."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.kernel import Kernel


@dataclass
class Spot:
    """One vector of one sequence's rows, and what has been computed there."""

    sequence: Index
    column: Index
    known: dict["Row", Var] = field(default_factory=dict)

    def __getitem__(self, row: Any) -> Any:
        if not isinstance(row, Row):
            return row
        if row not in self.known:
            self.known[row] = row.formula(self)
        return self.known[row]


def combined(function: Callable[..., Var], *operands: Any) -> "Row":
    """A function of rows and numbers, element by element."""
    length = max(operand.length for operand in operands if isinstance(operand, Row))
    return Row(length, lambda spot: function(*(spot[operand] for operand in operands)))


def _forward(function: Callable[..., Var]) -> Callable[..., "Row"]:
    return lambda *operands: combined(function, *operands)


def _reflected(function: Callable[..., Var]) -> Callable[..., "Row"]:
    return lambda right, left: combined(function, left, right)


@dataclass(eq=False)
class Row:
    """`length` numbers for each sequence, or one for all positions. Lanes past the end hold anything."""

    length: int
    formula: Callable[[Spot], Var]

    __add__ = __radd__ = _forward(operator.add)
    __mul__ = __rmul__ = _forward(operator.mul)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(operator.sub)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(operator.truediv)
    __lt__, __le__, __gt__, __ge__ = map(_forward, (operator.lt, operator.le, operator.gt, operator.ge))
    __neg__ = _forward(operator.neg)


@dataclass(eq=False)
class StoredRow(Row):
    """A row in memory, padded to whole vectors. Sequences are `stride` elements apart."""

    start: Pointer
    stride: int

    def at(self, spot: Spot) -> Pointer:
        return self.start + spot.sequence * self.stride + spot.column


def stored_row(start: Pointer, length: int, stride: int, lanes: int) -> StoredRow:
    return StoredRow(length, lambda spot: (start + spot.sequence * stride + spot.column).load(lanes), start, stride)


class RowMath:
    """The elementwise primitives, on rows of `sequences` sequences, which are never more than `most`."""

    def __init__(self, k: Kernel, sequences: Index, most: int) -> None:
        self.k, self.sequences, self.most, self.lanes = k, sequences, most, k.target.lanes()

    def __getattr__(self, name: str) -> Callable[..., Row]:
        return partial(combined, getattr(self.k.math, name))

    def padded(self, length: int) -> int:
        return -(-length // self.lanes) * self.lanes

    def new_row(self, length: int, dtype: Any = np.float32) -> StoredRow:
        stride = self.padded(length)
        return stored_row(self.k.scratch(dtype, self.most * stride), length, stride, self.lanes)

    def assign(self, targets: Sequence[StoredRow], rows: Sequence[Row]) -> None:
        """A row may depend on any target of its own length, at the same position."""
        for length in dict.fromkeys(target.length for target in targets):
            pairs = [(target, row) for target, row in zip(targets, rows, strict=True) if target.length == length]
            for sequence in self.k.range(self.sequences):
                for column in self.k.range(0, length, self.lanes):
                    spot = Spot(sequence, column)
                    for target, vector in [(target, spot[row]) for target, row in pairs]:
                        target.at(spot).store(vector)

    def stored(self, row: Row, dtype: Any = np.float32) -> StoredRow:
        if isinstance(row, StoredRow):
            return row
        self.assign([target := self.new_row(row.length, dtype)], [row])
        return target

    def _folded(self, row: Row, combine: Callable[[Var, Var], Var], identity: float) -> Row:
        k, lanes, result = self.k, self.lanes, self.k.scratch(np.float32, self.most)
        for sequence in k.range(self.sequences):
            total = [k.full(identity, np.float32, lanes)]
            for column in k.range(0, row.length, lanes, total):
                vector = Spot(sequence, column)[row]
                if row.length % lanes:
                    vector = k.select(k.first_lanes(k.index(row.length - column), lanes), vector, identity)
                total[0] = combine(total[0], vector)
            (result + sequence).store(k.fold(total[0], combine))
        return Row(1, lambda spot: (result + spot.sequence).load().splat(lanes))

    def least(self, row: Row) -> Row:
        return self._folded(row, self.k.math.minimum, np.inf)

    def greatest(self, row: Row) -> Row:
        return self._folded(row, self.k.math.maximum, -np.inf)

    def average(self, row: Row) -> Row:
        return self._folded(row, operator.add, 0) * (1 / row.length)
