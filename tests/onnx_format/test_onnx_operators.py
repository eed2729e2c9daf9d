"""Single operators against ONNX Runtime, read and then written again, and the values that other engines got wrong."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import strop
from strop.formats.onnx.writer import write
from strop.graph import RunError
from tests.onnx_format import cases
from tests.onnx_format.support import assert_alike, check, f32, load, model, normal, one_node, oracle
from tests.support import relative_rms


@pytest.mark.parametrize("case", cases.STANDARD + cases.MICROSOFT, ids=lambda case: case[0].split(".")[-1])
def test_an_operator_agrees_with_onnx_runtime_before_and_after_writing(case):
    kind, inputs, options = case
    data, feeds = one_node(kind, inputs, **options)
    steps, expected = int(".Q" in f".{kind}"), oracle(data, feeds)
    assert_alike(load(data).run(feeds).values(), expected, steps)
    if kind != "MaxRoiPool":
        written = write(strop.read(data))
        assert_alike(oracle(written, feeds), expected, steps)
        assert_alike(load(written).run(feeds).values(), expected, steps)


@given(
    size=st.integers(4, 9),
    taps=st.integers(1, 4),
    stride=st.integers(1, 3),
    pads=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    ceil=st.integers(0, 1),
    kind=st.sampled_from(["MaxPool", "AveragePool <count_include_pad=1", "AveragePool", "LpPool"]),
)
def test_pools_over_a_free_size(size, taps, stride, pads, ceil, kind):
    assume(max(pads) < taps)
    head = f"{kind}, " if "<" in kind else f"{kind} <"
    attributes = f"kernel_shape=[{taps}], strides=[{stride}], pads={list(pads)}, ceil_mode={ceil}"
    data = model(f"(float[1,2,n] x) => (float[1,2,m] y) {{ y = {head}{attributes}> (x) }}")
    feeds = {"x": normal(1, 2, size)}
    check(data, feeds)
    assert_alike(oracle(write(strop.read(data)), feeds), oracle(data, feeds))


@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([-3, -1, 1, 2]))
def test_slices_whose_ends_are_data(start, end, step):
    text = "(float[n] x, int64[1] a, int64[1] b) => (float[m] y) { y = Slice(x, a, b, axes, steps) }"
    data, feeds = model(text, axes=[0], steps=[step]), {"x": normal(6), "a": np.array([start]), "b": np.array([end])}
    check(data, feeds)
    assert_alike(oracle(write(strop.read(data)), feeds), oracle(data, feeds))


def test_dynamic_quantize_lstm():
    weights, scales, zeros = (normal(1, n, 24, dtype="i1") // 2 for n in (5, 6)), f32([0.01]), np.zeros(1, "i1")
    inputs = [cases.SEQUENCE, *weights, normal(1, 48), *[None] * 4, scales, zeros, scales, zeros]
    data, feeds = one_node("com.microsoft.DynamicQuantizeLSTM", inputs, outputs=3, hidden_size=6)
    # Each sequence's state is rounded on its own grid here and the batch's on one there, so they differ by 8-bit noise.
    for actual, expected in zip(load(data).run(feeds).values(), oracle(data, feeds), strict=True):
        assert relative_rms(actual, expected) < 2e-2


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("dtype", "per_channel"), [("i1", False), ("i1", True), ("u1", False), ("u1", True)])
def test_dynamic_quantize_lstm_rounds_one_sequence_as_onnx_runtime_does(backend, dtype, per_channel):
    shape = (2, 24) if per_channel else (2,)
    weights = [normal(2, n, 24, dtype=dtype) // 2 for n in (5, 6)]
    scales, zeros = np.abs(normal(*shape)) / 100 + f32(0.001), np.full(shape, 64 * (dtype == "u1"), dtype)
    inputs = [normal(7, 1, 5), *weights, normal(2, 48), *[None] * 4, scales, zeros, scales / 2, zeros]
    data, feeds = one_node("com.microsoft.DynamicQuantizeLSTM", inputs, 3, hidden_size=6, direction="bidirectional")
    assert_alike(load(data, [backend]).run(feeds).values(), oracle(data, feeds))


def test_four_bit_codes():
    text = """(float[2,4] x) => (float[2,4] y) {
        weights = DequantizeLinear <axis=1, block_size=2> (w, scales)
        codes = QuantizeLinear(x, scale, zero)
        rounded = DequantizeLinear(codes, scale, zero)
        y = Mul(rounded, weights) }"""
    codes = {"w": np.array([[1, -8, 7, 0], [3, -2, 5, -1]], ml_dtypes.int4), "zero": np.array(1, ml_dtypes.int4)}
    check(model(text, scales=f32([1, 2], [3, 4]), scale=f32(0.1), **codes), {"x": normal(2, 4)})


def test_the_phase_of_zero_is_zero():
    text = """(float[4] b, float[4] a) => (float[4] y) { ratio = Div(b, a) angle = Atan(ratio) up = Add(angle, pi)
        down = Sub(angle, pi) above = Greater(b, zero) turned = Where(above, up, down) left = Less(a, zero)
        y = Where(left, turned, angle) }"""
    b, a = f32(0, 1, -1, 2), f32(0, -2, -1, 0)
    np.testing.assert_allclose(load(model(text, pi=f32(np.pi), zero=f32(0)))(b, a), np.arctan2(b, a), rtol=1e-6)


def test_random_numbers_follow_their_distributions():
    text = """(float[4000] p) => (float[4000] a, float[4000] b, float[4000] c, int32[1,4000] d) {
        a = RandomNormalLike <mean=2.0, scale=3.0, seed=1.0> (p)
        b = RandomUniform <low=1.0, high=5.0, shape=[4000], seed=2.0> ()
        c = Bernoulli <seed=3.0> (p)
        d = Multinomial <sample_size=4000, seed=4.0> (logits) }"""
    a, b, c, d = load(model(text, logits=np.log(f32([[1, 0.001, 3]]))))(np.full(4000, 0.2, "f"))
    measured = [a.mean(), a.std(), b.min(), b.max(), c.mean(), (d == 2).mean()]
    np.testing.assert_allclose(measured, [2, 3, 1, 5, 0.2, 0.75], rtol=0.1)


PADDED = "padded = Pad(x, pads, fill)"
AROUND = {"pads": [0, 0, 1, 1, 0, 0, 1, 1], "fill": f32(0)}
SQUARE, NAN, INF = "kernel_shape=[2,2], strides=[2,2]", np.nan, np.inf
UNIT = {"one": f32(1), "four": f32(4), "zero": np.int8(0)}
PITFALLS = {
    "pad before max": (f"{PADDED} y = MaxPool <{SQUARE}> (padded)", -f32([[[[1, 2], [3, 4]]]]), AROUND, [0] * 4),
    "pad before mean": (
        f"{PADDED} y = AveragePool <{SQUARE}> (padded)",
        f32([[[[4, 8], [12, 16]]]]),
        AROUND,
        [1, 2, 3, 4],
    ),
    "pad's value": (
        f"{PADDED} y = Conv(padded, w)",
        f32([[[[1]]]]),
        AROUND | {"fill": f32(5), "w": np.ones((1, 1, 3, 3), "f")},
        [41],
    ),
    "wide sums": (
        "y = MatMulInteger(x, w)",
        np.full((1, 64), 255, "u1"),
        {"w": np.full((64, 1), 127, "i1")},
        [2072640],
    ),
    "requantized ties": (
        "y = QLinearConv(x, one, zero, w, one, zero, four, zero)",
        np.int8([[[[1, 2, 5, 10, -2, -10]]]]),
        UNIT | {"w": np.ones((1, 1, 1, 1), "i1")},
        [0, 0, 1, 2, 0, -2],
    ),
    "zero point after rounding": (
        "y = QuantizeLinear(x, scale, zero)",
        f32(1, 3, 5, -1, -3, 600),
        {"scale": f32(2), "zero": np.int8(1)},
        [1, 3, 3, 1, -1, 127],
    ),
    "round": ("y = Round(x)", f32(0.5, 1.5, 2.5, -2.5), {}, [0, 2, 2, -2]),
    "clamped index": (
        'y = Resize <nearest_mode="floor"> (x, , , size)',
        f32(1, 2, 3),
        {"size": [6]},
        [1, 1, 1, 2, 2, 3],
    ),
    "half pixel": ('y = Resize <mode="linear"> (x, , , size)', f32([[[[0, 4]]]]), {"size": [1, 1, 1, 4]}, [0, 1, 3, 4]),
    "overhang": (
        "y = AveragePool <kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1, count_include_pad=1> (x)",
        f32([[[3, 6, 9, 12]]]),
        {},
        [3, 9, 6],
    ),
    "dilation": (
        "y = Conv <dilations=[4,4]> (x, w)",
        np.arange(25, dtype="f").reshape(1, 1, 5, 5),
        {"w": np.ones((1, 1, 2, 2), "f")},
        [48],
    ),
    "pool's accumulator": (
        "y = com.microsoft.QLinearGlobalAveragePool(x, one, zero, one, zero)",
        np.full((1, 1, 33, 33), 255, "u1"),
        UNIT | {"zero": np.uint8(0)},
        [255],
    ),
    "relu of nan": ("y = Relu(x)", f32(NAN, INF, -INF, 1), {}, [NAN, INF, 0, 1]),
    "max of -inf": (f"y = MaxPool <{SQUARE}> (x)", np.full((1, 1, 2, 2), -INF, "f"), {}, [-INF]),
    "precision": ("y = MatMul(x, w)", np.full((1, 64), 1 + 2**-12, "f"), {"w": np.ones((64, 2), "f")}, [64.015625] * 2),
    "suppressed boxes": (
        "y = NonMaxSuppression(x, scores, limit, overlap)",
        f32([[[0, 0, 1, 2], [0, 1, 1, 3], [0, 2, 1, 4]]]),
        {"scores": f32([[[3, 2, 1]]]), "limit": [3], "overlap": f32([0.3])},
        [0, 0, 0, 0, 0, 2],
    ),
    "division": ("y = Div(x, by)", np.int32([7, -(2**31)]), {"by": np.int32([0, -1])}, [0, -(2**31)]),
}


@pytest.mark.parametrize("backends", [("reference",), ("cpu", "reference")], ids=lambda backends: backends[0])
@pytest.mark.parametrize("name", PITFALLS)
def test_values_that_other_engines_got_wrong(name, backends):
    nodes, x, constants, expected = PITFALLS[name]
    declared = f"{'float' if x.dtype.kind == 'f' else x.dtype}{list(x.shape)}"
    y = load(model(f"({declared} x) => (y) {{ {nodes} }}", **constants), backends)(x)
    np.testing.assert_array_equal(y.ravel(), expected)


def test_a_bad_index_names_its_layer():
    data, feeds = one_node("Gather", [f32(1, 2, 3), [1_000_000]], fed=2)
    with pytest.raises(RunError, match=r"'layer'.*index"):
        load(data, ("cpu", "reference")).run(feeds)
