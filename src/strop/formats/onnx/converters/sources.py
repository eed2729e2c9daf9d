"""Operators that make tensors from attributes, shapes or chance."""

from typing import Any

import numpy as np

from strop.formats.base import contents
from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.registry import Floats, Ints, converts
from strop.formats.onnx.tensors import Widened, dtype_of
from strop.graph import Dim, ModelError, Shape, TensorType, UnsupportedError, Value
from strop.graph.verify import check_table
from strop.ops import random


@converts("Constant")
def constant(
    g: OnnxBuilder,
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    plain = {np.float32: (value_float, value_floats), np.int64: (value_int, value_ints)}
    given = [g.constant(data, dtype) for dtype, forms in plain.items() for data in forms if data is not None]
    given += filter(None, [value, sparse_value])
    if len(given) != 1:
        raise ModelError(f"it must have one value, got {len(given)}")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(g: OnnxBuilder, shape: Value, *, value: Value | None = None) -> Value:
    if isinstance(value, Widened):
        dtype_of(value.code)
    return g.broadcast(g.reshape(value, ()) if value else g.constant(0.0), g.lengths(shape))


@converts("Shape")
def shape(g: OnnxBuilder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return g.sizes(x.shape[start:end])


@converts("Size")
def size(g: OnnxBuilder, x: Value) -> Value:
    return g.sizes(x.type.size)


@converts("Range")
def range_(g: OnnxBuilder, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    working = dtype_of(stash_type) if start.encoding.is_half else dtype
    start, limit, delta = (g.cast(g.reshape(value, ()), working) for value in (start, limit, delta))
    if delta.constant == 0:
        raise ModelError("its step cannot be 0")
    if start.encoding.is_real:
        steps = g.cast(g.elementwise("ceil", g.div(g.sub(limit, start), delta)), np.int64)
    else:
        first, last, step = (g.cast(value, np.int64) for value in (start, limit, delta))
        steps = g.elementwise("neg", g.elementwise("floor_div", g.sub(first, last), step))
    counted = g.iota(g.length(g.clip(steps, 0)), working)
    scaled = counted if delta.constant == 1 else g.mul(counted, delta)
    return g.cast(scaled if start.constant == 0 else g.add(scaled, start), dtype)


def diagonal_offsets(g: OnnxBuilder, rows: Dim, columns: Dim) -> Value:
    """For each element of a matrix, how far it lies above the main diagonal."""
    return g.sub(g.iota(columns), g.unsqueeze(g.iota(rows), 1))


@converts("EyeLike")
def eye_like(g: OnnxBuilder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ones = g.elementwise("equal", diagonal_offsets(g, *x.shape), k)
    return g.cast(ones, x.dtype if dtype is None else dtype_of(dtype))


@converts("MelWeightMatrix")
def mel_weight_matrix(
    g: OnnxBuilder, bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int = 1
) -> Value:
    count, points, hertz, *edges = (contents(x, "its inputs").item() for x in (bands, length, rate, low, high))
    check_table(TensorType((points // 2 + 1, count), np.float64))
    lowest, highest = 2595 * np.log10(1 + np.array(edges) / 700)
    mels = lowest + np.arange(count + 2) * (highest - lowest) / (count + 2)
    corners = (points + 1) * 700 * (10 ** (mels / 2595) - 1) // hertz
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(points // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.maximum(np.where(bins < centre, rising, falling), 0))
    return g.constant(weights.astype(dtype_of(output_datatype)))


def _seed(seed: float | None) -> int | None:
    return None if seed is None else int(np.float32(seed).view(np.uint32))


def _draw(
    g: OnnxBuilder,
    distribution: Any,
    shape: Shape,
    dtype: np.dtype[Any],
    scale: float,
    shift: float,
    seed: float | None,
) -> Value:
    if dtype == np.float64:
        raise UnsupportedError("random numbers are drawn in float32, and cannot be float64")
    drawn = g.apply(random.Random(distribution, tuple(shape), _seed(seed)))
    return g.cast(drawn if (scale, shift) == (1, 0) else g.add(g.mul(drawn, scale), shift), dtype)


@converts("RandomNormal")
def random_normal(
    g: OnnxBuilder, *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _draw(g, "normal", tuple(shape), dtype_of(dtype), scale, mean, seed)


@converts("RandomNormalLike")
def random_normal_like(
    g: OnnxBuilder, x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _draw(g, "normal", x.shape, dtype_of(dtype) if dtype else x.dtype, scale, mean, seed)


@converts("RandomUniform")
def random_uniform(
    g: OnnxBuilder, *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _draw(g, "uniform", tuple(shape), dtype_of(dtype), high - low, low, seed)


@converts("RandomUniformLike")
def random_uniform_like(
    g: OnnxBuilder, x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _draw(g, "uniform", x.shape, dtype_of(dtype) if dtype else x.dtype, high - low, low, seed)


@converts("Bernoulli")
def bernoulli(g: OnnxBuilder, x: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    # ONNX's own decomposition compares the wrong way round.
    return g.cast(g.elementwise("less", random_uniform_like(g, x, seed=seed), x), dtype_of(dtype) if dtype else x.dtype)


@converts("Multinomial")
def multinomial(g: OnnxBuilder, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    return g.cast(random.multinomial(g, x, sample_size, _seed(seed)), dtype_of(dtype))
