"""Pictures as model inputs: decoding, orientation, fitting, layout, normalization and quantization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isqrt
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from strop.graph import InputError
from strop.tools.tensors import Spec, describe, from_real

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset({".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})

Fit = Literal["resize", "crop", "pad"]
Layout = Literal["nhwc", "nchw"]
Normalization = Literal["none", "unit", "signed", "imagenet"]

# Mean and deviation, in pixel values of 0 to 255.
_NORMALIZATIONS: dict[Normalization, tuple[Sequence[float], Sequence[float]]] = {
    "none": ([0], [1]),
    "unit": ([0], [255]),
    "signed": ([127.5], [127.5]),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preprocessing:
    """How pictures become an input. What is left at None is taken from the model.

    `fit` stretches the picture ("resize"), or keeps its proportions and cuts the centre out ("crop") or adds black
    borders ("pad"). `size` is (height, width), for a model that leaves them free. Each value becomes
    `(pixel - mean) / std`, with pixels from 0 to 255 and one figure in all or per channel; `normalize` names the
    usual pairs.
    """

    fit: Fit = "resize"
    layout: Layout | None = None
    size: tuple[int, int] | None = None
    normalize: Normalization | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        for field, choices in (("fit", Fit), ("layout", Layout), ("normalize", Normalization)):
            if getattr(self, field) not in (None, *get_args(choices)):
                raise InputError(f"{field} {getattr(self, field)!r} is not one of {', '.join(get_args(choices))}")
        if self.normalize and (self.mean is not None or self.std is not None):
            raise InputError("give either normalize, or mean and std, but not both")
        if self.size is not None and (len(self.size) != 2 or min(self.size) < 1):
            raise InputError(f"size must be a positive height and width, not {self.size}")


def open_picture(path: str | PathLike[str], mode: str = "RGB") -> "Image":
    """A picture, upright and with 8 bits a channel. Unless `mode` keeps alpha, transparent parts become white."""
    from PIL import Image, ImageOps

    try:
        formats = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})
        with Image.open(path, formats=formats) as stored:
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # 16-bit grey, which Pillow would clip instead of scaling.
            picture = Image.fromarray(np.rint(np.asarray(picture) / 257).clip(0, 255).astype(np.uint8))
        if picture.has_transparency_data and mode != "RGBA":
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert(mode)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read {path} as a picture: {getattr(error, 'strerror', None) or error}") from error


def _axes(spec: Spec, layout: Layout | None) -> dict[str, Any]:
    """An input's extents in order, by letter: n, c, h and w, of which n and c may be missing."""
    shape = list(spec.shape)
    if len(shape) == 2 and (shape[0] == 1 or not isinstance(shape[0], int)) and isinstance(shape[1], int):
        side = isqrt(shape[1])
        if side > 1 and side * side == shape[1]:  # A flattened grey square, as digit classifiers take.
            return {"n": shape[0], "h": side, "w": side}
    elif len(shape) == 2:
        return dict(zip("hw", shape, strict=True))
    elif len(shape) in (3, 4):
        for order in [layout] if layout else get_args(Layout):
            axes = dict(zip(order[-len(shape) :], shape, strict=True))
            if axes["c"] in _MODES:
                return axes
        if len(shape) == 3:
            return dict(zip("nhw", shape, strict=True))
    raise InputError(
        f"input {describe(spec)} does not take a picture{f' as {layout}' if layout else ''}: that needs a height, "
        "a width and 1, 3 or 4 channels. Give it a .npy file, or --shape if the model leaves its shape open"
    )


