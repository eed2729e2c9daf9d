"""FlatBuffer tables to dictionaries and back, as `schema` describes them. Enum values are their members' names."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from strop.formats.armnn.schema import ENUMS, Field, defaults, fields
from strop.graph import ModelError, UnsupportedError

_FLAGS = {
    "bool": number_types.BoolFlags,
    "float32": number_types.Float32Flags,
    "int32": number_types.Int32Flags,
    "uint8": number_types.Uint8Flags,
    "uint32": number_types.Uint32Flags,
}
_OFFSET = number_types.UOffsetTFlags


class Decoder:
    """Reads tables from one buffer. A union's value is its position, for a later call of `table`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Offsets can name the same bytes over and over, so the work is held to the file's size.
        self._budget = len(data)

    def root(self, name: str) -> dict[str, Any]:
        return self.table(name, Table(self.data, 0).Indirect(0))

    def table(self, name: str, position: int) -> dict[str, Any]:
        self._spend(4)
        table, record = Table(self.data, position), defaults(name)
        for slot, field in enumerate(fields(name)):
            if offset := table.Offset(4 + 2 * slot):
                record[field.name] = self._field(table, field.type, offset)
        return record

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise ModelError("the Arm NN file is damaged: its tables hold more than its size allows")

    def _field(self, table: Table, kind: str, offset: int) -> Any:
        position = table.Pos + offset
        if kind in _FLAGS:
            return table.Get(_FLAGS[kind], position)
        if kind in ENUMS:
            if (number := self.data[position]) >= len(ENUMS[kind]):
                raise UnsupportedError(f"{kind} {number} is unknown; the known ones are {', '.join(ENUMS[kind])}")
            return ENUMS[kind][number]
        if kind == "pair":
            return table.Get(_OFFSET, position), table.Get(_OFFSET, position + 4)
        if kind == "string":
            self._spend(table.VectorLen(offset))
            return table.String(position).decode(errors="replace")
        if kind == "union":
            return table.Indirect(position)
        if kind.startswith("array"):
            return np.frombuffer(self.data, f"<i{kind[-1]}", table.VectorLen(offset), table.Vector(offset))
        if kind.startswith("["):
            return self._vector(table, kind[1:-1], table.Vector(offset), table.VectorLen(offset))
        return self.table(kind, table.Indirect(position))

    def _vector(self, table: Table, kind: str, start: int, length: int) -> Sequence[Any]:
        self._spend(length)
        if kind in _FLAGS:
            return tuple(np.frombuffer(self.data, np.dtype(kind).newbyteorder("<"), length, start).tolist())
        items = [self.table(kind, table.Indirect(start + 4 * index)) for index in range(length)]
        return [item["data"] for item in items] if kind == "UintVector" else items


class _Encoder(flatbuffers.Builder):  # type: ignore[misc]
    """Stores an array once however many layers hold it, as the steps of an unrolled sequence do."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[int, int] = {}


def encode(name: str, record: Mapping[str, Any]) -> bytes:
    """A whole buffer. A union's value is its table's name and its record; missing fields keep their defaults."""
    builder = _Encoder()
    try:
        builder.Finish(_add_table(builder, name, record), b"ARMN")
    except flatbuffers.builder.BuilderSizeError:
        raise UnsupportedError("the graph is larger than the 2 GiB that an .armnn file can hold") from None
    return bytes(builder.Output())


def _add_table(builder: _Encoder, name: str, record: Mapping[str, Any]) -> int:
    given = [(slot, field) for slot, field in enumerate(fields(name)) if record.get(field.name) is not None]
    offsets = {
        slot: _add_object(builder, field.type, record[field.name])
        for slot, field in given
        if field.type not in (*_FLAGS, *ENUMS, "pair")
    }
    builder.StartObject(len(fields(name)))
    for slot, field in given:
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            _add_inline(builder, slot, field, record[field.name])
    return builder.EndObject()


def _add_inline(builder: _Encoder, slot: int, field: Field, value: Any) -> None:
    if field.type == "pair":
        builder.Prep(4, 8)
        builder.PrependUint32(value[1])
        builder.PrependUint32(value[0])
        builder.Slot(slot)
    elif field.type in ENUMS:
        builder.PrependInt8Slot(slot, ENUMS[field.type].index(value), ENUMS[field.type].index(field.default))
    else:
        builder.PrependSlot(_FLAGS[field.type], slot, value, field.default)


def _add_object(builder: _Encoder, kind: str, value: Any) -> int:
    if kind == "string":
        return builder.CreateString(value)
    if kind == "union":
        return _add_table(builder, *value)
    if kind.startswith("array"):
        if id(value) not in builder.arrays:
            bits = np.ascontiguousarray(value).reshape(-1).view(f"i{kind[-1]}")
            builder.arrays[id(value)] = builder.CreateNumpyVector(bits)
        return builder.arrays[id(value)]
    if not kind.startswith("["):
        return _add_table(builder, kind, value)
    if (element := kind[1:-1]) in _FLAGS:
        return builder.CreateNumpyVector(np.array(value, element))
    items = [_add_table(builder, element, {"data": item} if element == "UintVector" else item) for item in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()
