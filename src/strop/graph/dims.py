"""Dimensions: integers, or polynomials over named symbols, floor quotients, minima and maxima.

Expressions are kept in a canonical form, so `==` compares them by structure. Ordering them gives an
answer where their bounds prove one, and raises `Undecided` otherwise.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias, overload

from strop.graph.errors import Undecided

Bindings: TypeAlias = dict[str, int]

LARGEST_SYMBOL = 2**31 - 1
# Shape arithmetic can double an expression at every layer. Past these, a model is read again for each call's sizes.
_LONGEST_TEXT = 2**15
_MOST_TERMS = 2**12
_DEEPEST = 48
_LARGEST_IMAGE_STRIDE = 64
_TYPICAL_FRAMES = 12
_TOO_INTRICATE = "a size is too intricate to be worked out before a call"
_fresh_numbers = itertools.count()
# Layer after layer does the same arithmetic on the same few expressions.
_remembered = lru_cache(maxsize=4096)


def _guarded_quotient(a: int, b: int) -> int:
    # A zero divisor comes only from an empty tensor, whose derived sizes are then zero too.
    return a // b if b else 0


FUNCTIONS: dict[str, Callable[[int, int], int]] = {"floordiv": _guarded_quotient, "min": min, "max": max}


@dataclass(frozen=True)
class Symbol:
    name: str
    least: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bounds(self) -> tuple[int, int]:
        return self.least, LARGEST_SYMBOL


@dataclass(frozen=True)
class Call:
    function: str
    left: Dim
    right: Dim

    def __repr__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"

    @cached_property
    def bounds(self) -> tuple[int, int]:
        left, right = bounds(self.left), bounds(self.right)
        if self.function == "floordiv" and right[0] <= 0 <= right[1]:
            reach = max(map(abs, left))
            return (0 if min(*left, *right) >= 0 else -reach), reach
        corners = [FUNCTIONS[self.function](a, b) for a in left for b in right]
        return min(corners), max(corners)


Monomial: TypeAlias = tuple[Symbol | Call, ...]


class Expr:
    """A sum of terms, each an integer times a product of symbols and calls. Never a plain constant."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], repr(term[0]))))
        self._text = (
            " + ".join(
                "*".join(map(repr, (factor, *atoms) if factor != 1 or not atoms else atoms))
                for atoms, factor in self.terms.items()
            )
            .replace("-1*", "-")
            .replace("+ -", "- ")
        )
        calls = [atom for atoms in terms for atom in atoms if isinstance(atom, Call)]
        sides = (side for call in calls for side in (call.left, call.right))
        self.depth: int = 1 + max((side.depth for side in sides if isinstance(side, Expr)), default=0)
        if len(self._text) > _LONGEST_TEXT or self.depth > _DEEPEST:
            raise Undecided(_TOO_INTRICATE)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.terms == other.terms)

    @cached_property
    def name(self) -> str | None:
        """The symbol's name, if this is nothing but one symbol."""
        match list(self.terms.items()):
            case [((Symbol(name),), 1)]:
                return name
        return None

    @cached_property
    def symbols(self) -> frozenset[str]:
        found: set[str] = set()
        for atom in itertools.chain(*self.terms):
            found |= {atom.name} if isinstance(atom, Symbol) else symbols_of((atom.left, atom.right))
        return frozenset(found)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool:
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise Undecided(f"only a call can tell how {self} compares with {other}")
        return low >= 0

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __int__(self) -> int:
        raise Undecided(f"only a call can tell the value of {self}")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str, least: int = 1) -> Expr:
    """A named size. Inputs' sizes count as at least 1; a call with an empty input is specialized."""
    return Expr({(Symbol(name, least),): 1})


def fresh_symbol(hint: str, least: int = 0) -> Expr:
    """A symbol that no other shares, for a size that depends on data."""
    return symbol(f"{hint}#{next(_fresh_numbers)}", least)


def _terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Expr(total) if any(total.keys()) else total.get((), 0)


@_remembered
def _sum(left: Dim, right: Dim) -> Dim:
    return _collect([*_terms(left).items(), *_terms(right).items()])


@_remembered
def _product(left: Dim, right: Dim) -> Dim:
    if len(_terms(left)) * len(_terms(right)) > _MOST_TERMS:
        raise Undecided(_TOO_INTRICATE)
    pairs = itertools.product(_terms(left).items(), _terms(right).items())
    return _collect((tuple(sorted(a + b, key=repr)), x * y) for (a, x), (b, y) in pairs)


def _call(function: str, left: Dim, right: Dim) -> Dim:
    atom = Call(function, left, right)
    low, high = atom.bounds
    return low if low == high else Expr({(atom,): 1})


