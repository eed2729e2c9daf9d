"""Convolution and pooling. ONNX is channels-first, so each is wrapped in transposes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.elementwise import fused_activation, widened
from strop.formats.onnx.converters.reduction import lp_norm
from strop.formats.onnx.registry import Floats, Ints, converts, one_of
from strop.graph import Dim, Expr, ModelError, Shape, TensorType, UnsupportedError, Value
from strop.graph.conditions import same
from strop.graph.dims import ceil_div, maximum, minimum, product, typical
from strop.graph.verify import check_table
from strop.ops.contraction import Conv, ConvTranspose
from strop.ops.indexing import ScatterElements
from strop.ops.reduction import Pool, extreme
from strop.ops.window import Pads, Windowed, reach, same_pads

_LEAST_OVERHANG = 16


def _per_axis(given: Sequence[int], count: int, default: int, what: str) -> tuple[int, ...]:
    if len(given) not in (0, count):
        raise ModelError(f"{what} {list(given)} must have {count} elements")
    return tuple(given) or (default,) * count


@dataclass(frozen=True, kw_only=True)
class Window:
    """The attributes that place a window."""

    auto_pad: str = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    @property
    def padding(self) -> str:
        return one_of("auto_pad", self.auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")

    def explicit(self, taps: Shape) -> Windowed:
        count = len(taps)
        for stated, size in zip(_per_axis(self.kernel_shape, count, 0, "kernel_shape"), taps, strict=True):
            same(stated or size, size, "the window sizes in kernel_shape and in the weights")
        pads = _per_axis(self.pads if self.padding == "NOTSET" else (), 2 * count, 0, "pads")
        strides, dilations = (
            _per_axis(self.strides, count, 1, "strides"),
            _per_axis(self.dilations, count, 1, "dilations"),
        )
        if min((*strides, *dilations), default=0) < 1:
            raise ModelError(f"strides {list(strides)} and dilations {list(dilations)} must be positive")
        return Windowed(strides, dilations, tuple(zip(pads[:count], pads[count:], strict=True)))

    def over(self, x: Value, taps: Shape) -> Windowed:
        """The window over a channels-last tensor."""
        placed = self.explicit(taps)
        placed.check_window(x.type, taps)
        if not self.padding.startswith("SAME"):
            return placed
        pads = same_pads(x.shape[1:-1], taps, placed.strides, placed.dilations, extra_first="LOWER" in self.padding)
        return Windowed(placed.strides, placed.dilations, pads)


@dataclass(frozen=True, kw_only=True)
class ConvWindow(Window):
    group: int = 1

    def conv(self, x: Value, w: Value) -> Conv:
        """The operator for channels-last data and weights."""
        placed = self.over(x, w.shape[1:-1])
        return Conv(placed.strides, placed.dilations, placed.pads, self.group)


@dataclass(frozen=True, kw_only=True)
class PoolWindow(Window):
    ceil_mode: int = 0

    def pool(self, function: str, x: Value, *, counts_padding: bool = False) -> Pool:
        """The operator for channels-last data. Rounding its size up adds overhang, which never counts."""
        placed = self.over(x, tuple(self.kernel_shape))
        pads: list[tuple[Dim, Dim]] = []
        for size, taps, step, gap, (before, after) in zip(
            x.shape[1:-1], self.kernel_shape, placed.strides, placed.dilations, placed.pads, strict=True
        ):
            if self.ceil_mode and not self.padding.startswith("SAME"):
                # The last window must still start before the trailing padding.
                last = minimum(ceil_div(size + before + after - reach(taps, gap), step), (size + before - 1) // step)
                after = maximum(after, last * step + reach(taps, gap) - size - before)
            pads.append((before, after))
        if counts_padding and max(placed.dilations) > 1 and tuple(pads) != placed.pads:
            raise UnsupportedError(
                "with dilations, ceil_mode and count_include_pad together, ONNX's tests and ONNX Runtime divide a "
                "window that overhangs by different counts; pad the input with Pad instead"
            )
        counted = placed.pads if counts_padding and any(pair != (0, 0) for pair in placed.pads) else None
        kind = "max" if function == "max" else "average"
        return Pool(placed.strides, placed.dilations, tuple(pads), kind, tuple(self.kernel_shape), counted)  # type: ignore[arg-type]


def channels_last(g: OnnxBuilder, x: Value) -> Value:
    return g.move_axis(x, 1, -1)


def channels_first(g: OnnxBuilder, x: Value) -> Value:
    return g.move_axis(x, -1, 1)


def with_known_channels(g: OnnxBuilder, x: Value, w: Value, groups: int) -> Value:
    """Exporters leave a picture's channels free, though the weights settle them and kernels need to know."""
    if min(x.rank, w.rank) < 3 or not isinstance(x.shape[1], Expr):
        return x
    channels = same(x.shape[1], w.shape[1] * groups, "the channels of the input and of the weights")
    return g.reshape(x, (x.shape[0], channels, *x.shape[2:]))


