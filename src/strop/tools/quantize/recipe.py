"""The choices that decide how numbers become codes."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from strop.graph import Array, Encoding, InputError, Quantization
from strop.tools.quantize.ranges import Histogram, Method, Range

Scheme = Literal["int8", "uint8", "int16", "dynamic"]

# Leaves the products the other half of an int32 sum.
_LARGEST_BIAS = 2**30
_SMALLEST_SCALE = 1e-15  # The product of two is still a normal float32.


@dataclass(frozen=True)
class Recipe:
    """See `strop.quantize`. `symmetric` centres 8-bit activations on zero, as 16-bit ones always are."""

    scheme: Scheme = "int8"
    ranges: Method = "least-error"
    percentile: float = 99.999
    per_channel: bool = True
    bias_correction: bool = True
    round_all: bool = False
    integer_io: bool = False
    symmetric: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("scheme", get_args(Scheme)), ("ranges", get_args(Method))):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        if not 50 < self.percentile <= 100:
            raise InputError(f"the percentile must be above 50 and at most 100, such as 99.99, got {self.percentile}")
        if self.is_dynamic and self.integer_io:
            raise InputError("the dynamic scheme has no fixed ranges, so its inputs and outputs cannot be integers")

    @property
    def is_dynamic(self) -> bool:
        return self.scheme == "dynamic"

    @property
    def _is_symmetric(self) -> bool:
        return self.symmetric or self.scheme == "int16"

    def range_of(self, seen: Histogram) -> Range:
        if self.ranges == "percentile":
            return seen.percentile(self.percentile)
        if self.ranges == "least-error":
            return seen.least_error(2 ** np.iinfo(self.scheme).bits - 1, symmetric=self._is_symmetric)
        return seen.low, seen.high

    def activations(self, low: float, high: float) -> Encoding:
        """The encoding that covers a range and zero."""
        least, most = Encoding(self.scheme).code_range
        low, high = (min(low, 0), max(high, 0)) if low or high else (0, 1)
        if self._is_symmetric:
            return Encoding(self.scheme, Quantization(max(max(-low, high) / most, _SMALLEST_SCALE)))
        scale = max((high - low) / (most - least), _SMALLEST_SCALE)
        return Encoding(self.scheme, Quantization(scale, least + round(-low / scale)))

    def weights(self, weights: Array, axis: int, bias_per_step: Array | None = None) -> Encoding:
        """The encoding of weights whose output channels run along `axis`.

        `bias_per_step` is the bias over the input's scale. A nearly dead channel gets a coarser scale than its weights
        ask for, so that its bias fits the integer sum.
        """
        floor = np.maximum(0 if bias_per_step is None else np.abs(bias_per_step) / _LARGEST_BIAS, _SMALLEST_SCALE)
        if self.scheme == "uint8" and not self.per_channel:
            low, high = float(weights.min(initial=0)), float(weights.max(initial=0))
            scale = max((high - low) / 255, floor.max())
            return Encoding(np.uint8, Quantization(scale, round(-low / scale)))
        others = tuple(other for other in range(weights.ndim) if other != axis)
        scales = np.maximum(np.abs(weights).max(others) / 127, floor)
        return Encoding(np.int8, Quantization(scales, 0, axis) if self.per_channel else Quantization(scales.max()))
