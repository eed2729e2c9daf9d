"""Reshaping, slicing, joining and padding."""

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.sources import diagonal_offsets
from strop.formats.onnx.registry import converts, one_of
from strop.graph import Dim, Expr, ModelError, Value
from strop.graph.conditions import at_least, same
from strop.graph.dims import LARGEST_SYMBOL, bounds, ceil_div, maximum, minimum, product
from strop.ops import rearrange
from strop.ops.builder import positive_axis
from strop.ops.movement import Slice

_TO_THE_END = 10**9  # The least that exporters write for it.


@converts("Identity", takes_any=True)
def identity(g: OnnxBuilder, x: Value) -> Value:
    return x


def _resolved_shape(g: OnnxBuilder, x: Value, shape: Value, allowzero: int) -> Value:
    """A requested shape that depends on data, with its zeros and its -1 replaced when the model runs."""
    count = int(shape.type.size)
    shape = g.cast(shape, np.int64)
    if not allowzero:
        shape = g.where(g.elementwise("equal", shape, 0), g.sizes([*x.shape, *[0] * count][:count]), shape)
    is_open = g.elementwise("equal", shape, -1)
    return g.where(is_open, g.div(g.sizes(x.type.size), g.reduce("prod", g.where(is_open, 1, shape), 0)), shape)


