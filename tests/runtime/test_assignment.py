"""Backend preference, fallback, borders, control flow, state and specialization."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import strop
from strop.graph import InputError, UnsupportedError
from strop.graph.evaluate import evaluate_graph
from strop.ops.composite import Composite
from strop.ops.control import If, While
from strop.runtime.variants import MAX_VARIANTS
from tests.runtime.fakes import Picky

X = np.array([1, -2, 3], np.float32)


def test_a_declined_layer_falls_back_and_says_why():
    g = strop.Builder()
    x = g.input("x", [3])
    with g.layer("square"):
        square = g.mul(x, x)
    with g.layer("sum"):
        total = g.add(square, x)
    model = strop.compile(g.build(total), backends=[Picky("fast", "mul"), "reference"])
    assert model(X).tolist() == [2, 2, 12]
    assert [(s.layers, s.backend, s.declined) for s in model.explain()] == [
        (("square",), "fast", ""),
        (("sum",), "reference", "fast: no add here"),
    ]
    assert "fast: no add here" in str(model.explain())


def test_all_layers_that_nobody_takes_are_named():
    g = strop.Builder()
    x = g.input("x", [3])
    with g.layer("first"):
        y = g.mul(x, x)
    with g.layer("second"):
        y = g.softmax(y)
    with pytest.raises(UnsupportedError, match=r"(?s)'first'.*'second'"):
        strop.compile(g.build(y), backends=[Picky("fast")])


def test_parallel_branches_cross_the_border_together():
    g = strop.Builder()
    inputs = [g.input(name, [3]) for name in "abcd"]
    fast = Picky("fast", "mul")
    graph = g.build([g.mul(g.softmax(g.mul(x, x)), x) for x in inputs])
    strop.compile(graph, backends=[fast, "reference"])
    assert [len(claimed.nodes) for claimed in fast.graphs] == [4, 4]


@given(
    st.lists(st.tuples(st.sampled_from(["add", "mul", "sub"]), st.integers(0), st.integers(0)), max_size=12), st.data()
)
def test_any_split_gives_the_graphs_own_results(layers, data):
    g = strop.Builder()
    state = g.state(g.constant(X / 8))
    values = [g.input("x", [3]), g.constant(X / 4), state.current]
    for function, left, right in layers:
        values.append(g.elementwise(function, values[left % len(values)], values[right % len(values)]))
    state.next = data.draw(st.sampled_from(values))
    graph = g.build(data.draw(st.lists(st.sampled_from(values), min_size=1, max_size=3)))
    model = strop.compile(graph, backends=[Picky("a", "add"), Picky("b", "mul"), "reference"])
    x, carried = X / 4, X / 8
    for _ in range(2):
        *expected, carried = evaluate_graph(graph, [x, carried])
        results = list(model.run({"x": x}).values())
        np.testing.assert_allclose(results, expected, rtol=1e-5, atol=1e-6)
        for index, result in enumerate(results):
            assert result.flags.writeable
            assert not any(np.shares_memory(result, other) for other in [x, *results[:index]])


@dataclass(frozen=True)
class Cube(Composite):
    def infer(self, x):
        return x

    def expand(self, g, x):
        return g.mul(g.mul(x, x), x)


@pytest.mark.parametrize(
    ("backends", "expected"),
    [
        ([Picky("a", "mul"), Picky("b", "Cube")], {"a"}),
        ([Picky("a", "add"), Picky("b", "Cube")], {"b"}),
        ([Picky("a", "add")], {"reference"}),
    ],
)
def test_a_composite_goes_whole_or_in_parts_to_the_first_backend_that_can(backends, expected):
    g = strop.Builder()
    model = strop.compile(g.build(g.apply(Cube(), g.input("x", [3]))), backends=[*backends, "reference"])
    assert model(X).tolist() == [1, -8, 27]
    assert {step.backend for step in model.explain()} == expected


def doubling_loop():
    """Doubles x until it reaches 100."""
    condition, body, g = strop.Builder(), strop.Builder(), strop.Builder()
    test = condition.build(condition.elementwise("less", condition.input("x", []), 100))
    step = body.build(body.mul(body.input("x", []), 2))
    return g.build(g.apply_all(While(test, step), [g.input("x", [])]))


def test_python_drives_a_loop_over_compiled_subgraphs():
    model = strop.compile(doubling_loop(), backends=[Picky("fast", "mul"), "reference"])
    assert model(3.0) == 192
    assert [step.backend for step in model.explain()] == ["python", "reference", "fast"]
    start = np.array(500, np.float32)
    assert not np.shares_memory(model(start), start)
    assert all(seconds > 0 for _, seconds in model.time_steps({"x": 3.0}))


def test_a_size_that_a_branch_decides_reaches_later_stages():
    first, second, g = strop.Builder(), strop.Builder(), strop.Builder()
    x = first.input("x", [3])
    longer, same = first.build(first.concat([x, x], 0)), second.build(second.input("x", [3]))
    choice = If(longer, same, (strop.graph.symbol("m"),))
    (y,) = g.apply_all(choice, [g.input("long", [], bool), g.input("x", [3])])
    graph = g.build(g.add(g.cast(g.iota(y.shape[0]), np.float32), y))
    model = strop.compile(graph, backends=[Picky("fast", "Iota", "Cast"), "reference"])
    assert model(True, X).tolist() == [1, -1, 5, 4, 2, 8]
    assert model(False, X).tolist() == [1, -1, 5]


def test_streams_and_reset_keep_states_apart():
    g = strop.Builder()
    total = g.state(g.constant(np.zeros(3, np.float32)))
    total.next = g.add(total.current, g.input("x", [3]))
    model = strop.compile(g.build(total.next))
    model(X)
    stream = model.stream()
    assert (model(X).tolist(), stream(X).tolist()) == ((2 * X).tolist(), X.tolist())
    model.reset()
    assert (model(X).tolist(), stream(X).tolist()) == (X.tolist(), (2 * X).tolist())


def test_symbols_are_bound_checked_and_may_be_zero():
    g = strop.Builder()
    model = strop.compile(g.build(g.add(g.input("a", ["n", 3]), g.input("b", ["n", 3]))))
    assert model.inputs[0].shape == ("n", 3)
    assert model([X, X], [X, X]).tolist() == [(2 * X).tolist()] * 2
    assert model(np.zeros((0, 3)), np.zeros((0, 3))).shape == (0, 3)
    with pytest.raises(InputError, match=r"'a' \[2, 3\], 'b' \[3, 3\]"):
        model([X, X], [X, X, X])


def test_a_deferred_graph_is_specialized_in_a_bounded_cache():
    asked = []

    def specialize(shapes, values):
        asked.append(int(values["count"]))
        g = strop.Builder()
        g.input("count", [], np.int64)
        return g.build(g.broadcast(g.input("x", shapes["x"]), [asked[-1], *shapes["x"]]))

    g = strop.Builder()
    g.input("count", [], np.int64)
    graph = g.build(g.input("x", []))
    graph.specialize, graph.specialize_on, graph.is_deferred = specialize, ("count",), True
    model = strop.compile(graph, backends=["reference"])
    counts = [1, 1, *range(2, MAX_VARIANTS + 2), 1]
    assert [model(count, X).shape for count in counts] == [(count, 3) for count in counts]
    assert asked == counts[1:]


def test_the_debug_callback_sees_every_tensor():
    g = strop.Builder()
    x = g.input("x", [3])
    square = g.mul(x, x)
    total = g.add(square, x)
    square.name, total.name = "square", "total"
    seen = []
    strop.compile(g.build(total), debug=lambda name, array: seen.append((name, array.tolist())))(X)
    assert seen == [("square", [1, 4, 9]), ("total", [2, 2, 12])]
