"""Adding nodes to a graph, with type inference and the folding of whatever is known before a call."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from strop.graph import (
    Array,
    Dim,
    Encoding,
    Graph,
    ModelError,
    Node,
    Op,
    Quantization,
    State,
    StropError,
    TensorType,
    Undecided,
    Value,
)
from strop.graph.conditions import Condition, recording
from strop.graph.dims import LARGEST_SYMBOL, fresh_symbol, is_static
from strop.graph.evaluate import evaluate_node
from strop.graph.limits import MAX_LAYERS
from strop.graph.memory import memory_limit
from strop.graph.verify import check_type, infer_types
from strop.ops.elementwise import Cast, Elementwise
from strop.ops.sizes import BindSizes, Sizes

_LARGEST_SYMBOLIC_TENSOR = 256
# Folding may always produce this many elements, and beyond that no more than it consumes.
_FOLDING_ALLOWANCE = 2**20


def known(value: Value) -> Array | None:
    """A value's contents if they are constant, or an object array if they are symbolic sizes."""
    if value.producer is not None and isinstance(op := value.producer.op, Sizes):
        return np.array(op.elements, object).reshape(op.shape)
    return value.constant


def _stored_size(array: Array) -> int:
    """The elements that lie in memory: a broadcast axis repeats one."""
    return math.prod(size for size, stride in zip(array.shape, array.strides, strict=True) if stride)


