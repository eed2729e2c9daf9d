"""Converting one subgraph: its tensors, its layers and the variables that it sees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from strop.formats.base import Layer, Reader, cut, refuse_unknown
from strop.formats.source import ReadOptions
from strop.formats.tflite import operators  # noqa: F401  (fills the tables of converters)
from strop.formats.tflite.call import BUILT_IN, CUSTOM, Call, Converter
from strop.formats.tflite.custom import registered
from strop.formats.tflite.file import ModelFile, Operator
from strop.formats.tflite.tensors import constant_of, encoding_of, is_constant, zeros_of
from strop.formats.tflite.variables import Variables
from strop.graph import Encoding, ModelError, State, TensorType, UnsupportedError, Value
from strop.graph.limits import MAX_NESTING
from strop.ops import Builder
from strop.ops.custom import is_registered


def converter_of(operator: Operator) -> Converter | None:
    if operator.is_custom and is_registered(operator.kind):
        return registered
    found = (CUSTOM if operator.is_custom else BUILT_IN).get(operator.kind)
    return found or (registered if is_registered(operator.kind) else None)


class Scope(Reader[int]):
    """The tensors of one subgraph, by index. A nested scope has a `parent`."""

    def __init__(self, file: ModelFile, index: int, options: ReadOptions, parent: Scope | None = None) -> None:
        super().__init__(options)
        self.file = file
        self.subgraph = file.subgraph(index)
        self.depth: int = parent.depth + 1 if parent else 0
        self.variables: Variables = parent.variables if parent else Variables(self.g, file.changes_variables(index))
        self.is_outermost = parent is None
        self._states: dict[int, State] = {}
        self.names = self.subgraph.tensor_names()
        self.layers = [
            Layer(self._layer_name(at), op.kind, [key for key in op.inputs if key >= 0], op.outputs, op)
            for at, op in enumerate(self.subgraph.operators)
        ]

    def _layer_name(self, position: int) -> str:
        operator = self.subgraph.operators[position]
        return self.names[operator.outputs[0]] if operator.outputs else f"{operator.kind.lower()}_{position}"

    def name_of(self, key: int) -> str:
        return self.names[key]

    def declared(self, key: int) -> tuple[Sequence[Any] | None, Encoding]:
        tensor = self.subgraph.tensors[key]
        return tensor.signature, encoding_of(tensor)

    def stored(self, key: int) -> Value:
        tensor = self.subgraph.tensors[key]
        if tensor.is_variable:
            return self.state(key, TensorType(tensor.shape, encoding_of(tensor))).current
        if not is_constant(tensor):
            raise ModelError(f"nothing computes the tensor {self.names[key]!r}")
        return constant_of(tensor, self.subgraph)

    def state(self, key: int, tensor: TensorType) -> State:
        """What keeps a variable tensor between calls. It starts as zeros of this type."""
        if not self.is_outermost:
            raise UnsupportedError(f"the variable tensor {self.names[key]!r} is inside a branch or loop")
        if key not in self._states:
            self._states[key] = self.g.state(zeros_of(tensor), self.names[key])
            self.tensors[key] = self._states[key].current
        return self._states[key]

    def update(self, key: int, value: Value) -> None:
        """Write to a layer's state input. Unless that is a variable tensor, nothing is kept."""
        if key in self._states:
            state = self._states[key]
            state.next = self.tensors[key] = self.g.reshape(value, state.current.shape)

    def converter(self, layer: Layer[int]) -> Any:
        return Scope._convert if converter_of(layer.raw) else None

    def _convert(self, layer: Layer[int]) -> list[Value]:
        function = converter_of(layer.raw)
        assert function
        returned = function(Call(self, layer.raw))
        results = [returned] if isinstance(returned, Value) else returned
        if len(results) < len(layer.outputs):
            raise ModelError(f"it gives {len(results)} outputs, not {len(layer.outputs)}")
        return [self.as_declared(key, value) for key, value in zip(layer.outputs, results, strict=False)]

    def as_declared(self, key: int, value: Value) -> Value:
        """A value in the encoding that the file gives a tensor. As in LiteRT, codes that are only moved stay."""
        tensor = self.subgraph.tensors[key]
        if tensor.type_name == "RESOURCE" or value.encoding == (wanted := encoding_of(tensor)):
            return value
        if value.dtype == wanted.dtype:
            return self.g.reinterpret(value, wanted)
        if value.encoding.is_real and wanted.is_real:
            return self.g.convert(value, wanted)
        if value.encoding.is_real or wanted.is_real:
            raise ModelError(f"it gives {value.encoding}, but the tensor {self.names[key]!r} is {wanted}")
        return self.g.cast(value, wanted.dtype)

    def effects(self) -> list[Layer[int]]:
        """The layers that count although no output needs them."""
        return [layer for layer in self.layers if layer.kind == "CALL_ONCE" or self.file.assigns(layer.raw)]

    def run(self, index: int, g: Builder, inputs: Sequence[Value], variables: Variables | None = None) -> list[Value]:
        """Add the nodes of another subgraph to `g`, and give its outputs."""
        if self.depth >= MAX_NESTING:
            raise ModelError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
        inner = Scope(self.file, index, ReadOptions(), self)
        inner.g, inner.variables, inner.is_outermost = g, variables or self.variables, self.is_outermost and g is self.g
        subgraph = inner.subgraph
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"subgraph {index} takes {len(subgraph.inputs)} inputs, got {len(inputs)}")
        for key, value in zip(subgraph.inputs, inputs, strict=True):
            inner.tensors[key] = inner.as_declared(key, value)
        layers = cut(inner.layers, subgraph.inputs, subgraph.outputs, inner.effects())
        refuse_unknown((layer.kind, layer.name) for layer in layers if not converter_of(layer.raw))
        inner.convert(layers)
        return [inner[key] for key in subgraph.outputs]
