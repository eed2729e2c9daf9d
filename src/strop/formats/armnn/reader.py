"""Layer records to a graph."""

from collections.abc import Callable, Sequence
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from strop.formats.armnn.layers import MAPPERS, Call
from strop.formats.armnn.layers.arithmetic import SOFTMAX_CODES
from strop.formats.armnn.network import Info, Record, Slot, is_scaled_integer
from strop.formats.base import Layer, Reader
from strop.formats.source import ReadOptions
from strop.graph import Encoding, Graph, ModelError, Value
from strop.ops import Builder

# These copy bytes, so another scale on the output changes what the codes mean.
_COPYING = ("Constant", "Reshape", "Permute", "Transpose", "Slice", "StridedSlice", "Pad", "DepthToSpace", "ReverseV2")
_SCALED_INTEGER_READERS = ("Convolution2d", "Convolution3d", "DepthwiseConvolution2d", "FullyConnected", "Dequantize")


def to_graph(records: Sequence[Record], options: ReadOptions) -> Graph:
    """The graph of a network. Inputs and outputs are in order of binding id; `metadata["binding_ids"]` has those."""
    reader = _NetworkReader(records, options)
    inputs, outputs = _bindings(records, "Input"), _bindings(records, "Output")
    for place in outputs.values():
        if len(records[place].inputs) != 1:
            raise ModelError(f"the output {records[place].name!r} has {len(records[place].inputs)} sources")
    layers = [
        Layer(reader.name_of(Slot(place)), record.kind, record.inputs, _slots(place, record), record)
        for place, record in enumerate(records)
        if record.kind not in ("Input", "Output")
    ]
    graph = reader.read(
        layers,
        {name: Slot(place) for name, place in inputs.items()},
        {name: records[place].inputs[0] for name, place in outputs.items()},
        {reader.name_of(slot): slot for layer in layers for slot in layer.outputs},
    )
    graph.metadata["binding_ids"] = {
        side: {name: records[place].binding_id for name, place in places.items()}
        for side, places in (("inputs", inputs), ("outputs", outputs))
    }
    return graph


def _slots(place: int, record: Record) -> list[Slot]:
    return [Slot(place, index) for index in range(len(record.outputs))]


def _bindings(records: Sequence[Record], kind: str) -> dict[str, int]:
    """The places of the Input or Output layers, by a name that is unique even where theirs are not."""
    places: dict[str, int] = {}
    previous = None
    for binding, place in sorted((record.binding_id, at) for at, record in enumerate(records) if record.kind == kind):
        if binding == previous:
            raise ModelError(f"two {kind} layers have the binding id {binding}")
        name = records[place].name or f"{kind.lower()}_{binding}"
        while name in places:
            name = f"{name}_{binding}"
        places[name], previous = place, binding
    return places


class _NetworkReader(Reader[Slot]):
    def __init__(self, records: Sequence[Record], options: ReadOptions) -> None:
        super().__init__(options)
        self.records = records
        self.connected = {slot for record in records for slot in record.inputs}
        # For tensors downstream of a Switch: a bool that tells whether their branch was taken.
        self.taken: dict[Slot, Value] = {}

    def name_of(self, key: Slot) -> str:
        record = self.records[key.layer]
        name = record.name or f"{record.kind}_{key.layer}"
        return f"{name}:{key.output}" if key.output else name

    def declared(self, key: Slot) -> Info:
        record = self.records[key.layer]
        if key.output >= len(record.outputs):
            raise ModelError(f"{record.kind} {record.name!r} has no output {key.output}")
        info = record.outputs[key.output]
        if record.kind == "Softmax" and info.encoding.dtype == np.uint8:
            return info._replace(encoding=SOFTMAX_CODES)  # As Arm NN's Optimize does.
        return info

    def stored(self, key: Slot) -> Value:
        raise ModelError(f"nothing computes {self.name_of(key)!r}")

    def converter(self, layer: Layer[Slot]) -> Callable[[Any, Layer[Slot]], Sequence[Value]] | None:
        return _NetworkReader._convert if layer.kind in MAPPERS or layer.kind in ("Merge", "Switch") else None

    def _convert(self, layer: Layer[Slot]) -> list[Value]:
        record: Record = layer.raw
        function, count = MAPPERS.get(layer.kind, (None, 2))
        if count is not None and len(layer.inputs) != count:
            raise ModelError(f"it takes {count} inputs, got {len(layer.inputs)}")
        inputs = [self._operand(record, index) for index in range(len(layer.inputs))]
        declared = [self.declared(slot) for slot in layer.outputs]
        if any(self[slot].shape != self.declared(slot).shape for slot in layer.inputs):
            declared = [info._replace(shape=None) for info in declared]  # They were for other input shapes.
        taken = [self.taken[slot] for slot in layer.inputs if slot in self.taken]
        if taken:
            self.taken.update(dict.fromkeys(layer.outputs, reduce(self._both, taken)))
        if function is None:
            results: Value | Sequence[Value] = (self._switch if layer.kind == "Switch" else self._merge)(layer, inputs)
        else:
            descriptor = SimpleNamespace(**record.descriptor)
            results = function(Call(self.g, layer.kind, layer.name, descriptor, inputs, declared, record.constants))
        results = [results] if isinstance(results, Value) else results
        if len(results) != len(declared):
            raise ModelError(f"it has {len(results)} outputs, not {len(declared)}")
        if layer.kind == "StridedSlice" and (record.descriptor["EllipsisMask"] or record.descriptor["NewAxisMask"]):
            declared = [declared[0]._replace(shape=None)]  # Arm NN declares what it would get by ignoring these.
        # Parsers put any shape on an output that nothing reads.
        pairs = zip(layer.outputs, declared, strict=True)
        declared = [info if slot in self.connected else info._replace(shape=None) for slot, info in pairs]
        copying = layer.kind in _COPYING
        return [_as_declared(self.g, value, info, copying) for value, info in zip(results, declared, strict=True)]

    def _operand(self, record: Record, index: int) -> Value:
        value = self[record.inputs[index]]
        if index in record.overrides:
            shape, encoding = record.overrides[index]
            if shape is not None and None not in shape and value.shape == self.declared(record.inputs[index]).shape:
                value = self.g.reshape(value, shape)
            value = _as_declared(self.g, value, Info(None, encoding), copying=True)
        if is_scaled_integer(value.encoding) and record.kind not in _SCALED_INTEGER_READERS:
            return self.g.reinterpret(value, Encoding(value.dtype))
        return value

    def _both(self, first: Value, second: Value) -> Value:
        return first if first is second else self.g.elementwise("and", first, second)

    def _switch(self, layer: Layer[Slot], inputs: Sequence[Value]) -> list[Value]:
        """TensorFlow's rule: the data goes to output 1 if the predicate holds, else to output 0. The other is zeros."""
        g, (data, predicate) = self.g, inputs
        holds = g.reduce("max", g.cast(predicate, np.bool_), range(predicate.rank))
        branches = [g.elementwise("not", holds), holds]
        for slot, branch in zip(layer.outputs, branches, strict=False):
            self.taken[slot] = self._both(self.taken.get(slot, branch), branch)
        return [g.where(branch, data, 0, out=data.encoding) for branch in branches]

    def _merge(self, layer: Layer[Slot], inputs: Sequence[Value]) -> Value:
        """The first input whose branch was taken."""
        first, second = (self.taken.get(slot, self.g.constant(True)) for slot in layer.inputs)
        self.taken.update(dict.fromkeys(layer.outputs, self.g.elementwise("or", first, second)))
        return self.g.where(first, *inputs)


def _as_declared(g: Builder, value: Value, info: Info, copying: bool) -> Value:
    """A layer's result in its declared type. The shape may differ from the computed one only by axes of size 1."""
    shape, encoding = info
    if shape is not None and None not in shape and shape != value.shape and value.type.is_static:
        if [size for size in shape if size != 1] != [size for size in value.shape if size != 1]:
            raise ModelError(f"it gives the shape {list(value.shape)}, but declares {list(shape)}")
        value = g.reshape(value, shape)
    if value.encoding == encoding:
        return value
    if copying and value.dtype == encoding.dtype:
        return g.reinterpret(value, encoding)
    if not encoding.is_real or is_scaled_integer(encoding):
        return g.reinterpret(g.cast(value, encoding.dtype), encoding)
    return g.convert(value if value.encoding.is_real else g.cast(value, np.float32), encoding)
