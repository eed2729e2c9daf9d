"""The five parsers, over `strop.read`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

import strop
from strop.formats.detect import TITLES, Format, detect
from strop.formats.source import Source
from strop.graph import Graph
from strop.pyarmnn.errors import ArmNNError, as_runtime_errors
from strop.pyarmnn.network import Blueprint, INetwork
from strop.pyarmnn.tensors import Binding, tensor_info

File = str | PathLike[str]
Shapes = Mapping[str, Iterable[int]]


def parse(source: Source, kind: Format | None, shapes: Shapes | None = None, **cuts: Sequence[str] | None) -> Blueprint:
    """Read a model as Arm NN's parsers would: in the expected format, with fixed shapes and with binding ids."""
    if (found := detect(source.data, str(source))) != (kind or found):
        raise ArmNNError(f"{source} is in {TITLES[found]}'s format, not in {TITLES[kind or found]}'s")
    options: dict[str, Any] = {"shapes": {name: tuple(shape) for name, shape in (shapes or {}).items()}, **cuts}
    graph = strop.read(source, **options)
    if free := _settled_shapes(graph):
        options["shapes"] |= free
        graph = strop.read(source, **options)
    if graph.is_deferred:
        raise ArmNNError(f"Arm NN's API needs fixed shapes: {graph.metadata['deferred']}")
    own = _tflite_ids(source) if found == "tflite" else graph.metadata.get("binding_ids", {})
    graph.metadata["binding_ids"] = {
        side: _binding_ids(names, own.get(side, {}))
        for side, names in (("inputs", graph.inputs), ("outputs", graph.outputs))
    }
    # Loading the bytes finds compiled code in the disk cache, whatever has become of the file by then.
    return Blueprint(graph, None if graph.metadata["files"] else partial(strop.load, source.data, **options))


def _settled_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Shapes for the inputs with free axes: the file's defaults, or a batch of 1."""
    shapes = {}
    for name, value in graph.inputs.items():
        if not value.type.is_static:
            shape = graph.metadata.get("default_shapes", {}).get(name)
            shapes[name] = shape or (value.shape[0] if isinstance(value.shape[0], int) else 1, *value.shape[1:])
            if not all(isinstance(size, int) for size in shapes[name]):
                raise ArmNNError(f"the input {name!r} is {value.type}; give its shape")
    return shapes


def _tflite_ids(source: Source) -> dict[str, dict[str, int]]:
    from strop.formats.tflite.file import ModelFile

    ids = {name: index << 8 for index, name in enumerate(ModelFile(source.data).subgraph(0).tensor_names())}
    return {"inputs": ids, "outputs": ids}


def _binding_ids(names: Iterable[str], own: Mapping[str, int]) -> dict[str, int]:
    """The format's own ids if it has one for each name, or else their places."""
    has_own = all(name in own for name in names)
    return {name: own[name] if has_own else place for place, name in enumerate(names)}


class _Parser:
    _format: Format
    _graph: Graph | None = None

    def _create(self, source: File | bytes, shapes: Shapes | None = None, outputs: Sequence[str] = ()) -> INetwork:
        with as_runtime_errors():
            # TensorFlow and Caffe models may start at any tensor whose shape is given.
            inputs = list(shapes) if shapes and outputs else None
            blueprint = parse(Source.open(source), self._format, shapes, inputs=inputs, outputs=outputs or None)
        self._graph = blueprint.graph
        return blueprint.network()

    def _parsed_graph(self) -> Graph:
        if self._graph is None:
            raise ArmNNError("no model has been parsed yet")
        return self._graph

    def _binding(self, side: str, name: str) -> Binding:
        graph = self._parsed_graph()
        if name not in (values := getattr(graph, side)):
            raise ArmNNError(f"No binding found for {name!r}. Possible {side} are: {list(values)}")
        with as_runtime_errors():
            return graph.metadata["binding_ids"][side][name], tensor_info(values[name].type)


class _NamedBindings(_Parser):
    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return self._binding("inputs", name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return self._binding("outputs", name)


@dataclass
class TfLiteParserOptions:
    """Accepted without effect: shapes are always inferred, and custom operators come from `strop.register_op`."""

    m_StandInLayerForUnsupported: bool = False
    m_InferAndValidate: bool = False
    m_AllowExpandedDims: bool = False


class ITfLiteParser(_Parser):
    """The network is the file's first subgraph; any others are its branches and loop bodies."""

    _format = "tflite"

    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        self._options = options

    def CreateNetworkFromBinaryFile(self, graphFile: File) -> INetwork:
        return self._create(graphFile)

    def CreateNetworkFromBinary(self, binaryContent: bytes) -> INetwork:
        return self._create(binaryContent)

    def GetSubgraphCount(self) -> int:
        return int(self._graph is not None)

    def _subgraph(self, subgraphId: int) -> Graph:
        if subgraphId != 0:
            raise ArmNNError(f"invalid subgraph index {subgraphId}: the network is subgraph 0")
        return self._parsed_graph()

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._subgraph(subgraphId).inputs)

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._subgraph(subgraphId).outputs)

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        self._subgraph(subgraphId)
        return self._binding("inputs", name)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        self._subgraph(subgraphId)
        return self._binding("outputs", name)


class IOnnxParser(_NamedBindings):
    _format = "onnx"

    def CreateNetworkFromBinaryFile(self, graphFile: File, inputShapes: Shapes | None = None) -> INetwork:
        return self._create(graphFile, inputShapes)

    CreateNetworkFromTextFile = CreateNetworkFromBinaryFile


class _CuttingParser(_NamedBindings):
    def CreateNetworkFromBinaryFile(
        self, graphFile: File, inputShapes: Shapes, requestedOutputs: Sequence[str]
    ) -> INetwork:
        return self._create(graphFile, inputShapes, requestedOutputs)

    CreateNetworkFromTextFile = CreateNetworkFromBinaryFile


class ITfParser(_CuttingParser):
    _format = "tensorflow"


class ICaffeParser(_CuttingParser):
    _format = "caffe"


class IDeserializer(_Parser):
    """As in Arm NN, `layerId` is not used to find a binding."""

    _format = "armnn"

    def CreateNetworkFromBinary(self, graphFile: File | bytes) -> INetwork:
        return self._create(graphFile)

    CreateNetworkFromBinaryFile = CreateNetworkFromBinary

    def GetNetworkInputBindingInfo(self, layerId: int, name: str) -> Binding:
        return self._binding("inputs", name)

    def GetNetworkOutputBindingInfo(self, layerId: int, name: str) -> Binding:
        return self._binding("outputs", name)
