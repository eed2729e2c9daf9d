"""All rules together, on random graphs whose values have several readers."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.graph import Expr
from strop.ops import Builder
from tests.passes.rewriting import checked, weights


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


def check_random_graph(seed):
    g, pick = Builder(), random.Random(seed)
    values = [g.input("x", pick.choice([(2, 3, 4, 6), (1, 4, 1, 6), ("n", 4, "h", 3), (4, 6, 2)]), np.float32)]
    for _ in range(pick.randrange(3, 16)):
        x = values[-1] if pick.random() < 0.8 else pick.choice(values)
        values.append(pick.choice(STEPS)(g, x, pick, values))
    checked(g, [values[-1], pick.choice(values)], tolerance=2e-4)


@settings(max_examples=250)
@given(st.integers(0, 2**32))
def test_results_are_unchanged(seed):
    check_random_graph(seed)
