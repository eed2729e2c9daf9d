"""Operators that pass along an axis in order: running totals, and picking the largest elements."""

import operator

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real, to_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.sweep import ITEM_ELEMENTS, Sweep, row_kernel, unravel
from strop.backends.cpu.targets import Target
from strop.graph import Dim, Encoding, Node
from strop.graph.dims import product, typical
from strop.ops.indexing import Cumulative, TopK
from strop.plan.fusion import Group

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def _cumulative(node: Node, op: Cumulative, machine: Machine) -> Kernel:
    (x,), dtype = node.inputs, node.inputs[0].encoding.decoded
    length, inner = x.shape[op.axis], product(x.shape[op.axis + 1 :])
    lanes = 1 if inner == 1 else machine.target.vector_bytes // max(dtype.itemsize, 4)
    sweep = Sweep((), product(x.shape[: op.axis]), inner, lanes, 4, grain=ITEM_ELEMENTS // max(typical(length), 1))
    k = Kernel(machine, "cumulative", items=sweep.items, cycles=2 * x.type.size // lanes)
    epilogue = Epilogue.plain(k, node.output, op.axis + 1)
    combine = operator.add if op.function == "sum" else operator.mul
    for batch in sweep.batches(k):
        totals = [k.full(op.function == "prod", dtype, lanes)] * len(batch.places)
        for step in k.range(k.size(length), carry=totals):
            at = k.size(length - 1) - step if op.reverse else step
            places = [Place(place.row * k.size(length) + at, place.column, place.count) for place in batch.places]
            before = list(totals)
            for slot, place in enumerate(places):
                source = k.input(x) + place.row * k.size(inner) + place.column
                totals[slot] = combine(totals[slot], load_real(k, source, x.encoding, lanes, place.count))
            epilogue.store(before if op.exclusive else totals, places)
    return k


def _sort_key(k: Kernel, stored: Var, encoding: Encoding, position: Index, largest: bool) -> Var:
    """An int64 that is greater the earlier the element belongs in the result. Its low half holds the position."""
    if encoding.is_half or stored.is_float:
        real = to_real(k, stored, encoding) + 0.0  # So that -0 and 0 are one.
        bits = real.view(np.int32)
        order = k.select(real != real, 2**31 - 1, bits ^ (bits >> 31 & 2**31 - 1)).to(np.int64)
    else:
        order = stored.to(np.int64) - (2**31 if stored.dtype == np.uint32 else 0)
    return ((order if largest else ~order) << 32) + (2**32 - 1 - position)


def _replace_least(k: Kernel, heap: Pointer, key: Var, size: Dim) -> None:
    """Put `key` in place of the root of a min-heap that counts from 1, and has `_HIGHEST` after its elements."""
    count = k.size(size)
    if isinstance(count, int):
        levels: Index = count.bit_length() - 1
    else:
        levels = 63 - k.call("llvm.ctlz.i64", count, count, k.full(False, bool))
    hole = [k.full(1)]
    for _ in k.range(levels, carry=hole):
        first = k.min(hole[0] * 2, count + 1)
        left, right = (heap + first).load(), (heap + first + 1).load()
        (heap + hole[0]).store(k.min(left, right))
        hole[0] = k.select(k.min(left, right) < key, first + (right < left).to(np.int64), hole[0])
    (heap + hole[0]).store(key)


def _top_k(node: Node, op: TopK, machine: Machine) -> Kernel:
    (x,), (values, indices) = node.inputs, node.outputs
    length, inner = x.shape[op.axis], product(x.shape[op.axis + 1 :])
    shape = (product(x.shape[: op.axis]), inner)
    k, lines = row_kernel(machine, "top k", product(shape), 3 * length + 100 * op.count)
    heap, count, step = k.scratch(np.int64, op.count + 3), k.size(op.count), k.size(inner)
    epilogue = Epilogue.plain(k, values, op.axis + 1)
    for line in lines:
        outer, column = unravel(k, line, shape)
        source = k.input(x) + outer * k.size(length * inner) + column
        for at in k.range(1, count + 3):
            (heap + at).store(k.index(k.select(at <= count, _LOWEST, _HIGHEST)))
        for at in k.range(k.select(count > 0, k.size(length), 0)):
            key = _sort_key(k, (source + at * step).load(), x.encoding, at, op.largest)
            with k.when(key > (heap + 1).load()):
                _replace_least(k, heap, key, op.count)
        for done in k.range(count):
            position, row = ~(heap + 1).load() & 2**32 - 1, outer * count + (count - 1 - done)
            stored = (source + position * step).load()
            result = stored if values.encoding == x.encoding else to_real(k, stored, x.encoding)
            epilogue.store([result], [Place(row, column, 1)])
            (k.output(indices) + row * step + column).store(position)
            _replace_least(k, heap, k.full(_HIGHEST), op.count)
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    if isinstance(node.op, TopK):
        return [_top_k(node, node.op, machine)]
    assert isinstance(node.op, Cumulative)
    return [_cumulative(node, node.op, machine)]


def _declines(node: Node, target: Target) -> str | None:
    if isinstance(node.op, TopK) and node.inputs[0].dtype.itemsize > 4:
        return f"there is no kernel to sort {node.inputs[0].dtype}"
    return declines_per_axis(node, target)


FAMILY = Family((Cumulative, TopK), _generate, _declines, takes_tail=False)
