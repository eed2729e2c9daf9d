"""Scaled dot-product attention."""

from dataclasses import dataclass

import numpy as np

from strop.graph import Dim, ModelError, TensorType, Value
from strop.graph.conditions import broadcast, same
from strop.ops.builder import Builder
from strop.ops.composite import Composite


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(cap(scale * q @ k.T) + mask) @ v` for each head.

    Inputs are `q` [batch, queries, heads, depth], `k` and `v` [batch, keys, shared heads, depth] and
    optionally a real `mask` that broadcasts to [batch, heads, queries, keys]. The result is laid out like
    `q`. That is the order in which projections write and read, so an encoder needs no transposes.
    Neighbouring heads share a key head where there are fewer of those. A query whose keys are all
    masked by -inf gives NaN, as a softmax does, or zeros with `zero_masked_rows`.
    """

    scale: float
    softcap: float = 0.0
    zero_masked_rows: bool = False

    def infer(self, q: TensorType, k: TensorType, v: TensorType, mask: TensorType | None = None) -> TensorType:
        if any(x.rank != 4 for x in (q, k, v)) or any(x.dtype != q.dtype for x in (k, v, mask or q)):
            raise ModelError(f"it needs 4-D inputs and a mask of one dtype, got {q}, {k}, {v} and {mask}")
        if q.dtype.kind != "f":
            raise ModelError(f"it needs real numbers, got {q}")
        for axis, what in enumerate(("batch sizes", "lengths", "heads")):
            same(k.shape[axis], v.shape[axis], f"the {what} of keys and values")
        same(q.shape[0], k.shape[0], "the batch sizes of queries and keys")
        same(q.shape[3], k.shape[3], "the depths of queries and keys")
        same(q.shape[2] % k.shape[2], 0, f"the remainder of {q.shape[2]} heads over {k.shape[2]} key heads")
        scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        if mask is not None:
            if mask.rank > 4:
                raise ModelError(f"the mask {mask} does not broadcast to {list(scores)}")
            for size, wanted in zip(broadcast(mask.shape, scores), scores, strict=True):
                same(size, wanted, "the sizes of the mask and of the scores")
        return q.with_shape((*q.shape[:3], v.shape[3]))

    def scores(self, g: Builder, q: Value, k: Value) -> Value:
        """Scaled and capped products before the mask: [batch, heads, queries, keys]."""
        keys = g.transpose(_for_each_head(g, k, q.shape[2]), (0, 2, 3, 1))
        scores = g.mul(g.matmul(g.transpose(q, (0, 2, 1, 3)), keys), self.scale)
        return g.mul(g.elementwise("tanh", g.div(scores, self.softcap)), self.softcap) if self.softcap else scores

    def probabilities(self, g: Builder, masked: Value) -> Value:
        """The softmax of scores to which the mask has been added."""
        shares = g.softmax(masked)
        if not self.zero_masked_rows:
            return shares
        return g.where(g.elementwise("equal", g.reduce("max", masked, -1, keepdims=True), -np.inf), 0, shares)

    def expand(self, g: Builder, q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        scores = self.scores(g, q, k)
        shares = self.probabilities(g, scores if mask is None else g.add(scores, mask))
        values = g.transpose(_for_each_head(g, v, q.shape[2]), (0, 2, 1, 3))
        return g.transpose(g.matmul(shares, values), (0, 2, 1, 3))


def _for_each_head(g: Builder, x: Value, heads: Dim) -> Value:
    batch, length, shared, depth = x.shape
    if shared == heads:
        return x
    repeated = g.broadcast(g.unsqueeze(x, 3), (batch, length, shared, heads // shared, depth))
    return g.reshape(repeated, (batch, length, heads, depth))


def additive_mask(g: Builder, mask: Value, like: Value) -> Value:
    """A mask to add to scores of the type of `like`. In a bool one, true lets a key be seen."""
    if mask.dtype != np.bool_:
        return g.cast(mask, like.encoding.decoded)
    return g.where(mask, g.constant(0, like.encoding.decoded), -np.inf)


def window_mask(
    g: Builder, queries: Dim, keys: Dim, *, offset: Value | Dim = 0, before: int | None = None, after: int | None = 0
) -> Value:
    """True where key `j` lies from `before` keys before to `after` keys after `offset + i`; by default, causal.

    None leaves that side open. A tensor `offset` is int64 and broadcasts against [queries, keys].
    """
    start = offset if isinstance(offset, Value) else g.sizes(offset)
    ahead = g.sub(g.iota(keys), g.add(g.unsqueeze(g.iota(queries), 1), start))
    seen = g.elementwise("less_equal", ahead, np.iinfo(np.int64).max if after is None else after)
    return seen if before is None else g.elementwise("and", seen, g.elementwise("greater_equal", ahead, -before))


def attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    zero_masked_rows: bool = False,
) -> Value:
    """`Attention`, with a bool or real mask, scaled by default by the inverse root of the depth."""
    op = Attention(max(int(q.shape[-1]), 1) ** -0.5 if scale is None else scale, softcap, zero_masked_rows)
    return g.apply(op, q, k, v, *([] if mask is None else [additive_mask(g, mask, q)]))
