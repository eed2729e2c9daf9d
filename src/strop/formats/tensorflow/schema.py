"""The fields of TensorFlow's `GraphDef` that inference needs, and its attributes and tensors as Python values."""

import math
from typing import Any

import numpy as np

from strop.formats.protobuf import message_class
from strop.graph import Array, ModelError, TensorType, UnsupportedError
from strop.graph.verify import check_table, check_type

_TYPE_NAMES = """INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16
    QINT16 QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E4M3FNUZ
    FLOAT8_E4M3B11FNUZ FLOAT8_E5M2FNUZ INT4 UINT4"""
_TYPES = {f"DT_{name}": number for number, name in enumerate(_TYPE_NAMES.split())}
_REFERENCE = 100  # Added to a type's number, for a variable's output.

_MESSAGES = {
    "GraphDef": "Node[] node 1, Versions versions 4",
    "Versions": "int32 producer 1",
    "Node": "string name 1, string op 2, string[] input 3, Entry[] attr 5",
    "Entry": "string key 1, Attribute value 2",
    "Attribute": "List list 1, bytes s 2, int64 i 3, float f 4, bool b 5, Type type 6, Shape shape 7, Tensor tensor 8",
    "List": "bytes[] s 2, int64[] i 3, float[] f 4, bool[] b 5, Type[] type 6, Shape[] shape 7, Tensor[] tensor 8",
    "Shape": "Dim[] dim 2, bool unknown_rank 3",
    "Dim": "int64 size 1",
    "Tensor": """Type dtype 1, Shape tensor_shape 2, bytes tensor_content 4, float[] float_val 5,
        double[] double_val 6, int32[] int_val 7, int64[] int64_val 10, bool[] bool_val 11, int32[] half_val 13,
        uint32[] uint32_val 16, uint64[] uint64_val 17""",
}
GraphDef = message_class(
    "GraphDef", _MESSAGES, {"Type": _TYPES | {f"{name}_REF": number + _REFERENCE for name, number in _TYPES.items()}}
)

_PLAIN = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = {
    **{_TYPES[f"DT_{name.upper()}"]: name for name in _PLAIN},
    **{_TYPES[f"DT_Q{name.upper()}"]: name for name in ("int8", "uint8", "int16", "uint16", "int32")},
    _TYPES["DT_HALF"]: "float16",
    _TYPES["DT_FLOAT"]: "float32",
    _TYPES["DT_DOUBLE"]: "float64",
}
_VALUE_FIELDS = {"float32": "float_val", "float64": "double_val", "float16": "half_val", "bfloat16": "half_val"}


def dtype_of(number: int) -> np.dtype[Any]:
    number %= _REFERENCE
    if number == _TYPES["DT_BFLOAT16"]:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    if number not in _DTYPES:
        raise UnsupportedError(f"tensors of {list(_TYPES)[number]} are not supported")
    return np.dtype(_DTYPES[number])


def shape_of(shape: Any) -> tuple[int, ...] | None:
    """-1 is an unknown size, and None an unknown rank."""
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def array_of(tensor: Any) -> Array:
    dtype, shape = dtype_of(tensor.dtype), shape_of(tensor.tensor_shape) or ()
    check_type(TensorType(shape, dtype))
    count = math.prod(shape)
    if content := tensor.tensor_content:
        if len(content) != count * dtype.itemsize:
            raise ModelError(f"a tensor of {dtype}{list(shape)} holds {len(content)} bytes")
        return np.frombuffer(content, dtype).reshape(shape)
    field = _VALUE_FIELDS.get(dtype.name, f"{dtype.name}_val")
    given = np.array(getattr(tensor, field, tensor.int_val))
    given = given.astype(np.uint16).view(dtype) if field == "half_val" else given.astype(dtype)
    if given.size > count:
        raise ModelError(f"a tensor of {dtype}{list(shape)} holds {given.size} values")
    # A short list repeats its last value, and an empty one means zeros.
    if given.size <= 1:
        return np.broadcast_to(given[0] if given.size else np.zeros((), dtype), shape)
    check_table(TensorType((count - given.size,), dtype))
    return np.pad(given, (0, count - given.size), "edge").reshape(shape)


_READERS: dict[str, Any] = {"s": bytes.decode, "type": dtype_of, "shape": shape_of, "tensor": array_of}


def value_of(attribute: Any) -> Any:
    """A string, number, bool, dtype, shape or array, or a list of them."""
    for field, value in attribute.ListFields():
        if field.name == "list":
            return [_read(inner.name, item) for inner, items in value.ListFields() for item in items]
        return _read(field.name, value)
    return None


def _read(field: str, value: Any) -> Any:
    return _READERS[field](value) if field in _READERS else value
