"""Building a network layer by layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.formats.armnn import schema
from strop.formats.armnn.layers import MAPPERS
from strop.formats.armnn.network import Record, Slot
from strop.formats.armnn.reader import to_graph
from strop.formats.source import ReadOptions
from strop.graph import Graph, TensorType, Value
from strop.graph.verify import verify
from strop.pyarmnn.descriptors import CLASSES, KINDS, descriptor_fields
from strop.pyarmnn.errors import ArmNNError, as_runtime_errors
from strop.pyarmnn.tensors import ConstTensor, TensorInfo, to_info

if TYPE_CHECKING:
    from strop.runtime import Model

_guids = count(1)
_INPUT_COUNTS = {"Input": 0, "Output": 1, "Merge": 2, "Switch": 2}
_OUTPUT_COUNTS = {
    "DetectionPostProcess": 4,
    "Lstm": 4,
    "Output": 0,
    "QLstm": 3,
    "QuantizedLstm": 2,
    "Switch": 2,
    "UnidirectionalSequenceLstm": 3,
}


def _item(items: list[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise ArmNNError(f"Invalid index {index}: there are {len(items)} {what}")
    return items[index]


class IInputSlot:
    def __init__(self) -> None:
        self._source: IOutputSlot | None = None

    def GetConnection(self) -> IOutputSlot | None:
        return self._source


class IOutputSlot:
    def __init__(self, owner: IConnectableLayer, index: int) -> None:
        self._owner, self._index = owner, index
        self._readers: list[IInputSlot] = []
        self._info: TensorInfo | None = None

    def __len__(self) -> int:
        return len(self._readers)

    def __getitem__(self, index: int) -> IInputSlot:
        return self._readers[index]

    def Connect(self, destination: IInputSlot) -> int:
        if destination._source is not None:
            raise ArmNNError("the input slot is already connected")
        destination._source = self
        self._readers.append(destination)
        return len(self._readers) - 1

    def Disconnect(self, slot: IInputSlot) -> None:
        if slot in self._readers:
            self._readers.remove(slot)
            slot._source = None

    def GetConnection(self, index: int) -> IInputSlot:
        return _item(self._readers, index, "connections")

    def GetNumConnections(self) -> int:
        return len(self._readers)

    def SetTensorInfo(self, tensorInfo: TensorInfo) -> None:
        self._info = TensorInfo(tensorInfo)

    def GetTensorInfo(self) -> TensorInfo:
        return self._info or TensorInfo()

    def IsTensorInfoSet(self) -> bool:
        return self._info is not None

    def CalculateIndexOnOwner(self) -> int:
        return self._index

    def GetOwningLayerGuid(self) -> int:
        return self._owner.GetGuid()


class IConnectableLayer:
    def __init__(self, record: Record) -> None:
        self._record, self._guid = record, next(_guids)
        inputs, outputs = _slot_counts(record)
        self._inputs = [IInputSlot() for _ in range(inputs)]
        self._outputs = [IOutputSlot(self, index) for index in range(outputs)]

    def __repr__(self) -> str:
        return f"{self._record.kind} layer {self._record.name!r}"

    def GetName(self) -> str:
        return self._record.name

    def GetGuid(self) -> int:
        return self._guid

    def GetNumInputSlots(self) -> int:
        return len(self._inputs)

    def GetNumOutputSlots(self) -> int:
        return len(self._outputs)

    def GetInputSlot(self, index: int) -> IInputSlot:
        return _item(self._inputs, index, "input slots")

    def GetOutputSlot(self, index: int) -> IOutputSlot:
        return _item(self._outputs, index, "output slots")


def _slot_counts(record: Record) -> tuple[int, int]:
    kind, descriptor = record.kind, record.descriptor
    if "BiasEnabled" in descriptor:
        inputs = 1 if record.constants else 2 + descriptor["BiasEnabled"]
    elif kind == "Concat":
        inputs = len(descriptor["ViewOrigins"])
    else:
        inputs = descriptor.get("NumInputs", _INPUT_COUNTS[kind] if kind in _INPUT_COUNTS else MAPPERS[kind][1])
    if kind == "Splitter":
        return inputs, len(descriptor["ViewSizes"])
    return inputs, descriptor.get("NumOutputs", _OUTPUT_COUNTS.get(kind, 1))


@dataclass
class Blueprint:
    """A network's graph, whose metadata has its binding ids, and the function from compile options to its model."""

    graph: Graph
    compile: Callable[..., Model] | None = None

    def network(self) -> INetwork:
        network = INetwork()
        network._parsed = self
        return network


class INetwork:
    """Has an `Add<Kind>Layer([descriptor], [constants], name=None)` for every kind of layer.

    Convolutions and FullyConnected that are given no weights take them on input slots 1 and 2.
    """

    def __init__(self) -> None:
        self._layers: list[IConnectableLayer] = []
        self._parsed: Blueprint | None = None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., IConnectableLayer]: ...

    def _add(self, record: Record) -> IConnectableLayer:
        if self._parsed:
            raise ArmNNError("layers cannot be added to a parsed network")
        self._layers.append(IConnectableLayer(record))
        return self._layers[-1]

    def AddInputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        return self._add(Record("Input", name or "", binding_id=id))

    def AddOutputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        return self._add(Record("Output", name or "", binding_id=id))


