"""Values, nodes and graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from strop.graph.conditions import Condition
from strop.graph.dims import Dim, Shape, substitute, symbols_of
from strop.graph.op import Op
from strop.graph.types import Array, Encoding, Quantization, TensorType


@dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph: an input, a state, a constant, or the output of its `producer`."""

    type: TensorType
    name: str = ""
    producer: Node | None = None
    constant: Array | None = None

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"

    def __getstate__(self) -> dict[str, Any]:
        """Without the producer, which restores the link itself: following it would recurse once per layer."""
        return {**vars(self), "producer": None}

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def encoding(self) -> Encoding:
        return self.type.encoding

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.encoding.dtype

    @property
    def quantization(self) -> Quantization | None:
        return self.type.encoding.quantization


@dataclass(eq=False, repr=False)
class Node:
    """One use of an operator. `layers` names the layers of the file that it stands for."""

    op: Op
    inputs: list[Value]
    outputs: list[Value]
    layers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"{self.op.name} {', '.join(map(repr, self.layers))}".rstrip()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for output in self.outputs:
            output.producer = self

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def symbols(self) -> set[str]:
        """Every symbol in this node's attributes, types and subgraphs."""
        dims = [dim for value in self.inputs + self.outputs for dim in value.shape]
        inner = (node.symbols() for subgraph in self.op.subgraphs for node in subgraph.nodes)
        return symbols_of([*dims, *self.op.symbolic_attributes()]).union(*inner)


@dataclass(eq=False)
class State:
    """A tensor kept between calls: a call reads `current` and leaves `next` for the following one."""

    current: Value
    initial: Array
    next: Value


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run. A subgraph sees outer symbols, but outer values only as inputs.

    `specialize(shapes, values)` reads the model again for concrete input shapes, and for the contents
    of the inputs named in `specialize_on`. A call needs it when it breaks one of the `conditions`, and
    always if the graph `is_deferred`: then nothing but the names of inputs and outputs is known.
    """

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    nodes: list[Node]
    states: list[State] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    specialize: Callable[[dict[str, tuple[int | str, ...]], dict[str, Array]], Graph] | None = None
    specialize_on: tuple[str, ...] = ()
    is_deferred: bool = False

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes from {list(self.inputs)} to {list(self.outputs)}>"

    def __getstate__(self) -> dict[str, Any]:
        # Nodes first, or pickle would follow the outputs' producers as deep as the graph is.
        return {"nodes": self.nodes, **self.__dict__}

    @property
    def sources(self) -> list[Value]:
        """What a call starts from: inputs, then states."""
        return [*self.inputs.values(), *(state.current for state in self.states)]

    @property
    def results(self) -> list[Value]:
        """What a call must compute: outputs, then next states."""
        return [*self.outputs.values(), *(state.next for state in self.states)]

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for subgraph in node.op.subgraphs:
                yield from subgraph.walk()

    def users(self) -> defaultdict[Value, list[Node]]:
        """The nodes that read each value, once per reading."""
        users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    def pruned(self) -> Graph:
        """This graph without the nodes that no result needs. The others are shared with it."""
        needed = set(self.results)
        symbols = symbols_of(dim for value in needed for dim in value.shape)
        has_data_symbols = any(node.op.defines for node in self.nodes)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or symbols & symbols_of(node.op.defines):
                kept.append(node)
                needed.update(node.inputs)
                if has_data_symbols:
                    symbols |= node.symbols()
        return replace(self, nodes=kept[::-1])

    def copy(self, symbols: Mapping[str, Dim] | None = None) -> Graph:
        """A graph that can be edited without touching this one, with any given symbols replaced."""
        known = symbols or {}
        copies: dict[Value, Value] = {}

        def copied(value: Value) -> Value:
            if value not in copies:
                shape = [substitute(dim, known) for dim in value.shape] if known else None
                tensor = value.type if shape is None else value.type.with_shape(shape)
                copies[value] = Value(tensor, value.name, None, value.constant)
            return copies[value]

        nodes = []
        for node in self.nodes:
            op = node.op.substitute(known).with_subgraphs([inner.copy(known) for inner in node.op.subgraphs])
            nodes.append(Node(op, list(map(copied, node.inputs)), list(map(copied, node.outputs)), node.layers))
            for output in nodes[-1].outputs:
                output.producer = nodes[-1]
        return replace(
            self,
            inputs={name: copied(value) for name, value in self.inputs.items()},
            outputs={name: copied(value) for name, value in self.outputs.items()},
            nodes=nodes,
            states=[State(copied(state.current), state.initial, copied(state.next)) for state in self.states],
            conditions=[
                replace(condition, left=substitute(condition.left, known), right=substitute(condition.right, known))
                for condition in self.conditions
            ],
            metadata=dict(self.metadata),
        )
