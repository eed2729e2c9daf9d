"""Resizing, and sampling at positions that data give."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from strop.formats.base import contents
from strop.formats.onnx.arithmetic import Ratio, exact_ratio, rounded
from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.elementwise import restored, widened
from strop.formats.onnx.converters.windows import ConvWindow, channels_first, channels_last
from strop.formats.onnx.registry import Ints, converts, one_of
from strop.graph import Dim, ModelError, Value
from strop.ops import rearrange, sampling
from strop.ops.builder import positive_axis
from strop.ops.normalization import along
from strop.ops.resize import COORDINATES, Resize, resize


def _scaled_size(g: OnnxBuilder, size: Dim, scale: float) -> Dim:
    if not 0 < scale < np.inf:
        raise ModelError(f"scales must be finite and positive, got {scale}")
    if ratio := exact_ratio(scale):
        return size * ratio.top if ratio.bottom == 1 else rounded(Ratio(size * ratio.top, ratio.bottom), "floor")
    return g.length(g.cast(g.mul(g.cast(g.sizes(size), np.float32), scale), np.int64))


def _new_sizes(
    g: OnnxBuilder, old: Sequence[Dim], scales: Value | None, sizes: Value | None, policy: str
) -> tuple[Sequence[Dim], Sequence[float] | None]:
    """The output's sizes, and the scales if those are not their quotients by the `old` ones."""
    if sizes is None or sizes.type.size == 0:
        if scales is None:
            raise ModelError("it needs scales or sizes")
        factors = contents(scales, "the scales").ravel().tolist()
        return [_scaled_size(g, size, factor) for size, factor in zip(old, factors, strict=True)], factors
    if one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller") == "stretch":
        # Sizes that the caller passes in are a setting, as scales are, and fixed ones let weights be tabulated.
        return g.integers(sizes, "the sizes") if sizes in g.inputs.values() else g.lengths(sizes), None
    ratios = [new / int(size) for new, size in zip(g.integers(sizes, "the sizes"), old, strict=True)]
    factor = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(factor * int(size) + 0.5) for size in old], [factor] * len(old)


