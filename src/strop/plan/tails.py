"""What any backend needs to know about a group's tail: how its inputs broadcast, and which nodes are tables."""

from collections.abc import Sequence

import numpy as np

from strop.graph import Array, Dim, Node, Value
from strop.graph.dims import product
from strop.graph.evaluate import evaluate_node
from strop.plan.fusion import Group


def _is_bytes(value: Value) -> bool:
    return value.quantization is not None and value.dtype.itemsize == 1 and not value.type.is_per_axis


def byte_table(node: Node, source: Value) -> Array | None:
    """A node's code for every code of `source`, lowest first, if nothing else varies."""
    fixed = [value for value in node.inputs if value is not source]
    if not (_is_bytes(source) and _is_bytes(node.output)) or any(v.constant is None or v.type.size != 1 for v in fixed):
        return None
    low, high = source.encoding.code_range
    codes = np.arange(low, high + 1).astype(source.dtype)
    arrays = [codes if value.constant is None else value.constant.reshape(()) for value in node.inputs]
    flat = Node(node.op, node.inputs, [Value(node.output.type.with_shape((256,)))])
    return evaluate_node(flat, arrays, {})[0]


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
