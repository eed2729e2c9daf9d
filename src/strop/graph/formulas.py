"""Many sizes as one list of integer instructions, which share their common parts and are quick to run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from strop.graph.dims import FUNCTIONS, Dim, Expr, Symbol

OPERATIONS: dict[str, Callable[[int, int], int]] = {"add": operator.add, "mul": operator.mul, **FUNCTIONS}
_NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
_NEUTRAL = {("add", 0), ("mul", 1), ("floordiv", 1)}


@dataclass
class Formulas:
    """Registers start as `initial`, with the `symbols`' values at `symbol_places`.

    An instruction is the number of one of the `OPERATIONS`, the register that it writes, and the two that it reads.
    """

    symbols: list[str]
    symbol_places: list[int]
    initial: list[int]
    code: list[tuple[int, int, int, int]]

    def run(self, values: Iterable[int]) -> list[int]:
        """The registers, for these values of the symbols."""
        registers, operations = self.initial.copy(), list(OPERATIONS.values())
        for place, value in zip(self.symbol_places, values, strict=True):
            registers[place] = value
        for operation, target, left, right in self.code:
            registers[target] = operations[operation](registers[left], registers[right])
        return registers


class Term:
    """An integer that depends on symbols. Arithmetic on it records instructions; unlike an `Expr`, it never grows."""

    __slots__ = ("place", "recorder")

    def __init__(self, recorder: Recorder, place: int) -> None:
        self.recorder, self.place = recorder, place

    def __add__(self, other: Number) -> Number:
        return _apply("add", self, other)

    def __mul__(self, other: Number) -> Number:
        return _apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Number) -> Number:
        return self + other * -1

    def __floordiv__(self, other: Number) -> Number:
        return _apply("floordiv", self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return _apply("floordiv", other, self)


Number: TypeAlias = int | Term


def _apply(operation: str, left: Number, right: Number) -> Number:
    if not isinstance(left, Term):
        if not isinstance(right, Term):
            return OPERATIONS[operation](left, right)
        if operation == "floordiv":
            return right.recorder.record(operation, left, right)
        left, right = right, left
    if (operation, right) in _NEUTRAL or (left is right and operation in ("min", "max")):
        return left
    return left.recorder.record(operation, left, right)


def _extreme(operation: str, numbers: Sequence[Number]) -> Number:
    constants = [number for number in numbers if not isinstance(number, Term)]
    terms: list[Number] = list(dict.fromkeys(number for number in numbers if isinstance(number, Term)))
    terms += [functools.reduce(OPERATIONS[operation], constants)] if constants else []
    return functools.reduce(functools.partial(_apply, operation), terms)


def smallest(*numbers: Number) -> Number:
    return _extreme("min", numbers)


def largest(*numbers: Number) -> Number:
    return _extreme("max", numbers)


class Recorder:
    """Builds `formulas`."""

    def __init__(self) -> None:
        self.formulas = Formulas([], [], [], [])
        self._terms: dict[object, Term] = {}
        self._numbers: dict[Expr, Number] = {}

    def _new(self, key: object, initial: int = 0) -> Term:
        self._terms[key] = term = Term(self, len(self.formulas.initial))
        self.formulas.initial.append(initial)
        return term

    def place(self, number: Number) -> int:
        """The register that will hold it."""
        return (number if isinstance(number, Term) else self._terms.get(number) or self._new(number, int(number))).place

    def record(self, operation: str, left: Number, right: Number) -> Term:
        key = _NUMBERS[operation], self.place(left), self.place(right)
        if key not in self._terms:
            self.formulas.code.append((key[0], self._new(key).place, *key[1:]))
        return self._terms[key]

    def _symbol(self, name: str) -> Term:
        if name not in self._terms:
            self.formulas.symbols.append(name)
            self.formulas.symbol_places.append(self._new(name).place)
        return self._terms[name]

    def number(self, dim: Dim) -> Number:
        if not isinstance(dim, Expr):
            return dim
        if dim not in self._numbers:
            total: Number = 0
            for atoms, factor in dim.terms.items():
                term: Number = 1
                for atom in atoms:
                    if isinstance(atom, Symbol):
                        term = term * self._symbol(atom.name)
                    else:
                        term = term * _apply(atom.function, self.number(atom.left), self.number(atom.right))
                total = total + term * factor
            self._numbers[dim] = total
        return self._numbers[dim]
