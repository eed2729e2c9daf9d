"""Shuffles of channels, which the convolutions around them do for nothing by reordering their weights.

A shuffle becomes a gather with constant indices. That sinks past whatever treats channels alike, until a
convolution takes it. Slices on the way keep their channels in stored order.
"""

from itertools import accumulate
from typing import Any

import numpy as np

from strop.graph import Array, Node, Quantization, Value
from strop.graph.dims import is_static, static
from strop.ops.contraction import Conv
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Concat, Gather, Reshape, Slice, Transpose
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, made_by, rule
from strop.passes.windows import activated

# Past this, copying the runs of a slice costs more than shuffling.
_MOST_RUNS = 12


def rearranged(g: Rewriter, like: Value, data: Array, channels: Array) -> Value:
    """A constant whose output channel `i` is quantized like channel `channels[i]` of another."""
    quantization = like.quantization
    if quantization and quantization.axis is not None:
        quantization = Quantization(quantization.scale[channels], quantization.zero_point[channels], 0)
    return g.constant(data, quantization=quantization)


def has_fixed_weights(conv: Node) -> bool:
    return all(value.constant is not None for value in conv.inputs[1:])


def _with_outputs(g: Rewriter, conv: Any, x: Value, channels: Array) -> Value:
    """A convolution of `x` whose output channels are the given ones of another."""
    return g.repeat(conv, x, *(rearranged(g, each, each.constant[channels], channels) for each in conv.inputs[1:]))


def _shuffled(g: Rewriter, x: Value, order: Array, axis: int = -1) -> Value:
    return g.gather(x, g.constant(order, np.int32), axis)


def _shuffle_of(value: Value) -> tuple[Value, Array] | None:
    """The tensor of which an image is a reordering of the channels, and that order."""
    node = made_by(value, Gather)
    if node is None or value.rank != 4 or node.op.axis != 3 or (order := node.inputs[1].constant) is None:
        return None
    is_shuffle = value.shape == node.inputs[0].shape and np.array_equal(np.sort(order), np.arange(order.size))
    return (node.inputs[0], order) if is_shuffle and not value.type.is_per_axis else None


def _interleaving(groups: int, channels: int) -> Array:
    return np.arange(channels).reshape(groups, -1).T.ravel()


@rule(Match(Reshape, Match(Transpose, Match(Reshape, "x"), name="swap")))
def find_shuffle(g: Rewriter, node: Node, swap: Any, x: Value) -> Value | None:
    """Splitting the channels of an image in two axes, swapping those and merging them again."""
    split, moved = swap.inputs[0].shape, [at for at, axis in enumerate(swap.op.permutation) if at != axis]
    if x.rank != 4 or x.shape != node.output.shape or moved not in ([1, 2], [3, 4]) or x.type.is_per_axis:
        return None
    axis = moved[0]
    if split[:axis] != x.shape[:axis] or not is_static(split[axis : axis + 2]):
        return None
    groups, each = static(split[axis : axis + 2])
    return _shuffled(g, x, _interleaving(groups, groups * each), axis) if 0 < groups * each == x.shape[axis] else None


def _channel_range(g: Rewriter, x: Value, start: int, stop: int) -> list[Value]:
    """Channels of a tensor, as slices of those that it is joined from."""
    concat = made_by(x, Concat)
    if concat is None or concat.op.axis != 3 or not is_static(part.shape[3] for part in concat.inputs):
        return [g.narrow(x, 3, start, stop - start)]
    ends = accumulate(int(part.shape[3]) for part in concat.inputs)
    spans = [(part, end - int(part.shape[3]), end) for part, end in zip(concat.inputs, ends, strict=True)]
    return [
        piece
        for part, first, end in spans
        if max(start, first) < min(stop, end)
        for piece in _channel_range(g, part, max(start, first) - first, min(stop, end) - first)
    ]


