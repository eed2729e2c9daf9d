"""Layers that several forks of Caffe add, other than SSD's."""

from typing import Any

from strop.formats.caffe.layers import Converter
from strop.formats.caffe.net import Record
from strop.graph import Dim, ModelError, UnsupportedError, Value
from strop.ops import Builder
from strop.ops.resize import resize_image


def _settings(layer: Record, name: str) -> Any:
    settings = layer.parameters(name)
    if not settings.ListFields():
        raise ModelError(f"its {name}_param is missing; that can be read only from a .prototxt")
    return settings


def _shuffle_channels(g: Builder, layer: Record, x: Value) -> Value:
    pixels = g.move_axis(x, 1, -1)
    grouped = g.reshape(pixels, [*pixels.shape[:-1], _settings(layer, "shuffle_channel").group, -1])
    return g.move_axis(g.reshape(g.move_axis(grouped, -1, -2), pixels.shape), -1, 1)


def _upsample(g: Builder, layer: Record, x: Value, mask: Value | None = None) -> Value:
    if mask:
        raise UnsupportedError("unpooling by a mask, its second bottom, is not supported")
    size = [old * _settings(layer, "upsample").scale for old in x.shape[2:]]
    return g.move_axis(resize_image(g, g.move_axis(x, 1, -1), size, "nearest"), -1, 1)


def _interpolate(g: Builder, layer: Record, x: Value, like: Value | None = None) -> Value:
    """DeepLab's bilinear resize. Its factors count the gaps between pixels, and its padding can only crop."""
    settings = layer.parameters("interp") if like else _settings(layer, "interp")
    for axis in (2, 3):
        x = g.narrow(x, axis, -settings.pad_beg, x.shape[axis] + settings.pad_beg + settings.pad_end)
    size: list[Dim] = list(like.shape[2:]) if like else [settings.height, settings.width]
    if settings.zoom_factor or settings.shrink_factor:
        size = [(old - 1) // (settings.shrink_factor or 1) * (settings.zoom_factor or 1) + 1 for old in x.shape[2:]]
    return g.move_axis(resize_image(g, g.move_axis(x, 1, -1), size, "linear", align_corners=True), -1, 1)


FORK_CONVERTERS: dict[str, Converter] = {
    "Axpy": lambda g, layer, factor, x, y: g.add(g.mul(x, g.unsqueeze(factor, range(factor.rank, x.rank))), y),
    "Interp": _interpolate,
    "ReLU6": lambda g, layer, x: g.clip(x, 0, 6),
    "ShuffleChannel": _shuffle_channels,
    "Upsample": _upsample,
}
