"""`IRuntime`, over `Model.run`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from strop.graph import Array, StropError, TensorType, Value
from strop.pyarmnn.errors import ArmNNError, as_runtime_errors
from strop.pyarmnn.optimizer import IDeviceSpec, IOptimizedNetwork
from strop.pyarmnn.profiler import IProfiler
from strop.pyarmnn.tensors import ConstTensor, Tensor, TensorInfo, tensor_info

Tensors = Sequence[tuple[int, Tensor | ConstTensor]]


@dataclass
class ExternalProfilingOptions:
    m_EnableProfiling: bool = False
    m_TimelineEnabled: bool = False
    m_OutgoingCaptureFile: str = ""
    m_IncomingCaptureFile: str = ""
    m_FileOnly: bool = False
    m_CapturePeriod: int = 10000
    m_FileFormat: str = "binary"


@dataclass
class CreationOptions:
    m_DynamicBackendsPath: str = ""
    m_EnableGpuProfiling: bool = False
    m_GpuAccTunedParameters: Any = None
    m_ProfilingOptions: ExternalProfilingOptions = field(default_factory=ExternalProfilingOptions)


@dataclass
class INetworkProperties:
    """Accepted without effect: inputs are always read in place."""

    m_ImportEnabled: bool = False
    m_ExportEnabled: bool = False


class _Bindings:
    """The inputs or the outputs of a network, by binding id."""

    def __init__(self, side: str, values: Mapping[str, Value], ids: Mapping[str, int]) -> None:
        self.side = side
        if free := [f"{name!r} is {value.type}" for name, value in values.items() if not value.type.is_static]:
            raise ArmNNError(f"Arm NN's API needs fixed shapes, but the {side} {', '.join(free)}; use strop.load")
        self.types: dict[int, TensorType] = {ids[name]: value.type for name, value in values.items()}
        self._layouts = {ids[name]: (name, value.shape, value.dtype, value.type.size) for name, value in values.items()}

    def info(self, binding: int) -> TensorInfo:
        if binding not in self.types:
            raise ArmNNError(f"No {self.side} layer is associated with id {binding}; the ids are {list(self.types)}")
        with as_runtime_errors():
            return tensor_info(self.types[binding])

    def arrays(self, tensors: Tensors) -> dict[str, Array]:
        """The tensors' memory in the network's shapes, by name."""
        arrays = {}
        for binding, tensor in tensors:
            if binding not in self._layouts:
                self.info(binding)
            (name, shape, dtype, size), memory = self._layouts[binding], tensor._memory
            if memory is None or memory.dtype != dtype or memory.size != size:
                raise ArmNNError(f"the {self.side} with id {binding} is {self.types[binding]}, got {tensor}")
            arrays[name] = memory.reshape(shape)
        if len(arrays) != len(self._layouts):
            missing = self.types.keys() - {binding for binding, _ in tensors}
            raise ArmNNError(f"No tensor supplied for {self.side} {', '.join(map(str, sorted(missing)))}")
        return arrays


class _Loaded:
    def __init__(self, network: IOptimizedNetwork) -> None:
        graph, ids = network._graph, network._graph.metadata["binding_ids"]
        self.model, self.profiler = network.model.stream(), IProfiler()
        self.inputs = _Bindings("input", graph.inputs, ids["inputs"])
        self.outputs = _Bindings("output", graph.outputs, ids["outputs"])

    def run(self, inputs: Tensors, outputs: Tensors) -> None:
        feeds, buffers = self.inputs.arrays(inputs), self.outputs.arrays(outputs)
        if self.profiler._is_enabled:
            for name, result in self.profiler.run(self.model, feeds).items():
                buffers[name][...] = result
        else:
            self.model.run(feeds, out=buffers)


class IRuntime:
    """Unlike in Arm NN, several threads may run one loaded network at once."""

    def __init__(self, options: CreationOptions | None = None) -> None:
        if options and options.m_ProfilingOptions.m_EnableProfiling:
            raise ArmNNError("m_ProfilingOptions is for Streamline, which Strop does not speak to; use GetProfiler")
        self._networks: dict[int, _Loaded] = {}
        self._ids = count()

    def _loaded(self, networkId: int) -> _Loaded:
        if networkId not in self._networks:
            raise ArmNNError(f"no network is loaded with id {networkId}; the ids are {list(self._networks)}")
        return self._networks[networkId]

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        loaded, number = _Loaded(network), next(self._ids)
        self._networks[number] = loaded
        return number, ""

    def UnloadNetwork(self, networkId: int) -> None:
        if self._networks.pop(networkId, None) is None:
            raise ArmNNError("Failed to unload network.")

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return self._loaded(networkId).inputs.info(layerId)

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return self._loaded(networkId).outputs.info(layerId)

    def GetProfiler(self, networkId: int) -> IProfiler:
        return self._loaded(networkId).profiler

    def EnqueueWorkload(self, networkId: int, inputTensors: Tensors, outputTensors: Tensors) -> None:
        loaded = self._loaded(networkId)
        try:  # Not `as_runtime_errors`, which would cost a microsecond a call.
            loaded.run(inputTensors, outputTensors)
        except StropError as error:
            raise ArmNNError(str(error)) from None
