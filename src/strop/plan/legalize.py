"""Restating convolutions, products and pools in the few forms that kernels take."""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from strop.graph import Encoding, Graph, ModelError, Node, Value
from strop.graph.dims import ceil_div, is_static, maximum, product, static, typical
from strop.ops.contraction import Contraction, Conv, ConvTranspose, GroupedContraction, MatMul
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Slice, Transpose
from strop.ops.reduction import ArgReduce, Pool
from strop.ops.resize import Resize
from strop.ops.window import Windowed, reach
from strop.passes.channels import has_fixed_weights, rearranged
from strop.passes.driver import Rewriter
from strop.passes.moves import reshape_after_pointwise
from strop.passes.patterns import Either, Match, made_by, rule, unshaped
from strop.plan.heads import read_heads_in_place

# Past these, compiling would take far longer than the file's size explains.
_MOST_UNROLLED = 2**12
_MOST_PHASE_WEIGHTS = 2**22
# Shorter rows of single elements would not fill vectors.
_NARROWEST_PLANE = 32
_MOST_GROUPED_PIXELS = 16


def _unrolled_steps(node: Node) -> int:
    """How many taps or groups become nodes, or lines of weights, of their own."""
    op = node.op
    if isinstance(op, Pool):
        return 0 if op.function == "max" else math.prod(op.window) // 64
    assert isinstance(op, GroupedContraction)
    window = static(node.inputs[1].shape[1:-1])
    if has_fixed_weights(node):
        return max(window[:-2], default=0)
    return max(math.prod(window), op.groups if node.inputs[0].quantization else 0)


