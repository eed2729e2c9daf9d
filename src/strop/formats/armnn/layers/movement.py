"""Layers that rearrange, select or create elements."""

from itertools import accumulate

import numpy as np

from strop.formats.armnn.layers.call import Call, channels_last, maps, pairs
from strop.graph import ModelError, UnsupportedError, Value
from strop.ops import rearrange
from strop.ops.builder import positive_axis
from strop.ops.indexing import GatherND, ScatterND
from strop.ops.movement import Slice
from strop.ops.numpy_math import NUMPY


@maps("Constant", inputs=0)
def _constant(c: Call) -> Value:
    value = c.constant("Input")
    return c.g.reshape(value, c.declared_shape or value.shape)


@maps("Reshape")
def _reshape(c: Call) -> Value:
    """Parsers that infer a size leave the target stale, and put the true shape on the output."""
    return c.g.reshape(c.x, c.d.TargetShape if c.declared_shape is None else c.declared_shape)


@maps("Permute", "Transpose")
def _permute(c: Call) -> Value:
    mappings = list(c.d.DimMappings)
    if sorted(mappings) != list(range(c.x.rank)):
        raise ModelError(f"{mappings} does not permute the axes of {c.x.type}")
    return c.g.transpose(c.x, np.argsort(mappings).tolist() if c.kind == "Permute" else mappings)


@maps("Concat", "Merger", inputs=None)
def _concat(c: Call) -> Value:
    """The origins say where each input goes; hand-made descriptors often leave the axis unset."""
    origins = c.d.ViewOrigins
    if len(origins) != len(c.inputs) or any(len(origin) != c.x.rank for origin in origins):
        raise ModelError(f"the origins {origins} do not fit {len(c.inputs)} inputs like {c.x.type}")
    moved = [axis for axis in range(c.x.rank) if any(origin[axis] for origin in origins)]
    if len(moved) > 1:
        raise UnsupportedError(f"its inputs must lie along one axis, but their origins are {origins}")
    axis = moved[0] if moved else positive_axis(c.d.ConcatAxis, c.x.rank)
    placed = sorted(zip(origins, c.inputs, strict=True), key=lambda view: view[0])
    parts = [part for _, part in placed]
    starts = list(accumulate((part.shape[axis] for part in parts[:-1]), initial=0))
    if moved and c.declared_shape and starts != [origin[axis] for origin, _ in placed]:
        raise ModelError(f"the origins {origins} leave gaps or overlap")
    return c.g.concat(parts, axis, out=c.out)


@maps("Splitter")
def _splitter(c: Call) -> list[Value]:
    views = zip(c.d.Origins["ViewOrigins"], c.d.ViewSizes, strict=True)
    return [c.g.apply(Slice(tuple(origin), (1,) * c.x.rank, tuple(sizes)), c.x) for origin, sizes in views]


@maps("Stack", inputs=None)
def _stack(c: Call) -> Value:
    return rearrange.stack(c.g, c.inputs, c.d.Axis, out=c.out)


@maps("Slice")
def _slice(c: Call) -> Value:
    if not len(c.d.Begin) == len(c.d.Size) == c.x.rank:
        raise ModelError(f"begin {list(c.d.Begin)} and size {list(c.d.Size)} do not fit {c.x.type}")
    along = zip(c.d.Begin, c.d.Size, c.x.shape, strict=True)
    sizes = tuple(whole - start if size == -1 else size for start, size, whole in along)
    return c.g.apply(Slice(tuple(c.d.Begin), (1,) * c.x.rank, sizes), c.x)


@maps("StridedSlice")
def _strided_slice(c: Call) -> Value:
    result = rearrange.strided_slice(
        c.g,
        c.x,
        c.d.Begin,
        c.d.End,
        c.d.Stride,
        begin_mask=c.d.BeginMask,
        end_mask=c.d.EndMask,
        ellipsis_mask=c.d.EllipsisMask,
        new_axis_mask=c.d.NewAxisMask,
        shrink_axis_mask=c.d.ShrinkAxisMask,
    )
    return c.g.reshape(result, result.shape or [1])


