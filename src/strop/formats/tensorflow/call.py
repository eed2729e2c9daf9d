"""What a converter sees of one node."""

from collections.abc import Callable, Sequence
from typing import Any

from strop.formats.base import contents
from strop.formats.tensorflow.schema import value_of
from strop.graph import Dim, ModelError, UnsupportedError, Value
from strop.ops import Builder

_REQUIRED = object()


class Attributes:
    """A node's attributes, decoded when they are asked for. A file may leave out those at their default."""

    def __init__(self, node: Any) -> None:
        self.op = str(node.op)
        self.stored = {entry.key: entry.value for entry in node.attr}

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        if name in self.stored:
            return value_of(self.stored[name])
        if default is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return default

    def choice(self, name: str, supported: Sequence[Any]) -> Any:
        """An attribute that must have one of these values, of which the first is its default."""
        if (value := self.get(name, supported[0])) not in supported:
            raise UnsupportedError(f"{name} {value!r} is not supported, only {', '.join(map(repr, supported))}")
        return value


Converter = Callable[..., Value | Sequence[Value]]
"""Takes the builder, the node's attributes and its inputs."""


def integers(value: Value, what: str) -> list[int]:
    return [int(item) for item in contents(value, what).ravel()]


def integer(value: Value, what: str) -> int:
    if value.type.size != 1:
        raise ModelError(f"{what} must be one number, got {value.type}")
    return integers(value, what)[0]


def pairs(g: Builder, value: Value) -> list[tuple[Dim, Dim]]:
    """A tensor of (before, after) amounts."""
    flat = g.dims(value)
    return list(zip(flat[::2], flat[1::2], strict=True))
