"""All rules together, on random graphs whose values have several readers."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.graph import Expr
from strop.ops import Builder
from tests.passes.rewriting import checked, qdq, weights


def _transpose(g, x, pick, others):
    return g.transpose(x, pick.sample(range(x.rank), x.rank))


def _reshape(g, x, pick, others):
    shape, axis = list(x.shape), pick.randrange(x.rank)
    if x.rank > 2 and axis and pick.random() < 0.5:
        shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
    elif x.rank < 6:
        part = pick.choice([size for size in (1, 2, 3) if shape[axis] % size == 0])
        shape[axis : axis + 1] = pick.sample([part, shape[axis] // part], 2)
    return g.reshape(x, shape)


def _with_constant(g, x, pick, others):
    shape = [1 if isinstance(size, Expr) or pick.random() < 0.6 else size for size in x.shape]
    constant = g.add(g.elementwise("abs", weights(g, *shape[pick.randrange(x.rank + 1) :])), 0.5)
    function = pick.choice(["add", "sub", "mul", "div", "maximum"])
    return g.elementwise(function, *((x, constant) if function == "div" else pick.sample([x, constant], 2)))


def _with_other(g, x, pick, others):
    other = pick.choice([value for value in others if value.type.size == x.type.size])
    other = g.reshape(other, x.shape)
    if pick.random() < 0.3:
        return g.concat([x, other], pick.randrange(x.rank))
    if pick.random() < 0.3:
        other = g.reduce(pick.choice(["mean", "max"]), other, pick.randrange(x.rank), keepdims=True)
    return g.elementwise(pick.choice(["add", "sub", "minimum"]), x, other)


def _unary(g, x, pick, others):
    return pick.choice([g.relu, lambda x: g.elementwise("neg", x), lambda x: g.mul(x, g.elementwise("sigmoid", x))])(x)


def _along_an_axis(g, x, pick, others):
    axis = pick.randrange(x.rank)
    pads = [(pick.randrange(2), pick.randrange(2)) if at == axis else (0, 0) for at in range(x.rank)]
    return pick.choice(
        [
            lambda: g.softmax(x, axis),
            lambda: g.normalize(x, axis, epsilon=0.5),
            lambda: g.pad(x, pads, fill=pick.choice([0, 0, 1])),
            lambda: g.slice(x, {axis: (None, None, pick.choice([2, -1]))}),
            lambda: g.narrow(x, axis, x.shape[axis] // 3, x.shape[axis] - x.shape[axis] // 3),
            lambda: g.gather(x, g.constant([0, -1, 0]), axis),
        ]
    )()


def _layer(g, x, pick, others):
    axis = pick.choice([1, -1])
    x = g.move_axis(x, axis, -1)
    if isinstance(x.shape[-1], Expr):
        return x
    if x.rank < 3 or pick.random() < 0.3:
        y = g.matmul(x, g.div(weights(g, x.shape[-1], 4), x.shape[-1]))
    elif pick.random() < 0.3:
        y = g.pool(pick.choice(["max", "average"]), x, pick.choice([1, 2]), padding="same")
    else:
        window = [pick.choice([1, 2])] * (x.rank - 2)
        y = g.conv(x, g.div(weights(g, 4, *window, x.shape[-1]), x.shape[-1]), weights(g, 4), padding="same")
    return g.move_axis(y, -1, axis)


STEPS = (_transpose, _transpose, _reshape, _reshape, _with_constant, _with_other, _unary, _along_an_axis, _layer)


def _rounded(g, x, pick, others=()):
    return qdq(g, x, 2.0 ** -pick.randrange(2, 6), pick.choice([0, 0, 7, 120]), pick.choice([np.int8, np.uint8]))


def _rounded_layer(g, x, pick, others):
    x = _rounded(g, g.move_axis(x, 1, -1), pick) if pick.random() < 0.7 else _rounded(g, x, pick)
    if isinstance(x.shape[-1], Expr):
        return x
    w = _rounded(g, weights(g, 4, *[2] * (x.rank - 2), x.shape[-1]), pick)
    bias = qdq(g, g.mul(weights(g, 4), 0.03), 2.0 ** -pick.randrange(4, 12))
    y = g.conv(x, w, bias, padding="same") if x.rank > 2 else g.add(g.matmul(x, g.transpose(w, (1, 0))), bias)
    return _rounded(g, g.move_axis(g.relu(y) if pick.random() < 0.5 else y, -1, 1), pick)


def _exact_step(g, x, pick, others):
    axis, other = pick.randrange(x.rank), pick.choice([value for value in others if value.shape == x.shape])
    return pick.choice(
        [
            lambda: g.clip(x, pick.choice([0, -1, 0.25]), pick.choice([np.inf, 1.5])),
            lambda: g.add(x, other),
            lambda: g.concat([x, other], axis),
            lambda: g.pad(x, [(int(at == axis), 0) for at in range(x.rank)], fill=pick.choice([0, 2.0**-4])),
            lambda: g.gather(x, g.constant([0, -1, 0]), axis),
            lambda: g.reduce("max", x, axis, keepdims=True),
            lambda: g.pool("max", x, 2, padding="same") if x.rank > 2 else x,
        ]
    )()


# With powers of two as scales, floats hold every sum exactly, so integer layers must give the very same results.
EXACT_STEPS = (_transpose, _reshape, _rounded, _rounded, _rounded_layer, _exact_step, _exact_step)


def check_random_graph(seed, steps, tolerance):
    g, pick = Builder(), random.Random(seed)
    x = g.input("x", pick.choice([(2, 3, 4, 6), (1, 4, 1, 6), ("n", 4, "h", 3), (4, 6, 2)]))
    values = [x if tolerance else _rounded(g, x, pick)]
    for _ in range(pick.randrange(3, 16)):
        x = values[-1] if pick.random() < 0.8 else pick.choice(values)
        values.append(pick.choice(steps)(g, x, pick, values))
    checked(g, [values[-1], pick.choice(values)], tolerance=tolerance)


@settings(max_examples=150)
@given(st.integers(0, 2**32))
def test_quantized_results_keep_every_bit(seed):
    check_random_graph(seed, EXACT_STEPS, 0)


@settings(max_examples=250)
@given(st.integers(0, 2**32))
def test_float_results_are_unchanged(seed):
    check_random_graph(seed, STEPS, 2e-4)
