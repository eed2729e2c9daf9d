"""Arrays for a model's declared inputs and outputs: real values of quantized ones, shapes, and stand-in data."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from strop.graph import Encoding, InputError, Quantization


class Spec(Protocol):
    """An entry of `Model.inputs` or `Model.outputs`."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Sequence[Any]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def quantization(self) -> Quantization | None: ...


def to_real(array: np.ndarray, spec: Spec) -> np.ndarray:
    """The real numbers that a tensor's stored values stand for."""
    return Encoding(array.dtype, spec.quantization).decode(array)


def from_real(values: np.ndarray, spec: Spec) -> np.ndarray:
    """The nearest values that a tensor can store."""
    plain_integers = Quantization(1) if spec.dtype.kind in "iu" else None
    return np.asarray(Encoding(spec.dtype, spec.quantization or plain_integers).encode(values), order="C")


def shape_text(shape: Sequence[Any]) -> str:
    """A shape as `[batch, 224, 224, 3]`."""
    return f"[{', '.join(map(str, shape))}]"


def describe(spec: Spec) -> str:
    """A tensor's name and type, for a message."""
    return f"{spec.name!r} ({spec.dtype.name}{shape_text(spec.shape)})"


def fits(shape: Sequence[int], declared: Sequence[Any]) -> bool:
    """Whether a shape has the declared rank and fixed extents."""
    return len(shape) == len(declared) and all(
        extent == wanted or not isinstance(wanted, int) for extent, wanted in zip(shape, declared, strict=True)
    )


def random_feeds(
    specs: Sequence[Spec], shapes: Mapping[str, Sequence[int]] | None = None, seed: int = 0
) -> dict[str, np.ndarray]:
    """Seeded stand-in inputs, for when only the work matters.

    A free first axis is 1; other free axes must be settled by `shapes`. Plain integers wider than a byte are usually
    indices, masks or lengths, so they are all 1.
    """
    shapes = shapes or {}
    bound = {
        str(symbol): extent
        for spec in specs
        for symbol, extent in zip(spec.shape, shapes.get(spec.name, ()), strict=False)
        if not isinstance(symbol, int)
    }
    for spec in specs:
        if len(spec.shape) and not isinstance(spec.shape[0], int):
            bound.setdefault(str(spec.shape[0]), 1)
    sizes = {spec.name: shapes.get(spec.name) or [bound.get(str(dim), dim) for dim in spec.shape] for spec in specs}
    if unsettled := [spec for spec in specs if not all(isinstance(extent, int) for extent in sizes[spec.name])]:
        examples = (
            f"--shape {spec.name}={','.join(str(dim) if isinstance(dim, int) else 'N' for dim in sizes[spec.name])}"
            for spec in unsettled
        )
        raise InputError(
            f"sizes are free in {', '.join(map(describe, unsettled))}: give input files, or {' '.join(examples)}"
        )
    rng = np.random.default_rng(seed)
    feeds = {}
    for spec in specs:
        shape = sizes[spec.name]
        values: np.ndarray
        if spec.dtype.kind not in "iub":
            values = rng.uniform(-1, 1, shape)
        elif spec.dtype.kind != "b" and (spec.quantization is not None or spec.dtype.itemsize == 1):
            values = rng.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape, endpoint=True)
        else:
            values = np.ones(shape)
        feeds[spec.name] = np.asarray(values, spec.dtype)
    return feeds
