"""A graph to an `.onnx` file. Quantized layers are written in QDQ form."""

from collections.abc import Iterable

from onnx import NodeProto, helper, numpy_helper

import strop
from strop.formats.base import listed
from strop.formats.onnx.reader import names_read
from strop.formats.onnx.writing import layers, loops, tensors  # noqa: F401  (importing them fills the table)
from strop.formats.onnx.writing.emitter import Names, Term
from strop.formats.onnx.writing.scope import Scope, describe
from strop.graph import Graph, UnsupportedError
from strop.passes import optimize

OPSET = 21
_LARGEST_FILE = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.


def write(graph: Graph) -> bytes:
    if graph.states:
        names = listed(state.current.name for state in graph.states)
        raise UnsupportedError(f"ONNX keeps no state between calls, and the graph has {names}")
    graph = optimize(graph)
    file = Names([*graph.inputs, *graph.outputs])
    scope = Scope(file)
    results = scope.run(graph, [Term(file, name, value.dtype) for name, value in graph.inputs.items()])
    if scope.refused:
        reasons = "; ".join(f"{reason} (in {listed(dict.fromkeys(names))})" for reason, names in scope.refused.items())
        raise UnsupportedError(f"the graph cannot be written as .onnx: {reasons}")
    for name, term in zip(graph.outputs, results, strict=True):
        if name != term.name:
            if name in graph.inputs:
                raise UnsupportedError(f"in ONNX an input and an output cannot both be named {name!r}")
            scope.nodes.append(helper.make_node("Identity", [term.name], [name]))
    needed = set(graph.outputs)
    nodes = _live(scope.nodes, needed)
    constants = {name: array for name, array in file.constants.items() if name in needed}
    if (size := sum(array.nbytes for array in constants.values())) > _LARGEST_FILE:
        raise UnsupportedError(f"the weights take {size:,} bytes, and an .onnx file holds {_LARGEST_FILE:,}")
    inputs, outputs = (
        [describe(name, x.dtype, x.shape) for name, x in side.items()] for side in (graph.inputs, graph.outputs)
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        helper.make_graph(nodes, "main", inputs, outputs),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="strop",
        producer_version=strop.__version__,
    )
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    helper.set_model_props(model, graph.metadata.get("properties", {}))
    return model.SerializeToString()


def _live(nodes: Iterable[NodeProto], needed: set[str]) -> list[NodeProto]:
    """The nodes that compute the `needed` names. What they read is added to those."""
    kept = []
    for node in reversed(list(nodes)):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(names_read(node))
    return kept[::-1]
