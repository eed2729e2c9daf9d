"""What every operator supplies: attributes, a type rule and a meaning in NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from strop.graph.dims import Bindings, Dim, Expr, substitute
from strop.graph.errors import Undecided
from strop.graph.types import Array, TensorType

if TYPE_CHECKING:
    from strop.graph.graph import Graph, Node


@dataclasses.dataclass(frozen=True)
class Op:
    """An operator is a frozen dataclass whose fields are its attributes; these may hold symbolic sizes.

    It is defined once, on real numbers: `infer` and `reference` see quantized and half-precision
    tensors as float32, and the node's output types say how results are stored. An operator that
    only `moves_data` sees the stored codes instead.
    """

    moves_data: ClassVar[bool] = False
    is_pure: ClassVar[bool] = True
    """False if equal inputs may give different results, so that it must be neither folded nor merged."""

    def infer(self, *inputs: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """The outputs' types from the inputs'. Raises `ModelError` where they do not fit."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **_: Any) -> Array | tuple[Array, ...]:
        """The outputs from the input arrays. Symbolic attributes have been replaced by integers."""
        raise NotImplementedError

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        """Stored outputs from stored inputs. Overridden only by an operator with an integer form of its own."""
        if not self.moves_data:
            arrays = [value.encoding.decode(array) for value, array in zip(node.inputs, arrays, strict=True)]
        results = self.reference(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        pairs = zip(node.outputs, results, strict=True)
        return [np.asarray(array, out.dtype) if self.moves_data else out.encoding.encode(array) for out, array in pairs]

    def symbolic(self, *inputs: Array) -> Array:
        """`reference` for shape arithmetic, where the arrays may hold symbolic sizes."""
        if not self.moves_data or any(array.dtype == object for array in inputs[1:]):
            raise Undecided(f"{self.name} has no symbolic form")
        return np.asarray(self.reference(*inputs))

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def defines(self) -> tuple[Expr, ...]:
        """Symbols whose values this operator's data decide; by default they are read off its outputs' shapes."""
        return ()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return ()

    def with_subgraphs(self, subgraphs: Sequence[Graph]) -> Self:
        return self

    def symbolic_attributes(self) -> Iterator[Expr]:
        pending = [getattr(self, field.name) for field in dataclasses.fields(self)]
        while pending:
            item = pending.pop()
            if isinstance(item, Expr):
                yield item
            elif isinstance(item, tuple):
                pending.extend(item)

    def substitute(self, values: Mapping[str, Dim]) -> Self:
        """This operator with the named symbols replaced in its attributes, other than those it defines."""

        def replaced(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(replaced, item))
            return substitute(item, values) if isinstance(item, Expr) and item not in self.defines else item

        if not values or not any(self.symbolic_attributes()):
            return self
        fields = dataclasses.fields(self)
        return dataclasses.replace(self, **{field.name: replaced(getattr(self, field.name)) for field in fields})
