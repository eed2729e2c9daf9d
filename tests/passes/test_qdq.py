"""Graphs of quantizations and dequantizations around float layers become graphs on quantized types."""

import numpy as np
import pytest

from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.quantize import dequantize, integer_matmul, quantize
from strop.ops.resize import resize_image
from strop.passes import optimize
from tests.passes.rewriting import checked, names, qdq, quantized, weights

SCALE = 0.0313
WEIGHT_SCALES = np.float32([0.011, 0.013, 0.007, 0.009])


def _weights(g, *shape, axis=0):
    scales = g.constant(WEIGHT_SCALES)
    return dequantize(g, quantize(g, weights(g, *shape), scales, dtype=np.int8, axis=axis), scales, axis=axis)


def _bias(g):
    return dequantize(g, g.constant([900, -700, 31, 0], np.int32), g.constant(WEIGHT_SCALES * SCALE), axis=0)


def _channels_first_conv(g, x):
    w = g.move_axis(_weights(g, 4, 4, 3, 3), 1, -1)
    return g.move_axis(g.conv(g.move_axis(x, 1, -1), w, _bias(g)), -1, 1)


LAYERS = {
    "conv": (lambda g, x: g.conv(x, _weights(g, 4, 3, 3, 4), _bias(g), padding="same"), ["Conv"]),
    "channels first": (lambda g, x: g.relu(_channels_first_conv(g, x)), ["Transpose", "Conv", "Clip", "Transpose"]),
    "padded": (lambda g, x: g.conv(g.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), _weights(g, 4, 3, 3, 4)), ["Conv"]),
    "transposed": (lambda g, x: g.conv(x, _weights(g, 4, 2, 2, 4), strides=2, transposed=True), ["ConvTranspose"]),
    "dense": (lambda g, x: g.add(g.matmul(x, _weights(g, 4, 4, axis=1)), _bias(g)), ["MatMul"]),
    "add": (lambda g, x: g.clip(g.add(x, qdq(g, weights(g, 4), 0.02)), 0, 6), ["Add", "Clip"]),
    "sigmoid": (lambda g, x: g.elementwise("sigmoid", x), ["Sigmoid"]),
    "max pool": (lambda g, x: g.pool("max", x, 2), ["MaxPool"]),
    "average": (lambda g, x: g.pool("average", x, 3, padding="same"), ["AveragePool"]),
    "mean": (lambda g, x: g.reduce("mean", x, (1, 2)), ["ReduceMean"]),
    "softmax": (lambda g, x: g.softmax(x), ["Softmax"]),
    "resize": (lambda g, x: resize_image(g, x, (7, 9), "linear"), ["Resize"]),
    "concat": (lambda g, x: g.concat([x, qdq(g, weights(g, 2, 4, 4, 4), 0.02)], 3), ["Identity", "Concat"]),
    "gather": (lambda g, x: g.gather(x, g.constant([2, 0, 1]), 1), ["Gather", "Identity"]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_no_float_tensor_remains(name):
    g = Builder()
    build, expected = LAYERS[name]
    x = dequantize(g, g.input("x", (2, 4, 4, 4), np.uint8), g.constant(SCALE), g.constant(120, np.uint8))
    graph = checked(g, quantize(g, build(g, x), g.constant(0.107), g.constant(-20, np.int8)), steps=1)
    assert names(graph) == expected
    assert all(node.output.dtype.itemsize == 1 for node in graph.nodes)


def test_every_rounding_stays():
    g = Builder()
    y = qdq(g, qdq(g, qdq(g, g.input("x", (200,)), 0.37), 0.011), 0.011)
    assert names(checked(g, y, tolerance=0)) == ["Identity"] * 3


def test_a_relu_that_the_type_already_does_goes():
    g = Builder()
    x = qdq(g, g.input("x", (3, 4)), SCALE)
    y = quantize(g, g.relu(g.matmul(x, _weights(g, 4, 4, axis=1))), g.constant(0.05), g.constant(0, np.uint8))
    assert names(checked(g, y, steps=1)) == ["Identity", "MatMul"]


def test_a_float_result_keeps_its_float_bias():
    g = Builder()
    y = g.matmul(qdq(g, g.input("x", (3, 4)), SCALE), _weights(g, 4, 4, axis=1), weights(g, 4))
    assert names(checked(g, y, tolerance=1e-6)) == ["Identity", "MatMul", "Add"]


def test_scales_along_the_summed_axis_stay_float():
    g = Builder()
    graph = checked(g, g.matmul(qdq(g, g.input("x", (3, 4)), SCALE), _weights(g, 4, 4, axis=0)))
    assert graph.nodes[-1].inputs[1].dtype == np.float32


def test_quantized_weights_of_a_float_layer_become_floats():
    g = Builder()
    assert names(checked(g, g.mul(g.conv(g.input("x", (1, 4, 4, 4)), _weights(g, 4, 3, 3, 4)), 3))) == ["Conv"]


def test_a_fill_between_two_codes_stays_exact():
    g = Builder()
    checked(g, g.pad(qdq(g, g.input("x", (3,)), 0.5), [(1, 1)], fill=0.2), tolerance=0)


def test_nan_is_clipped_before_it_is_quantized():
    g = Builder()
    y = g.convert(g.clip(g.elementwise("sqrt", g.input("x", (9,))), 0.5, 1), quantized(0.1))
    assert 0 in evaluate_graph(checked(g, y), [np.full(9, -1, np.float32)])[0]


def test_a_constant_zero_point_becomes_a_bias():
    g = Builder()
    w = g.cast(g.mul(weights(g, 6, 3), 40), np.int8)
    assert names(checked(g, integer_matmul(g, g.input("x", (2, 6), np.uint8), w, g.constant(9, np.uint8)))) == [
        "MatMul"
    ]


@pytest.mark.parametrize(("bias_scale", "expected"), [(2.0**-6, ["MatMul"]), (2.0**-10, ["MatMul", "Add"])])
def test_a_bias_with_a_scale_of_its_own_is_never_rounded(bias_scale, expected):
    g = Builder()
    x = dequantize(g, g.input("x", (200, 4), np.int8), g.constant(2.0**-3))
    y = g.matmul(x, qdq(g, weights(g, 4, 8), 2.0**-5), qdq(g, g.mul(weights(g, 8), 0.03), bias_scale))
    assert names(checked(g, quantize(g, y, g.constant(0.25), dtype=np.int8))) == expected


def test_a_float_bias_is_added_after_the_integer_sum():
    g = Builder()
    y = g.conv(qdq(g, g.input("x", (2, 4, 4, 4)), SCALE), _weights(g, 4, 3, 3, 4), weights(g, 4))
    graph = checked(g, quantize(g, y, g.constant(0.107), dtype=np.int8), steps=1)
    assert names(graph) == names(optimize(graph)) == ["Identity", "Conv", "Add", "Identity"]
