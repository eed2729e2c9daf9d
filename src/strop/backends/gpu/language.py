"""A small typed vector language that writes OpenCL C. Each operation is one statement."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.graph import Encoding

BOOL, INT, LONG, FLOAT = map(np.dtype, (np.bool_, np.int32, np.int64, np.float32))
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What memory holds: bools as bytes, and half-precision numbers as their bits."""
    return np.dtype(f"u{dtype.itemsize}") if dtype == BOOL or Encoding(dtype).is_half else dtype


def c_type(dtype: np.dtype[Any], lanes: int = 1) -> str:
    """In a register a bool is an int of 0 or -1, as vector comparisons give it."""
    if dtype.kind == "f":
        name = "float" if dtype == FLOAT else "double"
    else:
        name = "int" if dtype == BOOL else "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return name + suffix(lanes)


def suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def _literal(number: Any, dtype: np.dtype[Any]) -> str:
    if dtype == BOOL:
        return "-1" if number else "0"
    if dtype.kind != "f":
        info = np.iinfo(dtype)
        return f"({c_type(dtype)}){int(min(max(number, info.min), info.max)) % 2**64:#x}UL"
    with np.errstate(over="ignore"):
        value = float(dtype.type(number))
    if np.isfinite(value):
        return value.hex() + "f" * (dtype == FLOAT)
    return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