@converts("Resize")
def resize_(
    g: OnnxBuilder,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    coordinates = coordinate_transformation_mode
    one_of("coordinate_transformation_mode", coordinates, *(name for name in COORDINATES if "step" not in name))
    if g.opset < 11:
        scales, coordinates = roi, "asymmetric"
        # Nearest neighbours round down along an axis that grows, and up along one that shrinks.
        given = contents(scales, "the scales") if scales else np.ones(1)
        if mode == "nearest" and given.min() < 1 < given.max():
            return resize_(g, resize_(g, x, g.constant(np.minimum(given, 1))), g.constant(np.maximum(given, 1)))
        nearest_mode = "ceil" if given.min() < 1 else "floor"
    listed = [positive_axis(axis, x.rank) for axis in axes or range(x.rank)]
    new, factors = _new_sizes(g, [x.shape[axis] for axis in listed], scales, sizes, keep_aspect_ratio_policy)
    size = dict(enumerate(x.shape)) | dict(zip(listed, new, strict=True))
    scale = dict.fromkeys(size, 1.0) | dict(zip(listed, factors or (), strict=False))
    region = dict.fromkeys(size, (0.0, 1.0))
    crops = coordinates == "tf_crop_and_resize"
    if crops and roi and roi.type.size != 0:
        region.update(zip(listed, map(tuple, contents(roi, "the region").reshape(2, -1).T.tolist()), strict=True))

    def stays(axis: int) -> bool:
        return (size[axis], scale[axis], region[axis]) == (x.shape[axis], 1, (0, 1))

    if x.rank >= 3 and stays(0) and stays(1):
        moving, before, after = range(2, x.rank), partial(channels_last, g), partial(channels_first, g)
    elif x.rank >= 3 and stays(0) and stays(x.rank - 1):
        moving, before, after = range(1, x.rank - 1), partial(g.squeeze, axes=()), partial(g.squeeze, axes=())
    else:
        moving, before, after = range(x.rank), partial(g.unsqueeze, axes=(0, -1)), partial(g.squeeze, axes=(0, -1))
    op = Resize(
        tuple(size[axis] for axis in moving),
        "linear" if mode in ("bilinear", "trilinear") else mode,
        coordinates,
        nearest_mode,
        tuple(scale[axis] for axis in moving) if factors else None,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        tuple(region[axis] for axis in moving) if crops else None,
        extrapolation_value,
    )
    return after(resize(g, before(x), op))


@converts("Upsample")
def upsample(g: OnnxBuilder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return resize_(g, x, scales, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@converts("GridSample", "com.microsoft.GridSample")
def grid_sample(
    g: OnnxBuilder, x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    mode = one_of("mode", mode, "nearest", "linear", "cubic", "bilinear", "bicubic").removeprefix("bi")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    # The grid lists the innermost axis first, and runs from -1 to 1.
    coordinates = rearrange.unstack(g, g.cast(grid, np.promote_types(x.encoding.decoded, np.float32)), -1)[::-1]
    positions = []
    for coordinate, size in zip(coordinates, x.shape[2:], strict=True):
        span = g.cast(g.sizes(size - 1 if align_corners else size), coordinate.dtype)
        position = g.mul(g.mul(g.add(coordinate, 1), span), 0.5)
        positions.append(position if align_corners else g.sub(position, 0.5))
    y = sampling.sample(g, channels_last(g, x), positions, mode, padding_mode, about_centres=bool(align_corners))
    return channels_first(g, restored(g, y, x))


@converts("DeformConv")
def deform_conv(
    g: OnnxBuilder,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    window: ConvWindow,
    offset_group: int = 1,
) -> Value:
    batch, channels, *space = x.shape
    taps, places = w.shape[2:], offsets.shape[2:]
    placed = window.over(channels_last(g, x), taps)
    # Each offset group is sampled as a batch of its own, at [batch, *taps, *places].
    shifts = rearrange.unstack(g, g.reshape(widened(g, offsets), [-1, *taps, len(space), *places]), 1 + len(space))
    positions = []
    for axis, shift in enumerate(shifts):
        tap = along(g, g.mul(g.iota(taps[axis]), placed.dilations[axis]), shift, 1 + axis)
        start = along(g, g.mul(g.iota(places[axis]), placed.strides[axis]), shift, 1 + len(space) + axis)
        positions.append(g.add(shift, g.cast(g.sub(g.add(tap, start), g.sizes(placed.pads[axis][0])), shift.dtype)))
    groups = channels_last(g, g.reshape(x, [batch * offset_group, channels // offset_group, *space]))
    seen = sampling.sample(g, groups, positions, "linear", "zeros")
    if mask:
        seen = g.mul(seen, g.reshape(mask, [*seen.shape[:-1], 1]))
    columns = channels_last(g, g.reshape(channels_first(g, seen), [batch, -1, *places]))
    weights = g.reshape(w, [w.shape[0], *[1] * len(space), -1])
    return channels_first(g, g.conv(columns, weights, bias, groups=window.group, out=x.encoding))


@converts("RoiAlign")
def roi_align(
    g: OnnxBuilder,
    x: Value,
    regions: Value,
    batches: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    half_pixel = g.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    op = sampling.RoiAlign(
        (output_height, output_width), one_of("mode", mode, "avg", "max"), sampling_ratio, half_pixel
    )
    return channels_first(g, g.apply(op, channels_last(g, x), g.mul(widened(g, regions), spatial_scale), batches))


@converts("MaxRoiPool")
def max_roi_pool(g: OnnxBuilder, x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    batches, corners = g.split(widened(g, regions), 1, [1, 4])
    height, width = pooled_shape
    inputs = channels_last(g, x), g.mul(corners, spatial_scale), g.cast(g.squeeze(batches, 1), np.int64)
    return channels_first(g, g.apply(sampling.RoiPool((height, width)), *inputs))
