"""LiteRT's Python API on Strop: `from strop.litert import Interpreter, load_delegate`."""

from strop.litert.delegate import Delegate, load_delegate
from strop.litert.interpreter import Interpreter, OpResolverType, SignatureRunner

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
