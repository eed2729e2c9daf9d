"""Shuffles of channels, taken into the weights of convolutions."""

import numpy as np
import pytest

from strop.graph import Quantization
from strop.ops import Builder
from tests.passes.rewriting import channels_first_conv, checked, names, quantized, weights


def shuffled(g, x, groups, axis=1):
    split = g.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))
    return g.reshape(g.move_axis(split, axis, axis + 1), x.shape)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), ("n", 3, "h", "w")])
def test_shuffle_units_move_nothing_but_slices(shape):
    g = Builder()
    x = channels_first_conv(g, g.input("x", shape), 22)
    for _ in range(5):
        kept, changed = g.split(x, 1, (11, 11))
        x = shuffled(g, g.concat([kept, g.relu(channels_first_conv(g, changed, 11))], 1), 2)
    found = names(checked(g, channels_first_conv(g, g.relu(x), 4)))
    assert found.count("Transpose") == 2
    assert "Gather" not in found


def test_a_quantized_depthwise_layer_takes_its_scales_along():
    g, rng = Builder(), np.random.default_rng(0)
    x = shuffled(g, g.input("x", (1, 4, 4, 12), np.int8, Quantization(0.1)), 3, axis=3)
    for shape, groups in (((12, 3, 3, 1), 12), ((5, 1, 1, 12), 1)):
        scales = Quantization(rng.uniform(0.001, 0.003, shape[0]), 0, 0)
        w = g.constant(rng.integers(-127, 128, shape), np.int8, scales)
        x = g.conv(x, w, groups=groups, out=quantized(0.1))
    assert names(checked(g, x)) == ["Conv", "Conv"]


def test_a_shuffle_before_a_grouped_layer_stays_a_transposition():
    g = Builder()
    x = shuffled(g, g.input("x", (1, 4, 4, 12)), 3, axis=3)
    assert names(checked(g, g.conv(x, weights(g, 6, 1, 1, 4), groups=3))) == ["Transpose", "Conv"]


def test_a_pixel_shuffle_keeps_channels_together():
    g = Builder()
    x = g.relu(g.conv(g.input("x", (2, 3, 5, 4)), weights(g, 18, 1, 1, 4), weights(g, 18)))
    graph = checked(g, g.transpose(g.reshape(x, (2, 3, 5, 3, 2, 3)), (0, 1, 4, 2, 5, 3)))
    assert graph.nodes[-1].op.permutation == (0, 1, 3, 2, 4, 5)
