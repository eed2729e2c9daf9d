"""Choosing the order of axes in which each stretch of a graph runs.

A region is a connected set of nodes that can work in any order of axes. Its border is made of
transposes and of nodes that cannot. Each region takes the order that leaves the fewest bytes to
transpose at its border; its nodes are wrapped in transposes, which then cancel.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from strop.graph import Node, Op, Value
from strop.graph.dims import typical
from strop.ops.attention import Attention
from strop.ops.elementwise import Pointwise, Reinterpret
from strop.ops.indexing import Cumulative
from strop.ops.movement import Broadcast, Concat, Gather, Pad, Slice, Transpose
from strop.ops.reduction import ArgReduce, Normalize, Reduce, Softmax
from strop.passes.axes import Order, inverse, long_axes, with_rank
from strop.passes.driver import Rewriter
from strop.passes.patterns import Match, Rule, made_by, rule

_WITH_ONE_AXIS = (Concat, Gather, Softmax, ArgReduce, Cumulative)
_FLEXIBLE = (Pointwise, Reinterpret, Pad, Slice, Broadcast, Reduce, Normalize, *_WITH_ONE_AXIS)
# These break ties. A transpose right after a producer keeps the region from fusing into it.
_COST_AT_AN_INPUT, _COST_INSIDE, _COST_AFTER_A_PRODUCER = 9, 10, 11


def _is_history(part: Value, axis: int) -> bool:
    """An input that is joined along a free axis is usually a decoder's cache, far longer than what it is joined to."""
    return part.producer is None and not isinstance(part.shape[axis], int)


def _is_flexible(node: Node) -> bool:
    if not isinstance(node.op, _FLEXIBLE) or node.output.rank < 2:
        return False
    if isinstance(node.op, Gather) and node.inputs[1].rank != 1:
        return False
    if isinstance(node.op, Concat) and any(_is_history(part, node.op.axis) for part in node.inputs):
        return False
    return not any(value.type.is_per_axis for value in (*node.inputs, node.output))


def _data(node: Node) -> list[Value]:
    """The inputs whose axes line up with the output's."""
    return node.inputs[:1] if isinstance(node.op, Pad | Gather) else node.inputs


def _reordered(op: Op, order: Order) -> Op:
    """The operator for tensors that have been transposed by `order`."""

    def arranged(items: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(items[axis] for axis in order)

    if isinstance(op, _WITH_ONE_AXIS):
        return replace(op, axis=order.index(op.axis))
    if isinstance(op, Reduce | Normalize):
        return replace(op, axes=tuple(sorted(map(order.index, op.axes))))
    if isinstance(op, Slice):
        return Slice(arranged(op.starts), arranged(op.steps), arranged(op.shape))
    if isinstance(op, Pad):
        return replace(op, pads=arranged(op.pads))
    return Broadcast(arranged(op.shape)) if isinstance(op, Broadcast) else op


class _Region:
    def __init__(self, g: Rewriter, seed: Node) -> None:
        self.g, self.rank = g, seed.output.rank
        self.nodes = {seed: None}
        self.values: dict[Value, None] = {}
        pending = [seed]
        while pending:
            node = pending.pop()
            for value in (*_data(node), node.output):
                # Constants and vectors take any order for nothing, so they tie no nodes together.
                if value in self.values or value.constant is not None or len(long_axes(value.shape)) < 2:
                    continue
                self.values[value] = None
                for other in self._sharing(value):
                    self.nodes[other] = None
                    pending.append(other)

    def _sharing(self, value: Value) -> Iterator[Node]:
        """The nodes that join the region because they share this value with it."""
        if value.rank == self.rank:
            for node in filter(None, (value.producer, *self.g.readers(value))):
                if node not in self.nodes and _is_flexible(node) and node.output.rank == self.rank:
                    yield node

    def border(self) -> Iterator[tuple[Node, Order]]:
        """The transposes next to the region, each with the order that would cancel it."""
        for value in self.values:
            if value.rank == self.rank:
                if source := made_by(value, Transpose):
                    yield source, inverse(source.op.permutation)
                for reader in self.g.readers(value):
                    if isinstance(reader.op, Transpose):
                        yield reader, reader.op.permutation

    def cost(self, order: Order) -> int:
        return sum(self._cost_of(value, order) for value in self.values)

    def _gives_heads(self, node: Node) -> bool:
        """Whether a node's result serves only as the queries, keys or values of attention."""
        readers = self.g.readers(node.output)
        is_heads = (isinstance(reader.op, Attention) and node.output not in reader.inputs[3:] for reader in readers)
        return all(is_heads) and not self.g.is_result(node.output)

    def _cost_of(self, value: Value, order: Order) -> int:
        """The value is moved once for each order that it is needed in, other than the one that it comes in."""
        shape, plain = with_rank(value.shape, self.rank), tuple(range(self.rank))
        given, origin = plain, value
        if value.producer in self.nodes:
            given = order
        elif value.rank == self.rank and (source := made_by(value, Transpose)):
            given, origin = inverse(source.op.permutation), source.inputs[0]
        needed = {plain} if self.g.is_result(value) else set()
        to_attention = []
        for reader in self.g.readers(value):
            if isinstance(reader.op, Transpose) and value.rank == self.rank:
                if self._gives_heads(reader):
                    to_attention.append(reader.op.permutation)
                else:
                    needed.add(reader.op.permutation)
            else:
                needed.add(order if reader in self.nodes else plain)
        for batch, length, heads, depth in to_attention:  # It reads a cache that has its heads first just as well.
            if (batch, heads, length, depth) not in (given, *needed):
                needed.add((batch, length, heads, depth))
        distinct = {tuple(axis for axis in one if shape[axis] != 1) for one in (given, *needed)}
        if origin.producer is None:
            weight = _COST_AT_AN_INPUT
        else:
            weight = _COST_INSIDE if origin.producer in self.nodes else _COST_AFTER_A_PRODUCER
        return (len(distinct) - 1) * weight * typical(value.type.nbytes)


def plan_orders(g: Rewriter) -> dict[Node, Order]:
    """A better order for each node that has one. It may pay to plan again once these are in place."""
    orders: dict[Node, Order] = {}
    visited: set[Node] = set()
    claimed: set[Node] = set()  # A transpose can be cancelled from one side only.
    for node in g.graph.nodes:
        if node in visited or not _is_flexible(node):
            continue
        region = _Region(g, node)
        visited.update(region.nodes)
        border = dict(region.border())
        if not border or not claimed.isdisjoint(border):
            continue
        plain = tuple(range(region.rank))
        best = min(dict.fromkeys((plain, *border.values())), key=region.cost)
        if best != plain:
            claimed.update(border)
            orders.update(dict.fromkeys(region.nodes, best))
    return orders


def follow(orders: dict[Node, Order]) -> Rule:
    """The rule that carries out a plan."""

    @rule(Match(_FLEXIBLE))
    def reorder(g: Rewriter, node: Node) -> Value | None:
        """f(x) == transpose(f'(transpose(x, order)), inverse(order))"""
        if (order := orders.get(node)) is None:
            return None
        data = [
            g.transpose(g.reshape(value, with_rank(value.shape, len(order))), order)
            if value.rank or len(node.inputs) == 1
            else value
            for value in _data(node)
        ]
        out = None if node.op.moves_data else node.output.encoding
        result = g.apply(_reordered(node.op, order), *data, *node.inputs[len(data) :], out=out)
        return g.transpose(result, inverse(order))

    return reorder
