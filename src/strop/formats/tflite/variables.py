"""Resource variables. A handle is a constant that holds the variable's number, so it passes through subgraphs."""

from __future__ import annotations

from collections.abc import Mapping

from strop.formats.tflite.tensors import zeros_of
from strop.graph import State, TensorType, UnsupportedError, Value
from strop.ops import Builder


class Variables:
    """Each variable's value at the current point of a subgraph.

    The outermost subgraph has a builder, in which a variable becomes a state when it is first read.
    If nothing ever `changes` variables, they stay the constants that they start as.
    """

    def __init__(self, g: Builder | None, changes: bool = True) -> None:
        self._g = g
        self._changes = changes
        self._states: dict[int, State] = {}
        self.names: list[str] = []
        self.initial: dict[int, Value] = {}
        self.current: dict[int, Value] = {}

    def nested(self, current: Mapping[int, Value]) -> Variables:
        """The variables as an inner subgraph sees them."""
        inner = Variables(None, self._changes)
        inner.names, inner.initial, inner.current = self.names, self.initial, dict(current)
        return inner

    def number(self, name: str) -> int:
        if name not in self.names:
            self.names.append(name)
        return self.names.index(name)

    def read(self, number: int, declared: TensorType | None = None) -> Value:
        """A variable that was never assigned holds zeros of the `declared` type."""
        if number in self.current:
            return self.current[number]
        initial = self.initial.get(number) or (zeros_of(declared) if declared else None)
        if initial and not self._changes:
            return initial
        if initial is None or self._g is None:
            raise UnsupportedError(f"the variable {self.names[number]!r} is read in a subgraph before it has a value")
        self._states[number] = self._g.state(initial, self.names[number])
        return self.current.setdefault(number, self._states[number].current)

    def assign(self, number: int, value: Value) -> None:
        self.current[number] = value
        if self._g and (state := self._states.get(number)):
            kept = state.current
            if value.dtype != kept.dtype or value.rank != kept.rank:
                raise UnsupportedError(f"the variable {self.names[number]!r} changes from {kept.type} to {value.type}")
            state.next = self._g.reshape(self._g.reinterpret(value, kept.encoding), kept.shape)

    def changing(self) -> dict[int, Value]:
        """Every variable that a branch or loop may change, with its value now."""
        numbers = [*self.initial, *self.current] if self._changes else []
        return {number: self.read(number) for number in numbers}
