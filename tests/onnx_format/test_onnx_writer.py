"""Graphs from the `Builder`, written as ONNX, run by ONNX Runtime and read back."""

from collections import Counter

import numpy as np
import onnx
import pytest

import strop
from strop.formats.onnx.writer import write
from strop.graph import Encoding, Quantization, UnsupportedError
from strop.ops.custom import custom
from strop.ops.functions import FUNCTIONS
from strop.ops.indexing import Cumulative
from strop.ops.resize import resize_image
from tests.onnx_format.support import assert_alike, load, normal, oracle


def check(g, outputs, feeds, steps=0):
    graph = g.build(outputs)
    data, expected = write(graph), strop.compile(graph, backends=["reference"]).run(feeds).values()
    onnx.checker.check_model(data, full_check=True)
    assert_alike(oracle(data, feeds), expected, steps)
    assert_alike(load(data).run(feeds).values(), expected)
    return data


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint32])
def test_every_function(dtype):
    g, outputs = strop.Builder(), {}
    x, y = g.input("x", ["n", 3], dtype), g.input("y", [3], dtype)
    domains = {"f": ("real", "number", "any"), "i": ("number", "bits", "any"), "u": ("bits",)}[np.dtype(dtype).kind]
    parameters = {"clip": (-1, 2), "leaky_relu": (0.1,), "elu": (0.5,), "hard_sigmoid": (0.2, 0.4)}
    for name, function in FUNCTIONS.items():
        if function.domain in domains and not (dtype == np.int8 and name == "pow"):
            operands = (g.elementwise("less", x, y), x, y) if name == "where" else (x, y)[: function.arity]
            outputs[name] = g.elementwise(name, *operands, parameters=parameters.get(name, ()))
    check(g, outputs, {"x": normal(5, 3, dtype=dtype), "y": np.array([3, 7 if dtype == np.uint32 else -2, 1], dtype)})


LAYERS = {
    "same conv": lambda g, x: g.conv(x, g.constant(normal(4, 3, 3, 2)), strides=2, padding="same", groups=2),
    "same pools": lambda g, x: g.add(*(g.pool(f, x, 3, strides=2, padding="same") for f in ("max", "average"))),
    "overhanging deconv": lambda g, x: g.conv(
        x, g.constant(normal(2, 2, 2, 4)), g.constant(normal(2)), strides=3, padding=[(1, -2), (0, 1)], transposed=True
    ),
    "nearest": lambda g, x: resize_image(g, x, (x.shape[1] + 7, 4), "nearest", half_pixel=True),
    "bilinear": lambda g, x: resize_image(g, x, (9, x.shape[2] * 2), "linear", align_corners=True),
    "symmetric pad": lambda g, x: g.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)], "symmetric"),
    "reversal": lambda g, x: g.slice(x, {1: (None, None, -1), 2: (-2, 0, -2)}),
    "norms": lambda g, x: g.normalize(g.normalize(g.softmax(x, 1, beta=2.0), (1, 2)), -1, centre=False),
    "flatten": lambda g, x: g.arg_reduce("max", g.reshape(g.transpose(x, (0, 2, 3, 1)), [2, -1]), 1),
    "half": lambda g, x: g.mul(g.cast(x, np.float16), g.constant(normal(4), np.float16)),
}


@pytest.mark.parametrize("shape", [(2, 7, 6, 4), (2, "height", "width", 4)], ids=["fixed", "free"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, shape):
    g = strop.Builder()
    check(g, LAYERS[name](g, g.input("x", shape)), {"x": normal(2, 7, 6, 4)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_quantized_network_runs_as_integer_kernels(dtype, tmp_path):
    g, middle = strop.Builder(), 128 if dtype == np.uint8 else 0

    def stored(scale):
        return Encoding(dtype, Quantization(scale, middle + 3))

    def weights(*shape):
        return g.constant(normal(*shape, dtype="i1"), None, Quantization(np.linspace(0.002, 0.004, shape[0]), 0, 0))

    x = g.input("x", ["batch", 8, 8, 3], dtype, stored(0.02).quantization)
    first = g.conv(x, weights(8, 3, 3, 3), g.constant(normal(8)), strides=2, padding="same", out=stored(0.05))
    second = g.conv(first, weights(8, 3, 3, 1), padding="same", groups=8, out=stored(0.05))
    pooled = g.reduce("mean", g.add(first, second, out=stored(0.08)), (1, 2), out=stored(0.02))
    y = g.matmul(pooled, g.transpose(weights(5, 8), (1, 0)), g.constant(normal(5)), out=stored(0.03))
    feeds = {"x": normal(2, 8, 8, 3, dtype=dtype)}
    data = check(g, y, feeds, steps=1)
    assert Counter(node.op_type for node in onnx.load_from_string(data).graph.node)["Transpose"] == 1
    oracle(data, feeds, tmp_path / "fused.onnx")
    fused = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (2, 1, 1)


def test_every_layer_that_onnx_cannot_hold_is_named():
    g = strop.Builder()
    x = g.input("x", [3], np.int32)
    with g.layer("first"):
        (x,) = custom(g, "Mystery", [x])
    with g.layer("second"):
        x = g.apply(Cumulative("prod", 0), x)
    with pytest.raises(UnsupportedError, match=r"Mystery \(in 'first'\).*product.*'second'"):
        write(g.build(x))
