"""The verifier refuses whatever a kernel could not trust."""

import numpy as np
import pytest

from strop.graph import ModelError, Quantization, State, TensorType, Value
from strop.graph.verify import check_type, verify
from strop.ops import Builder


def _graph():
    g = Builder()
    return g.build(g.relu(g.add(g.input("x", (2, 3)), np.ones(3, np.float32))))


def _retype(value, *description):
    value.type = TensorType(*description)


DAMAGE = {
    "before anything computes it": lambda graph: graph.nodes.reverse(),
    "computed twice": lambda graph: graph.nodes.append(graph.nodes[-1]),
    "declared and computed sizes": lambda graph: _retype(graph.nodes[1].output, (2, 4)),
    "not int32": lambda graph: _retype(graph.nodes[1].output, (2, 3), np.int32),
    "holds float32": lambda graph: setattr(graph.nodes[0].inputs[1], "constant", np.ones(2, np.float32)),
    "another producer": lambda graph: setattr(graph.nodes[0].output, "producer", None),
    "takes 2 inputs": lambda graph: graph.nodes[0].inputs.pop(),
    "one fixed type": lambda graph: graph.states.append(State(Value(TensorType(())), np.float32(0), graph.results[0])),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_graph_is_refused(message):
    graph = _graph()
    verify(graph)
    DAMAGE[message](graph)
    with pytest.raises(ModelError, match=message):
        verify(graph)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (TensorType((1,) * 17), "17 dimensions"),
        (TensorType((2, -1)), "negative size"),
        (TensorType((2**20, 2**20, 0)), "the limit is"),
        (TensorType((2,), np.uint8, Quantization(1, -1)), "does not fit uint8"),
        (TensorType((2,), np.int8, Quantization([1, 2, 3], 0, 0)), "3 scales"),
    ],
)
def test_a_malformed_type_is_refused(tensor, message):
    with pytest.raises(ModelError, match=message):
        check_type(tensor)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_scales_are_finite_and_positive(scale):
    with pytest.raises(ModelError, match="finite and positive"):
        Quantization(scale)
