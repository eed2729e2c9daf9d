"""Parsing a model without copying its weights, and turning its tensors into arrays."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf import text_format
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper

from strop.formats.detect import is_text
from strop.formats.source import Source
from strop.formats.wire import fields, nested
from strop.graph import Array, ModelError, TensorType, UnsupportedError, Value
from strop.graph.verify import check_type

_PLAIN = {
    *("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
}
_NARROW_INTEGERS = {"INT4": (-8, 7), "UINT4": (0, 15), "INT2": (-2, 1), "UINT2": (0, 3)}


class Widened(Value):
    """A constant of a type such as INT4 or FLOAT8, held in a wider one. Only conversions may read it."""

    code: int


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else f"number {code}"


def dtype_of(code: int) -> np.dtype[Any]:
    if type_name(code) not in _PLAIN:
        raise UnsupportedError(f"the data type {type_name(code)} is not one of {', '.join(sorted(_PLAIN))}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def narrow_range(code: int) -> tuple[int, int] | None:
    """The codes of an integer type of under 8 bits; None for any other type."""
    return _NARROW_INTEGERS.get(type_name(code))


def holding_dtype(code: int) -> np.dtype[Any]:
    """The dtype in which a constant of this type is kept."""
    if codes := narrow_range(code):
        return np.dtype(np.int8 if codes[0] else np.uint8)
    return np.dtype(np.float32) if type_name(code).startswith(("FLOAT8", "FLOAT6", "FLOAT4")) else dtype_of(code)


class ModelFile:
    """The parsed `model`, whose main graph's weights stay where they are in the file's bytes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = ModelProto()
        self.raw: dict[str, memoryview] = {}
        if is_text(source.data):
            text_format.Parse(source.data.decode("utf-8-sig"), self.model)
            return
        for graph in self._merge(self.model, 0, len(source.data), ModelProto.GRAPH_FIELD_NUMBER):
            for stored in self._merge(self.model.graph, *graph, GraphProto.INITIALIZER_FIELD_NUMBER):
                tensor = self.model.graph.initializer.add()
                for start, end in list(self._merge(tensor, *stored, TensorProto.RAW_DATA_FIELD_NUMBER)):
                    self.raw[tensor.name] = memoryview(source.data)[start:end]

    def _merge(self, message: Any, start: int, end: int, apart: int) -> Iterator[tuple[int, int]]:
        """Parse a span of the file into `message`, except for the field numbered `apart`, whose spans are yielded."""
        data, wanted = memoryview(self.source.data), nested(apart)
        parsed = previous = start
        for tag, first, last in fields(self.source.data, start, end):
            if tag == wanted and last <= end:
                message.MergeFromString(data[parsed:previous])
                parsed = last
                yield first, last
            previous = last
        message.MergeFromString(data[parsed:end])

    def constant(self, tensor: TensorProto | SparseTensorProto, raw: memoryview | None = None) -> Value:
        """A stored tensor. `raw` is its entry in `self.raw`, if it has one."""
        code = tensor.values.data_type if isinstance(tensor, SparseTensorProto) else tensor.data_type
        declared = TensorType(tensor.dims, holding_dtype(code))
        check_type(declared)
        array = self._dense(tensor) if isinstance(tensor, SparseTensorProto) else self._array(tensor, raw)
        if type_name(code) in _PLAIN:
            return Value(declared, constant=array)
        widened = Widened(declared, constant=array.astype(declared.dtype))
        widened.code = code
        return widened

    def _array(self, tensor: TensorProto, raw: memoryview | None = None) -> Array:
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external(tensor)
        try:
            if raw is None:
                return numpy_helper.to_array(tensor)
            if type_name(tensor.data_type) not in _PLAIN:
                packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(raw))
                return numpy_helper.to_array(packed)
            array = np.frombuffer(raw, dtype_of(tensor.data_type)).reshape(tensor.dims)
        except ValueError as error:
            raise ModelError(f"the data of {tensor.name!r} do not fit its shape {tensor.dims}: {error}") from None
        return array.view(np.uint8) != 0 if array.dtype == np.bool_ else array

    def _external(self, tensor: TensorProto) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        try:
            path = self.source.beside(entries.get("location", ""))
        except ModelError as error:
            raise ModelError(f"the external data of {tensor.name!r} cannot be read: {error}") from None
        needed = math.prod(tensor.dims) * holding_dtype(tensor.data_type).itemsize
        offset, available = int(entries.get("offset", 0)), path.stat().st_size
        if type_name(tensor.data_type) not in _PLAIN:  # Packed, so `needed` is only a bound.
            needed = min(int(entries.get("length", available - offset)), needed)
        if offset < 0 or needed < 0 or offset + needed > available or int(entries.get("length", needed)) < needed:
            raise ModelError(
                f"the external data file {path} is cut off or is not this model's: {tensor.name!r} needs "
                f"{needed:,} bytes from offset {offset:,}, and the file has {available:,}"
            )
        # Read, not mapped: a mapped file that is later truncated would kill the process.
        return np.fromfile(path, np.uint8, needed, offset=offset).data

    def _dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = self._array(sparse.values), self._array(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense
