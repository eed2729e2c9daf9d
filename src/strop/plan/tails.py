"""What any backend needs to know about a group's tail: how its inputs broadcast, and which nodes are tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from strop.graph import Array, Dim, Node, Value
from strop.graph.dims import product
from strop.graph.evaluate import evaluate_node
from strop.ops.elementwise import Reinterpret
from strop.plan.fusion import Group


def _is_bytes(value: Value) -> bool:
    return value.quantization is not None and value.dtype.itemsize == 1 and not value.type.is_per_axis


@dataclass(frozen=True)
class Table:
    """A tensor's element for every code of `source`, lowest first."""

    source: Value
    entries: Array


def _table_of(node: Node, known: Mapping[Value, Table]) -> Table | None:
    """If a node's result follows from one tensor of bytes alone, by any route."""
    sources, arrays = set(), []
    for value in node.inputs:
        if value.constant is not None and value.type.size == 1:
            arrays.append(value.constant.reshape(()))
        elif value in known or (_is_bytes(value) and value.constant is None):
            table = known.get(value) or _all_codes(value)
            sources.add(table.source)
            arrays.append(table.entries)
        else:
            return None
    if len(sources) != 1 or any(value.type.is_per_axis for value in (*node.inputs, node.output)):
        return None
    flat = Node(node.op, node.inputs, [Value(node.output.type.with_shape((256,)))])
    return Table(sources.pop(), evaluate_node(flat, arrays, {})[0])


def _all_codes(value: Value) -> Table:
    low, high = value.encoding.code_range
    return Table(value, np.arange(low, high + 1).astype(value.dtype))


def tail_steps(group: Group) -> dict[Node, Table | None]:
    """The nodes to compute, in order. One with a table is a lookup of bytes, which stands for those that lead to it."""
    tables: dict[Value, Table] = {}
    for node in group.tail:
        if table := _table_of(node, tables):
            tables[node.output] = table
    steps: dict[Node, Table | None] = {}
    needed = {group.output}
    for node in reversed(group.tail):
        if node.output in needed:
            is_lookup = _is_bytes(node.output) and not isinstance(node.op, Reinterpret)
            table = steps[node] = tables.get(node.output) if is_lookup else None
            needed.update([table.source] if table else node.inputs)
    return dict(reversed(steps.items()))


def columns_axis(group: Group) -> int:
    """The first axis from which the output's axes can be merged into one row of columns."""
    shape = group.output.shape
    axis = max(len(shape) - 1, 0)
    if group.channel_ranges:
        return axis
    while axis > 0 and all(len(broadcast_runs(value, shape, axis - 1, len(shape))) <= 1 for value in group.side_inputs):
        axis -= 1
    return axis


def broadcast_strides(value: Value, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """How far apart a tensor's elements lie along each axis of a shape that it is broadcast to."""
    own = (1,) * (len(shape) - value.rank) + value.shape
    return tuple(0 if size == 1 else product(own[axis + 1 :]) for axis, size in enumerate(own))


def broadcast_runs(value: Value, shape: Sequence[Dim], start: int, stop: int) -> list[tuple[Dim, bool]]:
    """The output's axes in a range, merged into runs: each one's length, and whether `value` varies along it."""
    own = (1,) * (len(shape) - value.rank) + value.shape
    runs: list[tuple[Dim, bool]] = []
    for size, own_size in zip(shape[start:stop], own[start:stop], strict=True):
        if size != 1:
            merged = runs.pop()[0] if runs and runs[-1][1] == (own_size != 1) else 1
            runs.append((merged * size, own_size != 1))
    return runs