@_remembered
def _floordiv(numerator: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        exact = _exact_quotient(numerator, divisor)
        return _call("floordiv", numerator, divisor) if exact is None else exact
    divisor = operator.index(divisor)
    if not isinstance(numerator, Expr) or divisor == 0:
        return _guarded_quotient(int(numerator), divisor) if divisor else 0
    if divisor < 0:
        return _floordiv(-numerator, -divisor)
    # Whole multiples of the divisor leave the quotient.
    whole = _collect((atoms, factor // divisor) for atoms, factor in numerator.terms.items())
    rest = numerator - whole * divisor
    if not isinstance(rest, Expr):
        return whole
    common = math.gcd(divisor, *(factor for atoms, factor in rest.terms.items() if atoms))
    if common > 1:
        reduced = _collect((atoms, factor // common) for atoms, factor in rest.terms.items())
        return whole + _floordiv(reduced, divisor // common)
    offset = rest.terms.get((), 0)
    match list(_terms(rest - offset).items()):
        case [((Call("floordiv", inner, int(first)),), 1)]:  # (a // b + c) // d == (a + b*c) // (b*d)
            return whole + _floordiv(inner + first * offset, first * divisor)
    return whole + _call("floordiv", rest, divisor)


def _exact_quotient(numerator: Dim, divisor: Expr) -> Dim | None:
    """Polynomial long division; None if it leaves a remainder."""

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return min(_terms(dim).items(), key=lambda term: (-len(term[0]), [repr(atom) for atom in term[0]]))

    lead_atoms, lead_factor = leading(divisor)
    quotient: Dim = 0
    while numerator != 0:
        atoms, factor = leading(numerator)
        if factor % lead_factor or Counter(lead_atoms) - Counter(atoms):
            return None
        left = tuple(sorted((Counter(atoms) - Counter(lead_atoms)).elements(), key=repr))
        term = _collect([(left, factor // lead_factor)])
        quotient, numerator = quotient + term, numerator - term * divisor
    return quotient


@_remembered
def bounds(dim: Dim) -> tuple[int, int]:
    """Limits that the dimension cannot pass, whatever its symbols are."""
    return _bounds(dim, 3) if isinstance(dim, Expr) else (dim, dim)


@lru_cache(maxsize=4096)
def _bounds(dim: Dim, depth: int) -> tuple[int, int]:
    low, high = _termwise_bounds(dim)
    calls = [(atoms[0], factor) for atoms, factor in _terms(dim).items() if len(atoms) == 1]
    calls = [(atom, factor) for atom, factor in calls if isinstance(atom, Call)]
    if not depth or not calls or len(_terms(dim).keys() - {()}) == 1:
        return low, high
    # Terms that share symbols bound each other, as in h - 2 * (h // 2). Opening a call lets them cancel.
    call, factor = max(calls, key=lambda term: len(repr(term[0])))
    assert isinstance(call, Call)
    rest = dim - Expr({(call,): factor})
    if call.function != "floordiv":
        lows, highs = zip(*(_bounds(rest + factor * side, depth - 1) for side in (call.left, call.right)), strict=True)
        pick = min if (call.function == "min") == (factor > 0) else max
        return max(low, pick(lows)), min(high, pick(highs))
    if isinstance(divisor := call.right, Expr):
        return low, high
    scaled_low, scaled_high = _bounds(rest * divisor + factor * call.left, depth - 1)
    lost = -factor * (divisor - 1)
    return max(low, -(-(scaled_low + min(lost, 0)) // divisor)), min(high, (scaled_high + max(lost, 0)) // divisor)


def _termwise_bounds(dim: Dim) -> tuple[int, int]:
    total_low = total_high = 0
    for atoms, factor in _terms(dim).items():
        low = high = factor
        for atom in atoms:
            corners = [a * b for a in (low, high) for b in atom.bounds]
            low, high = min(corners), max(corners)
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def minimum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else _call("min", *sorted((a, b), key=repr))


def maximum(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return b if high <= 0 else a if low >= 0 else _call("max", *sorted((a, b), key=repr))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Dim, b: Dim) -> Dim: ...
def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """The dimensions as integers; `Undecided` if one is symbolic."""
    return tuple(int(dim) for dim in dims)


def symbols_of(dims: Iterable[Dim]) -> set[str]:
    return {name for dim in dims if isinstance(dim, Expr) for name in dim.symbols}


_SYMBOLIC_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": _floordiv, "min": minimum, "max": maximum}


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """The dimension with the named symbols replaced; an integer once all are."""
    if not isinstance(dim, Expr) or not values:
        return dim
    total: Dim = 0
    for atoms, factor in dim.terms.items():
        term: Dim = factor
        for atom in atoms:
            if isinstance(atom, Symbol):
                term = term * (values[atom.name] if atom.name in values else Expr({(atom,): 1}))
                continue
            left, right = substitute(atom.left, values), substitute(atom.right, values)
            if isinstance(left, int) and isinstance(right, int):
                term = term * FUNCTIONS[atom.function](left, right)
            else:
                term = term * _SYMBOLIC_FUNCTIONS[atom.function](left, right)
        total = total + term
    return total


def evaluate(dim: Dim, bindings: Mapping[str, int]) -> int:
    return int(substitute(dim, bindings))


@_remembered
def typical(dim: Dim, size: int = 256) -> int:
    """A stand-in for a symbolic size, for cost models only."""
    return _typical(dim, size) if isinstance(dim, Expr) else dim


@lru_cache(maxsize=4096)
def _typical(dim: Expr, size: int) -> int:
    # Audio is cut into frames of hundreds of samples, and the usual stand-in would leave none of them.
    divisors = (
        atom.right for atom in itertools.chain(*dim.terms) if isinstance(atom, Call) and atom.function == "floordiv"
    )
    hop = max((divisor for divisor in divisors if isinstance(divisor, int)), default=1)
    size = max(size, hop * _TYPICAL_FRAMES) if hop > _LARGEST_IMAGE_STRIDE else size
    return max(evaluate(dim, dict.fromkeys(dim.symbols, size)), 1)
