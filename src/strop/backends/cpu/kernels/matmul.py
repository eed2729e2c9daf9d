"""Batched matrix products whose second operand is not known until the call, and is packed as it is used."""

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import widen_half, zero_point
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.backends.cpu.kernels.tile import Tile, accumulate, choose_tile
from strop.backends.cpu.targets import Dot, Target
from strop.backends.cpu.targets.target import FLOAT32_DOT, FLOAT64_DOT
from strop.graph import Dim, Node, Shape, Value
from strop.graph.dims import ceil_div, minimum, product, typical
from strop.ops.contraction import MatMul
from strop.plan.fusion import Group

# Enough rows to repay packing a panel, and few enough to stay in cache.
_BLOCK_ROWS = 192


def _dot_for(node: Node, target: Target) -> Dot:
    x, w = node.inputs[:2]
    if x.dtype.kind not in "iu":
        return FLOAT64_DOT if x.dtype == np.float64 else FLOAT32_DOT
    length = x.shape[-1]
    cannot_wrap = isinstance(length, int) and length * 255**2 < 2**31
    is_exact = x.dtype.itemsize == w.dtype.itemsize == 1 and (cannot_wrap or not x.quantization)
    return target.integer_dots[-1] if is_exact else FLOAT64_DOT


def _matrix(k: Kernel, value: Value, batch: Shape, index: Index) -> Pointer:
    """An operand's matrix for one index into the broadcast leading axes."""
    start = k.input(value)
    stride: Dim = product(value.shape[-2:])
    for size, own in zip(batch[::-1], value.shape[-3::-1], strict=False):
        index, position = k.divmod(index, k.size(size))
        if own != 1:
            start, stride = start + position * k.size(stride), stride * size
    return start


def _operand(k: Kernel, stored: Var, value: Value, dtype: np.dtype[np.generic]) -> Var:
    if value.encoding.is_half:
        return widen_half(k, stored)
    if not value.quantization or value.type.is_per_axis:  # Per axis, only zero points of zero are accepted.
        return stored.to(dtype)
    return stored.to(dtype) - zero_point(value.encoding)


def _pack_panel(k: Kernel, tile: Tile, w: Value, source: Pointer, panel: Pointer, counts: list[Index]) -> None:
    length, columns, depth = k.size(w.shape[-2]), k.size(w.shape[-1]), tile.depth
    for step in k.range((length + depth - 1) // depth):
        for vector, count in enumerate(counts):
            # A row past the end meets zeros in the data, so the last one stands in for it.
            rows = [
                source + k.min(step * depth + at, length - 1) * columns + vector * tile.lanes for at in range(depth)
            ]
            together = k.concat([_operand(k, row.load(tile.lanes, count), w, panel.dtype) for row in rows])
            mixed = together.shuffle(np.arange(together.lanes).reshape(depth, -1).T.ravel())
            (panel + step * tile.step_elements + vector * mixed.lanes).store(mixed)


def _finish(k: Kernel, node: Node, sums: Var, column: Index, count: Index) -> Var:
    x, op = node.inputs[0], node.op
    assert isinstance(op, MatMul)
    if len(node.inputs) > 2:
        bias = node.inputs[2]
        if x.quantization and bias.constant is not None:
            start = k.weights(op.integer_bias(node, bias.constant))
        else:
            start = k.input(bias)
        addend = (start + column).load(sums.lanes, count)
        sums = sums.to(np.float64) if x.quantization else sums
        sums = sums + (widen_half(k, addend) if bias.encoding.is_half and not x.quantization else addend.to(sums.dtype))
    if not x.quantization:
        return sums.to(np.int64).to(np.int32) if x.dtype.kind in "iu" and sums.is_float else sums
    multiplier = op.multiplier(node)
    scale = (k.weights(multiplier) + column).load(sums.lanes, count) if multiplier.ndim else float(multiplier)
    return sums.to(np.float32) * scale


def generate(group: Group, machine: Machine) -> list[Kernel]:
    """An item is one panel of columns for one block of rows."""
    node = group.head
    assert node is not None
    x, w = node.inputs[:2]
    *batch, rows, columns = node.output.shape
    length, dot = x.shape[-1], _dot_for(node, machine.target)
    lanes = machine.target.lanes(dot.sums)
    tile = choose_tile(machine.target, dot, typical(rows), max(typical(columns), lanes), typical(length))
    blocks, panels = ceil_div(rows, _BLOCK_ROWS), ceil_div(columns, tile.columns)
    k = Kernel(machine, "batched product", items=product(batch) * blocks * panels)
    k.multiply_adds, k.is_integer = node.output.type.size * length, dot.sums.kind == "i"
    k.cycles = k.multiply_adds // (lanes * dot.depth)
    epilogue = Epilogue(k, group)
    padded = ceil_div(length, dot.depth) * dot.depth
    panel = k.scratch(dot.weights, padded * tile.columns)
    converts = x.dtype != dot.data
    converted = k.scratch(dot.data, minimum(rows, _BLOCK_ROWS) * (padded + 1)) if converts else None
    for item in k.each_item():
        block, panel_index = k.divmod(item, k.size(panels))
        matrix, block = k.divmod(block, k.size(blocks))
        top, left = block * _BLOCK_ROWS, panel_index * tile.columns
        height = k.min(k.size(rows) - top, _BLOCK_ROWS)
        data, pitch = _matrix(k, x, tuple(batch), matrix) + top * k.size(length), k.size(length)
        if converted is not None:
            with k.when(True if k.items == 1 else (k.index(panel_index) == 0) | (k.begin == item)):
                for row in k.range(height):
                    target = converted + row * k.size(padded + 1)
                    for at, count in k.tiles(pitch, lanes):
                        (target + at).store(
                            _operand(k, (data + row * pitch + at).load(lanes, count), x, dot.data), count
                        )
                    (target + pitch).store(k.full(0, dot.data))
            data, pitch = converted, k.size(padded + 1)
        offsets = range(0, tile.columns, lanes)
        is_even = isinstance(columns, int) and columns % tile.columns == 0
        counts = [lanes if is_even else k.max(k.min(k.size(columns) - left - at, lanes), 0) for at in offsets]
        _pack_panel(k, tile, w, _matrix(k, w, tuple(batch), matrix) + left, panel, counts)
        for first in k.range(0, height, tile.rows):
            chosen = [k.min(first + at, height - 1) for at in range(tile.rows)]
            sums = [k.full(0, dot.sums, lanes)] * (tile.rows * tile.vectors)
            vectors = [panel + at * dot.depth for at in offsets]
            accumulate(k, tile, sums, [data + row * pitch for row in chosen], vectors, k.size(padded))
            places = [
                Place(matrix * k.size(rows) + top + row, left + at, count)
                for row in chosen
                for at, count in zip(offsets, counts, strict=True)
            ]
            results = [_finish(k, node, total, at.column, at.count) for total, at in zip(sums, places, strict=True)]
            epilogue.store(results, places, in_steps=x.quantization is not None)
    return [k]
