"""`Kernel`: the emitter of one step, which also collects the operands, weights and scratch that the step needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.backends.cpu.emit import Emitter, Index, Pointer, Var, VectorMath
from strop.backends.cpu.emit.values import INDEX
from strop.backends.cpu.program import ALIGNMENT, Packed
from strop.backends.cpu.targets import Target
from strop.graph import Array, Dim, Expr, Node, TensorType, Value
from strop.graph.dims import ceil_div
from strop.passes.patterns import Rule
from strop.plan.fusion import Group


@dataclass(frozen=True)
class Machine:
    """What code is generated for. `threads` may shape work items, but never a result."""

    target: Target
    threads: int = 1


class Kernel(Emitter):
    """The function does the work items from `begin` to `end`; see `strop.backends.cpu.program` for its contract.

    `cycles` is a rough cost of all items on one thread. Kernels with equal code are compiled once, so
    whatever differs from layer to layer is best passed as `weights`.
    """

    def __init__(self, machine: Machine, name: str, *, items: Dim = 1, cycles: Dim = 0) -> None:
        super().__init__()
        self.machine, self.target, self.name = machine, machine.target, name
        self.items, self.cycles = items, cycles
        self.multiply_adds: Dim = 0
        self.is_integer = False
        self.math = VectorMath(self, rounds=self.target.rounds_floats, keeps_nan=self.target.extremes_keep_nan)
        self.begin, self.end = Var(self, "%begin", INDEX), Var(self, "%end", INDEX)
        self.operands: list[Value | Expr] = []
        self.errors: list[str] = []
        self.loop: tuple[int, Value] | None = None
        """So many steps, ending with this one, are repeated until it sets this byte."""
        self.scratch_bytes: Dim = 0
        self._loaded: dict[Value | Expr, str] = {}
        self._numbers: list[int] = []
        self._number_table = Value(TensorType((0,)))
        self._numbers_are_late = False

    def each_item(self) -> Iterator[Index]:
        return iter([0]) if self.items == 1 else self.range(self.begin, self.end)

    def _operand(self, operand: Value | Expr, kind: str) -> str:
        if operand not in self._loaded:
            slot = self.at_entry(f"getelementptr i64, ptr %operands, i64 {len(self.operands)}")
            self._loaded[operand] = self.at_entry(f"load {kind}, ptr {slot}")
            self.operands.append(operand)
        return self._loaded[operand]

    def input(self, value: Value) -> Pointer:
        """A tensor or constant, in C order. A new `Value` serves as a temporary between the steps of one group."""
        return Pointer(self, self._operand(value, "ptr"), value.dtype)

    def output(self, value: Value) -> Pointer:
        """Never overlaps an input."""
        return self.input(value)

    def weights(self, array: Array) -> Pointer:
        """An array that the generator made, aligned."""
        return self.input(Value(TensorType(array.shape, array.dtype), constant=array))

    def packed(self, dtype: DTypeLike, count: int, make: Callable[[], Array]) -> Pointer:
        """Like `weights`, for an array so large that it is made only when it is needed."""
        return self.input(Packed(TensorType((count,), dtype), make=make))

    def size(self, dim: Dim) -> Index:
        """A constant size as it is, and a symbolic one as a run-time value."""
        return Var(self, self._operand(dim, "i64"), INDEX) if isinstance(dim, Expr) else int(dim)

    def scratch(self, dtype: DTypeLike, count: Dim) -> Pointer:
        """Aligned memory of the calling thread's own, holding anything at the start of each call."""
        start = Pointer(self, "%scratch", np.dtype(np.uint8)) + self.size(self.scratch_bytes)
        self.scratch_bytes = self.scratch_bytes + ceil_div(count * np.dtype(dtype).itemsize, ALIGNMENT) * ALIGNMENT
        return start.view(dtype)

    def fail_if(self, condition: Var, message: str) -> None:
        """End the call with a `RunError` that gives the layer and this message."""
        self.errors.append(message)
        with self.when(condition):
            self.leave(self.full(len(self.errors), np.int32))

    @contextmanager
    def late_numbers(self) -> Iterator[None]:
        """Read this block's float32 constants from a table, so that layers which differ only in them share code."""
        outer, self._numbers_are_late = self._numbers_are_late, True
        yield
        self._numbers_are_late = outer

    def full(self, number: Any, dtype: DTypeLike = INDEX, lanes: int = 1) -> Var:
        if not self._numbers_are_late or np.dtype(dtype) != np.float32 or number == 0:
            return super().full(number, dtype, lanes)
        with np.errstate(over="ignore"):
            return self.late_word(int(np.float32(number).view(np.uint32))).splat(lanes)

    def late_word(self, bits: int) -> Var:
        """32 constant bits from the step's table, as a float32."""
        if bits not in self._numbers:
            self._numbers.append(bits)
            self._number_table.constant = np.array(self._numbers, np.uint32).view(np.float32)
            self._number_table.type = TensorType((len(self._numbers),))
        return self.pure(f"load float, {self.input(self._number_table) + self._numbers.index(bits)}", np.dtype("f4"))


def declines_per_axis(node: Node, target: Target) -> str | None:
    """For kernels that decode and encode with one scale."""
    return (
        "no operand may be quantized per axis" if any(x.type.is_per_axis for x in node.inputs + node.outputs) else None
    )


def declines_but_float32(node: Node, target: Target) -> str | None:
    """For kernels that compute in float32 only."""
    is_double = any(value.dtype == np.float64 for value in node.inputs)
    return f"there is no float64 kernel for {node.op.name}" if is_double else declines_per_axis(node, target)


@dataclass(frozen=True)
class Family:
    """The kernels for some operators.

    `generate` gives a group's steps. Where `takes_tail`, the group may have pointwise nodes after its
    head, and the kernel stores its results through an `Epilogue`. No output is ever empty by a constant size.
    """

    operators: tuple[type, ...]
    generate: Callable[[Group, Machine], list[Kernel]]
    declines: Callable[[Node, Target], str | None] = lambda node, target: None
    takes_tail: bool = True
    rules: tuple[Rule, ...] = ()
    """Rewrites into operators that only these kernels know. They run last."""
