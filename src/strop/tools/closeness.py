"""How close one tensor is to another."""

import math
from dataclasses import dataclass

import numpy as np

from strop.graph import Array


@dataclass
class Closeness:
    """Running sums over pairs of tensors. Equal infinities and NaNs agree; any other is infinitely wrong."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    def add(self, actual: Array, expected: Array) -> "Closeness":
        if actual.shape != expected.shape:
            self.noise = self.largest = math.inf
            return self
        actual, expected = (np.asarray(array, np.float64).ravel() for array in (actual, expected))
        with np.errstate(all="ignore"):
            gaps = np.abs(actual - expected)
            if not np.isfinite(gaps).all():
                agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
                gaps = np.where(agree, 0, np.where(np.isnan(gaps), np.inf, gaps))
                expected = expected[np.isfinite(expected)]
            self.signal += float(np.square(expected).sum())
            self.noise += float(np.square(gaps).sum())
        self.largest = max(self.largest, float(gaps.max(initial=0)))
        return self

    @property
    def error(self) -> float:
        """The root mean square of the differences, over that of the expected values."""
        if self.noise == 0:
            return 0.0
        return math.sqrt(self.noise / self.signal) if self.signal and math.isfinite(self.noise) else math.inf

    @property
    def decibels(self) -> float:
        """The same as a signal-to-noise ratio."""
        return -20 * math.log10(self.error) if self.error else math.inf
