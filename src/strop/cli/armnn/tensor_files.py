"""ExecuteNetwork's tensors as text: flat, row-major numbers, whatever the file's suffix."""

from pathlib import Path

import numpy as np

from strop.formats import replace_file
from strop.graph import Array, InputError
from strop.tools import images
from strop.tools.inputs import InputReader, read_numbers
from strop.tools.outputs import write_arrays
from strop.tools.tensors import Spec, describe, from_real, to_real

TYPES = {
    "float": "float32",
    "int": "int32",
    "qasymm8": "uint8",
    "qasymmu8": "uint8",
    "qasymms8": "int8",
    "qsymms8": "int8",
}
_ARRAY_SUFFIXES = (".npy", ".npz")


def wants_reals(spec: Spec, type_name: str | None) -> bool:
    """Whether the user named a quantized tensor's type as float. Any other type must be the tensor's own."""
    if type_name is None:
        return False
    if type_name not in TYPES:
        raise InputError(f"the type {type_name!r} is not one of {', '.join(TYPES)}")
    if type_name == "float" and spec.quantization:
        return True
    wanted = np.dtype(TYPES[type_name])
    if spec.dtype != wanted and (wanted.itemsize == 1 or spec.dtype.kind != wanted.kind or spec.quantization):
        raise InputError(f"the type {type_name!r} does not fit {describe(spec)}")
    return False


def read_tensor(path: str, spec: Spec, *, quantize: bool = False) -> Array:
    """With `quantize`, the file holds real numbers for a quantized tensor."""
    quantize = quantize and spec.quantization is not None
    if Path(path).suffix.lower() in (*_ARRAY_SUFFIXES, *images.SUFFIXES):
        values = InputReader([spec]).array(path, spec.name)
        quantize = quantize and values.dtype.kind == "f"
    else:
        values = read_numbers(path, np.float32 if quantize else spec.dtype)
    if values.size != (size := int(np.prod(spec.shape))):
        raise InputError(f"{path} holds {values.size} values, but {describe(spec)} has {size}")
    values = values.reshape(spec.shape)
    return from_real(values, spec) if quantize else values


def shown(array: Array, spec: Spec, *, dequantize: bool) -> Array:
    """The numbers to print or write."""
    return to_real(array, spec) if dequantize or array.dtype.kind not in "iub" else array


def line_of(array: Array) -> str:
    pattern = "{:f} " if array.dtype.kind == "f" else "{:d} "
    return "".join(map(pattern.format, array.ravel().tolist()))


def write_tensor(path: str, name: str, array: Array) -> None:
    """Text has as many digits as it takes to read the same numbers back."""
    if Path(path).suffix in _ARRAY_SUFFIXES:
        write_arrays(Path(path), {name: array})
    else:
        numbers = array.astype(np.uint8) if array.dtype == np.bool_ else array
        replace_file(path, "".join(f"{number!s} " for number in numbers.flat).encode())
