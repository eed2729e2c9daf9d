"""Operators that only move data."""

from itertools import accumulate, chain

import numpy as np

from strop.formats.armnn.spelling.speller import Speller, made_by, mixes_types, spells
from strop.graph import Node, UnsupportedError, Value
from strop.ops.elementwise import Reinterpret
from strop.ops.indexing import GatherND, ScatterND
from strop.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose, checked_indices
from strop.ops.sizes import Iota

_LARGEST_RANK = 5


@spells(Reshape, Reinterpret)
def _reshape(g: Speller, node: Node, op: Reshape | Reinterpret) -> Value:
    x = made_by(node.inputs[0], "Reshape") or node.inputs[0]
    x = node.inputs[0] if x.type.is_per_axis else x
    return x if x.type == node.output.type else g.emit("Reshape", [x], node.output.type, TargetShape=node.output.shape)


@spells(Transpose)
def _transpose(g: Speller, node: Node, op: Transpose) -> Value:
    (x,) = node.inputs
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    if len(kept) <= _LARGEST_RANK < x.rank:
        order = [kept.index(axis) for axis in op.permutation if axis in kept]
        return g.reshape(g.transpose(g.reshape(x, [x.shape[axis] for axis in kept]), order), node.output.shape)
    return g.emit("Permute", [x], node.output.type, DimMappings=np.argsort(op.permutation))


@spells(Slice)
def _slice(g: Speller, node: Node, op: Slice) -> Value:
    if set(op.steps) == {1} or 0 in op.shape:
        begin = [start if count else 0 for start, count in zip(op.starts, op.shape, strict=True)]
        return g.emit("Slice", node.inputs, node.output.type, Begin=begin, Size=op.shape)
    along = zip(op.starts, op.steps, op.shape, strict=True)
    ends = [int(start + (count - 1) * step) + (1 if step > 0 else -1) for start, step, count in along]
    to_the_start = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    bounds = {"Begin": op.starts, "End": ends, "Stride": op.steps, "EndMask": to_the_start}
    return g.emit("StridedSlice", node.inputs, node.output.type, None, **bounds)


@spells(Pad)
def _pad(g: Speller, node: Node, op: Pad) -> Value:
    x, flat = node.inputs[0], list(chain.from_iterable(op.pads))
    if op.mode != "constant":
        # A gather also serves the modes, and the pads longer than their axis, that no release of Pad does.
        for axis, (before, after) in enumerate(op.pads):
            if before or after:
                places = np.pad(np.arange(int(x.shape[axis])), (int(before), int(after)), op.mode)
                x = g.gather(x, g.constant(places), axis)
        return x
    fill = node.inputs[1]
    if fill.constant is not None and float(np.float32(code := fill.constant.item())) == code:
        return g.emit("Pad", [x], node.output.type, PadList=flat, PadValue=float(code))
    for axis, pads in enumerate(op.pads):
        first, last = (g.broadcast(fill, (*x.shape[:axis], count, *x.shape[axis + 1 :])) for count in pads)
        x = g.concat([part for part in (first, x, last) if part is x or part.shape[axis]], axis)
    return x


@spells(Concat)
def _concat(g: Speller, node: Node, op: Concat) -> Value:
    rank, starts = node.output.rank, accumulate((x.shape[op.axis] for x in node.inputs[:-1]), initial=0)
    origins = [[start if axis == op.axis else 0 for axis in range(rank)] for start in starts]
    sizes = {"NumViews": len(origins), "NumDimensions": rank}
    return g.emit("Concat", node.inputs, node.output.type, None, ConcatAxis=op.axis, ViewOrigins=origins, **sizes)


@spells(Broadcast)
def _broadcast(g: Speller, node: Node, op: Broadcast) -> Value:
    x = g.of_rank(node.inputs[0], node.output.rank)
    multiples = [wanted if size == 1 else 1 for size, wanted in zip(x.shape, op.shape, strict=True)]
    return x if x.shape == op.shape else g.emit("Tile", [x], node.output.type, Multiples=multiples)


@spells(Iota)
def _iota(g: Speller, node: Node, op: Iota) -> Value:
    return g.constant(op.reference())


@spells(Gather)
def _gather(g: Speller, node: Node, op: Gather) -> Value:
    x, indices = node.inputs
    if indices.constant is not None:
        indices = g.constant(checked_indices(indices.constant, int(x.shape[op.axis])), np.int32)
    indices = g.of_rank(g.cast(indices, np.int32), 1)
    shape = x.shape[: op.axis] + indices.shape + x.shape[op.axis + 1 :]
    return g.reshape(g.emit("Gather", [x, indices], x.type.with_shape(shape), Axis=op.axis), node.output.shape)


@spells(GatherND)
def _gather_nd(g: Speller, node: Node, op: GatherND) -> Value:
    if op.batch_dims:
        raise UnsupportedError("Arm NN has no GatherND with batch axes")
    return g.emit("GatherNd", [node.inputs[0], g.cast(node.inputs[1], np.int32)], node.output.type)


@spells(ScatterND)
def _scatter_nd(g: Speller, node: Node, op: ScatterND) -> Value:
    if op.combine == "mul":
        raise UnsupportedError("Arm NN has no ScatterND that multiplies")
    if mixes_types(node):
        return g.in_reals(node)
    (x, indices, updates), function = node.inputs, "Update" if op.combine == "replace" else op.combine.title()
    return g.emit("ScatterNd", [x, g.cast(indices, np.int32), updates], node.output.type, Function=function)
