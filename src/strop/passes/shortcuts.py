"""The same results from less arithmetic: work is moved to where tensors are small."""

from typing import Any

import numpy as np

from strop.graph import FLOAT32, Node, Shape, Value
from strop.graph.dims import is_static, static, typical
from strop.ops.contraction import Conv, MatMul
from strop.ops.elementwise import Cast, Elementwise, Pointwise
from strop.ops.movement import Broadcast, Concat, Gather
from strop.ops.reduction import Reduce
from strop.ops.resize import Resize
from strop.passes.driver import Rewriter
from strop.passes.patterns import Either, Match, is_float, made_by, rule

# A copy of a larger table would cost more time and memory to make than calls are likely to repay.
_LARGEST_REWRITTEN_TABLE = 2**20
_LEAST_SHRINKING = 16


_TEST = Match(Elementwise, name="test", shared=True)
_ONE_HOT = Either(Match(Cast, _TEST, shared=True), Match(Elementwise, _TEST, 1, 0, shared=True))


@rule(Match(MatMul, _ONE_HOT, "w"), Match(MatMul, _ONE_HOT, "w", "bias"))
def one_hot_product_as_lookup(g: Rewriter, node: Node, test: Any, w: Value, bias: Value | None = None) -> Value | None:
    """one_hot(i) @ w == w[i], and an index that matches no class picks a row of zeros."""
    if test.op.function != "equal" or w.constant is None or w.rank != 2 or not is_float(w):
        return None
    indices, classes = sorted(test.inputs, key=lambda value: value.constant is not None)
    count = len(w.constant)
    if (
        classes.constant is None
        or classes.shape[-1:] != (count,)
        or (indices.rank, indices.shape[-1:]) != (node.output.rank, (1,))
    ):
        return None
    if indices.encoding.is_real or not np.array_equal(classes.constant.ravel(), np.arange(count)):
        return None
    if not np.isfinite(w.constant).all() or node.output.encoding != w.encoding:
        return None
    table = g.pad(w, [(0, 1), (0, 0)])
    wide = g.cast(indices, np.int32 if indices.dtype.itemsize < 4 else indices.dtype)
    rows = g.where(g.elementwise("less", wide, 0), count, g.clip(wide, high=count))
    return g.gather(g.add(table, bias) if bias else table, g.squeeze(rows, -1))


@rule(Match(Pointwise))
def apply_to_the_table(g: Rewriter, node: Node) -> Value | None:
    """f(table[i]) == f(table)[i], where the other operands are the same for every row."""
    variable = {value for value in node.inputs if value.constant is None}
    lookup = made_by(variable.pop(), Gather) if len(variable) == 1 else None
    if not lookup or lookup.op.axis or not g.is_sole(lookup.output) or lookup.output.shape != node.output.shape:
        return None
    table, indices = lookup.inputs
    if (
        table.constant is None
        or table.constant.size > _LARGEST_REWRITTEN_TABLE
        or table.encoding != node.output.encoding
    ):
        return None
    operands = [
        table if value is lookup.output else g.reshape(value, value.shape[max(value.rank - table.rank + 1, 0) :])
        for value in node.inputs
    ]
    return g.gather(g.repeat(node, *operands), indices)


def _mixes_channels_only(node: Any) -> bool:
    """Whether a convolution is a float one with constant parameters that looks at one pixel at a time."""
    op, (_, w, *bias) = node.op, node.inputs
    if {*w.shape[1:-1], *op.strides} != {1} or any(pair != (0, 0) for pair in op.pads):
        return False
    is_constant = all(value.constant is not None for value in (w, *bias))
    return is_constant and all(value.encoding == FLOAT32 for value in (*node.inputs, *node.outputs))


def _interpolates(op: Resize) -> bool:
    """Whether each output is a weighted mean of inputs."""
    return op.coordinates != "tf_crop_and_resize"


@rule(Match(Resize, "x"))
def resize_of_one_pixel(g: Rewriter, node: Any, x: Value) -> Value | None:
    """Every mean of one pixel is that pixel."""
    if set(x.shape[1:-1]) != {1} or not _interpolates(node.op) or x.encoding != node.output.encoding:
        return None
    return g.broadcast(x, node.output.shape)


