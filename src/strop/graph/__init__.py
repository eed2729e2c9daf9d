"""The typed graph that every reader builds and every backend runs."""

from strop.graph.dims import Bindings, Dim, Expr, Shape, symbol
from strop.graph.errors import InputError, ModelError, RunError, StropError, Undecided, UnsupportedError
from strop.graph.graph import Graph, Node, State, Value
from strop.graph.op import Op
from strop.graph.types import FLOAT32, Array, Encoding, Quantization, TensorType

__all__ = [
    "FLOAT32",
    "Array",
    "Bindings",
    "Dim",
    "Encoding",
    "Expr",
    "Graph",
    "InputError",
    "ModelError",
    "Node",
    "Op",
    "Quantization",
    "RunError",
    "Shape",
    "State",
    "StropError",
    "TensorType",
    "Undecided",
    "UnsupportedError",
    "Value",
    "symbol",
]
