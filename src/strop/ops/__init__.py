"""Operators, one module per family, and the `Builder` that puts them into graphs."""

from strop.ops.builder import Builder

__all__ = ["Builder"]