def _phase_window(op: ConvTranspose, window: tuple[int, ...]) -> list[int]:
    """How many inputs along each axis the outputs of one stride see."""
    return [(taps - 1) * gap // stride + 1 for taps, gap, stride in zip(window, op.dilations, op.strides, strict=True)]


def _is_mostly_gaps(op: ConvTranspose, w: Value) -> bool:
    channels, *window, depth = static(w.shape)
    spread = math.prod((channels, depth, *op.strides, *_phase_window(op, tuple(window))))
    return spread > max(_MOST_PHASE_WEIGHTS, 16 * int(w.type.size))


def obstacle(node: Node) -> str | None:
    """Why a convolution, product or pool cannot be restated; None if it can."""
    op, x = node.op, node.inputs[0]
    if any(value.type.size == 0 for value in node.inputs) and node.output.type.size != 0:
        return "an input is empty"
    if isinstance(op, Windowed) and not is_static([x.shape[-1], *(node.inputs[1].shape if node.inputs[1:] else ())]):
        return "its channels or window are not known before a call"
    if isinstance(op, Windowed) and (steps := _unrolled_steps(node)) > _MOST_UNROLLED:
        return f"its window would be laid out in {steps:,} steps"
    if isinstance(op, Pool):
        is_exact = x.rank <= 4 or op.function == "max" or not x.quantization
        return None if is_exact and not (x.quantization and x.dtype.itemsize > 2) else f"no kernel pools {x.type}"
    assert isinstance(op, Contraction)
    if not x.encoding.is_real and x.dtype.itemsize > 2:
        return f"no kernel multiplies matrices of {x.dtype}"
    if isinstance(op, ConvTranspose) and not is_static(before for before, _ in op.pads):
        return "its padding is not known before a call"
    w = node.inputs[1]
    if isinstance(op, ConvTranspose) and _is_mostly_gaps(op, w):
        return "its strides or dilations are far larger than its window"
    if not op.is_integer(node) or (
        has_fixed_weights(node) and (isinstance(op, Windowed) or product(w.shape[:-2]) == 1)
    ):
        return None
    assert w.quantization is not None
    if w.type.is_per_axis and (isinstance(op, Windowed) or np.any(w.quantization.zero_point)):
        return "weights quantized per axis need a constant bias and no batch"
    if node.inputs[2:] and (bias := node.inputs[2]).constant is None:
        unit = bias.quantization
        if unit is None or unit.zero_point or not np.allclose(unit.scale, op.sum_scale(node), rtol=1e-5, atol=0):
            return "a run-time bias must be in the units of the integer sum"
    return None


@rule(Match(Contraction))
def decode_mixed_operands(g: Rewriter, node: Node) -> Value | None:
    """A layer without the integer form computes on real numbers."""
    assert isinstance(node.op, Contraction)
    if node.op.is_integer(node) or not any(value.quantization for value in node.inputs):
        return None
    decoded = [
        g.convert(value, np.float32) if value.constant is None else g.constant(value.encoding.decode(value.constant))
        for value in node.inputs
    ]
    return g.repeat(node, *decoded)


@rule(Match(MatMul))
def drop_single_batch(g: Rewriter, node: Node) -> Value | None:
    """Weights with leading axes of 1 are a plain matrix."""
    x, w, *bias = node.inputs
    if w.rank == 2 or product(w.shape[:-2]) != 1:
        return None
    return g.reshape(g.repeat(node, x, g.reshape(w, w.shape[-2:]), *bias), node.output.shape)


def _taps_as_channels(g: Rewriter, op: Conv, x: Value, result: Value, window: tuple[int, ...]) -> Value:
    """What each output sees along the first `len(window)` axes, as [..., groups, taps, channels of a group]."""
    count = len(window)
    padded = g.pad(x, [(0, 0), *op.pads[:count], *[(0, 0)] * (x.rank - 1 - count)])
    shape = (x.shape[0], *result.shape[1 : count + 1], *x.shape[count + 1 :])
    rest = x.rank - 1 - count
    seen = [
        g.apply(
            Slice(
                (0, *np.multiply(tap, op.dilations[:count]).tolist(), *[0] * rest),
                (1, *op.strides[:count], *[1] * rest),
                shape,
            ),
            padded,
        )
        for tap in itertools.product(*map(range, window))
    ]
    return g.concat([g.reshape(part, (*shape[:-1], op.groups, 1, -1)) for part in seen], -2)


@rule(Match(Conv))
def multiply_by_run_time_weights(g: Rewriter, node: Node) -> Value | None:
    """A convolution is a matrix product of its windows, one per group."""
    op, (x, w, *bias), result = node.op, node.inputs, node.output
    assert isinstance(op, Conv)
    if has_fixed_weights(node):
        return None
    if bias and not x.quantization:
        return g.add(g.apply(op, x, w, out=Encoding(result.encoding.decoded)), bias[0], out=result.encoding)
    length, columns = product(w.shape[1:]), w.shape[0] // op.groups
    windows = g.reshape(_taps_as_channels(g, op, x, result, static(w.shape[1:-1])), (-1, op.groups, length))
    weights = g.transpose(g.reshape(w, (op.groups, columns, length)), (0, 2, 1))
    if not bias:
        products = g.matmul(g.transpose(windows, (1, 0, 2)), weights, out=result.encoding)
        return g.reshape(g.transpose(products, (1, 0, 2)), result.shape)
    parts = [
        g.matmul(
            g.squeeze(g.narrow(windows, 1, group, 1), 1),
            g.narrow(weights, 0, group, 1),
            g.narrow(bias[0], 0, group * columns, columns),
            out=result.encoding,
        )
        for group in range(op.groups)
    ]
    return g.reshape(g.concat(parts, -1), result.shape)


@rule(Match(Conv))
def fold_depth_into_channels(g: Rewriter, node: Node) -> Value | None:
    """Beyond two spatial axes, the first joins the batch and its taps join the channels."""
    op, (x, w, *bias), result = node.op, node.inputs, node.output
    assert isinstance(op, Conv)
    if x.rank <= 4 or w.constant is None:
        return None
    slabs = _taps_as_channels(g, op, x, result, static(w.shape[1:2]))
    images = g.reshape(slabs, (x.shape[0] * result.shape[1], *x.shape[2:-1], x.shape[-1] * w.shape[1]))
    weights = np.moveaxis(w.constant, 1, -2).reshape(*w.constant.shape[:1], *w.constant.shape[2:-1], -1)
    flat = Conv(op.strides[1:], op.dilations[1:], op.pads[1:], op.groups)
    weights_value = rearranged(g, w, weights, np.arange(len(weights)))
    return g.reshape(g.apply(flat, images, weights_value, *bias, out=result.encoding), result.shape)


@rule(Match(Pool))
def pool_depth_alone(g: Rewriter, node: Node) -> Value | None:
    """Beyond two spatial axes, pool along the first and then along the others."""
    op, x, result = node.op, node.inputs[0], node.output
    assert isinstance(op, Pool)
    if x.rank <= 4:
        return None
    counted = op.counted or ((0, 0),) * len(op.pads)
    none, window = (0, 0), (op.window[0], 1)
    first = Pool((op.strides[0], 1), (op.dilations[0], 1), (op.pads[0], none), op.function, window, (counted[0], none))
    rest = Pool(op.strides[1:], op.dilations[1:], op.pads[1:], op.function, op.window[1:], counted[1:])
    slabs = g.apply(first, g.reshape(x, (*x.shape[:2], product(x.shape[2:-1]), x.shape[-1])), out=x.encoding)
    images = g.reshape(slabs, (x.shape[0] * result.shape[1], *x.shape[2:]))
    return g.reshape(g.apply(rest, images, out=result.encoding), result.shape)


@rule(Match(Pool))
def pool_rows_then_columns(g: Rewriter, node: Node) -> Value | None:
    """A large window takes fewer steps along one axis at a time."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, Pool)
    is_exact = op.function == "max" or not (x.quantization or x.encoding.is_half)
    if x.rank != 4 or min(op.window) < 5 or not is_exact:
        return None

    def along(axis: int) -> Pool:
        def only(values: Any, neutral: Any) -> Any:
            return values and tuple(value if at == axis else neutral for at, value in enumerate(values))

        sizes = only(op.strides, 1), only(op.dilations, 1), only(op.pads, (0, 0))
        return Pool(*sizes, op.function, only(op.window, 1), only(op.counted, (0, 0)))

    return g.apply(along(0), g.apply(along(1), x, out=x.encoding), out=node.output.encoding)


@rule(Match(Conv))
def repeat_depthwise_input(g: Rewriter, node: Node) -> Value | None:
    """With several outputs per channel, a depthwise layer is a plain one on repeated channels."""
    op, (x, w, *bias) = node.op, node.inputs
    assert isinstance(op, Conv)
    if w.shape[-1] != 1 or op.groups in (1, w.shape[0]):
        return None
    repeated = g.broadcast(g.unsqueeze(x, -1), (*x.shape, w.shape[0] // op.groups))
    plain = replace(op, groups=int(w.shape[0]))
    return g.apply(plain, g.reshape(repeated, (*x.shape[:-1], w.shape[0])), w, *bias, out=node.output.encoding)


def _padded_conv(g: Rewriter, op: Conv, x: Value, others: list[Value], like: Value) -> Value:
    """A convolution whose padding may be negative."""
    for axis, (before, after) in enumerate(op.pads, 1):
        cut_before, cut_after = maximum(-before, 0), maximum(-after, 0)
        x = g.narrow(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
    pads = tuple((maximum(before, 0), maximum(after, 0)) for before, after in op.pads)
    return g.apply(replace(op, pads=pads), x, *others, out=like.encoding)


@rule(Match(ConvTranspose))
def convolve_each_phase(g: Rewriter, node: Node) -> Value | None:
    """The outputs at each offset within a stride are a plain convolution; all are computed at once and interleaved."""
    op, (x, w, *bias), result = node.op, node.inputs, node.output
    assert isinstance(op, ConvTranspose)
    if w.constant is None or not has_fixed_weights(node):
        return None
    rank, window, channels = x.rank - 2, w.constant.shape[1:-1], len(w.constant)
    spans = _phase_window(op, window)
    weights = np.empty((*op.strides, channels, *spans, w.constant.shape[-1]), w.dtype)
    weights[...] = w.quantization.spread(w.rank)[1] if w.quantization else 0
    for tap in itertools.product(*map(range, window)):
        steps, phase = np.divmod(np.multiply(tap, op.dilations), op.strides)
        np.moveaxis(weights, rank, -2)[(*phase, *(np.array(spans) - 1 - steps))] = np.moveaxis(w.constant, 0, -2)[tap]
    # New output channels run over groups, then phases, then a group's own channels.
    order = (
        np.arange(math.prod(op.strides) * channels).reshape(-1, op.groups, channels // op.groups).swapaxes(0, 1).ravel()
    )
    others = [rearranged(g, w, weights.reshape(-1, *spans, w.constant.shape[-1])[order], order % channels)]
    others += [rearranged(g, b, b.constant[order % channels], order % channels) for b in bias if b.constant is not None]

    skipped = [divmod(int(before), stride) for (before, _), stride in zip(op.pads, op.strides, strict=True)]
    counts = [
        ceil_div(lead + size, stride)
        for (_, lead), size, stride in zip(skipped, result.shape[1:], op.strides, strict=False)
    ]
    along = zip(spans, skipped, counts, x.shape[1:], strict=False)
    pads = tuple((span - 1 - first, count + first - size) for span, (first, _), count, size in along)
    phases = _padded_conv(g, Conv((1,) * rank, (1,) * rank, pads, op.groups), x, others, result)
    split = g.reshape(phases, (x.shape[0], *counts, op.groups, *op.strides, channels // op.groups))
    if rank > 1 or op.groups > 1:
        pairs = [axis for at in range(1, rank + 1) for axis in (at, at + rank + 1)]
        split = g.transpose(split, (0, *pairs, rank + 1, 2 * rank + 2))
    whole = g.reshape(
        split, (x.shape[0], *(n * stride for n, stride in zip(counts, op.strides, strict=True)), channels)
    )
    return (
        whole
        if whole.shape == result.shape
        else g.apply(Slice((0, *(lead for _, lead in skipped), 0), (1,) * x.rank, result.shape), whole)
    )


@rule(Match(ConvTranspose))
def convolve_spread_input(g: Rewriter, node: Node) -> Value:
    """With zeros between the inputs, it is a plain convolution by the reversed window."""
    op, (x, w, *bias) = node.op, node.inputs
    assert isinstance(op, ConvTranspose)
    pads = []
    for axis, (stride, gap, (before, after)) in enumerate(zip(op.strides, op.dilations, op.pads, strict=True), 1):
        spread = g.pad(g.unsqueeze(x, axis + 1), [(0, (stride - 1) * (at == axis + 1)) for at in range(x.rank + 1)])
        x = g.reshape(spread, [size * (stride if at == axis else 1) for at, size in enumerate(x.shape)])
        pads.append((reach(w.shape[axis], gap) - 1 - before, reach(w.shape[axis], gap) - stride - after))
    reversed_window = g.slice(w, dict.fromkeys(range(1, w.rank - 1), (None, None, -1)))
    plain = Conv((1,) * len(pads), op.dilations, tuple(pads), op.groups)
    return _padded_conv(g, plain, x, [reversed_window, *bias], node.output)


@rule(Match(Conv))
def mix_channels_before_moving(g: Rewriter, node: Any) -> Value | None:
    """A pointwise layer that leaves far fewer channels goes ahead of a transposition of whole pixels."""
    (x, w, *bias), op = node.inputs, node.op
    if op.groups > 1 or {*w.shape[1:-1], *op.strides} != {1} or any(pair != (0, 0) for pair in op.pads):
        return None
    if not has_fixed_weights(node) or 2 * w.shape[0] > w.shape[-1] or not g.is_sole(x):
        return None
    inner = unshaped(x)
    activation = made_by(inner, Elementwise)
    if activation and (len(activation.inputs) > 1 or not g.is_sole(inner)):
        return None
    moved = made_by(activation.inputs[0] if activation else inner, Transpose)
    if not moved or not g.is_sole(moved.output) or moved.op.permutation[-1] != inner.rank - 1:
        return None
    if inner.shape[-1] != x.shape[-1]:
        return None
    (source,) = moved.inputs
    whole = unshaped(source)
    # Where each pixel of the layer before holds a few of these, taking them as groups lets the two run together.
    groups, rest = divmod(int(whole.shape[-1]), int(w.shape[-1])) if made_by(whole, Conv) else (0, 0)
    if rest or whole.rank != x.rank or not 1 <= groups <= _MOST_GROUPED_PIXELS:
        whole, groups = g.reshape(source, (*[1] * (x.rank - 2), product(source.shape[:-1]), x.shape[-1])), 1
    channels = np.tile(np.arange(w.shape[0]), groups)
    others = [rearranged(g, each, each.constant[channels], channels) for each in (w, *bias)]
    whole = g.repeat(activation, whole) if activation else whole
    mixed = g.apply(replace(op, groups=groups), whole, *others, out=node.output.encoding)
    mixed = g.reshape(mixed, (*source.shape[:-1], w.shape[0]))
    return g.reshape(g.apply(moved.op, mixed), node.output.shape)


_TO_FIRST, _TO_LAST = Transpose((0, 3, 1, 2)), Transpose((0, 2, 3, 1))
_LAYER = Match((Resize, Pool), name="layer")
_PER_CHANNEL = Either(_LAYER, Match(Elementwise, _LAYER, name="activation"))


def _pays_on_planes(layer: Node) -> bool:
    """For a pool or resize whose result is wanted with its channels first."""
    op, x, shape = layer.op, layer.inputs[0], layer.output.shape
    if x.type.is_per_axis or typical(shape[2]) < _NARROWEST_PLANE:
        return False
    if isinstance(op, Pool):
        return x.producer is not None and x.producer.op == _TO_LAST and op.strides[1] == 1 and not x.quantization
    return typical(shape[1]) >= 2 * typical(x.shape[1])


@rule(Match(Transpose, _PER_CHANNEL))
def work_on_planes(g: Rewriter, node: Node, layer: Node, activation: Node | None = None) -> Value | None:
    """A layer that treats channels apart takes them as images of their own, where that leaves less to transpose."""
    x = layer.inputs[0]
    if node.op != _TO_FIRST or not _pays_on_planes(layer):
        return None
    planes = x.producer.inputs[0] if x.producer and x.producer.op == _TO_LAST else g.apply(_TO_FIRST, x)
    result = g.repeat(layer, g.reshape(planes, (x.shape[0] * x.shape[3], *x.shape[1:3], 1)))
    return g.reshape(g.repeat(activation, result) if activation else result, node.output.shape)


@rule(Match(ArgReduce, _PER_CHANNEL))
def choose_among_planes(g: Rewriter, node: Any, layer: Node, activation: Node | None = None) -> Value | None:
    """The best class of each pixel of an enlarged image, found with a pixel in each lane."""
    (large,) = node.inputs
    if (large.rank, node.op.axis) != (4, 3) or not _pays_on_planes(layer):
        return None
    return g.reshape(g.apply(replace(node.op, axis=1), g.apply(_TO_FIRST, large)), node.output.shape)


_RULES = (
    decode_mixed_operands,
    drop_single_batch,
    convolve_each_phase,
    convolve_spread_input,
    multiply_by_run_time_weights,
    fold_depth_into_channels,
    repeat_depthwise_input,
    pool_depth_alone,
    mix_channels_before_moving,
    work_on_planes,
    choose_among_planes,
    pool_rows_then_columns,
    reshape_after_pointwise,
    read_heads_in_place,
)


def legalize(graph: Graph) -> None:
    """Edit a graph so that all convolutions and pools are 1-D or 2-D, with constant weights."""
    Rewriter(graph).run(*_RULES, sweeps=1)
    for node in graph.nodes:  # A rule gives up if a tensor that it needs would pass a limit.
        if isinstance(node.op, Windowed) and (
            isinstance(node.op, ConvTranspose) or node.output.rank > 4 or not has_fixed_weights(node)
        ):
            raise ModelError(f"{node!r}: computing {node.output.type} needs a tensor past a limit on size or rank")
