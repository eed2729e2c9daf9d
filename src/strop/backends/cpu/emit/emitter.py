"""`Emitter` writes one function. Its loops are Python's `for` statements, and its branches `with` blocks.

The code is in SSA form from the start and LLVM runs no optimization passes on it, so a generator
must hoist, unroll and vectorize by itself. Repeated pure instructions are emitted once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.backends.cpu.emit.values import BOOL, INDEX, DType, Index, Pointer, Var, literal, type_text


def _typed(value: Var | Pointer) -> str:
    return "ptr" if isinstance(value, Pointer) else value.type


def _renamed(value: Any, ref: str) -> Any:
    if isinstance(value, Pointer):
        return replace(value, base=ref, offset=0)
    return Var(value.k, ref, value.dtype, value.lanes)


class Emitter:
    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self._entry: list[str] = []
        self._lines: list[str] = ["body:"]
        self._block = "body"
        self._count = 0
        self._known: dict[str, str] = {}

    def body(self) -> str:
        """The function's blocks, for the caller to end with a return."""
        return "\n".join(["entry:", *self._entry, "br label %body", *self._lines])

    # Instructions

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def define(self, instruction: str, dtype: DType, lanes: int = 1) -> Var:
        self._count += 1
        ref = f"%v{self._count}"
        self._lines.append(f"{ref} = {instruction}")
        return Var(self, ref, dtype, lanes)

    def pure(self, instruction: str, dtype: DType, lanes: int = 1) -> Var:
        """Like `define`, for an instruction whose result depends on nothing but its operands."""
        if (ref := self._known.get(instruction)) is not None:
            return Var(self, ref, dtype, lanes)
        result = self.define(instruction, dtype, lanes)
        self._known[instruction] = result.ref
        return result

    def at_entry(self, instruction: str) -> str:
        """Emit an instruction at the function's start, and return its result's name."""
        ref = self._fresh("%v")
        self._entry.append(f"{ref} = {instruction}")
        return ref

    def _call_text(self, name: str, result: str, arguments: Sequence[Var | Pointer]) -> str:
        self.declarations.add(f"declare {result} @{name}({', '.join(map(_typed, arguments))})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, like: Var, *arguments: Var | Pointer, pure: bool = True) -> Var:
        """Call an intrinsic whose result has the type of `like`."""
        emit = self.pure if pure else self.define
        return emit(self._call_text(name, like.type, arguments), like.dtype, like.lanes)

    def call_void(self, name: str, *arguments: Var | Pointer) -> None:
        self.do(self._call_text(name, "void", arguments))

    def intrinsic(self, name: str, *operands: Var | float) -> Var:
        """An `llvm.NAME` whose operands and result are all of one type."""
        alike = self.alike(*operands)
        return self.call(f"llvm.{name}.{alike[0].suffix}", alike[0], *alike)

    # Values

    def full(self, number: Any, dtype: DTypeLike = INDEX, lanes: int = 1) -> Var:
        dtype = np.dtype(dtype)
        text = literal(number, dtype)
        return Var(self, text if lanes == 1 else f"splat ({type_text(dtype)} {text})", dtype, lanes)

    def vector(self, numbers: Iterable[Any], dtype: DTypeLike) -> Var:
        dtype = np.dtype(dtype)
        texts = [literal(number, dtype) for number in numbers]
        listed = ", ".join(f"{type_text(dtype)} {text}" for text in texts)
        return Var(self, texts[0] if len(texts) == 1 else f"<{listed}>", dtype, len(texts))

    def index(self, value: Index) -> Var:
        return value if isinstance(value, Var) else self.full(value)

    def alike(self, *operands: Any) -> list[Var]:
        """The operands in one type: numbers take the dtype of the `Var`s, and scalars are repeated."""
        variables = [operand for operand in operands if isinstance(operand, Var)]
        dtype, lanes = variables[0].dtype, max(variable.lanes for variable in variables)
        assert all(variable.dtype == dtype for variable in variables), [variable.dtype for variable in variables]
        return [
            self.full(operand, dtype, lanes)
            if not isinstance(operand, Var)
            else operand
            if operand.lanes == lanes
            else operand.splat(lanes)
            for operand in operands
        ]

    def concat(self, parts: Sequence[Var]) -> Var:
        if len(parts) == 1:
            return parts[0]
        middle = 1 << (len(parts) - 1).bit_length() - 1
        low, high = self.concat(parts[:middle]), self.concat(parts[middle:])
        width = max(low.lanes, high.lanes)
        return low.part(0, width).shuffle([*range(low.lanes), *range(width, width + high.lanes)], high.part(0, width))

    def first_lanes(self, count: Var, lanes: int) -> Var:
        return self.vector(range(lanes), np.int32) < self.min(count, lanes).to(np.int32)

    def select(self, condition: Var | bool, a: Any, b: Any) -> Any:
        """`a if condition else b`, for numbers, `Var`s or pointers."""
        if not isinstance(condition, Var):
            return a if condition else b
        if isinstance(a, Pointer):
            return _renamed(a, self.pure(f"select {condition}, {a}, {b}", INDEX).ref)
        a, b = self.alike(a if isinstance(a, Var) or isinstance(b, Var) else self.full(a), b)
        if condition.lanes > a.lanes:
            a, b = a.splat(condition.lanes), b.splat(condition.lanes)
        return self.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def _extreme(self, name: str, a: Any, b: Any) -> Any:
        if not isinstance(a, Var) and not isinstance(b, Var):
            return min(a, b) if name == "min" else max(a, b)
        a, b = self.alike(a, b)
        if a.is_float:
            return self.select(b < a if name == "min" else b > a, b, a)
        return self.intrinsic(f"{'s' if a.dtype.kind == 'i' else 'u'}{name}", a, b)

    def min(self, a: Any, b: Any) -> Any:
        """For numbers or `Var`s. Where either is NaN, the result is `a`."""
        return self._extreme("min", a, b)

    def max(self, a: Any, b: Any) -> Any:
        """For numbers or `Var`s. Where either is NaN, the result is `a`."""
        return self._extreme("max", a, b)

    def fma(self, a: Var | float, b: Var | float, addend: Var | float) -> Var:
        """`a * b + addend`, with one rounding where the processor can."""
        return self.intrinsic("fmuladd", a, b, addend)

    def divmod(self, a: Index, b: Index) -> tuple[Index, Index]:
        """For indices that are not negative and fit 32 bits, which divide faster. A zero divisor counts as 1."""
        if isinstance(b, int) and (b <= 1 or isinstance(a, int)):
            return (a, 0) if b <= 1 or isinstance(a, Var) else divmod(a, b)
        divisor = self.max(b, 1).to(np.uint32) if isinstance(b, Var) else b
        quotient = (self.index(a).to(np.uint32) // divisor).to(INDEX)
        return quotient, a - quotient * b

    def fold(self, vector: Var, combine: Any) -> Var:
        """Combine all lanes, a power of two of them, into a scalar."""
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = combine(vector.part(0, half), vector.part(half, half))
        return vector

    def pin(self, vectors: Sequence[Var], constraint: str) -> list[Var]:
        """The same vectors, computed in registers of this class before any later load is made."""
        if len(vectors) == 1:
            (x,) = vectors
            return [self.define(f'call {x.type} asm sideeffect "", "={constraint},0"({x})', x.dtype, x.lanes)]
        record = "{" + ", ".join(x.type for x in vectors) + "}"
        constraints = ",".join([f"={constraint}"] * len(vectors) + [str(at) for at in range(len(vectors))])
        held = self.define(f'call {record} asm sideeffect "", "{constraints}"({", ".join(map(str, vectors))})', INDEX)
        return [
            self.define(f"extractvalue {record} {held.ref}, {at}", x.dtype, x.lanes) for at, x in enumerate(vectors)
        ]

    def local(self, dtype: DTypeLike, count: int) -> Pointer:
        """A small array on the stack."""
        dtype = np.dtype(dtype)
        return Pointer(self, self.at_entry(f"alloca [{count * dtype.itemsize} x i8], align 64"), dtype)

    # Control flow

    def _start(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _forget(self, kept: int) -> None:
        """What a block computed cannot be reused after it."""
        while len(self._known) > kept:
            self._known.popitem()

    def _merge(
        self, carry: list[Any], skipped: Sequence[str], skipping: str, taken: Sequence[str], taking: str
    ) -> None:
        for slot, value in enumerate(carry):
            phi = f"phi {_typed(value)} [{skipped[slot]}, %{skipping}], [{taken[slot]}, %{taking}]"
            carry[slot] = _renamed(value, self.define(phi, INDEX).ref)

    def _refs(self, carry: list[Any]) -> list[str]:
        carry[:] = [self.full(value) if isinstance(value, int) else value for value in carry]
        return [value.ref for value in carry]

    @contextmanager
    def when(self, condition: Var | bool, carry: list[Any] | None = None) -> Iterator[None]:
        """Run the block only if the condition holds. It may replace the items of `carry`."""
        if condition is True:
            yield
            return
        carry = [] if carry is None else carry
        test = condition if isinstance(condition, Var) else self.full(condition, BOOL)
        inside, after, initial, before = self._fresh("then"), self._fresh("end"), self._refs(carry), self._block
        self.do(f"br {test}, label %{inside}, label %{after}")
        self._start(inside)
        known = len(self._known)
        yield
        final, last = self._refs(carry), self._block
        self._forget(known)
        self.do(f"br label %{after}")
        self._start(after)
        self._merge(carry, initial, before, final, last)

    def range(
        self,
        start: Index,
        stop: Index | None = None,
        step: Index = 1,
        carry: list[Any] | None = None,
        goes_on: Callable[[], Var] | None = None,
    ) -> Iterator[Index]:
        """A run-time loop with a positive step, whose body is generated once. The body must not `break`.

        The items of `carry` (`Var`s or pointers) pass from one iteration to the next: the body replaces
        them, and after the loop the list holds their last values. A loop known to run once is not a loop.
        `goes_on` is asked after each iteration, and may end the loop early.
        """
        start, stop = (0, start) if stop is None else (start, stop)
        if isinstance(start, int) and isinstance(stop, int):
            if stop <= start:
                return
            if stop - start <= (step if isinstance(step, int) else 1):
                yield start
                return
        carry = [] if carry is None else carry
        with self.when(start < stop, carry):
            loop, after, initial, before = self._fresh("loop"), self._fresh("end"), self._refs(carry), self._block
            self.do(f"br label %{loop}")
            self._start(loop)
            phis = len(self._lines)
            counter = Var(self, self._fresh("%i"), INDEX)
            carried = carry[:] = [_renamed(value, self._fresh("%c")) for value in carry]
            known = len(self._known)
            yield counter
            following = counter + step
            again = (following < stop) & goes_on() if goes_on else following < stop
            final, last = self._refs(carry), self._block
            self._forget(known)
            self._lines[phis:phis] = [
                f"{value.ref} = phi {_typed(value)} [{first}, %{before}], [{later}, %{last}]"
                for value, first, later in zip(
                    [counter, *carried], [self.index(start).ref, *initial], [following.ref, *final], strict=True
                )
            ]
            self.do(f"br {again}, label %{loop}, label %{after}")
            self._start(after)

    def repeat(self, condition: Callable[[], Var], carry: list[Any]) -> Iterator[Index]:
        """A `while` loop. `condition` reads the items of `carry`."""
        return self.range(self.select(condition(), 2**62, 0), carry=carry, goes_on=condition)

    def tiles(self, extent: Index, size: int, carry: list[Any] | None = None) -> Iterator[tuple[Index, int]]:
        """`(start, count)` of whole tiles and then of the rest: in one piece if that is constant, else one by one."""
        whole = extent - extent % size if size > 1 else extent
        for start in self.range(0, whole, size, carry):
            yield start, size
        if isinstance(extent, Var) and size > 1:
            for start in self.range(whole, extent, 1, carry):
                yield start, 1
        elif isinstance(extent, int) and extent % size:
            yield whole, extent % size

    def leave(self, result: Var) -> None:
        """Return from the function here."""
        self.do(f"ret {result}")
        self._start(self._fresh("unreached"))


def module_text(functions: Iterable[str], declarations: Iterable[str]) -> str:
    return "\n".join([*sorted(set(declarations)), *functions])