@converts("Reshape")
def reshape(g: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    source = _resolved_shape(g, x, shape, allowzero) if None in g.partly_known(shape) else None
    sizes = g.lengths(shape, source=source)
    return g.reshape(x, [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(sizes)])


@converts("Flatten")
def flatten(g: OnnxBuilder, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else positive_axis(axis, x.rank)
    return g.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@converts("Squeeze")
def squeeze(g: OnnxBuilder, x: Value, axes: Value | None = None) -> Value:
    dropped = g.integers(axes, "the axes")
    if not dropped:
        for size in x.shape:
            if isinstance(size, Expr) and g.is_negative(size - 2) is not False:
                int(size)  # The rank depends on it.
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
    for axis in dropped:
        same(x.shape[positive_axis(axis, x.rank)], 1, f"the size of the squeezed axis {axis} and 1")
    return g.squeeze(x, dropped)


@converts("Unsqueeze")
def unsqueeze(g: OnnxBuilder, x: Value, axes: Value) -> Value:
    return g.unsqueeze(x, g.integers(axes, "the axes"))


@converts("Transpose")
def transpose(g: OnnxBuilder, x: Value, *, perm: list[int] | None = None) -> Value:
    return g.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Concat")
def concat(g: OnnxBuilder, *parts: Value, axis: int) -> Value:
    if len({part.dtype for part in parts}) > 1:
        raise ModelError(f"its inputs must have one dtype, got {', '.join(str(part.type) for part in parts)}")
    # Exporters write an empty operand with any shape.
    return g.concat([part for part in parts if part.shape != (0,)] or parts, axis)


@converts("Split")
def split(g: OnnxBuilder, x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    size, count = x.shape[positive_axis(axis, x.rank)], len(g.wanted)
    if split is not None and split.type.size != 0:
        lengths = list(g.lengths(split))
        same(sum(lengths), size, f"the sum of the parts and the size of axis {axis}")
    else:
        part = ceil_div(size, count) if num_outputs else size // count
        lengths = [*[part] * (count - 1), size - part * (count - 1)]
        if not num_outputs:
            same(lengths[-1], part, f"the parts of an axis of {size}")
    if len(lengths) != count or num_outputs not in (0, count):
        raise ModelError(f"it has {count} outputs for {num_outputs or len(lengths)} parts")
    return g.split(x, axis, lengths)


def _place(g: OnnxBuilder, index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """Where an end of a slice lies, once counted from the back if negative, and clamped."""
    if isinstance(index, int) and abs(index) >= _TO_THE_END and isinstance(size, Expr):
        if abs(index) < LARGEST_SYMBOL:
            at_least(abs(index), size, "a slice's end")
        return high if index > 0 else minimum(low, high)
    if index == 0 and high == size:
        return 0
    negative = g.is_negative(index)
    wraps = minimum(maximum(-index, 0), 1) if negative is None else int(negative)
    return minimum(maximum(index + wraps * size, low), high)


@converts("Slice")
def slice_(
    g: OnnxBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    firsts, lasts = g.lengths(starts, signed=True), g.lengths(ends, signed=True)
    along = g.integers(axes, "the axes") or range(len(firsts))
    strides = g.integers(steps, "the steps") or [1] * len(firsts)
    origin: list[Dim] = [0] * x.rank
    gaps, shape = [1] * x.rank, list(x.shape)
    for given, start, end, step in zip(along, firsts, lasts, strides, strict=True):
        axis = positive_axis(given, x.rank)
        size = x.shape[axis]
        if step == 0:
            raise ModelError("a slice's step cannot be 0")
        if step > 0:
            origin[axis] = _place(g, start, size, 0, size)
            span = _place(g, end, size, 0, size) - origin[axis]
        else:
            origin[axis] = _place(g, start, size, 0, size - 1)
            span = origin[axis] - _place(g, end, size, -1, size - 1)
        # A size is never negative, although its expression may not show that.
        shape[axis] = ceil_div(span if span == size else maximum(span, 0), abs(step))
        gaps[axis] = step if bounds(shape[axis])[1] > 1 else 1
    if tuple(shape) == x.shape and set(gaps) <= {1}:
        return x
    return g.apply(Slice(tuple(origin), tuple(gaps), tuple(shape)), x)


@converts("Pad")
def pad(
    g: OnnxBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    amounts = g.lengths(pads, signed=True)
    along = [positive_axis(axis, x.rank) for axis in g.integers(axes, "the axes") or range(x.rank)]
    if len(amounts) != 2 * len(along):
        raise ModelError(f"{len(amounts)} pads do not fit {len(along)} axes")
    given = dict.fromkeys(range(x.rank), (0, 0)) | dict(
        zip(along, zip(amounts, amounts[len(along) :], strict=False), strict=True)
    )
    added = [(maximum(before, 0), maximum(after, 0)) for before, after in given.values()]

    def cut(tensor: Value) -> Value:
        for axis, (before, after) in given.items():
            front, back = added[axis][0] - before, added[axis][1] - after
            tensor = g.narrow(tensor, axis, front, tensor.shape[axis] - front - back)
        return tensor

    # Negative pads cut. They may reach into constant padding, while other modes repeat only what is left.
    if one_of("mode", mode, "constant", "reflect", "edge", "wrap") != "constant":
        return g.pad(cut(x), added, mode)
    return cut(g.pad(x, added, fill=g.cast(value, x.dtype) if value and value.type.size != 0 else 0))


@converts("Expand")
def expand(g: OnnxBuilder, x: Value, shape: Value) -> Value:
    wanted = list(g.lengths(shape))
    for axis in range(-min(x.rank, len(wanted)), 0):
        size = x.shape[axis]
        if size != 1 and g.depends_on_data(wanted[axis]) and not g.depends_on_data(size):
            if isinstance(size, Expr):
                g.guess(size, 2)
            same((wanted[axis] - 1) * (wanted[axis] - size), 0, f"a size to expand {size} to, and 1 or {size},")
            wanted[axis] = size
    return g.broadcast(x, wanted)


@converts("Tile")
def tile(g: OnnxBuilder, x: Value, repeats: Value) -> Value:
    return rearrange.tile(g, x, g.lengths(repeats))


@converts("DepthToSpace")
def depth_to_space(g: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    channel_major = one_of("mode", mode, "DCR", "CRD") == "CRD"
    return g.move_axis(
        rearrange.depth_to_space(g, g.move_axis(x, 1, -1), blocksize, channel_major=channel_major), -1, 1
    )


@converts("SpaceToDepth")
def space_to_depth(g: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    deep = rearrange.space_to_depth(g, g.move_axis(x, 1, -1), blocksize)
    if one_of("mode", mode, "DCR", "CRD") == "CRD":
        by_position = g.reshape(deep, [*deep.shape[:-1], -1, x.shape[1]])
        deep = g.reshape(g.move_axis(by_position, -1, -2), deep.shape)
    return g.move_axis(deep, -1, 1)


@converts("Trilu", "com.microsoft.Trilu")
def trilu(g: OnnxBuilder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    offsets = diagonal_offsets(g, x.shape[-2], x.shape[-1])
    return g.where(
        g.elementwise("greater_equal" if upper else "less_equal", offsets, g.reshape(k, ()) if k else 0), x, 0
    )
