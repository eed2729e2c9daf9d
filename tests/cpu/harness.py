"""The differential harness: a graph's generated kernels against the reference backend, on any target."""

import numpy as np
import pytest

from strop.backends.cpu import lower
from strop.backends.cpu.targets import TARGETS
from strop.backends.cpu.targets.catalog import runs_here
from strop.graph.evaluate import evaluate_graph
from strop.graph.verify import verify
from tests.cpu.runners import emulator_of, run_graph

_FLUSHED = float(np.finfo(np.float32).tiny)


def every_target(names=TARGETS):
    """Test parameters. A target that this machine lacks runs in portable instructions, and in an emulator too."""
    for name in names:
        target = TARGETS[name]
        yield pytest.param(target if runs_here(target) else target.emulated(), id=name)
        if not runs_here(target) and (emulator := emulator_of(target)):
            mark = pytest.mark.qemu if emulator == "qemu" else pytest.mark.slow
            yield pytest.param(target, id=f"{name}-{emulator}", marks=mark)


def compute(graph, arrays, target, threads=2):
    """A graph's outputs from its kernels, which run between guard bands. `target` is as `run_graph` takes it."""
    verify(graph)
    record = TARGETS[target] if isinstance(target, str) else target
    assert not [reason for node in graph.nodes if (reason := lower.declines(node, record))]
    return run_graph(graph, arrays, target, threads)


def assert_agrees(actual, expected, encoding, steps=0, tolerance=1e-5):
    """Codes may differ by `steps`, and floats by `tolerance` times the largest one. Other numbers must be equal."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not encoding.is_real:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if encoding.is_half and tolerance:
        tolerance = max(tolerance, 2e-3 if encoding.dtype == np.float16 else 16e-3)
    limit = steps if encoding.quantization else tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=max(limit, _FLUSHED))


def check(graph, arrays, target, *, steps=0, tolerance=1e-5, threads=2):
    """Assert that the kernels agree with the reference backend, as `assert_agrees` defines it."""
    expected = evaluate_graph(graph, arrays)
    for value, got, wanted in zip(
        graph.outputs.values(), compute(graph, arrays, target, threads), expected, strict=False
    ):
        assert_agrees(got, wanted, value.encoding, steps, tolerance)
