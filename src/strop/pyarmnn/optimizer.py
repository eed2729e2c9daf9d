"""Backends by their Arm NN names, and `Optimize`, over `strop.compile`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any

import strop
from strop.formats import replace_file
from strop.graph import Array, Graph, StropError
from strop.ops import Builder
from strop.pyarmnn.errors import ArmNNError, as_runtime_errors
from strop.pyarmnn.network import INetwork, blueprint_of

if TYPE_CHECKING:
    from strop.runtime import Model

BACKENDS = {"CpuAcc": "cpu", "CpuRef": "reference", "GpuAcc": "gpu"}


class BackendId:
    def __init__(self, id: "str | BackendId") -> None:
        self._name = str(id)

    def __repr__(self) -> str:
        return self._name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BackendId | str) and str(other) == self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def Get(self) -> str:
        return self._name

    def IsCpuRef(self) -> bool:
        return self._name == "CpuRef"


@cache
def _has_gpu() -> bool:
    g = Builder()
    try:
        return bool(find_spec("pyopencl") and strop.compile(g.build(g.relu(g.input("x", [1]))), backends=["gpu"]))
    except StropError:
        return False


def _plug_ins() -> list[str]:
    from strop.runtime.registry import backend_names

    return [name for name in backend_names() if name not in BACKENDS.values()]


def _is_supported(name: str) -> bool:
    return _has_gpu() if name == "GpuAcc" else name in BACKENDS or name in _plug_ins()


class IDeviceSpec:
    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(BackendId(name) for name in (*BACKENDS, *_plug_ins()) if _is_supported(name))

    def __repr__(self) -> str:
        return f"IDeviceSpec {{ supportedBackends: [{', '.join(map(str, self.GetSupportedBackends()))}]}}"


def choose_backends(preferences: Iterable[BackendId | str]) -> tuple[str, ...]:
    """Strop's names for those that this machine has. The reference backend takes what they all decline."""
    names = list(map(str, preferences))
    if not names:
        raise ArmNNError("Invoked Optimize with no backends specified")
    if not (present := [BACKENDS.get(name, name) for name in names if _is_supported(name)]):
        provided = list(IDeviceSpec().GetSupportedBackends())
        raise ArmNNError(f"None of the preferred backends [{', '.join(names)}] are supported; there are {provided}")
    return tuple(dict.fromkeys([*present, "reference"]))


class BackendOption:
    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def GetName(self) -> str:
        return self._name

    def GetValue(self) -> Any:
        return self._value


class BackendOptions:
    """Of these only NumberOfThreads changes anything; the others tune Arm's Compute Library."""

    def __init__(self, backend: BackendId | str, options: Iterable[BackendOption] = ()) -> None:
        self._backend, self._options = BackendId(backend), list(options)

    def __len__(self) -> int:
        return len(self._options)

    def __getitem__(self, index: int) -> BackendOption:
        return self._options[index]

    def AddOption(self, option: BackendOption) -> None:
        self._options.append(option)

    def GetBackendId(self) -> BackendId:
        return self._backend

    GetOption, GetOptionCount = __getitem__, __len__


@dataclass
class OptimizerOptions:
    m_ReduceFp32ToFp16: bool = False
    m_Debug: bool = False
    m_ReduceFp32ToBf16: bool = False
    m_shapeInferenceMethod: int = 0
    m_ImportEnabled: bool = False
    m_ModelOptions: Sequence[BackendOptions] = field(default_factory=list)
    m_ExportEnabled: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.m_shapeInferenceMethod, bool):  # The older constructor has importEnabled in fourth place.
            self.m_ImportEnabled = self.m_shapeInferenceMethod
            self.m_shapeInferenceMethod = 0


def print_tensor(name: str, array: Array) -> None:
    """A line of JSON, as Arm NN's Debug layer prints."""
    values = array if array.dtype.kind in "iub" else array.astype(float)
    extremes = {"min": values.min().item(), "max": values.max().item()} if values.size else {}
    record = {"layerGuid": 0, "layerName": name, "outputSlot": 0, "shape": array.shape, **extremes}
    print(json.dumps(record | {"data": values.tolist()}))


def compile_options(preferences: Iterable[BackendId | str], options: OptimizerOptions) -> dict[str, Any]:
    """The keywords of `strop.compile` that mean the same."""
    if options.m_ReduceFp32ToFp16 and options.m_ReduceFp32ToBf16:
        raise ArmNNError("BFloat16 and Float16 optimization cannot be enabled at the same time")
    given = {option.GetName(): option.GetValue() for group in options.m_ModelOptions for option in group._options}
    precision = "float16" if options.m_ReduceFp32ToFp16 else "bfloat16" if options.m_ReduceFp32ToBf16 else "float32"
    return {
        "backends": choose_backends(preferences),
        "precision": precision,
        "threads": given.get("NumberOfThreads") or None,
        "debug": print_tensor if options.m_Debug else None,
    }


class IOptimizedNetwork:
    """`model` is the compiled `strop.Model`."""

    def __init__(self, graph: Graph, model: "Model", precision: str) -> None:
        self._graph, self.model, self._precision = graph, model, precision

    def SerializeToDot(self, fileName: str | PathLike[str]) -> None:
        from strop.passes import optimize
        from strop.tools.dot import to_dot

        with as_runtime_errors():
            body = to_dot(optimize(self._graph, self._precision)).partition("{")[2]
            replace_file(fileName, f"digraph Optimized {{{body}".encode())


def Optimize(
    network: INetwork,
    backendPreferences: Iterable[BackendId | str],
    deviceSpec: IDeviceSpec | None = None,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """The compiled network, and a warning for each layer that a preferred backend declined."""
    with as_runtime_errors():
        keywords = compile_options(backendPreferences, options or OptimizerOptions())
        blueprint = blueprint_of(network)
        model = (blueprint.compile or partial(strop.compile, blueprint.graph))(**keywords)
    messages = tuple(
        f"WARNING: Layer {', '.join(step.layers)} falls back to the {step.backend} backend: {step.declined}"
        for step in model.explain()
        if step.declined
    )
    return IOptimizedNetwork(blueprint.graph, model, keywords["precision"]), messages