class Code:
    """The statements of one kernel."""

    def __init__(self, divides_exactly: bool) -> None:
        self.divides_exactly = divides_exactly
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._indent = 1

    def line(self, text: str) -> None:
        self.lines.append("  " * self._indent + text)

    def fresh(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def let(self, text: str, dtype: DTypeLike, lanes: int = 1) -> Var:
        """A new variable. The cast undoes C's promotion of narrow scalars, and spreads a scalar over the lanes."""
        name, kind = self.fresh("v"), c_type(np.dtype(dtype), lanes)
        self.line(f"{kind} {name} = ({kind})({text});")
        return Var(self, name, np.dtype(dtype), lanes)

    def number(self, number: Any, dtype: DTypeLike, lanes: int = 1) -> Var:
        return self.let(_literal(number, np.dtype(dtype)), dtype, lanes)

    def index(self, text: str | int) -> str:
        """Indices and conditions are C text of type int. This names one."""
        text = str(text)
        return text if text.isalnum() else self.let(text, INT).name

    def unravel(self, flat: str, extents: Sequence[int]) -> list[str]:
        """The coordinates of an element from its place in C order."""
        coordinates = []
        for axis, extent in reversed(list(enumerate(extents))):
            if extent <= 1 or all(size == 1 for size in extents[:axis]):
                coordinates.append("0" if extent <= 1 else self.index(flat))
            else:
                coordinates.append(self.index(f"(uint)({flat}) % {extent}"))
                flat = self.index(f"(uint)({flat}) / {extent}")
        return coordinates[::-1]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        self._indent += 1
        yield
        self._indent -= 1
        self.line("}")

    def loop(self, start: str | int, stop: str | int, step: int = 1) -> Iterator[str]:
        """Use as `for i in k.loop(...)`; the body is written once."""
        if isinstance(start, int) and isinstance(stop, int) and stop <= start + step:
            yield from map(str, range(start, stop, step))
            return
        name = self.fresh("i")
        with self.block(f"for (int {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield name

    def each(self, variables: Sequence[Var]) -> Iterator[tuple[str, Var]]:
        """Like `enumerate`, but the body is written once, which keeps compiling short."""
        name, first = self.fresh("a"), variables[0]
        self.line(f"{c_type(first.dtype, first.lanes)} {name}[] = {{{', '.join(map(str, variables))}}};")
        for at in self.loop(0, len(variables)):
            yield at, first.like(f"{name}[{at}]")

    def alike(self, *operands: Any) -> list[Var]:
        """Variables and numbers as variables of one dtype and length."""
        variables = [operand for operand in operands if isinstance(operand, Var)]
        dtype, lanes = variables[0].dtype, max(variable.lanes for variable in variables)
        return [x.splat(lanes) if isinstance(x, Var) else self.number(x, dtype, lanes) for x in operands]

    def call(self, function: str, *operands: Any) -> Var:
        arguments = self.alike(*operands)
        return arguments[0].like(f"{function}({', '.join(map(str, arguments))})")

    def select(self, condition: Var | str, first: Any, second: Any) -> Var:
        """By a mask, or by a condition on indices."""
        a, b = self.alike(first, second)
        if isinstance(condition, Var) and condition.lanes > 1:
            a, b = a.splat(condition.lanes), b.splat(condition.lanes)
            condition = condition if a.dtype == BOOL else condition.converted(np.dtype(f"i{a.dtype.itemsize}"))
        return a.like(f"({condition}) ? {a} : {b}")


def _arithmetic(symbol: str) -> Callable[[Any, Any], Var]:
    def apply(left: Any, right: Any) -> Var:
        a, b = (left if isinstance(left, Var) else right).k.alike(left, right)
        if a.dtype.kind in "iu" and a.lanes == 1:  # Signed overflow must wrap, which C does not promise.
            unsigned = "ulong" if a.dtype.itemsize == 8 else "uint"
            return a.like(f"({unsigned}){a} {symbol} ({unsigned}){b}")
        return a.like(f"{a} {symbol} {b}")

    return apply


def _reflected(operation: Callable[[Any, Any], Var]) -> Callable[[Any, Any], Var]:
    return lambda right, left: operation(left, right)


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def apply(left: Var, right: Any) -> Var:
        a, b = left.k.alike(left, right)
        text = f"-({a} {symbol} {b})" if a.lanes == 1 else f"convert_int{a.lanes}({a} {symbol} {b})"
        return a.k.let(text, BOOL, a.lanes)

    return apply


def _quotient(left: Any, right: Any) -> Var:
    k = (left if isinstance(left, Var) else right).k
    a, b = k.alike(left, right)
    rough = a.like(f"{a} / {b}")
    if k.divides_exactly or a.dtype != FLOAT:
        return rough
    # OpenCL allows an error of 2.5 units in the last place, which would move ties when quantizing.
    correction = rough.like(f"fma(-{rough}, {b}, {a}) / {b}")
    return rough.like(f"isfinite({correction}) && {correction} != 0 ? {rough} + {correction} : {rough}")


@dataclass(frozen=True, eq=False)
class Var:
    """A scalar or vector variable, with Python's operators."""

    k: Code
    name: str
    dtype: np.dtype[Any]
    lanes: int

    __array_ufunc__ = None  # NumPy's scalars defer to the reflected operators.
    __add__, __sub__, __mul__, __and__, __or__, __xor__ = map(_arithmetic, "+-*&|^")
    __radd__, __rsub__, __rmul__ = (_reflected(_arithmetic(symbol)) for symbol in "+-*")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))
    __truediv__, __rtruediv__ = _quotient, _reflected(_quotient)

    def __str__(self) -> str:
        return self.name

    def __neg__(self) -> Var:
        return self.like(f"-{self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Var:
        return self.like(f"~{self}")

    def like(self, text: str) -> Var:
        return self.k.let(text, self.dtype, self.lanes)

    def assign(self, other: Var) -> None:
        self.k.line(f"{self} = {other};")

    def splat(self, lanes: int) -> Var:
        return self if lanes == self.lanes else self.k.let(self.name, self.dtype, lanes)

    def lane(self, index: int) -> Var:
        return self if self.lanes == 1 else Var(self.k, f"{self}.s{index:x}", self.dtype, 1)

    def view(self, dtype: DTypeLike) -> Var:
        return self.k.let(f"as_{c_type(np.dtype(dtype), self.lanes)}({self})", dtype, self.lanes)

    def converted(self, dtype: np.dtype[Any], mode: str = "") -> Var:
        return self.k.let(f"convert_{c_type(dtype, self.lanes)}{mode}({self})", dtype, self.lanes)

    def to(self, dtype: DTypeLike) -> Var:
        """C's conversion. A float must fit an integer type."""
        wanted = np.dtype(dtype)
        if wanted == self.dtype:
            return self
        if wanted == BOOL:
            return self != 0
        return (self.k.let(f"-{self}", INT, self.lanes) if self.dtype == BOOL else self).converted(wanted)


@dataclass(frozen=True)
class Pointer:
    """Elements in the device's memory, of a `stored_dtype`."""

    k: Code
    text: str
    dtype: np.dtype[Any]

    def __add__(self, offset: str | int) -> Pointer:
        return self if str(offset) == "0" else Pointer(self.k, f"{self.text} + ({offset})", self.dtype)

    def unless(self, condition: str, other: Pointer) -> Pointer:
        """This pointer if the condition holds, and otherwise another."""
        name = self.k.fresh("p")
        self.k.line(f"global const {c_type(self.dtype)} *{name} = {condition} ? {self.text} : {other.text};")
        return Pointer(self.k, name, self.dtype)

    def load(self, lanes: int = 1) -> Var:
        return self.k.let(f"*({self.text})" if lanes == 1 else f"vload{lanes}(0, {self.text})", self.dtype, lanes)

    def pick(self, indices: Var) -> Var:
        """One element for each lane."""
        elements = ", ".join(f"({self.text})[{indices.lane(at)}]" for at in range(indices.lanes))
        return self.k.let(elements, self.dtype, indices.lanes)

    def store(self, x: Var) -> None:
        self.k.line(f"*({self.text}) = {x};" if x.lanes == 1 else f"vstore{x.lanes}({x}, 0, {self.text});")


def offset_of(coordinates: Sequence[str], strides: Sequence[Any]) -> str:
    """The sum of their products, as C text."""
    pairs = [(at, stride) for at, stride in zip(coordinates, strides, strict=True) if stride and at != "0"]
    return " + ".join(f"({at})" if stride == 1 else f"({at}) * {stride}" for at, stride in pairs) or "0"
