"""A Caffe model's layers with their weights, in either of its two forms and from one file or two."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from strop.formats.base import listed
from strop.formats.caffe.schema import OLD_TYPES, Net
from strop.formats.detect import check_not_mistaken, is_text
from strop.formats.protobuf import label, outline, parse
from strop.formats.source import MissingFile, Source, caffe_neighbours, read_file
from strop.graph import Array, Dim, ModelError, UnsupportedError
from strop.graph.dims import product, static

_TEST_PHASE = 1
_NEED_WEIGHTS = {"Convolution", "Deconvolution", "InnerProduct", "BatchNorm", "PReLU", "Embed", "Normalize"}
_DEPLOY_ENDINGS = ("", "_deploy", ".deploy", "-deploy")


@dataclass
class Record:
    """One layer of a file. `text` is its outline if the file is text, which shows fields that the schema lacks."""

    message: Any
    text: dict[str, list[Any]] = field(default_factory=dict)
    blobs: Sequence[Any] = ()

    @property
    def name(self) -> str:
        return str(self.message.name)

    @property
    def kind(self) -> str:
        if self.message.DESCRIPTOR.name == "OldLayer":
            return OLD_TYPES[label(self.message, "type")][1]
        return str(self.message.python_param.layer if self.message.type == "Python" else self.message.type)

    @property
    def needs_weights(self) -> bool:
        return self.kind in _NEED_WEIGHTS or (self.kind in ("Scale", "Bias") and len(self.message.bottom) == 1)

    def parameters(self, name: str) -> Any:
        """The field `<name>_param`. A setting in it that some fork added is refused, since it may change results."""
        found = getattr(self.message, f"{name}_param")
        written = (key for block in self.text.get(f"{name}_param", ()) for key in block)
        unknown = [key for key in written if key not in found.DESCRIPTOR.fields_by_name]
        unknown += [f"field {extra.field_number}" for extra in UnknownFieldSet(found)]
        if unknown:
            raise UnsupportedError(f"{name}_param has {listed(unknown)}, which Caffe itself does not define")
        return found

    def weights(self, index: int, shape: Sequence[Dim] = (-1,)) -> Array:
        """A blob in the shape that the layer needs. Old files pad shapes with ones, so those are not compared."""
        if index >= len(self.blobs):
            raise ModelError(f"it needs {index + 1} blobs of weights, and the .caffemodel has {len(self.blobs)} for it")
        blob = self.blobs[index]
        data = np.array(blob.double_data or blob.data, np.float32)
        if -1 not in shape and (product(shape) != data.size or _squeezed(shape) != _squeezed(blob_shape(blob))):
            raise ModelError(f"it needs weights of shape {list(shape)}, got {data.size} as {list(blob_shape(blob))}")
        return data.reshape(static(shape))


def blob_shape(blob: Any) -> tuple[int, ...]:
    return (blob.num, blob.channels, blob.height, blob.width) if blob.HasField("num") else tuple(blob.shape.dim)


def _squeezed(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape if size != 1]


def is_deployed(record: Record, state: Any) -> bool:
    """Whether a layer's `include` and `exclude` rules keep it in the test phase."""

    def applies(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == _TEST_PHASE)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    if record.message.include:
        return any(map(applies, record.message.include))
    return not any(map(applies, record.message.exclude))


@dataclass
class NetFile:
    """One `.prototxt` or `.caffemodel`."""

    net: Any
    records: list[Record]

    @classmethod
    def parse(cls, data: bytes, name: str) -> "NetFile":
        check_not_mistaken(data, name)
        net = parse(Net, data, name)
        if any(layer.HasField("layer") for layer in net.layers):
            raise UnsupportedError(f"{name} has Caffe's first layer format; convert it with `upgrade_net_proto_*`")
        messages = [*net.layers, *net.layer]
        records = [Record(message, blobs=message.blobs) for message in messages]
        if is_text(data):
            text = outline(data)
            for record, fields in zip(records, [*text.get("layers", ()), *text.get("layer", ())], strict=True):
                record.text = fields
        return cls(net, records)

    @classmethod
    def open(cls, path: Path) -> "NetFile":
        return cls.parse(read_file(path), str(path))

    def unweighted(self) -> list[str]:
        """The layers that need weights and have none."""
        lacking = (record for record in self.records if record.needs_weights and not record.blobs)
        return [record.name for record in lacking if is_deployed(record, self.net.state)]

    def with_weights(self, trained: "NetFile") -> "NetFile":
        blobs = {record.name: record.blobs for record in trained.records if record.blobs}
        records = [Record(old.message, old.text, blobs.get(old.name, old.blobs)) for old in self.records]
        return NetFile(self.net, records)


def open_model(source: Source) -> NetFile:
    """The model that `source` is one file of."""
    given = NetFile.parse(source.data, str(source))
    if not is_text(source.data):
        path = _partner(source, ".prototxt")
        if path is None:
            return given
        paired = NetFile.open(path).with_weights(given)
        # A description that merely shares the folder counts only if these weights fit it.
        is_stranger = source.path is not None and _stem(path) != _stem(source.path)
        return given if is_stranger and (paired.unweighted() or not paired.records) else paired
    if not given.unweighted():
        path = _partner(source, ".caffemodel", by_name_only=True)
        return given.with_weights(NetFile.open(path)) if path else given
    path = _partner(source, ".caffemodel")
    if path is None:
        wanted = f"{_stem(source.path)}.caffemodel beside it" if source.path else "to be read from a path"
        raise ModelError(f"{source} holds no weights for {listed(given.unweighted())}; it needs {wanted}")
    return given.with_weights(NetFile.open(path))


def _stem(path: Path) -> str:
    """What a model's two files have in common."""
    stem = path.name.removesuffix(".txt").removesuffix(".prototxt").removesuffix(".caffemodel")
    return min((stem.removesuffix(ending) for ending in _DEPLOY_ENDINGS), key=len)


def _partner(source: Source, other: str, *, by_name_only: bool = False) -> Path | None:
    """The model's other file: the one of the same name, or else the only one in a folder that holds one model."""
    if source.path is None:
        return None
    names = [f"{_stem(source.path)}{ending}{other}" for ending in _DEPLOY_ENDINGS]
    names.insert(0, source.path.with_suffix(other).name)
    if source.address:
        return _first_on_hub(source, [names[0], "deploy.prototxt"] if other == ".prototxt" else names[:2])
    present = caffe_neighbours(source.path)
    found = [name for name in [*names, f"{names[0]}.txt"] if name in present]
    if not found and not by_name_only and sum(name.endswith(".caffemodel") for name in present) == 1:
        others = [name for name in present if name.removesuffix(".txt").endswith(other)]
        others = [name for name in others if "deploy" in name] or [name for name in others if "solver" not in name]
        found = others if len(others) == 1 else []
    return source.beside(found[0]) if found else None


def _first_on_hub(source: Source, names: Sequence[str]) -> Path | None:
    for name in names:
        try:
            return source.beside(name)
        except MissingFile:
            continue
    return None
