"""Padding, cropping and dilation folded into convolution and pooling, and windows that need none."""

from dataclasses import replace
from typing import Any

from strop.graph import Node, Op, Value
from strop.graph.dims import bounds, product, static
from strop.ops.contraction import Conv, ConvTranspose
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Pad, Reshape, Slice, Transpose
from strop.ops.reduction import Pool, extreme
from strop.ops.resize import Resize
from strop.ops.window import Pads
from strop.passes.axes import inverse
from strop.passes.driver import Rewriter
from strop.passes.patterns import Either, Match, made_by, rule, scalar, unshaped


def _added(first: Pads, second: Pads) -> Pads:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True))


def _is_unpadded(pads: Pads) -> bool:
    return all(pair == (0, 0) for pair in pads)


def _spatial_padding(value: Value) -> tuple[Value, Pads, Value] | None:
    """The input, amounts and fill of a constant padding that leaves batch and channels alone."""
    pad = made_by(value, Pad)
    if not pad or pad.op.mode != "constant" or not _is_unpadded((pad.op.pads[0], pad.op.pads[-1])):
        return None
    return pad.inputs[0], pad.op.pads[1:-1], pad.inputs[1]


@rule(Match(Conv))
def fold_pad_into_conv(g: Rewriter, node: Any) -> Value | None:
    """Padding with real zeros is what a convolution does itself."""
    padding = _spatial_padding(node.inputs[0])
    if padding is None or scalar(padding[2]) != 0:
        return None
    op = replace(node.op, pads=_added(node.op.pads, padding[1]))
    return g.apply(op, padding[0], *node.inputs[1:], out=node.output.encoding)


def _lower_bound(x: Value) -> float:
    """A number that no element is below."""
    if x.quantization:
        return float(x.encoding.decode(x.dtype.type(x.encoding.code_range[0])))
    clip = made_by(x, Elementwise)
    if clip and clip.op.function == "clip":
        return float(min(clip.op.parameters))
    return float(extreme(x.dtype, lowest=True))


@rule(Match(Pool))
def fold_pad_into_pool(g: Rewriter, node: Any) -> Value | None:
    """An average must count the zeros. A maximum may ignore a fill only where the fill can never win."""
    padding = _spatial_padding(node.inputs[0])
    if padding is None or (fill := scalar(padding[2])) is None:
        return None
    x, pads, _ = padding
    op = replace(node.op, pads=_added(node.op.pads, pads))
    if op.function == "average":
        counted = _added(op.counted, pads) if op.counted else pads
        return g.apply(replace(op, counted=counted), x, out=node.output.encoding) if fill == 0 else None
    always_sees_input = all(
        gap == 1 and before < taps and after < taps and size >= 1
        for taps, gap, (before, after), size in zip(op.window, op.dilations, op.pads, x.shape[1:-1], strict=True)
    )
    return g.apply(op, x, out=node.output.encoding) if always_sees_input and fill <= _lower_bound(x) else None


def activated(*kinds: type[Op]) -> Either:
    """A convolution, with or without an activation after it."""
    conv = Match(kinds, name="conv")
    return Either(conv, Match(Elementwise, conv, name="activation"))


@rule(Match(Slice, activated(Conv, ConvTranspose)))
def fold_crop_into_conv(g: Rewriter, node: Any, conv: Any, activation: Node | None = None) -> Value | None:
    """Outputs that are cut off need not be computed, where less padding is all that it takes."""
    op, shape, full = conv.op, node.output.shape, conv.output.shape
    if set(node.op.steps) != {1} or (shape[0], shape[-1]) != (full[0], full[-1]):
        return None
    crops = [(start, size - start - kept) for start, kept, size in zip(node.op.starts, shape, full, strict=True)][1:-1]
    if isinstance(op, Conv):
        crops = [(-before * step, -after * step) for (before, after), step in zip(crops, op.strides, strict=True)]
    pads = _added(op.pads, tuple(crops))
    if any(bounds(amount)[0] < 0 for pair in pads for amount in pair) or any(bounds(size)[0] < 1 for size in shape):
        return None
    result = g.apply(replace(op, pads=pads), *conv.inputs, out=conv.output.encoding)
    return g.repeat(activation, result) if activation else result


