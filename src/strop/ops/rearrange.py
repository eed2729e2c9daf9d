"""Rearrangements that several formats share, composed of reshape, transpose, pad and slice.

Spatial tensors are channels-last, with any number of spatial axes.
"""

from collections.abc import Sequence
from itertools import chain

from strop.graph import Dim, Encoding, ModelError, Value
from strop.graph.conditions import at_least
from strop.graph.dims import maximum, minimum, product
from strop.graph.verify import check_parts
from strop.ops.builder import Builder, Operand, positive_axis


def _check_block(x: Value, block: Sequence[int], *, trailing: int) -> None:
    if not block or min(block) < 1 or x.rank < 1 + len(block) + trailing:
        raise ModelError(f"blocks of {list(block)} do not fit {x.type}")


def _interleaved(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return list(chain.from_iterable(zip(first, second, strict=True)))


def _split_space(g: Builder, x: Value, block: Sequence[int]) -> tuple[Value, list[Dim]]:
    """[batch, blocks along axis 1, position in the block, blocks along axis 2, ...], and the counts of blocks."""
    counts = [size // step for size, step in zip(x.shape[1:], block, strict=False)]
    return g.reshape(x, [x.shape[0], *_interleaved(counts, block), *x.shape[1 + len(block) :]]), counts


def space_to_depth(g: Builder, x: Value, block: int) -> Value:
    """Each block of pixels becomes one pixel, whose channels are ordered by position in the block, then by channel."""
    axes = x.rank - 2
    _check_block(x, [block] * axes, trailing=1)
    blocks, counts = _split_space(g, x, [block] * axes)
    order = [0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), 2 * axes + 1]
    return g.reshape(g.transpose(blocks, order), [x.shape[0], *counts, block**axes * x.shape[-1]])


def depth_to_space(g: Builder, x: Value, block: int, *, channel_major: bool = False) -> Value:
    """The inverse of `space_to_depth`. With `channel_major` (ONNX's CRD), channels come before positions."""
    axes = x.rank - 2
    _check_block(x, [block] * axes, trailing=1)
    batch, *space, depth = x.shape
    channels = depth // block**axes
    inner = [channels, *[block] * axes] if channel_major else [*[block] * axes, channels]
    first_position = 1 + axes + channel_major
    pairs = chain.from_iterable((1 + axis, first_position + axis) for axis in range(axes))
    order = [0, *pairs, 1 + axes if channel_major else 1 + 2 * axes]
    blocks = g.transpose(g.reshape(x, [batch, *space, *inner]), order)
    return g.reshape(blocks, [batch, *(size * block for size in space), channels])


def space_to_batch(g: Builder, x: Value, block: Sequence[int], pads: Sequence[Sequence[Dim]]) -> Value:
    """After zero padding, each position in a block becomes a batch of its own. `block` covers axes 1, 2 and so on."""
    _check_block(x, block, trailing=0)
    axes, rest = len(block), x.shape[1 + len(block) :]
    blocks, counts = _split_space(g, g.pad(x, [(0, 0), *pads, *[(0, 0)] * len(rest)]), block)
    order = [*range(2, 2 * axes + 1, 2), 0, *range(1, 2 * axes, 2), *range(2 * axes + 1, blocks.rank)]
    return g.reshape(g.transpose(blocks, order), [product(block) * x.shape[0], *counts, *rest])


def batch_to_space(g: Builder, x: Value, block: Sequence[int], crops: Sequence[Sequence[Dim]]) -> Value:
    """The inverse of `space_to_batch`; `crops` are cut from the ends of each spatial axis."""
    _check_block(x, block, trailing=0)
    if len(crops) != len(block):
        raise ModelError(f"{len(crops)} crops do not fit blocks of {list(block)}")
    axes, batch = len(block), x.shape[0] // product(block)
    space, rest = x.shape[1 : 1 + axes], x.shape[1 + axes :]
    blocks = g.reshape(x, [*block, batch, *space, *rest])
    pairs = chain.from_iterable((axes + 1 + axis, axis) for axis in range(axes))
    blocks = g.transpose(blocks, [axes, *pairs, *range(2 * axes + 1, blocks.rank)])
    result = g.reshape(blocks, [batch, *(size * step for size, step in zip(space, block, strict=True)), *rest])
    for axis, (before, after) in enumerate(crops, 1):
        at_least(after, 0, "a crop")
        result = g.narrow(result, axis, before, result.shape[axis] - before - after)
    return result


def tile(g: Builder, x: Value, repeats: Sequence[Dim]) -> Value:
    """NumPy's `tile`, with one count per axis."""
    if len(repeats) != x.rank:
        raise ModelError(f"{len(repeats)} repeat counts do not fit {x.type}")
    spread: list[Dim] = []
    full: list[Dim] = []
    for count, size in zip(repeats, x.shape, strict=True):
        spread += [size] if count == 1 else [1, size]
        full += [size] if count == 1 else [count, size]
    copies = g.broadcast(g.reshape(x, spread), full)
    return g.reshape(copies, [count * size for count, size in zip(repeats, x.shape, strict=True)])


def stack(g: Builder, parts: Sequence[Value], axis: int, *, out: Encoding | None = None) -> Value:
    """Joins tensors along a new axis."""
    return g.concat([g.unsqueeze(part, axis) for part in parts], axis, out=out)


def unstack(g: Builder, x: Value, axis: int, count: int | None = None) -> list[Value]:
    """The slices along an axis, without that axis. `count` gives its size where that is symbolic."""
    size = x.shape[positive_axis(axis, x.rank)]
    count = int(size) if count is None else count
    at_least(count, size, "the number of outputs")
    return [g.squeeze(part, axis) for part in g.split(x, axis, [1] * check_parts(count))]


def reverse(g: Builder, x: Value, axes: Sequence[int]) -> Value:
    return g.slice(x, dict.fromkeys(axes, (None, None, -1)))


def dilate(g: Builder, x: Value, factors: Sequence[int], fill: Operand = 0) -> Value:
    """Puts `factor - 1` copies of `fill` between neighbours along each axis."""
    if len(factors) != x.rank or min(factors, default=1) < 1:
        raise ModelError(f"dilations {list(factors)} do not fit {x.type}")
    for axis, factor in enumerate(factors):
        if factor > 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            pads = [(0, factor - 1 if at == axis + 1 else 0) for at in range(x.rank + 1)]
            spaced = g.reshape(g.pad(g.unsqueeze(x, axis + 1), pads, fill=fill), [*before, size * factor, *after])
            x = g.narrow(spaced, axis, 0, maximum((size - 1) * factor + 1, 0))
    return x


def is_negative(size: Dim) -> Dim:
    """1 or 0, as an expression where only a call can tell."""
    return minimum(maximum(-size, 0), 1)


def _from_start(index: Dim, size: Dim) -> Dim:
    return index + size * is_negative(index)


def strided_slice(
    g: Builder,
    x: Value,
    begin: Sequence[Dim],
    end: Sequence[Dim],
    strides: Sequence[int],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """TensorFlow's form of `x[...]`: bit `i` of each mask speaks of entry `i` of `begin`, `end` and `strides`."""
    if not len(begin) == len(end) == len(strides):
        raise ModelError(f"begin {list(begin)}, end {list(end)} and strides {list(strides)} differ in length")
    entries = range(len(begin))
    named = sum(not (ellipsis_mask | new_axis_mask) >> entry & 1 for entry in entries)
    if named > x.rank or sum(ellipsis_mask >> entry & 1 for entry in entries) > 1:
        raise ModelError(f"a slice of {named} axes with ellipsis mask {ellipsis_mask:#b} does not fit {x.type}")
    kept: list[int | None] = []  # The input axis behind each axis of the result.
    axis = 0
    cuts: dict[int, tuple[Dim | None, Dim | None, int]] = {}
    for entry in entries:
        if ellipsis_mask >> entry & 1:
            kept += range(axis, axis + x.rank - named)
            axis += x.rank - named
            continue
        if new_axis_mask >> entry & 1:
            kept.append(None)
            continue
        start = None if begin_mask >> entry & 1 else begin[entry]
        if shrink_axis_mask >> entry & 1:
            x = g.narrow(x, axis, _from_start(start or 0, x.shape[axis]), 1)
        else:
            stop = None if end_mask >> entry & 1 else end[entry]
            if strides[entry] > 0:  # Spares `slice` from having to know their signs.
                start, stop = (at and maximum(_from_start(at, x.shape[axis]), 0) for at in (start, stop))
            cuts[axis] = (start, stop, strides[entry])
            kept.append(axis)
        axis += 1
    x = g.slice(x, cuts)
    return g.reshape(x, [1 if source is None else x.shape[source] for source in (*kept, *range(axis, x.rank))])


def one_hot(g: Builder, indices: Value, depth: Dim, on: Operand, off: Operand, axis: int = -1) -> Value:
    """`on` at each index along a new axis, `off` elsewhere. An index outside `range(depth)` gives all `off`."""
    axis = positive_axis(axis, indices.rank + 1)
    positions = g.reshape(g.iota(depth, indices.dtype), [depth, *[1] * (indices.rank - axis)])
    return g.where(g.elementwise("equal", g.unsqueeze(indices, axis), positions), on, off)
