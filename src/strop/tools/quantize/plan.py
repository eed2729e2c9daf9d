"""Which nodes of an optimized float graph run on codes, and whose range each rounded tensor takes.

Layers with weights become integer. The cheap nodes on a path from one to the next carry the codes along. Everything
else stays on real numbers, so a chain of activation functions is rounded only once, where a layer reads it.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from strop.graph import FLOAT32, Graph, Node, Value
from strop.ops.contraction import Contraction, ConvTranspose
from strop.ops.elementwise import Elementwise
from strop.ops.movement import Concat, Gather, Pad, Reshape, Slice, Transpose
from strop.ops.reduction import Pool, Reduce
from strop.ops.resize import Resize
from strop.tools.quantize.recipe import Recipe

_SMALLEST_TABLE = 2**16


def is_clip(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function == "clip"


def _is_weights(value: Value) -> bool:
    array = value.constant
    return array is not None and value.encoding == FLOAT32 and array.size > 0 and bool(np.isfinite(array).all())


def is_table(node: Node) -> bool:
    """Whether a node looks rows up in a large constant, as an embedding does."""
    if node.op != Gather(0) or node.inputs[0].rank != 2:
        return False
    return _is_weights(node.inputs[0]) and int(node.inputs[0].type.size) >= _SMALLEST_TABLE


def weighted_layers(graph: Graph, recipe: Recipe) -> list[Node]:
    """The nodes whose weights can be stored as integers."""

    def qualifies(node: Node) -> bool:
        if not isinstance(node.op, Contraction):
            return is_table(node) and not recipe.round_all
        x, *constants = node.inputs
        if recipe.is_dynamic and isinstance(node.op, ConvTranspose):
            return False
        return x.constant is None and x.encoding == node.output.encoding == FLOAT32 and all(map(_is_weights, constants))

    return list(filter(qualifies, graph.nodes))


def keeps_codes(node: Node) -> bool:
    """Whether a node's results are among its first input's values and zero, so that it needs no range of its own."""
    op = node.op
    if isinstance(op, Pad):
        return all(fill.constant == 0 for fill in node.inputs[1:])
    return isinstance(op, Reshape | Transpose | Slice | Gather) or (isinstance(op, Pool) and op.function == "max")


def carried(node: Node) -> list[Value]:
    """The inputs that a cheap node could take as codes; none for any other node."""
    op: Any = node.op
    if len(node.outputs) != 1 or node.output.encoding != FLOAT32:
        return []
    is_sum = op == Elementwise("add") and all(value.constant is None for value in node.inputs)
    if is_sum or isinstance(op, Concat):
        return node.inputs
    averages = isinstance(op, Pool | Resize) or (isinstance(op, Reduce) and op.function == "mean")
    return node.inputs[:1] if averages or keeps_codes(node) or is_clip(node) else []


class Plan:
    """`carriers` are the cheap nodes that run on codes, and `rounded` the tensors that exist as codes."""

    def __init__(self, graph: Graph, layers: Collection[Node], recipe: Recipe) -> None:
        self.graph, self.layers = graph, set(layers)
        self.carriers: set[Node] = set()
        self.rounded: set[Value] = set()
        self._users, self._results = graph.users(), set(graph.results)
        if recipe.is_dynamic:
            return
        products = {node for node in layers if isinstance(node.op, Contraction)}
        if recipe.integer_io:
            border = *graph.inputs.values(), *graph.outputs.values()
            self.rounded.update(value for value in border if value.encoding == FLOAT32)
        downstream = self.rounded.intersection(graph.inputs.values())
        for node in graph.nodes:
            if node in products or not downstream.isdisjoint(carried(node)):
                downstream.add(node.output)
        for node in reversed(graph.nodes):
            if node in products:
                self.rounded.update([node.inputs[0], node.output] if recipe.round_all else node.inputs[:1])
            elif carried(node) and node.output in self.rounded and node.output in downstream:
                self.carriers.add(node)
                self.rounded.update(carried(node))

    def range_source(self, value: Value) -> Value:
        """The tensor to measure. What only an activation or a concatenation reads takes the range of their result."""
        while len(users := self._users[value]) == 1 and value not in self._results:
            (user,) = users
            passes_on = user in self.carriers and isinstance(user.op, Reshape | Transpose | Concat)
            if not (passes_on or is_clip(user)):
                break
            value = user.output
        return value
