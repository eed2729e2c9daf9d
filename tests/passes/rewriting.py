"""Comparing a graph's reference results before and after it is optimized."""

import numpy as np

from strop.graph import Encoding, Quantization
from strop.graph.dims import evaluate
from strop.graph.evaluate import evaluate_graph
from strop.graph.verify import verify
from strop.ops.quantize import dequantize, quantize
from strop.passes import optimize
from tests.support import random_array

SIZES = {"n": 2, "h": 6, "w": 8, "t": 5}


def weights(g, *shape):
    return g.constant(np.random.default_rng([len(g.nodes), *shape]).standard_normal(shape).astype(np.float32))


def quantized(scale, zero_point=0, dtype=np.int8):
    return Encoding(dtype, Quantization(scale, zero_point))


def qdq(g, x, scale, zero_point=0, dtype=np.int8):
    """A quantization and a dequantization, as an ONNX file has them."""
    operands = g.constant(scale), g.constant(zero_point, dtype)
    return dequantize(g, quantize(g, x, *operands), *operands)


def channels_first_conv(g, x, channels, window=3, **options):
    w = weights(g, channels, window, window, x.shape[1])
    return g.move_axis(g.conv(g.move_axis(x, 1, -1), w, **{"padding": "same", **options}), -1, 1)


def feeds_for(graph):
    rng = np.random.default_rng(0)
    return [random_array(rng, [evaluate(size, SIZES) for size in x.shape], x.dtype) for x in graph.sources]


def names(graph):
    """The operators that cost time, in order."""
    return [node.op.name for node in graph.nodes if node.op.name not in ("Reshape", "Reinterpret")]


def checked(g, outputs, *, steps=0, tolerance=2e-5, feeds=None):
    """The optimized graph, once it has given the same results: integers within `steps`, floats within `tolerance`."""
    graph = g.build(outputs)
    feeds = feeds_for(graph) if feeds is None else feeds
    optimized = optimize(graph)
    verify(optimized)
    assert list(optimized.outputs) == list(graph.outputs)
    for actual, expected in zip(evaluate_graph(optimized, feeds), evaluate_graph(graph, feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        size = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=1e-3)
        limit = steps if expected.dtype.kind in "biu" else tolerance * size
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=limit)
    return optimized
