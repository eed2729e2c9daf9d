"""Kernels that compute each output vector on its own: pointwise chains, data movement, gathers and resizing."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from strop.backends.gpu.kernels.codes import to_real
from strop.backends.gpu.kernels.epilogue import Epilogue
from strop.backends.gpu.kernels.kernel import Kernel, Machine
from strop.backends.gpu.language import INT, LONG, Var, offset_of
from strop.graph import Node, Value
from strop.graph.dims import static
from strop.ops.indexing import GatherElements, GatherND
from strop.ops.movement import Broadcast, Concat, Gather, Pad, Slice, Transpose
from strop.ops.numpy_math import NUMPY
from strop.ops.resize import Resize
from strop.ops.sizes import Iota, Sizes
from strop.plan.fusion import Group
from strop.plan.tails import broadcast_strides, columns_axis

MOVES = (Transpose, Slice, Pad, Broadcast, Gather, GatherElements, GatherND, Iota, Sizes)


def pointwise(group: Group, machine: Machine) -> list[Kernel]:
    k = Kernel(machine)
    epilogue = Epilogue(k, group, columns_axis(group))
    lanes = k.width_for(epilogue.columns)
    for row, vector in k.items((epilogue.rows, -(-epilogue.columns // lanes))):
        epilogue.store_tail(row, k.vector_start(vector, lanes, epilogue.columns), lanes)
    return [k]


def _vectors(k: Kernel, shape: Sequence[int], lanes: int, cost: int = 1) -> Iterator[tuple[list[str], str, str]]:
    """The coordinates, row and column of each vector along a shape's last axis."""
    columns = shape[-1] if shape else 1
    for row, vector in k.items((prod(shape[:-1]), -(-columns // lanes)), cost):
        column = k.vector_start(vector, lanes, columns)
        yield [*k.unravel(row, shape[:-1]), column][: len(shape)], row, column


def _load(k: Kernel, value: Value, at: Sequence[str], lanes: int, condition: str = "1") -> Var:
    """Stored elements from these coordinates on, or any at all if the condition fails."""
    offset = offset_of(at, broadcast_strides(value, value.shape))
    return (k.tensor(value) + (offset if condition == "1" else f"{condition} ? {offset} : 0")).load(lanes)


def _checked_index(k: Kernel, indices: Value, at: Sequence[str], size: int) -> str:
    given = _load(k, indices, at, 1)
    index = given.to(LONG) if given.dtype.kind == "i" else k.math.minimum(given.to(np.uint64), size).to(LONG)
    is_inside = k.index(f"{index} >= {-size} && {index} < {size}")
    k.require(is_inside, f"an index is outside an axis of {size} elements")
    return k.index(f"!{is_inside} ? 0 : {index} < 0 ? {index} + {size} : {index}")


def _padded_source(k: Kernel, mode: str, at: str, size: int) -> str:
    """Where a coordinate, counted from the input's start, is read."""
    if mode == "constant":
        return at
    if mode == "edge":
        return f"clamp({at}, 0, {size - 1})"
    period = max({"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}[mode], 1)
    phase = k.index(f"({at} % {period} + {period}) % {period}")
    return f"{phase} < {size} ? {phase} : {period - (mode == 'symmetric')} - {phase}"


def _pad(k: Kernel, node: Node, op: Pad, at: list[str], lanes: int) -> Var:
    x, sources, checks = node.inputs[0], [], []
    for place, size, (before, after) in zip(at, static(x.shape), op.pads, strict=True):
        if before or after:
            place = k.index(_padded_source(k, op.mode, k.index(f"{place} - {before}"), size))
            checks.append(f"(uint){place} < {size}")
        sources.append(place)
    if op.mode != "constant":
        return _load(k, x, sources, lanes)
    is_inside = k.index(" && ".join(checks) or "1")
    return k.select(is_inside, _load(k, x, sources, lanes, is_inside), k.tensor(node.inputs[1]).load())


def _moved(k: Kernel, node: Node, at: list[str], lanes: int) -> Var:
    """The output's stored elements from these coordinates on."""
    op = node.op
    if isinstance(op, Iota | Sizes):
        return _load(k, Value(node.output.type, constant=op.reference()), at, lanes)
    x, shape = node.inputs[0], static(node.inputs[0].shape)
    match op:
        case Transpose():
            sources = [at[op.permutation.index(axis)] for axis in range(x.rank)]
        case Slice():
            sources = [f"{start} + {i} * {step}" for start, i, step in zip(op.starts, at, op.steps, strict=True)]
        case Broadcast():
            return _load(k, x, at[len(at) - x.rank :], lanes if shape[-1:] not in ((), (1,)) else 1).splat(lanes)
        case Pad():
            return _pad(k, node, op, at, lanes)
        case Gather():
            end = op.axis + node.inputs[1].rank
            sources = [*at[: op.axis], _checked_index(k, node.inputs[1], at[op.axis : end], shape[op.axis]), *at[end:]]
        case GatherElements():
            sources = [*at[: op.axis], _checked_index(k, node.inputs[1], at, shape[op.axis]), *at[op.axis + 1 :]]
        case GatherND():
            indices, skipped = node.inputs[1], op.batch_dims
            lead, sizes = at[: indices.rank - 1], shape[skipped : skipped + int(indices.shape[-1])]
            named = [_checked_index(k, indices, [*lead, str(i)], size) for i, size in enumerate(sizes)]
            sources = [*at[:skipped], *named, *at[len(lead) :]]
    return _load(k, x, sources, lanes, "1" if prod(shape) else "0")


def _keeps_rows(node: Node) -> bool:
    """Whether neighbours along the output's last axis are neighbours in the input."""
    last = node.inputs[0].rank - 1 if node.inputs else 0
    match op := node.op:
        case Transpose():
            return op.permutation[-1:] == (last,)
        case Slice():
            return op.steps[-1:] == (1,)
        case Pad():
            return op.pads[-1:] == ((0, 0),)
        case Gather():
            return op.axis != last
        case GatherND():
            return op.batch_dims + int(node.inputs[1].shape[-1]) <= last
    return not isinstance(op, GatherElements)


def move(group: Group, machine: Machine) -> list[Kernel]:
    k, node = Kernel(machine), group.nodes[0]
    epilogue = Epilogue(k, group)
    lanes = k.width_for(epilogue.columns) if _keeps_rows(node) else 1
    for at, row, column in _vectors(k, epilogue.shape, lanes):
        epilogue.store_codes(_moved(k, node, at, lanes), row, column)
    return [k]


def _copy_into(group: Group, part: Value, axis: int, start: int, machine: Machine) -> Kernel:
    """Write one input of a concatenation, from `start` along the axis."""
    k = Kernel(machine)
    epilogue, shape = Epilogue(k, group), static(part.shape)
    lanes = k.width_for(shape[-1])
    row_strides = [prod(epilogue.shape[after:-1]) for after in range(1, len(shape))]
    for at, _, _ in _vectors(k, shape, lanes):
        stored = _load(k, part, at, lanes)
        at[axis] = k.index(f"{at[axis]} + {start}")
        epilogue.store_codes(stored, k.index(offset_of(at[:-1], row_strides)), at[-1])
    return k


def concatenate(group: Group, machine: Machine) -> list[Kernel]:
    node, kernels, start = group.nodes[0], [], 0
    assert isinstance(node.op, Concat)
    for part in node.inputs:
        if part.type.size != 0:
            kernels.append(_copy_into(group, part, node.op.axis, start, machine))
        start += int(part.shape[node.op.axis])
    return kernels


def resize(group: Group, machine: Machine) -> list[Kernel]:
    """Indices and weights come from the operator's own tables, and axes are blended in its order."""
    k, node = Kernel(machine), group.nodes[0]
    op, x, epilogue = node.op, node.inputs[0], Epilogue(k, group)
    assert isinstance(op, Resize)
    lengths = list(zip(static(x.shape[1:-1]), epilogue.shape[1:-1], strict=True))
    tables = [op.table(axis, old, new) for axis, (old, new) in enumerate(lengths)]
    lanes = k.width_for(epilogue.columns)

    def blended(at: list[str], sources: list[str]) -> Var:
        axis = len(sources)
        if axis == len(tables):
            return to_real(_load(k, x, [at[0], *sources, at[-1]], lanes), x.encoding)
        indices, weights = tables[axis]
        total = k.number(0, x.encoding.decoded, lanes)
        for tap in k.loop(0, indices.shape[1]):
            entry = f"{at[axis + 1]} * {indices.shape[1]} + {tap}"
            seen = blended(at, [*sources, (k.constant(indices.astype(INT)) + entry).load().name])
            is_nearest = op.mode == "nearest"
            total.assign(seen if is_nearest else total + seen * (k.constant(weights) + entry).load().to(seen.dtype))
        return total

    for at, row, column in _vectors(k, epilogue.shape, lanes, prod(indices.shape[1] for indices, _ in tables)):
        result = blended(at, [])
        for axis, (old, new) in enumerate(lengths if op.coordinates == "tf_crop_and_resize" else ()):
            is_beyond = (k.constant(op.outside_table(axis, old, new)) + at[axis + 1]).load()
            result = k.select(is_beyond.name, NUMPY.cast(np.asarray(op.outside), result.dtype).item(), result)
        epilogue.store_real(result, row, column)
    return [k]
