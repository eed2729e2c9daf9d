"""Making ONNX nodes. An `Emitter` is also a set of primitives for elementwise formulas and recurrent cells."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, helper

from strop.formats.onnx.converters.elementwise import UNARY
from strop.graph import Array, Dim, Encoding, Expr, Shape, UnsupportedError
from strop.graph.dims import Call, Symbol, bounds, is_static

UNARY_KINDS = {function: kind for kind, function in UNARY.items() if "." not in kind and kind != "Log1p"}
_PREDICATES = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN")


def type_code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _operator(kind: str, *, swapped: bool = False) -> Callable[[Term, Any], Term]:
    def method(self: Term, other: Any) -> Term:
        prefix = "Bitwise" if kind in ("And", "Or", "Xor") and self.dtype != np.bool_ else ""
        return self.emitter.math(prefix + kind, *((other, self) if swapped else (self, other)))

    return method


@dataclass(eq=False)
class Term:
    """A tensor of the file being written, with Python's operators."""

    file: Names
    name: str
    dtype: np.dtype[Any]

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")
    __array_ufunc__ = None

    @property
    def emitter(self) -> Emitter:
        return self.file.current

    def __eq__(self, other: object) -> Any:
        return self.emitter.math("Equal", self, other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __neg__(self) -> Term:
        return self.emitter.math("Neg", self)

    def __invert__(self) -> Term:
        return self.emitter.math("Not" if self.dtype == np.bool_ else "BitwiseNot", self)


class Names:
    """What a file's graphs share: names, constants, and the emitter that is `current`."""

    current: Emitter

    def __init__(self, reserved: Iterable[str]) -> None:
        self._uses = Counter(set(reserved))
        self.constants: dict[str, Array] = {}
        self._small: dict[tuple[Any, ...], Term] = {}

    def fresh(self, hint: str) -> str:
        name = hint
        while self._uses[name]:
            self._uses[hint] += 1
            name = f"{hint}_{self._uses[hint]}"
        self._uses[name] += 1
        return name

    def constant(self, array: Array, hint: str = "") -> Term:
        key = array.dtype, array.shape, array.tobytes() if array.size <= 16 else object()
        if key not in self._small:
            self._small[key] = Term(self, self.fresh(hint or "constant"), array.dtype)
            self.constants[self._small[key].name] = array
        return self._small[key]


class Emitter:
    """The nodes of one graph. A subgraph's emitter knows the sizes that its `outer` one does."""

    def __init__(self, file: Names, outer: Emitter | None = None) -> None:
        self.file, file.current = file, self
        self.nodes: list[NodeProto] = []
        self.label = ""
        self._axes: ChainMap[Dim, tuple[Term, int | None]] = ChainMap({}, *outer._axes.maps if outer else ())
        self._sizes: dict[Dim, Term] = {}

    def constant(self, data: Any, dtype: DTypeLike | None = None) -> Term:
        return self.file.constant(np.asarray(data, dtype))

    def node(self, kind: str, inputs: Sequence[Any], dtypes: Sequence[DTypeLike], **attributes: Any) -> list[Term]:
        """An input that is not a `Term` or None becomes an int64 constant."""
        terms = [x if x is None or isinstance(x, Term) else self.constant(x, np.int64) for x in inputs]
        name = self.file.fresh(f"{self.label}/{kind}" if self.label else kind)
        outputs = [Term(self.file, self.file.fresh(f"{name}:{at}"), np.dtype(dtype)) for at, dtype in enumerate(dtypes)]
        names = ["" if term is None else term.name for term in terms]
        self.nodes.append(helper.make_node(kind, names, [term.name for term in outputs], name, **attributes))
        return outputs

    def op(self, kind: str, *inputs: Any, dtype: DTypeLike | None = None, **attributes: Any) -> Term:
        """A node whose one output has the first input's dtype, unless given another."""
        return self.node(kind, inputs, [inputs[0].dtype if dtype is None else dtype], **attributes)[0]

    def math(self, kind: str, *operands: Any, **attributes: Any) -> Term:
        """A node whose operands share a dtype, which numbers among them take."""
        dtype = next(x.dtype for x in operands if isinstance(x, Term))
        terms = [x if isinstance(x, Term) else self.constant(x, dtype) for x in operands]
        return self.op(kind, *terms, dtype=np.bool_ if kind in _PREDICATES else dtype, **attributes)

    def bind(self, shape: Shape, tensor: Term) -> None:
        """Note the sizes that can be read off a tensor."""
        for axis, size in enumerate(shape):
            if isinstance(size, Expr) and size.name:
                self._axes[size] = tensor, axis

    def define(self, symbol: Expr, vector: Term) -> None:
        self._axes[symbol] = vector, None

    def size(self, size: Dim) -> Term:
        """An int64 vector of one element."""
        if not isinstance(size, Expr):
            return self.constant([size], np.int64)
        if size not in self._sizes:
            if size in self._axes:
                tensor, axis = self._axes[size]
                found = tensor if axis is None else self.op("Shape", tensor, dtype=np.int64, start=axis, end=axis + 1)
            elif size.name:
                raise UnsupportedError(f"no input has the size {size}")
            else:
                found = functools.reduce(Term.__add__, (self._product(*term) for term in size.terms.items()))
            self._sizes[size] = found
        return self._sizes[size]

    def _product(self, atoms: Sequence[Symbol | Call], factor: int) -> Term:
        factors = [self._call(atom) if isinstance(atom, Call) else self.size(Expr({(atom,): 1})) for atom in atoms]
        return functools.reduce(Term.__mul__, factors if factors and factor == 1 else [*factors, self.size(factor)])

    def _call(self, call: Call) -> Term:
        left, right = self.size(call.left), self.size(call.right)
        if call.function != "floordiv":
            return self.math(call.function.title(), left, right)
        if bounds(call.right)[0] == 0:
            right = self.maximum(right, 1)
        is_positive = min(bounds(call.left)[0], bounds(call.right)[0]) >= 0
        return (left if is_positive else left - self.math("Mod", left, right)) / right

    def sizes(self, sizes: Iterable[Dim]) -> Term:
        sizes = list(sizes)
        if is_static(sizes):
            return self.constant(sizes, np.int64)
        return self.size(sizes[0]) if len(sizes) == 1 else self.op("Concat", *map(self.size, sizes), axis=0)

    def reshape(self, x: Term, shape: Iterable[Dim]) -> Term:
        sizes = list(shape)
        may_be_empty = any(bounds(size)[0] <= 0 for size in sizes)
        return self.op("Reshape", x, self.sizes(sizes), allowzero=1 if may_be_empty else None)

    def scalar(self, size: Dim, dtype: DTypeLike = np.int64) -> Term:
        return (
            self.cast(self.reshape(self.size(size), ()), dtype)
            if isinstance(size, Expr)
            else self.constant(size, dtype)
        )

    def iota(self, length: Dim, dtype: DTypeLike) -> Term:
        return self.cast(self.op("Range", 0, self.scalar(length), 1, dtype=np.int64), dtype)

    def pad(self, x: Term, pads: Sequence[tuple[Dim, Dim]], fill: Any = 0, mode: str = "constant") -> Term:
        amounts = self.sizes(pair[side] for side in (0, 1) for pair in pads)
        return self.op("Pad", x, amounts, fill if isinstance(fill, Term) else self.constant(fill, x.dtype), mode=mode)

    def __getattr__(self, function: str) -> Callable[[Term], Term]:
        if function not in UNARY_KINDS:
            raise UnsupportedError(f"ONNX has no function {function!r}")
        return functools.partial(self.math, UNARY_KINDS[function])

    def cast(self, x: Term, dtype: DTypeLike) -> Term:
        target = np.dtype(dtype)
        if self.is_float(x) and target.kind in "iu" and target.itemsize < 4:  # ONNX does not saturate.
            x = self.math("Clip", self.where(x == x, x, 0), *Encoding(target).code_range)
        return x if x.dtype == target else self.op("Cast", x, dtype=target, to=type_code(target))

    def is_float(self, x: Term) -> bool:
        return x.dtype.kind == "f"

    def full(self, like: Term, number: float) -> Term:
        return self.constant(number, like.dtype)

    def where(self, condition: Term, x: Any, y: Any) -> Term:
        dtype = x.dtype if isinstance(x, Term) else y.dtype
        choices = (item if isinstance(item, Term) else self.constant(item, dtype) for item in (x, y))
        return self.op("Where", condition, *choices, dtype=dtype)

    def minimum(self, x: Any, y: Any) -> Term:
        return self.math("Min", x, y)

    def maximum(self, x: Any, y: Any) -> Term:
        return self.math("Max", x, y)

    def divide(self, x: Term, y: Term) -> Term:
        return x / y

    def remainder(self, x: Term, y: Term) -> Term:
        return self.math("Mod", x, y, fmod=1) if self.is_float(x) else x - x / y * y

    def pow(self, x: Term, y: Term) -> Term:
        return self.math("Pow", x, y)

    def trunc(self, x: Term) -> Term:
        return self.where(x < 0, self.ceil(x), self.floor(x))

    def log1p(self, x: Term) -> Term:
        return self.log(x + 1)

    def atan2(self, y: Term, x: Term) -> Term:
        turn = self.where(y < 0, self.full(y, -np.pi), np.pi)
        angle = self.where((y == 0) & (x == 0), 0, self.atan(y / x))
        return self.where(x < 0, angle + turn, angle)
