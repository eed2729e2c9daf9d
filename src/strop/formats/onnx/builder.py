"""The `Builder` that converters work with, and the values that are not plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from strop.formats.base import contents
from strop.formats.onnx.arithmetic import Tracer, is_small
from strop.graph import Dim, Graph, ModelError, TensorType, Value
from strop.graph.conditions import Condition
from strop.graph.dims import bounds, evaluate, symbols_of
from strop.graph.verify import check_parts
from strop.ops import Builder
from strop.ops.assembler import known
from strop.ops.elementwise import Elementwise

_USUAL_SIZE = 256


class TensorList(Value):
    """An ONNX sequence. It exists only while the model is read, so its length must be known then."""

    def __init__(self, items: Iterable[Value]) -> None:
        super().__init__(TensorType(()))
        self.items = list(items)


class Nothing(Value):
    """An ONNX optional that is empty. One that is not is just its element."""

    def __init__(self) -> None:
        super().__init__(TensorType(()))


@runtime_checkable
class Body(Protocol):
    """A graph attribute."""

    def __call__(self, g: OnnxBuilder, inputs: Sequence[Value]) -> list[Value]:
        """Add its nodes to the current builder or to one inside that, and give its outputs."""


class OnnxBuilder(Builder):
    """Builds the main graph, or a branch or loop body of its `parent`.

    While a node is converted, `opset` is its domain's version and `wanted` tells which outputs it has.
    `would_fail` tells whether the rest of its graph would be invalid if those outputs were the given ones.
    """

    def __init__(self, parent: OnnxBuilder | None = None) -> None:
        super().__init__()
        self.parent = parent
        self.root: OnnxBuilder = parent.root if parent else self
        self.captures: dict[Value, Value] = {}
        self.opset = 0
        self.wanted: Sequence[bool] = ()
        self.would_fail: Callable[[Sequence[Value]], bool] = lambda outputs: False
        self._tracer = Tracer()
        self._lengths: dict[tuple[Value, bool], tuple[Dim, ...]] = {}

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def capture(self, outer: Value) -> Value:
        """A value of the parent's, for use here."""
        if isinstance(outer, TensorList):
            return TensorList(map(self.capture, outer.items))
        if outer.constant is not None or isinstance(outer, Nothing):
            return outer
        if (sizes := known(outer)) is not None:
            return self.sizes(sizes, outer.dtype)
        node = outer.producer
        if node and node.op == Elementwise("identity") and node.inputs[0].constant is not None:
            return self.convert(node.inputs[0], outer.encoding)  # Quantized weights stay visible.
        return self.captures.setdefault(outer, Value(outer.type, outer.name))

    def reach(self, value: Value, owner: OnnxBuilder) -> Value:
        """A value of this builder's or of any around it, for use here."""
        return value if owner is self or self.parent is None else self.capture(self.parent.reach(value, owner))

    def partly_known(self, value: Value) -> list[Dim | None]:
        """The elements of an integer tensor, with None for those that depend on data."""
        if value.dtype.kind not in "iub":
            raise ModelError(f"sizes must be integers, got {value.type}")
        if (elements := known(value)) is None:
            check_parts(int(value.type.size))
            elements = self._tracer.trace(value) if is_small(value) else np.full(int(value.type.size), None)
        return list(elements.ravel().tolist())

    def folded(self, value: Value) -> Value:
        """An integer or bool tensor as sizes, if all of its elements are known."""
        if value.encoding.is_real or known(value) is not None or not is_small(value):
            return value
        elements = self._tracer.trace(value)
        return value if any(element is None for element in elements.flat) else self.sizes(elements, value.dtype)

    def lengths(self, value: Value, *, signed: bool = False, source: Value | None = None) -> tuple[Dim, ...]:
        """Like `dims`, but only the elements that depend on data become symbols. They are read from any `source`."""
        key = source or value, signed
        if key not in self._lengths:
            elements = self.partly_known(value)
            unknown = [at for at, element in enumerate(elements) if element is None]
            vector = self.reshape(source or value, [-1]) if unknown else value
            if 0 < len(unknown) < len(elements):
                vector = self.gather(vector, self.constant(unknown))
            symbols = iter(self.dims(vector, signed=signed) if unknown else ())
            self._lengths[key] = tuple(next(symbols) if element is None else element for element in elements)
        return self._lengths[key]

    def length(self, value: Value, *, signed: bool = False) -> Dim:
        if value.type.size != 1:
            raise ModelError(f"one number is needed, got {value.type}")
        return self.lengths(value, signed=signed)[0]

    def integers(self, value: Value | None, what: str) -> list[int]:
        """An input that acts as an attribute. An absent one is empty."""
        if value is None or value.type.size == 0:
            return []
        if value.dtype.kind not in "iub":
            raise ModelError(f"{what} must be integers, got {value.type}")
        return list(contents(self.folded(value), what).ravel().tolist())

    def depends_on_data(self, *sizes: Dim) -> bool:
        """Whether these sizes need more than the shapes of the model's inputs."""
        given = symbols_of(size for value in self.root.inputs.values() for size in value.shape)
        return not symbols_of(sizes) <= given

    def guess(self, left: Dim, right: Dim, *, exact: bool = False) -> None:
        """Assume `left >= right`, or equality. A call that breaks this has the model read again for its shapes."""
        self.root.conditions.setdefault(Condition(left, right, exact, "a size"))

    def allow_stretching(self) -> None:
        """Have the model read again when an input's size is 1 and broadcasts, where no check at the call would tell.

        Those are the sizes broadcast in a subgraph, and those broadcast against a size that depends on data.
        """
        for condition in [condition for condition in self.conditions if "broadcast" in condition.what]:
            given = [side for side in (condition.left, condition.right) if not self.depends_on_data(side)]
            if len(given) == 2:
                self.guess(*given, exact=True)
            elif given and bounds(given[0])[0] <= 1 < bounds(given[0])[1]:
                self.guess(given[0], 2)

    def build(self, outputs: Value | Sequence[Value] | Mapping[str, Value]) -> Graph:
        self.allow_stretching()
        return super().build(outputs)

    def is_negative(self, size: Dim) -> bool | None:
        """Proven, or guessed from large inputs; None if data decide."""
        low, high = bounds(size)
        if low >= 0 or high < 0:
            return high < 0
        if self.depends_on_data(size):
            return None
        negative = evaluate(size, dict.fromkeys(symbols_of([size]), _USUAL_SIZE)) < 0
        self.guess(-size - 1 if negative else size, 0)
        return negative
