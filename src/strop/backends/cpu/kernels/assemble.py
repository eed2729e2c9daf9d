"""Tensors put together from parts: concatenation and padding."""

from strop.backends.cpu.emit import Index, Var
from strop.backends.cpu.kernels.kernel import Family, Kernel, Machine
from strop.backends.cpu.kernels.sweep import as_bits, copy_elements, offset_of, row_kernel, strides_of, unravel
from strop.graph import Dim, Node
from strop.graph.dims import product
from strop.ops.movement import Concat, Pad
from strop.plan.fusion import Group


def _concat(node: Node, op: Concat, machine: Machine) -> Kernel:
    shape = node.output.shape
    width = product(shape[op.axis :])
    cycles = width * node.output.dtype.itemsize // 16 + len(node.inputs)
    k, rows = row_kernel(machine, "concat", product(shape[: op.axis]), cycles)
    for row in rows:
        target = as_bits(k.output(node.output)) + row * k.size(width)
        for part in node.inputs:
            if (length := product(part.shape[op.axis :])) != 0:
                copy_elements(k, as_bits(k.input(part)) + row * k.size(length), target, k.size(length))
                target += k.size(length)
    return k


def folded_index(k: Kernel, mode: str, index: Var, size: Index) -> Index:
    """The element that stands in for an index, which may lie outside the axis."""
    if mode == "edge":
        return k.min(k.max(index, 0), size - 1)
    period = k.max({"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode], 1)
    rest = index % period
    rest = k.select(rest < 0, rest + period, rest)
    return rest if mode == "wrap" else k.select(rest < size, rest, period - rest - (mode == "symmetric"))


def _padded_axes(node: Node, op: Pad) -> tuple[list[tuple[Dim, Dim, Dim]], Dim]:
    """(size, before, after) of each axis up to the last padded one, others merged; and the elements after it."""
    axes: list[tuple[Dim, Dim, Dim]] = []
    plain: Dim = 1
    for size, (before, after) in zip(node.inputs[0].shape, op.pads, strict=True):
        if (before, after) == (0, 0):
            plain = plain * size
        else:
            axes += [(plain, 0, 0)] * (plain != 1) + [(size, before, after)]
            plain = 1
    return axes or [(1, 0, 0)], plain


def _pad(node: Node, op: Pad, machine: Machine) -> Kernel:
    axes, block = _padded_axes(node, op)
    old, new = [axis[0] for axis in axes], [size + before + after for size, before, after in axes]
    cycles = new[-1] * block * node.output.dtype.itemsize // 16 + 4
    k, rows = row_kernel(machine, "pad", product(new[:-1]), cycles)
    fill = as_bits(k.input(node.inputs[1])).load() if op.mode == "constant" else None
    size, before, after = axes[-1]
    for row in rows:
        target = as_bits(k.output(node.output)) + row * k.size(new[-1] * block)
        indices, inside = unravel(k, row, new[:-1]), k.full(True, bool)
        for axis, (length, start, end) in enumerate(axes[:-1]):
            if (start, end) != (0, 0):
                index = k.index(indices[axis] - k.size(start))
                inside &= (index >= 0) & (index < k.size(length))
                indices[axis] = index if fill is not None else folded_index(k, op.mode, index, k.size(length))
        source = as_bits(k.input(node.inputs[0])) + offset_of(k, indices, strides_of((*old, block))[:-2])
        is_mixed = fill is not None and any(axis[1:] != (0, 0) for axis in axes[:-1])
        with k.when(inside if is_mixed else True):
            copy_elements(k, source, target + k.size(before * block), k.size(size * block))
            for first, count in ((0, before), (before + size, after)):
                if fill is not None:
                    copy_elements(k, fill, target + k.size(first * block), k.size(count * block))
                    continue
                for at in k.range(k.size(first), k.size(first + count)):
                    origin = folded_index(k, op.mode, k.index(at - k.size(before)), k.size(size))
                    copy_elements(k, source + origin * k.size(block), target + at * k.size(block), k.size(block))
        if fill is not None and is_mixed:
            with k.when(~inside):
                copy_elements(k, fill, target, k.size(new[-1] * block))
    return k


def _generate(group: Group, machine: Machine) -> list[Kernel]:
    (node,) = group.nodes
    if isinstance(node.op, Concat):
        return [_concat(node, node.op, machine)]
    assert isinstance(node.op, Pad)
    return [_pad(node, node.op, machine)]


FAMILY = Family((Concat, Pad), _generate, takes_tail=False)
