"""`Builder` infers types, folds what is known, and gives operators that agree with NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from strop.graph import Encoding, ModelError, Quantization, RunError, symbol
from strop.graph.dims import evaluate
from strop.graph.evaluate import evaluate_graph
from strop.graph.verify import verify
from strop.ops import Builder

X = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)


def run(build, x, *, symbolic=False, quantization=None):
    """The result of `build(g, input)`, whose inferred type must be the one that it has."""
    g = Builder()
    sizes = {f"size{axis}": size for axis, size in enumerate(x.shape)}
    result = build(g, g.input("x", list(sizes) if symbolic else x.shape, x.dtype, quantization))
    graph = g.build(result)
    verify(graph)
    (array,) = evaluate_graph(graph, [x])
    assert (array.shape, array.dtype) == (tuple(evaluate(size, sizes) for size in result.shape), result.dtype)
    return array


LIKE_NUMPY = {
    "reshape": (lambda g, x: g.reshape(x, (x.shape[2], -1)), X.reshape(5, -1)),
    "unsqueeze": (lambda g, x: g.unsqueeze(x, (0, -1)), X[None, ..., None]),
    "move_axis": (lambda g, x: g.move_axis(x, -1, 0), np.moveaxis(X, -1, 0)),
    "broadcast": (lambda g, x: g.broadcast(x, (2, 1, 1, 1)), np.stack([X, X])),
    "concat": (lambda g, x: g.concat(g.split(x, 1, [1, x.shape[1] - 1])[::-1], 1), np.roll(X, -1, 1)),
    "gather": (lambda g, x: g.gather(x, g.constant([[0, -1]]), 1), X[:, [[0, -1]]]),
    "pad": (lambda g, x: g.pad(x, [(1, 2)] * 3, fill=7), np.pad(X, (1, 2), constant_values=7)),
    "reflect": (lambda g, x: g.pad(x, [(1, 2)] * 3, "reflect"), np.pad(X, (1, 2), "reflect")),
    "mean": (lambda g, x: g.reduce("mean", x, (0, -1)), X.mean((0, -1))),
    "prod": (lambda g, x: g.reduce("prod", x, 1, keepdims=True), X.prod(1, keepdims=True)),
    "argmin": (lambda g, x: g.arg_reduce("min", x, 1), X.argmin(1)),
    "softmax": (lambda g, x: g.softmax(x, 1, beta=2), np.exp(2 * X) / np.exp(2 * X).sum(1, keepdims=True)),
    "normalize": (lambda g, x: g.normalize(x, (0, 1, 2), epsilon=0), (X - X.mean()) / X.std()),
    "matmul": (lambda g, x: g.matmul(x, g.move_axis(x, 1, 2)), X @ X.swapaxes(1, 2)),
    "vector": (lambda g, x: g.matmul(g.constant(X[0, :, 0]), x), X[0, :, 0] @ X),
    "where": (lambda g, x: g.where(g.elementwise("less", x, 0), 1, x), np.where(X < 0, 1, X)),
    "floor_mod": (lambda g, x: g.elementwise("floor_mod", x, -0.75), X % -0.75),
    "softplus": (lambda g, x: g.elementwise("softplus", g.mul(x, 100)), np.logaddexp(0, X * 100)),
    "cast": (lambda g, x: g.cast(g.mul(x, 200), np.int8), np.clip(X * 200, -128, 127).astype(np.int8)),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_operators_agree_with_numpy(name, symbolic):
    build, expected = LIKE_NUMPY[name]
    np.testing.assert_allclose(run(build, X, symbolic=symbolic), expected, rtol=1e-5, atol=1e-6)


ends = st.none() | st.integers(-8, 8)


@settings(max_examples=200)
@given(st.integers(1, 6), ends, ends, st.sampled_from([-3, -2, -1, 1, 2, 3]), st.booleans())
def test_slices_are_pythons(size, start, stop, step, symbolic):
    x = np.arange(size)
    result = run(lambda g, x: g.slice(x, {0: (start, stop, step)}), x, symbolic=symbolic)
    assert result.tolist() == x[start:stop:step].tolist()


small = st.integers(1, 3)


@given(small, small, small, small, st.tuples(st.integers(0, 2), st.integers(0, 2)))
def test_convolution_and_its_transpose(taps, stride, gap, groups, pads):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 9, groups * 2)), rng.standard_normal((groups * 3, taps, 2))
    options = {"strides": stride, "dilations": gap, "groups": groups}
    y = run(lambda g, x: g.conv(x, g.constant(w), padding=[pads], **options), x, symbolic=True)
    windows = sliding_window_view(np.pad(x, [(0, 0), pads, (0, 0)]), (taps - 1) * gap + 1, 1)[:, ::stride, :, ::gap]
    expected = np.einsum("npgct,gotc->npgo", windows.reshape(2, -1, groups, 2, taps), w.reshape(groups, 3, taps, 2))
    np.testing.assert_allclose(y, expected.reshape(2, -1, groups * 3), atol=1e-12)
    # A transposed convolution is the adjoint: <conv(x), y> == <x, transposed(y)>.
    back = w.reshape(groups, 3, taps, 2).swapaxes(1, 3).reshape(groups * 2, taps, 3)
    after = (y.shape[1] - 1) * stride + (taps - 1) * gap + 1 - pads[0] - 9
    z = run(lambda g, y: g.conv(y, g.constant(back), padding=[(pads[0], after)], transposed=True, **options), y)
    assert np.vdot(x, z) == pytest.approx(np.vdot(y, y))


def _ones(g, *shape):
    return g.constant(np.ones(shape, np.float32))


def _requantized(g, x):
    one = g.constant([[[1]]], np.int8, Quantization(1))
    return g.conv(g.reinterpret(x, one.encoding), one, out=Encoding(np.int8, Quantization(4)))


def _global_average(g, x):
    codes = Encoding(np.uint8, Quantization(0.1))
    return g.pool("average", g.reinterpret(x, codes), 33, out=codes)


def _ceil_average(g, x):
    return g.pool("average", x, 3, strides=2, padding=[(1, 2)], counted=((1, 1),))


KNOWN_FAULTS = {
    "16-bit saturation": (
        lambda g, x: g.matmul(x, g.constant(np.full((64, 1), 127, np.int8))),
        np.full((1, 64), 255, np.uint8),
        [2072640],
    ),
    "requantization ties": (_requantized, np.int8([1, 2, 5, 10, -2, -10]).reshape(1, 6, 1), [0, 0, 1, 2, 0, -2]),
    "zero point after rounding": (
        lambda g, x: g.convert(x, Encoding(np.int8, Quantization(2, 1))),
        np.float32([1, 3, 5, -1, -3, 600, np.nan]),
        [1, 3, 3, 1, -1, 127, 1],
    ),
    "ties to even": (lambda g, x: g.elementwise("rint", x), np.float32([0.5, 1.5, 2.5, -2.5]), [0, 2, 2, -2]),
    "overhang": (_ceil_average, np.float32([3, 6, 9, 12]).reshape(1, 4, 1), [3, 9, 6]),
    "dilated depthwise": (
        lambda g, x: g.conv(x, _ones(g, 1, 2, 2, 1), dilations=4),
        np.arange(25, dtype=np.float32).reshape(1, 5, 5, 1),
        [48],
    ),
    "wide accumulator": (_global_average, np.full((1, 33, 33, 1), 255, np.uint8), [255]),
    "NaN through relu": (lambda g, x: g.relu(x), np.float32([np.nan, np.inf, -np.inf, 1]), [np.nan, np.inf, 0, 1]),
    "lowest maximum": (lambda g, x: g.pool("max", x, 2), np.full((1, 2, 1), -np.inf, np.float32), [-np.inf]),
    "full precision": (
        lambda g, x: g.matmul(x, _ones(g, 64, 2)),
        np.full((1, 64), 1 + 2**-12, np.float32),
        [64.015625] * 2,
    ),
    "integer division": (lambda g, x: g.div(x, np.int32([0, -1, 2])), np.int32([7, -(2**31), -7]), [0, -(2**31), -3]),
}


@pytest.mark.parametrize("name", KNOWN_FAULTS)
def test_values_that_engines_get_wrong(name):
    build, x, expected = KNOWN_FAULTS[name]
    np.testing.assert_array_equal(run(build, x).ravel(), expected)


def test_a_bad_index_names_its_layer():
    def lookup(g, indices):
        with g.layer("embed"):
            return g.gather(_ones(g, 3), indices)

    with pytest.raises(RunError, match=r"embed.*index 1000000 is outside"):
        run(lookup, np.array([1_000_000]))


def test_constants_and_sizes_fold():
    g, n = Builder(), symbol("n")
    assert g.add(g.constant([1.0, 2.0]), 1).constant.tolist() == [2, 3]
    assert g.dims(g.concat([g.mul(g.sizes([n, 3]), 2), g.constant([5])], 0)) == (2 * n, 6, 5)
    assert g.broadcast(g.constant(1.0), (2**12, 2**12)).constant is None


def test_sizes_that_depend_on_data_are_bound_by_the_call():
    g = Builder()
    graph = g.build(g.iota(g.dims(g.input("count", (1,), np.int64))[0]))
    assert evaluate_graph(graph, [np.array([3])])[0].tolist() == [0, 1, 2]
    with pytest.raises(RunError, match="got -1"):
        evaluate_graph(graph, [np.array([-1])])


def test_assumptions_about_sizes_are_checked_by_the_call():
    g = Builder()
    graph = g.build(g.matmul(g.input("x", (2, "n")), _ones(g, 3, 2)))
    with pytest.raises(RunError, match="inner sizes"):
        evaluate_graph(graph, [np.ones((2, 4), np.float32)])


def test_an_error_names_the_layer_and_both_types():
    g = Builder()
    with pytest.raises(ModelError, match=r"'sum'.*float32\[2\], int32\[2\]"), g.layer("sum"):
        g.add(g.input("x", (2,)), g.input("y", (2,), np.int32))


def test_a_copy_can_fix_symbols_and_leaves_the_original():
    g = Builder()
    x = g.input("x", ("n", 3))
    graph = g.build(g.reshape(x, (-1,)))
    fixed = graph.copy({"n": 2})
    verify(fixed)
    assert (fixed.results[0].shape, graph.results[0].shape) == ((6,), (3 * x.shape[0],))
