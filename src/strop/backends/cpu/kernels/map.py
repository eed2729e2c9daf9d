"""Chains of pointwise nodes, alone or after a slice, broadcast or transposition."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.epilogue import Epilogue, Place, tail_cycles
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine
from strop.backends.cpu.kernels.shuffles import is_near, load_picked, load_strided, load_transposed
from strop.backends.cpu.kernels.sweep import (
    ITEM_ELEMENTS,
    Batch,
    Sweep,
    copy_elements,
    offset_of,
    strides_of,
    unravel,
)
from strop.backends.cpu.targets import Target
from strop.backends.cpu.targets.target import SEGMENT_BYTES
from strop.graph import Dim, Encoding, Node, Shape, Value
from strop.graph.dims import ceil_div, product, typical
from strop.ops.elementwise import Pointwise, Reinterpret
from strop.ops.movement import Broadcast, Slice, Transpose
from strop.plan.fusion import Group
from strop.plan.tails import broadcast_strides

_BLOCK_BYTES = 128
_BLOCK_COLUMNS = 128
_ALIASING_BYTES = 1024
"""Rows a multiple of this apart share a few sets of the cache."""


def vector_plan(group: Group, target: Target) -> tuple[int, int]:
    """The lanes of a vector, and how many vectors to take at once."""
    if not group.tail:
        return target.lanes(group.output.dtype), 2
    values = [value for node in group.tail for value in (*node.inputs, node.output)]
    lanes = target.vector_bytes // max(4, *(value.encoding.decoded.itemsize for value in values))
    if group.output.quantization and group.output.dtype.itemsize <= 2:
        return lanes, 4 // group.output.dtype.itemsize
    return lanes, 4 if 8 <= tail_cycles(group) < 24 else 2


def map_cycles(group: Group, target: Target, per_vector: int = 2) -> Dim:
    return group.output.type.size * (per_vector + tail_cycles(group)) // vector_plan(group, target)[0]


@dataclass(frozen=True)
class _View:
    """The output's axes, merged as far as every input allows, and where their elements lie in the head's input."""

    shape: Shape
    strides: tuple[Dim, ...]
    start: Dim
    columns_axis: int
    """The output's first axis that is part of the last merged one."""


def _head_strides(group: Group) -> tuple[tuple[Dim, ...], Dim]:
    if group.head is None:
        return strides_of(group.output.shape), 0
    op, x = group.head.op, group.head.inputs[0]
    own = strides_of(x.shape)
    if isinstance(op, Transpose):
        return tuple(own[axis] for axis in op.permutation), 0
    if isinstance(op, Slice):
        start = sum((first * stride for first, stride in zip(op.starts, own, strict=True)), 0)
        return tuple(step * stride for step, stride in zip(op.steps, own, strict=True)), start
    return broadcast_strides(x, group.output.shape), 0


def _view(group: Group) -> _View:
    head, start = _head_strides(group)
    inputs = [head, *(broadcast_strides(value, group.output.shape) for value in group.side_inputs)]
    shape: list[Dim] = [1, 1]
    strides: list[list[Dim]] = [[0] * len(inputs)] * 2
    columns_axis = 0
    for axis, size in enumerate(group.output.shape):
        if size == 1:
            continue
        steps = [each[axis] for each in inputs]
        if shape[-1] != 1 and strides[-1] == [step * size for step in steps]:
            shape[-1], strides[-1] = shape[-1] * size, steps
        else:
            shape, strides, columns_axis = [*shape, size], [*strides, steps], axis
    return _View(tuple(shape), tuple(each[0] for each in strides), start, columns_axis)


class _Mapper:
    """Rows of the output in order, each read from the head's input at a fixed stride."""

    def __init__(self, group: Group, view: _View, machine: Machine) -> None:
        self.group, self.view = group, view
        lanes, unroll = vector_plan(group, machine.target)
        (*outer, rows, columns), (down, across) = view.shape, view.strides[-2:]
        is_short = isinstance(columns, int) and columns % lanes != 0
        self.interleaves = down == 1 and not is_near(across) and is_near(columns)
        is_compact = is_short and is_near(across) and is_near(down, 2 * int(columns))
        if not isinstance(columns, int) and across not in (0, 1):
            lanes, unroll = 1, 1
        self.sweep = Sweep(tuple(outer), rows, columns, lanes, unroll, is_short and (is_compact or self.interleaves))
        name = group.head.op.name.lower() if group.head else "map"
        self.k = Kernel(machine, name, items=self.sweep.items, cycles=map_cycles(group, machine.target))

    def generate(self) -> Kernel:
        epilogue = Epilogue(self.k, self.group, self.view.columns_axis)
        for batch in self.sweep.batches(self.k):
            epilogue.store(self._fetch(batch) if self.group.head else [], batch.places, lanes=self.sweep.lanes)
        return self.k

    def _fetch(self, batch: Batch) -> list[Var]:
        assert self.group.head is not None
        k, view, lanes = self.k, self.view, self.sweep.lanes
        source = k.input(self.group.head.inputs[0]) + k.size(view.start)
        source += offset_of(k, [*batch.outer, batch.row, batch.column], view.strides)
        if self.sweep.wraps and self.sweep.rows_at_once > 1:
            return self._fetch_rows(source, batch)
        starts = [source + offset_of(k, offsets, view.strides[-2:]) for offsets in batch.offsets]
        return [
            load_strided(k, start, view.strides[-1], lanes, place.count)
            for start, place in zip(starts, batch.places, strict=True)
        ]

    def _fetch_rows(self, source: Pointer, batch: Batch) -> list[Var]:
        """Vectors that run through several short rows."""
        k, lanes, columns, (down, across) = self.k, self.sweep.lanes, int(self.sweep.columns), self.view.strides[-2:]
        rows = batch.height
        cells = [(row, column) for row in range(rows) for column in range(columns)]
        if self.interleaves:
            planes = k.concat([(source + column * k.size(across)).load(rows) for column in range(columns)])
            whole = planes.shuffle(column * rows + row for row, column in cells)
            return [whole.part(at, lanes) for at in range(0, len(cells), lanes)]
        offsets = [row * int(down) + column * int(across) for row, column in cells]
        return [load_picked(source, offsets[at : at + lanes], lanes) for at in range(0, len(cells), lanes)]


