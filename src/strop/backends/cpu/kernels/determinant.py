"""Determinants, by elimination in float64 with the largest pivot of each column."""

import numpy as np

from strop.backends.cpu.emit import Index, Pointer, Var
from strop.backends.cpu.kernels.codes import load_real
from strop.backends.cpu.kernels.epilogue import Epilogue, Place
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine, declines_per_axis
from strop.backends.cpu.kernels.sweep import row_kernel
from strop.ops.unusual import Determinant
from strop.plan.fusion import Group


def _eliminate(k: Kernel, matrix: Pointer, size: Index) -> Var:
    lanes, total = k.target.lanes(np.float64), [k.full(1, np.float64)]
    for step in k.range(size, carry=total):
        column, best = matrix + step, [k.index(step), (matrix + step * size + step).load()]
        for row in k.range(step + 1, size, carry=best):
            is_larger = k.math.abs(number := (column + row * size).load()) > k.math.abs(best[1])
            best[:] = k.select(is_larger, row, best[0]), k.select(is_larger, number, best[1])
        top, chosen, pivot = column + step * size, column + best[0] * size, best[1]
        total[0] *= k.select(best[0] == step, pivot, -pivot)
        for at in k.range(size - step):
            upper, lower = (top + at).load(), (chosen + at).load()
            (top + at).store(lower)
            (chosen + at).store(upper)
        for row in k.range(step + 1, size):
            line = column + row * size
            factor = k.select(pivot == 0, line.load(), line.load() / pivot)
            rest = k.index(size - step - 1)
            for at, count in k.tiles(rest, lanes):
                (line + at + 1).store((line + at + 1).load(count) - factor * (top + at + 1).load(count))
    return total[0]


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    (x,), size = node.inputs, node.inputs[0].shape[-1]
    k, matrices = row_kernel(machine, "determinant", node.output.type.size, 20 + size * size * (size + 40) // 8)
    matrix, elements = k.scratch(np.float64, size * size), k.size(size * size)
    epilogue = Epilogue.plain(k, node.output, node.output.rank)
    for number in matrices:
        for at in k.range(elements):
            (matrix + at).store(load_real(k, k.input(x) + number * elements + at, x.encoding, 1).to(np.float64))
        result = _eliminate(k, matrix, k.size(size)).to(node.output.encoding.decoded)
        epilogue.store([result], [Place(number, 0, 1)])
    return [k]


FAMILY = Family((Determinant,), _generate, declines_per_axis, takes_tail=False)
