"""The tables of the `.armnn` FlatBuffer, for every release from 20.02 on.

A table is a list of `name:type=default` in slot order. The type is `uint32` unless given, and a
vector's is in brackets. Descriptor fields have the names of Arm NN's API, without the `m_`.
"""

from functools import cache
from typing import Any, NamedTuple

ENUMS = {
    name: tuple(members.split())
    for name, members in {
        "ActivationFunction": "Sigmoid TanH Linear ReLu BoundedReLu SoftReLu LeakyReLu Abs Sqrt Square Elu HardSwish "
        "Gelu",
        "ArgMinMaxFunction": "Min Max",
        "BinaryOperation": "Add Div Maximum Minimum Mul Sub SqDiff Power FloorDiv",
        "ComparisonOperation": "Equal Greater GreaterOrEqual Less LessOrEqual NotEqual",
        "DataLayout": "NHWC NCHW NDHWC NCDHW",
        "DataType": "Float16 Float32 QuantisedAsymm8 Signed32 Boolean QuantisedSymm16 QAsymmU8 QSymmS16 QAsymmS8 "
        "QSymmS8 Signed64",
        "LogicalBinaryOperation": "LogicalAnd LogicalOr",
        "NormalizationAlgorithmChannel": "Across Within",
        "NormalizationAlgorithmMethod": "LocalBrightness LocalContrast",
        "OutputShapeRounding": "Floor Ceiling",
        "PaddingMethod": "IgnoreValue Exclude",
        "PaddingMode": "Constant Reflect Symmetric",
        "PoolingAlgorithm": "Max Average L2",
        "ReduceOperation": "Sum Max Mean Min Prod",
        "ResizeMethod": "NearestNeighbor Bilinear",
        "ScatterNdFunction": "Update Add Sub Max Min",
        "UnaryOperation": "Abs Rsqrt Sqrt Exp Neg LogicalNot Log Sin Ceil",
    }.items()
}

_PADS = "PadLeft PadRight PadTop PadBottom"
_NHWC = "DataLayout:DataLayout=NHWC"
_NCHW = "DataLayout:DataLayout=NCHW"
_CONVOLUTION = f"{_PADS} StrideX StrideY DilationX=1 DilationY=1 BiasEnabled:bool {_NCHW}"
_ROUNDING = "OutputShapeRounding:OutputShapeRounding PaddingMethod:PaddingMethod"
_CORNERS = "AlignCorners:bool HalfPixelCenters:bool"
_ORIGINS = "ConcatAxis NumViews NumDimensions ViewOrigins:[UintVector]"
_LSTM_FLAGS = "CifgEnabled:bool=1 PeepholeEnabled:bool ProjectionEnabled:bool LayerNormEnabled:bool"
_LSTM = f"ActivationFunc ClippingThresCell:float32 ClippingThresProj:float32 {_LSTM_FLAGS}"
_WEIGHTS = "Weights:ConstTensor Biases:ConstTensor"


class LayerTable(NamedTuple):
    """A kind of layer: its `layerType` number, its descriptor's fields, and the fields that follow the descriptor."""

    number: int
    descriptor: str = ""
    constants: str = ""


