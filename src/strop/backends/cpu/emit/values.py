"""Run-time values. Python's operators on them emit instructions; Python's numbers stay compile-time constants."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from strop.backends.cpu.emit.emitter import Emitter

DType: TypeAlias = np.dtype[Any]
BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)

_FLOATS = {2: "half", 4: "float", 8: "double"}
_COMPARISONS = {"lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge", "eq": "oeq", "ne": "une"}


@functools.cache
def type_text(dtype: DType, lanes: int = 1) -> str:
    """bfloat16, which NumPy does not count as a float, is held as its 16 bits."""
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype.kind == "b":
        return "true" if number else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(number) + half) % (2 * half) - half)


@functools.lru_cache(maxsize=1024)
def _mask(picks: tuple[int, ...]) -> str:
    listed = ", ".join(f"i32 {lane if lane >= 0 else 'undef'}" for lane in picks)
    return f"<{len(picks)} x i32> " + (f"<{listed}>" if any(picks) else "zeroinitializer")


class Var:
    """A scalar (one lane) or a vector. Integer `//` and `%` truncate, and must not see a zero divisor."""

    __slots__ = ("dtype", "k", "lanes", "ref", "shifted", "type")
    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to this class.

    def __init__(self, k: Emitter, ref: str, dtype: DType, lanes: int = 1) -> None:
        self.k, self.ref, self.dtype, self.lanes = k, ref, dtype, lanes
        self.type = type_text(dtype, lanes)
        # For an index that is another plus a constant, those two: the constant then folds into addresses.
        self.shifted: tuple[Var, int] | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while code is being generated")

    __hash__ = object.__hash__

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        bits = 1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize
        return f"{f'v{self.lanes}' if self.lanes > 1 else ''}{'f' if self.is_float else 'i'}{bits}"

    def _beside(self, other: Any) -> Sequence[Var]:
        """`Emitter.alike` for two operands, quicker in the common cases."""
        if not isinstance(other, Var):
            return self, self.k.full(other, self.dtype, self.lanes)
        return (self, other) if other.dtype is self.dtype and other.lanes == self.lanes else self.k.alike(self, other)

    def _binary(self, other: Any, signed: str, real: str = "", unsigned: str = "", *, swap: bool = False) -> Var:
        a, b = self._beside(other)
        a, b, kind = (b, a, a.dtype.kind) if swap else (a, b, a.dtype.kind)
        name = real if kind == "f" else (unsigned or signed) if kind == "u" else signed
        return self.k.pure(f"{name} {a.type} {a.ref}, {b.ref}", a.dtype, a.lanes)

    def _is(self, other: Any, number: int) -> bool:
        return not self.is_float and not isinstance(other, Var) and other == number

    def __add__(self, other: Var | float) -> Var:
        if self._is(other, 0):
            return self
        if self.dtype != INDEX or self.lanes > 1 or (isinstance(other, Var) and other.lanes > 1):
            return self._binary(other, "add", "fadd")
        base, shift = self.shifted or (self, 0)
        if isinstance(other, Var):
            other, more = other.shifted or (other, 0)
            return base._binary(other, "add") + (shift + more)
        if (shift := shift + int(other)) == 0:
            return base
        total = base._binary(shift, "add")
        total.shifted = base, shift
        return total

    def __mul__(self, other: Var | float) -> Var:
        if self.shifted and isinstance(other, int):
            return self.shifted[0] * other + self.shifted[1] * other
        return self if self._is(other, 1) else self._binary(other, "mul", "fmul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Var | float) -> Var:
        return self if self._is(other, 0) else self._binary(other, "sub", "fsub")

    def __rsub__(self, other: Var | float) -> Var:
        return self._binary(other, "sub", "fsub", swap=True)

    def __truediv__(self, other: Var | float) -> Var:
        return self._binary(other, "", "fdiv")

    def __rtruediv__(self, other: Var | float) -> Var:
        return self._binary(other, "", "fdiv", swap=True)

    def __floordiv__(self, other: Var | int) -> Var:
        return self if self._is(other, 1) else self._binary(other, "sdiv", "", "udiv")

    def __rfloordiv__(self, other: Var | int) -> Var:
        return self._binary(other, "sdiv", "", "udiv", swap=True)

    def __mod__(self, other: Var | int) -> Var:
        return self._binary(other, "srem", "", "urem")

    def __rmod__(self, other: Var | int) -> Var:
        return self._binary(other, "srem", "", "urem", swap=True)

    def __and__(self, other: Var | int) -> Var:
        return self._binary(other, "and")

    def __or__(self, other: Var | int) -> Var:
        return self._binary(other, "or")

    def __xor__(self, other: Var | int) -> Var:
        return self._binary(other, "xor")

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __lshift__(self, other: Var | int) -> Var:
        return self._binary(other, "shl")

    def __rshift__(self, other: Var | int) -> Var:
        return self._binary(other, "ashr", "", "lshr")

    def __neg__(self) -> Var:
        return self.k.pure(f"fneg {self}", self.dtype, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> Var:
        return self ^ -1

    def _compare(self, other: Any, test: str) -> Var:
        a, b = self._beside(other)
        sign = "" if test in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
        instruction = f"fcmp {_COMPARISONS[test]}" if a.is_float else f"icmp {sign}{test}"
        return self.k.pure(f"{instruction} {a}, {b.ref}", BOOL, a.lanes)

    def __lt__(self, other: Var | float) -> Var:
        return self._compare(other, "lt")

    def __le__(self, other: Var | float) -> Var:
        return self._compare(other, "le")

    def __gt__(self, other: Var | float) -> Var:
        return self._compare(other, "gt")

    def __ge__(self, other: Var | float) -> Var:
        return self._compare(other, "ge")

    def __eq__(self, other: object) -> Var:  # type: ignore[override]
        return self._compare(other, "eq")

    def __ne__(self, other: object) -> Var:  # type: ignore[override]
        return self._compare(other, "ne")

    def to(self, dtype: DTypeLike) -> Var:
        """C's conversion. A float that does not fit the integer type gives any value."""
        new, old = np.dtype(dtype), self.dtype
        if new == old:
            return self
        if new.kind == "b":
            return self != 0
        if self.is_float and new.kind == "f":
            name = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif self.is_float:
            name = "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            if old.itemsize < 4:
                return self.to(np.int32).to(new)
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif old.kind == "b" or new.itemsize > old.itemsize:
            name = "sext" if old.kind == "i" else "zext"
        elif new.itemsize < old.itemsize:
            name = "trunc"
        else:
            return Var(self.k, self.ref, new, self.lanes)
        return self.k.pure(f"{name} {self} to {type_text(new, self.lanes)}", new, self.lanes)

    def view(self, dtype: DTypeLike) -> Var:
        """The same bits as another dtype, in as many lanes as they fill."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        if type_text(new, lanes) == self.type:
            return Var(self.k, self.ref, new, lanes)
        return self.k.pure(f"bitcast {self} to {type_text(new, lanes)}", new, lanes)

    def shuffle(self, lanes: Iterable[int], other: Var | None = None) -> Var:
        """The listed lanes of this vector followed by `other`; -1 for one that does not matter."""
        picks = tuple(lanes)
        if picks == tuple(range(self.lanes)):
            return self
        k, element = self.k, type_text(self.dtype)
        if len(picks) == 1:
            source = self if picks[0] < self.lanes or other is None else other
            lane = picks[0] % self.lanes
            return source if self.lanes == 1 else k.pure(f"extractelement {source}, i32 {lane}", self.dtype)
        kind = f"<{self.lanes} x {element}>"
        first, second = (
            "undef"
            if part is None
            else k.pure(f"insertelement {kind} undef, {part}, i32 0", self.dtype).ref
            if self.lanes == 1
            else part.ref
            for part in (self, other)
        )
        return k.pure(f"shufflevector {kind} {first}, {kind} {second}, {_mask(picks)}", self.dtype, len(picks))

    def part(self, start: int, count: int = 1) -> Var:
        """`count` lanes from `start`. Any past the end hold any value."""
        stop = min(start + count, max(self.lanes, start))
        return self.shuffle((*range(start, stop), *(-1,) * (start + count - stop)))

    def splat(self, lanes: int) -> Var:
        """This value repeated to fill `lanes` lanes."""
        return self.shuffle((tuple(range(self.lanes)) * -(-lanes // self.lanes))[:lanes])


Index: TypeAlias = int | Var


@dataclass(slots=True, unsafe_hash=True)  # Never changed; a frozen one is slow to make.
class Pointer:
    """The address of an element. Adding to it counts elements; constant offsets cost no instruction."""

    k: Emitter
    base: str
    dtype: DType
    offset: int = 0
    """In bytes."""

    def __add__(self, elements: Index) -> Pointer:
        if not isinstance(elements, Var):
            return Pointer(self.k, self.base, self.dtype, self.offset + int(elements) * self.dtype.itemsize)
        if elements.shifted:
            return self + elements.shifted[0] + elements.shifted[1]
        text = f"getelementptr i{8 * self.dtype.itemsize}, ptr {self.base}, {elements.to(INDEX)}"
        return Pointer(self.k, self.k.pure(text, INDEX).ref, self.dtype, self.offset)

    def __sub__(self, elements: Index) -> Pointer:
        return self + -elements

    def __str__(self) -> str:
        return f"ptr {self.ref}"

    @property
    def ref(self) -> str:
        if not self.offset:
            return self.base
        return self.k.pure(f"getelementptr i8, ptr {self.base}, i64 {self.offset}", INDEX).ref

    def view(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.k, self.base, np.dtype(dtype), self.offset)

    def load(self, lanes: int = 1, count: Index | None = None) -> Var:
        """A vector of which only the first `count` lanes are read; the others hold any value.

        A run-time `count` makes a masked load, which is large and slow where the processor has none for the dtype.
        """
        if self.dtype.kind == "b":
            return self.view(np.uint8).load(lanes, count) != 0
        if isinstance(count, Var) and lanes > 1:
            zeros = self.k.full(0, self.dtype, lanes)
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            return self.k.call(name, zeros, self, self.k.first_lanes(count, lanes), zeros, pure=False)
        read = count if isinstance(count, int) else lanes
        if not read:
            return self.k.full(0, self.dtype, lanes)
        return self.k.define(f"load {type_text(self.dtype, read)}, {self}, align 1", self.dtype, read).part(0, lanes)

    def store(self, value: Var, count: Index | None = None) -> None:
        """Write the first `count` lanes, or all."""
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        if isinstance(count, int) and not count:
            return
        value = value.to(np.uint8) if value.dtype.kind == "b" else value
        if isinstance(count, Var) and value.lanes > 1:
            mask = self.k.first_lanes(count, value.lanes)
            self.k.call_void(f"llvm.masked.store.{value.suffix}.p0", value, self, mask)
        else:
            self.k.do(f"store {value.part(0, count) if isinstance(count, int) else value}, {self}, align 1")

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in the cache of that level. Any address is safe."""
        flags = (self.k.full(number, np.int32) for number in (0, 4 - level, 1))
        self.k.call_void("llvm.prefetch.p0", self, *flags)
