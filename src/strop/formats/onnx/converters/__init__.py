"""One function per ONNX operator, by family. Importing this package enters them all in `registry.CONVERTERS`."""

from strop.formats.onnx.converters import (
    attention,
    control,
    decoders,
    elementwise,
    indexing,
    linear,
    movement,
    normalization,
    quantized,
    recurrent,
    reduction,
    sampling,
    sequences,
    sources,
    windows,
)

__all__ = [
    "attention",
    "control",
    "decoders",
    "elementwise",
    "indexing",
    "linear",
    "movement",
    "normalization",
    "quantized",
    "recurrent",
    "reduction",
    "sampling",
    "sequences",
    "sources",
    "windows",
]
