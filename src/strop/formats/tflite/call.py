"""What the function that converts one operator is given, and the table of those functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from strop.formats.base import contents
from strop.formats.tflite.file import Operator, Tensor
from strop.formats.tflite.tensors import encoding_of
from strop.graph import Dim, Encoding, Expr, ModelError, UnsupportedError, Value
from strop.ops import Builder
from strop.ops.movement import Concat, Reshape

if TYPE_CHECKING:
    from strop.formats.tflite.scope import Scope

Converter: TypeAlias = "Callable[[Call], Value | Sequence[Value]]"
Function = TypeVar("Function", bound=Converter)

BUILT_IN: dict[str, Converter] = {}
CUSTOM: dict[str, Converter] = {}

# The fused activations that only clip, by their number in the schema.
ACTIVATION_RANGES = {1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
NO_ACTIVATION, TANH, SIGN_BIT = 0, 4, 5


def converts(*kinds: str, table: dict[str, Converter] = BUILT_IN) -> Callable[[Function], Function]:
    """Registers the decorated function for these operators."""

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(kinds, function))
        return function

    return register


def codes(g: Builder, x: Value) -> Value:
    """A tensor's stored numbers, without their quantization."""
    return g.reinterpret(x, Encoding(x.dtype))


def _sizes(g: Builder, value: Value, signed: bool) -> tuple[Dim, ...]:
    """Looks into the pieces of a vector, so that one size from data does not hide the others."""
    source = value.producer
    if source and (isinstance(source.op, Reshape) or source.op == Concat(0)):
        return tuple(size for piece in source.inputs for size in _sizes(g, piece, signed))
    return g.dims(value, signed=signed)


class Call:
    """One use of an operator. `call[i]` is its input `i`."""

    def __init__(self, scope: Scope, operator: Operator) -> None:
        self.scope = scope
        self.g = scope.g
        self.operator = operator
        self.kind = operator.kind
        self.options = operator.options

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise ModelError(f"its input {index} is missing")
        return value

    def has(self, index: int) -> bool:
        return index < len(self.operator.inputs) and self.operator.inputs[index] >= 0

    def optional(self, index: int) -> Value | None:
        return self.scope[self.operator.inputs[index]] if self.has(index) else None

    @property
    def inputs(self) -> list[Value]:
        return [self[index] for index in range(len(self.operator.inputs))]

    def tensor(self, index: int) -> Tensor:
        """What the file says of an input."""
        return self.scope.subgraph.tensors[self.operator.inputs[index]]

    def declared(self, index: int = 0) -> Tensor:
        """What the file says of an output. Its shape is only that of the file's default inputs."""
        if index >= len(self.operator.outputs):
            raise ModelError(f"its output {index} is missing")
        return self.scope.subgraph.tensors[self.operator.outputs[index]]

    @property
    def out(self) -> Encoding:
        """The encoding of the first output."""
        return encoding_of(self.declared())

    def dims(self, index: int, *, signed: bool = False) -> tuple[Dim, ...]:
        """An input that holds sizes. Those that depend on data become symbols, which may be negative if `signed`."""
        return _sizes(self.g, codes(self.g, self[index]), signed)

    def pairs(self, index: int) -> list[tuple[Dim, Dim]]:
        """An input that holds a (before, after) for each axis."""
        sizes = self.dims(index)
        if len(sizes) % 2:
            raise ModelError(f"its input {index} must hold pairs, got {self[index].type}")
        return list(zip(sizes[::2], sizes[1::2], strict=True))

    def numbers(self, index: int) -> list[Any]:
        """An input that acts as an attribute, such as axes."""
        return contents(codes(self.g, self[index]), f"its input {index}").ravel().tolist()

    def number(self, index: int) -> Any:
        if len(numbers := self.numbers(index)) != 1:
            raise ModelError(f"its input {index} must be one number, got {numbers}")
        return numbers[0]

    def size(self, index: int) -> int | Expr:
        if len(sizes := self.dims(index)) != 1:
            raise ModelError(f"its input {index} must be one size, got {self[index].type}")
        return sizes[0]

    def activate(self, x: Value, activation: int | None = None) -> Value:
        """Applies the fused activation."""
        activation = self.options.fused_activation_function if activation is None else activation
        if activation == NO_ACTIVATION:
            return x
        if activation in ACTIVATION_RANGES:
            return self.g.clip(x, *ACTIVATION_RANGES[activation])
        if activation == TANH:
            return self.g.elementwise("tanh", x, out=x.encoding)
        name = "SIGN_BIT" if activation == SIGN_BIT else f"number {activation}"
        raise UnsupportedError(f"the fused activation {name} is not one of NONE, RELU, RELU_N1_TO_1, RELU6 and TANH")
