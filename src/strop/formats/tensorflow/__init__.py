"""The reader of frozen TensorFlow graphs. A tensor is named `node`, or `node:k` for a node's k-th output."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from strop.formats.base import Layer, Reader, contents, refuse_unknown
from strop.formats.protobuf import parse
from strop.formats.source import ReadOptions, Source
from strop.formats.tensorflow.arithmetic import ARITHMETIC
from strop.formats.tensorflow.arrays import ARRAYS
from strop.formats.tensorflow.call import Attributes
from strop.formats.tensorflow.network import NETWORK
from strop.formats.tensorflow.schema import GraphDef
from strop.graph import Encoding, Graph, ModelError, TensorType, UnsupportedError, Value
from strop.graph.limits import MAX_LAYERS, MAX_PARTS
from strop.ops.custom import custom, is_registered

_CONVERTERS = ARITHMETIC | ARRAYS | NETWORK
_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_NOT_OUTPUTS = (*_PLACEHOLDERS, "Assert", "Const", "NoOp", "PlaceholderWithDefault", "Switch")
_COUNTED_OUTPUTS = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num"}
_PAIRED_OUTPUTS = ("Switch", "TopK", "TopKV2")
# Before this version of GraphDef, a placeholder's empty shape meant "unknown" rather than "scalar".
_SCALAR_PLACEHOLDERS = 22

_DEAD = Value(TensorType(()), "untaken")
"""Stands for each tensor in the branch that a Switch does not take."""


class Tensor(NamedTuple):
    node: str
    output: int = 0

    @classmethod
    def parse(cls, name: str) -> "Tensor":
        node, colon, output = name.removeprefix("^").rpartition(":")
        return cls(node, int(output)) if colon and output.isdecimal() else cls(name.removeprefix("^"))

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


def _data_inputs(node: Any) -> list[Tensor]:
    return [Tensor.parse(name) for name in node.input if not name.startswith("^")]


def _output_count(node: Any) -> int:
    if node.op in _COUNTED_OUTPUTS:
        count = Attributes(node).get(_COUNTED_OUTPUTS[node.op])
        if not 0 < count <= MAX_PARTS:
            raise ModelError(f"{node.op} {node.name!r} must have 1 to {MAX_PARTS} outputs, got {count}")
        return count
    return len(_data_inputs(node)) if node.op in ("IdentityN", "ShapeN") else 2 if node.op in _PAIRED_OUTPUTS else 1


def _downstream(nodes: Sequence[Any], starts: Collection[str], stop: str = "") -> set[str]:
    """The names of the nodes whose op is in `starts`, and of all that depend on them up to an op `stop`."""
    readers: defaultdict[str, list[Any]] = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[Tensor.parse(name).node].append(node)
    reached: set[str] = set()
    pending = [node for node in nodes if node.op in starts]
    while pending:
        if (node := pending.pop()).name not in reached and node.op != stop:
            reached.add(node.name)
            pending += readers[node.name]
    return reached


class Wiring:
    """A graph's nodes as layers. Control inputs are dropped, except those that put a node into a branch."""

    def __init__(self, graph: Any, options: ReadOptions) -> None:
        nodes = list(graph.node)
        if any(isinstance(text, bytes) for node in nodes for text in (node.name, node.op, *node.input)):
            raise ModelError("the graph is damaged: its names are not UTF-8")
        self.version = graph.versions.producer
        self.in_branches = _downstream(nodes, ["Switch"], stop="Merge")
        self.fed = _downstream(nodes, (*_PLACEHOLDERS, "PlaceholderWithDefault"))
        mentioned = [Tensor.parse(name) for node in nodes for name in node.input]
        self.consumed = set(mentioned)
        used: defaultdict[str, set[int]] = defaultdict(set)
        for tensor in (*mentioned, *map(Tensor.parse, (*(options.inputs or ()), *(options.outputs or ())))):
            used[tensor.node].add(min(tensor.output, MAX_PARTS))
        if sum(max([_output_count(node), *used[node.name]]) for node in nodes) > MAX_LAYERS:
            raise ModelError(f"the graph's nodes have more outputs than the limit of {MAX_LAYERS:,}")
        self.by_name = {node.name: self._layer(node, used[node.name]) for node in nodes}
        if len(self.by_name) < len(nodes):
            raise ModelError("the graph has two nodes of one name")
        self.layers = list(self.by_name.values())
        given = {Tensor.parse(name).node for name in options.shapes}
        self.inputs = {
            layer.name: layer.outputs[0]
            for layer in self.layers
            if layer.kind in _PLACEHOLDERS or (layer.kind == "PlaceholderWithDefault" and layer.name in given)
        }

    def _layer(self, node: Any, used: Iterable[int]) -> Layer[Tensor]:
        guards = [Tensor.parse(name) for name in node.input if name.startswith("^") and name[1:] in self.in_branches]
        # Without its back edge, a loop is reported by its operators rather than as a cycle.
        inputs = [] if node.op == "NextIteration" else _data_inputs(node) + guards
        count = max(_output_count(node), max(used, default=0) + 1)
        return Layer(node.name, node.op, inputs, [Tensor(node.name, output) for output in range(count)], node)

    def outputs(self) -> dict[str, Tensor]:
        """The results of the nodes that nothing reads, other than leftovers that depend on no input."""
        ends = (
            layer
            for layer in self.layers
            if self.consumed.isdisjoint(layer.outputs)
            and layer.kind not in _NOT_OUTPUTS
            and layer.name not in self.in_branches
            and (layer.name in self.fed or not self.fed)
        )
        return {str(tensor): tensor for layer in ends for tensor in layer.outputs}

    def names(self) -> dict[str, Tensor]:
        tensors = [tensor for layer in self.layers for tensor in layer.outputs]
        return {name: tensor for tensor in tensors for name in (str(tensor), f"{tensor.node}:{tensor.output}")}


