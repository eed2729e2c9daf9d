"""Spellings found in models that PyTorch exports."""

import pytest

import strop
from strop.graph.dims import symbol, typical
from tests.onnx_format.support import assert_alike, check, model, normal, oracle


def kinds(data):
    return {node.op.name for node in strop.read(data).nodes}


def test_a_huge_overhanging_window_is_a_global_pool():
    data = model("""(float[n, 3, h, w] x) => (y) {
        small = MaxPool<kernel_shape = [1, 1], strides = [32, 32]>(x)
        y = AveragePool<kernel_shape = [640, 640], strides = [640, 640], ceil_mode = 1, count_include_pad = 1>(small)
    }""")
    assert "AveragePool" not in kinds(data)
    check(data, {"x": normal(2, 3, 70, 100)}, {"x": normal(1, 3, 5, 5)})


def test_a_quotient_of_sizes_that_may_be_negative_is_known_before_the_call():
    data = model(
        """(float[n] x) => (y) {
            n = Size(x)
            rest = Sub(n, window)
            steps = Div(rest, stride)
            count = Add(steps, window)
            y = Range(zero, count, one)
        }""",
        window=5,
        stride=2,
        zero=0,
        one=1,
    )
    assert "BindSizes" not in kinds(data)
    check(data, *({"x": normal(length)} for length in (1, 2, 4, 5, 8, 9)))


def test_kernels_expect_several_frames_of_audio_and_the_usual_image():
    assert typical((symbol("samples") - 400) // 320 + 1) > 8
    assert typical(symbol("height") // 32) == 8


def test_free_channels_are_settled_by_the_first_weights():
    source = model("(float[n, channels, h, w] x) => (y) { y = Conv(x, weights) }", weights=normal(4, 3, 2, 2))
    loaded, feeds = strop.load(source), {"x": normal(2, 3, 5, 6)}
    assert {step.backend for step in loaded.explain()} == {"cpu"}
    assert_alike(loaded.run(feeds).values(), oracle(source, feeds))
    with pytest.raises(strop.StropError, match="channels"):
        loaded(normal(2, 4, 5, 6))
