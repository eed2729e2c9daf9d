"""Grouping nodes so that pointwise ones run on results that are still in registers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from strop.graph import Graph, Node, Value
from strop.ops.elementwise import Pointwise, Reinterpret

# Longer chains only add register pressure and compile time.
_LONGEST_TAIL = 24


@dataclass(eq=False)
class Group:
    """At most one `head` of any kind, and a `tail` of pointwise nodes that all have the head's output shape.

    Only the last node's outputs are seen outside the group.
    """

    head: Node | None = None
    tail: list[Node] = field(default_factory=list)
    channel_ranges: dict[Value, Node] = field(default_factory=dict)
    """Side inputs that are not stored, each with the slice or padding of the last axis that gives it."""

    @property
    def nodes(self) -> list[Node]:
        return [self.head, *self.tail] if self.head else self.tail

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].outputs

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    @property
    def side_inputs(self) -> list[Value]:
        """What the tail reads from outside the group."""
        inside = {output for node in self.nodes for output in node.outputs}
        return list(dict.fromkeys(value for node in self.tail for value in node.inputs if value not in inside))

    @property
    def inputs(self) -> list[Value]:
        return [*(self.head.inputs if self.head else ()), *self.side_inputs]

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(layer for node in self.nodes for layer in node.layers))


def is_pointwise(node: Node) -> bool:
    return isinstance(node.op, Pointwise | Reinterpret)


def fuse(graph: Graph, takes_tail: Callable[[Node], bool]) -> list[Group]:
    """The graph's nodes in groups, in an order in which they can run."""
    users, results = graph.users(), set(graph.results)
    group_of: dict[Node, Group] = {}
    groups = []

    def joinable(node: Node) -> Group | None:
        if len(node.outputs) != 1 or node.output in results or node.output.type.is_per_axis:
            return None
        readers = users[node.output]
        if not readers or not all(map(is_pointwise, readers)) or len({group_of[user] for user in readers}) > 1:
            return None
        group = group_of[readers[0]]
        fits = len(group.tail) < _LONGEST_TAIL if is_pointwise(node) else group.head is None and takes_tail(node)
        return group if fits and node.output.shape == group.output.shape else None

    # Going backwards, each node joins the one group that reads it, so a group runs where its last node stood.
    for node in reversed(graph.nodes):
        if (group := joinable(node)) is None:
            groups.append(group := Group())
        if is_pointwise(node):
            group.tail.insert(0, node)
        else:
            group.head = node
        group_of[node] = group
    return groups[::-1]