@rule(Match(Pool, "x"))
def trivial_pool(g: Rewriter, node: Any, x: Value) -> Value | None:
    """A window over the whole input is a reduction, and a window of one element a slice."""
    op, space = node.op, range(1, x.rank - 1)
    if not _is_unpadded(op.pads):
        return None
    if set(op.window) == {1}:
        cuts = {axis: (None, None, step) for axis, step in zip(space, op.strides, strict=True)}
        return g.slice(x, cuts) if x.encoding == node.output.encoding else None
    if op.window != x.shape[1:-1]:
        return None
    return g.reduce("max" if op.function == "max" else "mean", x, space, keepdims=True, out=node.output.encoding)


@rule(Match(Resize, "x"))
def trivial_resize(g: Rewriter, node: Any, x: Value) -> Value | None:
    """Resizing to the same size, in coordinates that then fall on the input's own elements."""
    op = node.op
    is_shifted = op.coordinates in ("tf_half_pixel_for_nn", "tf_crop_and_resize", "step_centres")
    return x if x.type == node.output.type and set(op.scales or ()) <= {1} and not is_shifted else None


@rule(Match(Elementwise))
def resize_to_the_sum(g: Rewriter, node: Any) -> Value | None:
    """Free sizes that must be equal may be written differently, which would keep a resize from fusing."""
    shape = node.output.shape
    for x in node.inputs:
        resize = made_by(x, Resize)
        if resize and g.is_sole(x) and x.shape != shape and x.rank == len(shape):
            pairs = [pair for pair in zip(x.shape[1:-1], shape[1:-1], strict=True) if pair[0] != pair[1]]
            if pairs and not any(isinstance(size, int) for pair in pairs for size in pair):
                fitted = g.apply(replace(resize.op, size=shape[1:-1]), *resize.inputs, out=x.encoding)
                return g.repeat(node, *(fitted if value is x else value for value in node.inputs))
    return None


@rule(Match(ConvTranspose))
def trivial_transposed_conv(g: Rewriter, node: Any) -> Value | None:
    """With a window of one element and no stride, it is a plain convolution."""
    op = node.op
    if {*op.strides, *node.inputs[1].shape[1:-1]} != {1} or not _is_unpadded(op.pads):
        return None
    return g.apply(Conv(op.strides, op.dilations, op.pads, op.groups), *node.inputs, out=node.output.encoding)


@rule(Match(Transpose, Either(activated(Conv), Match(Reshape, activated(Conv)))))
def dilate_conv(g: Rewriter, node: Any, conv: Any, activation: Node | None = None) -> Value | None:
    """batch_to_space(conv(space_to_batch(x))) is the convolution dilated by the block."""
    gather = made_by(unshaped(conv.inputs[0]), Transpose)
    if not gather or set(conv.op.strides) != {1} or gather.output.rank % 2:
        return None
    blocks = gather.inputs[0]  # [batch, blocks along an axis, position in the block, ..., channels]
    axes = blocks.rank // 2 - 1
    order = (*range(2, 2 * axes + 1, 2), 0, *range(1, 2 * axes, 2), 2 * axes + 1)
    if gather.op.permutation != order or node.op.permutation != inverse(order):
        return None
    batch, counts, block = blocks.shape[0], blocks.shape[1:-1:2], static(blocks.shape[2:-1:2])
    result_counts = node.output.shape[1:-1:2]
    if (node.output.shape[0], node.output.shape[2:-1:2]) != (batch, block):
        return None
    # A one-dimensional convolution is written with one more axis, of one element.
    space, result_space = conv.inputs[0].shape[1:-1], conv.output.shape[1:-1]
    used = [at for at in range(len(space)) if len(space) == axes or (space[at], result_space[at]) != (1, 1)]
    if tuple(space[at] for at in used) != counts or tuple(result_space[at] for at in used) != result_counts:
        return None
    if conv.inputs[0].shape[0] != batch * product(block):
        return None
    factors = [block[used.index(at)] if at in used else 1 for at in range(len(space))]
    x = g.reshape(
        blocks, (batch, *(size * factor for size, factor in zip(space, factors, strict=True)), blocks.shape[-1])
    )
    op = replace(
        conv.op,
        dilations=tuple(gap * factor for gap, factor in zip(conv.op.dilations, factors, strict=True)),
        pads=tuple((a * factor, b * factor) for (a, b), factor in zip(conv.op.pads, factors, strict=True)),
    )
    result = g.apply(op, x, *conv.inputs[1:], out=conv.output.encoding)
    return g.reshape(g.repeat(activation, result) if activation else result, node.output.shape)


RULES = (
    fold_pad_into_conv,
    fold_pad_into_pool,
    fold_crop_into_conv,
    trivial_pool,
    trivial_resize,
    resize_to_the_sum,
    trivial_transposed_conv,
)
