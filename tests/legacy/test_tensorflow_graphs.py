"""Whole frozen graphs: names, cuts, branches and stored tensors."""

import pickle

import numpy as np
import pytest

import strop
from strop.graph import InputError, ModelError, UnsupportedError
from tests.legacy.models import Frozen, run

X = np.array([[1, -2]], np.float32)


def chain(*ops):
    model = Frozen()
    last = model.placeholder("x", (-1, 2))
    for index, op in enumerate(ops):
        last = model.add(op, f"n{index}", last)
    return model


def test_nodes_may_come_in_any_order_and_graphs_of_any_depth_pickle():
    model = chain(*["Neg"] * 3001)
    model.add("Identity", "leftover", [1.0])
    model.graph.node.reverse()
    graph = pickle.loads(pickle.dumps(strop.read(model.binary())))
    assert list(graph.outputs) == ["n3000"]
    assert run(graph.pruned(), x=X)["n3000"].tolist() == [[-1, 2]]
    assert graph.specialize({"x": (5, 2)}, {}).outputs["n3000"].shape == (5, 2)


def test_all_unknown_operators_are_named_at_once_unless_cut_off():
    model = chain("Decode", "Neg", "Abs", "Polish", "Polish").binary()
    with pytest.raises(UnsupportedError, match=r"Decode \(in 'n0'\); Polish \(in 'n3', 'n4'\)"):
        strop.read(model)
    graph = strop.read(model, inputs="n0", outputs=["n2:0", "n1"], shapes={"n0:0": (1, 2)})
    assert graph.inputs["n0"].shape == (1, 2)
    assert {name: array.tolist() for name, array in run(graph, n0=X).items()} == {"n2:0": [[1, 2]], "n1": [[-1, 2]]}


def test_a_cut_takes_its_type_from_the_layers_before_it():
    graph = strop.read(chain("Neg", "Shape", "Neg").binary(), inputs=["n1"])
    assert [str(value.type) for value in graph.inputs.values()] == ["int32[2]"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["n00"]}, "no tensor 'n00'; similar are .*'n0'"),
        ({"shapes": {"n0": (1, 2)}}, "inputs are 'x'"),
        ({"shapes": {"x": (1.5, 2)}}, "sequence of sizes"),
        ({"shapes": [(1, 2)]}, "is a dict"),
        ({"signature": "serving"}, "only TFLite"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        strop.read(chain("Neg").binary(), **options)


def test_a_placeholder_without_a_shape_waits_for_one():
    model = Frozen()
    model.add("Abs", "y", model.add("Placeholder", "x", dtype=X.dtype))
    graph = strop.read(model.binary())
    assert graph.is_deferred
    assert run(graph, x=X)["y"].tolist() == [[1, 2]]


def dropout(flag_op, *default):
    """What `tf.cond` makes of a layer that acts only in training."""
    model = chain()
    model.add(flag_op, "training", *default, dtype=np.dtype(bool), shape=())
    model.add("Identity", "if_true", model.add("Switch", "flag", "training", "training") + ":1")
    model.add("Switch", "data", "x", "training")
    model.add("Mul", "dropped", "data:1", model.add("RandomUniform", "noise", [2], "^if_true"))
    model.add("Neg", "y", model.add("Merge", "merged", "dropped", "data"))
    return strop.read(model.binary())


def test_a_branch_that_is_not_taken_may_hold_anything():
    graph = dropout("PlaceholderWithDefault", False)
    assert (list(graph.inputs), list(graph.outputs), len(graph.nodes)) == (["x"], ["y"], 1)
    graph = dropout("Placeholder")
    assert run(graph, x=X, training=np.array(False))["y"].tolist() == [[-1, 2]]
    with pytest.raises(UnsupportedError, match="RandomUniform"):
        run(graph, x=X, training=np.array(True))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("dtype: DT_FLOAT float_val: 1.5 float_val: 2", [1.5, 2, 2]),
        ("dtype: DT_HALF half_val: 15360", [1, 1, 1]),
        ("dtype: DT_INT64", [0, 0, 0]),
        ("dtype: DT_INT8 int_val: [-1, 2, 3]", [-1, 2, 3]),
        ("dtype: DT_BOOL bool_val: true", [True] * 3),
        (r'dtype: DT_UINT8 tensor_content: "\001\377a"', [1, 255, 97]),
    ],
)
def test_stored_tensors(fields, expected):
    tensor = f"tensor {{ tensor_shape {{ dim {{ size: 3 }} }} {fields} }}"
    text = f'node {{ name: "c" op: "Const" attr {{ key: "value" value {{ {tensor} }} }} }}'
    assert run(strop.read(text.encode(), outputs="c"))["c"].tolist() == expected
    with pytest.raises(ModelError, match="limit"):
        strop.read(text.replace("size: 3", f"size: {2**40}").encode(), outputs="c")


def test_variables_cycles_and_missing_nodes_are_named():
    for op, inputs, message in [("VariableV2", [], "not frozen"), ("Neg", ["y"], "own output"), ("Neg", ["w"], "'w'")]:
        model = chain()
        model.add("Add", "y", "x", model.add(op, "v", *inputs))
        with pytest.raises(strop.StropError, match=message):
            strop.read(model.binary(), outputs="y")
