"""Choosing a tensor's range from the values seen in it."""

import math
from typing import Literal

import numpy as np

from strop.graph import Array

Method = Literal["least-error", "min-max", "percentile"]
Range = tuple[float, float]

_BINS = 8192
_CANDIDATES = 128


class Histogram:
    """Counts over [-reach, reach), where the reach doubles as often as new values need.

    Doubling merges whole bins, so the counts are the same in whatever order the values come.
    """

    def __init__(self) -> None:
        self.low = self.high = self.reach = 0.0
        self.zeros = 0
        self.counts = np.zeros(_BINS, np.int64)

    def add(self, values: Array, *, count: bool = True) -> None:
        """Without `count`, only the extremes are kept. Raises `ValueError` for an infinity or a NaN."""
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not math.isfinite(high - low):
            raise ValueError("it holds an infinity or a NaN")
        self.low, self.high = min(self.low, low), max(self.high, high)
        if not count:
            return
        zeros = int(np.count_nonzero(values == 0))
        self.zeros += zeros
        if zeros == values.size:
            return
        self._widen(2.0 ** math.frexp(max(-low, high))[1])
        places = np.floor(np.ldexp(values.ravel(), int(math.log2(_BINS / 2 / self.reach)))).astype(np.intp)
        places += _BINS // 2
        self.counts += np.bincount(places, minlength=_BINS)
        self.counts[_BINS // 2] -= zeros  # Zero is always stored exactly.

    def _widen(self, reach: float) -> None:
        self.reach = self.reach or reach
        while self.reach < reach:
            self.counts = np.pad(self.counts.reshape(-1, 2).sum(1), _BINS // 4)
            self.reach *= 2

    @property
    def _edges(self) -> Array:
        return np.linspace(-self.reach, self.reach, _BINS + 1)

    def percentile(self, percent: float) -> Range:
        """The range with that share of the values below its top, and that share above its bottom."""
        outside = (self.counts.sum() + self.zeros) * (1 - percent / 100)
        below, above = (np.searchsorted(np.cumsum(side), outside, "right") for side in (self.counts, self.counts[::-1]))
        low, high = self._edges[below], self._edges[_BINS - above]
        return float(np.clip(low, self.low, 0)), float(np.clip(high, 0, self.high))

    def least_error(self, steps: int, *, symmetric: bool) -> Range:
        """The range in which rounding to that many steps and clipping add up to the least squared error."""
        shares = np.linspace(1, 0, _CANDIDATES, endpoint=False)
        lows, highs = self.low * shares, self.high * shares
        used = np.flatnonzero(self.counts)
        centres, counts = self._edges[used] + self.reach / _BINS, self.counts[used].astype(np.float64)
        centres = centres.clip(self.low, self.high)
        cut_below = np.square(np.maximum(lows[:, None] - centres, 0)) @ counts
        cut_above = np.square(np.maximum(centres - highs[:, None], 0)) @ counts
        widths = 2 * np.maximum(highs, -lows[:, None]) if symmetric else highs - lows[:, None]
        errors = cut_below[:, None] + cut_above + counts.sum() * np.square(widths / steps) / 12
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[low]), float(highs[high])
