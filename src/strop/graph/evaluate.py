"""Running nodes and graphs by their operators' NumPy meaning."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from strop.graph.conditions import Condition
from strop.graph.dims import Bindings, Expr, evaluate
from strop.graph.errors import RunError, UnsupportedError
from strop.graph.graph import Graph, Node, Value
from strop.graph.types import Array
from strop.graph.verify import check_type


def bind_shapes(values: Iterable[Value], arrays: Iterable[Array], bindings: Bindings) -> None:
    """Give each dimension that is one bare symbol the size that its array has."""
    for value, array in zip(values, arrays, strict=True):
        for dim, size in zip(value.shape, array.shape, strict=True):
            if isinstance(dim, Expr) and dim.name:
                bindings[dim.name] = size


def check_conditions(conditions: Iterable[Condition], bindings: Bindings) -> None:
    """Those with a symbol that is not bound yet wait for the node that defines it."""
    for condition in conditions:
        if condition.symbols <= bindings.keys() and (failure := condition.failure(bindings)):
            raise RunError(failure)


def evaluate_node(node: Node, arrays: Sequence[Array], bindings: Bindings) -> list[Array]:
    """A node's stored outputs. Symbols that it defines are added to `bindings`."""
    try:
        for output in node.outputs:
            if not output.type.is_static and not node.op.defines:
                check_type(output.type.with_shape(evaluate(dim, bindings) for dim in output.shape))
        with np.errstate(all="ignore"):
            results = node.op.substitute(bindings).compute(node, arrays, bindings)
    except (RunError, UnsupportedError) as error:
        raise type(error)(f"{node!r}: {error}") from None
    if node.op.defines:
        bind_shapes(node.outputs, results, bindings)
    return results


def evaluate_graph(
    graph: Graph,
    sources: Sequence[Array],
    bindings: Bindings | None = None,
    run_node: Callable[[Node, Sequence[Array], Bindings], list[Array]] = evaluate_node,
) -> list[Array]:
    """`graph.results` from arrays for `graph.sources`. They may be views of the sources or of constants."""
    bindings = {} if bindings is None else bindings
    bind_shapes(graph.sources, sources, bindings)
    check_conditions(graph.conditions, bindings)
    live = dict(zip(graph.sources, sources, strict=True))
    last_use: dict[Value, Node | None] = {value: node for node in graph.nodes for value in node.inputs}
    last_use.update(dict.fromkeys(graph.results))

    def fetch(values: Iterable[Value]) -> list[Array]:
        return [live[value] if value.constant is None else value.constant for value in values]

    for node in graph.nodes:
        live.update(zip(node.outputs, run_node(node, fetch(node.inputs), bindings), strict=True))
        if node.op.defines:
            check_conditions(graph.conditions, bindings)
        for value in node.inputs:
            if last_use[value] is node:
                live.pop(value, None)
    return fetch(graph.results)
