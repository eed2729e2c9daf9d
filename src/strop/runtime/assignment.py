"""Giving each node to the first backend that takes it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from strop.backends.protocol import Backend
from strop.graph import Graph, Node, State, UnsupportedError, Value
from strop.graph.conditions import Condition
from strop.ops import Builder
from strop.ops.composite import Composite
from strop.ops.control import Control
from strop.ops.sizes import BindSizes


@dataclass(frozen=True)
class Choice:
    """A node's backend, or None where Python steers or binds sizes, and why those before it declined."""

    backend: Backend | None
    declined: str = ""


def _is_fast(backend: Backend) -> bool:
    return backend.name != "reference"


def choose(node: Node, backends: Sequence[Backend]) -> Choice:
    if isinstance(node.op, BindSizes) and _is_fast(backends[0]):
        return Choice(None)
    reasons: list[str] = []
    for backend in backends:
        if isinstance(node.op, Control) and not _is_fast(backend):
            break  # Driving it from Python leaves its subgraphs free to use every backend.
        if (reason := backend.declines(node)) is None:
            return Choice(backend, "; ".join(reasons))
        reasons.append(f"{backend.name}: {reason}")
    return Choice(None, "; ".join(reasons))


def by_reason(refusals: Iterable[tuple[Node, str]]) -> str:
    """A line for each reason, with its layers."""
    layers = defaultdict(list)
    for node, reason in refusals:
        layers[reason].append(repr(node))
    return "".join(f"\n  {reason} ({', '.join(dict.fromkeys(nodes))})" for reason, nodes in layers.items())


def check_all_taken(graph: Graph, backends: Sequence[Backend]) -> None:
    """Raise one error that names every node that no backend takes."""

    def refusals(graph: Graph) -> Iterator[tuple[Node, str]]:
        for node in graph.nodes:
            if (choice := choose(node, backends)).backend is None:
                if not isinstance(node.op, Control | BindSizes):
                    yield node, choice.declined
                for subgraph in node.op.subgraphs:
                    yield from refusals(subgraph)

    if lines := by_reason(refusals(graph)):
        names = ", ".join(backend.name for backend in backends)
        raise UnsupportedError(f"none of the backends ({names}) takes these layers; add 'reference' for them:{lines}")


@dataclass
class _Expansion:
    nodes: list[Node]
    results: list[Value]
    conditions: list[Condition]


def _expansion(node: Node, backends: Sequence[Backend]) -> _Expansion | None:
    """A composite's parts, unless the first backend that could run them all would rather take it whole."""
    if not isinstance(node.op, Composite) or backends[0].declines(node) is None:
        return None
    g = Builder()
    try:
        with g.layer(*node.layers):
            results = node.op.expand_node(g, node, node.inputs)
    except UnsupportedError:
        return None  # Such as a size that only a call can tell.
    parts = expand_declined(g.build(results), backends)
    for backend in filter(_is_fast, backends):
        if backend.declines(node) is None:
            return None
        if all(backend.declines(part) is None for part in parts.nodes):
            break
    return _Expansion(parts.nodes, parts.results, parts.conditions)


def expand_declined(graph: Graph, backends: Sequence[Backend]) -> Graph:
    """The graph with simpler operators in place of declined composites. Its nodes are edited and reused."""
    replaced: dict[Value, Value] = {}
    nodes, conditions = [], list(graph.conditions)
    for node in graph.nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        node.op = node.op.with_subgraphs([expand_declined(inner, backends) for inner in node.op.subgraphs])
        if (expansion := _expansion(node, backends)) is None:
            nodes.append(node)
            continue
        nodes += expansion.nodes
        conditions += expansion.conditions
        for output, result in zip(node.outputs, expansion.results, strict=True):
            replaced[output] = result
            result.name = result.name or output.name
    if not replaced:
        return graph
    return replace(
        graph,
        nodes=nodes,
        conditions=list(dict.fromkeys(conditions)),
        outputs={name: replaced.get(value, value) for name, value in graph.outputs.items()},
        states=[State(state.current, state.initial, replaced.get(state.next, state.next)) for state in graph.states],
    ).pruned()