class ImageReader:
    """Reads pictures for one input. `str(reader)` says what it does to them.

    `metadata` is the model's: its "mean" and "std" count where `preprocessing` gives none.
    """

    def __init__(
        self, spec: Spec, preprocessing: Preprocessing | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        self.spec = spec
        self.preprocessing = preprocessing or Preprocessing()
        self.axes = _axes(spec, self.preprocessing.layout)
        self.channels: int = self.axes.get("c", 1)
        for axis, asked in zip("hw", self.preprocessing.size or (), strict=False):
            if isinstance(self.axes[axis], int) and self.axes[axis] != asked:
                raise InputError(f"input {describe(spec)} has a fixed size, not {self.preprocessing.size}")
            self.axes[axis] = asked
        self.normalization, self.origin = self._choose_normalization(metadata or {})
        for figures in self.normalization or ():
            if len(figures) not in (1, self.channels) or not np.isfinite(figures).all():
                raise InputError(f"mean and std take one finite value, or {self.channels} for {describe(spec)}")
        if self.normalization and 0 in self.normalization[1]:
            raise InputError("std must not be 0")

    def _choose_normalization(
        self, metadata: Mapping[str, Any]
    ) -> tuple[tuple[Sequence[float], Sequence[float]] | None, str]:
        """Mean and deviation, or None for bytes that go in as they are; and where they came from."""
        asked = self.preprocessing
        if asked.mean is not None or asked.std is not None:
            mean, std = (0 if asked.mean is None else asked.mean), (1 if asked.std is None else asked.std)
            return (np.ravel(mean).tolist(), np.ravel(std).tolist()), "as given"
        if asked.normalize:
            return self._named(asked.normalize), asked.normalize
        # An 8-bit input spans its training range already, whatever that was.
        if self.spec.dtype.kind in "iu" and (self.spec.dtype.itemsize == 1 or self.spec.quantization is None):
            return None, ""
        if "mean" in metadata and "std" in metadata:
            return (list(metadata["mean"]), list(metadata["std"])), "from the model"
        # Layout betrays the framework, and each framework has its habit.
        guess: Normalization = "unit" if self.channels != 3 else "signed" if self.channels_last else "imagenet"
        return self._named(guess), f"assumed {guess}: the model does not say; see --normalize"

    def _named(self, name: Normalization) -> tuple[Sequence[float], Sequence[float]]:
        mean, std = _NORMALIZATIONS[name]
        return (mean[::-1], std[::-1]) if self.preprocessing.bgr else (mean, std)

    @property
    def channels_last(self) -> bool:
        """Whether channels are the input's last axis."""
        return list(self.axes)[-1] == "c"

    def size_for(self, picture: tuple[int, int]) -> tuple[int, int]:
        """The input's (width, height) for a picture of that size: where the model leaves them free, the picture's."""
        width, height = self.axes["w"], self.axes["h"]
        if isinstance(width, int):
            return width, height if isinstance(height, int) else max(round(picture[1] * width / picture[0]), 1)
        return (max(round(picture[0] * height / picture[1]), 1), height) if isinstance(height, int) else picture

    def window(self, picture: tuple[int, int]) -> tuple[float, float, float, float]:
        """The part of a picture that the model sees, as left, top, right, bottom; with "pad" it reaches outside."""
        width, height = self.size_for(picture)
        zooms = picture[0] / width, picture[1] / height
        if self.preprocessing.fit == "resize":
            return 0, 0, *picture
        zoom = min(zooms) if self.preprocessing.fit == "crop" else max(zooms)
        left, top = (picture[0] - width * zoom) / 2, (picture[1] - height * zoom) / 2
        return left, top, picture[0] - left, picture[1] - top

    def _fit(self, picture: "Image") -> "Image":
        from PIL import Image, ImageOps

        size = self.size_for(picture.size)
        if self.preprocessing.fit == "crop":
            return ImageOps.fit(picture, size, Image.Resampling.BILINEAR)
        if self.preprocessing.fit == "resize":
            return picture.resize(size, Image.Resampling.BILINEAR)
        zoom = min(size[0] / picture.width, size[1] / picture.height)
        width, height = (max(round(extent * zoom), 1) for extent in picture.size)
        canvas = Image.new(picture.mode, size)
        corner = (size[0] - width) // 2, (size[1] - height) // 2
        canvas.paste(picture.resize((width, height), Image.Resampling.BILINEAR), corner)
        return canvas

    def read(self, path: str | PathLike[str]) -> np.ndarray:
        """The picture as the input's array. A fixed batch larger than one is filled with copies."""
        pixels = np.atleast_3d(np.array(self._fit(open_picture(path, _MODES[self.channels])), np.float32))
        if self.preprocessing.bgr:
            pixels[..., :3] = pixels[..., :3][..., ::-1]
        if self.normalization:
            mean, std = (np.asarray(figures, np.float32) for figures in self.normalization)
            pixels = (pixels - mean) / std
        if not self.channels_last:
            pixels = pixels.transpose(2, 0, 1) if "c" in self.axes else pixels[..., 0]
        if "n" in self.axes:
            pixels = np.repeat(pixels[None], self.axes["n"] if isinstance(self.axes["n"], int) else 1, axis=0)
        if len(self.spec.shape) == 2:
            pixels = pixels.reshape(len(pixels), -1)
        if self.normalization:
            return from_real(pixels, self.spec)
        return np.asarray(pixels - 128 if self.spec.dtype == np.int8 else pixels, self.spec.dtype, order="C")

    def __str__(self) -> str:
        height, width = (self.axes[axis] if isinstance(self.axes[axis], int) else "any" for axis in "hw")
        colours = {1: "grey", 3: "RGB", 4: "RGBA"}[self.channels]
        steps = [
            f"{self.preprocessing.fit} to height {height}, width {width}",
            colours.replace("RGB", "BGR") if self.preprocessing.bgr else colours,
            "".join(self.axes).upper(),
        ]
        if self.normalization:
            mean, std = (",".join(f"{value:g}" for value in figures) for figures in self.normalization)
            steps.append(f"mean {mean} and std {std} ({self.origin})")
        else:
            steps.append("pixel values less 128" if self.spec.dtype == np.int8 else "pixel values as they are")
        quantized = self.normalization and self.spec.quantization is not None
        return "; ".join([*steps, f"quantized to {self.spec.dtype}" if quantized else str(self.spec.dtype)])
