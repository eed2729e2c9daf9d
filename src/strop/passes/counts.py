"""Repeated operators whose result sizes depend on data. Each has a symbol of its own, so no rule can merge them."""

from dataclasses import replace

from strop.graph import Dim, Graph, Node, Value, symbol
from strop.ops.indexing import Counting


def merge_counts(graph: Graph) -> Graph:
    """The graph with one such node for each operator and input, and one symbol for its count. Edits its argument."""
    firsts: dict[tuple[Counting, Value], Node] = {}
    values: dict[Value, Value] = {}
    symbols: dict[str, Dim] = {}
    nodes, results = [], set(graph.results)
    for node in graph.nodes:
        node.inputs = [values.get(value, value) for value in node.inputs]
        if isinstance(node.op, Counting) and results.isdisjoint(node.outputs):
            first = firsts.setdefault((replace(node.op, count=symbol("any")), node.inputs[0]), node)
            if first is not node:
                values.update(zip(node.outputs, first.outputs, strict=True))
                symbols[str(node.op.count.name)] = first.op.defines[0]
                continue
        nodes.append(node)
    if not symbols:
        return graph
    merged = replace(graph, nodes=nodes).copy(symbols)
    merged.conditions = list(dict.fromkeys(one for one in merged.conditions if one.left != one.right))
    return merged
