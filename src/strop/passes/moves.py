"""Fewer and cheaper moves of data."""

from typing import Any

import numpy as np

from strop.graph import Dim, Node, Value
from strop.graph.conditions import broadcast
from strop.graph.dims import product
from strop.ops.contraction import MatMul
from strop.ops.elementwise import Cast, Elementwise, Pointwise, Reinterpret
from strop.ops.movement import Broadcast, Concat, Gather, Pad, Reshape, Slice, Transpose
from strop.ops.reduction import Normalize, Reduce
from strop.passes.axes import inverse, long_axes, matching_runs, reshape_first, with_rank
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, is_conversion, made_by, rule, scalar, unshaped


@rule(Match((Reshape, Reinterpret, Cast, Broadcast, Pad, Slice, Concat, Reduce, Elementwise)))
def drop_no_op(g: Rewriter, node: Node) -> Value | None:
    """These leave their input as it is whenever they leave its type."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, Elementwise) and not is_conversion(node):
        return None
    if x.type != node.output.type or (isinstance(op, Slice) and set(op.steps) - {1}):
        return None
    return x


@rule(Match(Reshape, Match(Reshape, "x", shared=True)))
def merge_reshapes(g: Rewriter, node: Node, x: Value) -> Value:
    return g.reshape(x, node.output.shape)


@rule(Match(Reinterpret, Match(Reinterpret, "x", shared=True)))
def merge_reinterpretations(g: Rewriter, node: Node, x: Value) -> Value:
    return g.reinterpret(x, node.output.encoding)


@rule(Match(Transpose, Match(Transpose, "x", name="first", shared=True)))
def merge_transposes(g: Rewriter, node: Any, first: Any, x: Value) -> Value:
    return g.transpose(x, [first.op.permutation[axis] for axis in node.op.permutation])


@rule(Match(Transpose, "x"))
def transpose_as_reshape(g: Rewriter, node: Any, x: Value) -> Value | None:
    """A transpose that keeps the order of the long axes moves nothing."""
    moved = [axis for axis in node.op.permutation if x.shape[axis] != 1]
    return g.reshape(x, node.output.shape) if moved == sorted(moved) else None


@rule(Match(Reshape, Match(Transpose, "x", name="first")))
def reshape_before_transpose(g: Rewriter, node: Node, first: Any, x: Value) -> Value | None:
    """Transposes drift towards the outputs, where they may meet their inverses."""
    swapped = reshape_first(first.output.shape, first.op.permutation, node.output.shape)
    return swapped and g.transpose(g.reshape(x, swapped[0]), swapped[1])


@rule(Match(Transpose, Match(Reshape, Match(Transpose, name="first"))))
def merge_transposes_across_reshape(g: Rewriter, node: Any, first: Node) -> Value | None:
    """The same exchange read backwards, for a reshape that the first transpose cannot pass."""
    swapped = reshape_first(node.inputs[0].shape, inverse(node.op.permutation), first.output.shape)
    return swapped and g.reshape(g.transpose(first.output, inverse(swapped[1])), node.output.shape)


@rule(Match(Normalize, Match(Reshape, Match(Transpose, name="first"))))
def normalize_unmerged_axes(g: Rewriter, node: Any, first: Any) -> Value | None:
    """Group normalization merges channels with space, which no transpose can pass. It need not."""
    *outer, length = node.output.shape
    space = first.output.shape[2:]
    channels = length // product(space)
    if node.op.axes != (len(outer),) or not space or channels * product(space) != length:
        return None
    unmerged = (*outer, channels, *space)
    if reshape_first(first.output.shape, first.op.permutation, unmerged) is None:
        return None
    op = Normalize(tuple(range(len(outer), len(unmerged))), node.op.epsilon, node.op.centre)
    return g.reshape(g.apply(op, g.reshape(first.output, unmerged), out=node.output.encoding), node.output.shape)


@rule(Match(MatMul))
def transpose_weights_instead(g: Rewriter, node: Node) -> Value | None:
    """flatten(transpose(x)) @ w == flatten(x) @ w', where w' has the same rows in another order."""
    rows, w, *bias = node.inputs
    flatten = made_by(rows, Reshape)
    moved = flatten and made_by(flatten.inputs[0], Transpose)
    if not moved or w.constant is None or w.rank != 2:
        return None
    inner, last = matching_runs(moved.output.shape, rows.shape)[-1]
    kept = inner[0]
    if last != [rows.rank - 1] or moved.op.permutation[:kept] != tuple(range(kept)):
        return None
    order = inverse([*(axis - kept for axis in moved.op.permutation[kept:]), moved.output.rank - kept])
    reordered = g.transpose(g.reshape(w, (*moved.output.shape[kept:], w.shape[1])), order)
    return g.repeat(node, g.reshape(moved.inputs[0], rows.shape), g.reshape(reordered, w.shape), *bias)


@rule(Match(MatMul, "w", Match(Transpose, name="moved", shared=True)))
def put_weights_second(g: Rewriter, node: Node, w: Value, moved: Node) -> Value | None:
    """w @ x == (x.T @ w.T).T, and backends pack a constant second operand in advance."""
    if w.constant is None or w.rank != 2 or any(value.type.is_per_axis for value in (*node.inputs, node.output)):
        return None
    return g.move_axis(g.repeat(node, g.move_axis(moved.output, -1, -2), g.transpose(w, (1, 0))), -1, -2)


@rule(Match(Pointwise))
def reshape_after_pointwise(g: Rewriter, node: Node) -> Value | None:
    """f(reshape(x)) == reshape(f(x)), so that `f` can fuse into the last producer that it waits for."""
    shape = node.output.shape
    whole = [value for value in node.inputs if value.shape == shape]
    last = max(whole, key=lambda value: (g.position(unshaped(value).producer), unshaped(value) is value), default=None)
    if last is None or (anchor := unshaped(last)) is last or anchor.producer is None or node.output.type.is_per_axis:
        return None
    if not all(isinstance(reader.op, Pointwise) for reader in g.readers(last)):
        return None  # The tensor is stored for its other readers, so nothing would fuse.
    runs = matching_runs(shape, anchor.shape)
    operands = []
    for value in node.inputs:
        sizes, wanted = with_rank(value.shape, len(shape)), list(with_rank((), anchor.rank))
        for before, after in runs:
            if all(sizes[axis] == shape[axis] for axis in before):
                for axis in after:
                    wanted[axis] = anchor.shape[axis]
            elif any(sizes[axis] != 1 for axis in before):
                return None
        operands.append(anchor if value is last else g.reshape(value, wanted))
    return g.reshape(g.repeat(node, *operands), shape)


@rule(Match(Reshape, Match(Pad, name="pad")))
def reshape_before_pad(g: Rewriter, node: Node, pad: Any) -> Value | None:
    """Where a reshape only adds or drops axes of one element, padding can follow it, next to its reader."""
    x, *fill = pad.inputs
    old, new = long_axes(pad.output.shape), long_axes(node.output.shape)
    if [pad.output.shape[axis] for axis in old] != [node.output.shape[axis] for axis in new]:
        return None
    shape, pads = list(node.output.shape), [(0, 0)] * node.output.rank
    for before, after in zip(old, new, strict=True):
        shape[after], pads[after] = x.shape[before], pad.op.pads[before]
    return g.apply(Pad(tuple(pads), pad.op.mode), g.reshape(x, shape), *fill)


@rule(Match(Pointwise))
def broadcast_after_pointwise(g: Rewriter, node: Node) -> Value | None:
    """f(broadcast(x), y) == broadcast(f(x, y)), and often the broadcast is then a no-op."""
    operands = [stretch.inputs[0] if (stretch := made_by(value, Broadcast)) else value for value in node.inputs]
    if operands == node.inputs or node.output.type.is_per_axis:
        return None
    if node.output.encoding.is_half:  # Widening would move the broadcast straight back.
        return None
    is_whole = broadcast(*(value.shape for value in operands)) == node.output.shape
    if not is_whole and not all(g.is_sole(value) for value in node.inputs if made_by(value, Broadcast)):
        return None
    return g.broadcast(g.repeat(node, *operands), node.output.shape)


@rule(Match(Broadcast, "x"))
def broadcast_as_reshape(g: Rewriter, node: Node, x: Value) -> Value | None:
    """A broadcast that only adds leading axes."""
    is_same = x.shape != node.output.shape == with_rank(x.shape, node.output.rank)
    return g.reshape(x, node.output.shape) if is_same else None


@rule(Match(Slice, Match(Slice, "x", name="first", shared=True)))
def merge_slices(g: Rewriter, node: Any, first: Any, x: Value) -> Value:
    along = list(zip(first.op.starts, first.op.steps, node.op.starts, node.op.steps, strict=True))
    starts = tuple(start + offset * step for start, step, offset, _ in along)
    return g.apply(Slice(starts, tuple(step * stride for _, step, _, stride in along), node.op.shape), x)


@rule(Match(Pad, Match(Pad, "x", "first_fill", name="first"), "fill"))
def merge_pads(g: Rewriter, node: Any, first: Any, x: Value, first_fill: Value, fill: Value) -> Value | None:
    if scalar(fill) is None or scalar(fill) != scalar(first_fill):
        return None
    return g.pad(x, [(a + c, b + d) for (a, b), (c, d) in zip(first.op.pads, node.op.pads, strict=True)], fill=fill)


@rule(Match(Concat))
def merge_concatenations(g: Rewriter, node: Any) -> Value | None:
    """Empty parts go, and parts that are joined along the same axis give up their own."""
    parts: list[Value] = []
    for part in node.inputs:
        inner = made_by(part, Concat)
        if inner and inner.op == node.op and g.is_sole(part) and node.inputs.count(part) == 1:
            parts += inner.inputs
        elif part.shape[node.op.axis] != 0:
            parts.append(part)
    return g.concat(parts, node.op.axis) if parts and parts != node.inputs else None


@rule(Match(Gather, "x", "indices"))
def gather_as_slice(g: Rewriter, node: Any, x: Value, indices: Value) -> Value | None:
    """Constant indices in even steps."""
    if indices.constant is None or not indices.constant.size:
        return None
    axis, flat = node.op.axis, indices.constant.ravel().astype(np.int64)
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if step == 0 or np.any(np.diff(flat) != step) or flat.min() < 0 <= flat.max():
        return None
    if not (x.shape[axis] > int(flat.max()) and x.shape[axis] >= -int(flat.min())):
        return None
    starts: list[Dim] = [0] * x.rank
    steps, shape = [1] * x.rank, list(x.shape)
    starts[axis], steps[axis], shape[axis] = int(flat[0]) + (x.shape[axis] if flat[0] < 0 else 0), step, flat.size
    return g.reshape(g.apply(Slice(tuple(starts), tuple(steps), tuple(shape)), x), node.output.shape)


MERGING = (
    drop_no_op,
    merge_reshapes,
    merge_reinterpretations,
    merge_transposes,
    merge_slices,
    merge_pads,
    merge_concatenations,
    broadcast_as_reshape,
    gather_as_slice,
    broadcast_after_pointwise,
)
REORDERING = (
    transpose_as_reshape,
    reshape_before_transpose,
    merge_transposes_across_reshape,
    normalize_unmerged_axes,
    reshape_before_pad,
    put_weights_second,
)
