"""The bytes of an `.armnn` file to layer records, and back."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from strop.formats.armnn.network import Info, Record, Slot, data_type_of, encoding_of
from strop.formats.armnn.schema import LAYERS, defaults, fields
from strop.formats.armnn.tables import Decoder, encode
from strop.formats.base import refuse_unknown
from strop.graph import ModelError, StropError, TensorType, Value

_KINDS = dict(enumerate(LAYERS, 1))
_TAGS = {kind: tag for tag, kind in _KINDS.items()}
_UNKNOWN_RANK, _KNOWN_RANK, _SCALAR = range(3)
_BINDABLE = ("Input", "Output")


def decode_network(data: bytes) -> list[Record]:
    decoder = Decoder(data)
    root = decoder.root("SerializedGraph")
    entries, versions = root["layers"], root["versions"] or defaults("FeatureVersions")
    kinds = [_KINDS.get(entry["tag"], f"layer type {entry['tag']}") for entry in entries]
    # Every kind but the two bindable ones starts like an Addition, which is enough to tell its name.
    tables = [
        decoder.table(f"{kind if kind in LAYERS else 'Addition'}Layer", entry["layer"])
        for kind, entry in zip(kinds, entries, strict=True)
    ]
    bases = [table["base"].get("base", table["base"]) for table in tables]
    refuse_unknown((kind, base["name"]) for kind, base in zip(kinds, bases, strict=True) if kind not in LAYERS)
    places = {base["index"]: place for place, base in enumerate(bases)}
    if len(places) < len(bases):
        raise ModelError("the Arm NN file is damaged: two of its layers have the same index")
    records = []
    for kind, table, base in zip(kinds, tables, bases, strict=True):
        try:
            records.append(_decode_layer(decoder, kind, table, base, places))
        except StropError as error:
            raise type(error)(f"{kind} {base['name']!r}: {error}") from None
        if kind == "DepthwiseConvolution2d":
            records[-1].descriptor["ChannelsLastWeights"] = versions["weightsLayoutScheme"] > 0
    return records


def _decode_layer(
    decoder: Decoder, kind: str, table: Mapping[str, Any], base: Mapping[str, Any], places: Mapping[int, int]
) -> Record:
    record = Record(kind, base["name"], binding_id=table["base"].get("bindingId", 0))
    for index, slot in enumerate(sorted(base["inputSlots"], key=lambda slot: slot["index"])):
        if slot["connection"] is None or slot["connection"][0] not in places:
            raise ModelError(f"its input {index} is not connected")
        record.inputs.append(Slot(places[slot["connection"][0]], slot["connection"][1]))
        if slot["isOverridden"]:
            record.overrides[index] = _decode_info(slot["overriddenInfo"])
    outputs = sorted(base["outputSlots"], key=lambda slot: slot["index"])
    record.outputs = [_decode_info(slot["info"]) for slot in outputs]
    record.descriptor = table.get("descriptor") or defaults(f"{kind}Descriptor")
    for name, tensor in (table.get("parameters") or table).items():
        if name[0].isupper() and tensor is not None:
            record.constants[name] = _decode_constant(decoder, tensor)
    return record


def _decode_info(info: Mapping[str, Any]) -> Info:
    shape = info["dimensions"]
    if info["dimensionality"] == _UNKNOWN_RANK:
        shape = None
    elif info["specificity"]:
        shape = tuple(size if known else None for size, known in zip(shape, info["specificity"], strict=False))
    scale = info["scales"] or info["scale"]
    return Info(shape, encoding_of(info["dataType"], scale, info["offset"], info["quantizationDim"]))


def _decode_constant(decoder: Decoder, tensor: Mapping[str, Any]) -> Value:
    """The union's tag is not trusted: release 20.08 leaves it out for QAsymmS8, and the type tells the width."""
    shape, encoding = tensor["info"]["dimensions"], _decode_info(tensor["info"]).encoding
    stored = decoder.table(f"Data{encoding.dtype.itemsize}", tensor["data"])["data"]
    if stored.size != prod(shape):
        raise ModelError(f"a constant of shape {list(shape)} holds {stored.size} elements")
    array = stored != 0 if encoding.dtype == np.bool_ else stored.view(encoding.dtype)
    return Value(TensorType(shape, encoding), constant=array.reshape(shape))


def encode_network(records: Sequence[Record]) -> bytes:
    """A file in the oldest conventions (embedded weights, depthwise ones as [M, I, H, W]), which all releases read."""
    layers = [
        {"tag": _TAGS[record.kind], "layer": (f"{record.kind}Layer", _encode_layer(index, record))}
        for index, record in enumerate(records)
    ]
    inputs, outputs = ([record.binding_id for record in records if record.kind == kind] for kind in _BINDABLE)
    root = {"layers": layers, "inputIds": inputs, "outputIds": outputs, "versions": {"bindingIdsScheme": 1}}
    return encode("SerializedGraph", root)


def _encode_layer(index: int, record: Record) -> dict[str, Any]:
    base: dict[str, Any] = {
        "index": index,
        "name": record.name,
        "layerType": LAYERS[record.kind].number,
        "inputSlots": [{"index": at, "connection": slot} for at, slot in enumerate(record.inputs)],
        "outputSlots": [{"index": at, "info": _encode_info(info)} for at, info in enumerate(record.outputs)],
    }
    if record.kind in _BINDABLE:
        base = {"base": base, "bindingId": record.binding_id}
    constants = {name: _encode_constant(value) for name, value in record.constants.items()}
    if any(field.name == "parameters" for field in fields(f"{record.kind}Layer")):
        constants = {"parameters": constants}
    return {"base": base, "descriptor": record.descriptor, **constants}


def _encode_info(info: Info) -> dict[str, Any]:
    table = {
        "dimensions": info.shape,
        "dataType": data_type_of(info.encoding),
        "dimensionality": _KNOWN_RANK if info.shape else _SCALAR,
        "scale": 0.0,
    }
    if quantization := info.encoding.quantization:
        table |= {"scale": float(np.ravel(quantization.scale)[0]), "offset": int(np.ravel(quantization.zero_point)[0])}
        if quantization.axis is not None:
            table |= {"scales": quantization.scale, "quantizationDim": quantization.axis}
    return table


def _encode_constant(value: Value) -> dict[str, Any]:
    width = value.dtype.itemsize
    data = (f"Data{width}", {"data": value.constant})
    return {"info": _encode_info(Info(value.shape, value.encoding)), "tag": width.bit_length(), "data": data}
