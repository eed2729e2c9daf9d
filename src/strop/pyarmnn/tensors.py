"""Shapes, tensor infos and tensors, and the helpers that make lists of them for `EnqueueWorkload`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from strop.formats.armnn.network import Info, data_type_of, dtype_of, encoding_of
from strop.graph import Array, TensorType
from strop.ops.functions import FUNCTIONS
from strop.ops.numpy_math import NUMPY
from strop.pyarmnn.enums import ENUMS, member_name
from strop.pyarmnn.errors import ArmNNError

_FLOAT32 = ENUMS["DataType"]["Float32"]


class TensorShape:
    def __init__(self, sizes: Iterable[int] | None = None) -> None:
        self._sizes = [] if sizes is None else list(map(operator.index, sizes))
        if min(self._sizes, default=0) < 0:
            raise ValueError(f"sizes cannot be negative, got {self._sizes}")

    def __copy__(self) -> TensorShape:
        copy = object.__new__(TensorShape)  # Each call copies a few, and checking them again would take longer.
        copy._sizes = self._sizes.copy()
        return copy

    def __getitem__(self, index: int) -> int:
        return self._sizes[self._checked(index)]

    def __setitem__(self, index: int, size: int) -> None:
        self._sizes[self._checked(index)] = operator.index(size)

    def _checked(self, index: int) -> int:
        if index >= len(self._sizes):
            raise ValueError(f"Invalid dimension index: {index} (number of dimensions is {len(self._sizes)})")
        return index

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorShape) and self._sizes == other._sizes

    def __repr__(self) -> str:
        counts = f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}"
        return f"TensorShape{{Shape({', '.join(map(str, self))}), {counts}}}"

    def GetNumDimensions(self) -> int:
        return len(self._sizes)

    def GetNumElements(self) -> int:
        return prod(self._sizes) if self._sizes else 0


class TensorInfo:
    """`TensorInfo(shape, dataType, scale, offset)`, a copy of another, or with per-axis `scales` and their axis."""

    def __init__(
        self,
        shape: TensorInfo | Iterable[int] | None = None,
        dataType: int = _FLOAT32,
        quantizationScale: float | Sequence[float] = 0.0,
        quantizationOffset: int = 0,
        isConstant: bool = False,
    ) -> None:
        if isinstance(shape, TensorInfo):
            self.__dict__ = shape.__dict__.copy()
            self._shape: TensorShape = shape._shape.__copy__()
            return
        self._shape = TensorShape(shape)
        self._type, self._is_constant = dataType, isConstant
        self._scales = np.array(1.0 if shape is None else quantizationScale, np.float32, ndmin=1)
        is_per_axis = np.ndim(quantizationScale) > 0
        self._offset = 0 if is_per_axis else quantizationOffset
        self._axis = quantizationOffset if is_per_axis else None

    def __copy__(self) -> TensorInfo:
        return TensorInfo(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and self._shape == other._shape and self.IsTypeSpaceMatch(other)

    def __repr__(self) -> str:
        return (
            f"TensorInfo{{DataType: {self._type}, IsQuantized: {self.IsQuantized():d}, "
            f"QuantizationScale: {self.GetQuantizationScale():f}, QuantizationOffset: {self._offset}, "
            f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}}}"
        )

    def GetShape(self) -> TensorShape:
        return self._shape

    def SetShape(self, newShape: Iterable[int]) -> None:
        self._shape = TensorShape(newShape)

    def GetDataType(self) -> int:
        return self._type

    def SetDataType(self, type: int) -> None:
        self._type = type

    def GetQuantizationScale(self) -> float:
        return float(self._scales[0])

    def SetQuantizationScale(self, scale: float) -> None:
        self._scales, self._axis = np.array([scale], np.float32), None

    def GetQuantizationOffset(self) -> int:
        return self._offset

    def SetQuantizationOffset(self, offset: int) -> None:
        self._offset = offset

    def IsConstant(self) -> bool:
        return self._is_constant

    def SetConstant(self, IsConstant: bool = True) -> None:
        self._is_constant = IsConstant

    def GetNumDimensions(self) -> int:
        return self._shape.GetNumDimensions()

    def GetNumElements(self) -> int:
        return self._shape.GetNumElements()

    def GetNumBytes(self) -> int:
        return self.GetNumElements() * _dtype(self._type).itemsize

    def IsQuantized(self) -> bool:
        return member_name("DataType", self._type).startswith("Q")

    def IsTypeSpaceMatch(self, other: TensorInfo) -> bool:
        same_numbers = self._offset == other._offset and np.array_equal(self._scales, other._scales)
        return self._type == other._type and (same_numbers or not self.IsQuantized())


@cache
def _dtype(data_type: int) -> np.dtype[Any]:
    if data_type not in ENUMS["DataType"].values():
        raise ValueError(f"The data type provided for this Tensor is not supported: {data_type}")
    return dtype_of(member_name("DataType", data_type))


def to_info(info: TensorInfo) -> Info:
    """What a layer record holds. An empty shape is one that is left to be inferred."""
    if info.IsQuantized() and not info._scales.all():
        raise ArmNNError(f"the quantization scale has not been set on {info}")
    encoding = encoding_of(member_name("DataType", info.GetDataType()), info._scales, info._offset, info._axis)
    return Info(tuple(info.GetShape()) or None, encoding)


def tensor_info(tensor: TensorType) -> TensorInfo:
    """The info of a graph's input or output. Arm NN's scalars have the shape [1]."""
    if not tensor.is_static:
        raise ArmNNError(f"Arm NN's API needs fixed shapes, got {tensor}; use strop.load")
    name = "BFloat16" if tensor.dtype.name == "bfloat16" else data_type_of(tensor.encoding)
    data_type, shape = ENUMS["DataType"][name], [int(size) for size in tensor.shape] or [1]
    if (quantization := tensor.quantization) is None:
        return TensorInfo(shape, data_type)
    last = quantization.zero_point if quantization.axis is None else quantization.axis
    return TensorInfo(shape, data_type, quantization.scale, last)


class _BaseTensor:
    def __init__(self, source: TensorInfo | _BaseTensor | None) -> None:
        if not isinstance(source, (TensorInfo, _BaseTensor)) and source is not None:
            raise ValueError(f"a tensor is made from a TensorInfo or another tensor, got {type(source).__name__}")
        self._info: TensorInfo = TensorInfo(source._info if isinstance(source, _BaseTensor) else source)
        self._memory: Any = source._memory if isinstance(source, _BaseTensor) else None

    def GetInfo(self) -> TensorInfo:
        return self._info

    def GetShape(self) -> TensorShape:
        return self._info.GetShape()

    def GetDataType(self) -> int:
        return self._info.GetDataType()

    def GetNumBytes(self) -> int:
        return self._info.GetNumBytes()

    def GetNumDimensions(self) -> int:
        return self._info.GetNumDimensions()

    def GetNumElements(self) -> int:
        return self._info.GetNumElements()

    def get_memory_area(self) -> Array:
        return self._memory

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}{{DataType: {self.GetDataType()}, NumBytes: {self.GetNumBytes()}, "
            f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}}}"
        )


class Tensor(_BaseTensor):
    """Flat memory for an output. A copy shares it."""

    def __init__(self, source: TensorInfo | Tensor | None = None) -> None:
        super().__init__(source)
        if isinstance(source, TensorInfo):
            self._memory = np.zeros(source.GetNumElements(), _dtype(source.GetDataType()))


class ConstTensor(_BaseTensor):
    """An array under a tensor info. It is not copied, and as in PyArmNN it becomes read-only."""

    def __init__(self, source: TensorInfo | _BaseTensor | None = None, data: Array | None = None) -> None:
        super().__init__(source)
        if not isinstance(source, TensorInfo):
            return
        if not isinstance(data, np.ndarray):
            raise TypeError("Data must be provided as a numpy array.")
        if data.dtype != (dtype := _dtype(source._type)):
            raise TypeError(f"Expected data to have type {dtype} for type {source.GetDataType()}, got {data.dtype}")
        if data.size != source._shape.GetNumElements():
            raise ValueError(f"ConstTensor requires {source.GetNumBytes()} bytes, {data.nbytes} provided.")
        data.setflags(write=False)
        self._memory = data


Binding = tuple[int, TensorInfo]


def make_input_tensors(inputs_binding_info: Sequence[Binding], input_data: Sequence[Array]) -> list[tuple[int, Any]]:
    if len(inputs_binding_info) != len(input_data):
        raise ValueError("Length of 'inputs_binding_info' does not match length of 'input_data'")
    pairs = zip(inputs_binding_info, input_data, strict=True)
    return [(binding, ConstTensor(info, array)) for (binding, info), array in pairs]


def make_output_tensors(outputs_binding_info: Sequence[Binding]) -> list[tuple[int, Tensor]]:
    return [(binding, Tensor(info)) for binding, info in outputs_binding_info]


def workload_tensors_to_ndarray(workload_tensors: Sequence[tuple[int, Tensor | ConstTensor]]) -> list[Array]:
    """Shaped views, which the next `EnqueueWorkload` with these tensors overwrites."""
    return [tensor._memory.reshape(tensor._info._shape._sizes) for _, tensor in workload_tensors]


def _code_range(dtype: str) -> tuple[int, int]:
    if dtype not in (known := ("uint8", "int8", "int16", "int32")):
        raise ValueError(f"Unexpected datatype {dtype}; quantized values are {', '.join(known)}")
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def quantize(value: float, scale: float, offset: int, target_dtype: str) -> int:
    """The nearest code, with halves rounded away from zero."""
    low, high = _code_range(target_dtype)
    if not scale or np.isnan(value):
        raise ValueError(f"{value} cannot be quantized with the scale {scale}")
    with np.errstate(all="ignore"):
        steps = FUNCTIONS["round_away"].formula(NUMPY, np.asarray(np.float32(value) / np.float32(scale)))
    return int(min(max(float(steps) + offset, low), high))


def dequantize(value: int, scale: float, offset: int, from_dtype: str) -> float:
    low, high = _code_range(from_dtype)
    if not low <= value <= high:
        raise ValueError(f"Value is not within range of the given datatype {from_dtype}")
    return float(np.float32(int(value) - offset) * np.float32(scale))
