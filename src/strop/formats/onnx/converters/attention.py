"""ONNX's Attention, and ONNX Runtime's fused forms of it."""

from dataclasses import dataclass

import numpy as np

from strop.formats.onnx.builder import OnnxBuilder
from strop.formats.onnx.converters.quantized import matmul_integer_to_float
from strop.formats.onnx.registry import Ints, converts, one_of
from strop.graph import Dim, ModelError, UnsupportedError, Value
from strop.ops import rearrange
from strop.ops.attention import additive_mask, attention, window_mask


def swapped(g: OnnxBuilder, x: Value) -> Value:
    """Between [batch, heads, length, depth] and [batch, length, heads, depth]."""
    return g.transpose(x, (0, 2, 1, 3))


def by_head(g: OnnxBuilder, x: Value, heads: int) -> Value:
    """[batch, length, heads, depth], from rows that hold all heads, or from [batch, heads, length, depth]."""
    if x.rank == 3 and heads < 1:
        raise ModelError(f"it needs the number of heads in {x.type}")
    return g.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]) if x.rank == 3 else swapped(g, x)


def joined(g: OnnxBuilder, y: Value) -> Value:
    return g.reshape(y, [*y.shape[:2], y.shape[2] * y.shape[3]])


def _after(g: OnnxBuilder, past: Value | None, x: Value) -> Value:
    return g.concat([swapped(g, past), x], 1) if past else x


@converts("Attention")
def standard_attention(
    g: OnnxBuilder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value] | None:
    """The common forms become one fused layer; ONNX's own decomposition serves the rest."""
    keys = _after(g, past_key, by_head(g, k, kv_num_heads))
    is_padded = lengths or (mask and mask.shape[-1:] != keys.shape[1:2])
    if is_padded or g.wants(3) or softmax_precision != 1 or max(left_window_size, right_window_size) >= 0:
        return None
    queries, values = by_head(g, q, q_num_heads), _after(g, past_value, by_head(g, v, kv_num_heads))
    bias = mask and additive_mask(g, mask, q)
    if is_causal:
        seen = window_mask(g, queries.shape[1], keys.shape[1], offset=past_key.shape[2] if past_key else 0)
        bias = g.where(seen, bias, -np.inf) if bias else seen
    y = attention(g, queries, keys, values, bias, scale=scale, softcap=softcap, zero_masked_rows=mask is not None)
    return [joined(g, y) if q.rank == 3 else swapped(g, y), swapped(g, keys), swapped(g, values)]


@dataclass(frozen=True, kw_only=True)
class Heads:
    """The attributes that ONNX Runtime's attention layers share."""

    num_heads: int
    scale: float = 0.0
    unidirectional: int = 0
    mask_filter_value: float = -10000.0


def _visible(g: OnnxBuilder, mask: Value, batch: Dim, keys: Dim) -> Value:
    """Which keys count, from 0/1 entries, or from each sequence's end and perhaps then each one's start."""
    if mask.rank in (2, 3):
        return g.unsqueeze(g.elementwise("greater", mask, 0), (1, 2) if mask.rank == 2 else 1)
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of {mask.type} is not supported; it may have 1 to 3 dimensions")
    has_starts = mask.shape[0] == 2 * batch
    limits, places = g.reshape(mask, [2 if has_starts else 1, batch, 1, 1, 1]), g.iota(keys, mask.dtype)
    ends, *starts = rearrange.unstack(g, limits, 0)
    visible = g.elementwise("less", places, ends)
    return g.elementwise("and", visible, g.elementwise("greater_equal", places, starts[0])) if starts else visible


def _attend(
    g: OnnxBuilder, heads: Heads, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None
) -> Value:
    queries, keys = q.shape[1], k.shape[1]
    if mask:
        hidden = g.where(_visible(g, mask, q.shape[0], keys), g.constant(0.0), heads.mask_filter_value)
        bias = g.add(hidden, bias) if bias else hidden
    if heads.unidirectional:
        seen = window_mask(g, queries, keys, offset=keys - queries)
        bias = g.where(seen, bias or g.constant(0.0), float(np.finfo(np.float32).min))
    return joined(g, attention(g, q, k, v, bias, scale=heads.scale or None))


def _attend_projected(
    g: OnnxBuilder, heads: Heads, rows: Value, widths: Ints, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    q, k, v = (by_head(g, part, heads.num_heads) for part in g.split(rows, -1, widths or [rows.shape[-1] // 3] * 3))
    if past:
        k, v = (_after(g, old, new) for old, new in zip(rearrange.unstack(g, past, 0, 2), (k, v), strict=True))
    y = _attend(g, heads, q, k, v, mask, bias)
    return [y, rearrange.stack(g, [swapped(g, k), swapped(g, v)], 0)] if g.wants(1) else [y]


@converts("com.microsoft.Attention")
def projected_attention(
    g: OnnxBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    heads: Heads,
    qkv_hidden_sizes: Ints = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    return _attend_projected(g, heads, g.matmul(x, weights, bias), qkv_hidden_sizes, mask, past, attention_bias)


@converts("com.microsoft.QAttention")
def quantized_attention(
    g: OnnxBuilder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    heads: Heads,
) -> list[Value]:
    rows = matmul_integer_to_float(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _attend_projected(g, heads, rows, (), mask, past, None)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    g: OnnxBuilder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    heads: Heads,
) -> list[Value]:
    if k is None:
        parts = [joined(g, part) for part in rearrange.unstack(g, q, 3, 3)]
    else:
        parts = [q, k, v] if v else [q, *(joined(g, part) for part in rearrange.unstack(g, k, 3, 2))]
    if bias:  # Keys and values that come split by head have had theirs added.
        width = parts[0].shape[-1]
        shifts = g.split(bias, 0, [width, width, bias.shape[0] - 2 * width])
        parts = [g.add(part, shift) if part.rank == 3 else part for part, shift in zip(parts, shifts, strict=True)]
    q, k, v = (by_head(g, part, heads.num_heads) for part in parts)
    k, v = _after(g, past_key, k), _after(g, past_value, v)
    return [_attend(g, heads, q, k, v, mask, attention_bias), swapped(g, k), swapped(g, v)]
