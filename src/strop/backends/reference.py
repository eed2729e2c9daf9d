"""The reference backend: every operator by its NumPy meaning. It is the oracle for the others."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from strop.backends.protocol import Options, Step
from strop.graph import Array, Bindings, Graph, Node
from strop.graph.evaluate import evaluate_graph, evaluate_node


class ReferenceExecutable:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps: Sequence[Step] = [Step(node.layers, "reference", node.op.name) for node in graph.nodes]

    def run(self, sources: Sequence[Array], bindings: Bindings) -> list[Array]:
        return self._deliver(sources, evaluate_graph(self.graph, sources, bindings))

    def time(self, sources: Sequence[Array], bindings: Bindings, seconds: Array) -> list[Array]:
        taken = []

        def timed(node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
            start = perf_counter()
            results = evaluate_node(node, arrays, bindings)
            taken.append(perf_counter() - start)
            return results

        results = evaluate_graph(self.graph, sources, bindings, timed)
        seconds += taken
        return self._deliver(sources, results)

    def _deliver(self, sources: Sequence[Array], views: Sequence[Array]) -> list[Array]:
        results = [np.array(view, order="C") for view in views]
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