# In the order of the union's tags, which start at 1.
LAYERS = {
    "Activation": LayerTable(9, "Function:ActivationFunction A:float32 B:float32"),
    "Addition": LayerTable(0),
    "BatchToSpaceNd": LayerTable(14, f"BlockShape:[uint32] Crops:[uint32] {_NHWC}"),
    "BatchNormalization": LayerTable(
        23, f"Eps:float32 {_NHWC}", "Mean:ConstTensor Variance:ConstTensor Beta:ConstTensor Gamma:ConstTensor"
    ),
    "Constant": LayerTable(12, "", "Input:ConstTensor"),
    "Convolution2d": LayerTable(7, _CONVOLUTION, _WEIGHTS),
    "DepthwiseConvolution2d": LayerTable(8, _CONVOLUTION, _WEIGHTS),
    "FullyConnected": LayerTable(11, "BiasEnabled:bool TransposeWeightMatrix:bool ConstantWeights:bool=1", _WEIGHTS),
    "Input": LayerTable(1),
    "Multiplication": LayerTable(2),
    "Output": LayerTable(3),
    "Permute": LayerTable(10, "DimMappings:[uint32]"),
    "Pooling2d": LayerTable(
        4, f"PoolType:PoolingAlgorithm {_PADS} PoolWidth PoolHeight StrideX StrideY {_ROUNDING} {_NHWC}"
    ),
    "Reshape": LayerTable(5, "TargetShape:[int32]"),
    "Softmax": LayerTable(6, "Beta:float32 Axis:int32=-1"),
    "SpaceToBatchNd": LayerTable(13, f"BlockShape:[uint32] PadList:[uint32] {_NHWC}"),
    "Division": LayerTable(15),
    "Minimum": LayerTable(16),
    "Equal": LayerTable(17),
    "Maximum": LayerTable(18),
    "Normalization": LayerTable(
        19,
        "NormChannelType:NormalizationAlgorithmChannel NormMethodType:NormalizationAlgorithmMethod "
        f"NormSize Alpha:float32 Beta:float32 K:float32 {_NCHW}",
    ),
    "Pad": LayerTable(20, "PadList:[uint32] PadValue:float32 PaddingMode:PaddingMode"),
    "Rsqrt": LayerTable(21),
    "Floor": LayerTable(22),
    "Greater": LayerTable(24),
    "ResizeBilinear": LayerTable(25, f"TargetWidth TargetHeight {_NHWC} {_CORNERS}"),
    "Subtraction": LayerTable(26),
    "StridedSlice": LayerTable(
        27,
        "Begin:[int32] End:[int32] Stride:[int32] BeginMask:int32 EndMask:int32 ShrinkAxisMask:int32 "
        f"EllipsisMask:int32 NewAxisMask:int32 {_NHWC}",
    ),
    "Gather": LayerTable(28, "Axis:int32"),
    "Mean": LayerTable(29, "Axis:[int32] KeepDims:bool"),
    "Merger": LayerTable(30, _ORIGINS),
    "L2Normalization": LayerTable(31, f"{_NCHW} Eps:float32=1e-12"),
    "Splitter": LayerTable(32, "Origins:ConcatDescriptor ViewSizes:[UintVector] HasAxis:bool Axis:int32"),
    "DetectionPostProcess": LayerTable(
        33,
        "MaxDetections MaxClassesPerDetection DetectionsPerClass NmsScoreThreshold:float32 NmsIouThreshold:float32 "
        "NumClasses UseRegularNms:bool ScaleX:float32 ScaleY:float32 ScaleW:float32 ScaleH:float32",
        "Anchors:ConstTensor",
    ),
    "Lstm": LayerTable(34, _LSTM, "parameters:LstmInputParams"),
    "QuantizedLstm": LayerTable(45, "", "parameters:QuantizedLstmInputParams"),
    "Quantize": LayerTable(35),
    "Dequantize": LayerTable(36),
    "Merge": LayerTable(37),
    "Switch": LayerTable(38),
    "Concat": LayerTable(39, _ORIGINS),
    "SpaceToDepth": LayerTable(40, f"BlockSize {_NHWC}"),
    "Prelu": LayerTable(41),
    "TransposeConvolution2d": LayerTable(42, f"{_PADS} StrideX StrideY BiasEnabled:bool {_NCHW}", _WEIGHTS),
    "Resize": LayerTable(43, f"TargetHeight TargetWidth Method:ResizeMethod {_NHWC} {_CORNERS}"),
    "Stack": LayerTable(44, "Axis:int32 NumInputs InputShape:[uint32]"),
    "Abs": LayerTable(46),
    "ArgMinMax": LayerTable(47, "Function:ArgMinMaxFunction Axis:int32"),
    "Slice": LayerTable(48, "Begin:[uint32] Size:[int32]"),
    "DepthToSpace": LayerTable(49, f"BlockSize {_NHWC}"),
    "InstanceNormalization": LayerTable(50, f"Gamma:float32 Beta:float32 Eps:float32 {_NHWC}"),
    "LogSoftmax": LayerTable(51, "Beta:float32=1 Axis:int32=-1"),
    "Comparison": LayerTable(52, "Operation:ComparisonOperation"),
    "StandIn": LayerTable(53, "NumInputs NumOutputs"),
    "ElementwiseUnary": LayerTable(54, "Operation:UnaryOperation"),
    "Transpose": LayerTable(55, "DimMappings:[uint32]"),
    "QLstm": LayerTable(
        56,
        f"{_LSTM_FLAGS} CellClip:float32 ProjectionClip:float32 InputIntermediateScale:float32 "
        "ForgetIntermediateScale:float32 CellIntermediateScale:float32 OutputIntermediateScale:float32 "
        "HiddenStateZeroPoint:int32 HiddenStateScale:float32",
        "parameters:QLstmInputParams",
    ),
    "Fill": LayerTable(57, "Value:float32"),
    "Rank": LayerTable(58),
    "LogicalBinary": LayerTable(59, "Operation:LogicalBinaryOperation"),
    "Reduce": LayerTable(60, "KeepDims:bool vAxis:[int32] ReduceOperation:ReduceOperation"),
    "Cast": LayerTable(61),
    "Shape": LayerTable(62),
    "UnidirectionalSequenceLstm": LayerTable(63, f"{_LSTM} TimeMajor:bool", "parameters:LstmInputParams"),
    "ChannelShuffle": LayerTable(64, "Axis NumGroups"),
    "Convolution3d": LayerTable(
        65,
        f"{_PADS} PadFront PadBack StrideX StrideY StrideZ DilationX=1 DilationY=1 DilationZ=1 BiasEnabled:bool "
        "DataLayout:DataLayout=NDHWC",
    ),
    "Pooling3d": LayerTable(
        66,
        f"PoolType:PoolingAlgorithm {_PADS} PadFront PadBack PoolWidth PoolHeight PoolDepth StrideX StrideY StrideZ "
        f"{_ROUNDING} {_NHWC}",
    ),
    "GatherNd": LayerTable(67),
    "BatchMatMul": LayerTable(
        68,
        "TransposeX:bool TransposeY:bool AdjointX:bool AdjointY:bool "
        "DataLayoutX:DataLayout=NCHW DataLayoutY:DataLayout=NCHW",
    ),
    "ElementwiseBinary": LayerTable(69, "Operation:BinaryOperation"),
    "ReverseV2": LayerTable(70),
    "Tile": LayerTable(71, "Multiples:[uint32]"),
    "ScatterNd": LayerTable(72, "Function:ScatterNdFunction InputEnabled:bool=1 Axis:int32 AxisEnabled:bool"),
}


