"""A graph as the layers of its file, with the connections between them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from strop.graph import Bindings, Graph, Node, Value
from strop.graph.dims import substitute
from strop.tools.dot import operator_name
from strop.tools.tensors import shape_text


@dataclass(frozen=True)
class Layer:
    """An input, a state, a layer or an output. `reads` are places earlier in the list; `depth` counts subgraphs."""

    name: str
    kind: str
    operators: list[str]
    results: list[str]
    reads: list[int]
    depth: int = 0


class _Listing:
    def __init__(self, bindings: Bindings) -> None:
        self.bindings = bindings
        self.layers: list[Layer] = []
        self.places: dict[Value, int] = {}

    def add(
        self, name: str, kind: str, operators: list[str], reads: Iterable[Value], results: list[Value], depth: int = 0
    ) -> int:
        types = [f"{x.dtype.name}{shape_text([substitute(dim, self.bindings) for dim in x.shape])}" for x in results]
        sources = sorted({self.places[value] for value in reads if value in self.places})
        self.layers.append(Layer(name, kind, operators, types, sources, depth))
        return len(self.layers) - 1

    def add_nodes(self, nodes: list[Node], depth: int = 0) -> None:
        # A reader makes a layer's nodes one after the other. Nodes without a name each stand alone.
        for _, run in itertools.groupby(nodes, key=lambda node: node.layers or node):
            parts = list(run)
            reads = [value for node in parts for value in node.inputs]
            inner = set(reads)
            made = [value for node in parts for value in node.outputs]
            operators = list(dict.fromkeys(map(operator_name, parts)))
            results = [value for value in made if value not in inner]
            place = self.add(next(iter(parts[0].layers), ""), "layer", operators, reads, results, depth)
            self.places.update(dict.fromkeys(made, place))
            for subgraph in (subgraph for node in parts for subgraph in node.op.subgraphs):
                self.places.update(dict.fromkeys(subgraph.sources, place))
                self.add_nodes(subgraph.nodes, depth + 1)


def list_layers(graph: Graph, bindings: Bindings) -> list[Layer]:
    """In the order of the file, with the layers of a branch or loop after the layer that holds them."""
    listing = _Listing(bindings)
    for name, value in graph.inputs.items():
        listing.places[value] = listing.add(name, "input", [], [], [value])
    for state in graph.states:
        listing.places[state.current] = listing.add(state.current.name, "state", [], [], [state.current])
    listing.add_nodes(graph.nodes)
    for name, value in graph.outputs.items():
        listing.add(name, "output", [], [value], [value])
    return listing.layers