def _moved_back(k: Kernel, start: Index, count: int, size: Index, tile: int) -> Iterator[Index]:
    """The tiles of part of an axis. One that would cross its end is moved back, and repeats some work."""
    for planned in k.range(start, k.min(start + count, size), tile):
        yield k.min(planned, size - tile)


def _transpose(group: Group, view: _View, axis: int, machine: Machine) -> Kernel:
    """Tiles of the output's last axis by `axis`, along which the input is contiguous."""
    assert group.head is not None
    x, height, width = group.head.inputs[0], view.shape[axis], view.shape[-1]
    lanes = min(vector_plan(group, machine.target)[0], 16)
    block = _BLOCK_BYTES // x.dtype.itemsize
    blocks = [*view.shape[:-1], ceil_div(width, _BLOCK_COLUMNS)]
    blocks[axis] = ceil_div(height, block)
    k = Kernel(machine, "transpose", items=product(blocks), cycles=map_cycles(group, machine.target, 4))
    epilogue, row_strides = Epilogue(k, group, view.columns_axis), strides_of(view.shape[:-1])
    # The inner loop finishes the output's cache lines, unless the input's would then evict each other.
    is_aliased = typical(view.strides[-1]) * x.dtype.itemsize % _ALIASING_BYTES == 0

    def move_block(indices: list[Index], down: int, across: int) -> None:
        top, left = indices[axis] * block, indices[-1] * _BLOCK_COLUMNS
        others = [0 if at == axis else index for at, index in enumerate(indices[:-1])]
        corner = k.input(x) + k.size(view.start) + offset_of(k, others, view.strides[:-1])
        first_row, step = offset_of(k, others, row_strides), k.size(view.strides[-1])
        loops = [
            _moved_back(k, top, block, k.size(height), down),
            _moved_back(k, left, _BLOCK_COLUMNS, k.size(width), across),
        ]
        for first in loops[is_aliased]:
            for second in loops[not is_aliased]:
                at, column = (second, first) if is_aliased else (first, second)
                sources = [corner + column * step + at + lane * step for lane in range(across)]
                vectors = load_transposed(k, sources, down, lanes if across > 1 else 1)
                rows = [first_row + (at + line) * k.size(row_strides[axis]) for line in range(down)]
                epilogue.store(vectors, [Place(row, column, across) for row in rows])

    tile = [min(SEGMENT_BYTES // x.dtype.itemsize, lanes), lanes]
    tile = [
        min(most, size) if isinstance(size, int) else most for most, size in zip(tile, (height, width), strict=True)
    ]
    for item in k.each_item():
        indices = unravel(k, item, blocks)
        fits = (k.size(height) >= tile[0]) & (k.size(width) >= tile[1])
        with k.when(fits):
            move_block(indices, *tile)
        if isinstance(fits, Var):
            with k.when(~fits):
                move_block(indices, 1, 1)
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    view = _view(group)
    mapper = _Mapper(group, view, machine)
    is_scattered = not is_near(view.strides[-1]) or (mapper.sweep.lanes == 1 and view.strides[-1] not in (0, 1))
    if is_scattered and 1 in view.strides[:-1] and not (mapper.interleaves and mapper.sweep.wraps):
        return [_transpose(group, view, view.strides.index(1), machine)]
    return [mapper.generate()]


def _declines(node: Node, target: Target) -> str | None:
    """Tries the node's formula, which tells whether every primitive that it needs exists for its dtype."""
    if any(value.type.is_per_axis for value in node.outputs):
        return "results cannot be quantized per axis"
    if not isinstance(node.op, Pointwise):
        return None
    k = Kernel(Machine(target), "trial")
    encodings = [Encoding(np.float32) if value.type.is_per_axis else value.encoding for value in node.inputs]
    try:
        node.op.apply(k.math, [k.full(1, each.decoded) for each in encodings], encodings, node.output.encoding)
    except NotImplementedError as error:
        return str(error)
    return None


def copy(source: Value, target: Value, machine: Machine) -> Kernel:
    """Copy a tensor's bytes."""
    size, step = source.type.nbytes, 4 * ITEM_ELEMENTS
    k = Kernel(machine, "copy", items=ceil_div(size, step), cycles=size // 16)
    start = 0 if k.items == 1 else k.begin * step
    stop = k.size(size) if k.items == 1 else k.min(k.end * step, k.size(size))
    copy_elements(k, k.input(source).view(np.uint8) + start, k.output(target).view(np.uint8) + start, stop - start)
    return k


FAMILY = Family((Pointwise, Reinterpret, Slice, Transpose, Broadcast), _generate, _declines)
