"""What holds for every rewrite: names, shared values, subgraphs, states and precision."""

import ml_dtypes
import numpy as np
import pytest

from strop.graph import InputError
from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.control import If, While
from strop.ops.random import Random
from strop.passes import optimize
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, rule
from tests.passes.rewriting import checked, feeds_for, names, quantized, weights


def test_the_argument_is_not_edited():
    g = Builder()
    graph = g.build(g.mul(g.matmul(g.input("x", (2, 3)), weights(g, 3, 4)), 2))
    before = [(node.op, list(node.inputs), node.layers) for node in graph.nodes]
    stored = graph.nodes[0].inputs[1].constant.copy()
    assert names(optimize(graph)) == ["MatMul"]
    assert [(node.op, node.inputs, node.layers) for node in graph.nodes] == before
    np.testing.assert_array_equal(graph.nodes[0].inputs[1].constant, stored)


def test_a_replacement_keeps_names_and_layers():
    g = Builder()
    with g.layer("dense"):
        y = g.matmul(g.input("x", (2, 3)), weights(g, 3, 4))
    with g.layer("scale"):
        y = g.mul(y, 2)
    y.name = "scaled"
    (node,) = checked(g, {"out": y}).nodes
    assert (node.layers, node.output.name) == (("dense", "scale"), "scaled")


def test_a_value_that_is_also_an_output_is_not_folded_away():
    g = Builder()
    y = g.matmul(g.input("x", (2, 3)), weights(g, 3, 4))
    assert names(checked(g, [y, g.mul(y, 2)])) == ["MatMul", "Mul"]


def test_repeated_nodes_merge_unless_they_are_random_or_differ():
    g = Builder()
    x = g.input("x", (3,))
    outputs = [g.elementwise("exp", g.add(x, number)) for number in (1, 1, 2)]
    outputs += [g.apply(Random("uniform", (3,), 1)) for _ in range(2)]
    outputs += [g.convert(x, quantized(scale)) for scale in (0.1, 0.2)]
    assert names(checked(g, outputs)) == ["Add", "Exp"] * 2 + ["RandomUniform"] * 2 + ["Identity"] * 2


def test_an_output_may_become_an_input_or_a_constant():
    g = Builder()
    x = g.input("x", (2, 3))
    table = g.convert(g.constant([1, 2], np.int8, quantized(0.5).quantization), np.float32)
    assert checked(g, [g.transpose(g.transpose(x, (1, 0)), (1, 0)), g.add(table, 1)]).nodes == []


def test_states_follow_their_replacements():
    g = Builder()
    state = g.state(g.constant(np.zeros(3, np.float32)))
    state.next = g.mul(g.mul(g.add(state.current, g.input("x", (3,))), 2), 3)
    assert names(checked(g, state.current)) == ["Add", "Mul"]


def _branch(factor):
    g = Builder()
    return g.build(g.mul(g.matmul(g.input("x", (2, 3)), g.input("w", (3, 3))), factor))


def test_constants_reach_into_branches():
    g = Builder()
    inputs = [g.input("flag", (), bool), g.input("x", (2, 3)), weights(g, 3, 3)]
    (node,) = checked(g, g.apply_all(If(_branch(2), _branch(3)), inputs)).nodes
    assert [names(branch) for branch in node.op.subgraphs] == [["MatMul"]] * 2


@pytest.mark.parametrize("flag", [False, True])
def test_a_known_branch_is_inlined(flag):
    g = Builder()
    inputs = [g.constant(flag), g.input("x", (2, 3)), weights(g, 3, 3)]
    assert names(checked(g, g.apply_all(If(_branch(2), _branch(3)), inputs))) == ["MatMul"]


def test_only_unchanging_constants_enter_a_loop():
    condition, body, g = Builder(), Builder(), Builder()
    for builder in (condition, body):
        builder.input("total", ())
        builder.input("step", ())
    test = condition.build(condition.elementwise("less", condition.inputs["total"], 10))
    loop = While(test, body.build(body.add(*body.inputs.values())))
    (node,) = checked(g, g.apply_all(loop, [g.constant(1.0), g.constant(4.0)])).nodes
    assert len(node.inputs) == 1


def test_a_long_chain_needs_no_recursion():
    g = Builder()
    x = g.input("x", (2, 3))
    for _ in range(1200):
        x = g.transpose(g.elementwise("abs", x), (1, 0))
    assert names(checked(g, x)) == ["Abs"] * 1200


def test_half_precision_files_compute_in_float32():
    g = Builder()
    x = g.input("x", (1, 2), np.float16)
    large = g.matmul(x, g.constant(np.full((2, 2), 1000), np.float16))
    graph = optimize(g.build(g.div(g.elementwise("abs", g.transpose(large, (1, 0))), 1000)))
    assert [node.output.dtype for node in graph.nodes[:-1] if node.op.name != "Reshape"] == [np.float32] * 4 + [
        np.float16
    ]
    (result,) = evaluate_graph(graph, [np.full((1, 2), 100, np.float16)])
    assert (result.dtype, result.ravel().tolist()) == (np.float16, [200, 200])


def test_an_explicit_cast_still_rounds():
    g = Builder()
    checked(g, g.cast(g.cast(g.input("x", (50,)), np.float16), np.float32), tolerance=0)


@pytest.mark.parametrize(("precision", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_reduced_precision_rounds_only_the_operands_of_products(precision, dtype):
    g = Builder()
    w, bias = weights(g, 8, 4), weights(g, 4)
    graph = g.build(g.matmul(g.input("x", (3, 8)), w, bias))
    (x,) = feeds_for(graph)
    expected = x.astype(dtype).astype(np.float32) @ w.constant.astype(dtype).astype(np.float32) + bias.constant
    np.testing.assert_allclose(evaluate_graph(optimize(graph, precision), [x])[0], expected, rtol=1e-6)


def test_an_unknown_precision_is_refused():
    g = Builder()
    with pytest.raises(InputError, match="bfloat16, got 'int8'"):
        optimize(g.build(g.input("x", (1,))), "int8")


def test_a_rule_that_always_fits_cannot_hang_the_driver():
    g = Builder()
    graph = g.build(g.sub(g.input("x", (2,)), 1))
    Rewriter(graph).run(rule(Match("sub"))(lambda g, node: g.repeat(node, *node.inputs)), sweeps=2)
    assert evaluate_graph(graph, [np.float32([1, 3])])[0].tolist() == [0, 2]


def test_widening_and_broadcasting_do_not_undo_each_other(monkeypatch):
    rewritten = []
    replace = Rewriter._replace
    monkeypatch.setattr(Rewriter, "_replace", lambda g, *found: (rewritten.append(found), replace(g, *found)))
    g = Builder()
    checked(g, g.broadcast(g.input("x", (3,), np.float16), (2, 3)))
    assert len(rewritten) < 10
