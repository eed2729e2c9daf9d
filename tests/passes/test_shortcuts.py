"""Work that is done on a smaller tensor, or once instead of several times."""

import numpy as np
import pytest

from strop.ops import Builder
from strop.ops.indexing import nonzero
from strop.ops.rearrange import one_hot
from strop.ops.resize import Resize, resize_image
from tests.passes.rewriting import checked, names, weights


def test_a_one_hot_product_and_its_activation_are_a_lookup():
    g = Builder()
    indices = g.input("indices", ("t", 1), np.int32)
    hot = g.cast(g.elementwise("equal", indices, g.iota(3, np.int32)), np.float32)
    y = g.elementwise("gelu", g.mul(g.matmul(hot, weights(g, 3, 4), weights(g, 4)), weights(g, 1, 4)))
    assert names(checked(g, y, feeds=[np.int32([[0], [2], [-1], [3], [99]])]))[-2:] == ["Where", "Gather"]


@pytest.mark.parametrize(("off", "last"), [(0, "Gather"), (0.1, "MatMul")])
def test_the_one_hot_operator(off, last):
    g = Builder()
    hot = one_hot(g, g.input("indices", (4,), np.int64), 3, g.constant(1.0), g.constant(float(off)))
    assert names(checked(g, g.matmul(hot, weights(g, 3, 4)), feeds=[np.array([1, 0, 3, -2])]))[-1] == last


def test_an_operand_per_position_stays_outside_the_table():
    g = Builder()
    y = g.add(g.gather(weights(g, 3, 4), g.input("indices", (3,), np.int64)), weights(g, 3, 4))
    assert names(checked(g, y, feeds=[np.array([2, 2, 0])])) == ["Gather", "Add"]


@pytest.mark.parametrize(
    ("resize", "expected"),
    [
        (Resize((7, 9), "cubic"), ["Conv", "Resize"]),
        (Resize((7, 9)), ["Conv", "Resize"]),
        (Resize((2, 2), "linear"), ["Resize", "Conv"]),
        (Resize((7, 9), "linear", "tf_crop_and_resize", region=((-1, 2),) * 2, outside=3), ["Resize", "Conv"]),
    ],
)
def test_channels_are_mixed_before_enlarging(resize, expected):
    g = Builder()
    y = g.conv(g.apply(resize, g.input("x", (2, 3, 4, 5))), weights(g, 2, 1, 1, 5), weights(g, 2))
    assert names(checked(g, y)) == expected


def test_pooled_channels_are_mixed_once():
    g = Builder()
    x = g.input("x", ("n", "h", "w", 3))
    pooled = resize_image(g, g.reduce("mean", x, (1, 2), keepdims=True), x.shape[1:3], "linear")
    y = g.conv(g.concat([x, pooled, g.relu(x)], -1), weights(g, 2, 1, 1, 9), weights(g, 2))
    assert names(checked(g, y)) == ["ReduceMean", "Clip", "Concat", "Conv", "Conv", "Add"]


def test_the_same_count_is_taken_once():
    g = Builder()
    positive = g.elementwise("greater", g.input("x", (9,)), 0)
    graph = checked(g, g.add(nonzero(g, positive), g.mul(nonzero(g, positive), 2)))
    assert (names(graph).count("NonZero"), graph.conditions) == (1, [])


@pytest.mark.parametrize(("function", "last"), [("mean", "Add"), ("sum", "Add"), ("max", "ReduceMax")])
def test_a_sum_that_is_only_averaged_is_never_stored(function, last):
    g = Builder()
    total = g.add(g.input("x", ("n", 40, 3)), g.input("y", ("n", 40, 3)))
    assert names(checked(g, g.reduce(function, total, 1, keepdims=True)))[-1] == last


@pytest.mark.parametrize(
    ("resize", "expected"),
    [
        (Resize((6, 8), "linear"), ["ReduceMean"]),
        (Resize((9, 8)), ["ReduceMean"]),
        (Resize((7, 8)), ["Resize", "ReduceMean"]),
        (Resize((6, 8), "linear", "align_corners"), ["Resize", "ReduceMean"]),
    ],
)
def test_the_mean_of_an_evenly_enlarged_image_is_that_of_the_small_one(resize, expected):
    g = Builder()
    assert names(checked(g, g.reduce("mean", g.apply(resize, g.input("x", (2, 3, 4, 5))), (1, 2)))) == expected


@pytest.mark.parametrize(("channels", "first"), [(8, "ReduceMean"), (3, "Conv")])
def test_a_mean_goes_before_a_widening_layer(channels, first):
    g = Builder()
    wide = g.conv(g.input("x", ("n", 3, 4, 4)), weights(g, channels, 1, 1, 4), weights(g, channels))
    assert names(checked(g, g.reduce("mean", wide, (1, 2))))[0] == first


def test_a_resize_takes_the_sizes_that_it_is_assumed_to_have():
    g = Builder()
    x = g.input("x", (1, "h", 2, 3))
    small = g.slice(x, {1: (None, None, 2)})
    graph = checked(g, g.add(g.apply(Resize((2 * small.shape[1], 2)), small), x))
    assert graph.nodes[-2].output.shape == graph.nodes[-1].output.shape
    assert graph.conditions  # An odd height still does not fit.