def _constant(tensor: ConstTensor) -> Value:
    """A copy, so that the caller may reuse the array."""
    if not isinstance(tensor, ConstTensor):
        raise TypeError(f"a layer's constants are ConstTensors, got {type(tensor).__name__}")
    with as_runtime_errors():
        encoding = to_info(tensor.GetInfo()).encoding
    array = np.array(tensor.get_memory_area(), order="C").reshape(tuple(tensor.GetShape()))
    return Value(TensorType(array.shape, encoding), constant=array)


def _layer_method(kind: str) -> Callable[..., IConnectableLayer]:
    held = [name for name in schema.defaults(f"{kind}Layer") if name not in ("base", "descriptor")]
    expected = ["descriptor"] * (f"{kind}Descriptor" in CLASSES) + [name.lower() for name in held]
    required = [name for name in expected if name not in ("weights", "biases")]

    def method(self: INetwork, *arguments: Any, **keywords: Any) -> IConnectableLayer:
        # The name comes last however many constants are left out. Each method has its own word for the descriptor.
        if arguments and (isinstance(arguments[-1], str) or len(arguments) > len(expected)):
            arguments, keywords = arguments[:-1], {**keywords, "name": arguments[-1]}
        given = dict(zip(expected, arguments, strict=False))
        for word, value in keywords.items():
            given["descriptor" if "desc" in word.lower() else "parameters" if word == "params" else word] = value
        if len(arguments) > len(expected) or not {*required} <= given.keys() <= {*expected, "name"}:
            raise TypeError(f"Add{kind}Layer takes {', '.join([*expected, 'name'])}, got {', '.join(given)}")
        tensors = {name: given.get(name.lower()) for name in held}
        if parameters := tensors.pop("parameters", None):
            tensors = {item.name.removeprefix("m_"): getattr(parameters, item.name) for item in fields(parameters)}
        constants = {name: _constant(tensor) for name, tensor in tensors.items() if tensor is not None}
        descriptor = descriptor_fields(kind, given["descriptor"]) if "descriptor" in given else {}
        return self._add(Record(kind, given.get("name") or "", descriptor=descriptor, constants=constants))

    method.__name__ = f"Add{kind}Layer"
    method.__doc__ = f"Add{kind}Layer({', '.join([*expected, 'name=None'])})"
    return method


for _kind in KINDS:
    if _kind not in ("Input", "Output"):
        setattr(INetwork, f"Add{_kind}Layer", _layer_method(_kind))


def blueprint_of(network: INetwork) -> Blueprint:
    if network._parsed:
        return network._parsed
    places = {layer: place for place, layer in enumerate(network._layers)}
    graph = to_graph([_record(layer, places) for layer in network._layers], ReadOptions())
    if graph.is_deferred or not graph.outputs:
        raise ArmNNError(graph.metadata.get("deferred", "the network has no Output layer"))
    verify(graph)
    return Blueprint(graph)


def _record(layer: IConnectableLayer, places: Mapping[IConnectableLayer, int]) -> Record:
    record = replace(layer._record, inputs=[], outputs=[])
    for index, slot in enumerate(layer._inputs):
        if slot._source is None or slot._source._owner not in places:
            raise ArmNNError(f"input slot {index} of the {layer} is not connected to a layer of this network")
        record.inputs.append(Slot(places[slot._source._owner], slot._source._index))
    for output in layer._outputs:
        if output._info is None and (len(output) or record.kind == "Input"):
            raise ArmNNError(f"the TensorInfo is not set on output slot {output._index} of the {layer}")
        info = output.GetTensorInfo()
        if record.kind == "Softmax" and info.IsQuantized() and not info.GetQuantizationScale():
            info = TensorInfo(info.GetShape(), info.GetDataType(), 1 / 256)  # Optimize sets this in Arm NN.
        record.outputs.append(to_info(info))
    if record.kind == "DepthwiseConvolution2d":
        record.descriptor = record.descriptor | {"ChannelsLastWeights": _has_channels_last_weights(layer)}
    return record


def _has_channels_last_weights(layer: IConnectableLayer) -> bool:
    """Release 21.08 changed depthwise weights from [M, I, H, W] to [1, H, W, I * M]. The older form wins if it fits."""
    record, source = layer._record, layer._inputs[0]._source
    if "Weights" not in record.constants:
        return True
    assert source is not None
    shape, weights = tuple(source.GetTensorInfo().GetShape()), record.constants["Weights"].shape
    channels = shape[1:2] if record.descriptor["DataLayout"] == "NCHW" else shape[3:]
    return len(shape) == 4 and weights[:1] == (1,) and weights[1:2] != channels
