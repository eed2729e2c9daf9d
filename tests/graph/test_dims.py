"""Symbolic sizes must behave as the integers that they stand for."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.graph import ModelError, Undecided, symbol
from strop.graph.conditions import at_least, broadcast, recording, same
from strop.graph.dims import bounds, ceil_div, evaluate, maximum, minimum, substitute
from strop.graph.formulas import Recorder

a, b = symbol("a"), symbol("b")
# Symbolic, then plain. Divisors are made positive, as those of sizes are.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
    (lambda x, y: x // maximum(y, 1), lambda x, y: x // max(y, 1)),
    (lambda x, y: x % maximum(y, 1), lambda x, y: x % max(y, 1)),
    (lambda x, y: ceil_div(x, maximum(y, 1)), lambda x, y: -(-x // max(y, 1))),
    (lambda x, y: (x + y) // -3, lambda x, y: (x + y) // -3),
]
trees = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-6, 9),
    lambda parts: st.tuples(st.sampled_from(OPERATIONS), parts, parts),
    max_leaves=7,
)
bindings = st.fixed_dictionaries({name: st.integers(1, 40) | st.just(2**31 - 1) for name in "ab"})


def value_of(tree, leaves, form):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return tree[0][form](value_of(tree[1], leaves, form), value_of(tree[2], leaves, form))


def symbolic(tree):
    return value_of(tree, {"a": a, "b": b}, 0)


@settings(max_examples=300)
@given(trees, bindings)
def test_expressions_evaluate_like_integers_and_stay_within_their_bounds(tree, sizes):
    expression, expected = symbolic(tree), value_of(tree, sizes, 1)
    assert evaluate(expression, sizes) == expected
    assert evaluate(substitute(expression, {"a": sizes["a"]}), sizes) == expected
    low, high = bounds(expression)
    assert low <= expected <= high


@given(st.lists(trees, max_size=4), bindings)
def test_formulas_give_each_expression_its_value(forest, sizes):
    recorder = Recorder()
    places = [recorder.place(recorder.number(symbolic(tree))) for tree in forest]
    registers = recorder.formulas.run(sizes[name] for name in recorder.formulas.symbols)
    assert [registers[place] for place in places] == [value_of(tree, sizes, 1) for tree in forest]


@given(trees, trees, trees)
def test_equal_polynomials_have_one_form(first, second, third):
    x, y, z = map(symbolic, (first, second, third))
    assert (x + y) * z == z * y + x * z
    assert hash(x + y - x) == hash(y)


@pytest.mark.parametrize(
    ("expression", "simplest"),
    [(6 * a // 3, 2 * a), (a * b // b, a), (a // 2 // 4, a // 8), (4 * a % 2, 0), (maximum(a, 0), a), (a - a, 0)],
)
def test_simplification(expression, simplest):
    assert expression == simplest


def test_order_is_proven_or_undecided():
    assert a + 1 > a >= 1
    with pytest.raises(Undecided):
        assert a < b
    with pytest.raises(Undecided):
        int(a)


def test_only_open_assumptions_are_recorded():
    with recording() as assumed:
        assert same(a, 3, "sizes") == 3
        at_least(b, 1, "a size")
    (condition,) = assumed
    assert condition.failure({"a": 3}) is None
    assert condition.failure({"a": 4}) == "sizes must be equal, got 4 and 3"


def test_broadcasting():
    assert broadcast((a, 1, 3), (b, 1), ()) == (a, b, 3)
    with pytest.raises(ModelError, match="must be equal"):
        broadcast((2,), (3,))
