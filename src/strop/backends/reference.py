"""The reference backend: every operator by its NumPy meaning. It is the oracle for the others."""

from collections.abc import Sequence

import numpy as np

from strop.backends.protocol import Options, Step
from strop.graph import Array, Bindings, Graph, Node
from strop.graph.evaluate import evaluate_graph


class ReferenceExecutable:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps: Sequence[Step] = [Step(node.layers, "reference", node.op.name) for node in graph.nodes]

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        results = [np.array(result, order="C") for result in evaluate_graph(self.graph, sources, bindings)]
        outputs = len(self.graph.outputs)
        for state, following in zip(sources[len(self.graph.inputs) :], results[outputs:], strict=True):
            state[...] = following
        return results[:outputs]


class ReferenceBackend:
    name = "reference"

    def __init__(self, options: Options) -> None:
        pass

    def declines(self, node: Node) -> str | None:
        return None

    def compile(self, graph: Graph) -> ReferenceExecutable:
        return ReferenceExecutable(graph)