@converts("Conv")
def conv(g: OnnxBuilder, x: Value, w: Value, bias: Value | None = None, *, window: ConvWindow) -> Value:
    x, w = channels_last(g, with_known_channels(g, x, w, window.group)), channels_last(g, w)
    return channels_first(g, g.apply(window.conv(x, w), x, w, *filter(None, [bias])))


@converts("com.microsoft.FusedConv")
def fused_conv(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    window: ConvWindow,
    activation: str = "",
    activation_params: Floats = (),
) -> Value:
    y = conv(g, x, w, bias, window=window)
    return fused_activation(g, g.add(y, residual) if residual else y, activation, list(activation_params))


def swap_channels(g: OnnxBuilder, w: Value, groups: int) -> Value:
    """[inputs, outputs / groups, *window] to [outputs, *window, inputs / groups]."""
    inputs, outputs, *taps = w.shape
    if groups == 1:
        return g.move_axis(w, 0, -1)
    grouped = g.reshape(w, [groups, inputs // groups, outputs, *taps])
    return g.reshape(g.move_axis(grouped, 1, -1), [groups * outputs, *taps, inputs // groups])


@converts("ConvTranspose")
def conv_transpose(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    window: ConvWindow,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Value:
    x, w = channels_last(g, x), swap_channels(g, w, window.group)
    space, placed = x.shape[1:-1], window.explicit(w.shape[1:-1])
    placed.check_window(x.type, w.shape[1:-1])
    wanted: Sequence[Dim] = output_shape[-len(space) :]
    if not wanted and window.padding.startswith("SAME"):
        wanted = [size * step for size, step in zip(space, placed.strides, strict=True)]
    pads = []
    for axis, extra in enumerate(_per_axis(output_padding, len(space), 0, "output_padding")):
        before, after = placed.pads[axis]
        if wanted:
            full = (space[axis] - 1) * placed.strides[axis] + reach(w.shape[axis + 1], placed.dilations[axis]) + extra
            cut = maximum(full - wanted[axis], 0)
            before = cut // 2 if window.padding == "SAME_UPPER" else cut - cut // 2
            after = (full - wanted[axis] if output_shape else cut) - before
        pads.append((before, after - extra))
    op = ConvTranspose(placed.strides, placed.dilations, tuple(pads), window.group)
    return channels_first(g, g.apply(op, x, w, *filter(None, [bias])))


def _windows(g: OnnxBuilder, x: Value, op: Pool, fill: float) -> Value:
    """[batch, positions 1, taps 1, positions 2, taps 2, ..., channels]."""
    space = op.output_space(x.type, op.window)
    x = g.pad(x, [(0, 0), *op.pads, (0, 0)], fill=fill)
    for axis in reversed(range(len(space))):
        starts = g.mul(g.unsqueeze(g.iota(space[axis]), 1), op.strides[axis])
        x = g.gather(x, g.add(starts, g.mul(g.iota(op.window[axis]), op.dilations[axis])), axis + 1)
    return x


@converts("MaxPool")
def max_pool(g: OnnxBuilder, x: Value, *, window: PoolWindow, storage_order: int = 0) -> list[Value]:
    last = channels_last(g, x)
    op = window.pool("max", last)
    y = g.apply(op, last)
    if not g.wants(1):
        return [channels_first(g, y)]
    count, taps = x.type.size, range(2, 2 * x.rank - 2, 2)
    seen = _windows(g, last, op, extreme(x.encoding.decoded, lowest=True))
    wins = g.elementwise(
        "or", g.elementwise("equal", seen, g.unsqueeze(y, taps)), g.elementwise("not_equal", seen, seen)
    )
    beyond = np.iinfo(np.int64).max
    places = _windows(g, channels_last(g, g.reshape(g.iota(count), x.shape)), op, beyond)
    indices = channels_first(g, g.reduce("min", g.where(wins, places, beyond), taps))
    if one_of("storage_order", storage_order, 0, 1):
        by_column = g.reshape(g.iota(count), x.shape[:2] + x.shape[:1:-1])
        indices = g.gather(g.reshape(g.transpose(by_column, [0, 1, *range(x.rank - 1, 1, -1)]), [-1]), indices)
    return [channels_first(g, y), indices]


def _overhangs_everything(g: OnnxBuilder, x: Value, window: PoolWindow) -> bool:
    """Some models spell a global pool as one huge window, which `ceil_mode` lets overhang the input."""
    taps, space = tuple(window.kernel_shape), x.shape[2:]
    if not window.ceil_mode or len(taps) != len(space) or window.padding != "NOTSET" or g.depends_on_data(*space):
        return False
    if window.explicit(taps) != Windowed(taps, (1,) * len(taps), ((0, 0),) * len(taps)):
        return False
    if 0 in space or any(count < _LEAST_OVERHANG * typical(size) for count, size in zip(taps, space, strict=True)):
        return False
    for count, size in zip(taps, space, strict=True):
        if isinstance(size, Expr):
            g.guess(count, size)
    return True


@converts("AveragePool")
def average_pool(g: OnnxBuilder, x: Value, *, window: PoolWindow, count_include_pad: int = 0) -> Value:
    if _overhangs_everything(g, x, window):
        return global_pool("mean", g, x)
    x = channels_last(g, x)
    return channels_first(g, g.apply(window.pool("average", x, counts_padding=bool(count_include_pad)), x))


@converts("LpPool")
def lp_pool(g: OnnxBuilder, x: Value, *, window: PoolWindow, p: int = 2) -> Value:
    last = channels_last(g, widened(g, x))
    op = window.pool("average", last)
    whole = Pool(op.strides, op.dilations, op.pads, "average", op.window, op.pads)
    y = lp_norm(g, last, p, lambda powers: g.mul(g.apply(whole, powers), int(product(op.window))))
    return channels_first(g, g.convert(y, x.encoding))


def global_pool(function: str, g: OnnxBuilder, x: Value) -> Value:
    return channels_first(g, g.reduce(function, channels_last(g, x), range(1, x.rank - 1), keepdims=True))


converts("GlobalAveragePool")(partial(global_pool, "mean"))
converts("GlobalMaxPool")(partial(global_pool, "max"))


@converts("GlobalLpPool")
def global_lp_pool(g: OnnxBuilder, x: Value, *, p: int = 2) -> Value:
    return g.convert(lp_norm(g, widened(g, x), p, partial(global_pool, "sum", g)), x.encoding)


@converts("MaxUnpool")
def max_unpool(
    g: OnnxBuilder,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    placed = Window(pads=pads, strides=strides).explicit(tuple(kernel_shape))
    along = zip(x.shape[2:], kernel_shape, placed.strides, placed.pads, strict=True)
    natural = (
        *x.shape[:2],
        *((size - 1) * step + taps - before - after for size, taps, step, (before, after) in along),
    )
    full = g.lengths(shape) if shape else natural
    zeros = g.broadcast(g.constant(0, x.dtype), [product(full)])
    return g.reshape(g.apply(ScatterElements(), zeros, g.reshape(indices, [-1]), g.reshape(x, [-1])), full)


@converts("Col2Im")
def col2im(
    g: OnnxBuilder, x: Value, image: Value, block: Value, *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> Value:
    """A transposed convolution whose weights put each channel at its own place in the block."""
    space, taps = g.lengths(image), tuple(g.integers(block, "the block's shape"))
    placed, count = Window(dilations=dilations, pads=pads, strides=strides).explicit(taps), int(product(taps))
    positions = placed.output_space(TensorType((1, *space, 1)), taps)
    cuts: Pads = tuple(
        (
            before,
            (positions[axis] - 1) * placed.strides[axis] + reach(taps[axis], placed.dilations[axis]) - before - size,
        )
        for axis, (size, (before, _)) in enumerate(zip(space, placed.pads, strict=True))
    )
    check_table(TensorType((count, count)))
    weights = g.constant(np.eye(count, dtype=x.encoding.decoded).reshape(1, *taps, count))
    blocks = channels_last(g, g.reshape(x, [-1, count, *positions]))
    y = g.apply(ConvTranspose(placed.strides, placed.dilations, cuts), blocks, weights)
    return g.reshape(y, [x.shape[0], x.shape[1] // count, *space])
