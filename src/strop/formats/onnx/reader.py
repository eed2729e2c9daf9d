"""ONNX graphs, subgraphs and functions to a `Graph`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto, helper

from strop.formats.base import Layer, Reader, cut, refuse_unknown
from strop.formats.onnx import converters as converters  # Importing them fills the table.
from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.functions import domain_of, kind_of, opsets_of, standard_function, standard_schema
from strop.formats.onnx.registry import CONVERTERS, check_plain
from strop.formats.onnx.tensors import ModelFile, dtype_of
from strop.formats.source import ReadOptions, Source
from strop.graph import Encoding, Graph, ModelError, TensorType, UnsupportedError, Value
from strop.graph.limits import MAX_LAYERS, MAX_NESTING
from strop.ops.custom import custom, is_registered

_UNNAMED_SIZES = ("", "?", "-1", "None", "*")
# What NumPy and Python raise when a damaged node's ranks or attributes fit no converter's arithmetic.
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


def read(source: Source, options: ReadOptions) -> Graph:
    file = ModelFile(source)
    model = file.model
    shared = _Shared(
        file, {kind_of(function.domain, function.name, function.overload): function for function in model.functions}
    )
    scope = _Scope(options, shared, OnnxBuilder(), opsets_of(model.opset_import))
    layers = scope.enter(model.graph)
    inputs = {info.name: info.name for info in model.graph.input if info.name not in scope.initializers}
    outputs = {info.name: info.name for info in model.graph.output}
    names = {
        name: name for name in [*scope.initializers, *(name for layer in layers for name in layer.outputs)] if name
    }
    known = {**names, **inputs}
    given = {*inputs, *(options.inputs or ())}
    scope.survey(cut(layers, given, [name for name in options.outputs or outputs if name in known]))
    graph = scope.read(layers, inputs, outputs, names)
    for value in graph.outputs.values():
        check_plain(value)
    if model.metadata_props:
        graph.metadata["properties"] = {entry.key: entry.value for entry in model.metadata_props}
    return graph


@dataclass
class _Shared:
    """What all scopes of one model share."""

    file: ModelFile
    functions: dict[str, FunctionProto]
    converted: int = 0
    function_sizes: dict[str, int] = field(default_factory=dict)


def _graphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _outer_names(graph: GraphProto) -> list[str]:
    """The names that a subgraph reads from the graphs around it."""
    used = [name for node in graph.node for name in names_read(node)] + [info.name for info in graph.output]
    own = {item.name for item in (*graph.input, *graph.initializer)}.union(*(node.output for node in graph.node))
    return [name for name in used if name not in own]


def names_read(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *(name for graph in _graphs(node) for name in _outer_names(graph))]


def _declared_shape(info: ValueInfoProto) -> list[int | str | None] | None:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        max(size.dim_value, -1)
        if size.HasField("dim_value")
        else (None if size.dim_param in _UNNAMED_SIZES else size.dim_param)
        for size in info.type.tensor_type.shape.dim
    ]


class _Scope(Reader[str]):
    """The names of one graph or one call of a function. A subgraph also sees those of its `outer` scope."""

    g: OnnxBuilder

    def __init__(self, options: ReadOptions, shared: _Shared, g: OnnxBuilder, opsets: Mapping[str, int]) -> None:
        super().__init__(options)
        self.shared, self.g, self.opsets = shared, g, opsets
        self.outer: _Scope | None = None
        self.depth = 0
        self.label = ""
        """The layer that every node here is credited to, if any."""
        self.arguments: Mapping[str, Any] = {}
        """The attributes of the call, inside a function."""
        self.absent: set[str] = set()
        self.initializers: dict[str, Any] = {}
        self.infos: Sequence[ValueInfoProto] = ()
        self.sequence: list[Layer[str]] = []
        self.is_trial = False

    def enter(self, graph: GraphProto) -> list[Layer[str]]:
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.initializers.update({tensor.values.name: tensor for tensor in graph.sparse_initializer})
        self.infos = [*graph.value_info, *graph.output, *graph.input]
        return self.layers(graph.node)

    def layers(self, nodes: Iterable[NodeProto]) -> list[Layer[str]]:
        return [
            Layer(
                self.label or node.name or next(iter(node.output), ""),
                kind_of(node.domain, node.op_type, node.overload),
                names_read(node),
                list(node.output),
                node,
            )
            for node in nodes
        ]

    def inner(self, g: OnnxBuilder) -> _Scope:
        if self.depth >= MAX_NESTING:
            raise ModelError(f"subgraphs and functions are nested deeper than the limit of {MAX_NESTING}")
        scope = _Scope(self.options, self.shared, g, self.opsets)
        scope.depth, scope.label, scope.is_trial = self.depth + 1, self.label, self.is_trial
        return scope

    def survey(self, layers: Iterable[Layer[str]]) -> None:
        """Refuse all unknown operators at once, those in subgraphs and functions too, and calls without end."""
        unknown: list[tuple[str, str]] = []
        self._count(layers, unknown)
        refuse_unknown(unknown)

    def _count(self, layers: Iterable[Layer[str]], unknown: list[tuple[str, str]]) -> int:
        total, sizes = 0, self.shared.function_sizes
        for layer in layers:
            if self.converter(layer) is None:
                unknown.append((layer.kind, layer.name))
            if (function := self.shared.functions.get(layer.kind)) and layer.kind not in sizes:
                called = self.inner(self.g)
                called.opsets = {**self.opsets, **opsets_of(function.opset_import)}
                sizes[layer.kind] = called._count(self.layers(function.node), unknown)
            total += 1 + sizes.get(layer.kind, 0)
            inner = sum(self.inner(self.g)._count(self.layers(graph.node), unknown) for graph in _graphs(layer.raw))
            # A loop's body is read again when its sizes turn out to vary.
            total += inner * (2 if layer.kind in ("Loop", "Scan") else 1)
        if total > MAX_LAYERS:
            raise ModelError(f"the model's loops and functions expand to {total:,} layers; the limit is {MAX_LAYERS:,}")
        return total

    def _info(self, name: str) -> ValueInfoProto | None:
        return next((info for info in reversed(self.infos) if info.name == name), None)

    def declared(self, key: str) -> tuple[Sequence[Any] | None, Encoding]:
        if (info := self._info(key)) is None or not info.type.WhichOneof("value"):
            return self._computed_type(key)
        if (kind := info.type.WhichOneof("value")) != "tensor_type":
            raise UnsupportedError(f"the input {key!r} is a {kind.removesuffix('_type')}; only tensors are supported")
        try:
            return _declared_shape(info), Encoding(dtype_of(info.type.tensor_type.elem_type))
        except UnsupportedError as error:
            raise UnsupportedError(f"the input {key!r}: {error}") from None

    def _computed_type(self, name: str) -> tuple[Sequence[Any] | None, Encoding]:
        """The type of an inner tensor at which the graph is cut, from reading the part before it."""
        if name not in (self.options.inputs or ()):
            raise ModelError(f"the input {name!r} has no type")
        try:
            before = read(self.shared.file.source, replace(self.options, inputs=None, outputs=(name,), shapes={}))
        except UnsupportedError:  # Cutting is how users get past such layers.
            return None, Encoding(np.float32)
        value = before.outputs[name]
        shape = [size if isinstance(size, int) else size.name for size in value.shape]
        return None if before.is_deferred else shape, value.encoding

    def stored(self, key: str) -> Value:
        if key in self.initializers:
            raw = self.shared.file.raw.get(key) if self.depth == 0 else None
            return self.shared.file.constant(self.initializers[key], raw)
        if self.outer is None:
            return super().stored(key)
        return self.g.reach(self.outer[key], self.outer.g)

    def converter(self, layer: Layer[str]) -> Callable[[Any, Layer[str]], Value | Sequence[Value]] | None:
        if layer.kind in CONVERTERS or layer.kind in self.shared.functions or self._custom_name(layer):
            return _Scope._convert
        return _Scope._convert if standard_schema(layer.raw, self.opsets) else None

    def _custom_name(self, layer: Layer[str]) -> str | None:
        return next(filter(is_registered, (layer.kind, layer.raw.op_type)), None)

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self.shared.file.constant(helper.get_attribute_value(attribute))
            case AttributeProto.GRAPH:
                return partial(self._run_subgraph, attribute.g)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return helper.get_attribute_value(attribute)

    def _attributes(self, attributes: Iterable[AttributeProto]) -> dict[str, Any]:
        return {
            item.name: self.arguments[item.ref_attr_name] if item.ref_attr_name else self._attribute(item)
            for item in attributes
            if not item.ref_attr_name or item.ref_attr_name in self.arguments
        }

    def _is_absent(self, name: str) -> bool:
        return not name or name in self.absent

    def _convert(self, layer: Layer[str]) -> Sequence[Value]:
        node, g = layer.raw, self.g
        self.shared.converted += 1
        if self.shared.converted > MAX_LAYERS:
            raise ModelError(f"the model's loops and functions expand past the limit of {MAX_LAYERS:,} layers")
        inputs = [None if self._is_absent(name) else self[name] for name in node.input]
        try:
            attributes = self._attributes(node.attribute)
            g.opset, g.wanted = self.opsets.get(domain_of(node.domain), 1), list(map(bool, layer.outputs))
            g.would_fail = partial(self._would_fail, layer)
            if layer.kind in CONVERTERS:
                results = CONVERTERS[layer.kind](g, inputs, attributes)
            elif function := self.shared.functions.get(layer.kind):
                results = self._call(layer, function, inputs, self._attributes(function.attribute_proto) | attributes)
            else:
                results = self._custom(layer, inputs, attributes) if self._custom_name(layer) else None
            if results is None:
                function, defaults = standard_function(node, self.opsets, inputs, attributes)
                results = self._call(layer, function, inputs, self._attributes(defaults) | attributes)
        except _MISFITS as error:
            shown = ", ".join(str(value.type) for value in inputs if value)
            raise ModelError(f"its attributes do not fit its inputs {shown} ({error})") from error
        results = [results] if isinstance(results, Value) else results
        if any(layer.outputs[len(results) :]):
            raise UnsupportedError(f"it has {len(layer.outputs)} outputs, but only {len(results)} are supported")
        return results

    def _custom(self, layer: Layer[str], inputs: Sequence[Value | None], attributes: dict[str, Any]) -> list[Value]:
        def declared(name: str) -> TensorType | None:
            info = self._info(name)
            if info is None or (shape := _declared_shape(info)) is None:
                return None
            dtype = dtype_of(info.type.tensor_type.elem_type)
            if None in shape or -1 in shape or self.g.depends_on_data(*TensorType(shape).shape):
                return TensorType(inputs[0].shape, dtype) if inputs and inputs[0] else None
            return TensorType(shape, dtype)

        plain = {name: item.constant if isinstance(item, Value) else item for name, item in attributes.items()}
        kind = self._custom_name(layer) or layer.kind
        return custom(self.g, kind, list(filter(None, inputs)), plain, list(map(declared, layer.outputs)))

    def _call(
        self, layer: Layer[str], function: FunctionProto, inputs: Sequence[Value | None], arguments: Mapping[str, Any]
    ) -> list[Value]:
        if len(inputs) > len(function.input):
            raise ModelError(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}")
        scope = self.inner(self.g)
        scope.opsets = {**self.opsets, **opsets_of(function.opset_import)}
        scope.label, scope.arguments, scope.infos = layer.name, arguments, function.value_info
        scope.tensors = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        scope.absent = set(function.input).difference(scope.tensors)
        # An output that the call leaves out has no value, so any other stands in for it.
        wanted = [name for name, used in zip(function.output, layer.outputs, strict=False) if used]
        results = dict(zip(wanted, scope._run(scope.layers(function.node), wanted), strict=True))
        for value in results.values():
            value.name = value.name if value in inputs else ""
        return [results.get(name) or results[wanted[0]] for name in function.output[: len(layer.outputs)]]

    def _run_subgraph(self, graph: GraphProto, g: OnnxBuilder, inputs: Sequence[Value]) -> list[Value]:
        scope = self.inner(g)
        scope.outer, scope.arguments, scope.absent = self, self.arguments, self.absent
        layers = scope.enter(graph)
        names = [info.name for info in graph.input]
        if len(inputs) > len(names) or not scope.initializers.keys() >= set(names[len(inputs) :]):
            raise ModelError(f"its subgraph takes {len(names)} inputs, but is given {len(inputs)}")
        scope.tensors = dict(zip(names, inputs, strict=False))
        return scope._run(layers, [info.name for info in graph.output])

    def _run(self, layers: Sequence[Layer[str]], outputs: Sequence[str]) -> list[Value]:
        self.sequence = cut(layers, self.tensors, outputs)
        refuse_unknown((layer.kind, layer.name) for layer in self.sequence if self.converter(layer) is None)
        self.convert(self.sequence)
        return [self[name] for name in outputs]

    def _would_fail(self, layer: Layer[str], outputs: Sequence[Value]) -> bool:
        """Whether the rest of this subgraph would be invalid, if `layer` gave tensors like these."""
        if self.is_trial or layer not in self.sequence:
            return False
        trial = self.inner(OnnxBuilder(self.g))
        trial.outer, trial.arguments, trial.absent, trial.is_trial = self, self.arguments, self.absent, True
        trial.g.root = copy.copy(self.g.root)
        trial.g.root.conditions = {}
        trial.tensors = {name: Value(value.type) for name, value in zip(layer.outputs, outputs, strict=False)}
        try:
            trial.convert(self.sequence[self.sequence.index(layer) + 1 :])
        except (ModelError, UnsupportedError) as error:
            return isinstance(error, ModelError)
        return False
