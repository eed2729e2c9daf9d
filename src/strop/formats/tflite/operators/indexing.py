"""Gathers, scatters, segments, sorting and random numbers."""

import numpy as np

from strop.formats.tflite.call import Call, codes, converts
from strop.formats.tflite.operators.dynamic_range import signed_weights
from strop.graph import Dim, ModelError, Value
from strop.graph.conditions import at_least
from strop.graph.dims import minimum
from strop.ops import Builder, rearrange
from strop.ops.builder import Operand, positive_axis
from strop.ops.indexing import Combine, GatherElements, GatherND, ScatterND, TopK, nonzero, unique
from strop.ops.random import Random, multinomial

_SEGMENT_FUNCTIONS: dict[str, Combine] = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}
_SUM, _MEAN = 0, 1


@converts("GATHER")
def gather(call: Call) -> Value:
    g, x, indices = call.g, call[0], codes(call.g, call[1])
    axis, batch = positive_axis(call.options.axis, x.rank), call.options.batch_dims
    batch += indices.rank if batch < 0 else 0
    if batch == 0:
        return g.gather(codes(g, x), indices, axis)
    if not 0 < batch <= min(axis, indices.rank):
        raise ModelError(f"{batch} batch axes do not fit axis {axis} and the indices {indices.type}")
    picked = g.apply(GatherND(batch), g.move_axis(x, axis, batch), g.unsqueeze(indices, -1))
    inner = indices.rank + axis - batch
    order = [*range(batch), *range(indices.rank, inner), *range(batch, indices.rank), *range(inner, picked.rank)]
    return g.transpose(picked, order)


@converts("GATHER_ND")
def gather_nd(call: Call) -> Value:
    return call.g.apply(GatherND(), call[0], call[1])


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(call: Call) -> Value:
    """A quantized table is dequantized only where it is looked up."""
    g, indices, table = call.g, call[0], call[1]
    if table.quantization is None or call.out.dtype.kind != "f":
        return g.gather(codes(g, table), indices)
    table = signed_weights(g, table)
    assert table.quantization
    scale, zero_point = (g.constant(figures, np.float32) for figures in table.quantization.spread(table.rank))
    if table.quantization.axis == 0:
        scale, zero_point = g.gather(scale, indices), g.gather(zero_point, indices)
    return g.mul(g.sub(g.cast(g.gather(codes(g, table), indices), np.float32), zero_point), scale)


def _scatter(g: Builder, combine: Combine, shape: tuple[Dim, ...], fill: Operand, indices: Value, x: Value) -> Value:
    start = fill if isinstance(fill, Value) else g.constant(fill, x.dtype)
    return g.apply(ScatterND(combine), g.broadcast(start, shape), indices, x)


@converts("EMBEDDING_LOOKUP_SPARSE")
def embedding_lookup_sparse(call: Call) -> Value:
    """Weighted sums of rows, grouped by all but the last of their sparse coordinates."""
    g, weights, groups = call.g, call[3], call.dims(2)[:-1]
    places = g.narrow(call[1], 1, 0, len(groups))
    rows = g.gather(call[4], call[0])
    weights = g.unsqueeze(weights, range(1, rows.rank))
    total = _scatter(g, "add", groups + rows.shape[1:], 0, places, g.mul(rows, weights))
    if call.options.combiner == _SUM:
        return total
    is_mean = call.options.combiner == _MEAN
    norm = _scatter(g, "add", groups + weights.shape[1:], 0, places, weights if is_mean else g.mul(weights, weights))
    norm = norm if is_mean else g.elementwise("sqrt", norm)
    return g.where(g.elementwise("equal", norm, 0), total, g.div(total, norm))


@converts("HASHTABLE_LOOKUP")
def hashtable_lookup(call: Call) -> list[Value]:
    """The row of each key, or zeros, and whether there was one."""
    g, table = call.g, codes(call.g, call[2])
    matches = g.cast(g.elementwise("equal", g.unsqueeze(call[0], 1), call[1]), np.uint8)
    hits = g.reduce("max", matches, 1)
    is_hit = g.unsqueeze(g.cast(hits, np.bool_), range(1, table.rank))
    return [g.where(is_hit, g.gather(table, g.arg_reduce("max", matches, 1)), 0), hits]


@converts("SCATTER_ND")
def scatter_nd(call: Call) -> Value:
    """Updates to one place add up."""
    g, updates = call.g, codes(call.g, call[1])
    if updates.dtype == np.bool_:
        return g.cast(_scatter(g, "max", call.dims(2), 0, call[0], g.cast(updates, np.uint8)), np.bool_)
    return _scatter(g, "add", call.dims(2), 0, call[0], updates)


@converts("SPARSE_TO_DENSE")
def sparse_to_dense(call: Call) -> Value:
    g = call.g
    indices = call[0] if call[0].rank == 2 else g.reshape(call[0], (-1, 1))
    values = g.broadcast(codes(g, call[2]), indices.shape[:1])
    return _scatter(g, "replace", call.dims(1), g.reshape(codes(g, call[3]), ()), indices, values)