def _tensors(names: str) -> str:
    return " ".join(f"{name}:ConstTensor" for name in names.split())


_LSTM_REQUIRED = (
    "InputToForgetWeights InputToCellWeights InputToOutputWeights "
    "RecurrentToForgetWeights RecurrentToCellWeights RecurrentToOutputWeights ForgetGateBias CellBias OutputGateBias"
)
_LSTM_LAYER_NORM = "InputLayerNormWeights ForgetLayerNormWeights CellLayerNormWeights OutputLayerNormWeights"

# A field of type `union` is a table whose type the field before it tells. The caller reads that.
_TABLES = {
    "SerializedGraph": "layers:[AnyLayer] inputIds:[int32] outputIds:[int32] versions:FeatureVersions",
    "FeatureVersions": "bindingIdsScheme weightsLayoutScheme constantTensorsAsInputs",
    "AnyLayer": "tag:uint8 layer:union",
    "LayerBase": "index name:string layerType inputSlots:[InputSlot] outputSlots:[OutputSlot]",
    "BindableLayerBase": "base:LayerBase bindingId:int32",
    "InputSlot": "index connection:pair isOverridden:bool overriddenInfo:TensorInfo",
    "OutputSlot": "index info:TensorInfo",
    "TensorInfo": "dimensions:[uint32] dataType:DataType scale:float32=1 offset:int32 scales:[float32] "
    "quantizationDim dimensionality=1 specificity:[bool] isConstant:bool",
    "ConstTensor": "info:TensorInfo tag:uint8 data:union",
    "UintVector": "data:[uint32]",
    **{f"Data{size}": f"data:array{size}" for size in (1, 2, 4, 8)},
    "LstmInputParams": _tensors(
        f"{_LSTM_REQUIRED} InputToInputWeights RecurrentToInputWeights CellToInputWeights InputGateBias "
        f"ProjectionWeights ProjectionBias CellToForgetWeights CellToOutputWeights {_LSTM_LAYER_NORM}"
    ),
    "QLstmInputParams": _tensors(
        f"{_LSTM_REQUIRED} InputToInputWeights RecurrentToInputWeights InputGateBias ProjectionWeights ProjectionBias "
        f"CellToInputWeights CellToForgetWeights CellToOutputWeights {_LSTM_LAYER_NORM}"
    ),
    "QuantizedLstmInputParams": _tensors(
        "InputToInputWeights InputToForgetWeights InputToCellWeights InputToOutputWeights "
        "RecurrentToInputWeights RecurrentToForgetWeights RecurrentToCellWeights RecurrentToOutputWeights "
        "InputGateBias ForgetGateBias CellBias OutputGateBias"
    ),
}
for _kind, _layer in LAYERS.items():
    _base = "BindableLayerBase" if _kind in ("Input", "Output") else "LayerBase"
    _descriptor = f"descriptor:{_kind}Descriptor" if _layer.descriptor else ""
    _TABLES[f"{_kind}Layer"] = f"base:{_base} {_descriptor} {_layer.constants}"
    _TABLES[f"{_kind}Descriptor"] = _layer.descriptor

SCALARS = {"uint8": int, "uint32": int, "int32": int, "float32": float, "bool": lambda text: bool(int(text))}


class Field(NamedTuple):
    name: str
    type: str
    default: Any


@cache
def fields(table: str) -> tuple[Field, ...]:
    """A table's fields in slot order. An absent vector is empty, and an absent table is None."""
    parsed = []
    for entry in _TABLES.get(table, "").split():
        declaration, _, text = entry.partition("=")
        name, _, kind = declaration.partition(":")
        kind = kind or "uint32"
        if kind in SCALARS:
            default: Any = SCALARS[kind](text or "0")  # type: ignore[operator]
        elif kind in ENUMS:
            default = text or ENUMS[kind][0]
        else:
            default = () if kind.startswith("[") else "" if kind == "string" else None
        parsed.append(Field(name, kind, default))
    return tuple(parsed)


def defaults(table: str) -> dict[str, Any]:
    return {field.name: field.default for field in fields(table)}
