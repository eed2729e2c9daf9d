"""An Arm NN network as plain records: what a file holds, and what PyArmNN's calls build."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from strop.graph import Encoding, Quantization, UnsupportedError, Value

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "Float16": np.float16,
        "Float32": np.float32,
        "QAsymmU8": np.uint8,
        "QAsymmS8": np.int8,
        "QSymmS8": np.int8,
        "QSymmS16": np.int16,
        "Signed32": np.int32,
        "Signed64": np.int64,
        "Boolean": np.bool_,
        "QuantisedAsymm8": np.uint8,
        "QuantisedSymm16": np.int16,
    }.items()
}


class Slot(NamedTuple):
    """An output of a layer, which is named by its place in the network's list."""

    layer: int
    output: int = 0


class Info(NamedTuple):
    """What a network declares about a tensor. A size, or the whole shape, may be unknown."""

    shape: tuple[Any, ...] | None
    encoding: Encoding


@dataclass(eq=False)
class Record:
    """One layer. `overrides` holds the types under which it reads some of its inputs."""

    kind: str
    name: str = ""
    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Info] = field(default_factory=list)
    descriptor: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Value] = field(default_factory=dict)
    binding_id: int = 0
    overrides: dict[int, Info] = field(default_factory=dict)


def dtype_of(data_type: str) -> np.dtype[Any]:
    if data_type != "BFloat16":  # Which only the API has, and whose package is slow to import.
        return DTYPES[data_type]
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def encoding_of(data_type: str, scale: ArrayLike, offset: int = 0, axis: int | None = None) -> Encoding:
    """Arm NN gives every tensor a scale, with 0 for "none". On wide integers, 1 says the same."""
    dtype, scales = dtype_of(data_type), np.asarray(scale)
    if dtype.kind not in "iu" or not scales.any() or (dtype.itemsize > 2 and np.all(scales == 1)):
        return Encoding(dtype)
    return Encoding(dtype, Quantization(scales, offset, axis))


def data_type_of(encoding: Encoding) -> str:
    """The name of the Arm NN type that stores this encoding."""
    if (quantization := encoding.quantization) and quantization.axis is not None:
        if len(set(quantization.zero_point.tolist())) > 1:
            raise UnsupportedError("Arm NN has one zero point per tensor, and this one has several")
        if encoding.dtype == np.int8 and not quantization.zero_point.any():
            return "QSymmS8"
    for name, dtype in DTYPES.items():
        if dtype == encoding.dtype:
            return name
    raise UnsupportedError(f"Arm NN has no {encoding.dtype} tensors")


def is_scaled_integer(encoding: Encoding) -> bool:
    """A Signed32 tensor with a scale, which matters only where it is a bias or is dequantized."""
    return encoding.quantization is not None and encoding.dtype.itemsize > 2
