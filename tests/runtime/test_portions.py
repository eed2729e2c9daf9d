"""A large batch runs a few items at a time, where that changes no result."""

import numpy as np
import pytest

import strop
from strop.graph.evaluate import evaluate_graph
from strop.plan.batches import batch_symbol
from strop.runtime import portions

W = np.arange(16, dtype=np.float32).reshape(4, 4) / 16
APART = {
    "product": lambda g, x: g.relu(g.matmul(x, g.constant(W))),
    "rows": lambda g, x: g.reshape(g.softmax(g.reshape(x, (x.shape[0] * 3, 4))), x.shape),
    "own product": lambda g, x: g.matmul(x, g.transpose(x, (0, 2, 1))),
    "mean": lambda g, x: g.sub(x, g.reduce("mean", x, 1, keepdims=True)),
    "moves": lambda g, x: g.concat([g.narrow(x, 1, 1, 2), g.pad(x, [(0, 0), (1, 0), (0, 0)])], 1),
    "lookup": lambda g, x: g.gather(g.constant(W), g.arg_reduce("max", x, 2)),
}
MIXED = {
    "mean": lambda g, x: g.sub(x, g.reduce("mean", x, 0, keepdims=True)),
    "softmax": lambda g, x: g.softmax(x, 0),
    "reversed": lambda g, x: g.slice(x, {0: (None, None, -1)}),
    "count": lambda g, x: g.mul(x, g.cast(g.sizes(x.shape[0]), np.float32)),
    "position": lambda g, x: g.add(x, g.reshape(g.iota(x.shape[0], np.float32), (x.shape[0], 1, 1))),
    "lookup": lambda g, x: g.gather(x, g.arg_reduce("max", g.reduce("sum", x, 1), 1)),
    "dealt": lambda g, x: g.reshape(g.transpose(x, (1, 0, 2)), x.shape),
    "rolled": lambda g, x: g.concat([g.narrow(x, 0, 1, x.shape[0] - 1), g.narrow(x, 0, 0, 1)], 0),
}


@pytest.mark.parametrize(
    ("layers", "is_apart"),
    [pytest.param(layers, kind is APART, id=name) for kind in (APART, MIXED) for name, layers in kind.items()],
)
def test_a_batch_is_divided_only_if_its_items_are_apart(monkeypatch, layers, is_apart):
    monkeypatch.setattr(portions, "_LEAST_BYTES", 100)
    g = strop.Builder()
    graph = g.build(layers(g, g.input("x", ("n", 3, 4))))
    assert batch_symbol(graph) == ("n" if is_apart else None)
    x = np.random.default_rng(0).standard_normal((23, 3, 4)).astype(np.float32)
    model = strop.compile(graph, threads=1)
    for _ in range(2):
        np.testing.assert_allclose(model(x), evaluate_graph(graph, [x])[0], atol=1e-6)


def test_portions_give_the_bits_of_a_whole_batch(monkeypatch):
    g, rng = strop.Builder(), np.random.default_rng(0)
    x = g.conv(g.input("x", ("n", 9, "w", 16)), g.constant(rng.standard_normal((32, 3, 3, 16)), np.float32))
    graph = g.build(g.matmul(g.reduce("mean", x, (1, 2)), g.constant(rng.standard_normal((32, 200)), np.float32)))
    x = rng.standard_normal((7, 9, 12, 16)).astype(np.float32)
    whole = strop.compile(graph, threads=1)(x)
    monkeypatch.setattr(portions, "_LEAST_BYTES", 1)
    sizes, run = [], portions.Portions.run
    monkeypatch.setattr(portions.Portions, "run", lambda *given: (sizes.append(given[-1]), run(*given))[1])
    assert strop.compile(graph, threads=1)(x).tobytes() == whole.tobytes()
    assert sizes == [2]
