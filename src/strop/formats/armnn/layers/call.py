"""What the function for a kind of layer is given, and the table of those functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from strop.formats.armnn.network import Info
from strop.graph import Dim, Encoding, ModelError, Value
from strop.ops import Builder


@dataclass
class Call:
    """One layer, ready to be added to `g`. `d` is its descriptor, with enum members as their names."""

    g: Builder
    kind: str
    name: str
    d: SimpleNamespace
    inputs: Sequence[Value]
    outputs: Sequence[Info]
    constants: Mapping[str, Value]

    @property
    def x(self) -> Value:
        return self.inputs[0]

    @property
    def real(self) -> Value:
        """The first input, decoded, for a layer of several steps that must round only once."""
        return self.g.convert(self.x, self.x.encoding.decoded)

    @property
    def out(self) -> Encoding | None:
        """How to store a real result."""
        encoding = self.outputs[0].encoding
        return encoding if encoding.is_real and self.x.encoding.is_real else None

    @property
    def declared_shape(self) -> tuple[Dim, ...] | None:
        shape = self.outputs[0].shape
        return None if shape is None or None in shape else shape

    def constant(self, name: str, slot: int | None = None) -> Value:
        """A tensor that the layer holds, or that newer releases feed to an input slot."""
        if slot is not None and slot < len(self.inputs):
            return self.inputs[slot]
        if name not in self.constants:
            raise ModelError(f"it lacks its {name}")
        return self.constants[name]


Mapper = Callable[[Call], Value | Sequence[Value]]
MAPPERS: dict[str, tuple[Mapper, int | None]] = {}


def maps(*kinds: str, inputs: int | None = 1) -> Callable[[Mapper], Mapper]:
    """Register the function for these kinds of layer. `inputs` is how many they take; None if that varies."""

    def register(function: Mapper) -> Mapper:
        MAPPERS.update(dict.fromkeys(kinds, (function, inputs)))
        return function

    return register


def is_channels_first(layout: str) -> bool:
    return layout.startswith("NC")


def channels_last(function: Callable[[Call, Value], Value]) -> Mapper:
    """A layer with a `DataLayout`, from a function that knows only channels-last data."""

    def mapper(c: Call) -> Value:
        if not is_channels_first(c.d.DataLayout):
            return function(c, c.x)
        return c.g.move_axis(function(c, c.g.move_axis(c.x, 1, -1)), -1, 1)

    return mapper


def pairs(flat: Sequence[Any]) -> list[tuple[int, int]]:
    """The (before, after) pairs in a flat list."""
    if len(flat) % 2:
        raise ModelError(f"{list(flat)} is not a list of (before, after) pairs")
    return list(zip(flat[::2], flat[1::2], strict=True))
