"""Layer descriptors. Their fields are those of the file's tables, with the API's defaults and enum numbers."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import field, make_dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from strop.formats.armnn import schema
from strop.formats.armnn.schema import Field
from strop.pyarmnn.enums import ENUMS, member_name
from strop.pyarmnn.errors import ArmNNError
from strop.pyarmnn.tensors import TensorShape


class PermutationVector:
    def __init__(self, dimMappings: Iterable[int] = ()) -> None:
        self._mappings = tuple(dimMappings)
        if sorted(self._mappings) != list(range(len(self._mappings))):
            raise ArmNNError(f"Invalid dimension mappings: {self._mappings} is not a permutation")

    def __getitem__(self, index: int) -> int:
        return self._mappings[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._mappings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PermutationVector) and self._mappings == other._mappings

    def GetSize(self) -> int:
        return len(self._mappings)

    def IsInverse(self, other: "PermutationVector") -> bool:
        return list(other) == np.argsort(self._mappings).tolist()


def _set_coordinate(views: list[list[int]], view: int, coord: int, value: int) -> None:
    if not (0 <= view < len(views) and 0 <= coord < len(views[view])):
        raise ArmNNError(f"view {view} and coordinate {coord} are outside {len(views)} views like {views[:1]}")
    views[view][coord] = value


class _Views:
    def __init__(self, numViews: int = 0, numDimensions: int = 4) -> None:
        self._rank = numDimensions if numViews else 0
        self._origins, self._sizes = ([[0] * numDimensions for _ in range(numViews)] for _ in range(2))
        self._axis = 1

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def GetNumViews(self) -> int:
        return len(self._origins)

    def GetNumDimensions(self) -> int:
        return self._rank

    def GetViewOrigin(self, idx: int) -> list[int]:
        return list(self._origins[idx])

    def SetViewOriginCoord(self, view: int, coord: int, value: int) -> None:
        _set_coordinate(self._origins, view, coord, value)


class ConcatDescriptor(_Views):
    def GetConcatAxis(self) -> int:
        return self._axis

    def SetConcatAxis(self, concatAxis: int) -> None:
        self._axis = concatAxis


class SplitterDescriptor(_Views):
    def GetViewSizes(self, idx: int) -> list[int]:
        return list(self._sizes[idx])

    def SetViewSize(self, view: int, coord: int, value: int) -> None:
        _set_coordinate(self._sizes, view, coord, value)

    def GetOrigins(self) -> ConcatDescriptor:
        origins = ConcatDescriptor(self.GetNumViews(), self._rank)
        origins._origins = self._origins
        return origins


def CreateDescriptorForConcatenation(shapes: Sequence[TensorShape], concatenationDimension: int) -> ConcatDescriptor:
    sizes, axis = [list(shape) for shape in shapes], concatenationDimension
    if len(sizes) < 2 or len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in sizes}) > 1:
        raise ArmNNError(f"concatenation needs two or more shapes that differ only along axis {axis}, got {sizes}")
    if not 0 <= axis < len(sizes[0]):
        raise ArmNNError(f"axis {axis} is outside shapes of {len(sizes[0])} dimensions")
    descriptor = ConcatDescriptor(len(sizes), len(sizes[0]))
    descriptor.SetConcatAxis(axis)
    for view, start in enumerate(accumulate(shape[axis] for shape in sizes[:-1]), 1):
        descriptor.SetViewOriginCoord(view, axis, start)
    return descriptor


class _SliceBounds:
    """StridedSliceDescriptor's two methods."""

    __slots__ = ()

    def _bounds(self: Any, shape: TensorShape, axis: int) -> tuple[int, int, int]:
        start = None if self.m_BeginMask >> axis & 1 else self.m_Begin[axis]
        stop = None if self.m_EndMask >> axis & 1 else self.m_End[axis]
        return slice(start, stop, self.m_Stride[axis]).indices(shape[axis])

    def GetStartForAxis(self, inputShape: TensorShape, axis: int) -> int:
        return min(max(self._bounds(inputShape, axis)[0], 0), inputShape[axis] - 1)

    def GetStopForAxis(self: Any, inputShape: TensorShape, axis: int, startForAxis: int) -> int:
        return startForAxis + 1 if self.m_ShrinkAxisMask >> axis & 1 else self._bounds(inputShape, axis)[1]


