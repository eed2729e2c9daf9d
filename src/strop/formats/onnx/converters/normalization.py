"""Normalizations, and ONNX Runtime's fusions around layer normalization."""

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.elementwise import widened
from strop.formats.onnx.converters.reduction import lp_norm
from strop.formats.onnx.registry import Ints, converts, one_of
from strop.formats.onnx.tensors import dtype_of
from strop.graph import ModelError, Value
from strop.ops import normalization
from strop.ops.builder import positive_axis


@converts("BatchNormalization")
def batch_normalization(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Value]:
    one_of("is_test", is_test, 1)
    rows = x if spatial and x.rank > 1 else g.reshape(x, [x.shape[0], -1])
    running = []
    if training_mode:
        axes = [0, *range(2, rows.rank)]
        centre = g.reduce("mean", widened(g, rows), axes, keepdims=True)
        spread = g.reduce("mean", g.elementwise("square", g.sub(centre, rows)), axes)
        pairs = (mean, g.squeeze(centre, axes)), (variance, spread)
        running = [g.add(g.mul(old, momentum), g.mul(g.cast(new, old.dtype), 1 - momentum)) for old, new in pairs]
        mean, variance = centre, spread
    y = normalization.batch_norm(g, rows, mean, variance, scale, bias, epsilon=epsilon, axis=1)
    return [g.reshape(y, x.shape), *running]


@converts("InstanceNormalization")
def instance_normalization(g: OnnxBuilder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return g.move_axis(normalization.instance_norm(g, g.move_axis(x, 1, -1), scale, bias, epsilon=epsilon), -1, 1)


def _stashed(g: OnnxBuilder, x: Value, stash_type: int) -> Value:
    """`x` in at least the precision that the layer asks for."""
    return g.cast(x, np.float64) if dtype_of(stash_type) == np.float64 else widened(g, x)


@converts("GroupNormalization")
def group_normalization(
    g: OnnxBuilder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    def per_channel(vector: Value) -> Value:  # Opset 18 has one number per group.
        repeats = x.shape[1] // vector.shape[0]
        return g.reshape(g.broadcast(g.unsqueeze(vector, 1), (vector.shape[0], repeats)), [-1])

    standard = normalization.group_norm(g, g.move_axis(_stashed(g, x, stash_type), 1, -1), num_groups, epsilon=epsilon)
    y = normalization.affine(g, g.cast(standard, x.encoding.decoded), per_channel(scale), per_channel(bias), x.encoding)
    return g.move_axis(y, -1, 1)


def _layer_norm(
    g: OnnxBuilder, x: Value, scale: Value, bias: Value | None, axis: int, epsilon: float, stash_type: int, centre: bool
) -> list[Value]:
    """The result, the mean and the inverse standard deviation."""
    axes, wide = range(positive_axis(axis, x.rank), x.rank), _stashed(g, x, stash_type)
    standard = g.cast(g.normalize(wide, axes, epsilon=epsilon, centre=centre), scale.encoding.decoded)
    y = normalization.affine(g, standard, scale, bias, scale.encoding)
    if not any(g.wanted[1:]):
        return [y, y, y]
    mean = g.reduce("mean", wide, axes, keepdims=True)
    variance = g.reduce("mean", g.elementwise("square", g.sub(wide, mean) if centre else wide), axes, keepdims=True)
    return [
        y,
        *(g.cast(part, dtype_of(stash_type)) for part in (mean, g.elementwise("rsqrt", g.add(variance, epsilon)))),
    ]


@converts("LayerNormalization")
def layer_normalization(
    g: OnnxBuilder,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    return _layer_norm(g, x, scale, bias, axis, epsilon, stash_type, True)


@converts("RMSNormalization", "SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def rms_normalization(
    g: OnnxBuilder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    return _layer_norm(g, x, scale, None, axis, epsilon, stash_type, False)[::2]


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    g: OnnxBuilder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = g.add(g.add(x, bias) if bias else x, skip)
    return [*_layer_norm(g, total, scale, shift, -1, epsilon, 1, True), total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    g: OnnxBuilder, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = g.add(g.add(x, bias) if bias else x, skip)
    return [*_layer_norm(g, total, scale, None, -1, epsilon, 1, False), total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    g: OnnxBuilder,
    tokens: Value,
    segments: Value | None = None,
    words: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if words is None or position_table is None:
        raise ModelError("it lacks its word or position embeddings")
    placed = g.gather(position_table, positions) if positions else g.narrow(position_table, 0, 0, tokens.shape[1])
    total = g.add(g.gather(words, tokens), placed)
    if segments and segment_table:
        total = g.add(total, g.gather(segment_table, segments))
    one_of("mask_index_type", mask_index_type, 0, 1)
    if mask:
        lengths = g.reduce("sum", g.cast(g.elementwise("equal", mask, 1), np.int32), 1)
    else:
        lengths = g.broadcast(g.constant(0, np.int32), tokens.shape[:1])
    return [normalization.layer_norm(g, total, scale, bias, epsilon=epsilon), lengths, total]


@converts("LRN")
def lrn(g: OnnxBuilder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    last = g.move_axis(x, 1, -1)
    y = normalization.local_response_norm(g, last, (size - 1) // 2, size // 2, alpha=alpha / size, beta=beta, bias=bias)
    return g.move_axis(y, -1, 1)


@converts("LpNormalization")
def lp_normalization(g: OnnxBuilder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = lp_norm(g, widened(g, x), one_of("p", p, 1, 2), lambda powers: g.reduce("sum", powers, axis, keepdims=True))
    return g.div(x, g.where(g.elementwise("equal", norm, 0), 1, norm))


@converts("MeanVarianceNormalization")
def mean_variance_normalization(g: OnnxBuilder, x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centred = g.sub(widened(g, x), g.reduce("mean", widened(g, x), axes, keepdims=True))
    deviation = g.elementwise("sqrt", g.reduce("mean", g.elementwise("square", centred), axes, keepdims=True))
    return g.div(centred, g.add(deviation, epsilon), out=x.encoding)