@rule(Match(Conv))
def mix_channels_before_enlarging(g: Rewriter, node: Node) -> Value | None:
    """Resizing mixes pixels and a pointwise convolution mixes channels, so they commute."""
    large, *parameters = node.inputs
    resize = made_by(large, Resize)
    if not resize or not g.is_sole(large) or not _interpolates(resize.op) or not _mixes_channels_only(node):
        return None
    (small,) = resize.inputs
    if small.encoding != FLOAT32 or typical(small.type.size) >= typical(large.type.size):
        return None
    return g.repeat(resize, g.repeat(node, small, *parameters)) if node.output.shape[-1] <= small.shape[-1] else None


@rule(Match(Conv))
def mix_repeated_channels_once(g: Rewriter, node: Any) -> Value | None:
    """Channels that are the same at every pixel, as after global pooling, add the same to every pixel."""
    joined, w, *bias = node.inputs
    concat = made_by(joined, Concat)
    if not concat or concat.op.axis != joined.rank - 1 or not g.is_sole(joined):
        return None
    if node.op.groups != 1 or not _mixes_channels_only(node):
        return None
    columns = g.split(w, -1, static(part.shape[-1] for part in concat.inputs))
    for position, part in enumerate(concat.inputs):
        stretch = made_by(part, Broadcast)
        if stretch and (pixel := stretch.inputs[0]).shape == (part.shape[0], *[1] * (part.rank - 2), part.shape[-1]):
            others, other_columns = (
                g.concat([*items[:position], *items[position + 1 :]], -1) for items in (concat.inputs, columns)
            )
            shared = g.repeat(node, pixel, columns[position], *bias)
            return g.add(g.repeat(node, others, other_columns), shared)
    return None


@rule(Match(Reduce, Match("add", "x", "y")))
def reduce_before_adding(g: Rewriter, node: Any, x: Value, y: Value) -> Value | None:
    """mean(x + y) == mean(x) + mean(y), which stores no sum. A sum that fuses into a layer's own pass stays."""
    if node.op.function not in ("sum", "mean") or x.shape != y.shape:
        return None
    if any(value.encoding != FLOAT32 for value in (x, y, node.inputs[0], node.output)):
        return None
    if any(value.producer and g.is_sole(value) for value in (x, y)):
        return None
    shrinks = typical(x.type.size) >= _LEAST_SHRINKING * typical(node.output.type.size)
    return g.add(g.repeat(node, x), g.repeat(node, y)) if shrinks else None


def _weighs_evenly(op: Resize, space: Shape) -> bool:
    """Whether all input pixels have the same weight in the sum of the output's."""
    if not _interpolates(op) or not is_static((*space, *op.size)) or 0 in (*space, *op.size):
        return False
    tables = (op.table(axis, *sizes) for axis, sizes in enumerate(zip(static(space), static(op.size), strict=True)))
    totals = (
        np.bincount(at.ravel(), weights.ravel(), old) for (at, weights), old in zip(tables, static(space), strict=True)
    )
    return all(np.ptp(total) <= 1e-7 * total.max() for total in totals)


@rule(Match(Reduce, Match(Resize, "x", name="resize", shared=True)))
def average_before_enlarging(g: Rewriter, node: Any, resize: Any, x: Value) -> Value | None:
    """mean(resize(x)) == mean(x) over all pixels, as for whole factors between pixel centres."""
    if node.op.function != "mean" or node.op.axes != tuple(range(1, x.rank - 1)):
        return None
    if {x.encoding, resize.output.encoding} != {FLOAT32} or typical(x.type.size) >= typical(resize.output.type.size):
        return None
    return g.repeat(node, x) if _weighs_evenly(resize.op, x.shape[1:-1]) else None


@rule(Match(Reduce, Match(Conv, name="conv", shared=True)))
def average_before_widening(g: Rewriter, node: Any, conv: Node) -> Value | None:
    """The mean over pixels commutes with a pointwise convolution, whose result may then need no storing."""
    x = conv.inputs[0]
    if node.op.function != "mean" or node.op.axes != tuple(range(1, x.rank - 1)) or not _mixes_channels_only(conv):
        return None
    return g.repeat(conv, g.repeat(node, x), *conv.inputs[1:]) if 2 * x.shape[-1] <= conv.output.shape[-1] else None


RULES = (
    one_hot_product_as_lookup,
    apply_to_the_table,
    resize_of_one_pixel,
    mix_channels_before_enlarging,
    mix_repeated_channels_once,
    reduce_before_adding,
    average_before_enlarging,
    average_before_widening,
)
