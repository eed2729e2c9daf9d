"""From a graph to a `Program`: a kernel for each group of nodes, and a place for each tensor."""

from strop.backends.cpu.lower.families import declines
from strop.backends.cpu.lower.lowering import lower

__all__ = ["declines", "lower"]
