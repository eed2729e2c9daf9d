"""Loading, compiling and calling models."""

from strop.runtime.loading import compile, load
from strop.runtime.model import Model
from strop.runtime.records import Explanation, TensorInfo

__all__ = ["Explanation", "Model", "TensorInfo", "compile", "load"]
