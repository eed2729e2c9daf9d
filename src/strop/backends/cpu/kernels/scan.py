"""Running totals along an axis."""

import operator

from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.sweep import ITEM_ELEMENTS, Sweep
from strop.graph import Node
from strop.graph.dims import product, typical
from strop.ops.indexing import Cumulative
from strop.plan.fusion import Group


def _cumulative(node: Node, op: Cumulative, machine: Machine) -> Kernel:
    (x,), dtype = node.inputs, node.inputs[0].encoding.decoded
    length, inner = x.shape[op.axis], product(x.shape[op.axis + 1 :])
    lanes = 1 if inner == 1 else machine.target.vector_bytes // max(dtype.itemsize, 4)
    # Long rows are read in wide pieces, which the processor prefetches.
    unroll = machine.target.registers // 2 if isinstance(inner, int) and inner >= 16 * lanes else 4
    sweep = Sweep((), product(x.shape[: op.axis]), inner, lanes, unroll, grain=ITEM_ELEMENTS // max(typical(length), 1))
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


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    assert isinstance(node.op, Cumulative)
    return [_cumulative(node, node.op, machine)]


FAMILY = Family((Cumulative,), _generate, declines_per_axis, takes_tail=False)
