"""Scales, shifts and padding folded into layers."""

import numpy as np
import pytest

from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.resize import resize_image
from tests.passes.rewriting import checked, names, quantized, weights

ALL_ROUND = [(0, 0), (1, 1), (1, 1), (0, 0)]
LAYERS = {
    "conv": lambda g, x: g.conv(x, weights(g, 4, 2, 3, 4), weights(g, 4)),
    "grouped": lambda g, x: g.conv(x, weights(g, 6, 2, 2, 2), groups=2),
    "depthwise": lambda g, x: g.conv(x, weights(g, 8, 3, 3, 1), groups=4),
    "matmul": lambda g, x: g.matmul(x, weights(g, 4, 3)),
    "padded": lambda g, x: g.conv(x, weights(g, 4, 3, 3, 4), padding="same"),
    "transposed": lambda g, x: g.conv(x, weights(g, 6, 3, 3, 2), strides=2, groups=2, transposed=True),
}


def _normalized(g, x):
    channels = x.shape[-1]
    return g.sub(weights(g, channels), g.div(g.sub(x, weights(g, 1, channels)), g.add(weights(g, channels), 5)))


@pytest.mark.parametrize("name", LAYERS)
def test_scales_and_shifts_fold_into_the_layer_before(name):
    g = Builder()
    assert len(names(checked(g, _normalized(g, LAYERS[name](g, g.input("x", ("n", 5, "w", 4))))))) == 1


@pytest.mark.parametrize("name", LAYERS)
def test_scales_fold_into_the_layer_after_and_shifts_where_there_is_no_padding(name):
    g = Builder()
    x = g.mul(g.add(g.input("x", (2, 5, 5, 4)), weights(g, 4)), weights(g, 4))
    assert names(checked(g, LAYERS[name](g, x)))[:-1] == (["Add"] if name in ("padded", "transposed") else [])


def test_a_scale_per_row_is_not_taken_for_one_per_channel():
    g = Builder()
    y = g.mul(g.matmul(g.input("x", (3, 3)), weights(g, 3, 3)), weights(g, 3, 1))
    assert names(checked(g, y)) == ["MatMul", "Mul"]


def test_chains_shrink_to_a_scale_and_a_shift():
    g = Builder()
    assert names(checked(g, _normalized(g, _normalized(g, g.input("x", (2, 4)))))) == ["Mul", "Add"]


def test_arithmetic_whose_last_bit_matters_stays():
    g = Builder()
    x = g.input("x", (300,))
    size = g.cast(g.elementwise("floor", g.div(g.mul(x, 3), 41)), np.int64)
    rounded = g.sub(g.add(g.mul(x, 0.3), 1.5 * 2**23), 1.5 * 2**23)
    checked(g, [size, rounded], tolerance=0, feeds=[np.arange(300, dtype=np.float32) * 41])


def test_an_infinite_scale_stays_out_of_weights():
    g = Builder()
    checked(g, g.div(g.matmul(g.input("x", (2, 3)), weights(g, 3, 2)), 0))


@pytest.mark.parametrize(
    ("data", "fill", "layer", "expected"),
    [
        ([-1, -2, -3, -4], 0, lambda g, x: g.pool("max", x, 2, strides=2), [0, 0, 0, 0]),
        ([4, 8, 12, 16], 0, lambda g, x: g.pool("average", x, 2, strides=2), [1, 2, 3, 4]),
        ([1], 5, lambda g, x: g.conv(x, g.constant(np.ones((1, 3, 3, 1), np.float32))), [41]),
    ],
)
def test_padding_keeps_its_value(data, fill, layer, expected):
    g, side = Builder(), int(len(data) ** 0.5)
    graph = checked(g, layer(g, g.pad(g.input("x", (1, side, side, 1)), ALL_ROUND, fill=fill)))
    assert evaluate_graph(graph, [np.float32(data).reshape(1, side, side, 1)])[0].ravel().tolist() == expected


WINDOWS = {
    "conv": (lambda g, x: LAYERS["padded"](g, g.pad(x, ALL_ROUND)), ["Conv"]),
    "channels": (lambda g, x: g.pool("average", g.pad(x, [(0, 0), (1, 1), (0, 0), (1, 0)]), 2), ["Pad", "AveragePool"]),
    "average": (lambda g, x: g.pool("average", g.pad(x, ALL_ROUND), 3, padding="same"), ["AveragePool"]),
    "lowest": (lambda g, x: g.pool("max", g.pad(x, ALL_ROUND, fill=-np.inf), 2), ["MaxPool"]),
    "relu": (lambda g, x: g.pool("max", g.pad(g.relu(x), ALL_ROUND), 3, strides=2), ["Clip", "MaxPool"]),
    "only padding": (lambda g, x: g.pool("max", g.pad(g.relu(x), ALL_ROUND), (1, 2)), ["Clip", "Pad", "MaxPool"]),
    "codes": (
        lambda g, x: g.pool("max", g.pad(g.convert(x, quantized(0.1, -128)), ALL_ROUND), 2),
        ["Identity", "MaxPool"],
    ),
    "crop": (lambda g, x: g.slice(LAYERS["padded"](g, x), {1: (1, None, 1), 2: (0, -1, 1)}), ["Conv"]),
    "deep crop": (lambda g, x: g.slice(LAYERS["padded"](g, x), {1: (2, None, 1)}), ["Conv", "Slice"]),
    "transposed crop": (lambda g, x: g.slice(LAYERS["transposed"](g, x), {1: (2, -1, 1)}), ["ConvTranspose"]),
    "global": (lambda g, x: g.pool("average", x, (5, 6)), ["ReduceMean"]),
    "one element": (lambda g, x: g.pool("max", x, 1), []),
    "subsample": (lambda g, x: g.pool("average", x, 1, strides=2), ["Slice"]),
    "same size": (lambda g, x: resize_image(g, x, (5, 6), "linear", half_pixel=True), []),
    "pointwise": (lambda g, x: g.conv(x, weights(g, 2, 1, 1, 4), transposed=True), ["Conv"]),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name):
    g = Builder()
    build, expected = WINDOWS[name]
    assert names(checked(g, build(g, g.input("x", ("n", 5, 6, 4))))) == expected
