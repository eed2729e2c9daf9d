"""Channels that no result depends on are dropped, and results stay as they were."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from strop.graph import Quantization
from strop.graph.evaluate import evaluate_graph
from strop.graph.verify import verify
from strop.ops import Builder
from strop.passes.idle import drop_idle_channels
from tests.passes.rewriting import feeds_for, quantized


class Sparse:
    """Builds layers whose weights are zero on many channels."""

    def __init__(self, seed, is_quantized):
        self.g, self.rng, self.is_quantized = Builder(), np.random.default_rng(seed), is_quantized

    def out(self):
        return quantized(self.rng.uniform(0.02, 0.04), int(self.rng.integers(-20, 20))) if self.is_quantized else None

    def input(self):
        return self.g.input("x", ("n", 4, 5, 3), *((np.int8, Quantization(0.03, 5)) if self.is_quantized else ()))

    def conv(self, x, channels, taps=1, groups=1, outputs=None, inputs=None, bias=None):
        shape = (channels, taps, taps, x.shape[-1] // groups)
        outputs = self.rng.random(channels) < self.rng.choice([0.3, 1]) if outputs is None else outputs
        inputs = self.rng.random(shape[-1]) < self.rng.choice([0.3, 1]) if inputs is None else inputs
        codes = self.rng.integers(-60, 60, shape) * np.reshape(outputs, (-1, 1, 1, 1)) * (inputs | (groups > 1))
        bias = self.rng.uniform(-2, 1, channels) if bias is None else np.full(channels, bias)
        if self.is_quantized:
            scales = self.rng.uniform(0.003, 0.006, channels)
            unit = Quantization(scales * x.quantization.scale, 0, 0)
            w = self.g.constant(codes + 128, np.uint8, Quantization(scales, 128, 0))
            operands = w, self.g.constant(np.rint(bias / unit.scale), np.int32, unit)
        else:
            operands = self.g.constant(codes / 200, np.float32), self.g.constant(bias, np.float32)
        return self.g.conv(x, *operands, padding="same", groups=groups, out=self.out())

    def layer(self, x):
        g, channels = self.g, x.shape[-1]
        match self.rng.integers(8):
            case 0:
                return self.conv(x, channels, 3, groups=channels)
            case 1:
                return g.add(x, self.conv(g.relu(self.conv(x, 48, 3)), channels), out=self.out())
            case 2:
                return g.mul(
                    x, self.conv(g.reduce("mean", x, (1, 2), keepdims=True, out=self.out()), channels), out=self.out()
                )
            case 3:
                return g.pool("max", x, 3, padding="same", out=self.out())
            case 4:
                shifts = self.rng.integers(-1, 2, channels)
                shift = g.constant(shifts, np.int8, Quantization(0.5)) if self.is_quantized else shifts.astype("f")
                return g.add(x, shift, out=self.out())
            case 5:
                return g.softmax(x, out=self.out())
        return g.relu(self.conv(x, int(self.rng.choice([20, 64, 70]))))


def dropped(graph):
    smaller, feeds = graph.copy(), feeds_for(graph)
    drop_idle_channels(smaller)
    verify(smaller)
    for actual, expected in zip(evaluate_graph(smaller, feeds), evaluate_graph(graph, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
    return smaller


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_results_stay_the_same(seed, is_quantized):
    sparse = Sparse(seed, is_quantized)
    x = sparse.conv(sparse.input(), 64)
    for _ in range(6):
        x = sparse.layer(x)
    dropped(sparse.g.build(sparse.conv(x, 5)))


def block(is_quantized, bias):
    """Of 64 channels, the first 40 have weights and the last 50 are read."""
    sparse, numbers = Sparse(0, is_quantized), np.arange(64)
    x = sparse.g.relu(sparse.conv(sparse.input(), 64, outputs=numbers < 40, inputs=True, bias=bias))
    x.name = "wide"
    return sparse.g.build(sparse.conv(x, 5, 3, outputs=True, inputs=numbers >= 14))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("bias", "channels"), [(-0.5, 32), (0.5, 64)])
def test_channels_go_if_they_are_zero_or_unread(is_quantized, bias, channels):
    assert dropped(block(is_quantized, bias)).nodes[0].output.shape[-1] == channels


def test_a_watched_tensor_keeps_its_channels():
    graph, seen = block(False, -0.5), {}
    strop.compile(graph, debug=lambda name, array: seen.update({name: array.shape}))(*feeds_for(graph))
    assert seen["wide"] == (2, 4, 5, 64)


def test_channels_stay_beside_a_tensor_whose_channels_are_free():
    sparse = Sparse(0, False)
    g, x = sparse.g, sparse.conv(sparse.input(), 64)
    graph = g.build(sparse.conv(g.add(x, g.input("shift", ("channels",))), 5, outputs=True, inputs=np.arange(64) >= 40))
    arrays = [sparse.rng.standard_normal(shape, np.float32) for shape in ((2, 4, 5, 3), 64)]
    np.testing.assert_allclose(strop.compile(graph)(*arrays), evaluate_graph(graph, arrays)[0], atol=1e-5)
