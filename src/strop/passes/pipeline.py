"""The order in which rewrites run."""

from strop.graph import Graph
from strop.passes import constants
from strop.passes.driver import Rewriter


def optimize(graph: Graph, precision: str = "float32") -> Graph:
    """A graph with the same inputs, outputs and results, and less work in it. The argument is not edited."""
    graph = graph.pruned().copy()
    Rewriter(graph).run([constants.fold_constants, constants.fold_dequantized_constant])
    return graph.pruned()