class Assembler:
    """The part of `Builder` that knows no particular layer."""

    def __init__(self) -> None:
        self.inputs: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.states: list[State] = []
        self.conditions: dict[Condition, None] = {}
        self.layers: tuple[str, ...] = ()
        self._bound: dict[Value, tuple[Dim, ...]] = {}
        # Folded constants stay alive while a model is read, so together they must leave room for the rest.
        self._bytes_left_to_fold = memory_limit() // 4

    def input(
        self, name: str, shape: Any, dtype: DTypeLike = np.float32, quantization: Quantization | None = None
    ) -> Value:
        """A graph input, from a shape (strings name symbols) or a whole `TensorType`."""
        if name in self.inputs:
            raise ModelError(f"two inputs are named {name!r}")
        tensor = shape if isinstance(shape, TensorType) else TensorType(shape, dtype, quantization)
        check_type(tensor)
        return self.inputs.setdefault(name, Value(tensor, name))

    def constant(
        self, data: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None
    ) -> Value:
        """Stored data, not copied. Python floats become float32."""
        array = np.asarray(data, dtype)
        if dtype is None and array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(np.float32)
        tensor = TensorType(array.shape, array.dtype, quantization)
        check_type(tensor)
        return Value(tensor, constant=array)

    def state(self, initial: Value, name: str = "") -> State:
        """A tensor kept between calls. Read its `current`, and set its `next`."""
        if initial.constant is None:
            raise ModelError(f"the state {name!r} must start as a constant")
        current = Value(initial.type, name)
        self.states.append(State(current, initial.constant, current))
        return self.states[-1]

    def sizes(self, dims: Any, dtype: DTypeLike = np.int64) -> Value:
        """An integer tensor that holds possibly symbolic sizes."""
        array = np.array(dims, object)
        if is_static(array.flat):
            return self.constant(array.astype(np.int64).astype(dtype))
        return self.apply(Sizes(tuple(array.flat), array.shape, np.dtype(dtype)))

    def dims(self, value: Value, *, signed: bool = False) -> tuple[Dim, ...]:
        """The elements of an integer tensor as sizes. Those that depend on data become new symbols."""
        if (contents := known(value)) is not None:
            if contents.dtype.kind not in "iuO":
                raise ModelError(f"sizes must be integers, got {value.type}")
            return tuple(contents.ravel().tolist())
        if value not in self._bound:
            if (count := int(value.type.size)) > _LARGEST_SYMBOLIC_TENSOR:
                raise ModelError(f"{value.type} is too large to hold sizes")
            symbols = tuple(fresh_symbol("size", -LARGEST_SYMBOL if signed else 0) for _ in range(count))
            self.apply_all(BindSizes(symbols), [value])
            self._bound[value] = symbols
        return self._bound[value]

    @contextmanager
    def layer(self, *names: str) -> Iterator[None]:
        """Credit the nodes added in this block to these layers of the file, and keep what it assumes about sizes."""
        outer, self.layers = self.layers, names
        try:
            with recording() as assumed:
                yield
            self.conditions.update(dict.fromkeys(assumed))
        finally:
            self.layers = outer

    def apply(self, op: Op, *inputs: Value, out: Encoding | None = None) -> Value:
        """Add a node with one output. `out` says how to store a real result; by default it is not quantized."""
        (output,) = self.apply_all(op, inputs, [out])
        return output

    def apply_all(self, op: Op, inputs: Sequence[Value], out: Sequence[Encoding | None] = ()) -> list[Value]:
        """Add a node with any number of outputs."""
        node = Node(op, list(inputs), [], self.layers)
        try:
            with recording() as assumed:
                inferred = infer_types(op, inputs)
            for tensor, wanted in zip(inferred, [*out, *[None] * len(inferred)], strict=False):
                stored = tensor.with_encoding(_storage(node, tensor.encoding, wanted))
                check_type(stored)
                node.outputs.append(Value(stored, producer=node))
        except StropError as error:
            raise type(error)(f"{node!r}: {error}") from None
        self.conditions.update(dict.fromkeys(assumed))
        if (folded := self._fold(node)) is not None:
            return folded
        if len(self.nodes) >= MAX_LAYERS:
            raise ModelError(f"the model has more layers than the limit of {MAX_LAYERS:,}")
        self.nodes.append(node)
        return list(node.outputs)

    def _fold(self, node: Node) -> list[Value] | None:
        op, arrays = node.op, [array for value in node.inputs if (array := known(value)) is not None]
        if len(arrays) < len(node.inputs) or not op.is_pure or any(op.symbolic_attributes()):
            return None
        allowance = max(_FOLDING_ALLOWANCE, sum(map(_stored_size, arrays)))
        if not all(output.type.is_static and int(output.type.size) <= allowance for output in node.outputs):
            return None
        if any(array.dtype == object for array in arrays):
            if len(node.outputs) != 1 or int(node.output.type.size) > _LARGEST_SYMBOLIC_TENSOR:
                return None
            try:
                return [self.sizes(op.symbolic(*arrays), node.output.dtype)]
            except (Undecided, ZeroDivisionError):
                return None
        if op == Elementwise("identity") and node.inputs[0].quantization and not node.output.quantization:
            return None  # Dequantized weights stay visible, so that their layer can still become an integer one.
        if sum(int(output.type.nbytes) for output in node.outputs) > self._bytes_left_to_fold:
            return None
        results = evaluate_node(node, arrays, {})
        made = (result for result in results if not any(np.may_share_memory(result, array) for array in arrays))
        self._bytes_left_to_fold -= sum(result.nbytes for result in made)
        return [Value(output.type, constant=array) for output, array in zip(node.outputs, results, strict=True)]

    def build(self, outputs: Value | Sequence[Value] | Mapping[str, Value]) -> Graph:
        """The graph that computes these outputs."""
        if not isinstance(outputs, Mapping):
            values = [outputs] if isinstance(outputs, Value) else list(outputs)
            names = [value.name or ("output" if len(values) == 1 else "") for value in values]
            outputs = {
                name if name and names.count(name) == 1 else f"output_{index}": value
                for index, (name, value) in enumerate(zip(names, values, strict=True))
            }
        return Graph(dict(self.inputs), dict(outputs), self.nodes, list(self.states), list(self.conditions)).pruned()


def _storage(node: Node, inferred: Encoding, wanted: Encoding | None) -> Encoding:
    """How to store a result: as asked, or else in half precision if the first real input is."""
    if wanted is not None:
        if wanted != inferred and (node.op.moves_data or not (wanted.is_real and inferred.is_real)):
            raise ModelError(f"it gives {inferred}, which cannot be stored as {wanted}")
        return wanted
    if inferred.dtype != np.float32 or node.op.moves_data or isinstance(node.op, Cast):
        return inferred
    first = next((value.encoding for value in node.inputs if value.encoding.is_real), inferred)
    return first if first.is_half else inferred
