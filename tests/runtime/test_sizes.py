"""Sizes that only a call, or only its data, can tell."""

import itertools

import numpy as np
import pytest

import strop
from strop.backends.cpu.native.process import Process
from strop.graph import RunError, symbol
from strop.graph.formulas import OPERATIONS
from strop.ops.indexing import nonzero, unique
from tests.runtime.models import affine


def test_generated_code_calculates_as_python_does_or_gives_up():
    strop.compile(affine((1,)))
    numbers = [0, 1, -1, 7, -7, 3, -3, 2**31, -(2**40)]
    for (number, operation), a, b in itertools.product(enumerate(OPERATIONS.values()), numbers, numbers):
        registers = np.array([a, b, 0])
        fits = Process.current.calculate(np.array([[number, 2, 0, 1]], np.int32), registers)
        assert fits == (abs(operation(a, b)) < 2**61)
        assert not fits or registers[2] == operation(a, b)


@pytest.mark.parametrize("length", [2**12, 2**22])
def test_a_shape_that_makes_a_huge_tensor_is_refused(length):
    g = strop.Builder()
    model = strop.compile(g.build(g.broadcast(g.input("x", ["n"]), [symbol("n")] * 3)))
    assert model(np.ones(2, np.float32)).shape == (2, 2, 2)
    with pytest.raises(RunError, match="a tensor would take"):
        model(np.ones(length, np.float32))


@pytest.mark.parametrize("dtype", [bool, np.float32, np.float16, np.int64])
def test_nonzero_runs_on_kernels_for_any_count(dtype):
    g = strop.Builder()
    model = strop.compile(g.build(nonzero(g, g.input("x", ["n", 5], dtype))), backends=["cpu"])
    rng = np.random.default_rng(0)
    for rows, share in itertools.product((1, 40), (0, 0.1, 0.5, 1, 0)):
        x = (rng.random((rows, 5)) < share).astype(dtype)
        np.testing.assert_array_equal(model(x), np.argwhere(x), strict=True)


def test_a_denormal_is_not_zero_but_minus_zero_is():
    g = strop.Builder()
    model = strop.compile(g.build(nonzero(g, g.input("x", [4]))))
    assert model(np.array([-0.0, 1e-42, np.nan, 0], np.float32)).ravel().tolist() == [1, 2]


@pytest.mark.parametrize("sort", [True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_unique_runs_on_kernels(dtype, sort):
    g = strop.Builder()
    graph = g.build(unique(g, g.input("x", ["n"], dtype), sort=sort))
    model, reference = strop.compile(graph, backends=["cpu"]), strop.compile(graph, backends=["reference"])
    rng = np.random.default_rng(0)
    for length, reach in ((1, 5), (9, 1), (300, 20), (300, 100), (0, 1)):
        x = rng.integers(-reach, reach, length).astype(dtype)
        x[:: 1 + length // 2] = np.nan if dtype == np.float32 else 0
        for actual, expected in zip(model(x), reference(x), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
