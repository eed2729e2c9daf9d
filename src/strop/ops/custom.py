"""Operators that Strop does not define, and the way for users to give them a meaning in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, overload

import numpy as np

from strop.graph import Array, Bindings, InputError, Node, Op, RunError, TensorType, UnsupportedError, Value
from strop.graph.dims import evaluate, substitute
from strop.ops.builder import Builder

Function = TypeVar("Function", bound=Callable[..., Any])
TypeRule = Callable[..., TensorType | Sequence[TensorType]]


@dataclass(frozen=True)
class _Meaning:
    function: Callable[..., Any]
    infer: TypeRule | None


_registered: dict[str, _Meaning] = {}


@overload
def register_op(name: str, function: Function, *, infer: TypeRule | None = None) -> Function: ...
@overload
def register_op(name: str, *, infer: TypeRule | None = None) -> Callable[[Function], Function]: ...
def register_op(name: str, function: Callable[..., Any] | None = None, *, infer: TypeRule | None = None) -> Any:
    """Give the operator `name` a meaning: `function(*arrays, **attributes)` returns an array or a tuple of them.

    Without `function` this is a decorator. Quantized and half-precision tensors are passed and returned
    as real numbers. `infer(*types, **attributes)` gives the outputs' `TensorType`s; without it they are
    what the file declares, or else the first input's. Register an operator before reading its model.
    """
    if function is None:
        return lambda decorated: register_op(name, decorated, infer=infer)
    _registered[name] = _Meaning(function, infer)
    return function


def is_registered(name: str) -> bool:
    return name in _registered


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """The operator registered as `kind`, which is looked up when it runs. Arm NN calls this a StandIn."""

    kind: str
    outputs: tuple[TensorType, ...]
    attributes: Mapping[str, Any]
    is_pure = False

    # Attributes may be arrays, and a function may keep state, so no two uses are the same.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs

    def substitute(self, values: Mapping[str, Any]) -> Self:
        outputs = (tensor.with_shape(substitute(size, values) for size in tensor.shape) for tensor in self.outputs)
        return replace(self, outputs=tuple(outputs))

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        if self.kind not in _registered:
            raise UnsupportedError(
                f"it has no meaning yet; give it one with strop.register_op({self.kind!r}, function)"
            )
        # Copies, because the function may keep or change them, and the originals are weights or reused buffers.
        reals = [np.array(value.encoding.decode(array)) for value, array in zip(node.inputs, arrays, strict=True)]
        returned = _registered[self.kind].function(*reals, **self.attributes)
        results = returned if isinstance(returned, tuple) else (returned,)
        shapes = [np.shape(result) for result in results]
        expected = [tuple(evaluate(size, bindings) for size in output.shape) for output in node.outputs]
        if returned is None or shapes != expected:
            got = "None" if returned is None else f"shapes {shapes}"
            raise RunError(f"its function returned {got}, not shapes {expected}; `infer` can declare others")
        return [np.array(output.encoding.encode(result)) for output, result in zip(node.outputs, results, strict=True)]


def custom(
    g: Builder,
    kind: str,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any] | None = None,
    declared: Sequence[TensorType | None] = (None,),
) -> list[Value]:
    """Add a custom operator. `declared` has an entry per output: the type that the file gives it, or None."""
    attributes = dict(attributes or {})
    types = [TensorType(value.shape, value.encoding.decoded) for value in inputs]
    if kind in _registered and (infer := _registered[kind].infer):
        try:
            inferred = infer(*types, **attributes)
        except TypeError as error:  # Otherwise a reader would report this as damage to its file.
            raise InputError(f"the `infer` registered for {kind} failed: {error}") from error
        outputs = [inferred] if isinstance(inferred, TensorType) else list(inferred)
        for index, (tensor, stated) in enumerate(zip(outputs, declared, strict=False)):
            if stated and stated.encoding.decoded == tensor.dtype:
                outputs[index] = tensor.with_encoding(stated.encoding)
    elif inputs or all(declared):
        outputs = [tensor or types[0] for tensor in declared]
    else:
        raise UnsupportedError(f"{kind} has no inputs, so register it with `infer` to give its outputs' types")
    return g.apply_all(Custom(kind, tuple(outputs), attributes), inputs)
