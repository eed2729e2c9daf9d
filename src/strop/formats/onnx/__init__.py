"""ONNX models: opsets 7 to the newest, and the `com.microsoft` operators that ONNX Runtime's tools write."""

from strop.formats.onnx.reader import read

__all__ = ["read"]
