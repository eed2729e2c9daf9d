"""Running a graph so that its inner tensors can be seen, and replaced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import strop
from strop.graph import Array, Bindings, Graph, Value
from strop.graph.dims import symbols_of
from strop.graph.evaluate import bind_shapes
from strop.passes import optimize
from strop.runtime.arrays import check_shape
from strop.tools.samples import Feeds


def settled(graph: Graph, feeds: Feeds) -> Graph:
    """The optimized graph that serves this call: the general one, or one read again for these inputs."""
    is_general = not graph.is_deferred
    if is_general:
        for name, value in graph.inputs.items():
            check_shape(name, feeds[name].shape, value.type)
        bindings: Bindings = {}
        bind_shapes(graph.inputs.values(), [feeds[name] for name in graph.inputs], bindings)
        is_general = not any(condition.failure(bindings) for condition in graph.conditions)
    if not is_general and graph.specialize is not None:
        shapes = {name: array.shape for name, array in feeds.items()}
        graph = graph.specialize(shapes, {name: feeds[name] for name in graph.specialize_on})
        if graph.is_deferred and graph.specialize is not None:  # Now it knows which inputs' contents it needs.
            graph = graph.specialize(shapes, {name: feeds[name] for name in graph.specialize_on})
    return replace(optimize(graph), specialize=None)


def observe(
    graph: Graph,
    values: Sequence[Value],
    feeds: Feeds,
    options: Mapping[str, Any],
    substitutes: Mapping[Value, Array] | None = None,
) -> dict[Value, Array]:
    """These values' contents. Whatever reads a value in `substitutes` gets that array instead of the computed one."""
    probed = replace(graph, outputs={str(index): value for index, value in enumerate(values)}).copy()
    feeds = {name: feeds[name] for name in graph.inputs}
    stand_ins: dict[Value, Value] = {}
    # A size that depends on data must keep coming from the node that defines it.
    free = symbols_of(symbol for node in graph.nodes for symbol in node.op.defines)
    for index, (value, copy) in enumerate(zip(values, probed.outputs.values(), strict=True)):
        if substitutes and value in substitutes and free.isdisjoint(symbols_of(value.shape)):
            name = f"strop: substitute {index}"
            probed.inputs[name] = stand_ins[copy] = Value(value.type, name)
            feeds[name] = substitutes[value]
    for node in probed.nodes:
        node.inputs = [stand_ins.get(value, value) for value in node.inputs]
    return dict(zip(values, strop.compile(probed, **options).run(feeds).values(), strict=True))