class TensorFlowReader(Reader[Tensor]):
    """Branches are resolved while reading: a condition that depends on an input specializes the model on it."""

    def __init__(self, wiring: Wiring, options: ReadOptions) -> None:
        super().__init__(options)
        self.wiring = wiring

    def declared(self, key: Tensor) -> tuple[Sequence[Any] | None, Encoding]:
        layer = self.wiring.by_name[key.node]
        node = Attributes(layer.raw)
        if "Placeholder" in layer.kind:
            shape = node.get("shape", None)
            is_unknown = shape == () and self.wiring.version < _SCALAR_PLACEHOLDERS
            return None if is_unknown else shape, Encoding(node.get("dtype"))
        before = TensorFlowReader(self.wiring, self.options)
        if found := before.computed_type(key, self.wiring.layers, self.wiring.inputs):
            return found.shape, found.encoding
        typed = next((name for name in ("DstT", "out_type", "output_type", "dtype", "T") if name in node.stored), "")
        return None, Encoding(np.uint8 if layer.kind in ("DecodeJpeg", "DecodeGif") else node.get(typed, np.float32))

    def converter(self, layer: Layer[Tensor]) -> Callable[[Any, Layer[Tensor]], Value | Sequence[Value]] | None:
        # Branches for training use operators that inference lacks, so those are refused only if they are taken.
        is_known = layer.kind in _CONVERTERS or layer.kind in ("Merge", *_VARIABLES) or is_registered(layer.kind)
        return TensorFlowReader._convert if is_known or layer.name in self.wiring.in_branches else None

    def stored(self, key: Tensor) -> Value:
        if key.node in self.wiring.by_name:
            raise UnsupportedError(f"{self.wiring.by_name[key.node]} has no output {key.output} that Strop computes")
        raise ModelError(f"the graph has no node {key.node!r}")

    def __getitem__(self, key: Tensor) -> Value:
        if (value := super().__getitem__(key)) is _DEAD:
            raise ModelError(f"{str(key)!r} is in a branch that is not taken")
        return value

    def _convert(self, layer: Layer[Tensor]) -> Value | Sequence[Value]:
        live = [key for key in layer.inputs if self.tensors.get(key) is not _DEAD]
        if layer.kind == "Merge" and live:
            return [self[live[0]], self.g.constant(layer.inputs.index(live[0]), np.int32)]
        if len(live) < len(layer.inputs):
            return [_DEAD] * len(layer.outputs)
        node, inputs = Attributes(layer.raw), [self[key] for key in _data_inputs(layer.raw)]
        if layer.kind == "Switch":
            return [_DEAD, inputs[0]] if contents(inputs[1], "the condition") else [inputs[0], _DEAD]
        if layer.kind in _VARIABLES:
            raise UnsupportedError("the graph is not frozen; turn its variables into constants first")
        if layer.kind in _CONVERTERS:
            return _CONVERTERS[layer.kind](self.g, node, *inputs)
        if layer.kind in ("Assert", "NoOp"):
            return self.g.constant(True)
        if not is_registered(layer.kind):
            refuse_unknown([(layer.kind, layer.name)])
        attributes = {name: node.get(name) for name in node.stored if not name.startswith("_")}
        return custom(self.g, layer.kind, inputs, attributes, [None] * len(layer.outputs))


def read(source: Source, options: ReadOptions) -> Graph:
    wiring = Wiring(parse(GraphDef, source.data, str(source)), options)
    return TensorFlowReader(wiring, options).read(wiring.layers, wiring.inputs, wiring.outputs(), wiring.names())
