"""Caffe's layers as core operators. Each converter takes the builder, the layer's record and its bottoms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from strop.formats.caffe.net import Record
from strop.formats.protobuf import label
from strop.graph import Dim, ModelError, UnsupportedError, Value
from strop.graph.conditions import same
from strop.graph.dims import ceil_div, maximum, minimum, product, static
from strop.ops import normalization, rearrange
from strop.ops.builder import Builder, positive_axis
from strop.ops.indexing import TopK

Converter = Callable[..., Value | Sequence[Value]]


def _per_axis(settings: Any, name: str, count: int, default: int | None) -> tuple[int, ...]:
    """A setting given as `<name>_h` and `<name>_w`, once for all spatial axes, or once for each."""
    pair = [f"{name.removesuffix('_size')}_{side}" for side in "hw"]
    if any(field in settings.DESCRIPTOR.fields_by_name and settings.HasField(field) for field in pair):
        return tuple(getattr(settings, field) for field in pair)
    given = getattr(settings, name)
    values = [given] if isinstance(given, int) else list(given) or [default]
    if None in values or len(values) not in (1, count):
        raise ModelError(f"it needs one {name} or {count}, got {list(given)}")
    return tuple(values * count if len(values) == 1 else values)


def _bias(g: Builder, layer: Record, settings: Any) -> Value | None:
    return g.constant(layer.weights(1, [settings.num_output])) if settings.bias_term else None


def _convolution(g: Builder, layer: Record, *bottoms: Value) -> list[Value]:
    settings = layer.parameters("convolution")
    axis = positive_axis(settings.axis, bottoms[0].rank)
    count, channels, outputs = bottoms[0].rank - axis - 1, int(bottoms[0].shape[axis]), settings.num_output
    groups = channels if "Depthwise" in layer.kind else settings.group
    if not groups or channels % groups or outputs % groups:
        raise ModelError(f"{channels} input and {outputs} output channels do not fit {groups} groups")
    window = _per_axis(settings, "kernel_size", count, None)
    if transposed := layer.kind == "Deconvolution":
        stored = layer.weights(0, [channels, outputs // groups, *window])
        grouped = stored.reshape(groups, channels // groups, outputs // groups, *window)
        weights = np.moveaxis(grouped, 1, -1).reshape(outputs, *window, channels // groups)
    else:
        weights = np.moveaxis(layer.weights(0, [outputs, channels // groups, *window]), 1, -1)
    w, bias = g.constant(weights), _bias(g, layer, settings)

    def convolve(x: Value) -> Value:
        result = g.conv(
            g.move_axis(g.reshape(x, [product(x.shape[:axis]), *x.shape[axis:]]), 1, -1),
            w,
            bias,
            strides=_per_axis(settings, "stride", count, 1),
            dilations=_per_axis(settings, "dilation", count, 1),
            padding=[(pad, pad) for pad in _per_axis(settings, "pad", count, 0)],
            groups=groups,
            transposed=transposed,
        )
        return g.reshape(g.move_axis(result, -1, 1), [*x.shape[:axis], outputs, *result.shape[1:-1]])

    return [convolve(x) for x in bottoms]


def _inner_product(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("inner_product")
    axis = positive_axis(settings.axis, x.rank)
    depth, outputs = product(x.shape[axis:]), settings.num_output
    if not isinstance(depth, int):
        depth = layer.weights(0).size // max(outputs, 1)
    weights = layer.weights(0, [depth, outputs]) if settings.transpose else layer.weights(0, [outputs, depth]).T
    rows = g.reshape(x, [product(x.shape[:axis]), depth])
    return g.reshape(g.matmul(rows, g.constant(weights), _bias(g, layer, settings)), [*x.shape[:axis], outputs])


def _pool(
    g: Builder, x: Value, method: str, window: Sequence[int], strides: Sequence[int], pads: Sequence[int], up: bool
) -> Value:
    """With `up`, the last window may hang over the padding. An average counts the padding but not that overhang."""
    if min(strides, default=0) < 1:
        raise ModelError(f"strides {list(strides)} do not fit {x.type}")
    padding: list[tuple[Dim, Dim]] = []
    for size, taps, stride, pad in zip(x.shape[2:], window, strides, pads, strict=True):
        room = size + 2 * pad - taps
        count = (ceil_div(room, stride) if up else room // stride) + 1
        if any(pads):
            count = minimum(count, ceil_div(size + pad, stride))
        padding.append((pad, maximum((count - 1) * stride + taps - size - pad, 0)))
    counted = tuple((before, minimum(before, after)) for before, after in padding) if method == "average" else None
    return g.move_axis(
        g.pool(method, g.move_axis(x, 1, -1), window, strides=strides, padding=padding, counted=counted), -1, 1
    )


def _pool_method(settings: Any) -> str:
    if label(settings, "pool") == "STOCHASTIC":
        raise UnsupportedError("STOCHASTIC pooling is not supported; MAX and AVE are")
    return "max" if label(settings, "pool") == "MAX" else "average"


def _pooling(g: Builder, layer: Record, x: Value) -> Value:
    settings, count = layer.parameters("pooling"), x.rank - 2
    method = _pool_method(settings)
    if len(layer.message.top) > 1:
        raise UnsupportedError("a second top, for the positions of the maxima, is not supported")
    if settings.global_pooling:
        function = "max" if method == "max" else "mean"
        return g.move_axis(g.reduce(function, g.move_axis(x, 1, -1), range(1, x.rank - 1), keepdims=True), -1, 1)
    window, strides, pads = (_per_axis(settings, name, count, None) for name in ("kernel_size", "stride", "pad"))
    return _pool(g, x, method, window, strides, pads, settings.ceil_mode and label(settings, "round_mode") == "CEIL")


def _pyramid_pooling(g: Builder, layer: Record, x: Value) -> Value:
    settings, space = layer.parameters("spp"), static(x.shape[2:])
    if 2 ** min(settings.pyramid_height, 64) > 2 * max(space):
        raise ModelError(f"a pyramid of height {settings.pyramid_height} has more bins than {x.type} has pixels")
    levels = []
    for level in range(settings.pyramid_height):
        window = [-(-size // 2**level) for size in space]
        pads = [(taps * 2**level - size + 1) // 2 for taps, size in zip(window, space, strict=True)]
        levels.append(_pool(g, x, _pool_method(settings), window, window, pads, True))
    return levels[0] if len(levels) == 1 else g.concat([g.reshape(part, [x.shape[0], -1]) for part in levels], 1)


def _local_response(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("lrn")
    size, across = settings.local_size, label(settings, "norm_region") == "ACROSS_CHANNELS"
    if size % 2 == 0:
        raise ModelError(f"local_size must be odd, got {size}")
    result = normalization.local_response_norm(
        g,
        g.move_axis(x, 1, -1),
        size // 2,
        size // 2,
        alpha=settings.alpha / (size if across else size * size),
        beta=settings.beta,
        bias=settings.k if across else 1,  # Caffe ignores `k` within a channel.
        axes=-1 if across else (1, 2),
    )
    return g.move_axis(result, -1, 1)


def _batch_norm(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("batch_norm")
    if not settings.use_global_stats:
        return g.normalize(x, [axis for axis in range(x.rank) if axis != 1], epsilon=settings.eps)
    if len(layer.blobs) > 3:
        raise UnsupportedError(f"it has {len(layer.blobs)} blobs, as only forks of Caffe write; Caffe's own has 3")
    (count,) = layer.weights(2, [1])
    mean, variance = (g.constant(layer.weights(index) * (1 / count if count else 0)) for index in (0, 1))
    return normalization.batch_norm(g, x, mean, variance, epsilon=settings.eps, axis=min(1, x.rank - 1))


def _factor(g: Builder, layer: Record, settings: Any, x: Value, given: Value | None) -> Value:
    """Scale's or Bias's second operand, from a bottom or the weights, shaped to broadcast from `axis` on."""
    if (given.rank if given else settings.num_axes) == 0:
        return given or g.constant(layer.weights(0, []))
    axis = positive_axis(settings.axis, x.rank)
    if given is None:
        end = x.rank if settings.num_axes == -1 else axis + settings.num_axes
        given = g.constant(layer.weights(0, static(x.shape[axis:end])))
    return g.reshape(given, [*given.shape, *[1] * (x.rank - axis - given.rank)])


def _scale(g: Builder, layer: Record, x: Value, given: Value | None = None) -> Value:
    settings = layer.parameters("scale")
    factor = _factor(g, layer, settings, x, given)
    bias = layer.weights(0 if given else 1, factor.shape) if settings.bias_term else None
    return normalization.affine(g, x, factor, bias)


def _add_bias(g: Builder, layer: Record, x: Value, given: Value | None = None) -> Value:
    return g.add(x, _factor(g, layer, layer.parameters("bias"), x, given))


def _mean_variance(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("mvn")
    axes = range(1 if settings.across_channels else 2, x.rank)
    centred = g.sub(x, g.reduce("mean", x, axes, keepdims=True))
    if not settings.normalize_variance:
        return centred
    variance = g.reduce("mean", g.elementwise("square", centred), axes, keepdims=True)
    return g.div(centred, g.add(g.elementwise("sqrt", variance), settings.eps))


def _relu(g: Builder, layer: Record, x: Value) -> Value:
    slope = layer.parameters("relu").negative_slope
    return g.elementwise("leaky_relu", x, parameters=[slope]) if slope else g.relu(x)


def _prelu(g: Builder, layer: Record, x: Value) -> Value:
    slopes = layer.weights(0, [1 if layer.parameters("prelu").channel_shared else int(x.shape[1])])
    return g.elementwise("prelu", x, normalization.along(g, g.constant(slopes), x, 1))


def _linear(g: Builder, x: Value, scale: float, shift: float) -> Value:
    return normalization.affine(g, x, None if scale == 1 else scale, shift or None)


def _power(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("power")
    base = _linear(g, x, settings.scale, settings.shift)
    function = {1: "identity", 2: "square", 0.5: "sqrt", -1: "reciprocal", -0.5: "rsqrt"}.get(settings.power)
    return g.elementwise(function, base) if function else g.elementwise("pow", base, settings.power)


def _log_of_base(settings: Any) -> float:
    if settings.base != -1 and (settings.base <= 0 or settings.base == 1):
        raise ModelError(f"the base must be positive and not 1, or -1 for e, got {settings.base}")
    return 1.0 if settings.base == -1 else math.log(settings.base)


def _exp(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("exp")
    factor = _log_of_base(settings)
    return g.elementwise("exp", _linear(g, x, settings.scale * factor, settings.shift * factor))


def _log(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("log")
    natural = g.elementwise("log", _linear(g, x, settings.scale, settings.shift))
    return _linear(g, natural, 1 / _log_of_base(settings), 0)


def _dropout(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("dropout")
    return x if settings.scale_train else g.mul(x, 1 - settings.dropout_ratio)


def _eltwise(g: Builder, layer: Record, *bottoms: Value) -> Value:
    settings = layer.parameters("eltwise")
    function = {"PROD": "mul", "SUM": "add", "MAX": "maximum"}[label(settings, "operation")]
    if settings.coeff and function == "add":
        if len(settings.coeff) != len(bottoms):
            raise ModelError(f"{len(settings.coeff)} coefficients do not fit {len(bottoms)} bottoms")
        bottoms = tuple(_linear(g, x, factor, 0) for x, factor in zip(bottoms, settings.coeff, strict=True))
    return functools.reduce(functools.partial(g.elementwise, function), bottoms)


def _reduction(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("reduction")
    operation = label(settings, "operation")
    terms = g.elementwise({"ASUM": "abs", "SUMSQ": "square"}.get(operation, "identity"), x)
    axes = range(positive_axis(settings.axis, x.rank), x.rank)
    return _linear(g, g.reduce("mean" if operation == "MEAN" else "sum", terms, axes), settings.coeff, 0)


def _largest(g: Builder, x: Value, axis: int, count: int) -> tuple[Value, Value]:
    """The largest values and their indices as floats. Of equal ones Caffe puts the later first."""
    if count == 1:
        indices = g.arg_reduce("max", x, axis, keepdims=True, last=True)
        return g.reduce("max", x, axis, keepdims=True), g.cast(indices, np.float32)
    values, from_end = g.apply_all(TopK(axis=axis, count=count), [rearrange.reverse(g, x, [axis])])
    return values, g.cast(g.sub(g.sizes(x.shape[axis] - 1), from_end), np.float32)


def _arg_max(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("argmax")
    if settings.HasField("axis"):
        values, indices = _largest(g, x, positive_axis(settings.axis, x.rank), settings.top_k)
        return values if settings.out_max_val else indices
    values, indices = _largest(g, g.reshape(x, [x.shape[0], 1, -1]), 2, settings.top_k)
    found = g.concat([indices, values], 1) if settings.out_max_val else indices
    return g.reshape(found, [*found.shape, *[1] * (x.rank - 3)])


def _embed(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("embed")
    table = g.constant(layer.weights(0, [settings.input_dim, settings.num_output]))
    return normalization.affine(g, g.gather(table, g.cast(x, np.int32)), None, _bias(g, layer, settings))


def _concat(g: Builder, layer: Record, *bottoms: Value) -> Value:
    settings = layer.parameters("concat")
    return g.concat(bottoms, settings.concat_dim if settings.HasField("concat_dim") else settings.axis)


def _slice(g: Builder, layer: Record, x: Value) -> list[Value]:
    settings, count = layer.parameters("slice"), len(layer.message.top)
    axis = positive_axis(settings.slice_dim if settings.HasField("slice_dim") else settings.axis, x.rank)
    size = x.shape[axis]
    if not settings.slice_point:
        same(size % count, 0, f"the remainder of {size} elements in {count} tops")
        return g.split(x, axis, [size // count] * count)
    if len(settings.slice_point) != count - 1:
        raise ModelError(f"{len(settings.slice_point)} slice points do not fit {count} tops")
    starts, ends = [0, *settings.slice_point], [*settings.slice_point, size]
    return g.split(x, axis, [end - start for start, end in zip(starts, ends, strict=True)])


def _flatten(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("flatten")
    first, end = positive_axis(settings.axis, x.rank), positive_axis(settings.end_axis, x.rank) + 1
    return g.reshape(x, [*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]])


def _reshape(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("reshape")
    first = positive_axis(settings.axis, x.rank + 1)
    end = x.rank if settings.num_axes == -1 else first + settings.num_axes
    sizes = [size or x.shape[positive_axis(axis, x.rank)] for axis, size in enumerate(settings.shape.dim, first)]
    return g.reshape(x, [*x.shape[:first], *sizes, *x.shape[end:]])


def _crop(g: Builder, layer: Record, x: Value, like: Value) -> Value:
    settings = layer.parameters("crop")
    axes = range(positive_axis(settings.axis, x.rank), x.rank)
    for axis, offset in zip(axes, _per_axis(settings, "offset", len(axes), 0), strict=True):
        x = g.narrow(x, axis, offset, like.shape[axis])
    return x


def _tile(g: Builder, layer: Record, x: Value) -> Value:
    settings = layer.parameters("tile")
    axis = positive_axis(settings.axis, x.rank)
    return rearrange.tile(g, x, [settings.tiles if at == axis else 1 for at in range(x.rank)])


def _function(name: str) -> Converter:
    return lambda g, layer, x: g.elementwise(name, x)


CONVERTERS: dict[str, Converter] = {
    "AbsVal": _function("abs"),
    "ArgMax": _arg_max,
    "BNLL": _function("softplus"),
    "BatchNorm": _batch_norm,
    "Bias": _add_bias,
    "Clip": lambda g, layer, x: g.clip(x, layer.parameters("clip").min, layer.parameters("clip").max),
    "Concat": _concat,
    "Convolution": _convolution,
    "ConvolutionDepthwise": _convolution,
    "Crop": _crop,
    "Deconvolution": _convolution,
    "DepthwiseConvolution": _convolution,
    "Dropout": _dropout,
    "ELU": lambda g, layer, x: g.elementwise("elu", x, parameters=[layer.parameters("elu").alpha]),
    "Eltwise": _eltwise,
    "Embed": _embed,
    "Exp": _exp,
    "Flatten": _flatten,
    "InnerProduct": _inner_product,
    "LRN": _local_response,
    "Log": _log,
    "MVN": _mean_variance,
    "PReLU": _prelu,
    "Pooling": _pooling,
    "Power": _power,
    "ReLU": _relu,
    "Reduction": _reduction,
    "Reshape": _reshape,
    "SPP": _pyramid_pooling,
    "Scale": _scale,
    "Sigmoid": _function("sigmoid"),
    "Slice": _slice,
    "Softmax": lambda g, layer, x: g.softmax(x, layer.parameters("softmax").axis),
    "Split": lambda g, layer, x: [x] * len(layer.message.top),
    "Swish": lambda g, layer, x: g.mul(x, g.elementwise("sigmoid", _linear(g, x, layer.parameters("swish").beta, 0))),
    "TanH": _function("tanh"),
    "Threshold": lambda g, layer, x: g.cast(
        g.elementwise("greater", x, layer.parameters("threshold").threshold), np.float32
    ),
    "Tile": _tile,
}
