"""Fused operators, which carry their own decomposition."""

from collections.abc import Sequence
from typing import Any

from strop.graph import Array, Bindings, Graph, Node, Op, TensorType, Value
from strop.graph.evaluate import evaluate_graph
from strop.ops.builder import Builder


class Composite(Op):
    """`expand` is the operator's meaning, its fallback where no backend has a kernel for it, and its test."""

    def expand(self, g: Builder, *inputs: Any, **_: Any) -> Value | tuple[Value, ...]:
        """The same outputs from simpler operators. Inputs are decoded."""
        raise NotImplementedError

    def expand_node(self, g: Builder, node: Node, inputs: Sequence[Value]) -> list[Value]:
        """Replacements for a node's outputs, with their encodings."""
        results = self.expand(g, *(g.convert(value, value.encoding.decoded) for value in inputs))
        results = results if isinstance(results, tuple) else (results,)
        return [g.convert(result, output.encoding) for result, output in zip(results, node.outputs, strict=True)]

    def compute(self, node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
        g = Builder()
        pairs = enumerate(zip(node.inputs, arrays, strict=True))
        inputs = [g.input(str(index), TensorType(array.shape, value.encoding)) for index, (value, array) in pairs]
        graph: Graph = g.build(self.expand_node(g, node, inputs))
        return evaluate_graph(graph, arrays)