@rule(Match(Slice, "whole"))
def slice_before_shuffle(g: Rewriter, node: Any, whole: Value) -> Value | None:
    """The channels that are kept lie in a few runs of the stored ones."""
    shuffle, op = _shuffle_of(whole), node.op
    if shuffle is None or op.shape[:3] != whole.shape[:3] or set(op.steps) != {1}:
        return None
    if not is_static((op.starts[3], op.shape[3])) or op.shape[3] == 0:
        return None
    x, order = shuffle[0], shuffle[1][op.starts[3] :][: op.shape[3]]
    kept = np.sort(order)
    runs = np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1)
    parts = [part for run in runs for part in _channel_range(g, x, int(run[0]), int(run[-1]) + 1)]
    return _shuffled(g, g.concat(parts, 3), np.searchsorted(kept, order)) if len(runs) <= _MOST_RUNS else None


@rule(Match(Concat))
def join_before_shuffle(g: Rewriter, node: Any) -> Value | None:
    shuffles = [_shuffle_of(part) for part in node.inputs]
    if node.op.axis != 3 or not any(shuffles) or not is_static(node.output.shape[3:]):
        return None
    pairs = [found or (part, np.arange(part.shape[3])) for part, found in zip(node.inputs, shuffles, strict=True)]
    starts = accumulate((len(order) for _, order in pairs), initial=0)
    whole = np.concatenate([start + order for start, (_, order) in zip(starts, pairs, strict=False)])
    return _shuffled(g, g.concat([part for part, _ in pairs], 3), whole)


@rule(Match((Elementwise, Gather, Conv)))
def pass_shuffle(g: Rewriter, node: Any) -> Value | None:
    """Functions of one element and depthwise layers go first. Another shuffle or a dense layer takes it in."""
    if (shuffle := _shuffle_of(node.inputs[0])) is None or node.output.type.is_per_axis:
        return None
    x, order = shuffle
    if isinstance(node.op, Elementwise):
        return _shuffled(g, g.repeat(node, x), order) if len(node.inputs) == 1 else None
    if isinstance(node.op, Gather):
        return _shuffled(g, x, order[later[1]]) if (later := _shuffle_of(node.output)) else None
    if not has_fixed_weights(node):
        return None
    w, *bias = node.inputs[1:]
    if node.op.groups == 1:
        return g.repeat(node, x, g.constant(w.constant[..., np.argsort(order)], quantization=w.quantization), *bias)
    is_depthwise = node.op.groups == w.shape[0] == len(order)
    return _shuffled(g, _with_outputs(g, node, x, np.argsort(order)), order) if is_depthwise else None


@rule(Match(Gather))
def shuffle_as_transpose(g: Rewriter, node: Any) -> Value | None:
    """One that no layer has taken moves whole vectors that way."""
    (x, indices), axis = node.inputs, node.op.axis
    order = indices.constant
    if order is None or order.ndim != 1 or x.rank != 4 or len(order) != x.shape[axis] or len(order) < 4:
        return None
    each = int(order[1])
    if each < 1 or len(order) % each or not np.array_equal(order, _interleaving(len(order) // each, len(order))):
        return None
    split = g.reshape(x, (*x.shape[:axis], len(order) // each, each, *x.shape[axis + 1 :]))
    return g.reshape(g.move_axis(split, axis, axis + 1), x.shape)


@rule(Match(Transpose, Match(Reshape, activated(Conv))))
def order_outputs_for_transpose(g: Rewriter, node: Any, conv: Any, activation: Node | None = None) -> Value | None:
    """Where channels are split into axes, as for a pixel shuffle, a layer can give those in their final order."""
    split, kept = node.inputs[0].shape, conv.output.rank - 1
    if split[:kept] != conv.output.shape[:kept] or conv.op.groups != 1 or not has_fixed_weights(conv):
        return None
    order = [axis for axis in node.op.permutation if axis >= kept]
    if order == sorted(order) or not is_static(split[kept:]):
        return None
    channels = np.arange(conv.output.shape[-1]).reshape(split[kept:]).transpose(np.subtract(order, kept))
    result = _with_outputs(g, conv, conv.inputs[0], channels.ravel())
    result = g.reshape(g.repeat(activation, result) if activation else result, (*split[:kept], *channels.shape))
    return g.transpose(result, [axis if axis < kept else kept + order.index(axis) for axis in node.op.permutation])


SINKING = (slice_before_shuffle, join_before_shuffle, pass_shuffle, order_outputs_for_transpose)
