"""ONNX Runtime's layers for language models: rotary embeddings, and attention that keeps a cache."""

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.attention import by_head, joined, swapped
from strop.formats.onnx.registry import converts, one_of
from strop.graph import Dim, ModelError, Value
from strop.graph.dims import maximum
from strop.ops import rearrange
from strop.ops.attention import attention, window_mask
from strop.ops.indexing import ScatterND


def _positions(g: OnnxBuilder, given: Value, batch: Dim, length: Dim) -> Value:
    """[batch or 1, length], from those or from the first one alone."""
    if given.type.size == 1 and length != 1:
        return g.add(g.reshape(given, (1, 1)), g.iota(length, given.dtype))
    return g.reshape(given, (1, 1) if given.type.size == 1 else (batch, length))


def _rotated(g: OnnxBuilder, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns pairs of the first elements of each head of [batch, length, heads, depth]."""
    if cos.rank != 2 or cos.shape != sin.shape:
        raise ModelError(f"the cosines {cos.type} and sines {sin.type} must be matrices of one shape")
    pairs, axis = cos.shape[1], 4 if interleaved else 3
    split = g.reshape(g.narrow(x, 3, 0, 2 * pairs), (*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    signs = g.constant(np.array([-1, 1]).reshape(2, *[1] * (4 - axis)), x.dtype)
    cos, sin = (g.unsqueeze(g.gather(table, positions), (2, axis)) for table in (cos, sin))
    turned = g.add(g.mul(split, cos), g.mul(g.slice(split, {axis: (None, None, -1)}), g.mul(sin, signs)))
    turned = g.reshape(turned, (*x.shape[:3], 2 * pairs))
    rest = x.shape[3] - 2 * pairs
    return turned if rest == 0 else g.concat([turned, g.narrow(x, 3, 2 * pairs, rest)], 3)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    g: OnnxBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    one_of("scale", scale, 1.0)
    one_of("is_packed_batching", is_packed_batching, 0)
    if rotary_embedding_dim:
        cos, sin = (g.narrow(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = num_heads or (int(x.shape[2] // (2 * cos.shape[-1])) if x.rank == 3 else 0)
    y = _rotated(g, by_head(g, x, heads), _positions(g, positions, x.shape[0], x.shape[-2]), cos, sin, interleaved)
    return joined(g, y) if x.rank == 3 else swapped(g, y)


def _written(g: OnnxBuilder, past: Value | None, new: Value, places: Value, length: Dim) -> Value:
    """A cache of [batch, heads, length, depth] that holds the past, and the new rows at [batch, rows] places."""
    if past is None:
        return g.pad(swapped(g, new), [(0, 0), (0, 0), (0, length - new.shape[1]), (0, 0)])
    batch, _, heads, _ = new.shape
    parts = g.reshape(g.iota(batch), (batch, 1, 1)), g.unsqueeze(g.iota(heads), (0, 1)), g.unsqueeze(places, 2)
    indices = rearrange.stack(g, [g.broadcast(part, new.shape[:3]) for part in parts], 3)
    return g.apply(ScatterND(), g.pad(past, [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)]), indices, new)


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    g: OnnxBuilder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_places: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> list[Value]:
    """Each sequence's new rows end at its last place, but for a first prompt's, which may be padded at the end."""
    one_of("smooth_softmax", smooth_softmax, -1, 0)
    if not (last_places and total_length):
        raise ModelError("it lacks seqlens_k or total_sequence_length")
    if k and v:
        q, k, v = by_head(g, q, num_heads), by_head(g, k, kv_num_heads), by_head(g, v, kv_num_heads)
    else:
        q, k, v = g.split(by_head(g, q, num_heads + 2 * kv_num_heads), 2, [num_heads, kv_num_heads, kv_num_heads])
    batch, count = q.shape[:2]
    total = g.length(total_length)
    length = maximum(total, past_key.shape[2] if past_key else 0)
    ends = g.add(g.cast(g.reshape(last_places, (batch, 1)), np.int64), 1)
    starts = g.clip(g.sub(ends, g.sizes(count)), low=0)
    places = g.add(starts, g.iota(count))
    if do_rotary:
        if not (cos and sin):
            raise ModelError("do_rotary needs the cosines and sines")
        positions = places
        if position_ids:  # A first prompt counts on from the first of them alone.
            given = g.cast(_positions(g, position_ids, batch, count), np.int64)
            counted = g.add(g.slice(given, {0: (0, 1, 1), 1: (0, 1, 1)}), g.iota(count))
            positions = g.where(g.elementwise("equal", g.sizes(total), g.sizes(count)), counted, given)
        q, k = (_rotated(g, x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    keys, values = _written(g, past_key, k, places, length), _written(g, past_value, v, places, length)
    before = local_window_size - 1 if local_window_size >= 0 else None
    seen = window_mask(g, count, total, offset=g.reshape(starts, (batch, 1, 1, 1)), before=before)
    k, v = (swapped(g, g.narrow(cache, 2, 0, total)) for cache in (keys, values))
    mask = g.where(seen, g.narrow(bias, 3, 0, total), -np.inf) if bias else seen
    return [joined(g, attention(g, q, k, v, mask, scale=scale or None, softcap=max(softcap, 0))), keys, values]
