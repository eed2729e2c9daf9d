"""TensorFlow's operators that make, measure and rearrange tensors."""

from collections.abc import Sequence

import numpy as np

from strop.formats.base import contents
from strop.formats.tensorflow.call import Attributes, Converter, integer, integers, pairs
from strop.graph import Dim, ModelError, Value
from strop.graph.conditions import same
from strop.graph.dims import ceil_div, maximum
from strop.ops import Builder, normalization, rearrange
from strop.ops.assembler import known
from strop.ops.builder import positive_axis
from strop.ops.indexing import GatherND, nonzero

_PASSING = (
    *("CheckNumerics", "EnsureShape", "Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient"),
    *("ReadVariableOp", "Snapshot", "StopGradient"),
)
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _with_wildcard(g: Builder, sizes: Value) -> tuple[Dim, ...]:
    """Sizes of which some may be -1, so that those which depend on data must be seen to be understood."""
    return g.dims(sizes) if known(sizes) is not None else tuple(integers(sizes, "the sizes"))


def _reshape(g: Builder, node: Attributes, x: Value, shape: Value) -> Value:
    return g.reshape(x, _with_wildcard(g, shape))


def _squeeze(g: Builder, node: Attributes, x: Value) -> Value:
    axes = node.get("squeeze_dims", []) or [axis for axis, size in enumerate(x.shape) if int(size) == 1]
    return g.squeeze(x, axes)


def _concat(g: Builder, node: Attributes, *inputs: Value) -> Value:
    axis, parts = (inputs[0], inputs[1:]) if node.op == "Concat" else (inputs[-1], inputs[:-1])
    return g.concat(parts, integer(axis, "the axis"))


def _split(g: Builder, node: Attributes, axis: Value, x: Value) -> list[Value]:
    along, count = positive_axis(integer(axis, "the axis"), x.rank), node.get("num_split")
    same(x.shape[along] % count, 0, f"the remainder of {x.shape[along]} elements in {count} parts")
    return g.split(x, along, [x.shape[along] // count] * count)


def _split_by_sizes(g: Builder, node: Attributes, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, given = positive_axis(integer(axis, "the axis"), x.rank), _with_wildcard(g, sizes)
    rest = x.shape[along] - sum(size for size in given if size != -1)
    lengths = [rest if size == -1 else size for size in given]
    same(sum(lengths), x.shape[along], "the sum of the parts and the size of the axis")
    return g.split(x, along, lengths)


def _slice(g: Builder, node: Attributes, x: Value, begin: Value, sizes: Value) -> Value:
    for axis, (start, length) in enumerate(zip(g.dims(begin), _with_wildcard(g, sizes), strict=True)):
        x = g.narrow(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return x


def _strided_slice(g: Builder, node: Attributes, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    masks = {name: node.get(name, 0) for name in _MASKS}
    starts, stops = g.dims(begin, signed=True), g.dims(end, signed=True)
    return rearrange.strided_slice(g, x, starts, stops, integers(strides, "the strides"), **masks)


def _gather(g: Builder, node: Attributes, x: Value, indices: Value, axis: Value | None = None) -> Value:
    along = positive_axis(integer(axis, "the axis"), x.rank) if axis else 0
    batch = node.get("batch_dims", 0)
    batch += indices.rank if batch < 0 else 0
    if not batch:
        return g.gather(x, indices, along)
    picked = g.apply(GatherND(batch), g.move_axis(x, along, batch), g.unsqueeze(indices, -1))
    passed = indices.rank + along - batch  # The axes of `x` that the gathered one was moved past end here.
    order = [*range(batch), *range(indices.rank, passed), *range(batch, indices.rank), *range(passed, picked.rank)]
    return g.transpose(picked, order)


def _range(g: Builder, node: Attributes, start: Value, limit: Value, delta: Value) -> Value:
    step = contents(delta, "the step").item()
    if not step:
        raise ModelError("the step cannot be 0")
    count: Dim
    if start.encoding.is_real:
        count = int(np.ceil((contents(limit, "the limit") - contents(start, "the start")) / step))
    else:
        (first,), (last,) = g.dims(start, signed=True), g.dims(limit, signed=True)
        count = ceil_div((last - first) * (1 if step > 0 else -1), abs(step))
    return normalization.affine(g, g.cast(g.iota(maximum(count, 0)), start.dtype), delta, start)


def _one_hot(g: Builder, node: Attributes, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    return rearrange.one_hot(g, g.cast(indices, np.int64), g.dims(depth)[0], on, off, node.get("axis", -1))


def _sizes(g: Builder, node: Attributes, sizes: Dim | Sequence[Dim]) -> Value:
    return g.sizes(sizes, node.get("out_type", np.int32))


ARRAYS: dict[str, Converter] = {
    **dict.fromkeys(_PASSING, lambda g, node, *inputs: inputs),
    **dict.fromkeys(("Concat", "ConcatV2"), _concat),
    **dict.fromkeys(("Gather", "GatherV2"), _gather),
    **dict.fromkeys(("Pad", "PadV2"), lambda g, node, x, pads, fill=0: g.pad(x, pairs(g, pads), fill=fill)),
    **dict.fromkeys(("Shape", "ShapeN"), lambda g, node, *inputs: [_sizes(g, node, x.shape) for x in inputs]),
    "BroadcastTo": lambda g, node, x, shape: g.broadcast(x, g.dims(shape)),
    "Const": lambda g, node: g.constant(node.get("value")),
    "ExpandDims": lambda g, node, x, axis: g.unsqueeze(x, integer(axis, "the axis")),
    "Fill": lambda g, node, shape, value: g.broadcast(value, g.dims(shape)),
    "GatherNd": lambda g, node, x, indices: g.apply(GatherND(0), x, indices),
    "MirrorPad": lambda g, node, x, pads: g.pad(x, pairs(g, pads), node.get("mode").lower()),
    "OneHot": _one_hot,
    "OnesLike": lambda g, node, x: g.broadcast(g.constant(1, x.dtype), x.shape),
    "Pack": lambda g, node, *parts: rearrange.stack(g, parts, node.get("axis", 0)),
    "Range": _range,
    "Rank": lambda g, node, x: _sizes(g, node, x.rank),
    "Reshape": _reshape,
    "ReverseV2": lambda g, node, x, axes: rearrange.reverse(g, x, integers(axes, "the axes")),
    "Size": lambda g, node, x: _sizes(g, node, x.type.size),
    "Slice": _slice,
    "Split": _split,
    "SplitV": _split_by_sizes,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": lambda g, node, x, repeats: rearrange.tile(g, x, g.dims(repeats)),
    "Transpose": lambda g, node, x, order: g.transpose(x, integers(order, "the permutation")),
    "Unpack": lambda g, node, x: rearrange.unstack(g, x, node.get("axis", 0), node.get("num")),
    "Where": lambda g, node, x: nonzero(g, x),
    "ZerosLike": lambda g, node, x: g.broadcast(g.constant(0, x.dtype), x.shape),
}
