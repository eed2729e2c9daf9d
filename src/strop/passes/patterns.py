"""Patterns, which describe a node and the producers of its inputs, and the rules made from them.

Among a pattern's inputs, a string captures any value (the same one wherever it recurs), and a
number matches a constant that holds just that number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from strop.graph import Node, Op, Value
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Reshape

Captures: TypeAlias = dict[str, Any]
IsSole: TypeAlias = Callable[[Value], bool]
Kind: TypeAlias = type[Op] | str
Replacement: TypeAlias = Value | Sequence[Value] | None

_COMMUTATIVE = frozenset({"add", "mul", "minimum", "maximum", "squared_difference"})


def is_float(value: Value) -> bool:
    return value.dtype.kind == "f"


def scalar(value: Value) -> float | None:
    """The number in a constant of one element."""
    if value.constant is None or value.constant.size != 1 or value.dtype.kind == "c":
        return None
    return value.encoding.decode(value.constant).item()


def made_by(value: Value, kind: type[Op] | tuple[type[Op], ...]) -> Any:
    """The node that computes this value, if its operator is of this kind."""
    return value.producer if value.producer is not None and isinstance(value.producer.op, kind) else None


def unshaped(value: Value) -> Value:
    """What this value is a reshape of, or else itself."""
    reshape = made_by(value, Reshape)
    return reshape.inputs[0] if reshape else value


def is_conversion(node: Node | None) -> bool:
    """Whether the node only changes how numbers are stored."""
    return node is not None and isinstance(node.op, Elementwise) and node.op.function == "identity"


def kind_of(node: Node) -> Kind:
    """An elementwise node on floats is known by its function, and any other by its class."""
    if isinstance(node.op, Elementwise) and all(map(is_float, (*node.inputs, *node.outputs))):
        return node.op.function
    return type(node.op)


def is_kind(kind: Kind, wanted: tuple[Kind, ...]) -> bool:
    if kind in wanted:
        return True
    cls = Elementwise if isinstance(kind, str) else kind
    return any(issubclass(cls, one) for one in wanted if not isinstance(one, str))


@dataclass(frozen=True)
class Constant:
    """Captures a float constant's array; with `single`, its only number."""

    name: str
    single: bool = False


@dataclass(frozen=True)
class Near:
    """A constant of one number, which files write with few digits."""

    number: float
    tolerance: float = 1e-5


class Either:
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices


class Match:
    """A node of some kind, captured as `name`. Without `inputs` it may have any.

    Unless it is `shared`, nothing outside the pattern may read its result.
    """

    def __init__(self, kinds: Kind | tuple[Kind, ...], *inputs: Pattern, name: str = "", shared: bool = False) -> None:
        self.kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        self.inputs, self.name, self.shared = inputs, name, shared

    def matches(self, node: Node, found: Captures, is_sole: IsSole) -> Iterator[Captures]:
        """Each way in which a node of the right kind fits."""
        if self.name:
            if found.get(self.name, node) is not node:
                return
            found = {**found, self.name: node}
        if not self.inputs:
            yield found
        elif len(self.inputs) == len(node.inputs):
            yield from _match_all(self.inputs, node.inputs, found, is_sole)
            if isinstance(node.op, Elementwise) and node.op.function in _COMMUTATIVE:
                yield from _match_all(self.inputs, node.inputs[::-1], found, is_sole)


Pattern: TypeAlias = str | float | Constant | Near | Either | Match


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[Value], found: Captures, is_sole: IsSole
) -> Iterator[Captures]:
    if not patterns:
        yield found
        return
    for partial in _match(patterns[0], values[0], found, is_sole):
        yield from _match_all(patterns[1:], values[1:], partial, is_sole)


def _match(pattern: Pattern, value: Value, found: Captures, is_sole: IsSole) -> Iterator[Captures]:
    if isinstance(pattern, Match):
        node = value.producer
        if node is not None and is_kind(kind_of(node), pattern.kinds) and (pattern.shared or is_sole(value)):
            yield from pattern.matches(node, found, is_sole)
    elif isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield {**found, pattern: value}
    elif isinstance(pattern, Either):
        for choice in pattern.choices:
            yield from _match(choice, value, found, is_sole)
    elif isinstance(pattern, Constant):
        if value.constant is not None and is_float(value) and (value.constant.size == 1 or not pattern.single):
            yield {**found, pattern.name: scalar(value) if pattern.single else np.asarray(value.constant)}
    elif (number := scalar(value)) is not None:
        near = pattern if isinstance(pattern, Near) else Near(pattern, 0)
        if math.isclose(number, near.number, rel_tol=near.tolerance):
            yield found


@dataclass(frozen=True)
class Rule:
    """`replace(g, node, **captures)` builds what stands for the node's outputs, or gives None to decline."""

    patterns: tuple[Match, ...]
    replace: Callable[..., Replacement]


def rule(*patterns: Match) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a function the replacement for any of these patterns. Its docstring states the identity."""
    return lambda replace: Rule(patterns, replace)
