"""The labels and normalization in a model's embedded metadata: a second flatbuffer, and a zip at the file's end."""

import io
import zipfile
import zlib
from contextlib import suppress
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from strop.formats.source import ReadOptions
from strop.formats.tflite.file import ModelFile, damage_reported, field_offset
from strop.graph import ModelError

# Field numbers and enumerations of metadata_schema.fbs.
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_PROCESS_UNITS, _ASSOCIATED_FILES = 4, 6
_FILE_NAME, _FILE_TYPE = 0, 2
_NORMALIZATION = 1
_LABEL_FILES = (2, 3)  # A label for each index of an axis, or for each value.
_LARGEST_LABEL_FILE = 2**26


def embedded_metadata(file: ModelFile, options: ReadOptions) -> dict[str, Any]:
    """Whichever of "mean", "std" (of an input) and "labels" (of an output) the file holds and a cut leaves valid."""
    found: dict[str, Any] = {}
    if (buffer := file.metadata.get("TFLITE_METADATA")) is None:
        return found
    # The model runs without its metadata, so damage there does not stop it.
    with suppress(ModelError, zipfile.BadZipFile, zlib.error, RuntimeError), damage_reported("the metadata"):
        data = buffer.tobytes()
        subgraph = _tables(Table(data, Table(data, 0).Indirect(0)), _SUBGRAPHS)[0]
        if options.inputs is None:
            found |= _normalization(subgraph)
        if options.outputs is None:
            found |= _labels(subgraph, file)
    return found


def _tables(table: Table, field: int) -> list[Table]:
    if not (offset := field_offset(table, field)):
        return []
    start = table.Vector(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(table.VectorLen(offset))]


def _byte(table: Table, field: int) -> int:
    return table.GetSlot(4 + 2 * field, 0, number_types.Uint8Flags)


def _normalization(subgraph: Table) -> dict[str, list[float]]:
    for unit in (unit for tensor in _tables(subgraph, _INPUTS) for unit in _tables(tensor, _PROCESS_UNITS)):
        if _byte(unit, 0) == _NORMALIZATION:
            figures = Table(unit.Bytes, unit.Indirect(unit.Pos + field_offset(unit, 1)))
            offsets = {"mean": field_offset(figures, 0), "std": field_offset(figures, 1)}
            if all(offsets.values()):
                floats = number_types.Float32Flags
                return {name: figures.GetVectorAsNumpy(floats, at).tolist() for name, at in offsets.items()}
    return {}


def _labels(subgraph: Table, file: ModelFile) -> dict[str, list[str]]:
    for entry in (entry for tensor in _tables(subgraph, _OUTPUTS) for entry in _tables(tensor, _ASSOCIATED_FILES)):
        if _byte(entry, _FILE_TYPE) in _LABEL_FILES:
            name = entry.String(entry.Pos + field_offset(entry, _FILE_NAME)).decode()
            with zipfile.ZipFile(io.BytesIO(file.data)) as archive:
                if archive.getinfo(name).file_size <= _LARGEST_LABEL_FILE:
                    return {"labels": archive.read(name).decode("utf-8-sig", "replace").splitlines()}
    return {}
