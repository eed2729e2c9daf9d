"""Transposes, reshapes and other moves."""

import numpy as np
import pytest

from strop.ops import Builder
from strop.ops.indexing import Cumulative
from strop.ops.rearrange import batch_to_space, space_to_batch
from tests.passes.rewriting import channels_first_conv, checked, names, quantized, weights


def _shuffle(g, x):
    n, _, h, w = x.shape
    return g.reshape(g.transpose(g.reshape(x, (n, 2, 3, h, w)), (0, 2, 1, 3, 4)), x.shape)


def _group_norm(g, x):
    return g.reshape(g.normalize(g.reshape(x, (x.shape[0], 2, -1))), x.shape)


def _exported_group_norm(g, x):
    """As PyTorch writes it: an instance normalization that scales by one, and then the true scales."""
    groups = g.normalize(g.reshape(x, (x.shape[0], 2, -1)))
    unchanged = g.add(g.mul(groups, np.ones((2, 1), np.float32)), np.zeros((2, 1), np.float32))
    return g.relu(g.mul(g.reshape(unchanged, x.shape), weights(g, 6, 1, 1)))


BETWEEN_CONVOLUTIONS = {
    "relu": lambda g, x: g.relu(x),
    "prelu": lambda g, x: g.elementwise("prelu", x, weights(g, 6, 1, 1)),
    "rows": lambda g, x: g.mul(x, g.input("rows", x.shape[2:])),
    "residual": lambda g, x: g.add(g.relu(channels_first_conv(g, x, 6)), x),
    "excite": lambda g, x: g.mul(x, channels_first_conv(g, g.reduce("mean", x, (2, 3), keepdims=True), 6, 1)),
    "pad": lambda g, x: g.pad(x, [(0, 0), (1, 0), (2, 1), (0, 1)], "edge"),
    "slice": lambda g, x: g.slice(x, {1: (1, 5, 2), 2: (None, None, -1)}),
    "concat": lambda g, x: g.concat([x, g.relu(x), g.reduce("max", x, 1, keepdims=True)], 1),
    "softmax": lambda g, x: g.softmax(x, 1),
    "normalize": lambda g, x: g.normalize(x, (2, 3)),
    "gather": lambda g, x: g.gather(x, g.constant([3, 0, 1]), 1),
    "cumulative": lambda g, x: g.apply(Cumulative("sum", 2), x),
    "argmax": lambda g, x: g.cast(g.arg_reduce("max", x, 2, keepdims=True), np.float32),
    "flat": lambda g, x: g.reshape(g.softmax(g.reshape(x, (*x.shape[:2], -1))), x.shape),
    "group norm": _group_norm,
    "exported group norm": _exported_group_norm,
    "shuffle": _shuffle,
}