OLD_SPELLINGS = ("Abs", "Equal", "Greater", "Merger", "ResizeBilinear", "Rsqrt")
# Fields that no file holds.
_API_ONLY = {
    "ArgMinMax": [Field("Output_Type", "DataType", "Signed32")],
    "BroadcastTo": [Field("BroadcastToShape", "[uint32]", ())],
    "FakeQuantization": [Field("Min", "float32", -6.0), Field("Max", "float32", 6.0)],
    "TransposeConvolution2d": [Field("OutputShapeEnabled", "bool", False), Field("OutputShape", "[uint32]", ())],
}
_NO_MARGINS = [(0, 0), (0, 0)]
# Where the API's default is not the file's: by field, and then by layer.
_COMMON_DEFAULTS: dict[str, Any] = {
    "ActivationFunc": 1,
    "BlockShape": [1, 1],
    "BlockSize": 1,
    "BroadcastToShape": TensorShape(),
    "Crops": _NO_MARGINS,
    "DataLayout": "NCHW",
    "DetectionsPerClass": 1,
    "DimMappings": PermutationVector(),
    "InputShape": TensorShape(),
    "MaxClassesPerDetection": 1,
    "PaddingMethod": "Exclude",
    "TargetShape": TensorShape(),
}
_LAYER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ArgMinMax": {"Axis": -1},
    "BatchNormalization": {"Eps": 1e-4},
    "Convolution3d": {"DataLayout": "NDHWC"},
    "DepthToSpace": {"DataLayout": "NHWC"},
    "InstanceNormalization": {"Gamma": 1.0, "Eps": 1e-12},
    "Pooling3d": {"DataLayout": "NCDHW"},
    "Softmax": {"Beta": 1.0},
    "SpaceToBatchNd": {"PadList": _NO_MARGINS},
    "SpaceToDepth": {"DataLayout": "NHWC"},
}
KINDS = [kind for kind in {**schema.LAYERS, **_API_ONLY} if kind not in OLD_SPELLINGS]


def _fields(kind: str) -> list[Field]:
    return [*schema.fields(f"{kind}Descriptor"), *_API_ONLY.get(kind, ())]


def _descriptor_class(kind: str) -> type:
    """Positional arguments are in the order of the fields, as in the C++ constructors."""
    members = []
    for name, type_name, file_default in _fields(kind):
        default = (_COMMON_DEFAULTS | _LAYER_DEFAULTS.get(kind, {})).get(name, file_default)
        default = ENUMS[type_name][default] if type_name in ENUMS else [] if default == () else default
        members.append((f"m_{name}", Any, field(default_factory=partial(deepcopy, default))))
    bases = (_SliceBounds,) if kind == "StridedSlice" else ()
    return make_dataclass(f"{kind}Descriptor", members, bases=bases, slots=True)


def _parameters_class(table: str) -> type:
    return make_dataclass(table, [(f"m_{name}", Any, None) for name in schema.defaults(table)], slots=True)


CLASSES: dict[str, type] = {
    **{f"{kind}Descriptor": _descriptor_class(kind) for kind in KINDS if _fields(kind)},
    **{table: _parameters_class(table) for table in ("LstmInputParams", "QuantizedLstmInputParams")},
    "ConcatDescriptor": ConcatDescriptor,
    "SplitterDescriptor": SplitterDescriptor,
    "OriginsDescriptor": ConcatDescriptor,
    "ViewsDescriptor": SplitterDescriptor,
}
# In C++ each of these pairs is one type, and scripts use either name.
CLASSES["LogSoftmaxDescriptor"] = CLASSES["SoftmaxDescriptor"]
CLASSES["LstmDescriptor"] = CLASSES["UnidirectionalSequenceLstmDescriptor"]


def descriptor_fields(kind: str, descriptor: Any) -> dict[str, Any]:
    """A copy of a descriptor in the form that a layer record holds."""
    wanted = CLASSES[f"{kind}Descriptor"]
    if not isinstance(descriptor, wanted):
        raise TypeError(f"Add{kind}Layer takes a {kind}Descriptor, got {type(descriptor).__name__}")
    if isinstance(descriptor, _Views):
        origins = {"ConcatAxis": descriptor._axis, "ViewOrigins": list(map(tuple, descriptor._origins))}
        return origins if kind == "Concat" else {"Origins": origins, "ViewSizes": deepcopy(descriptor._sizes)}
    return {name: _converted(type_name, getattr(descriptor, f"m_{name}")) for name, type_name, _ in _fields(kind)}


def _converted(type_name: str, value: Any) -> Any:
    if type_name in ENUMS:
        return member_name(type_name, value)
    if type_name.startswith("["):
        return tuple(np.array(list(value), np.int64).ravel().tolist())
    return float(np.float32(value)) if type_name == "float32" else bool(value) if type_name == "bool" else int(value)
