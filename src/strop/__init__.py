"""Strop: a neural-network inference engine that writes machine code for each model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strop.formats import read as read
    from strop.formats import save as save
    from strop.graph import Graph as Graph
    from strop.graph import Quantization as Quantization
    from strop.graph import StropError as StropError
    from strop.graph import TensorType as TensorType
    from strop.ops import Builder as Builder
    from strop.ops.custom import register_op as register_op
    from strop.runtime import Model as Model
    from strop.runtime import compile as compile
    from strop.runtime import load as load
    from strop.tools.accuracy import accuracy as accuracy
    from strop.tools.export import export as export
    from strop.tools.profile import profile as profile
    from strop.tools.quantize import quantize as quantize
    from strop.tools.verify import verify as verify

__version__ = "0.1.0"

# Each name is imported on first use, so that `import strop` costs nothing.
_HOMES = {
    "Builder": "ops",
    "Graph": "graph",
    "Model": "runtime",
    "Quantization": "graph",
    "StropError": "graph.errors",
    "TensorType": "graph",
    "accuracy": "tools.accuracy",
    "compile": "runtime",
    "export": "tools.export",
    "load": "runtime",
    "profile": "tools.profile",
    "quantize": "tools.quantize",
    "read": "formats",
    "register_op": "ops.custom",
    "save": "formats",
    "verify": "tools.verify",
}
_MODULES = ("litert", "onnx_backend", "pyarmnn")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"strop.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'strop' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"strop.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES, "__version__"])