@pytest.mark.parametrize("shape", [(1, 3, 5, 4), ("n", 3, "h", "w")], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
def test_channels_first_graphs_keep_transposes_only_at_their_borders(name, shape):
    g = Builder()
    x = BETWEEN_CONVOLUTIONS[name](g, channels_first_conv(g, g.input("x", shape), 6))
    found = names(checked(g, g.relu(channels_first_conv(g, x, 2))))
    assert found[0] == found[-1] == "Transpose"
    assert found.count("Transpose") == 2


@pytest.mark.parametrize(("shape", "expected"), [((1, 1, 3, 4), []), ((1, 2, 3, 4), ["Transpose"])])
def test_a_transpose_that_moves_nothing_is_a_reshape(shape, expected):
    g = Builder()
    assert names(checked(g, g.transpose(g.input("x", shape), (0, 2, 3, 1)))) == expected


def test_a_transpose_is_not_multiplied():
    g = Builder()
    x = g.transpose(g.input("x", (3, 4)), (1, 0))
    outputs = [g.elementwise(function, x) for function in ("abs", "exp", "tanh")]
    assert names(checked(g, outputs)).count("Transpose") == 1


def test_a_transpose_before_flattening_moves_into_the_weights():
    g = Builder()
    x = g.move_axis(g.input("x", ("n", 2, 3, 4)), -1, 1)
    assert names(checked(g, g.matmul(g.reshape(x, (x.shape[0], 24)), weights(g, 24, 5)))) == ["MatMul"]


def test_weights_on_the_left_move_to_the_right():
    g = Builder()
    product = g.matmul(weights(g, 5, 4), g.move_axis(g.input("x", (2, 3, 4)), -1, 1))
    assert names(checked(g, g.move_axis(product, 1, -1))) == ["MatMul"]


def test_reshapes_leave_a_producer_next_to_its_elementwise_layers():
    g = Builder()
    x = g.input("x", ("n", "t", 4))
    y = g.reshape(g.matmul(g.reshape(x, (-1, 4)), weights(g, 4, 4)), x.shape)
    graph = checked(g, g.relu(g.add(g.add(y, weights(g, 4)), x)))
    assert [node.op.name for node in graph.nodes] == ["Reshape", "MatMul", "Add", "Clip", "Reshape"]


@pytest.mark.parametrize("encoding", [None, quantized(0.05, 3)], ids=["float", "int8"])
@pytest.mark.parametrize("batch", [1, 2])
def test_space_to_batch_around_a_convolution_is_dilation(batch, encoding):
    g = Builder()
    x, w = g.input("x", (batch, 7, 8, 2)), weights(g, 3, 3, 3, 2)
    if encoding:
        x, w = g.convert(x, encoding), g.convert(w, encoding)
    y = g.conv(space_to_batch(g, x, (2, 3), [(2, 3), (3, 4)]), w, out=encoding)
    graph = checked(g, batch_to_space(g, g.relu(y), (2, 3), [(0, 1), (0, 1)]))
    assert names(graph)[bool(encoding) :] == ["Conv", "Clip"]


def test_one_dimensional_dilation_is_found_through_its_extra_axis():
    g = Builder()
    x = g.unsqueeze(space_to_batch(g, g.input("x", (1, 12, 2)), (4,), [(8, 0)]), 1)
    y = g.squeeze(g.conv(x, weights(g, 3, 1, 3, 2)), 1)
    assert names(checked(g, batch_to_space(g, y, (4,), [(0, 0)]))) == ["Conv"]


def test_transpose_and_batch_to_space_are_one_move():
    g = Builder()
    x = g.transpose(g.input("x", (1, 2, 3, 4)), (3, 1, 2, 0))
    assert names(checked(g, batch_to_space(g, x, (2, 2), [(0, 0)] * 2))) == ["Transpose"]


MERGED = {
    "slices": (lambda g, x: g.slice(g.slice(x, {0: (None, None, -1)}), {0: (1, None, 2)}), ["Slice"]),
    "pads": (lambda g, x: g.pad(g.pad(x, [(1, 0), (0, 2)], fill=2), [(1, 1), (0, 0)], fill=2), ["Pad"]),
    "other fill": (lambda g, x: g.pad(g.pad(x, [(1, 0), (0, 2)]), [(1, 1), (0, 0)], fill=2), ["Pad", "Pad"]),
    "concat": (lambda g, x: g.concat([g.concat([x, x], 0), g.narrow(x, 0, 0, 0), x], 0), ["Concat"]),
    "even gather": (lambda g, x: g.gather(x, g.constant([[-1], [-3]])), ["Slice"]),
    "wrapping gather": (lambda g, x: g.gather(x, g.constant([-1, 0, 1])), ["Gather"]),
    "broadcast": (lambda g, x: g.add(x, g.broadcast(g.narrow(x, 0, 1, 1), x.shape)), ["Slice", "Add"]),
    "broadcast last": (lambda g, x: g.relu(g.broadcast(x, (2, 5, 4))), ["Clip", "Broadcast"]),
    "empty reduction": (lambda g, x: g.reduce("sum", g.unsqueeze(x, 0), 0), []),
}


@pytest.mark.parametrize("name", MERGED)
def test_moves_merge(name):
    g = Builder()
    build, expected = MERGED[name]
    assert names(checked(g, build(g, g.input("x", (5, 4))))) == expected
