"""PyArmNN's API on Strop: write `import strop.pyarmnn as ann`.

Besides the names below it has a `<Kind>Descriptor` class for each kind of layer, and enum values
such as `DataType_Float32`.
"""

from typing import TYPE_CHECKING, Any

from strop.pyarmnn.descriptors import CLASSES, CreateDescriptorForConcatenation, PermutationVector
from strop.pyarmnn.enums import CONSTANTS
from strop.pyarmnn.network import IConnectableLayer, IInputSlot, INetwork, IOutputSlot
from strop.pyarmnn.optimizer import (
    BackendId,
    BackendOption,
    BackendOptions,
    IDeviceSpec,
    IOptimizedNetwork,
    Optimize,
    OptimizerOptions,
)
from strop.pyarmnn.parsers import (
    ICaffeParser,
    IDeserializer,
    IOnnxParser,
    ITfLiteParser,
    ITfParser,
    TfLiteParserOptions,
)
from strop.pyarmnn.profiler import IProfiler, ProfilerData, get_profiling_data
from strop.pyarmnn.runtime import CreationOptions, INetworkProperties, IRuntime
from strop.pyarmnn.tensors import (
    ConstTensor,
    Tensor,
    TensorInfo,
    TensorShape,
    dequantize,
    make_input_tensors,
    make_output_tensors,
    quantize,
    workload_tensors_to_ndarray,
)

# The ABI number of release 20.08, whose API this is.
ARMNN_VERSION = __version__ = "22.0.0"


def GetVersion() -> str:
    return ARMNN_VERSION


def GetMajorVersion() -> str:
    return ARMNN_VERSION.split(".")[0]


def GetMinorVersion() -> str:
    return ARMNN_VERSION.split(".")[1]


__all__ = [
    "ARMNN_VERSION", "BackendId", "BackendOption", "BackendOptions", "ConstTensor", "CreateDescriptorForConcatenation",
    "CreationOptions", "GetMajorVersion", "GetMinorVersion", "GetVersion", "ICaffeParser", "IConnectableLayer",
    "IDeserializer", "IDeviceSpec", "IInputSlot", "INetwork", "INetworkProperties", "IOnnxParser", "IOptimizedNetwork",
    "IOutputSlot", "IProfiler", "IRuntime", "ITfLiteParser", "ITfParser", "Optimize", "OptimizerOptions",
    "PermutationVector", "ProfilerData", "Tensor", "TensorInfo", "TensorShape", "TfLiteParserOptions", "dequantize",
    "get_profiling_data", "make_input_tensors", "make_output_tensors", "quantize", "workload_tensors_to_ndarray",
]  # fmt: skip
__all__ += [*CLASSES, *CONSTANTS]
globals().update(CLASSES | CONSTANTS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
