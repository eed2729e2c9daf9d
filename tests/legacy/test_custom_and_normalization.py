"""Custom operators, and the normalizations against their formulas."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from strop.graph import Quantization, RunError, TensorType, UnsupportedError
from strop.ops import Builder, normalization
from strop.ops.custom import custom
from tests.legacy.models import run

X = np.random.default_rng(0).standard_normal((2, 3, 4, 6)).astype(np.float32)
GAIN = np.arange(1, 7, dtype=np.float32)


def applied(layer, x=X):
    g = Builder()
    return run(g.build({"y": layer(g, g.input("x", ("n", *x.shape[1:]), x.dtype))}), x=x)["y"]


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


CASES = {
    "batch": (
        lambda g, x: normalization.batch_norm(g, x, *map(g.constant, (-GAIN[:3], GAIN[:3], GAIN[3:])), axis=1),
        (X + GAIN[:3, None, None]) / np.sqrt(GAIN[:3, None, None] + 1e-5) * GAIN[3:, None, None],
    ),
    "layer": (lambda g, x: normalization.layer_norm(g, x, GAIN, 1.0), standard(X, -1) * GAIN + 1),
    "instance": (lambda g, x: normalization.instance_norm(g, x, bias=GAIN), standard(X, (1, 2)) + GAIN),
    "group": (
        lambda g, x: normalization.group_norm(g, x, 2, GAIN),
        np.concatenate([standard(half, (1, 2, 3)) for half in np.split(X, 2, -1)], -1) * GAIN,
    ),
    "l2": (normalization.l2_norm, X / np.linalg.norm(X, axis=-1, keepdims=True)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_normalization(name, dtype, tolerance):
    layer, expected = CASES[name]
    actual = applied(layer, X.astype(dtype))
    np.testing.assert_allclose(actual, expected.astype(dtype), atol=tolerance, rtol=tolerance, strict=True)


@given(st.integers(0, 8), st.integers(0, 8), st.sampled_from([0.5, 0.75, 1.2]))
def test_local_response(before, after, beta):
    sums = np.stack([(X[..., max(at - before, 0) : at + after + 1] ** 2).sum(-1) for at in range(6)], -1)
    actual = applied(lambda g, x: normalization.local_response_norm(g, x, before, after, alpha=0.3, beta=beta, bias=2))
    np.testing.assert_allclose(actual, X / (2 + 0.3 * sums) ** beta, rtol=1e-5)


def test_a_stand_in_runs_on_real_numbers_once_registered():
    g, codes = Builder(), TensorType((2,), np.uint8, Quantization(0.5, 10))
    graph = pickle.loads(pickle.dumps(g.build(custom(g, "Later", [g.input("x", codes)], {"by": 2}, [codes]))))
    with pytest.raises(UnsupportedError, match=r"register_op\('Later'"):
        run(graph, x=np.uint8([10, 13]))
    strop.register_op("Later", lambda x, by: x * by)
    assert run(graph, x=np.uint8([10, 13]))["output"].tolist() == [10, 16]


def test_infer_declares_other_shapes():
    strop.register_op("Total", lambda x: x.sum(-1))
    with pytest.raises(RunError, match=r"returned shapes \[\(2, 3, 4\)\]"):
        applied(lambda g, x: custom(g, "Total", [x])[0])

    @strop.register_op("Total", infer=lambda x: x.with_shape(x.shape[:-1]))
    def total(x):
        x *= 2
        return x.sum(-1)

    before = X.copy()
    np.testing.assert_allclose(applied(lambda g, x: custom(g, "Total", [x])[0]), 2 * before.sum(-1))
    np.testing.assert_array_equal(X, before)
