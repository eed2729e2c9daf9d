"""Operators that rearrange elements, and those that tell or take shapes."""

from collections.abc import Sequence

import numpy as np

from strop.formats.tflite.call import Call, codes, converts
from strop.graph import Dim, ModelError, Value
from strop.graph.conditions import broadcast, same
from strop.graph.dims import bounds, ceil_div, maximum
from strop.ops import rearrange
from strop.ops.assembler import known
from strop.ops.builder import positive_axis


def _new_shape(call: Call) -> Sequence[Dim]:
    """The second input, where a size that depends on data may turn out to be the -1."""
    g, sizes = call.g, call.dims(1, signed=True)
    doubtful = [axis for axis, size in enumerate(sizes) if size != -1 and bounds(size)[0] < 0]
    if -1 in sizes or not doubtful:
        return [size if size == -1 else maximum(size, 0) for size in sizes]
    if len(doubtful) == 1:
        return [-1 if axis in doubtful else size for axis, size in enumerate(sizes)]
    left_over = g.div(g.sizes(-call[0].type.size, call[1].dtype), g.reduce("prod", call[1], 0))
    resolved = g.dims(g.where(g.elementwise("equal", call[1], -1), left_over, call[1]))
    return [resolved[axis] if axis in doubtful else size for axis, size in enumerate(sizes)]


@converts("RESHAPE")
def reshape(call: Call) -> Value:
    if call.has(1) and call[1].rank == 1 and call[1].dtype.kind == "i":
        return call.g.reshape(call[0], _new_shape(call))
    shape = call.options.new_shape or []
    return call.g.reshape(call[0], [] if shape == [0] else shape)  # Old files write a scalar's shape as [0].


@converts("SQUEEZE")
def squeeze(call: Call) -> Value:
    x = call[0]
    return call.g.squeeze(x, call.options.squeeze_dims or [axis for axis, size in enumerate(x.shape) if int(size) == 1])


@converts("EXPAND_DIMS")
def expand_dims(call: Call) -> Value:
    return call.g.unsqueeze(call[0], call.number(1))


@converts("TRANSPOSE")
def transpose(call: Call) -> Value:
    return call.g.transpose(call[0], call.numbers(1))


@converts("CONCATENATION")
def concatenation(call: Call) -> Value:
    return call.activate(call.g.concat(call.inputs, call.options.axis, out=call.out))


@converts("PACK")
def pack(call: Call) -> Value:
    return rearrange.stack(call.g, call.inputs, call.options.axis, out=call.out)


@converts("UNPACK")
def unpack(call: Call) -> list[Value]:
    return rearrange.unstack(call.g, call[0], call.options.axis, len(call.operator.outputs))


@converts("SPLIT")
def split(call: Call) -> list[Value]:
    x, count = call[1], max(len(call.operator.outputs), 1)
    axis = positive_axis(call.number(0), x.rank)
    same(x.shape[axis] % count, 0, f"the remainder of splitting {x.type} in {count} and 0")
    return call.g.split(x, axis, [x.shape[axis] // count] * count)


def _or_rest(length: Dim, rest: Dim) -> Dim:
    """A length of -1 takes whatever is left."""
    return maximum(length, 0) + rest * rearrange.is_negative(length)


@converts("SPLIT_V")
def split_v(call: Call) -> list[Value]:
    x, lengths = call[0], call.dims(1, signed=True)
    axis = positive_axis(call.number(2), x.rank)
    rest = x.shape[axis] - sum(maximum(length, 0) for length in lengths)
    resolved = [_or_rest(length, rest) for length in lengths]
    same(sum(resolved), x.shape[axis], "the sum of the lengths and the size of the axis")
    return call.g.split(x, axis, resolved)


@converts("SLICE")
def slice_(call: Call) -> Value:
    x, starts, lengths = call[0], call.dims(1), call.dims(2, signed=True)
    if not len(starts) == len(lengths) == x.rank:
        raise ModelError(f"{len(starts)} starts and {len(lengths)} lengths do not fit {x.type}")
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        x = call.g.narrow(x, axis, start, _or_rest(length, x.shape[axis] - start))
    return x


@converts("STRIDED_SLICE")
def strided_slice(call: Call) -> Value:
    begin, end = call.dims(1, signed=True), call.dims(2, signed=True)
    if call.options.offset:  # The end counts from the beginning.
        end = tuple(first + length for first, length in zip(begin, end, strict=False))
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    chosen = {mask: getattr(call.options, mask) for mask in masks}
    return rearrange.strided_slice(call.g, call[0], begin, end, call.numbers(3), **chosen)


@converts("PAD", "PADV2")
def pad(call: Call) -> Value:
    return call.g.pad(call[0], call.pairs(1), fill=call.optional(2) or 0)


@converts("MIRROR_PAD")
def mirror_pad(call: Call) -> Value:
    return call.g.pad(call[0], call.pairs(1), "symmetric" if call.options.mode else "reflect")


@converts("DILATE")
def dilate(call: Call) -> Value:
    return rearrange.dilate(call.g, codes(call.g, call[0]), call.numbers(1), codes(call.g, call[2]))


@converts("TILE")
def tile(call: Call) -> Value:
    return rearrange.tile(call.g, call[0], call.dims(1))


@converts("REVERSE_V2")
def reverse(call: Call) -> Value:
    return rearrange.reverse(call.g, call[0], call.numbers(1))


@converts("BROADCAST_TO")
def broadcast_to(call: Call) -> Value:
    return call.g.broadcast(call[0], call.dims(1))


@converts("FILL")
def fill(call: Call) -> Value:
    return call.g.broadcast(call.g.reshape(call[1], ()), call.dims(0))


@converts("ZEROS_LIKE")
def zeros_like(call: Call) -> Value:
    return call.g.broadcast(call.g.constant(0, call[0].dtype), call[0].shape)


@converts("SHAPE")
def shape(call: Call) -> Value:
    return call.g.sizes(call[0].shape, call.out.dtype)


@converts("RANK")
def rank(call: Call) -> Value:
    return call.g.constant(call[0].rank, call.out.dtype)


@converts("BROADCAST_ARGS")
def broadcast_args(call: Call) -> Value:
    g, rank = call.g, max(int(call[0].type.size), int(call[1].type.size))
    first, second = (g.concat([g.constant(np.ones(rank - int(x.type.size), x.dtype)), x], 0) for x in call.inputs)
    if known(first) is not None and known(second) is not None:
        return g.sizes(broadcast(g.dims(first), g.dims(second)), call.out.dtype)
    return g.where(g.elementwise("equal", first, 1), second, first)


@converts("RANGE")
def range_(call: Call) -> Value:
    g = call.g
    start, limit, step = (g.reshape(call[index], ()) for index in range(3))
    count: Dim
    if start.dtype.kind == "i" and all(known(value) is not None for value in (start, limit, step)):
        span, stride = g.dims(limit)[0] - g.dims(start)[0], call.number(2)
        if stride == 0:
            raise ModelError("the step of a range cannot be 0")
        count = maximum(ceil_div(span if stride > 0 else -span, abs(stride)), 0)
    elif start.dtype.kind == "i":
        (count,) = g.dims(g.elementwise("neg", g.elementwise("floor_div", g.sub(start, limit), step)))
    else:
        (count,) = g.dims(g.cast(g.elementwise("ceil", g.div(g.sub(limit, start), step)), np.int64))
    return g.add(g.mul(g.iota(count, start.dtype), step), start)
