"""A small typed vector language that writes LLVM IR as text."""

from strop.backends.cpu.emit.emitter import Emitter, module_text
from strop.backends.cpu.emit.math import VectorMath
from strop.backends.cpu.emit.values import Index, Pointer, Var

__all__ = ["Emitter", "Index", "Pointer", "Var", "VectorMath", "module_text"]
