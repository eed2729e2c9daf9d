"""One launch: its code, its operands and how its work is spread over work-items."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from strop.backends.gpu.language import Code, Pointer, c_type, stored_dtype
from strop.backends.gpu.primitives import OpenclMath
from strop.backends.gpu.record import WIDTHS, DeviceRecord
from strop.graph import Array, Node, Op, TensorType, Value
from strop.plan.fusion import Group


@dataclass(frozen=True)
class Machine:
    """All that kernels know about a device."""

    record: DeviceRecord
    divides_exactly: bool


class Kernel(Code):
    """Each operand is passed as a buffer and an offset, so equal layers share one compiled kernel.

    A kernel reads and writes only inside its operands. To avoid partial vectors, the last vector of a
    row overlaps the one before it, so some elements are written twice with the same bits.
    """

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.divides_exactly)
        self.record = machine.record
        self.math = OpenclMath(self)
        self.operands: dict[Value, Pointer] = {}
        self.declarations: list[str] = []
        self.work_items = 0
        self.group = self.record.group
        self.checks: dict[Value, str] = {}
        """Flags that the kernel raises on bad data, each with its message."""

    def tensor(self, value: Value) -> Pointer:
        if value not in self.operands:
            self.operands[value] = Pointer(self, f"t{len(self.operands)}", stored_dtype(value.dtype))
        return self.operands[value]

    def constant(self, array: Array) -> Pointer:
        return self.tensor(Value(TensorType(array.shape, array.dtype), constant=array))

    def require(self, condition: str, message: str) -> None:
        """Have the call end in an error unless the condition holds. The kernel itself goes on."""
        flag = Value(TensorType((), np.int32))
        self.checks[flag] = message
        self.line(f"if (!({condition})) *{self.tensor(flag).text} = 1;")

    def width_for(self, length: int) -> int:
        """The widest vector that fits in a row."""
        return max(width for width in WIDTHS if width <= max(min(length, self.record.width), 1))

    def vector_start(self, vector: str, width: int, length: int) -> str:
        """The first column of a row's vector."""
        start = f"({vector}) * {width}"
        return self.index(start if length % width == 0 else f"min({start}, {length - width})")

    def items(self, extents: Sequence[int], cost: int = 1) -> Iterator[list[str]]:
        """The coordinates of each piece of work, which costs about as much as `cost` vector operations."""
        count, chunk = prod(extents), max(self.record.chunk // max(cost, 1), 1)
        self.work_items = -(-count // chunk)
        first = self.index(f"(int)get_global_id(0) * {chunk}")
        if chunk == 1:
            with self.block(f"if ({first} < {count})"):
                yield self.unravel(first, extents)
        else:
            for item in self.loop(first, self.index(f"min({first} + {chunk}, {count})")):
                yield self.unravel(item, extents)

    def text(self) -> str:
        """The function from its parameters on."""
        parameters, pointers = [], []
        for pointer in self.operands.values():
            name, kind = pointer.text, f"global {c_type(pointer.dtype)} *"
            parameters.append(f"global uchar *{name}_buffer, ulong {name}_offset")
            pointers.append(f"  {kind}{name} = ({kind})({name}_buffer + {name}_offset);")
        return "\n".join([f"({', '.join(parameters)}) {{", *self.declarations, *pointers, *self.lines, "}"])


@dataclass(frozen=True)
class Family:
    """The kernels for some operators. `generate` gives the launches that compute a group."""

    operators: tuple[type[Op], ...]
    generate: Callable[[Group, Machine], list[Kernel]]
    declines: Callable[[Node], str | None] = lambda node: None
