"""Helpers that tests of several areas share."""

import os

import numpy as np
import pytest


def require(available, reason):
    """Skip visibly when something is not installed, except in CI, which must have everything."""
    if not available:
        (pytest.fail if os.environ.get("STROP_CI") else pytest.skip)(reason)


def relative_rms(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def random_array(rng, shape, dtype):
    """Normal values for a float type; for an integer type its whole range, up to 16 bits."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return np.asarray(rng.integers(max(info.min, -32768), min(info.max, 32767), shape, dtype, endpoint=True))
    return np.asarray(rng.standard_normal(shape)).astype(dtype)
