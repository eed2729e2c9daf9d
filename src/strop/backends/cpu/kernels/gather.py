"""Picking and placing elements by index. Every index is checked before it is used."""

import operator
from collections.abc import Iterator

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine
from strop.backends.cpu.kernels.map import copy
from strop.backends.cpu.kernels.sweep import (
    ITEM_ELEMENTS,
    as_bits,
    copy_elements,
    offset_of,
    row_kernel,
    spans,
    strides_of,
    unravel,
)
from strop.backends.cpu.targets import Target
from strop.graph import Dim, Node
from strop.graph.dims import ceil_div, product, typical
from strop.ops.indexing import GatherElements, GatherND, Scatter, ScatterElements, ScatterND
from strop.ops.movement import Gather
from strop.plan.fusion import Group


def checked_index(k: Kernel, source: Pointer, size: Dim) -> Var:
    """The index at `source`, counted from the start of its axis."""
    index, limit = [source.load().to(np.int64)], k.index(k.size(size)).view(np.uint64)
    # One test serves the usual index, which is not negative.
    with k.when(k.intrinsic("expect", index[0].view(np.uint64) >= limit, False), index):
        index[0] += k.size(size) if source.dtype.kind == "i" else 0
        k.fail_if(index[0].view(np.uint64) >= limit, f"an index is outside an axis of {size} elements")
    return index[0]


class _Picks:
    """An indexed operator as [rows, columns] picks, each of a block of neighbouring elements of its data."""

    def __init__(self, node: Node) -> None:
        self.op, (self.x, self.indices) = node.op, node.inputs[:2]
        x, indices = self.x.shape, self.indices.shape
        self.batch_axes = self.op.batch_dims if isinstance(self.op, GatherND) else 0
        self.block: Dim = 1
        if isinstance(self.op, Gather):
            self.rows, self.columns, self.block = x[: self.op.axis], product(indices), product(x[self.op.axis + 1 :])
        elif isinstance(self.op, GatherElements | ScatterElements):
            self.rows, self.columns = indices[:-1], indices[-1]
        else:
            self.rows, self.columns = x[: self.batch_axes], product(indices[self.batch_axes : -1])
            self.block = product(x[self.batch_axes + int(indices[-1]) :])

    def offsets(self, k: Kernel, row: Index, start: Index, stop: Index) -> Iterator[tuple[Index, Index]]:
        """For some picks of a row, where the block lies in the data and where among all picked elements."""
        op, shape, strides, indices = self.op, self.x.shape, list(strides_of(self.x.shape)), k.input(self.indices)
        first = row * k.size(self.columns)
        if isinstance(op, GatherElements | ScatterElements):
            step, strides[op.axis] = strides[op.axis], 0
            base = offset_of(k, unravel(k, row, self.rows), strides[:-1])
        else:
            base = row * k.size(product(shape[len(self.rows) :]))
        for column in k.range(start, stop):
            if isinstance(op, Gather):
                offset = checked_index(k, indices + column, shape[op.axis]) * k.size(self.block)
            elif isinstance(op, GatherElements | ScatterElements):
                offset = checked_index(k, indices + first + column, shape[op.axis]) * k.size(step)
                offset += column * k.size(strides[-1])
            else:
                depth = int(self.indices.shape[-1])
                axes, source = range(self.batch_axes, self.batch_axes + depth), indices + (first + column) * depth
                place = [checked_index(k, source + at, shape[axis]) for at, axis in enumerate(axes)]
                offset = k.index(offset_of(k, place, [strides[axis] for axis in axes]))
            yield base + offset, (first + column) * k.size(self.block)


def _gather(node: Node, machine: Machine) -> Kernel:
    picks = _Picks(node)
    each = min(max(ITEM_ELEMENTS // max(typical(picks.block), 1), 1), ITEM_ELEMENTS // 8)
    parts = ceil_div(picks.columns, each)
    cycles = min(each, typical(picks.columns)) * (2 + picks.block * node.output.dtype.itemsize // 16)
    k, pieces = row_kernel(machine, "gather", product(picks.rows) * parts, cycles)
    source, target = as_bits(k.input(picks.x)), as_bits(k.output(node.output))
    for piece in pieces:
        row, part = unravel(k, piece, (product(picks.rows), parts))
        for found, place in picks.offsets(k, row, part * each, k.min(part * each + each, k.size(picks.columns))):
            copy_elements(k, source + found, target + place, k.size(picks.block))
    return k


def _scatter(node: Node, op: Scatter, machine: Machine) -> Kernel:
    """One work item, since updates apply in order."""
    picks, k = _Picks(node), Kernel(machine, "scatter", cycles=node.inputs[2].type.size)
    updates, target = k.input(node.inputs[2]), k.output(node.output)
    combiners = {"add": operator.add, "mul": operator.mul, "max": k.math.maximum, "min": k.math.minimum}
    lanes = 1 if picks.block == 1 else k.target.lanes(target.dtype)
    for row in k.range(k.size(product(picks.rows))):
        for place, update in picks.offsets(k, row, 0, k.size(picks.columns)):
            if op.combine == "replace":
                copy_elements(k, as_bits(updates) + update, as_bits(target) + place, k.size(picks.block))
                continue
            for at, ((_, count),) in spans(k, k.size(picks.block), lanes):
                old, new = (target + place + at).load(lanes, count), (updates + update + at).load(lanes, count)
                (target + place + at).store(combiners[op.combine](old, new), count)
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    if isinstance(node.op, Scatter):
        return [copy(node.inputs[0], node.output, machine), _scatter(node, node.op, machine)]
    return [_gather(node, machine)]


def _declines(node: Node, target: Target) -> str | None:
    if node.inputs[1].quantization:
        return "indices cannot be quantized"
    if not isinstance(node.op, Scatter):
        return None
    encoding = node.output.encoding
    if {node.inputs[0].encoding, node.inputs[2].encoding} != {encoding}:
        return "data, updates and result must have one encoding"
    is_plain = encoding.decoded == encoding.dtype and encoding.dtype.kind != "b"
    return None if is_plain or node.op.combine == "replace" else f"there is no kernel to combine {encoding} updates"


FAMILY = Family((Gather, GatherElements, GatherND, ScatterElements, ScatterND), _generate, _declines, takes_tail=False)