@maps("Pad")
def _pad(c: Call) -> Value:
    """PadValue is a stored code, not a real number."""
    fill = c.g.constant(NUMPY.cast(np.asarray(c.d.PadValue), c.x.dtype), None, c.x.quantization)
    return c.g.pad(c.x, pairs(c.d.PadList), c.d.PaddingMode.lower(), fill)


@maps("SpaceToBatchNd")
@channels_last
def _space_to_batch(c: Call, x: Value) -> Value:
    return rearrange.space_to_batch(c.g, x, c.d.BlockShape, pairs(c.d.PadList))


@maps("BatchToSpaceNd")
@channels_last
def _batch_to_space(c: Call, x: Value) -> Value:
    return rearrange.batch_to_space(c.g, x, c.d.BlockShape, pairs(c.d.Crops))


@maps("SpaceToDepth")
@channels_last
def _space_to_depth(c: Call, x: Value) -> Value:
    return rearrange.space_to_depth(c.g, x, c.d.BlockSize)


@maps("DepthToSpace")
@channels_last
def _depth_to_space(c: Call, x: Value) -> Value:
    return rearrange.depth_to_space(c.g, x, c.d.BlockSize)


@maps("ChannelShuffle")
def _channel_shuffle(c: Call) -> Value:
    axis, shape = positive_axis(c.d.Axis, c.x.rank), c.x.shape
    if c.d.NumGroups < 1:
        raise ModelError("its NumGroups must be at least 1")
    groups = c.g.reshape(c.x, [*shape[:axis], c.d.NumGroups, shape[axis] // c.d.NumGroups, *shape[axis + 1 :]])
    return c.g.reshape(c.g.move_axis(groups, axis, axis + 1), shape)


@maps("Tile")
def _tile(c: Call) -> Value:
    return rearrange.tile(c.g, c.x, c.d.Multiples)


@maps("BroadcastTo")
def _broadcast_to(c: Call) -> Value:
    return c.g.broadcast(c.x, c.d.BroadcastToShape)


@maps("ReverseV2", inputs=2)
def _reverse(c: Call) -> Value:
    g, (x, axes) = c.g, c.inputs
    if axes.constant is not None:
        return rearrange.reverse(g, x, axes.constant.ravel().tolist())
    # Gathering from the axis numbers checks the given ones, and makes negative ones positive.
    named = g.gather(g.iota(x.rank, np.int32), g.reshape(axes, [-1]))
    for axis, size in enumerate(x.shape):
        forward = g.iota(size, np.int32)
        is_named = g.reduce("max", g.elementwise("equal", named, axis), 0)
        x = g.gather(x, g.where(is_named, rearrange.reverse(g, forward, [0]), forward), axis)
    return x


@maps("Gather", inputs=2)
def _gather(c: Call) -> Value:
    return c.g.gather(c.x, c.inputs[1], c.d.Axis)


@maps("GatherNd", inputs=2)
def _gather_nd(c: Call) -> Value:
    return c.g.apply(GatherND(), *c.inputs)


@maps("ScatterNd", inputs=3)
def _scatter_nd(c: Call) -> Value:
    g, (data, indices, updates), function = c.g, c.inputs, c.d.Function
    if c.d.AxisEnabled:
        raise UnsupportedError("AxisEnabled has no defined result")
    updates = g.convert(updates, updates.encoding.decoded)
    data = c.real if c.d.InputEnabled else _filled(c, g.constant(0, updates.dtype))
    if function == "Sub":
        function, updates = "Add", g.elementwise("neg", updates)
    return g.apply(ScatterND("replace" if function == "Update" else function.lower()), data, indices, updates)


def _filled(c: Call, value: Value) -> Value:
    """A tensor of the shape that the first input spells. Like Arm NN, this trusts a declared one."""
    return c.g.broadcast(value, c.declared_shape or c.g.dims(c.x))


@maps("Fill")
def _fill(c: Call) -> Value:
    encoding = c.outputs[0].encoding
    value = encoding.encode(NUMPY.cast(np.asarray(c.d.Value), encoding.decoded))
    return _filled(c, c.g.constant(value, None, encoding.quantization))


@maps("Rank", "Shape")
def _shape(c: Call) -> Value:
    return c.g.sizes([c.x.rank] if c.kind == "Rank" else c.x.shape, np.int32)