@converts("SEGMENT_SUM")
def segment_sum(call: Call) -> Value:
    g, x, segments = call.g, call[0], call[1]
    (count,) = g.dims(g.relu(g.add(g.reduce("max", segments, 0), 1)))
    return _scatter(g, "add", (count, *x.shape[1:]), 0, g.unsqueeze(segments, -1), x)


@converts(*(f"UNSORTED_SEGMENT_{name}" for name in _SEGMENT_FUNCTIONS))
def unsorted_segments(call: Call) -> Value:
    """Elements of a negative segment go to a spare one in front, which is dropped."""
    g, x, segments, count = call.g, call[0], call[1], call.size(2)
    combine = _SEGMENT_FUNCTIONS[call.kind.removeprefix("UNSORTED_SEGMENT_")]
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    start = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combine]
    places = g.unsqueeze(g.relu(g.add(segments, 1)), -1)
    return g.narrow(_scatter(g, combine, (count + 1, *x.shape[segments.rank :]), start, places, x), 0, 1, count)


def replace_block(g: Builder, x: Value, block: Value, starts: list[Dim], axis: int = 0) -> Value:
    """`x` with `block` written at `starts`, which must leave it inside."""
    if axis == x.rank:
        return block
    start, length = starts[axis], block.shape[axis]
    before, middle, after = g.split(x, axis, (start, length, x.shape[axis] - start - length))
    parts = [before, replace_block(g, middle, block, starts, axis + 1), after]
    return g.concat([part for part in parts if part is parts[1] or part.shape[axis] != 0], axis)


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: Call) -> Value:
    """A start that would put the update outside is moved back in."""
    g, x, update = call.g, codes(call.g, call[0]), codes(call.g, call[1])
    starts = g.dims(g.relu(call[2]))
    if not len(starts) == update.rank == x.rank:
        raise ModelError(f"an update of {update.type} at {len(starts)} starts does not fit {x.type}")
    room = [size - length for size, length in zip(x.shape, update.shape, strict=True)]
    for spare in room:
        at_least(spare, 0, f"the room left by {update.type} in {x.type}")
    return replace_block(g, x, update, list(map(minimum, starts, room)))


@converts("REVERSE_SEQUENCE")
def reverse_sequence(call: Call) -> Value:
    g, x = call.g, call[0]
    axis, batch = (positive_axis(at, x.rank) for at in (call.options.seq_dim, call.options.batch_dim))
    lengths = g.unsqueeze(call[1], range(1, x.rank - batch))
    places = g.unsqueeze(g.iota(x.shape[axis], lengths.dtype), range(1, x.rank - axis))
    sources = g.where(g.elementwise("less", places, lengths), g.sub(g.sub(lengths, 1), places), places)
    return g.apply(GatherElements(axis), x, g.broadcast(sources, x.shape))


def _is_diagonal(g: Builder, rows: Dim, columns: Dim) -> Value:
    return g.elementwise("equal", g.unsqueeze(g.iota(rows), 1), g.iota(columns))


@converts("MATRIX_DIAG")
def matrix_diag(call: Call) -> Value:
    g, x = call.g, codes(call.g, call[0])
    return g.where(_is_diagonal(g, x.shape[-1], x.shape[-1]), g.unsqueeze(x, -1), 0)


@converts("MATRIX_SET_DIAG")
def matrix_set_diag(call: Call) -> Value:
    g, x, diagonal = call.g, codes(call.g, call[0]), codes(call.g, call[1])
    rows, columns = x.shape[-2:]
    column = g.pad(diagonal, [*[(0, 0)] * (diagonal.rank - 1), (0, rows - diagonal.shape[-1])])
    return g.where(_is_diagonal(g, rows, columns), g.unsqueeze(column, -1), x)


@converts("ONE_HOT")
def one_hot(call: Call) -> Value:
    on, off = (call.g.reshape(codes(call.g, call[index]), ()) for index in (2, 3))
    return rearrange.one_hot(call.g, call[0], call.size(1), on, off, call.options.axis)


@converts("TOPK_V2")
def top_k(call: Call) -> list[Value]:
    return call.g.apply_all(TopK(call[0].rank - 1, call.size(1)), [codes(call.g, call[0])])


@converts("WHERE")
def where(call: Call) -> Value:
    return nonzero(call.g, codes(call.g, call[0]))


@converts("UNIQUE")
def unique_elements(call: Call) -> list[Value]:
    distinct, _, numbers, _ = unique(call.g, codes(call.g, call[0]), sort=False)
    return [distinct, numbers]


def _seed(call: Call) -> int | None:
    return (call.options.seed * 2**32 + call.options.seed2) or None


@converts("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(call: Call) -> Value:
    return call.g.apply(Random("uniform" if call.kind == "RANDOM_UNIFORM" else "normal", call.dims(0), _seed(call)))


@converts("MULTINOMIAL")
def draw_classes(call: Call) -> Value:
    return multinomial(call.g, call[0], call.number(1), _seed(call))
