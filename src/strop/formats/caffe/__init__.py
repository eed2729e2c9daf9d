"""The reader of Caffe models. Tensors are named by the tops that hold them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from strop.formats.base import Layer, Reader
from strop.formats.caffe.forks import FORK_CONVERTERS
from strop.formats.caffe.layers import CONVERTERS
from strop.formats.caffe.net import NetFile, Record, blob_shape, is_deployed, open_model
from strop.formats.caffe.ssd import SSD_CONVERTERS
from strop.formats.source import ReadOptions, Source
from strop.graph import FLOAT32, Encoding, Graph, ModelError, Value
from strop.ops import Builder
from strop.ops.custom import custom, is_registered

_CONVERTERS = CONVERTERS | FORK_CONVERTERS | SSD_CONVERTERS
_TRAINING_ONLY = ("Accuracy", "DetectionEvaluate", "HDF5Output")


class Blob(NamedTuple):
    """A top as one layer wrote it. A later layer that works in place makes a new one of the same name."""

    name: str
    writer: int


class Wiring:
    """The layers that a deployed net runs, connected by blobs."""

    def __init__(self, model: NetFile) -> None:
        self.layers: list[Layer[Blob]] = []
        self.shapes: dict[Blob, Sequence[int] | None] = {}
        self.latest: dict[str, Blob] = {}
        self.silenced: set[Blob] = set()
        net = model.net
        for index, name in enumerate(net.input):
            shape = net.input_shape[index].dim if net.input_shape else net.input_dim[4 * index : 4 * index + 4]
            self._add_input(str(name), tuple(shape) or None)
        for index, record in enumerate(model.records):
            # A net saved in training has its only data layer in that phase.
            if is_deployed(record, net.state) or record.kind.endswith("Data"):
                self._add(index, record)

    def _add_input(self, name: str, shape: Sequence[int] | None) -> None:
        self.latest[name] = Blob(name, -1)
        self.shapes[self.latest[name]] = shape

    def _add(self, index: int, record: Record) -> None:
        kind, tops = record.kind, list(map(str, record.message.top))
        if kind == "Input" or (kind.endswith("Data") and not record.message.bottom):
            for position, name in enumerate(tops):
                self._add_input(name, _input_shape(record, position))
            return
        if "Loss" in kind or kind in _TRAINING_ONLY:
            return
        for name in record.message.bottom:
            if name not in self.latest:
                raise ModelError(f"{kind} {record.name!r} reads {name!r}, which no earlier layer writes")
        bottoms = [self.latest[name] for name in record.message.bottom]
        if kind == "Silence":
            self.silenced.update(bottoms)
        elif kind == "Split" and record.name.endswith("_split"):  # Caffe adds these itself when it saves a net.
            self.latest.update(dict.fromkeys(tops, bottoms[0]))
        else:
            self.layers.append(Layer(record.name, kind, bottoms, [Blob(name, index) for name in tops], record))
            self.latest.update((blob.name, blob) for blob in self.layers[-1].outputs)

    def consumed(self) -> set[Blob]:
        return {blob for layer in self.layers for blob in layer.inputs}

    def inputs(self) -> dict[str, Blob]:
        """Labels, which only losses read, are left out."""
        consumed = self.consumed()
        return {blob.name: blob for blob in self.shapes if blob in consumed}

    def outputs(self) -> dict[str, Blob]:
        used = self.consumed() | self.silenced
        return {blob.name: blob for layer in self.layers for blob in layer.outputs if blob not in used}

    def names(self) -> dict[str, Blob]:
        """A layer's name stands for its top too, which is the way to reach a blob between two in-place layers."""
        return {layer.name: layer.outputs[0] for layer in self.layers if layer.outputs} | self.latest


def _input_shape(record: Record, position: int) -> Sequence[int] | None:
    if record.kind == "Input" and (shapes := record.message.input_param.shape):
        return tuple(shapes[min(position, len(shapes) - 1)].dim)
    if record.kind == "MemoryData" and position == 0:
        sizes = record.message.memory_data_param
        return sizes.batch_size, sizes.channels, sizes.height, sizes.width
    return None


def _custom(g: Builder, record: Record, *bottoms: Value) -> list[Value]:
    """A registered layer gets its bottoms, then its weights, and the fields of its `_param` blocks as attributes."""
    weights = [g.constant(record.weights(index, blob_shape(blob))) for index, blob in enumerate(record.blobs)]
    blocks = [block for key, found in record.text.items() if key.endswith("_param") for block in found]
    attributes = {key: values[0] if len(values) == 1 else values for block in blocks for key, values in block.items()}
    return custom(g, record.kind, [*bottoms, *weights], attributes, [None] * len(record.message.top))


class CaffeReader(Reader[Blob]):
    def __init__(self, wiring: Wiring, options: ReadOptions) -> None:
        super().__init__(options)
        self.wiring = wiring

    def declared(self, key: Blob) -> tuple[Sequence[Any] | None, Encoding]:
        if key in self.wiring.shapes:
            return self.wiring.shapes[key], FLOAT32
        found = CaffeReader(self.wiring, self.options).computed_type(key, self.wiring.layers, self.wiring.inputs())
        return found.shape if found else None, FLOAT32

    def converter(self, layer: Layer[Blob]) -> Callable[[Any, Layer[Blob]], Value | Sequence[Value]] | None:
        return CaffeReader._convert if layer.kind in _CONVERTERS or is_registered(layer.kind) else None

    def name_of(self, key: Blob) -> str:
        return key.name

    def _convert(self, layer: Layer[Blob]) -> Value | Sequence[Value]:
        return _CONVERTERS.get(layer.kind, _custom)(self.g, layer.raw, *(self[blob] for blob in layer.inputs))


def read(source: Source, options: ReadOptions) -> Graph:
    wiring = Wiring(open_model(source))
    return CaffeReader(wiring, options).read(wiring.layers, wiring.inputs(), wiring.outputs(), wiring.names())
